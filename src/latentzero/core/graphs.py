"""Capture a function's kernels once, then replay them: as a CUDA graph, or on a CPU as recorded operations.

A function can be captured if it takes and returns pytrees of tensors, sets its own grad mode, never reads a
tensor's value on the host, and mutates nothing but tensors, in place. It must return every input that it
writes to, because a replay works on copies.
"""

import gc
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from latentzero.core.operation_replay import BufferPool, Recording, record_operations
from latentzero.core.pytree import tree_leaves, tree_map

WARMUP_CALL_COUNT = 3  # Eager calls before a capture: libraries allocate and select kernels in the first few.
MAX_CAPTURED_GRAPHS = 32  # Per function. Each graph holds its memory, so further shapes run eagerly.


class GraphWrapper:
    """A decorator that captures one graph per input signature. If not `enabled`, it is the identity."""

    def __init__(self, enabled: bool = True) -> None:
        self.enabled = enabled
        self.variant: Hashable = (
            None  # Part of each signature: any Python state that the functions branch on.
        )

    def __call__[Function: Callable[..., Any]](self, function: Function) -> Function:
        return cast(Function, GraphedFunction(function, self)) if self.enabled else function

    def warm_up(self, function: Callable[[], Any]) -> Any:
        return function()

    def capture(self, function: Callable[[], Any], buffer_pool: BufferPool | None = None) -> Recording:
        return record_operations(function, buffer_pool)


class CudaGraphWrapper(GraphWrapper):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.stream = torch.cuda.Stream(device)  # CUDA cannot capture its default stream.

    def warm_up(self, function: Callable[[], Any]) -> Any:
        torch.cuda.synchronize(self.stream.device)
        with torch.cuda.stream(self.stream):
            outputs = function()
        self.stream.synchronize()
        return outputs

    def capture(self, function: Callable[[], Any], buffer_pool: BufferPool | None = None) -> Recording:
        """PyTorch registers each generator that the capture uses, and allocates without `buffer_pool`."""
        graph = torch.cuda.CUDAGraph()
        # The default mode would forbid the caller's other threads to allocate on the GPU during the capture.
        capture_context = torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local")
        with _disable_gc(), capture_context:
            outputs = function()
        graph.replay()  # A capture runs no kernel.
        return Recording(outputs, outputs, graph.replay)


class GraphedFunction:
    def __init__(self, function: Callable[..., Any], wrapper: GraphWrapper) -> None:
        self.function, self.wrapper = function, wrapper
        self._call_counts: Counter[tuple] = Counter()
        self._graphs: dict[tuple, tuple[list[Any], Recording]] = {}  # With the leaves that each one reads.
        self._buffer_pool: BufferPool = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy must capture its own graphs: these use the original's memory."""
        return GraphedFunction, (self.function, self.wrapper)

    # All graphs share the generator state, which could not be updated if inference mode had created it.
    @torch.inference_mode(False)
    def __call__(self, *inputs: Any) -> Any:
        leaves = tree_leaves(inputs)
        signature = (
            self.wrapper.variant,
            *(leaf.shape if isinstance(leaf, Tensor) else leaf for leaf in leaves),
        )
        if signature not in self._graphs:
            return self._call_without_graph(signature, inputs)
        buffers, recording = self._graphs[signature]
        for buffer, leaf in zip(buffers, leaves, strict=True):
            if isinstance(leaf, Tensor):
                buffer.copy_(leaf)
        recording.replay()
        return tree_map(_clone_leaf, recording.outputs)

    def _call_without_graph(self, signature: tuple, inputs: tuple) -> Any:
        inputs = tree_map(_clone_leaf, inputs)
        call = partial(self.function, *inputs)
        if len(self._graphs) == MAX_CAPTURED_GRAPHS:
            return call()
        self._call_counts[signature] += 1
        if self._call_counts[signature] <= WARMUP_CALL_COUNT:
            return self.wrapper.warm_up(call)
        recording = self.wrapper.capture(call, self._buffer_pool)
        self._graphs[signature] = tree_leaves(inputs), recording._replace(result=None)
        return tree_map(_clone_leaf, recording.result)


@contextmanager
def _disable_gc() -> Iterator[None]:
    """Garbage may hold an earlier run's graphs, and freeing one invalidates a capture in progress."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _clone_leaf(leaf: Any) -> Any:
    return leaf.clone() if isinstance(leaf, Tensor) else leaf
