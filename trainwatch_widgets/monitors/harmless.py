"""Run a model with taps in place, and leave it as it was."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from ..capture import private
from ..capture.harvest import harvest
from ..capture.layout import Capture, Layout
from ..capture.taps import Recording
from .batches import each

_WRITES = ("Assign", "ResourceScatter", "Rng", "StatefulUniform", "StatefulStandard")


class Harmless:
    """Calls `body(data)` in a graph of its own, which has its own TensorFlow random streams.

    Whatever the body writes (moving means, seeds, recurrent states, metrics) is put back by
    `restore`. A body that cannot be traced runs eagerly.
    """

    def __init__(self, body: Callable[[Any], Any], models: Sequence[Any]) -> None:
        self.traces = 0
        self._body, self._models = body, models
        self._spec: Any = None
        self._graph: Any = None
        self._is_eager = False
        self._layout = Layout()
        self._writable: list[Any] = []
        self._saved: dict[int, tuple[Any, Any]] = {}

    def __call__(self, data: Any) -> tuple[Any, Capture]:
        data = each(_as_tensor, data)
        if not self._is_eager and not self._fits(data):
            self._trace(data)
        if self._is_eager:
            owned = [v for m in self._models for v in (*m.variables, *m.metrics_variables)]
            self._writable = [variable for variable in owned if not variable.trainable]
        for variable in self._writable:
            if id(variable) not in self._saved:
                self._saved[id(variable)] = (variable, tf.convert_to_tensor(variable))
        result, tensors = (self._tapped if self._is_eager else self._graph)(data)
        return result, Capture(self._layout, tensors, {}, {})

    def restore(self) -> None:
        while self._saved:
            variable, value = self._saved.popitem()[1]
            variable.assign(value)

    def _tapped(self, data: Any) -> tuple[Any, list[Any]]:
        with Recording() as recording:
            result = self._body(data)
        self._layout, tensors = harvest(recording, self._models)
        return result, tensors

    def _fits(self, data: Any) -> bool:
        pairs = zip(tf.nest.flatten(self._spec), tf.nest.flatten(data), strict=True)
        return self._graph is not None and all(
            s is None or s.is_compatible_with(x) for s, x in pairs
        )

    def _trace(self, data: Any) -> None:
        spec = each(_any_batch, data)
        if self._spec is not None:  # sizes that have changed once are left open
            spec = each(lambda a, b: a.most_specific_common_supertype([b]) or a, spec, self._spec)
        self._spec = spec
        self.traces += 1
        try:
            self._graph = tf.function(lambda x: self._tapped(x)).get_concrete_function(spec)
        except Exception:  # if the data is at fault, the eager call will say so more clearly
            self._is_eager = True
            return
        kinds = private.operation_types(self._graph.graph)
        writes = any(kind.startswith(_WRITES) for kind in kinds)
        self._writable = list(self._graph.variables) if writes else []


def _as_tensor(array: Any) -> Any:
    return array if tf.is_tensor(array) else tf.convert_to_tensor(array)


def _any_batch(tensor: Any) -> Any:
    shape = [None, *tensor.shape[1:]]
    if isinstance(tensor, tf.RaggedTensor):
        return tf.RaggedTensorSpec(shape, tensor.dtype, tensor.ragged_rank, tensor.row_splits.dtype)
    kind = tf.SparseTensorSpec if isinstance(tensor, tf.SparseTensor) else tf.TensorSpec
    return kind(shape, tensor.dtype)
