"""The numbers recorded for every step: the batch's own losses, the rate, the running metrics."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import tensorflow as tf

from .taps import Recording


def collect(recording: Recording, logs: Any, metrics: Collection[str]) -> dict[str, Any]:
    """Scalar tensors by name. `metrics` names the logs that average over the epoch."""
    own = _tracked(recording)
    running = {}
    for name, value in logs.items() if isinstance(logs, Mapping) else ():
        if isinstance(name, str) and name not in own and _is_scalar(value):
            if name in metrics or any(value is result for _, result in recording.running):
                running[f"running_{name}"] = value
            else:
                own[name] = value
    passes = _by_order(recording.passes)
    if "loss" not in own and (len(passes) == 1 or not any("loss" in name for name in own)):
        for i, replicas in enumerate(passes):
            if all(isinstance(one.loss, tf.Tensor) for one in replicas):
                own[_numbered("loss", i)] = tf.add_n([tf.reduce_sum(one.loss) for one in replicas])
    first = {id(update.optimizer): update for update in reversed(recording.updates)}
    for i, key in enumerate(dict.fromkeys(id(update.optimizer) for update in recording.updates)):
        own[_numbered("learning_rate", i)] = first[key].learning_rate
        if first[key].scale is not None:
            own[_numbered("loss_scale", i)] = first[key].scale
    losses_first = sorted(own.items(), key=lambda item: (item[0] != "loss", not is_loss(item[0])))
    return dict(losses_first) | running


def is_loss(name: str) -> bool:
    return "loss" in name and not name.startswith(("loss_scale", "running_"))


def pack(scalars: Mapping[str, Any]) -> Any:
    """One vector, so that a step hands over one tensor."""
    values = list(scalars.values())
    dtype = tf.float64 if any(value.dtype == tf.float64 for value in values) else tf.float32
    return tf.stack([tf.cast(value, dtype) for value in values]) if values else tf.zeros(0)


def _tracked(recording: Recording) -> dict[str, Any]:
    """What this step alone gave to each Mean tracker."""
    given: dict[str, list[tuple[Any, Any]]] = {}
    for metric, values, weight in recording.means:
        if isinstance(values, tf.Tensor) and getattr(weight, "shape", ()) == ():
            given.setdefault(metric.name, []).append((values, 1 if weight is None else weight))
    means = {}
    for name, parts in given.items():
        values = [v if _is_scalar(v) else tf.reduce_mean(v) for v, _ in parts]
        if len(parts) > 1:
            weights = [tf.cast(w, v.dtype) * tf.cast(tf.size(v), v.dtype) for v, w in parts]
            weighted = map(tf.math.multiply_no_nan, values, weights)
            values = [tf.add_n(list(weighted)) / tf.add_n(weights)]
        means[name] = values[0]
    return means


def _by_order(passes: list[Any]) -> list[list[Any]]:
    """Each backward pass of the step, with its copies on the other replicas."""
    replicas: dict[int, list[Any]] = {}
    for one in passes:
        replicas.setdefault(one.replica, []).append(one)
    return [list(copies) for copies in zip(*replicas.values(), strict=False)]


def _numbered(name: str, index: int) -> str:
    return f"{name}_{index + 1}" if index else name


def _is_scalar(value: Any) -> bool:
    if not isinstance(value, tf.Tensor) or value.shape.rank != 0:
        return False
    return value.dtype.is_floating or value.dtype.is_integer


def numbers(logs: Any) -> dict[str, float]:
    """The entries of Keras's logs that are single numbers."""
    found = {}
    for name, value in logs.items() if isinstance(logs, Mapping) else ():
        if not isinstance(value, str | bytes) and getattr(value, "shape", ()) == ():
            with suppress(TypeError, ValueError):
                found[str(name)] = float(value)
    return found
