"""Turns the raw tensors of a sampled step into a frame, and keeps the Run's schema up to date."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import numpy as np
import tensorflow as tf

from ..run import stats
from ..run.schema import Schema, Tensor
from ..run.store import Store
from . import activity
from .layout import Capture, Gradient, Layout, Output
from .sample import Sample
from .summary import Summary


class Framer:
    """Example: `store.append("frames", step, Framer(store).frame(capture))`."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._registered: WeakSet[Layout] = WeakSet()
        self._start: dict[str, Any] = {}  # each weight as it was first seen
        self._start_norms = np.empty(0)

    def frame(self, capture: Capture) -> dict[str, np.ndarray]:
        layout, tensors = capture.layout, capture.tensors
        if layout not in self._registered:
            self._registered.add(layout)
            register(self._store, layout)
        index = self._store.schema.index
        size = len(index)
        summary = Summary(2 * size)  # the second half is for each weight's distance from its start
        factor = functools.partial(_factor, capture)
        for weight in layout.weights:
            name, gradient = weight.name, weight.gradient
            if (before := capture.before.get(name)) is not None:
                row = index["weight", name]
                summary.add(row, before)
                summary.add(
                    size + row, before, self._start.setdefault(name, before), histogram=False
                )
            if gradient is not None:
                values = tensors[gradient.values]
                if gradient.rows is not None:
                    values, _ = _unique_rows(values, tensors[gradient.rows])
                    absent = math.prod(weight.variable.shape) - math.prod(values.shape)
                    summary.add_zeros(index["gradient", name], absent)
                summary.add(index["gradient", name], values, factor=factor(gradient.scale))
            elif weight.trained:
                summary.add_missing(index["gradient", name])
            if before is not None and name in capture.after:
                summary.add(index["update", name], capture.after[name], before)
        for output in layout.outputs:
            self._add_output(summary, output, capture, factor)
        units: dict[str, np.ndarray] = {}
        schema = self._store.schema
        arrays = summary.arrays(
            lambda: units.update(activity.shares(count_activity(capture, schema)))
        )
        found, moved = arrays["stats"][:size].copy(), arrays["stats"][size:]
        drift = np.stack([moved[:, stats.NORM], self._norms_at_start(found)], axis=1)
        return arrays | {"stats": found, "drift": drift} | units

    def _add_output(
        self, summary: Summary, output: Output, capture: Capture, factor: Callable[..., float]
    ) -> None:
        index = self._store.schema.index
        for piece in output.pieces:
            row = index["activation" if output.layer else "input", output.name]
            summary.add(row, capture.tensors[piece.values])
        if output.layer and capture.layout.backward:
            row = index["activation_gradient", output.name]
            summary.add_missing(row)
            for gradient in (piece.gradient for piece in output.pieces if piece.gradient):
                summary.add(row, capture.tensors[gradient.values], factor=factor(gradient.scale))

    def _norms_at_start(self, found: np.ndarray) -> np.ndarray:
        if new := len(found) - len(self._start_norms):
            self._start_norms = np.append(self._start_norms, np.full(new, np.nan))
        np.copyto(self._start_norms, found[:, stats.NORM], where=np.isnan(self._start_norms))
        return self._start_norms


def count_activity(capture: Capture, schema: Schema) -> dict[int, activity.Counts]:
    """The unit counts of every output, by its row in the schema."""
    found = {}
    for output in capture.layout.outputs:
        counts = []
        for piece in output.pieces if output.layer else ():
            mask = None if piece.mask is None else capture.tensors[piece.mask]
            values = capture.tensors[piece.values]
            if one := activity.count(values, mask, output.channels_first, output.bounds):
                counts.append(one)
        if counts:
            found[schema.index["activation", output.name]] = functools.reduce(operator.add, counts)
    return found


def register(store: Store, layout: Layout) -> None:
    """Add a Layout's layers and tensors to the schema. Known tensors keep their rows."""
    old = store.schema
    tensors = {(tensor.kind, tensor.name): tensor for tensor in old.tensors}
    for w in layout.weights:
        for kind in ("weight", "gradient", "update") if w.trained else ("weight", "update"):
            tensors[kind, w.name] = Tensor(kind, w.name, w.layer, w.dtype, w.shape, w.state)
    for o in layout.outputs:
        kinds = ["activation", "activation_gradient"] if layout.backward else ["activation"]
        for kind in kinds if o.layer else ["input"]:
            tensors.setdefault((kind, o.name), Tensor(kind, o.name, o.layer, o.dtype, o.shape))
    layers = {layer.name: layer for layer in layout.layers}
    if any(layer.name not in layers for layer in old.layers):
        layers = {layer.name: layer for layer in old.layers} | layers
    schema = Schema(list(layers.values()), list(tensors.values()), layout.skipped)
    if (document := schema.to_json()) != store.documents["schema"]:
        store.put("schema", document)


def sample(capture: Capture, step: int, loss: float) -> Sample:
    """The same tensors by name, as users and monitors take them."""

    def whole(gradient: Gradient, shape: Any = None) -> Any:
        values = capture.tensors[gradient.values]
        if gradient.scale is not None:  # float16 could not hold the unscaled values
            wide = tf.float64 if values.dtype == tf.float64 else tf.float32
            values = tf.cast(values, wide) * _factor(capture, gradient.scale)
        if gradient.rows is None:
            return values
        values, rows = _unique_rows(values, capture.tensors[gradient.rows])
        return tf.IndexedSlices(values, rows, tf.constant(shape, rows.dtype))

    weights = [weight for weight in capture.layout.weights if weight.name in capture.before]
    outputs = [output for output in capture.layout.outputs if output.layer]
    return Sample(
        step=step,
        loss=loss,
        weights={w.name: capture.before[w.name] for w in weights},
        updated={w.name: capture.after[w.name] for w in weights if w.name in capture.after},
        gradients={w.name: w.gradient and whole(w.gradient, w.shape) for w in weights if w.trained},
        activations={o.name: [capture.tensors[p.values] for p in o.pieces] for o in outputs},
        activation_gradients={
            o.name: [whole(p.gradient) for p in o.pieces if p.gradient] for o in outputs
        },
        variables={w.name: w.variable for w in weights},
        layer_of={w.name: w.layer for w in weights} | {o.name: o.layer for o in outputs},
    )


def _factor(capture: Capture, scale: int | None) -> float:
    if scale is None:
        return 1.0
    value = float(capture.tensors[scale])
    return 1 / value if value > 0 else math.nan


def _unique_rows(values: Any, rows: Any) -> tuple[Any, Any]:
    unique, places = tf.unique(rows)
    return tf.math.unsorted_segment_sum(values, places, tf.size(unique)), unique
