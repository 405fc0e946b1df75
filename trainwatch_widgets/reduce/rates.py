"""From counts of active values to the shares and rates of `run.units`, in one compiled call."""

import math
from collections.abc import Callable, Mapping
from functools import cache
from itertools import accumulate, pairwise
from typing import Generic, NamedTuple

import numpy as np

from ..run import units
from .vector import F32, F64, Field, Value, address, compile_function, loop, table

DORMANT_BELOW = 0.025
MOST_SIDE, MOST_STRIP = 128, 4096  # a larger spatial map is averaged in blocks


class Span(NamedTuple, Generic[Field]):
    """Where one output's totals lie in a vector of float64. `offsets` gives their order."""

    start: Field
    samples: Field
    channels: Field
    height: Field
    width: Field
    is_spatial: Field


class _Cells(NamedTuple, Generic[Field]):
    """The size of a spatial map as a frame keeps it, and the positions in each of its cells."""

    height: Field
    width: Field
    down: Field
    across: Field


def offsets(start: Field, channels: Field, positions: Field) -> list[Field]:
    """Where each array of `activity.Counts` begins, in its order, and where the last one ends."""
    return list(accumulate([start + 1, channels, channels, positions, positions, positions]))


def length(channels: int, positions: int) -> int:
    return offsets(0, channels, positions)[-1]


def parts(totals: np.ndarray, channels: int, positions: int) -> list[np.ndarray]:
    """Views of the first output's totals: its saturated values, and then its arrays."""
    return [totals[a:b] for a, b in pairwise([0, *offsets(0, channels, positions)])]


class Packing:
    """The Span of each tensor row. One serves every step that has the same shapes."""

    def __init__(self, spans: Mapping[int, Span[int]]) -> None:
        self.spans = spans
        cells = [_cells(span) for span in spans.values()]
        self._tables = table([*spans.values()]), table(cells)
        rows = zip(spans.items(), cells, strict=True)
        layout = [(row, span.channels, c.height, c.width) for (row, span), c in rows]
        self._layout = np.array(layout, np.int32).reshape(-1, 4)
        channels = sum(span.channels for span in spans.values())
        self._sizes = [channels, sum(c.height * c.width for c in cells)] * 2

    def shares(self, totals: np.ndarray) -> dict[str, np.ndarray]:
        rates = np.empty((len(self.spans), len(units.RATES)))
        maps = [np.empty(size, np.float32) for size in self._sizes]
        if self.spans:
            _kernel()(len(rates), *map(address, (*self._tables, totals, rates, *maps)))
        named = dict(zip(units.MAPS, maps, strict=True))
        return {"unit_layout": self._layout.copy(), "unit_rates": rates, **named}


def _cells(span: Span[int]) -> _Cells[int]:
    if not span.is_spatial:
        return _Cells(0, 0, 1, 1)
    most = MOST_STRIP if span.height == 1 else MOST_SIDE
    down, across = math.ceil(span.height / most), math.ceil(span.width / most)
    return _Cells(math.ceil(span.height / down), math.ceil(span.width / across), down, across)


class _OutputCounts:
    """One output's totals, as the kernel reads them."""

    def __init__(self, vector: Value, span: Span[Value]) -> None:
        self.span, self.saturated = span, vector.load(F64, span.start)
        starts = offsets(span.start, span.channels, span.height * span.width)
        self._arrays = [vector + start * 8 for start in starts[:-1]]

    def channel(self, i: Value) -> list[Value]:
        """Its active values, and their magnitude."""
        return [array.load(F64, i) for array in self._arrays[:2]]

    def position(self, i: Value) -> list[Value]:
        """Its active values, their magnitude, and all its values."""
        return [array.load(F64, i) for array in self._arrays[2:]]


def _sums(stop: Value, terms: Callable[[Value], list[Value]], count: int) -> list[Value]:
    def add(i: Value, *sums: Value) -> list[Value]:
        return [total + term for total, term in zip(sums, terms(i), strict=True)]

    return loop(0, stop, 1, add, *[stop.constant(0, F64)] * count)


def _rates(totals: _OutputCounts, rates: Value, shares: Value, magnitudes: Value) -> None:
    """The output's rates, and each channel's share and mean magnitude."""
    span = totals.span

    def of_position(i: Value) -> list[Value]:
        active, _, seen = totals.position(i)
        counts = (seen > 0) & (active < units.NON_FINITE)
        return [seen, counts.to(F64), (counts & (active <= 0)).to(F64)]

    def of_channel(i: Value) -> list[Value]:
        active, magnitude = totals.channel(i)
        is_sound = active < units.NON_FINITE
        flags = is_sound.to(F64), (active <= 0).to(F64)
        return [*flags, is_sound.where(active, 0), is_sound.where(magnitude, 0)]

    values, positions, dead_positions = _sums(span.height * span.width, of_position, 3)
    sound, dead, fired, size = _sums(span.channels, of_channel, 4)
    observations, faint = values / span.channels.to(F64), size / sound * DORMANT_BELOW

    def write_channel(i: Value) -> list[Value]:
        active, magnitude = totals.channel(i)
        is_sound = active < units.NON_FINITE
        shares.store(i, (active / observations).to(F32))
        magnitudes.store(i, is_sound.where(magnitude / observations, units.NON_FINITE).to(F32))
        return [(is_sound & ((magnitude < faint) | (magnitude <= 0))).to(F64)]

    (dormant,) = _sums(span.channels, write_channel, 1)
    rates.store(units.SAMPLES, span.samples.to(F64))
    rates.store(units.OBSERVATIONS, observations)
    for column, rate in {
        units.ACTIVATION_RATE: fired / (observations * sound),
        units.DEAD_RATE: dead / sound,
        units.SPATIAL_DEAD_RATE: (span.is_spatial > 0).where(dead_positions / positions, math.nan),
        units.SATURATED: totals.saturated / values,
        units.DORMANT: dormant / sound,
    }.items():
        rates.store(column, ((values > 0) & (sound > 0)).where(rate, math.nan))


def _map(totals: _OutputCounts, cells: _Cells[Value], shares: Value, magnitudes: Value) -> None:
    """The share and mean magnitude of each position, or of each block of them."""
    span = totals.span

    def cell(y: Value, x: Value) -> None:
        top, left = y * cells.down, x * cells.across
        height, width = cells.down.least(span.height - top), cells.across.least(span.width - left)

        def line(i: Value) -> list[Value]:
            return _sums(width, lambda j: totals.position((top + i) * span.width + left + j), 3)

        active, magnitude, seen = _sums(height, line, 3)
        mean = (active < units.NON_FINITE).where(magnitude / seen, units.NON_FINITE)
        shares.store(y * cells.width + x, (active / seen).to(F32))
        magnitudes.store(y * cells.width + x, mean.to(F32))

    loop(0, cells.height, 1, lambda y: loop(0, cells.width, 1, lambda x: cell(y, x)))


@cache
def _kernel() -> Callable[..., int]:
    def kernel(
        count: Value,
        spans: Value,
        all_cells: Value,
        vector: Value,
        rates: Value,
        channels: Value,
        spatial: Value,
        magnitudes: Value,
        spatial_magnitudes: Value,
    ) -> None:
        def output(i: Value, channel: Value, cell: Value) -> list[Value]:
            totals = _OutputCounts(vector, spans.record(Span, i))
            cells = all_cells.record(_Cells, i)
            own = rates + i * (8 * len(units.RATES))
            _rates(totals, own, channels + channel * 4, magnitudes + channel * 4)
            _map(totals, cells, spatial + cell * 4, spatial_magnitudes + cell * 4)
            return [channel + totals.span.channels, cell + cells.height * cells.width]

        loop(0, count, 1, output, count.like(0), count.like(0))

    return compile_function(kernel)
