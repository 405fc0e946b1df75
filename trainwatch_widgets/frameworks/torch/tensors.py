"""PyTorch as an array library."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack, to_dlpack

from ...protocols.tensors import Array, Axes, DeviceMath
from ...reduce.numpy_tensors import NumpyTensors
from . import private

Number = float | torch.Tensor  # a tensor while it may be on a device

_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64)
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_REDUCIBLE = (torch.float16, torch.bfloat16, torch.float32)


def as_tensor(value: Array, device: torch.device | None = None) -> Any:
    """A tensor outside any graph, from a tensor or a NumPy array. It never waits for CUDA."""
    if not isinstance(value, torch.Tensor):
        array = np.asarray(value)
        is_shareable = array.flags.writeable and array.flags.c_contiguous
        value = torch.from_numpy(array if is_shareable else array.copy())
    elif value.requires_grad:
        value = value.detach()
    if device is None or value.device == device:
        return value
    kind = kind_of(device)
    if kind == "mps" and value.dtype is torch.float64:  # which it lacks
        value = value.float()
    # CUDA takes its own copy of the host's values at once. MPS would read them later, when a
    # temporary may be gone.
    return value.to(device, non_blocking=kind == "cuda")


def numpy_view(tensor: torch.Tensor) -> np.ndarray:
    """Of a dense tensor of real numbers in host memory. Read it before the user's code runs again.

    `Tensor.numpy` would forbid for good that the storage is resized, as fake quantisation does.
    """
    alias = from_dlpack(to_dlpack(tensor)) if tensor.data_ptr() else tensor.clone()
    return alias.numpy(force=True)


def kind_of(device: torch.device) -> str:
    """The tests' stand-in devices replace this."""
    return device.type


@cache
def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _floats(value: Array) -> Any:
    tensor = as_tensor(value)
    return tensor if tensor.dtype in _REDUCIBLE else tensor.float()


class TorchMath:
    """A StepwiseMath: `torch.compile` would take seconds for each shape of tensor."""

    def compile(self, function: Callable[..., Array]) -> Callable[..., Array]:
        def on_its_device(first: Array, *others: Array) -> Array:
            first = as_tensor(first)
            rest = [None if other is None else as_tensor(other, first.device) for other in others]
            return function(first, *rest)

        return on_its_device

    def constant(self, values: np.ndarray, like: Array) -> Array:
        return as_tensor(values, like.device)

    def cast(self, x: Array, dtype: str) -> Array:
        return as_tensor(x).to(getattr(torch, dtype))

    def reshape(self, x: Array, shape: Sequence[int]) -> Array:
        return as_tensor(x).reshape(tuple(shape))

    def transpose(self, x: Array, order: Sequence[int]) -> Array:
        return as_tensor(x).permute(tuple(order))

    def concat(self, vectors: Sequence[Array]) -> Array:
        device = as_tensor(vectors[0]).device  # a model may be spread over several
        return torch.cat([as_tensor(vector, device) for vector in vectors])

    def take(self, vector: Array, places: Array) -> Array:
        return vector[places]

    def where(self, condition: Array, yes: Array, no: Array | float) -> Array:
        return torch.where(condition, yes, no)

    def isfinite(self, x: Array) -> Array:
        return torch.isfinite(as_tensor(x))

    def exp(self, x: Array) -> Array:
        return torch.exp(x)

    def log2(self, x: Array) -> Array:
        return torch.log2(x)

    def clip(self, x: Array, low: float, high: float) -> Array:
        return torch.clamp(x, low, high)

    def sum(self, x: Array, axes: Axes = None) -> Array:
        return x if axes == () else torch.sum(as_tensor(x), axes)

    def min(self, x: Array) -> Array:
        return torch.amin(as_tensor(x))

    def max(self, x: Array, axes: Axes = None) -> Array:
        return x if axes == () else torch.amax(as_tensor(x), axes or ())

    def bincount(self, places: Array, size: int) -> Array:
        # `torch.bincount` would wait for the device, to learn the largest place.
        return places.new_zeros(size).index_add_(0, places, torch.ones_like(places))

    def stacked(self, arrays: Sequence[Array], minus: Sequence[Array]) -> Array:
        given = [_floats(x) for x in (*arrays, *minus)]
        device = next((x.device for x in given if not x.is_cpu), given[0].device)
        given = [as_tensor(x, device) for x in given]
        if len(arrays) == 1:
            return (given[0].float() - given[1].reshape_as(given[0]) if minus else given[0])[None]
        flat = [x.reshape(-1) for x in given]
        stack = torch.stack(flat[: len(arrays)])
        if minus:
            stack = stack.float()
            stack[-len(minus) :].sub_(torch.stack(flat[len(arrays) :]))
        return stack

    def totals(self, stack: Array) -> Sequence[Array]:
        axes, wide = tuple(range(1, stack.ndim)), torch.float32
        norms = [torch.linalg.vector_norm(stack, p, axes, dtype=wide) for p in (0, 1, 2, -math.inf)]
        ends = stack.aminmax(dim=1) if len(stack) > 1 else [x[None] for x in stack.aminmax()]
        return [*ends, stack.sum(axes, dtype=wide), *norms]

    def spreads(self, stack: Array, units: np.ndarray) -> Sequence[Array]:
        x = stack.flatten(1) / as_tensor(units.astype(np.float32)[:, None], stack.device)
        return [x.std(1, correction=0), x.abs_().std(1, correction=0), x.mean(1)]

    def norms(self, stack: Array, order: int) -> Array:
        return torch.linalg.vector_norm(stack, order, 1, dtype=torch.float32)

    def sample(self, stack: Array, places: Array) -> Array:
        axes = sorted(range(1, stack.ndim), key=stack.stride, reverse=True)
        return stack.permute(0, *axes).flatten(1).index_select(1, places)  # MPS has no `take`


class TorchTensors(NumpyTensors):
    """NumPy has no bfloat16 or float8, so those reach the host as float32."""

    math: DeviceMath = TorchMath()

    def is_on_device(self, tensor: Array) -> bool:
        return isinstance(tensor, torch.Tensor) and not (tensor.is_cpu or tensor.is_meta)

    def to_numpy(self, tensor: Array) -> np.ndarray:
        if not isinstance(tensor, torch.Tensor):
            return np.asarray(tensor)
        if tensor.dtype not in _NUMPY_FLOATS and tensor.is_floating_point():
            tensor = tensor.detach().float()
        is_plain = type(tensor) in _PLAIN and tensor.layout is torch.strided
        if is_plain and tensor.is_cpu and not (tensor.is_conj() or tensor.is_neg()):
            return numpy_view(tensor)
        return tensor.numpy(force=True)

    def address(self, tensor: Array) -> int:
        is_plain = type(tensor) in _PLAIN and tensor.dtype is torch.float32 and tensor.is_cpu
        is_dense = is_plain and tensor.layout is torch.strided and not tensor.is_neg()
        return tensor.data_ptr() if is_dense and tensor.is_contiguous() else 0

    def call_on_its_threads(self, function: int, argument: int) -> bool:
        # They spin between operations, so a thread of ours would find no core free.
        if torch.get_num_threads() == 1 or (parallel := private.openmp_parallel()) is None:
            return False
        parallel(function, argument, 0, 0)
        return True

    def hand_over(self, tensor: Array) -> Callable[[], np.ndarray]:
        kind = kind_of(tensor.device)
        if kind == "cpu":
            return super().hand_over(tensor)
        if kind not in ("cuda", "xpu"):  # two threads must not use MPS at once
            values = self.to_numpy(tensor)
            return lambda: values
        # The other thread has a stream of its own, which would not wait for this one.
        made = torch.get_device_module(kind).current_stream(tensor.device).record_event()

        def read() -> np.ndarray:
            made.synchronize()
            return self.to_numpy(tensor)

        return read

    def wait(self, tensor: Array) -> None:
        if isinstance(tensor, torch.Tensor) and not tensor.is_cpu:
            torch.get_device_module(tensor.device).synchronize(
                *([] if tensor.is_mps else [tensor.device])
            )

    def dtype(self, tensor: Array) -> str:
        if isinstance(tensor, torch.Tensor):
            return _name_of(tensor.dtype)
        return super().dtype(tensor)

    def parts(self, value: object) -> list[Array]:
        if not isinstance(value, torch.Tensor):
            return super().parts(value)
        if value.is_nested:
            return list(value.detach().unbind())
        if value.is_sparse:
            return [value.detach().coalesce().values()]
        return [value if value.layout is torch.strided else value.detach().values()]

    def nbytes(self, value: object) -> int:
        if not isinstance(value, torch.Tensor):
            return super().nbytes(value)
        if not self.is_composite(value):
            return value.nbytes
        index = 0 if value.is_nested else 8 * value.ndim
        return sum(part.nbytes + index * part.numel() for part in self.parts(value))

    def is_composite(self, value: object) -> bool:
        if not isinstance(value, torch.Tensor):
            return False
        return value.layout is not torch.strided or value.is_nested

    def cut(self, tensor: Array, start: int, stop: int) -> Array:
        if isinstance(tensor, torch.Tensor) and tensor.is_sparse:
            return tensor.narrow_copy(0, start, min(stop, len(tensor)) - start)
        return tensor[start:stop]

    def owned(self, value: object) -> object:
        return value.detach().clone() if isinstance(value, torch.Tensor) else super().owned(value)

    def every(self, tensor: Array, stride: int) -> Array:
        if not isinstance(tensor, torch.Tensor):
            return super().every(tensor, stride)
        return tensor.detach().reshape(-1)[::stride].clone()

    def add_repeated_rows(self, values: Array, rows: Array, most: int) -> Array:
        values = as_tensor(values)
        rows, count = as_tensor(rows, values.device).long().contiguous(), len(values)
        if count < most:
            # `torch.unique` would wait for the device, to learn the size of its result.
            rows = torch.searchsorted(rows.sort().values, rows)
        return values.new_zeros((min(count, most), *values.shape[1:])).index_add_(0, rows, values)

    def sparse(self, values: Array, rows: Array, shape: Sequence[int]) -> object:
        values = as_tensor(values)
        rows = as_tensor(rows, values.device).long()
        return torch.sparse_coo_tensor(rows[None], values, tuple(shape), check_invariants=False)


TENSORS = TorchTensors()
