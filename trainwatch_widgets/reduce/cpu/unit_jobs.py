"""Which outputs have their units counted, and what becomes of the kernel's totals."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...protocols.layout import Place
from .. import formulas, rates
from ..activity import Counts, Grid, PackedCounts, grid_of, pooled
from ..numpy_tensors import NUMPY
from ..reads import Read
from .unit_counts import Counting

Shape = tuple[int, ...]


class _Counted(NamedTuple):
    """An output whose units are counted."""

    grid: Grid
    values: int  # a slot
    mask: int  # another, or 0
    mask_shape: Shape

    @property
    def suits_kernel(self) -> bool:
        return not (self.mask and self.grid.axes.channels_first)


class UnitJobs:
    """The jobs that count units, and where each output's totals lie in one vector."""

    def __init__(
        self,
        reads: Sequence[Read],
        shapes: Mapping[Place, Shape],
        slots: Mapping[Place | None, int],
    ) -> None:
        self.jobs: dict[Place, list[Counting[int]]] = {}
        self._starts: dict[_Counted, int] = {}
        self._rows: list[tuple[int, _Counted]] = []
        size = 0
        for read in reads:
            if not (grid := read.units and grid_of(shapes[read.values], read.units)):
                continue
            fit = None if read.mask is None else grid.mask_shape(shapes[read.mask])
            output = _Counted(grid, slots[read.values], slots[read.mask] if fit else 0, fit or ())
            self._rows.append((read.row, output))
            if output not in self._starts:
                self._starts[output] = size
                if output.suits_kernel:
                    self.jobs.setdefault(read.values, []).append(_counting(output, size))
                size += rates.length(grid.channels, grid.positions)
        self.blank = np.zeros(size)  # the totals before the kernel adds to them
        for output in self._starts:
            grid, (saturated, *_, seen) = output.grid, self._parts(self.blank, output)
            saturated[:], seen[:] = 0 if grid.axes.bounds else np.nan, grid.samples * grid.channels
        self._masked = [output for output in self._starts if output.mask]
        spans = {row: _span(output.grid, self._starts[output]) for row, output in self._rows}
        is_plain = all(one.suits_kernel and len(one.grid.space) <= 2 for one in self._starts)
        is_whole = is_plain and len(spans) == len(self._rows)  # no totals have to be added up
        self._packing = rates.Packing(spans) if is_whole else None

    def counts(
        self, totals: np.ndarray, is_finite: bool, view: Callable[[int], np.ndarray]
    ) -> Mapping[int, Counts]:
        """`view` gives the tensor in a slot."""
        seen: dict[tuple[object, ...], np.ndarray] = {}  # a mask serves many outputs
        for output in self._masked:
            grid = output.grid
            if (key := (output.mask, output.mask_shape, grid.space)) not in seen:
                kept = np.count_nonzero(view(output.mask).reshape(output.mask_shape), 0)
                kept = kept.squeeze(0 if grid.axes.channels_first else -1)
                seen[key] = np.broadcast_to(kept, grid.space).ravel()
            self._parts(totals, output)[-1][:] = seen[key] * grid.channels
        if self._packing and is_finite:
            return PackedCounts(self._packing, totals)
        found = {}
        for output in self._starts:
            saturated, active, magnitude, *maps = self._parts(totals, output)
            if output.suits_kernel and (is_finite or np.isfinite(magnitude.max() + maps[1].max())):
                found[output] = output.grid.counts(saturated[0], active, magnitude, *maps)
            else:
                found[output] = _count_in_float64(output, view)
        return pooled((row, found[output]) for row, output in self._rows)

    def _parts(self, totals: np.ndarray, output: _Counted) -> list[np.ndarray]:
        grid = output.grid
        return rates.parts(totals[self._starts[output] :], grid.channels, grid.positions)


def _span(grid: Grid, start: int) -> rates.Span[int]:
    height, width = (1, 1, *grid.space)[-2:]
    return rates.Span(start, grid.samples, grid.channels, height, width, bool(grid.space))


def _counting(output: _Counted, start: int) -> Counting[int]:
    grid, axes = output.grid, output.grid.axes
    channels, _, positions, *_ = rates.offsets(start, grid.channels, grid.positions)
    rows, columns = (channels, positions) if axes.channels_first else (positions, channels)
    limits = np.array(axes.limits, "<f4").view("<i8").item() if axes.bounds else 0
    per_flag = grid.samples * grid.positions // math.prod(output.mask_shape)
    return Counting(output.values, output.mask, per_flag, *grid.shape, limits, start, rows, columns)


def _count_in_float64(output: _Counted, view: Callable[[int], np.ndarray]) -> Counts:
    """The slow way, which tells the units that are not finite from those that are only huge."""
    mask = view(output.mask).reshape(output.mask_shape) if output.mask else None
    with np.errstate(all="ignore"):
        wide = view(output.values).astype(np.float64)
        totals = formulas.unit_totals(NUMPY.math, wide, mask, output.grid, "float64")
    return formulas.unit_counts(formulas.flattened(NUMPY.math, totals), output.grid)
