"""Messages between the ranks of a process group. One exchange is under way at a time."""

import threading
import weakref
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from voxkern.runtime.launch_plan import allocate
from voxkern.runtime.tensor_meta import TensorMeta

# Guesses, which only decide whether to overlap a message: microseconds, and bytes in each.
_BETWEEN_GPUS, _THROUGH_THE_HOST = (20, 50e3), (200, 5e3)
_TAG = 0x766F78  # so that no message of the user's is taken for rows. NCCL ignores tags.
_MAX_KNOWN_GRAPHS = 2**16

_known_graphs: weakref.WeakKeyDictionary[Any, set[bytes]] = weakref.WeakKeyDictionary()


class Seat(NamedTuple):
    """All that a plan knows of a process group."""

    rank: int
    ranks: int
    through_the_host: bool

    def microseconds(self, size: int) -> float:
        """How long a message of so many bytes may take."""
        latency, rate = _THROUGH_THE_HOST if self.through_the_host else _BETWEEN_GPUS
        return latency + size / rate


class Inbox(NamedTuple):
    """A flat buffer, into which messages of one type arrive end to end."""

    layout: TensorMeta
    peers: tuple[int, ...]
    sizes: tuple[int, ...]  # in elements


class Link:
    """For one call of a model. Cached plans hold no group, and find the link that runs them."""

    def __init__(self, group: Any) -> None:
        self.group, self._backends = group, dist.get_backend_config(group).split(",")
        self._under_way: Any = None
        self.history = 0  # a checksum of the graphs that have run
        # The graphs that the group has run in any call. Every rank has the same set.
        self.known_graphs = _known_graphs.setdefault(group, set())

    def seat(self, device: torch.device) -> Seat:
        return Seat(self.group.rank(), self.group.size(), f"{device.type}:gloo" in self._backends)

    def run(self, program: Callable[..., Any], graph: bytes, inputs: list[Tensor]) -> Any:
        """Run this rank's program for a graph."""
        _in_use.link, self.history = self, zlib.crc32(graph, self.history)
        if len(self.known_graphs) >= _MAX_KNOWN_GRAPHS:
            self.known_graphs.clear()
        self.known_graphs.add(graph)
        try:
            return program(inputs)
        finally:
            _in_use.link = None

    def start(
        self, device: torch.device, sent: Sequence[tuple[int, Tensor]], inboxes: Sequence[Inbox]
    ) -> None:
        """It sends dense tensors to peers. The messages of one pair arrive in their order."""
        buffers = [allocate(inbox.layout, device) for inbox in inboxes]
        if device.type == "cpu" or not self.seat(device).through_the_host:
            works = self._posted(sent, inboxes, buffers)
            self._under_way = buffers, lambda: [work.wait() for work in works], sent
            return
        # gloo sends only the host's memory. Its wait comes later, so that kernels are queued first.
        staged = [(peer, _flat(tensor).to("cpu", non_blocking=True)) for peer, tensor in sent]
        (copied := torch.Event(device)).record()

        def through_the_host() -> None:
            arriving = [torch.empty_like(each, device="cpu", pin_memory=True) for each in buffers]
            copied.synchronize()
            for work in self._posted(staged, inboxes, arriving):
                work.wait()
            for buffer, arrived in zip(buffers, arriving, strict=True):
                buffer.copy_(arrived, non_blocking=True)

        self._under_way = buffers, through_the_host, sent

    def finish(self) -> list[Tensor]:
        """Each inbox's buffer. With NCCL it is the stream that waits, and not the host."""
        (buffers, wait, _), self._under_way = self._under_way, None
        wait()
        return list(buffers)

    def all_have(self, checksum: int, device: torch.device) -> bool:
        """It runs where the messages will: all ranks must take part in NCCL's first operation."""
        if all(backend.endswith(":gloo") for backend in self._backends):
            device = torch.device("cpu")
        elif device.type == "cpu":  # the model may yet move its input
            device = torch.accelerator.current_accelerator() or device
        extremes = torch.tensor([checksum, -checksum], device=device)
        dist.all_reduce(extremes, dist.ReduceOp.MAX, self.group)
        return bool(extremes.sum() == 0)

    def _posted(
        self, sent: Sequence[Any], inboxes: Sequence[Inbox], buffers: Sequence[Tensor]
    ) -> list[Any]:
        received = [
            message
            for inbox, buffer in zip(inboxes, buffers, strict=True)
            for message in zip(inbox.peers, buffer.split_with_sizes(inbox.sizes), strict=True)
        ]
        messages = [
            dist.P2POp(op, _flat(tensor), group=self.group, tag=_TAG, group_peer=peer)
            for op, tensors in ((dist.irecv, received), (dist.isend, sent))
            for peer, tensor in tensors
        ]
        return dist.batch_isend_irecv(messages)


class _InUse(threading.local):
    link: Any = None


_in_use = _InUse()


def is_exchanging() -> bool:
    """Whether this thread is running a shared program, so that its messages are ours."""
    return _in_use.link is not None


def start_exchange(
    device: torch.device,
    peers: Sequence[int],
    inboxes: Sequence[Inbox],
    *tensors: Tensor,
) -> list[Tensor]:
    _in_use.link.start(device, list(zip(peers, tensors, strict=True)), inboxes)
    return []


def finish_exchange() -> list[Tensor]:
    return _in_use.link.finish()  # type: ignore[no-any-return]


def _flat(dense: Tensor) -> Tensor:
    return dense.as_strided((dense.numel(),), (1,))
