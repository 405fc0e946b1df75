"""NumPy as an array library. Adapters extend it, so that their methods take NumPy arrays too."""

import sys
from collections.abc import Callable, Sequence

import numpy as np

from ..protocols.tensors import Array, Axes, DeviceMath


class NumpyMath:
    """Runs the accelerator's formulas on the host, for what the float32 kernels cannot do."""

    def compile(self, function: Callable[..., Array]) -> Callable[..., Array]:
        return np.errstate(all="ignore")(function)

    def constant(self, values: np.ndarray, like: Array) -> Array:
        return values

    def cast(self, x: Array, dtype: str) -> Array:
        return np.asarray(x).astype(dtype, copy=False)

    def reshape(self, x: Array, shape: Sequence[int]) -> Array:
        return np.reshape(x, shape)

    def transpose(self, x: Array, order: Sequence[int]) -> Array:
        return np.transpose(x, order)

    def concat(self, vectors: Sequence[Array]) -> Array:
        return np.concatenate(vectors)

    def take(self, vector: Array, places: Array) -> Array:
        return vector[places]

    def where(self, condition: Array, yes: Array, no: Array | float) -> Array:
        return np.where(condition, yes, no)

    def isfinite(self, x: Array) -> Array:
        return np.isfinite(x)

    def exp(self, x: Array) -> Array:
        return np.exp(x)

    def log2(self, x: Array) -> Array:
        return np.log2(x)

    def clip(self, x: Array, low: float, high: float) -> Array:
        return np.clip(x, low, high)

    def sum(self, x: Array, axes: Axes = None) -> Array:
        return np.sum(x, axes)

    def min(self, x: Array) -> Array:
        return np.min(x)

    def max(self, x: Array, axes: Axes = None) -> Array:
        return np.max(x, axes)

    def bincount(self, places: Array, size: int) -> Array:
        return np.bincount(places, minlength=size)


class NumpyTensors:
    math: DeviceMath = NumpyMath()

    def is_on_device(self, tensor: Array) -> bool:
        return False

    def is_ready(self, tensor: Array) -> bool:
        return True

    def to_numpy(self, tensor: Array) -> np.ndarray:
        return np.asarray(tensor)

    def address(self, tensor: Array) -> int:
        return 0

    def call_on_its_threads(self, function: int, argument: int) -> bool:
        return False

    def hand_over(self, tensor: Array) -> Callable[[], np.ndarray]:
        return lambda: self.to_numpy(tensor)

    def wait(self, tensor: Array) -> None:
        pass

    def dtype(self, tensor: Array) -> str:
        return tensor.dtype.name

    def parts(self, value: object) -> list[Array]:
        return [value] if isinstance(value, np.ndarray) else []

    def nbytes(self, value: object) -> int:
        if not isinstance(value, np.ndarray):
            return sys.getsizeof(value) if isinstance(value, str | bytes) else 0
        return value.nbytes + (sum(map(sys.getsizeof, value.flat)) if value.dtype == object else 0)

    def is_composite(self, value: object) -> bool:
        return False

    def cut(self, tensor: Array, start: int, stop: int) -> Array:
        return tensor[start:stop]

    def owned(self, value: object) -> object:
        return np.array(value) if isinstance(value, np.ndarray) else value

    def every(self, tensor: Array, stride: int) -> Array:
        return np.asarray(tensor).reshape(-1)[::stride].copy()

    def add_repeated_rows(self, values: Array, rows: Array, most: int) -> Array:
        return unique_rows(values, rows)[0]

    def sparse(self, values: Array, rows: Array, shape: Sequence[int]) -> object:
        """NumPy has no sparse type, so the result is dense."""
        dense = np.zeros(shape, values.dtype)
        dense[rows] = values
        return dense


NUMPY = NumpyTensors()


def unique_rows(values: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A sparse gradient's values and rows, with those of equal rows added up."""
    if not len(rows):
        return values, rows
    order = np.argsort(rows, kind="stable")
    unique, starts = np.unique(rows[order], return_index=True)
    return np.add.reduceat(values[order], starts), unique
