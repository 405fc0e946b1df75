"""Has a traced step give out samples of the tensors that there is no room to give out whole.

Inside the graph, a large tensor is sampled and its units are counted, and then it is freed as it
would be without us. Outside, those results become a Digest.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import keras

from ...protocols.layout import AttentionCall, Layout, Place
from ...protocols.tensors import Array, Tensors
from ...record.weight_copies import FEWEST, Limits
from ...reduce import formulas
from ...reduce.activity import UnitAxes, grid_of
from ...reduce.digest import Digest
from ...reduce.transfer import fetch
from .backend import Backend
from .sampling import bytes_of

# Shares of the room for a step's outputs, once not all of them fit.
_FOR_PREDICTIONS, _FOR_SMALL, _FOR_SAMPLES = 0.25, 0.0625, 0.125


@dataclass(frozen=True)
class _Cut:
    """A tensor that is given out as a sample, its shape, and with `axes` its units' totals."""

    stride: int
    axes: UnitAxes | None = None


@dataclass(frozen=True, eq=False)
class Thinned:
    """What a trace gives out, in the order of `places`."""

    layout: Layout
    places: Sequence[Place]
    cuts: Mapping[Place, _Cut]

    def restored(self, tensors: Tensors, given: Sequence[Array]) -> dict[Place, Array | Digest]:
        """The tensors of a Capture, from what one call of the trace gave."""
        found = dict(zip(self.places, given, strict=False))
        described = fetch(tensors, given[len(self.places) :]) if self.cuts else []
        pairs = zip(described[::2], described[1::2], strict=True)
        for (place, cut), (sizes, totals) in zip(self.cuts.items(), pairs, strict=True):
            shape, units = tuple(map(int, sizes)), {}
            if cut.axes and (grid := grid_of(shape, cut.axes)):
                units[cut.axes] = formulas.unit_counts(totals.astype("float64"), grid)
            found[place] = Digest(shape, sample=found[place], stride=cut.stride, units=units)
        return found


def _cuts_for(
    backend: Backend, layout: Layout, tensors: Sequence[Array], limits: Limits, batch: Any
) -> dict[Place, _Cut]:
    """It reads only shapes. Sizes that the trace leaves open are guessed from `batch`."""
    cuts = _output_cuts(backend, layout, tensors, limits.step_bytes, _open_sizes(batch))
    for weight in layout.weights:
        gradient, stride = weight.gradient, limits.stride(weight.shape)
        if gradient and gradient.rows is None and stride > 1:
            cuts[gradient.values] = _Cut(stride)
    return cuts


def thin(
    backend: Backend, layout: Layout, tensors: Sequence[Array], limits: Limits, batch: Any = None
) -> tuple[Thinned, list[Array]]:
    """Call it in the step's own graph."""
    found = {place: tensors[place] for place in layout.places()}
    cuts = _cuts_for(backend, layout, tensors, limits, batch)
    if any(cut.axes for cut in cuts.values()):
        layout = replace(layout, attention=[_first_sample(one, found) for one in layout.attention])
    masks = {piece.values: piece.mask for output in layout.outputs for piece in output.pieces}
    places, described = layout.places(), []
    samplers = {cut: backend.traced_once(partial(_sampled, backend, cut)) for cut in cuts.values()}
    for place, cut in cuts.items():
        mask = masks.get(place) if cut.axes else None
        found[place], *rest = samplers[cut](found[place], None if mask is None else found[mask])
        described += rest
    return Thinned(layout, places, cuts), [*(found[place] for place in places), *described]


def _sampled(backend: Backend, cut: _Cut, x: Array, mask: Array | None) -> list[Array]:
    """A tensor's sample, its shape, and its units' totals if those are wanted."""
    sizes = keras.ops.stack([keras.ops.cast(size, "int32") for size in keras.ops.shape(x)])
    totals = _unit_totals(backend, x, mask, cut.axes) if cut.axes else sizes
    return [backend.tensors.every(x, cut.stride), sizes, totals]


def _open_sizes(batch: Any) -> tuple[int, int]:
    """How many samples a batch has, and the length of its longest sequence or side."""
    shapes = [tuple(x.shape) for x in keras.tree.flatten(batch) if len(getattr(x, "shape", ()))]
    samples = max((shape[0] or 1 for shape in shapes), default=1)
    return samples, max((shape[1] or 1 for shape in shapes if shape[1:]), default=1)


def _output_cuts(
    backend: Backend,
    layout: Layout,
    tensors: Sequence[Array],
    room: float,
    guess: tuple[int, int],
) -> dict[Place, _Cut]:
    axes: dict[Place, UnitAxes | None] = {}
    for output in layout.outputs:
        for piece in output.pieces:
            units = UnitAxes(output.channels_first, output.bounds) if output.layer else None
            axes[piece.values] = axes.get(piece.values) or units
            if piece.gradient:
                axes.setdefault(piece.gradient.values, None)
    shapes = {place: backend.shape(tensors[place]) or () for place in axes}
    sizes = {
        place: math.prod(guess[i > 0] if n is None else n for i, n in enumerate(shape))
        for place, shape in shapes.items()
    }
    nbytes = {p: size * bytes_of(backend.tensors.dtype(tensors[p])) for p, size in sizes.items()}
    if sum(nbytes.values()) <= room:
        return {}
    last = [piece.values for piece in layout.outputs[-1].pieces]
    if sum(nbytes[place] for place in last) <= room * _FOR_PREDICTIONS:
        nbytes = {place: size for place, size in nbytes.items() if place not in last}
    large, kept = sorted(nbytes, key=nbytes.__getitem__, reverse=True), 0
    while large and (kept := kept + nbytes[large[-1]]) <= room * _FOR_SMALL:
        large.pop()
    least = math.ceil(sum(nbytes[place] for place in large) / max(room * _FOR_SAMPLES, 1))
    cuts = {}
    for place in large:
        stride = min(least, sizes[place] // FEWEST)
        row = math.prod(size or 1 for size in shapes[place][1:])
        while stride > 1 and math.gcd(stride, row) > 1:  # so that it meets every unit
            stride += 1
        if stride > 1 and len(shapes[place]) > 1:
            cuts[place] = _Cut(stride, axes[place])
    return cuts


def _unit_totals(backend: Backend, x: Array, mask: Array | None, axes: UnitAxes) -> Array:
    """What `formulas.unit_counts` takes, for an output whose sizes need not be known.

    A graph need not fuse these, so the samples are summed first, with few large temporaries.
    """
    m, ops, rank = backend.tensors.math, keras.ops, len(x.shape)
    x, seen = m.cast(x, "float32"), ops.cast(ops.shape(x)[0], "float32")
    if mask is not None and not axes.channels_first and 0 < len(mask.shape) < rank:
        kept = ops.expand_dims(ops.cast(mask, "bool"), list(range(len(mask.shape), rank)))
        x, seen = m.where(kept, x, 0.0), m.sum(m.cast(kept, "float32"), (0,))
    else:
        kept = None
    saturated = ops.zeros(())
    if axes.bounds:
        beyond = (x <= axes.limits[0]) | (x >= axes.limits[1])
        saturated = m.sum(m.sum(m.cast(beyond if kept is None else beyond & kept, "float32"), (0,)))
    size = abs(x)
    magnitude, active = m.sum(size, (0,)), m.sum(ops.sign(size), (0,))
    finite = m.isfinite(magnitude)
    maps = [
        m.where(finite, active, 0.0),
        m.cast(~finite, "float32"),
        m.where(finite, magnitude, 0.0),
    ]
    channel = 0 if axes.channels_first else rank - 2
    positions = tuple(axis for axis in range(rank - 1) if axis != channel)
    totals = [saturated, *(m.sum(one, positions) for one in maps)]
    totals += [m.sum(one, (channel,)) for one in (*maps, ops.ones_like(magnitude) * seen)]
    return ops.concatenate([m.reshape(total, [-1]) for total in totals])


def _first_sample(call: AttentionCall, found: dict[Place, Array]) -> AttentionCall:
    """The same call on one sample, whose tensors are added to `found`."""

    def first(place: Place | None) -> Any:
        if place is None or len(found[place].shape) < 4:
            return place
        # A slice could share, and so keep, the whole tensor's memory.
        found[new := max(found) + 1] = keras.ops.take(found[place], [0], axis=0)
        return new

    queries, keys, mask, bias, query_mask = map(first, call.places)
    return replace(call, queries=queries, keys=keys, mask=mask, bias=bias, query_mask=query_mask)
