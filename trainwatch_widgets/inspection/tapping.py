"""`tw.tap`: a look at any tensor inside a `call`."""

import builtins
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from ..capture import private, taps
from ..run.names import choose


def _rms(x: Any) -> Any:
    return tf.sqrt(tf.reduce_mean(x * x))


_STATISTICS: dict[str, Callable[[Any], Any]] = {
    "mean": tf.reduce_mean,
    "std": tf.math.reduce_std,
    "min": tf.reduce_min,
    "max": tf.reduce_max,
    "rms": _rms,
    "norm": tf.norm,
    "abs_mean": lambda x: tf.reduce_mean(abs(x)),
    "abs_max": lambda x: tf.reduce_max(abs(x)),
    "zero_fraction": tf.math.zero_fraction,
    "non_finite": lambda x: tf.math.count_nonzero(~tf.math.is_finite(x)),
}

Summary = str | Sequence[str] | Callable[[Any], Any]


def tap(name: str, *, print: bool = False, summary: Summary = "std") -> Callable[[Any], Any]:
    """An identity that records a tensor and its gradient in an active Watch or trace.

    Example:
        def call(self, x):
            scores = tw.tap("scores")(x @ self.keys)

    Args:
        name: what the Run calls it, as if it were a layer.
        print: also print a summary of the tensor, and of its gradient, each time they are
            computed, in graph mode too.
        summary: a statistic's name, several names, or a function of the tensor.
    """
    if not isinstance(name, str) or not name:
        raise TypeError(f'A tap needs a name, as in tw.tap("scores")(x). Received: {name!r}.')
    if callable(summary):
        shown = {getattr(summary, "__name__", "summary").strip("<>"): summary}
    else:
        names = summary if isinstance(summary, list | tuple) else [summary]
        shown = {n: _STATISTICS[choose("statistic", n, _STATISTICS)] for n in names}

    def show(x: Any) -> Any:
        return tf.nest.map_structure(lambda t: _printed(name, t, shown), x)

    def one(label: str, x: Any) -> Any:
        if print:
            x = _printed(label, x, shown)
        taps.note(label, x)
        return x

    def identity(x: Any) -> Any:
        flat = tf.nest.flatten(x)
        if any(isinstance(leaf, keras.KerasTensor) for leaf in flat):
            # Between the layers of a Functional model, a tap has to be a layer too.
            if not print:
                return keras.layers.Identity(name=name)(x)
            layer = keras.layers.Lambda(show, output_shape=lambda shape: shape, name=name)
            layer.compute_mask = lambda _, mask=None: mask
            layer.supports_masking = True
            return layer(x)
        if not tf.nest.is_nested(x):
            return one(name, x)
        return tf.nest.pack_sequence_as(x, [one(f"{name}:{i}", t) for i, t in enumerate(flat)])

    return identity


def _printed(name: str, x: Any, shown: dict[str, Callable[[Any], Any]]) -> Any:
    if not taps.is_float(x):
        return x
    if private.in_xla():
        warnings.warn(
            f"XLA cannot print, so the tap {name!r} is silent. Compile with jit_compile=False.",
            RuntimeWarning,
            stacklevel=2,
        )
        return x

    def say(what: str, tensor: Any) -> None:
        wide = tf.cast(tf.convert_to_tensor(tensor), tf.float64)  # float32 squares overflow
        parts = [part for key, statistic in shown.items() for part in (key, statistic(wide))]
        if tf.executing_eagerly():  # Python's own print reaches the cell in every notebook
            builtins.print(what, *map(np.asarray, parts))
        else:
            tf.print(what, *parts, output_stream=sys.stdout)

    @tf.custom_gradient
    def through(x: Any) -> Any:
        def back(gradient: Any) -> Any:
            say(f"{name} gradient:", gradient)
            return gradient

        return tf.identity(x), back

    say(f"{name}:", x)
    result = through(x)
    private.carry(x, result)
    return result
