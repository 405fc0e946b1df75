"""Summarises tensors without copying them, and measures Reads of which some tensors are Digests."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..protocols.layout import Place
from ..protocols.tensors import Array, Tensors
from ..run import bins, stats
from .activity import Counts, UnitAxes, pooled
from .digest import Digest, Summary, sample_at, stride_of
from .plan import Measured, Plan
from .reads import Difference, Read


def summarise(tensors: Tensors, arrays: Sequence[Array]) -> list[Summary]:
    """Copies nothing, and waits for a device once for all."""
    if not arrays:
        return []
    plan = Plan(tensors, [Read(i, i) for i in range(len(arrays))], len(arrays), any_layout=True)
    measured = plan.run(dict(enumerate(arrays)))
    return [_summary_in(measured, row) for row in range(len(arrays))]


def digest_of(
    tensors: Tensors,
    array: Array,
    axes: Sequence[UnitAxes] = (),
    mask: Array | None = None,
    stride: int | None = None,
) -> Digest:
    """With unit counts for each of `axes`, and with a sample if there is a `stride`."""
    arrays, padding = ({0: array}, None) if mask is None else ({0: array, 1: mask}, 1)
    counted = [Read(0, row, False, units=one, mask=padding) for row, one in enumerate(axes)]
    measured = Plan(tensors, [Read(0, 0), *counted], 1, any_layout=True).run(arrays)
    return Digest(
        tuple(array.shape),
        _summary_in(measured, 0),
        None if stride is None else tensors.every(array, stride),
        stride or 1,
        {axes[row]: counts for row, counts in measured.units.items()},
    )


def _summary_in(measured: Measured, row: int) -> Summary:
    keys = measured.hist_keys
    start, stop = np.searchsorted(keys, np.array([row, row + 1], keys.dtype) * bins.BINS)
    places = keys[start:stop].astype(np.int64) - row * bins.BINS
    return Summary(measured.stats[row].copy(), places, measured.hist_counts[start:stop].copy())


class MixedPlan:
    """A Plan that takes a Digest in the place of any tensor."""

    def __init__(
        self, tensors: Tensors, reads: Sequence[Read], rows: int, expected: Sequence[int] = ()
    ) -> None:
        self._tensors, self._reads, self._rows, self._expected = tensors, reads, rows, expected
        self._plain = Plan(tensors, reads, rows, expected)

    def run(self, arrays: Mapping[Place, Array | Digest], also: Sequence[Array] = ()) -> Measured:
        if Digest not in map(type, arrays.values()):
            return self._plain.run(arrays, also)
        mixed = _Mixed(self._tensors, arrays, self._rows)
        for read in self._reads:
            mixed.add(read)
        return mixed.measure(also, self._expected)


class _Mixed:
    """One run. Each sample is measured in an extra row, which is then scaled up to its tensor."""

    def __init__(self, tensors: Tensors, arrays: Mapping[Place, Array | Digest], rows: int) -> None:
        self._tensors, self._arrays, self._rows = tensors, dict(arrays), rows
        self._next_place = max(arrays) + 1
        self._reads: list[Read] = []
        self._known: list[tuple[int, Summary, Place | None]] = []  # with its row and its scale
        self._units: list[tuple[int, Counts]] = []
        self._estimated: list[tuple[int, int]] = []  # for each extra row: its row, and its size

    def add(self, read: Read) -> None:
        values = self._arrays[read.values]
        if read.update and self._measures_change(read, read.update, is_update=True):
            read = replace(read, update=None)
        if read.distance and self._measures_change(read, read.distance, is_update=False):
            read = replace(read, distance=None)
        if not isinstance(values, Digest):
            self._reads.append(read)
            return
        if read.units and (counts := values.counts(read.units)):
            self._units.append((read.row, counts))
        if read.statistics and values.summary is not None:
            self._known.append((read.row, values.summary, read.scale))
        elif read.statistics:
            row = self._extra_row(read.row, values.size)
            self._reads.append(Read(self._put(values.sample), row, scale=read.scale))

    def _measures_change(self, read: Read, change: Difference, is_update: bool) -> bool:
        """False where both copies are whole, so that the Read can measure it as it is."""
        pair = self._arrays[read.values], self._arrays[change.other]
        if not any(isinstance(one, Digest) for one in pair):
            return False
        size = math.prod(pair[0].shape)
        if pair[0] is pair[1]:
            self._known.append((change.row, Summary.of_zeros(size), None))
            return True
        stride = max(map(stride_of, pair))
        own, other = (self._put(sample_at(self._tensors, one, stride)) for one in pair)
        between = Difference(other, self._extra_row(change.row, size))
        plain = Read(own, read.row, statistics=False)
        self._reads.append(
            replace(plain, update=between) if is_update else replace(plain, distance=between)
        )
        return True

    def _put(self, array: Array) -> Place:
        self._arrays[self._next_place] = array
        self._next_place += 1
        return self._next_place - 1

    def _extra_row(self, row: int, size: int) -> int:
        self._estimated.append((row, size))
        return self._rows + len(self._estimated) - 1

    def measure(self, also: Sequence[Array], expected: Sequence[int]) -> Measured:
        rows, places = self._rows, sorted({p for *_, p in self._known if p is not None})
        plan = Plan(self._tensors, self._reads, rows + len(self._estimated), expected)
        measured = plan.run(self._arrays, [*also, *(self._arrays[p] for p in places)])
        scales = {p: x.item() for p, x in zip(places, measured.also[len(also) :], strict=True)}
        found = [(r, s if p is None else s.divided_by(scales[p])) for r, s, p in self._known]
        for extra, (row, size) in enumerate(self._estimated, rows):
            found.append((row, _summary_in(measured, extra).as_estimate_for(size)))

        table = measured.stats[:rows].copy()
        is_own = measured.hist_keys < rows * bins.BINS
        keys, counts = [measured.hist_keys[is_own].astype(np.int64)], [measured.hist_counts[is_own]]
        for row, summary in found:
            is_shared = table[row, stats.COUNT] > 0 or table[row, stats.NON_FINITE] > 0
            parts = np.stack([table[row], summary.stats])
            table[row] = stats.pool(parts) if is_shared else summary.stats
            keys.append(row * bins.BINS + summary.bins)
            counts.append(summary.counts)
        units = pooled([*measured.units.items(), *self._units])
        histograms = bins.add(keys, counts)
        return Measured(table, *histograms, units, measured.also[: len(also)], measured.is_start_up)
