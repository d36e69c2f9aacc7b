"""A launch plan as one CUDA graph, once it has been called twice on the same addresses.

A graph starts in the time of one launch. In a training loop, PyTorch's allocator hands out the same
addresses on every step. A graph holds only those, and no data, so it cannot go stale.

Graphs are built node by node: during a capture, `torch.cuda.synchronize` fails on other threads.
"""

import contextlib
import ctypes
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from cuda.bindings import driver

from voxkern.runtime import torch_internals as internals
from voxkern.runtime.cuda.launch import argument_table, bind_context
from voxkern.runtime.cuda.nvrtc import checked
from voxkern.runtime.launch import KernelCall

_MAX_GRAPHS = 1024
_MAX_HITS = 16 * _MAX_GRAPHS


class GraphCache:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._graphs: dict[Hashable, Any] = {}  # None where one could not be built
        self._hits: dict[Hashable, int] = {}
        self._threshold = 1  # the hits that a key needs before it gets a graph

    def launch(
        self, key: Hashable, device_index: int, calls: Callable[[], Sequence[KernelCall | None]]
    ) -> bool:
        """Run the calls on the current stream, if they have a graph. `key` stands for them."""
        if torch.cuda.is_current_stream_capturing():
            return False
        with self._lock:
            bind_context(device_index)
            if key not in self._graphs and self._is_due(key):
                self._make_room()
                self._graphs[key] = _build(calls())
            graph = self._graphs.get(key)
            if graph is not None:
                stream = internals.current_stream(device_index)
                checked(driver.cuGraphLaunch(graph, stream))
        return graph is not None

    def forget(self) -> None:
        """Start as a new process would."""
        with self._lock:
            self._destroy_graphs()
            self._hits.clear()
            self._threshold = 1

    def _is_due(self, key: Hashable) -> bool:
        if len(self._hits) >= _MAX_HITS:
            self._hits.clear()
        seen = self._hits.pop(key, 0)
        if seen < self._threshold:
            self._hits[key] = seen + 1
        return seen >= self._threshold

    def _make_room(self) -> None:
        """Empty a full cache, and raise the threshold: changing addresses then build few graphs."""
        if len(self._graphs) >= _MAX_GRAPHS:
            self._threshold *= 4
            self._destroy_graphs()

    def _destroy_graphs(self) -> None:
        while self._graphs:
            if (graph := self._graphs.popitem()[1]) is not None:
                with _beside_captures():
                    checked(driver.cuGraphExecDestroy(graph))  # a running one is freed as it ends


def _build(calls: Sequence[KernelCall | None]) -> Any:
    """A graph of the calls, or None if one cannot be a node or there is no memory for it."""
    template = checked(driver.cuGraphCreate(0))
    last: list[Any] = []
    try:
        for call in calls:
            if call is None:
                return None
            node, table = driver.CUDA_KERNEL_NODE_PARAMS(), argument_table(call.arguments)
            node.func, node.kernelParams = call.function, ctypes.addressof(table)
            node.gridDimX, node.gridDimY, node.gridDimZ = call.blocks, 1, 1
            node.blockDimX, node.blockDimY, node.blockDimZ = call.threads, 1, 1
            node.sharedMemBytes = call.shared_bytes
            last = [checked(driver.cuGraphAddKernelNode(template, last, len(last), node))]
        with _beside_captures():
            failed, graph = driver.cuGraphInstantiate(template, 0)
        return None if failed else graph
    finally:
        checked(driver.cuGraphDestroy(template))


@contextlib.contextmanager
def _beside_captures() -> Iterator[None]:
    """Allow a call that allocates or frees, and that no captured work depends on.

    By default CUDA refuses such a call while any thread captures, and also voids that capture.
    """
    relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    previous = checked(driver.cuThreadExchangeStreamCaptureMode(relaxed))
    try:
        yield
    finally:
        checked(driver.cuThreadExchangeStreamCaptureMode(previous))


graph_cache = GraphCache()
