"""What the shared code has to know about the tensors of one of Keras's back ends."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import keras

from ...protocols.model import Shape
from ...protocols.tensors import Array, Tensors
from ...reduce.numpy_tensors import NUMPY


class Backend:
    """Each back end overrides what it does differently, or can do faster. Nothing here waits."""

    tensors: Tensors = NUMPY
    dropouts: Sequence[object] = ()  # the back end's own modules that have a function `dropout`

    def is_dense(self, value: object) -> bool:
        return self.is_tensor(value)

    def is_tensor(self, value: object) -> bool:
        """Whether it is a tensor of any layout: dense, ragged or sparse."""
        return keras.ops.is_tensor(value)

    def is_float(self, value: object) -> bool:
        return self.is_dense(value) and "float" in self.tensors.dtype(value)

    def is_scalar(self, value: object) -> bool:
        if not self.is_dense(value) or self.shape(value) != ():
            return False
        return "float" in (dtype := self.tensors.dtype(value)) or "int" in dtype

    def layout_of(self, value: object) -> str:
        """What a value is, if it is not a dense tensor."""
        return "a sparse tensor" if self.is_tensor(value) else "not a tensor"

    def shape(self, tensor: Array) -> Shape | None:
        """None if even its rank is unknown."""
        return tuple(tensor.shape)

    def size(self, tensor: Array) -> Array | float:
        """How many values it has, as a float."""
        return float(math.prod(tensor.shape))

    def key(self, variable: Any) -> int:
        """The same for a Keras variable and for whatever stands for it in a backward pass."""
        return id(variable)

    def value(self, variable: Any) -> Array:
        """A variable, tensor or number as it is now, in a tensor that no update will change."""
        return keras.ops.convert_to_tensor(variable)

    def replica(self) -> int:
        """The number of the local replica that this thread runs."""
        return 0

    def has_logits(self, tensor: Array) -> bool:
        """Whether a cross-entropy would bypass this output, and read the logits behind it."""
        return False

    def activation_of(self, tensor: Array) -> str | None:
        """The activation function that made this tensor, if it shows."""
        return None

    def gradient(
        self, network: Any, function: Callable[[list[Array]], Array], values: list[Array]
    ) -> list[Array | None]:
        """The gradient of a scalar function that runs the network, inside an isolated pass."""
        raise NotImplementedError

    def traced_once(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """For a function of tensors that a trace calls on many of the same shape."""
        return function

    def dense(self, gradient: Any) -> Array:
        return gradient

    def summed(self, gradients: Sequence[Any]) -> tuple[Array, Array | None]:
        """One weight's gradients from all replicas. If that is sparse, also its rows."""
        return sum(gradients[1:], gradients[0]), None

    def unscaled(self, gradient: Any, scale: Array) -> Any:
        return self.wide(gradient) / self.wide(scale)

    def wide(self, tensor: Array) -> Array:
        """As float32, unless it is float64."""
        is_wide = self.tensors.dtype(tensor) in ("float32", "float64")
        return tensor if is_wide else self.tensors.math.cast(tensor, "float32")

    def norm(self, gradients: Sequence[Any]) -> Array:
        """The L2 norm of all their values together."""
        squares = [keras.ops.sum(keras.ops.square(self.wide(abs(one)))) for one in gradients]
        return keras.ops.sqrt(sum(squares[1:], squares[0]))

    def pack(self, scalars: Sequence[Array | float]) -> Array:
        """One vector, so that a step hands over one tensor."""
        if not scalars:
            return keras.ops.zeros((0,), "float32")
        values = [keras.ops.convert_to_tensor(scalar) for scalar in scalars]
        dtype = "float64" if "float64" in map(self.tensors.dtype, values) else "float32"
        return keras.ops.stack([self.tensors.math.cast(value, dtype) for value in values])
