"""What the core asks of an array library."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np

# A tensor of any library. The core uses its `shape`, slicing, `abs`, `@` and the arithmetic,
# comparison and logical operators. All else goes through `Tensors`.
Array = Any

Axes = tuple[int, ...] | None


class DeviceMath(Hashable, Protocol):
    """The operations that `reduce.accelerator` is written in. None may wait for the device."""

    def compile(self, function: Callable[..., Array]) -> Callable[..., Array]:
        """Fuse a function of tensors into kernels that read each input once."""

    def constant(self, values: np.ndarray, like: Array) -> Array:
        """The values, on the device that holds `like`."""

    def cast(self, x: Array, dtype: str) -> Array: ...
    def reshape(self, x: Array, shape: Sequence[int]) -> Array: ...
    def transpose(self, x: Array, order: Sequence[int]) -> Array: ...
    def concat(self, vectors: Sequence[Array]) -> Array: ...
    def take(self, vector: Array, places: Array) -> Array: ...
    def where(self, condition: Array, yes: Array, no: Array | float) -> Array: ...
    def isfinite(self, x: Array) -> Array: ...
    def exp(self, x: Array) -> Array: ...
    def log2(self, x: Array) -> Array: ...
    def clip(self, x: Array, low: float, high: float) -> Array: ...
    def sum(self, x: Array, axes: Axes = None) -> Array: ...
    def min(self, x: Array) -> Array: ...
    def max(self, x: Array, axes: Axes = None) -> Array: ...

    def bincount(self, places: Array, size: int) -> Array:
        """How often each of 0, 1, ... `size` - 1 occurs in a vector of integers."""


@runtime_checkable
class StepwiseMath(DeviceMath, Protocol):
    """A library whose `compile` fuses nothing lends `reduce.stepwise` its own reductions.

    They read a stack, which has one tensor for each index of its first axis, and sum in float32.
    """

    def stacked(self, arrays: Sequence[Array], minus: Sequence[Array]) -> Array:
        """Tensors of one size, with `minus` taken from the last of them in float32.

        Some may lie on the host. A single tensor with nothing to take from it is not copied.
        """

    def totals(self, stack: Array) -> Sequence[Array]:
        """The least and the greatest values, the sums, and the norms of order 0, 1, 2 and -inf."""

    def spreads(self, stack: Array, units: np.ndarray) -> Sequence[Array]:
        """In these units: the standard deviations, and the magnitudes' deviations and means."""

    def norms(self, stack: Array, order: int) -> Array:
        """The norms along the second axis."""

    def sample(self, stack: Array, places: Array) -> Array:
        """The values at these places of each tensor, in the order of its memory."""


class Tensors(Protocol):
    """One array library. Every method also takes NumPy arrays."""

    @property
    def math(self) -> DeviceMath: ...

    def is_on_device(self, tensor: Array) -> bool:
        """Whether reading it means a transfer, and a wait for the work that makes it."""

    def is_ready(self, tensor: Array) -> bool:
        """False while a tensor in host memory is still being computed, as JAX's can be."""

    def to_numpy(self, tensor: Array) -> np.ndarray:
        """Its values, sharing its memory where that is possible. Nothing else transfers data."""

    def address(self, tensor: Array) -> int:
        """Where its values lie, if they are contiguous float32 in host memory and `shape` is cheap.

        It only saves the time of `to_numpy`, so 0, for "ask that", is always right.
        """

    def call_on_its_threads(self, function: int, argument: int) -> bool:
        """Have each of the library's own threads call the C function at this address, and wait.

        False, with nothing called, if it has none to lend.
        """

    def hand_over(self, tensor: Array) -> Callable[[], np.ndarray]:
        """A function with which another thread can safely get the values of a device's tensor."""

    def wait(self, tensor: Array) -> None:
        """Return once the device has made this tensor."""

    def dtype(self, tensor: Array) -> str:
        """The name of its type, as NumPy spells it: "float32", "bfloat16", "bool", ..."""

    def parts(self, value: object) -> list[Array]:
        """The dense tensors that hold the values of a ragged, sparse or distributed one.

        A dense tensor is its own part, and anything that is no tensor has none.
        """

    def nbytes(self, value: object) -> int:
        """The memory that keeping it would hold, indices and the text of strings included."""

    def is_composite(self, value: object) -> bool:
        """Whether it is ragged or sparse, so that NumPy cannot stand in for it."""

    def cut(self, tensor: Array, start: int, stop: int) -> Array:
        """A range of its first axis, also if it is composite."""

    def owned(self, value: object) -> object:
        """A tensor that nothing else can change, and that holds no memory beyond its values.

        It never waits for a device. Anything that is no tensor is given back as it is.
        """

    def every(self, tensor: Array, stride: int) -> Array:
        """A copy of every `stride`-th value of the flattened tensor, on the same device."""

    def add_repeated_rows(self, values: Array, rows: Array, most: int) -> Array:
        """A sparse gradient's values with those of equal rows added up, without waiting.

        The result may be in any order and padded with zeros, to no more than `most` rows.
        """

    def sparse(self, values: Array, rows: Array, shape: Sequence[int]) -> object:
        """Some rows of a tensor, in the type that this library gives to sparse gradients."""
