"""One worker's share of a step, and how the shares of all add up."""

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from ..run import bins, stats
from ..run.schema import Schema, Tensor
from . import activity, framer
from .layout import Capture, Gradient
from .summary import Summary
from .taps import Recording

_WEIGHT = "\0"  # starts the name of a scalar that says how another is pooled
_ADDS_UP = -1.0
_COUNTED = ("active", "magnitude", "position_active", "position_seen")


def weigh(recording: Recording, result: Any, found: Mapping[str, Any]) -> dict[str, Any]:
    """More scalars for a step to hand over, which `pool_scalars` uses up."""
    weights: dict[str, Any] = {}
    for metric, values, weight in recording.means:
        if metric.name in found and tf.is_tensor(values) and getattr(weight, "shape", ()) == ():
            size = tf.cast(tf.size(values), tf.float32)
            size *= tf.cast(1 if weight is None else weight, tf.float32)
            weights[metric.name] = weights.get(metric.name, 0.0) + size
    returned = result if isinstance(result, Mapping) else ()
    for name in found:
        # What the tape differentiated is this worker's part of a sum, as its gradients are.
        if name.rstrip("_0123456789") == "loss" and name not in returned:
            weights.setdefault(name, tf.constant(_ADDS_UP))
    return {_WEIGHT + name: weight for name, weight in weights.items()}


def pool_scalars(names: Sequence[str], rows: np.ndarray) -> tuple[tuple[str, ...], np.ndarray]:
    """The step's scalars, from one row for each worker."""
    columns = dict(zip(names, rows.T, strict=True))
    pooled = {}
    for name, values in columns.items():
        if name.startswith(_WEIGHT):
            continue
        weights = columns.get(_WEIGHT + name, np.ones(len(values)))
        seen = weights > 0  # a worker's part of a last batch can be empty
        with np.errstate(invalid="ignore"):
            if weights[0] == _ADDS_UP:
                pooled[name] = values.sum()
            elif (values == values[0]).all() or not seen.any():
                pooled[name] = values[0]
            else:
                pooled[name] = np.average(values[seen], weights=weights[seen])
    return tuple(pooled), np.array(list(pooled.values()))


class Share:
    """What one worker adds to a sampled step: `arrays` to send to all, `gradients` to sum."""

    def __init__(self, capture: Capture) -> None:
        self._capture, layout = capture, capture.layout
        sample = framer.sample(capture, 0, math.nan)
        found = {name: g for name, g in sample.gradients.items() if g is not None}
        self._sparse = {name: g for name, g in found.items() if isinstance(g, tf.IndexedSlices)}
        self._dense = {n: tuple(g.shape) for n, g in found.items() if n not in self._sparse}
        self._type = np.float64 if tf.float64 in {g.dtype for g in found.values()} else np.float32
        dense = [np.asarray(found[name], self._type) for name in self._dense]
        self.gradients = np.concatenate([np.empty(0, self._type), *dense], axis=None)

        series: dict[tuple[str, str], list[Any]] = {}
        for output in layout.outputs:
            values = [capture.tensors[piece.values] for piece in output.pieces]
            series["activation" if output.layer else "input", output.name] = values
            if output.layer and layout.backward:
                series["activation_gradient", output.name] = sample.activation_gradients[
                    output.name
                ]
        self._series = list(series)
        summary = Summary(len(series))
        for row, tensors in enumerate(series.values()):
            summary.add_missing(row)
            for tensor in tensors:
                summary.add(row, tensor)
        summed = summary.arrays()
        counts = framer.count_activity(capture, Schema((), [Tensor(*key, "") for key in series]))
        heads = [(row, c.samples, c.saturated, c.is_spatial) for row, c in counts.items()]
        self.arrays = [
            *(summed[name] for name in ("stats", "hist_keys", "hist_counts")),
            *(part.numpy() for g in self._sparse.values() for part in (g.values, g.indices)),
            np.reshape(heads, (-1, 4)),
            *(getattr(c, name) for c in counts.values() for name in _COUNTED),
        ]
        self._everyone: Sequence[Sequence[np.ndarray]] = ()

    @property
    def form(self) -> Any:
        """What must be the same on all workers for their shares to add up."""
        return [self._dense, list(self._sparse), self._series, self._type.__name__]

    def whole(self, everyone: Sequence[Sequence[np.ndarray]], keep_outputs: bool) -> Capture:
        """The capture with all workers' gradients, once `gradients` has been summed.

        Outputs stay this worker's, for monitors, until `merge` replaces what is made of them.
        """
        self._everyone, capture = everyone, self._capture
        tensors = {place: capture.tensors[place] for place in capture.layout.places()}

        def put(array: np.ndarray) -> int:
            place = -len(tensors) - 1  # no step has these
            with tf.device("CPU:0"):
                tensors[place] = tf.convert_to_tensor(array)
            return place

        ends = np.cumsum([math.prod(shape) for shape in self._dense.values()], dtype=np.int64)
        parts = zip(self._dense.items(), np.split(self.gradients, ends), strict=False)
        summed = {name: Gradient(put(part.reshape(shape))) for (name, shape), part in parts}
        for i, name in enumerate(self._sparse):
            values, rows = (np.concatenate([a[3 + 2 * i + k] for a in everyone]) for k in (0, 1))
            summed[name] = Gradient(
                put(values.astype(self._type)), None, put(rows.astype(np.int64))
            )
        layout = replace(
            capture.layout,
            weights=[replace(w, gradient=summed.get(w.name)) for w in capture.layout.weights],
            outputs=[o if keep_outputs else replace(o, pieces=[]) for o in capture.layout.outputs],
        )
        return replace(capture, layout=layout, tensors=tensors)

    def merge(self, frame: dict[str, np.ndarray], schema: Schema) -> dict[str, np.ndarray]:
        """The frame, with every output measured on all workers' batches."""
        rows = np.array([schema.index[key] for key in self._series], np.int64)
        table = frame["stats"].copy()
        table[rows] = stats.pool(np.stack([arrays[0] for arrays in self._everyone]))
        others = ~np.isin(frame["hist_keys"] // bins.BINS, rows)
        keys, heights = [frame["hist_keys"][others]], [frame["hist_counts"][others]]
        counted: dict[int, list[activity.Counts]] = {}
        for arrays in self._everyone:
            row, column = np.divmod(arrays[1].astype(np.int64), bins.BINS)
            keys.append(rows[row] * bins.BINS + column)
            heights.append(arrays[2])
            heads, *rest = arrays[3 + 2 * len(self._sparse) :]
            for i, (at, samples, saturated, is_spatial) in enumerate(heads):
                parts = dict(zip(_COUNTED, rest[i * len(_COUNTED) :], strict=False))
                one = activity.Counts(int(samples), saturated, **parts, is_spatial=bool(is_spatial))
                counted.setdefault(int(rows[int(at)]), []).append(one)
        hist_keys, hist_counts = bins.add(keys, heights)
        totals = {row: functools.reduce(operator.add, each) for row, each in counted.items()}
        merged = {"stats": table, "hist_keys": hist_keys, "hist_counts": hist_counts}
        return frame | merged | activity.shares(totals)
