"""Turns the raw tensors of a sampled step into a frame, and keeps the Run's schema up to date."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

import numpy as np

from ..protocols.layout import AttentionCall, Capture, Layout, Place, Weight
from ..protocols.tensors import Array, Tensors
from ..reduce import activity, attention
from ..reduce.digest import Digest, thinned
from ..reduce.in_place import MixedPlan
from ..reduce.plan import Measured
from ..reduce.reads import Difference, Read
from ..run import bins, stats, totals, units
from ..run.errors import contain
from ..run.schema import Schema, Tensor
from ..run.store import Store
from .measurements import MEASUREMENTS
from .memory import is_out_of_memory

Frame = dict[str, np.ndarray]

_ESTIMATES = (
    "There is no room in the Watch's memory budget to copy all of this model's tensors. So some "
    "figures, such as those of large weights' updates, are estimates from a fixed sample of the "
    "values, and are marked as such. Choose fewer `layers` to have them exact."
)


class FrameMaker:
    """Makes a FramePlan for each Layout that it meets, and runs it."""

    def __init__(self, store: Store, stride: Callable[[str], int] = lambda name: 1) -> None:
        """`stride` is that of the sample which there is room to keep of a weight."""
        self._store, self._stride = store, stride
        self._plans: WeakKeyDictionary[Layout, dict[bool, _FramePlan]] = WeakKeyDictionary()
        self._start: dict[str, Array | Digest] = {}  # each weight as it was first seen
        self._start_norms = np.empty(0)
        self._measurements = dict(MEASUREMENTS)
        self._identities: dict[str, object] = {}  # of each weight, to notice a new head

    def frame(
        self, tensors: Tensors, capture: Capture, also: Sequence[Array] = ()
    ) -> tuple[Frame, Measured]:
        """`also` are other small tensors, which come back in the Measured."""
        plan = self._plan_for(tensors, capture)
        for name in plan.weights:
            first = self._start.get(name, capture.before[name])
            self._start[name] = thinned(tensors, first, self._stride(name))
        heads = attention.Launched(tensors, plan.attention, capture.tensors)
        more = list(self._further_totals(tensors, capture))
        vectors = [*also, *(vector for _, vector in more), *heads.vectors]
        measured = plan.measure(capture, self._start, vectors)
        found, maps = plan.statistics(measured), activity.shares(measured.units)
        for row in _zeros_that_hide_nan(self._store.schema, found):
            units.spoil(maps, row)
        distances = measured.stats[plan.size : 2 * plan.size]
        moved, schema = distances[:, stats.NORM], self._store.schema
        # A distance has no row of its own in the frame, so its update's row carries the mark.
        for row in np.flatnonzero(distances[:, stats.SAMPLED] == stats.ESTIMATED).tolist():
            found[schema.index["update", schema.tensors[row].name], stats.SAMPLED] = stats.ESTIMATED
        if (found[:, stats.SAMPLED] == stats.ESTIMATED).any():
            self._store.notice(_ESTIMATES)
        if self._store.info.get("resumed_at"):  # the first weights went with the first process
            moved = np.full_like(moved, np.nan)
        frame = {
            "stats": found,
            "hist_keys": measured.hist_keys,
            "hist_counts": measured.hist_counts,
            "drift": np.stack([moved, self._norms_at_start(found)], axis=1),
        }
        arrived = measured.also[len(also) :]
        frame |= totals.added(zip((name for name, _ in more), arrived, strict=False))
        frame |= maps | heads.frame(arrived[len(more) :])
        is_start_up = measured.is_start_up or heads.is_start_up
        return frame, replace(measured, also=measured.also[: len(also)], is_start_up=is_start_up)

    def release(self, tensors: Tensors) -> None:
        """Hold none of the library's tensors. Later training is still measured from the start."""
        self._plans.clear()
        for name, first in self._start.items():
            if isinstance(first, Digest):
                self._start[name] = replace(first, sample=np.array(tensors.to_numpy(first.sample)))
            elif not isinstance(first, np.ndarray):
                self._start[name] = np.array(tensors.to_numpy(first))

    def _further_totals(self, tensors: Tensors, capture: Capture) -> Iterator[tuple[str, Array]]:
        """A measurement that fails is turned off, and the rest of the frame is made."""
        for name, measure in [*self._measurements.items()]:
            try:
                for layer, vector in measure(tensors, capture):
                    yield totals.name_of(name, layer), vector
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                del self._measurements[name]
                contain(error, f"The measurement of {name} failed and is off", self._store.warn)

    def _plan_for(self, tensors: Tensors, capture: Capture) -> "_FramePlan":
        plans, has_updates = self._plans.setdefault(capture.layout, {}), bool(capture.after)
        if has_updates not in plans:
            register(self._store, capture.layout)
            self._forget_replaced(capture.layout)
            plans[has_updates] = _FramePlan(tensors, capture, self._store.schema)
        return plans[has_updates]

    def _forget_replaced(self, layout: Layout) -> None:
        """A new weight under an old name is measured from its own start."""
        for weight in layout.weights:
            # A buffer may be assigned anew at every step.
            identity = tuple(weight.shape), weight.role == "state" or id(weight.variable)
            if self._identities.setdefault(weight.name, identity) != identity:
                self._identities[weight.name] = identity
                self._start.pop(weight.name, None)
                row = self._store.schema.index["weight", weight.name]
                self._start_norms[row : row + 1] = np.nan

    def _norms_at_start(self, found: np.ndarray) -> np.ndarray:
        if (new := len(found) - len(self._start_norms)) > 0:
            self._start_norms = np.append(self._start_norms, np.full(new, np.nan))
        norms = self._start_norms[: len(found)]
        np.copyto(norms, found[:, stats.NORM], where=np.isnan(norms))
        return norms


def without_gradients(frame: Frame, schema: Schema) -> Frame:
    """For a step that only accumulates: a partial sum is not what the optimizer will be given.

    Gradients that are not finite stay, since they show where a NaN began.
    """
    table = frame["stats"].copy()
    rows = np.flatnonzero([tensor.kind == "gradient" for tensor in schema.tensors[: len(table)]])
    if (table[rows, stats.NON_FINITE] > 0).any():
        return frame
    rows = rows[table[rows, stats.COUNT] > 0]
    table[rows] = stats.blank()
    kept = ~np.isin(frame["hist_keys"] // bins.BINS, rows)
    return frame | {"stats": table} | {n: frame[n][kept] for n in ("hist_keys", "hist_counts")}


def _zeros_that_hide_nan(schema: Schema, found: np.ndarray) -> list[int]:
    """The outputs that are all zero though their layer's kernel has no finite value.

    oneDNN's fused ReLU turns NaN into zero. Such units are spoiled, not silent.
    """
    rows = np.flatnonzero((found[:, stats.NON_FINITE] > 0) & (found[:, stats.COUNT] == 0))
    spoiled = [schema.tensors[row] for row in rows.tolist()]
    layers = {t.layer for t in spoiled if t.kind == "weight" and t.role == "kernel"}
    outputs = [row for layer in layers for row in schema.own("activation", layer)]
    return [row for row in outputs if row < len(found) and found[row, stats.ABS_MAX] == 0]


@dataclass(frozen=True)
class _SparseGradient:
    values: Place
    rows: Place
    most_rows: int


class _FramePlan:
    """The Reads of one Layout.

    It measures the schema's rows, then as many again for each weight's distance from its start,
    then one for each optimizer's flag of having applied an update.
    """

    def __init__(self, tensors: Tensors, capture: Capture, schema: Schema) -> None:
        layout, self._tensors, self._index = capture.layout, tensors, schema.index
        self.size = len(schema.tensors)
        self.attention = [
            (schema.index["attention", name], call) for name, call in attention_series(layout)
        ]
        self._next_place = max(layout.places(), default=-1) + 1
        self.weights = [w.name for w in layout.weights if w.name in capture.before]
        # The weights join the step's tensors, under numbers that come after theirs.
        self._before, self._start = self._number(self.weights), self._number(self.weights)
        self._after = self._number([name for name in self.weights if name in capture.after])
        self._sparse: dict[Place, _SparseGradient] = {}
        self._update_rows: dict[Place, list[int]] = {}  # by the place of their optimizer's flag
        reads, expected = output_reads(layout, lambda *key: schema.index[key])
        for weight in layout.weights:
            reads += self._weight_reads(weight)
            expected += [schema.index["gradient", weight.name]] if weight.trained else []
        flags = enumerate(self._update_rows, 2 * self.size)
        reads += [Read(place, row, histogram=False) for row, place in flags]
        self._plan = MixedPlan(tensors, reads, 2 * self.size + len(self._update_rows), expected)

    def _number(self, names: Sequence[str]) -> dict[str, Place]:
        first, self._next_place = self._next_place, self._next_place + len(names)
        return {name: place for place, name in enumerate(names, first)}

    def _weight_reads(self, weight: Weight) -> list[Read]:
        name, gradient, reads = weight.name, weight.gradient, []
        if name in self._before:
            row, update = self._index["weight", name], None
            if name in self._after:
                update = Difference(self._after[name], self._index["update", name])
                if weight.applied is not None:
                    self._update_rows.setdefault(weight.applied, []).append(update.row)
            distance = Difference(self._start[name], self.size + row)
            reads.append(Read(self._before[name], row, update=update, distance=distance))
        if gradient is not None:
            place, size = gradient.values, None
            if gradient.rows is not None:
                place, size = self._number([name])[name], math.prod(weight.shape)
                self._sparse[place] = _SparseGradient(
                    gradient.values, gradient.rows, weight.shape[0]
                )
            row = self._index["gradient", name]
            reads.append(Read(place, row, scale=gradient.scale, dense_size=size))
        return reads

    def measure(
        self, capture: Capture, start: Mapping[str, Array], also: Sequence[Array]
    ) -> Measured:
        arrays = dict(capture.tensors)
        for places, weights in (
            (self._before, capture.before),
            (self._after, capture.after),
            (self._start, start),
        ):
            arrays.update({place: weights[name] for name, place in places.items()})
        for place, sparse in self._sparse.items():
            values, rows = arrays[sparse.values], arrays[sparse.rows]
            arrays[place] = self._tensors.add_repeated_rows(values, rows, sparse.most_rows)
        return self._plan.run(arrays, also)

    def statistics(self, measured: Measured) -> np.ndarray:
        """The schema's rows. A step that applied nothing has no update, rather than a zero one."""
        found = measured.stats[: self.size].copy()
        flags = measured.stats[2 * self.size :, stats.MAX]
        for applied, rows in zip(flags, self._update_rows.values(), strict=True):
            if not applied:
                found[[row for row in rows if found[row, stats.ABS_MAX] == 0]] = stats.blank()
        return found


def output_reads(
    layout: Layout, row_of: Callable[[str, str], int | None], statistics: bool = True
) -> tuple[list[Read], list[int]]:
    """The Reads of a Layout's inputs and outputs, and the rows in which a gradient is expected.

    `row_of` takes a kind and a name, and gives None for what is not wanted.
    """
    reads, expected = [], []
    for output in layout.outputs:
        row = row_of("activation" if output.layer else "input", output.name)
        if row is None or not (output.layer or statistics):
            continue
        axes = activity.UnitAxes(output.channels_first, output.bounds) if output.layer else None
        reads += [Read(p.values, row, statistics, units=axes, mask=p.mask) for p in output.pieces]
        if output.layer and layout.backward and statistics:
            row = row_of("activation_gradient", output.name)
            if row is not None:
                expected.append(row)
                gradients = [piece.gradient for piece in output.pieces if piece.gradient]
                reads += [Read(g.values, row, scale=g.scale) for g in gradients]
    return reads, expected


def attention_series(layout: Layout) -> list[tuple[str, AttentionCall]]:
    """Each call with the name of its series. Calls that differ in their heads cannot share one."""
    names: dict[tuple[str, int], str] = {}
    for call in layout.attention:
        earlier = sum(layer == call.layer for layer, _ in names)
        name = f"{call.layer}@{earlier}" if earlier else call.layer
        names.setdefault((call.layer, call.heads), name)
    return [(names[call.layer, call.heads], call) for call in layout.attention]


def register(store: Store, layout: Layout) -> None:
    """Add a Layout's layers and tensors to the schema. Known tensors keep their rows."""
    old = store.schema
    tensors = {(tensor.kind, tensor.name): tensor for tensor in old.tensors}
    for w in layout.weights:
        is_state = w.role == "state"
        for kind in ("weight", "gradient", "update") if w.trained else ("weight", "update"):
            tensors[kind, w.name] = Tensor(
                kind, w.name, w.layer, w.dtype, [*w.shape], is_state, w.role, w.unit_axis
            )
    for o in layout.outputs:
        kinds = ["activation", "activation_gradient"] if layout.backward else ["activation"]
        for kind in kinds if o.layer else ["input"]:
            tensors.setdefault((kind, o.name), Tensor(kind, o.name, o.layer, o.dtype, o.shape))
    for name, call in attention_series(layout):
        series = Tensor("attention", name, call.layer, shape=[call.heads])
        tensors.setdefault(("attention", name), series)
    layers = {layer.name: layer for layer in layout.layers}
    if any(layer.name not in layers for layer in old.layers):
        layers = {layer.name: layer for layer in old.layers} | layers
    schema = Schema(list(layers.values()), list(tensors.values()), layout.skipped)
    if (document := schema.to_json()) != store.documents["schema"]:
        store.put("schema", document)
