"""The vector loops that give a float32 tensor's statistics and histogram."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Generic, NamedTuple

from llvmlite import ir

from ...run import bins, stats
from ..reads import FEWEST_BINNED, SAMPLE
from ..vector import (
    F32,
    F64,
    I32,
    I64,
    LANES,
    Field,
    Value,
    added_up,
    either,
    join,
    loop,
    replace_if,
    when,
)


class Summing(NamedTuple, Generic[Field]):
    """A job. The first three are slots in the list of addresses, where slot 0 holds none."""

    values: Field
    minus: Field  # what is subtracted from them
    scale: Field  # the number that they are divided by
    size: Field
    has_histogram: Field
    places: Field  # the address of `reads.sampled_places`, for a tensor larger than a sample


# A job's result is a row of statistics and two int64: the address and the length of its histogram.
# That has an int32 and a float32 for each occupied bin: the bin, and its count.
BINS_AT, OCCUPIED = len(stats.COLUMNS), len(stats.COLUMNS) + 1
RESULT = OCCUPIED + 1

# A job's sums, in float64. A precise pass reads the centres that it subtracts.
_SUM, _ABS_SUM, _SQUARES, _ABS_SQUARES, _LOW, _HIGH, _NEAREST, _ACTIVE, _FINITE = range(9)
_CENTRE, _ABS_CENTRE = 9, 10
_COMBINE: list[Callable[[Value, Value], Value]] = [Value.__add__] * 4
_COMBINE += [Value.least, Value.most, Value.least]
_COMBINE += [Value.__add__] * 2
_START = [0, 0, 0, 0, math.inf, -math.inf, math.inf, 0, 0]

# A thread's scratch, which begins as zeros: the sums, a sample, its bins, and the count in each.
_SAMPLE_AT = 128
_BINNED_AT = _SAMPLE_AT + 4 * SAMPLE
_TALLY_AT = _BINNED_AT + 4 * SAMPLE
SCRATCH_BYTES = _TALLY_AT + 4 * (bins.BINS + 2 * LANES)

_BLOCK = 256  # values of a stream, over which float32 sums stay accurate
_STREAMS = 4  # one core fetches faster from memory when it reads in several places at once
_QUARTERS = [math.floor((2 ** (i / 4) - 1) * 2**23) for i in (1, 2, 3)]  # as float32 mantissas

Reader = Callable[[Value, int], Value]  # gives so many lanes of a tensor, from a place on
Terms = list[Value | None]  # for each of the sums


def summarise(
    job: Summing[Value], addresses: Value, scratch: Value, result: Value, histogram: Value
) -> Value:
    """Fill in the result, with its histogram at that address. Gives the address after that."""
    x, minus = addresses.load(I64, job.values), addresses.load(I64, job.minus)
    source = _Summands(x, minus, job.size)
    scale = replace_if(
        job.scale > 0, x.constant(1, F64), lambda: addresses.load(I64, job.scale).load(F32).to(F64)
    )
    factor = (scale > 0).where(scale.like(1) / scale, math.nan)

    _sums(source, scratch, job.has_histogram > 0)
    active, size = scratch.load(F64, _ACTIVE), job.size.to(F64)
    is_binned = (job.has_histogram > 0) & (active > 0)
    is_sampled = is_binned & (job.size > SAMPLE) & (active * SAMPLE >= size * FEWEST_BINNED)
    _statistics(scratch, size, factor, is_sampled, result)

    sample = scratch + _SAMPLE_AT
    with when(is_sampled):
        source.read(lambda at: loop(0, x.like(SAMPLE), 4, partial(_take, at, job.places, sample)))
    taken = is_sampled.where(x.like(SAMPLE), is_binned.where(job.size, 0))
    binned = _Summands(is_sampled.where(sample, x), is_sampled.where(x.like(0), minus), taken)
    end = _histogram(binned, factor.to(F32), is_sampled.where(active, 0), scratch, histogram)
    result.store(BINS_AT, histogram)
    result.store(OCCUPIED, (end - histogram) >> 3)
    return end


class _Summands(NamedTuple):
    x: Value
    minus: Value  # 0 for nothing
    size: Value

    def read(self, body: Callable[[Reader], object]) -> None:
        """Emit the body twice: for a tensor, and for a difference."""
        either(self.minus > 0, lambda subtract: body(partial(self._at, subtract)))

    def _at(self, subtract: bool, i: Value, lanes: int) -> Value:
        value = self.x.load(F32, i, lanes)
        return value - self.minus.load(F32, i, lanes) if subtract else value


def is_not_zero(value: Value) -> Value:
    """By its bits, since the framework may have told the processor to read denormals as zero."""
    return abs(value).view(I32) > 0


def _is_active(value: Value) -> Value:
    """Finite and not zero, in one comparison of the bits."""
    return (abs(value).view(I32) + (2**31 - 1)) < (0x7F800000 - 1 - 2**31)


def _sums(source: _Summands, sums: Value, needs_means: Value) -> None:
    """The fast pass, and precise ones where float32 sums will not do."""
    _fast_pass(source, sums)
    size = source.size.to(F64)
    total, magnitude, squares = (sums.load(F64, column) for column in (_SUM, _ABS_SUM, _SQUARES))
    sums.store(_FINITE, size)
    sums.store(_ABS_SQUARES, squares)
    for centre in (_CENTRE, _ABS_CENTRE):
        sums.store(centre, size.like(0))
    is_finite = squares < 1e37
    spread_is_lost = needs_means & (magnitude * magnitude >= squares * size * 0.95)
    is_enough = is_finite & (squares > size * 1e-30) & ~spread_is_lost
    passes = (is_enough | (magnitude <= 0)).where(sums.like(0), is_finite.where(sums.like(1), 2))

    def refine(done: Value) -> None:
        has_mean = is_finite | (done > 0)
        for centre, column in ((_CENTRE, _SUM), (_ABS_CENTRE, _ABS_SUM)):
            mean = sums.load(F64, column) / sums.load(F64, _FINITE).most(1)
            sums.store(centre, has_mean.where(mean, 0))
        _precise_pass(source, sums)

    def add_in_float64(at: Reader) -> None:
        (wide,) = added_up(source.size, lambda i, n: [at(i, n).to(F64)], F64, lanes=2 * LANES)
        sums.store(_SUM, wide)

    loop(0, passes, 1, refine)
    # As after a normalisation, the values cancel. That spoils only their sum.
    with when(is_enough & needs_means & (total * total <= squares * 1e-3)):
        source.read(add_in_float64)


def _fast_pass(source: _Summands, sums: Value) -> None:
    """It adds in float32, and lets a non-finite value spoil its sums."""

    def terms(value: Value) -> Terms:
        size, active = abs(value), is_not_zero(value).to(I32)
        return [value, size, value * value, None, value, value, size, active, None]

    _one_pass(source, sums, terms, F32, LANES, _STREAMS)


def _precise_pass(source: _Summands, sums: Value) -> None:
    """It adds the finite values in float64, about the centres."""
    centre, abs_centre = sums.load(F64, _CENTRE), sums.load(F64, _ABS_CENTRE)

    def terms(value: Value) -> Terms:
        size, active = abs(value), _is_active(value).to(I32)
        finite = size < math.inf
        a = finite.where(value.to(F64) - centre, 0)
        b = finite.where(size.to(F64) - abs_centre, 0)
        value = finite.where(value, math.nan)
        return [a, b, a * a, b * b, value, value, size, active, finite.to(I32)]

    _one_pass(source, sums, terms, F64, LANES // 2, 1)


def _one_pass(
    source: _Summands,
    sums: Value,
    terms: Callable[[Value], Terms],
    precision: ir.Type,
    lanes: int,
    streams: int,
) -> None:
    each = source.size / streams & -lanes
    types = [precision] * 4 + [F32] * 3 + [I32] * 2

    def stretch(at: Reader, lanes: int, streams: int, start: Value, stop: Value) -> None:
        def add(i: Value, *state: Value) -> Sequence[Value]:
            for stream in range(streams):
                triples = zip(_COMBINE, terms(at(i + each * stream, lanes)), state, strict=True)
                state = tuple(old if new is None else f(new, old) for f, new, old in triples)
            return state

        first = [sums.constant(n, kind, lanes) for n, kind in zip(_START, types, strict=True)]
        for column, part in enumerate(loop(start, stop, lanes, add, *first)):
            combine = _COMBINE[column]
            sums.store(column, combine(part.fold(combine).to(F64), sums.load(F64, column)))

    def whole(at: Reader) -> None:
        loop(0, each, _BLOCK, lambda i: stretch(at, lanes, streams, i, each.least(i + _BLOCK)))
        stretch(at, 1, 1, each * streams, source.size)

    for column, number in enumerate(_START):
        sums.store(column, sums.constant(number, F64))
    source.read(whole)


def _statistics(sums: Value, size: Value, factor: Value, is_sampled: Value, out: Value) -> None:
    """The row that `reads.complete` makes of a device's sums."""
    low, high, nearest, active, finite = (sums.load(F64, c) for c in range(_LOW, _FINITE + 1))

    def mean_and_spread(centre: int, total: int, squares: int) -> tuple[Value, Value]:
        offset = sums.load(F64, total) / finite
        variance = sums.load(F64, squares) / finite - offset * offset
        return sums.load(F64, centre) + offset, variance.most(0).sqrt()

    mean, std = mean_and_spread(_CENTRE, _SUM, _SQUARES)
    abs_mean, abs_std = mean_and_spread(_ABS_CENTRE, _ABS_SUM, _ABS_SQUARES)
    rms, factor = (mean * mean + std * std).sqrt(), (finite > 0).where(factor, math.nan)
    for column, value in {
        stats.MEAN: mean,
        stats.STD: std,
        stats.MIN: low,
        stats.MAX: high,
        stats.RMS: rms,
        stats.NORM: rms * finite.sqrt(),
        stats.ABS_MEAN: abs_mean,
        stats.ABS_STD: abs_std,
        stats.ABS_MIN: nearest,
        stats.ABS_MAX: abs(low).most(abs(high)),
    }.items():
        out.store(column, value * factor)
    out.store(stats.ZERO_FRACTION, (finite - active) / finite)
    out.store(stats.NON_FINITE, size - finite)
    out.store(stats.COUNT, finite)
    out.store(stats.STEPS, size.like(1))
    out.store(stats.SAMPLED, is_sampled.to(F64))


def _take(at: Reader, places: Value, sample: Value, first: Value) -> None:
    for i in (first + n for n in range(4)):
        sample.store(i, at(places.load(I64, i), 1))


def _level(value: Value) -> Value:
    """How many bins a value lies from zero, if it is finite and not zero."""
    tiny = abs(value) < 2.0**-126  # has no exponent of its own
    bits = abs(tiny.where(value * 2.0**24, value)).view(I32)
    level = ((bits >> 23) - tiny.to(I32) * 24 - (127 + bins.LOWEST)) * bins.PER_OCTAVE
    for quarter in _QUARTERS:
        level += ((bits & (2**23 - 1)) > quarter).to(I32)
    return level


def _histogram(
    source: _Summands, factor: Value, stands_for: Value, scratch: Value, out: Value
) -> Value:
    """Write the occupied bins at `out`, and give their end. The tally is left all zeros.

    Unless `stands_for` is 0, the counts are scaled to add up to it.
    """
    binned, tally = scratch + _BINNED_AT, scratch + _TALLY_AT
    inner, outer = _tally(source, factor, binned, tally)
    idle = tally.load(I32, bins.BINS, LANES)
    tally.store(bins.BINS, idle.like(0))
    counted = (source.size - idle.fold(Value.__add__).to(I64)).to(F64)
    weight = (stands_for > 0).where((stands_for / counted).to(F32), 1)

    def emit(place: Value, out: Value) -> list[Value]:
        found = tally.load(I32, place)
        tally.store(place, found.like(0))
        out.store(0, place.to(I32))
        out.store(1, found.to(F32) * weight)
        return [out + (found > 0).to(I64) * 8]

    side = out.like(bins.SIDE)
    (out,) = loop(side - outer, side - inner, 1, emit, out)
    return loop(side + inner, side + outer, 1, emit, out)[0]


def _tally(source: _Summands, factor: Value, binned: Value, tally: Value) -> tuple[Value, Value]:
    """Count the values of each bin. Gives the range of levels that has any."""
    x, minus, size = source

    def find(start: Value, i: Value, low: Value, high: Value) -> list[Value]:
        plain = x.load(F32, i, low.lanes)
        value = replace_if(minus > 0, plain, lambda: plain - minus.load(F32, i, low.lanes)) * factor
        level, on = _level(value), _is_active(value)
        # Each lane has a bin of its own for zeros, so that counting one need not wait for the last.
        idle = join([x.constant(bins.BINS + lane, I32) for lane in range(low.lanes)])
        binned.store(i - start, on.where((level ^ (value.view(I32) >> 31)) + bins.SIDE, idle))
        return [on.where(level, bins.SIDE).least(low), on.where(level, -1).most(high)]

    def count(many: int, first: Value) -> None:
        for place in [binned.load(I32, first + n) for n in range(many)]:
            tally.add_at(place.to(I64), place.like(1))

    def block(start: Value, *ends: Value) -> list[Value]:
        stop = whole.least(start + SAMPLE)
        found = loop(start, stop, LANES, partial(find, start), *ends)
        loop(0, stop - start, LANES, partial(count, LANES))
        return found

    whole, ends = size & -LANES, [x.constant(end, I32, LANES) for end in (bins.SIDE, -1)]
    low, high = loop(0, whole, SAMPLE, block, *ends)
    low, high = loop(
        whole, size, 1, partial(find, whole), low.fold(Value.least), high.fold(Value.most)
    )
    loop(0, size - whole, 1, partial(count, 1))
    return low.to(I64), (high + 1).to(I64)
