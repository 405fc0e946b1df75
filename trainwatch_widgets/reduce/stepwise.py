"""Summaries on a device whose library launches each operation by itself, as PyTorch does.

There the formulas of `accelerator.py` would cost 150 launches and as many temporaries for each
tensor. So small tensors go to the host whole. Large ones of one size are stacked, and each of the
library's own reductions reads the whole stack. One transfer brings the totals, and a sample for
each histogram. A second follows for the few tensors on which plain sums cannot be trusted.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from ..protocols.layout import Place
from ..protocols.tensors import Array, StepwiseMath, Tensors
from ..run import bins, stats
from . import accelerator, chunks, formulas
from .activity import Counts, Grid, grid_of
from .cpu.plan import HostPlan
from .numpy_tensors import NUMPY
from .reads import FEWEST_BINNED, SAMPLE, Pieces, Read, complete, stride
from .transfer import fetch

_LOW, _HIGH, _SUM, _ACTIVE, _ABS_SUM, _NORM, _NEAREST = range(7)  # of `StepwiseMath.totals`
_SMALLEST = 1e-15  # below this, squares begin to vanish in float32
_LEAST_VARIANCE = 0.02  # of the mean square; a smaller one loses its digits in the subtraction

Arrays = Mapping[Place, Array]


@dataclass(frozen=True, eq=False)
class _LargeSeries:
    """One row's share of a large Read: its values, or their difference from another copy."""

    read: Read
    row: int | None  # None if only its units are counted
    size: int
    values: Place
    minus: Place | None = None
    histogram: bool = False
    grid: Grid | None = None

    @property
    def units(self) -> tuple[Grid | None, Place | None]:
        """Equal for series whose units can be counted together."""
        return self.grid, self.read.mask if self.grid else None


@dataclass(frozen=True, eq=False)
class _UnitTotals:
    """The unit totals of some series. Results are named by their index in the transfer."""

    series: list[_LargeSeries]
    grid: Grid
    totals: list[int]  # of channels, then of positions: the active values and their magnitude
    saturated: int | None
    mask: int | None


class StepwisePlan:
    def __init__(self, tensors: Tensors, m: StepwiseMath, reads: Sequence[Read]) -> None:
        self._tensors, self._m, self._reads = tensors, m, reads
        self._host_plans: dict[str, tuple[list[Read], HostPlan]] = {}
        self._sample_places: dict[tuple[int, object], Array] = {}  # by size and device
        self._launched: list[Array] = []

    def run(self, arrays: Arrays, also: Sequence[Array], pieces: Pieces) -> list[np.ndarray]:
        """Add the Reads' measurements to `pieces`. Gives `also`, which travels with them."""
        reads, arrays = chunks.split(self._reads, arrays, chunks.MOST_ON_DEVICE)
        wide = {r for r in reads if self._tensors.dtype(arrays[r.values]) == "float64"}
        narrow = [read for read in reads if read not in wide]
        small = [read for read in narrow if math.prod(arrays[read.values].shape) <= SAMPLE]
        large = [read for read in narrow if math.prod(arrays[read.values].shape) > SAMPLE]
        stacks = [*self._stacks([s for r in large for s in _series_of(r, arrays)], arrays)]
        try:
            self._launched = list(also)
            places = [place for read in small for place in read.places]
            places += [read.scale for read in large if read.scale is not None]
            turns = {place: self._send(arrays[place]) for place in dict.fromkeys(places)}
            launched = [self._launch(stack, arrays) for stack in stacks]
            fetched = fetch(self._tensors, self._launched)
        finally:
            self._launched = []
        whole = {place: fetched[turn] for place, turn in turns.items()}
        self._on_host("small", small, whole, pieces)
        series = [one for stack in stacks for one in stack]
        blocks = [np.stack([fetched[turn] for turn in own], 1) for own, _, _ in launched]
        totals = np.concatenate([np.empty((0, 7)), *blocks])
        counts = [c for *_, units in launched for one in units for c in _counts(one, fetched)]
        bins_all = wide | {series[i].read for i in np.flatnonzero(_may_be_rare(series, totals))}
        doubted = bins_all | {read for read, found in counts if found is None}
        pieces.units += [
            (read.row, found) for read, found in counts if found and read not in doubted
        ]
        kept = [i for i, s in enumerate(series) if s.row is not None and s.read not in doubted]
        samples = [row for _, turn, _ in launched for row in fetched[turn]]
        series, totals, samples = (
            [series[i] for i in kept],
            totals[kept],
            [samples[i] for i in kept],
        )
        spreads = self._second_look(series, totals, arrays, doubted, bins_all, reads, pieces)
        if series:
            self._finish(series, totals, spreads, samples, whole, pieces)
        return fetched[: len(also)]

    def _stacks(
        self, series: Sequence[_LargeSeries], arrays: Arrays
    ) -> Iterator[list[_LargeSeries]]:
        """Series that are read as one tensor. Differences come last in each."""
        alike: dict[object, dict[object, list[_LargeSeries]]] = {}
        for one in sorted(series, key=lambda one: one.minus is not None):
            x = arrays[one.read.values]
            kinds = alike.setdefault((one.size, x.dtype, x.device), {})
            kinds.setdefault((one.units, one.minus is None), []).append(one)
        for kinds in alike.values():
            every = [one for kind in kinds.values() for one in kind]
            most = max(chunks.MOST_ON_DEVICE // every[0].size, 1)
            yield from (every[start : start + most] for start in range(0, len(every), most))

    def _stacked(self, stack: Sequence[_LargeSeries], arrays: Arrays) -> Array:
        minus = [arrays[one.minus] for one in stack if one.minus is not None]
        return self._m.stacked([arrays[one.values] for one in stack], minus)

    def _send(self, array: Array) -> int:
        self._launched.append(array)
        return len(self._launched) - 1

    def _launch(
        self, stack: list[_LargeSeries], arrays: Arrays
    ) -> tuple[list[int], int, list[_UnitTotals]]:
        m, x, units, start = self._m, self._stacked(stack, arrays), [], 0
        for (grid, mask), group in groupby(stack, lambda one: one.units):
            alike = list(group)
            if grid is not None:
                padding = None if mask is None else arrays[mask]
                units.append(
                    self._launch_units(alike, grid, x[start : start + len(alike)], padding)
                )
            start += len(alike)
        sample = m.sample(x, self._places(stack[0].size, x))
        return [*map(self._send, m.totals(x))], self._send(sample), units

    def _places(self, size: int, like: Array) -> Array:
        if (key := (size, like.device)) not in self._sample_places:
            if len(self._sample_places) >= 256:  # batches that are never the same size
                self._sample_places.clear()
            places = np.arange(SAMPLE) * stride(size) % size
            self._sample_places[key] = self._m.constant(places, like)
        return self._sample_places[key]

    def _launch_units(
        self, series: list[_LargeSeries], grid: Grid, x: Array, padding: Array | None
    ) -> _UnitTotals:
        m, mask, sent, saturated = self._m, None, None, None
        x = m.reshape(x, (len(series), *grid.full_shape))
        if padding is not None and (shape := grid.mask_shape(padding.shape)):
            mask = m.cast(m.reshape(padding, shape), "bool")
            x, sent = m.where(mask, x, 0.0), self._send(mask)
        over_samples = [m.reshape(m.norms(x, order), (-1, *grid.shape[1:])) for order in (0, 1)]
        axes = (2, 1) if grid.axes.channels_first else (1, 2)
        totals = [self._send(m.sum(part, (axis,))) for axis in axes for part in over_samples]
        if grid.axes.bounds:
            exact, (low, high) = m.cast(x, "float32"), grid.axes.limits
            beyond = (exact <= low) | (exact >= high)
            beyond, within = beyond if mask is None else beyond & mask, range(1, len(x.shape))
            saturated = self._send(formulas.count(m, beyond, "float32", tuple(within)))
        return _UnitTotals(series, grid, totals, saturated, sent)

    def _second_look(
        self,
        series: Sequence[_LargeSeries],
        totals: np.ndarray,
        arrays: Arrays,
        doubted: set[Read],
        bins_all: set[Read],
        reads: Sequence[Read],
        pieces: Pieces,
    ) -> np.ndarray:
        """Give each series' spread and that of its magnitudes, and measure the doubted Reads.

        A series whose totals have lost their digits is read again, and its totals are corrected.
        """
        sizes = np.array([one.size for one in series], np.float64)[:, None]
        variances = totals[:, [_NORM]] ** 2 / sizes - (totals[:, [_SUM, _ABS_SUM]] / sizes) ** 2
        spreads = np.sqrt(np.maximum(variances, 0))
        unsure = {series[i]: i for i in np.flatnonzero(_lose_digits(series, totals)).tolist()}
        # Dividing by a power of two is exact, and keeps the squares of tiny values from vanishing.
        units = 2.0 ** np.frexp(abs(totals[:, [_LOW, _HIGH]]).max(1))[1].clip(-126, 126)
        stacks, launched = [], list[Array]()
        for stack in self._stacks([*unsure], arrays):
            stacks.append(at := [unsure[one] for one in stack])
            launched += self._m.spreads(self._stacked(stack, arrays), units[at])
        if doubted:
            again = [read for read in reads if read in doubted]
            again, parts = chunks.split(again, arrays)  # the formulas make many temporaries
            rows = {read.row for read in bins_all}
            exact = {read for read in again if read.row in rows}
            found = accelerator.measure(self._tensors, again, parts, launched, pieces, exact)
        else:
            found = fetch(self._tensors, launched)
        for i, at in enumerate(stacks):
            exact = np.stack(found[3 * i : 3 * i + 3], 1) * units[at, None]
            spreads[at], totals[at, _ABS_SUM] = exact[:, :2], exact[:, 2] * sizes[at, 0]
        return spreads

    def _on_host(
        self, job: str, reads: list[Read], arrays: Mapping[Place, np.ndarray], pieces: Pieces
    ) -> None:
        if job not in self._host_plans or self._host_plans[job][0] != reads:
            self._host_plans[job] = reads, HostPlan(NUMPY, reads)
        pieces.units += self._host_plans[job][1].run(arrays, pieces).items()

    def _finish(
        self,
        series: list[_LargeSeries],
        totals: np.ndarray,
        spreads: np.ndarray,
        samples: list[np.ndarray],
        whole: Mapping[Place, np.ndarray],
        pieces: Pieces,
    ) -> None:
        rows = np.array([one.row for one in series])
        places = [one.read.scale if one.minus is None else None for one in series]
        scales = np.array([1.0 if place is None else whole[place].item() for place in places])
        pieces.rows += rows.tolist()
        pieces.stats.append(_statistics(series, totals, spreads, scales))
        # The samples join the scales, under numbers below zero.
        reads = [Read(~i, i, scale=places[i]) for i, one in enumerate(series) if one.histogram]
        found = Pieces()
        self._on_host("samples", reads, {**whole, **{~i: x for i, x in enumerate(samples)}}, found)
        if found.hist_keys:
            which, occupied = np.divmod(np.concatenate(found.hist_keys), bins.BINS)
            counts = np.concatenate(found.hist_counts)
            counts = counts * totals[which, _ACTIVE] / np.bincount(which, counts)[which]
            pieces.hist_keys.append((rows[which] * bins.BINS + occupied).astype(np.uint32))
            pieces.hist_counts.append(counts.astype(np.float32))


def _series_of(read: Read, arrays: Arrays) -> Iterator[_LargeSeries]:
    shape = tuple(arrays[read.values].shape)
    size, grid = math.prod(shape), grid_of(shape, read.units) if read.units else None
    if read.statistics or grid:
        row = read.row if read.statistics else None
        yield _LargeSeries(
            read, row, size, read.values, None, read.statistics and read.histogram, grid
        )
    if read.update:
        yield _LargeSeries(read, read.update.row, size, read.update.other, read.values, True)
    if read.distance:
        yield _LargeSeries(read, read.distance.row, size, read.values, read.distance.other)


def _may_be_rare(series: Sequence[_LargeSeries], totals: np.ndarray) -> np.ndarray:
    """For each, whether its sample may hold too few values that are finite and not zero."""
    fewest = [one.size * FEWEST_BINNED / SAMPLE * one.histogram for one in series]
    return ~np.isfinite(totals).all(1) | ((totals[:, _ACTIVE] > 0) & (totals[:, _ACTIVE] < fewest))


def _lose_digits(series: Sequence[_LargeSeries], totals: np.ndarray) -> np.ndarray:
    sizes, active = np.array([one.size for one in series]), totals[:, _ACTIVE]
    with np.errstate(all="ignore"):
        variance = 1 - (abs(totals[:, [_SUM, _ABS_SUM]]).max(1) / totals[:, _NORM]) ** 2 / sizes
        is_plain = (totals[:, _NORM] > _SMALLEST * np.sqrt(active)) & (variance > _LEAST_VARIANCE)
    return (active > 0) & ~is_plain


def _statistics(
    series: Sequence[_LargeSeries], totals: np.ndarray, spreads: np.ndarray, scales: np.ndarray
) -> np.ndarray:
    sizes = np.array([one.size for one in series], np.float64)
    out = stats.blank(len(series))
    out[:, [stats.MEAN, stats.ABS_MEAN]] = totals[:, [_SUM, _ABS_SUM]] / sizes[:, None]
    out[:, [stats.STD, stats.ABS_STD]] = spreads
    out[:, [stats.MIN, stats.MAX, stats.ABS_MIN]] = totals[:, [_LOW, _HIGH, _NEAREST]]
    active = np.where(totals[:, _NEAREST] > 0, sizes, totals[:, _ACTIVE])  # a count is rounded
    binned = SAMPLE * np.array([one.histogram for one in series]) * (active > 0)
    return complete(out, sizes, sizes, active, binned, 1 / np.where(scales > 0, scales, np.nan))


def _counts(
    found: _UnitTotals, fetched: Sequence[np.ndarray]
) -> Iterator[tuple[Read, Counts | None]]:
    """None where a total is not finite."""
    grid, totals = found.grid, [fetched[turn].astype(np.float64) for turn in found.totals]
    seen = np.full(grid.space, float(grid.samples))
    if found.mask is not None:
        seen[...] = fetched[found.mask].sum(0).squeeze(0 if grid.axes.channels_first else -1)
    seen = seen.reshape(-1) * grid.channels
    for i, one in enumerate(found.series):
        saturated = 0.0 if found.saturated is None else float(fetched[found.saturated][i])
        active, magnitude, position_active, sizes = (part[i] for part in totals)
        counts = grid.counts(saturated, active, magnitude, position_active, sizes, seen)
        yield one.read, counts if np.isfinite(magnitude.sum() + sizes.sum()) else None
