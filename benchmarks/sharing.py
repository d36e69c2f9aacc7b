"""Wan 2.1's decode of large clips: on one GPU, and shared among ranks. Each job prints a CSV file.

sizes   one GPU, beside stock, tiled and untiled
ranks   under `torchrun --nproc-per-node 4`: all on one GPU over gloo, for accuracy and memory
share   one rank of eight, alone, with its exchanges left out
"""

import argparse
import copy
import csv
import gc
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product
from statistics import median
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from host_time import kernels_ms
from posing import wall_ms
from torch import Tensor

import voxkern
from voxkern.bench import accuracy
from voxkern.bench.cases.vaes import VaeCase
from voxkern.runtime.link import Inbox, Link, Seat
from voxkern.runtime.tensor_meta import TensorMeta

Row = Sequence[object]

_DEVICE = torch.device("cuda", 0)
_SIZES = {"480p": (480, 832), "720p": (720, 1280), "1080p": (1080, 1920)}
_FRAMES, _LONGER = 33, 129
_TILES, _TILE_OVERLAP = (0, 256, 512), 64  # in pixels. diffusers has tiles of 256 by default.


@dataclass(frozen=True)
class Decode:
    model: Any
    latent: Tensor

    @classmethod
    def of(cls, size: str, frames: int = _FRAMES) -> "Decode":
        model, _ = VaeCase.of("wan2.1", "decode").build(_DEVICE)
        shape = 1, 16, (frames + 3) // 4, *(pixels // 8 for pixels in _SIZES[size])
        return cls(model, torch.randn(shape, device=_DEVICE).to(model.dtype))

    def changed(self, change: Callable[[Any], object]) -> "Decode":
        change(model := copy.deepcopy(self.model))
        return replace(self, model=model)

    def __call__(self) -> Tensor:
        return self.model.decode(self.latent.to(self.model.dtype)).sample  # type: ignore[no-any-return]

    def peak_gb(self) -> tuple[Tensor, float]:
        """The result, and the most that the call allocates: the weights are not counted."""
        gc.collect()  # an earlier model that is freed during the call would lower its peak
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return self(), (torch.cuda.max_memory_allocated() - before) / 1e9


def in_turns(
    decodes: Sequence[Decode], rounds: int, timer: Callable[[Decode], float] = wall_ms
) -> list[float]:
    times = [list(map(timer, decodes)) for _ in range(rounds)]
    return list(map(median, zip(*times, strict=True)))


def sizes() -> Iterator[Row]:
    yield "Size", "Frames", "Tiles", "Stock", "`accelerate`", "Ratio"
    for size, tile in product(_SIZES, _TILES):
        stock = Decode.of(size)
        if tile:
            stock.model.enable_tiling(tile, tile, tile - _TILE_OVERLAP, tile - _TILE_OVERLAP)
        ways = stock, stock.changed(voxkern.accelerate)
        ways[1]()  # while kernels compile, a call holds more
        results, peaks = zip(*(way.peak_gb() for way in ways), strict=True)
        if not accuracy.measure(*results).rms < 0.05:
            raise SystemExit("they should differ only by bf16's rounding")
        times = in_turns(ways, 1)
        cells = (f"{ms:.0f} ({gb:.1f})" for ms, gb in zip(times, peaks, strict=True))
        yield size, _FRAMES, tile or "None", *cells, f"{times[0] / times[1]:.1f}"
    longer = Decode.of("720p", _LONGER).changed(voxkern.accelerate)
    longer()
    yield "720p", _LONGER, "None", "", f"{wall_ms(longer):.0f} ({longer.peak_gb()[1]:.1f})", ""


def ranks() -> Iterator[Row]:
    dist.init_process_group("gloo")
    stock = Decode.of("720p")
    shared = stock.changed(partial(voxkern.accelerate, group=dist.group.WORLD))
    shared()
    result, peak = shared.peak_gb()
    everyones: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, (peak, int(result.view(torch.int16).sum())))
    if dist.get_rank() == 0:
        if len({checksum for _, checksum in everyones}) > 1:
            raise SystemExit("every rank should have the same result")
        (alone := stock.changed(voxkern.accelerate))()
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            truth = stock.changed(torch.nn.Module.float)()
        whole, whole_peak = alone.peak_gb()
        size = result.nbytes / 1e9
        yield "Ranks", "Error against fp32", "Largest peak apart from the result, GB", "Share"
        for count, found, gb in (1, whole, whole_peak), (len(everyones), result, max(everyones)[0]):
            error, share = accuracy.measure(found, truth).rms, (gb - size) / (whole_peak - size)
            yield count, f"{error:.3%}", f"{gb - size:.2f}", f"{share:.0%}"
    dist.destroy_process_group()


class Unplugged(Link):
    """It receives noise, and counts what it would have sent."""

    messages = size = history = 0

    def __init__(self, seat: Seat) -> None:
        self._seat, self.known_graphs = seat, set()

    def seat(self, device: torch.device) -> Seat:
        return self._seat

    def all_have(self, checksum: int, device: torch.device) -> bool:
        return True

    def start(self, device: torch.device, sent: Sequence[Any], inboxes: Sequence[Inbox]) -> None:
        self._arrived = [_noise(inbox.layout) for inbox in inboxes]
        self.messages += len(sent)
        self.size += sum(tensor.nbytes for _, tensor in sent)

    def finish(self) -> list[Tensor]:
        return self._arrived


@cache
def _noise(layout: TensorMeta) -> Tensor:
    """Only sums of squares travel in fp32. Small ones would make the guards run layers again."""
    noise = layout.empty(_DEVICE)
    return noise.uniform_(100, 400) if layout.dtype == torch.float32 else noise.normal_()


def share() -> Iterator[Row]:
    """Of a rank in the middle, which has the most rows and two neighbours."""
    stock, link = Decode.of("720p"), Unplugged(Seat(3, 8, through_the_host=False))
    group = mock.Mock(dist.ProcessGroup, size=lambda: 8)
    ways = [stock.changed(partial(voxkern.accelerate, group=each)) for each in (None, group)]
    with mock.patch("voxkern.capture.sharing.Link", return_value=link):
        in_turns(ways, 5)
        walls = in_turns(ways, 5)
        kernels = in_turns(ways, 3, kernels_ms)
        link.messages = link.size = 0
        ways[1]()
    yield "Work", "Kernels, ms", "Share", "Wall, ms", "Messages sent", "MB sent"
    sent = ("", ""), (link.messages, f"{link.size / 1e6:.0f}")
    for name, ms, wall, more in zip(("Whole", "One of 8"), kernels, walls, sent, strict=True):
        yield name, f"{ms:.1f}", f"1/{kernels[0] / ms:.2f}", f"{wall:.1f}", *more


def main() -> None:
    jobs = {job.__name__: job for job in (sizes, ranks, share)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    with torch.no_grad():
        for row in jobs[parser.parse_args().job]():
            csv.writer(sys.stdout, lineterminator="\n").writerow(row)
            sys.stdout.flush()


if __name__ == "__main__":
    main()
