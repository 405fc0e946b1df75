"""`tw.trace`: the raw tensors of every layer call in some eager code."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import keras
import tensorflow as tf

from ..capture import private
from ..capture.layers import Node, walk
from ..capture.taps import Call, Pass, Recording, variable_key
from ..monitors.forward import check_model
from ..run.names import unknown


@dataclass(frozen=True, eq=False)
class TracedCall:
    """One call of a layer, or one tap. With several outputs, the two output fields are lists."""

    name: str
    output: Any = field(repr=False)
    output_gradient: Any = field(repr=False)  # None if no backward pass reached it
    weights: dict[str, Any] = field(repr=False)  # the layer's own, as they were at the call
    # Of that backward pass, so summed over a shared layer's calls. A sparse one stays sparse.
    weight_gradients: dict[str, Any] = field(repr=False)


class _Calls(list[Call]):
    """Notes the weights as each call ends, since an optimizer may change them afterwards."""

    def __init__(self) -> None:
        self.weights: dict[int, dict[int, Any]] = {}

    def append(self, call: Call) -> None:
        super().append(call)
        if not isinstance(call.source, str):
            inner = {id(w) for layer in private.sublayers(call.source) for w in layer.weights}
            own = [weight for weight in call.source.weights if id(weight) not in inner]
            # An update copies a buffer that is held, so this copies nothing now.
            self.weights[id(call)] = {id(w): tf.convert_to_tensor(w.value) for w in own}


class trace:
    """Records every sublayer's output, weights and their gradients, for each eager call.

    Example:
        with tw.trace(model) as t:
            with tf.GradientTape() as tape:
                loss = loss_fn(y, model(x, training=True))
            tape.gradient(loss, model.trainable_weights)
        t["dense"][0].output_gradient

    Iterating gives the calls in forward order; indexing by a name gives that layer's calls.
    """

    def __init__(self, layer: Any) -> None:
        check_model(layer, "trace")
        self._root = layer
        self._recording: Recording | None = None
        self._calls: list[TracedCall] = []

    def __enter__(self) -> Self:
        if not tf.executing_eagerly():
            raise RuntimeError("trace records eager code. Inside a tf.function, use tw.tap.")
        if self._recording is not None:
            raise RuntimeError("This trace is open already. Make another with tw.trace(layer).")
        self._heard = _Calls()
        self._recording = Recording(calls=self._heard, every_pass=True).__enter__()
        return self

    def __exit__(self, error: object, *_: object) -> None:
        assert self._recording is not None
        self._recording.__exit__()
        self._calls, self._recording, self._heard = self.calls, None, _Calls()
        if not self._calls and error is None:
            warnings.warn(
                f"The trace saw no eager call of {self._root.name!r}. It cannot see into a "
                "tf.function, which fit and predict use unless compiled with run_eagerly=True.",
                RuntimeWarning,
                stacklevel=2,
            )

    @property
    def calls(self) -> list[TracedCall]:
        """Every call so far, in the order they ended."""
        if self._recording is None:
            return list(self._calls)
        nodes = {id(node.layer): node for node in walk([self._root])}
        if private.sublayers(self._root) and not nodes[id(self._root)].weights:
            del nodes[id(self._root)]
        ours = [c for c in self._heard if isinstance(c.source, str) or id(c.source) in nodes]
        return [self._resolve(call, nodes.get(id(call.source))) for call in ours]

    @property
    def layers(self) -> list[str]:
        """The names of the layers and taps that were called, in forward order."""
        return list(dict.fromkeys(call.name for call in self.calls))

    def __getitem__(self, name: str) -> list[TracedCall]:
        if found := [call for call in self.calls if call.name == name]:
            return found
        raise unknown("layer", name, self.layers)

    def __iter__(self) -> Iterator[TracedCall]:
        return iter(self.calls)

    def __len__(self) -> int:
        return len(self.calls)

    def __repr__(self) -> str:
        return f"<trace of {self._root.name!r}: {len(self)} calls of {len(self.layers)} layers>"

    def _resolve(self, call: Call, node: Node | None) -> TracedCall:
        passes = self._passes_through(call)
        outputs = [_latest(passes, "outputs", id(output)) for output in call.outputs]
        values = self._heard.weights.get(id(call), {})
        own = {
            name.removeprefix(f"{node.name}/"): weight
            for name, weight in (node.weights.items() if node else ())
            if node and id(weight) in values
        }
        return TracedCall(
            name=node.name if node else call.source,
            output=call.outputs[0] if len(outputs) == 1 else call.outputs,
            output_gradient=outputs[0] if len(outputs) == 1 else outputs,
            weights={name: values[id(weight)] for name, weight in own.items()},
            weight_gradients={
                name: _latest(passes, "weights", variable_key(weight))
                for name, weight in own.items()
            },
        )

    def _passes_through(self, call: Call) -> list[Pass]:
        assert self._recording is not None
        ids = [id(output) for output in call.outputs]
        later = [one for one in self._recording.passes if any(i in one.outputs for i in ids)]
        reached = [one for one in later if any(one.outputs.get(i) is not None for i in ids)]
        if reached or not any(map(private.has_logits, call.outputs)):
            return reached
        # Keras's cross-entropies go round a softmax, straight to the logits behind it.
        fed = [id(x) for x in call.inputs if later and id(x) in later[0].outputs]
        return (
            [p for p in later if any(p.outputs[i] is not None for i in fed)] if fed else later[:1]
        )


def _latest(passes: list[Pass], field: str, key: int) -> Any:
    """The last gradient that these passes gave, without the loss scale."""
    for one in reversed(passes):
        if (gradient := getattr(one, field).get(key)) is None:
            continue
        if one.scale is None:
            return gradient
        sparse = isinstance(gradient, tf.IndexedSlices)
        values = gradient.values if sparse else gradient
        wide = keras.backend.result_type(values.dtype.name, "float32")
        values = tf.cast(values, wide) / tf.cast(one.scale, wide)
        return (
            tf.IndexedSlices(values, gradient.indices, gradient.dense_shape) if sparse else values
        )
    return None
