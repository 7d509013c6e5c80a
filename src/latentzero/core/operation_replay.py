"""Record a function's tensor operations once, then replay them on fixed memory, as a CUDA graph does.

With small networks, most of the time goes to Python, autograd, views and allocation. A replay skips all four:
it holds the backward pass as plain operations, and a view of fixed memory stays valid. It runs the kernels of
the eager call on the current weights, so it gives the same bits and never becomes stale.
"""

import weakref
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from latentzero.core.pytree import tree_leaves, tree_map

aten = torch.ops.aten
COMPOSITE = torch.DispatchKey.CompositeImplicitAutograd
# An `out` tensor already has these properties.
TENSOR_OPTIONS = {"dtype", "layout", "device", "pin_memory"}
ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
BINARY_FUNCTIONS = {
    getattr(aten, name): getattr(torch, name)
    for name in ("add", "sub", "mul", "div", "remainder", "gt", "lt")
}
# Their `out` overloads would allocate a result and then copy it.
DIRECT_KERNELS: dict[OpOverload, Callable[[Tensor, Tensor], Callable[[], Any]]] = {
    aten.clone.default: lambda x, out: partial(out.copy_, x),
    aten._to_copy.default: lambda x, out: partial(out.copy_, x),
    aten.relu.default: lambda x, out: partial(torch.clamp_min, x, 0, out=out),
}

type BufferPool = dict[int, list[UntypedStorage]]  # By size in bytes, which is a power of 2.


class Recording(NamedTuple):
    result: Any  # Of the recorded call.
    outputs: Any  # The tensors to which `replay` writes its result.
    replay: Callable[[], None]


def record_operations(function: Callable[[], Any], buffer_pool: BufferPool | None = None) -> Recording:
    """Call `function`. It must mutate nothing but tensors, and must not read a tensor's value on the host.

    Recordings with the same `buffer_pool` share memory, so a replay overwrites the outputs of the others.
    """
    with OperationRecorder({} if buffer_pool is None else buffer_pool) as recorder:
        result = function()
    operations = recorder.operations

    def replay_operations() -> None:
        with torch.inference_mode():
            for operation in operations:
                operation()

    return Recording(result, tree_map(recorder.to_replay_value, result), replay_operations)


class OperationRecorder(TorchDispatchMode):
    """Pairs each storage that an operation allocates with a buffer, which takes its place in a replay.

    A buffer is reused once its storage is freed, so a replay stays in the CPU's caches as an eager call does.
    """

    def __init__(self, buffer_pool: BufferPool) -> None:
        super().__init__()
        self._buffer_pool = buffer_pool
        self.operations: list[Callable[[], Any]] = []
        self._buffers: weakref.WeakKeyDictionary[UntypedStorage, UntypedStorage] = weakref.WeakKeyDictionary()
        self._free_buffers = {size: buffers.copy() for size, buffers in buffer_pool.items()}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import torch._dynamo, which takes over a second.

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _is_composite(func):  # Only in inference mode. Otherwise, autograd has already decomposed it.
            with self:
                return func._op_dk(COMPOSITE, *args, **kwargs)
        if _reads_values(func, args):
            raise RuntimeError(f"cannot record {func}: it reads a tensor's value on the host")
        result = func(*args, **kwargs)
        if func.is_view or torch.Tag.inplace_view in func.tags or func is aten._unsafe_view.default:
            return result
        if not func._schema.is_mutable:
            for leaf in tree_leaves(result):
                self._assign_buffer(leaf.untyped_storage())
        if func.overloadpacket not in ALLOCATIONS:
            self.operations.append(_bind(func, *tree_map(self.to_replay_value, (args, kwargs, result))))
        return result

    def _assign_buffer(self, storage: UntypedStorage) -> None:
        size = 1 << (storage.nbytes() - 1).bit_length()
        if not (free := self._free_buffers.setdefault(size, [])):
            free.append(UntypedStorage(size, device=storage.device))
            self._buffer_pool.setdefault(size, []).append(free[0])
        self._buffers[storage] = free.pop()
        weakref.finalize(storage, free.append, self._buffers[storage])

    def to_replay_value(self, value: Any) -> Any:
        """Map a tensor to the same view of its storage's buffer. Weights and inputs have no buffer."""
        if not isinstance(value, Tensor):
            return value
        storage = value.untyped_storage()
        view = self._buffers.get(storage, storage), value.storage_offset(), value.shape, value.stride()
        with torch.inference_mode():
            return value.new_empty(0).set_(*view)


def _bind(func: OpOverload, args: tuple, kwargs: dict[str, Any], result: Any) -> Callable[[], Any]:
    """Return a function that repeats the operation and leaves its result in `result`."""
    if func._schema.is_mutable:
        return partial(func._op, *args, **kwargs)
    if func in DIRECT_KERNELS:
        return DIRECT_KERNELS[func](args[0], result)
    if func.overloadpacket in BINARY_FUNCTIONS and len(args) == 2 and getattr(args[0], "itemsize", 0) >= 4:
        # PyTorch would convert a number to a tensor in every call, which takes longer than a small operation.
        # With a narrower dtype it keeps the number in float32, so converting it here would change the result.
        x, y = args
        y = y if isinstance(y, Tensor) else torch.tensor(y, dtype=torch.result_type(x, y))
        return partial(BINARY_FUNCTIONS[func.overloadpacket], x, y, **kwargs, out=result)
    outputs = result if isinstance(result, tuple) else (result,)
    overload = _find_out_overload(func)
    if overload is None or not all(isinstance(output, Tensor) for output in outputs):
        return lambda: tree_map(Tensor.copy_, result, func(*args, **kwargs))
    arguments = overload._schema.arguments
    kwargs = {one.name: kwargs[one.name] for one in arguments if one.name in kwargs}
    kwargs |= zip((one.name for one in arguments if one.is_out), outputs, strict=True)
    return partial(overload._op, *args, **kwargs)


def _reads_values(func: OpOverload, args: tuple) -> bool:
    """Whether the result is a Python number, or has a shape that depends on a tensor's values."""
    if func is aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags


@cache
def _is_composite(func: OpOverload) -> bool:
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, func.name())
    return has_kernel(COMPOSITE) and not has_kernel(torch.DispatchKey.CPU)


@cache
def _find_out_overload(func: OpOverload) -> OpOverload | None:
    def get_inputs(overload: OpOverload) -> list[tuple[str, str]]:
        arguments = overload._schema.arguments
        return [
            (one.name, str(one.type)) for one in arguments if not (one.is_out or one.name in TENSOR_OPTIONS)
        ]

    for overload in (getattr(func.overloadpacket, name) for name in func.overloadpacket.overloads()):
        if any(one.is_out for one in overload._schema.arguments) and get_inputs(overload) == get_inputs(func):
            return overload
    return None
