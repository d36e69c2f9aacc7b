"""Whether the GPU is holding its clocks down, as NVIDIA's management library reports it."""

import pynvml

_CAUSES = {
    0x04: "the power limit",
    0x08: "a hardware slowdown",
    0x20 | 0x40: "heat",
    0x80: "the power supply",
}


class Clocks:
    def __init__(self, uuid: str | None) -> None:
        self.unreadable: str | None = None  # why throttling cannot be seen
        self._handle = None
        if uuid is not None:
            try:
                pynvml.nvmlInit()
                self._handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
                self.throttling()
            except pynvml.NVMLError as error:  # another maker's GPU, or a part of a GPU
                self._handle, self.unreadable = None, str(error)

    def throttling(self) -> list[str]:
        """The causes of any throttling at this moment."""
        if self._handle is None:
            return []
        reasons = pynvml.nvmlDeviceGetCurrentClocksEventReasons(self._handle)
        return [cause for bits, cause in _CAUSES.items() if reasons & bits]
