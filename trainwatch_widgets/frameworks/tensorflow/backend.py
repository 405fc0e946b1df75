"""TensorFlow as Keras's back end: ragged tensors, sparse gradients, unknown shapes, replicas."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from ...protocols.model import Shape
from ...protocols.tensors import Array
from ..keras.backend import Backend
from . import private
from .rounding import safe_to_read
from .tensors import TENSORS

_OPERATIONS = {"Relu": "relu", "Relu6": "relu6", "Tanh": "tanh", "Sigmoid": "sigmoid"}
_LAYOUTS = {tf.RaggedTensor: "a ragged tensor", tf.SparseTensor: "a sparse tensor"}


class TensorFlowBackend(Backend):
    tensors, dropouts = TENSORS, (tf.nn,)

    def is_dense(self, value: object) -> bool:
        return isinstance(value, tf.Tensor)

    def is_tensor(self, value: object) -> bool:
        return tf.is_tensor(value)

    def gradient(
        self, network: Any, function: Callable[[list[Array]], Array], values: list[Array]
    ) -> list[Array | None]:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(values)
            result = function(values)
        return [g if g is None else tf.convert_to_tensor(g) for g in tape.gradient(result, values)]

    def layout_of(self, value: object) -> str:
        return _LAYOUTS.get(type(value), "not a tensor")

    def shape(self, tensor: Array) -> Shape | None:
        return None if tensor.shape.rank is None else tuple(tensor.shape)

    def size(self, tensor: Array) -> Array:
        return tf.cast(tf.size(tensor), tf.float32)

    def key(self, variable: Any) -> int:
        return id(variable.value if isinstance(variable, keras.Variable) else variable)

    def value(self, variable: Any) -> Array:
        # This copies nothing now. An update copies a buffer that is still held.
        return tf.convert_to_tensor(variable)

    def replica(self) -> int:
        return private.replica()

    def has_logits(self, tensor: Array) -> bool:
        return private.has_logits(tensor)

    def activation_of(self, tensor: Array) -> str | None:
        return _OPERATIONS.get(tensor.op.type) if tf.is_symbolic_tensor(tensor) else None

    def traced_once(self, function: Callable[..., Any]) -> Callable[..., Any]:
        # It has to be inlined. As a call it would run late, and hold its arguments until then.
        return private.function_of_its_own(function)

    def dense(self, gradient: Any) -> Array:
        return tf.convert_to_tensor(gradient)

    def summed(self, gradients: Sequence[Any]) -> tuple[Array, Array | None]:
        if not all(isinstance(part, tf.IndexedSlices) for part in gradients):
            dense = [tf.convert_to_tensor(part) for part in gradients]
            return tf.add_n(dense) if dense[1:] else dense[0], None
        values = tf.concat([part.values for part in gradients], 0)
        return values, tf.concat([part.indices for part in gradients], 0)

    def unscaled(self, gradient: Any, scale: Array) -> Any:
        is_sparse = isinstance(gradient, tf.IndexedSlices)
        values = self.wide(gradient.values if is_sparse else gradient)
        values /= tf.cast(scale, values.dtype)
        if is_sparse:
            return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
        return values

    def norm(self, gradients: Sequence[Any]) -> Array:
        halves = [self._half_sum_of_squares(gradient) for gradient in gradients]
        if len({half.dtype for half in halves}) > 1:
            halves = [tf.cast(half, tf.float64) for half in halves]
        return tf.sqrt(tf.add_n(halves) * 2)

    def _half_sum_of_squares(self, gradient: Any) -> Array:
        """`l2_loss` reads the tensor once, in one operation, and makes no copy of it."""
        is_sparse = isinstance(gradient, tf.IndexedSlices)
        values = safe_to_read(tf.convert_to_tensor(gradient.values if is_sparse else gradient))
        values = self.wide(tf.abs(values) if values.dtype.is_complex else values)
        return tf.nn.l2_loss(_with_each_row_once(gradient, values) if is_sparse else values)

    def pack(self, scalars: Sequence[Array | float]) -> Array:
        values = [tf.convert_to_tensor(scalar) for scalar in scalars]
        dtype = tf.float64 if any(value.dtype == tf.float64 for value in values) else tf.float32
        return tf.stack([tf.cast(value, dtype) for value in values]) if values else tf.zeros(0)


def _with_each_row_once(gradient: Any, values: Array) -> Array:
    """Add up the slices of a row that was looked up several times, in the place of the first.

    Unlike `tf.unique`, this keeps every shape fixed, which XLA needs.
    """
    rows = gradient.indices
    height = tf.reduce_max(rows) + 1 if gradient.dense_shape is None else gradient.dense_shape[0]
    first = tf.math.unsorted_segment_min(tf.range(tf.size(rows)), rows, height)
    return tf.math.unsorted_segment_sum(values, tf.gather(first, rows), tf.size(rows))


BACKEND = TensorFlowBackend()
