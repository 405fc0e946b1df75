"""Taps that note what a step computes, and leave every tensor it passes on untouched.

They sit on Keras's and TensorFlow's classes, only while a `Recording` is open, and ignore all that
happens on other threads or in other graphs. Nothing is ever set on a model.
"""

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import keras
import tensorflow as tf

from . import private


@dataclass(frozen=True, eq=False)
class Call:
    """One call of a layer, or one named tensor."""

    source: Any  # the layer, or the name given to `note`
    inputs: list[Any]
    outputs: list[Any]
    masks: list[Any]


@dataclass(frozen=True, eq=False)
class Pass:
    """One backward pass for some weights."""

    replica: int
    loss: Any  # unscaled
    scale: Any  # what the loss was multiplied by, or None
    weights: dict[int, Any]  # gradients, by `variable_key`
    outputs: dict[int, Any]  # gradients, by the id of the output


@dataclass(frozen=True, eq=False)
class Update:
    """One call of an optimizer."""

    replica: int
    optimizer: Any
    learning_rate: Any
    scale: Any
    weights: dict[int, Any]


@dataclass(eq=False)
class Recording:
    """Collects what the code inside `with Recording() as recording:` does, eager or traced."""

    outputs: bool = True  # False leaves out layers' outputs and their gradients
    every_pass: bool = False  # True also takes backward passes that ask for no weight
    calls: list[Call] = field(default_factory=list)  # in the order they ended
    passes: list[Pass] = field(default_factory=list)
    updates: list[Update] = field(default_factory=list)
    means: list[tuple[Any, Any, Any]] = field(default_factory=list)  # metric, values, weight
    running: list[tuple[Any, Any]] = field(default_factory=list)  # metric, result

    def __enter__(self) -> Self:
        self._graph = _current_graph()
        self._thread = threading.get_ident()
        self._scaled: dict[int, list[tuple[Any, Any, Any]]] = {}  # by replica: scaled, loss, scale
        _open(self)
        return self

    def __exit__(self, *_: object) -> None:
        _close(self)

    def _is_here(self) -> bool:
        if self._graph is not _current_graph():
            return False
        # A graph belongs to one trace. Eager code is ours on our thread and on its replicas'.
        same_thread = self._thread == threading.get_ident()
        return self._graph is not None or same_thread or tf.distribute.has_strategy()


_recordings: list[Recording] = []
_originals: list[tuple[type, str, Any]] = []
_lock = threading.Lock()
_inside = threading.local()


def variable_key(variable: Any) -> int:
    """The same for a Keras variable and for the TensorFlow variable in it."""
    return id(variable.value if isinstance(variable, keras.Variable) else variable)


def is_float(value: Any) -> bool:
    return isinstance(value, tf.Tensor) and value.dtype.is_floating


def note(name: str, tensor: Any) -> None:
    """Have the open recordings treat a tensor as the output of a layer of this name."""
    for recording in _listening():
        if recording.outputs:
            recording.calls.append(Call(name, [], [tensor], [private.mask_of(tensor)]))


def _current_graph() -> Any:
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()


def _listening() -> list[Recording]:
    if getattr(_inside, "busy", False):
        return []
    return [recording for recording in _recordings if recording._is_here()]


def _unheard(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call something whose inner workings (a recomputed layer, an inner optimizer) don't count."""
    _inside.busy = True
    try:
        return function(*args, **kwargs)
    finally:
        _inside.busy = False


def _call(heard: list[Recording], original: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = original(layer, *args, **kwargs)
    outputs = keras.tree.flatten(result)
    if not any(isinstance(output, keras.KerasTensor) for output in outputs):
        inputs = keras.tree.flatten((args, kwargs))
        call = Call(layer, inputs, outputs, [private.mask_of(output) for output in outputs])
        for recording in heard:
            if recording.outputs:
                recording.calls.append(call)
    return result


def _gradient(
    heard: list[Recording],
    original: Any,
    tape: Any,
    /,
    target: Any,
    sources: Any,
    *a: Any,
    **k: Any,
) -> Any:
    flat = tf.nest.flatten(sources)
    is_weight = [isinstance(source, keras.Variable | tf.Variable) for source in flat]
    heard = [recording for recording in heard if any(is_weight) or recording.every_pass]
    if not heard:
        return original(tape, target, sources, *a, **k)
    # Asking the same backward pass for more sources needs no change to the forward pass.
    outputs = {id(o): o for r in heard for call in r.calls for o in call.outputs if is_float(o)}
    result, extra = _unheard(original, tape, target, [sources, list(outputs.values())], *a, **k)
    pairs = zip(flat, tf.nest.flatten(result), is_weight, strict=True)
    weights = {variable_key(source): gradient for source, gradient, keep in pairs if keep}
    replica = private.replica()
    for recording in heard:
        scalings = recording._scaled.get(replica, [])
        found = [scaling for scaling in scalings if scaling[0] is target]
        if found:
            _, loss, scale = found[-1]
        else:  # the scaled loss may have been changed again before it came here
            scale = scalings[-1][2] if scalings else None
            loss = target if scale is None else None
        gradients = dict(zip(outputs, extra, strict=True))
        recording.passes.append(Pass(replica, loss, scale, weights, gradients))
    return result


def _scale_loss(heard: list[Recording], original: Any, optimizer: Any, /, loss: Any) -> Any:
    scaled = original(optimizer, loss)
    if scaled is not loss:
        scaling = (scaled, loss, original(optimizer, tf.ones((), loss.dtype)))
        for recording in heard:
            recording._scaled.setdefault(private.replica(), []).append(scaling)
    return scaled


def _apply(
    heard: list[Recording],
    original: Any,
    optimizer: Any,
    /,
    grads: Any,
    trainable_variables: Any = None,
) -> Any:
    if trainable_variables is not None:
        trainable_variables = list(trainable_variables)
    weights = dict(zip(map(variable_key, trainable_variables or ()), grads, strict=False))
    rate, replica = tf.convert_to_tensor(optimizer.learning_rate), private.replica()
    for recording in heard:
        scalings = recording._scaled.get(replica)
        scale = scalings[-1][2] if scalings else None
        recording.updates.append(Update(replica, optimizer, rate, scale, weights))
    return _unheard(original, optimizer, grads, trainable_variables)


def _update_mean(
    heard: list[Recording], original: Any, metric: Any, /, values: Any, sample_weight: Any = None
) -> Any:
    if type(metric) is keras.metrics.Mean:  # a loss tracker, not an accuracy
        for recording in heard:
            recording.means.append((metric, values, sample_weight))
    return original(metric, values, sample_weight=sample_weight)


def _mean_result(heard: list[Recording], original: Any, metric: Any, /) -> Any:
    result = original(metric)
    for recording in heard:
        recording.running.append((metric, result))
    return result


_TAPS: list[tuple[type, str, Callable[..., Any]]] = [
    (keras.layers.Layer, "__call__", _call),
    (tf.GradientTape, "gradient", _gradient),
    (keras.optimizers.Optimizer, "scale_loss", _scale_loss),
    (keras.optimizers.LossScaleOptimizer, "scale_loss", _scale_loss),
    (keras.optimizers.Optimizer, "apply", _apply),
    (keras.optimizers.LossScaleOptimizer, "apply", _apply),
    (keras.metrics.Mean, "update_state", _update_mean),
    (keras.metrics.Mean, "result", _mean_result),
]


@functools.cache
def _tapped(original: Any, tap: Callable[..., Any]) -> Any:
    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        heard = _listening()
        return tap(heard, original, *args, **kwargs) if heard else original(*args, **kwargs)

    return private.unconverted(method)


def _open(recording: Recording) -> None:
    global _recordings
    with _lock:
        if not _recordings:
            for owner, name, tap in _TAPS:
                _originals.append((owner, name, vars(owner).get(name)))
                setattr(owner, name, _tapped(getattr(owner, name), tap))
        _recordings = [*_recordings, recording]


def _close(recording: Recording) -> None:
    global _recordings
    with _lock:
        _recordings = [other for other in _recordings if other is not recording]
        while _originals and not _recordings:
            owner, name, original = _originals.pop()
            if original is None:
                delattr(owner, name)
            else:
                setattr(owner, name, original)
