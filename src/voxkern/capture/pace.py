"""When to launch the recorded calls: soon while the GPU would idle, and otherwise seldom.

It goes by estimates and not by the GPU's state. Where the record is cut decides what is fused,
which can change a rounding, so equal calls must be cut alike.
"""

_KEPT = 2  # the newest convolutions, which stay in the record when the older ones are launched
_MAX_CONVOLUTIONS = 8
_LAYER_FLOPS = 1e11  # what a GPU works through while the host records one layer


class Pace:
    def __init__(self) -> None:
        self._recorded: list[int] = []  # the flops of each convolution that has not run
        self._lead = 0.0  # the flops that are launched, and probably not yet done

    def is_due(self, flops: int) -> bool:
        """Count a newly recorded convolution, and say whether it is time to launch."""
        self._recorded.append(flops)
        self._lead = max(self._lead - _LAYER_FLOPS, 0)
        idles = self._lead <= _LAYER_FLOPS <= sum(self._recorded[:-_KEPT])
        return idles or len(self._recorded) >= _MAX_CONVOLUTIONS

    def launched(self, left: int) -> None:
        """Note that all but the last `left` convolutions have been launched."""
        count = len(self._recorded) - left
        self._lead += sum(self._recorded[:count])
        del self._recorded[:count]
