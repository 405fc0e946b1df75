"""The vector loops that count a float32 output's active units."""

from functools import partial, reduce
from typing import Generic, NamedTuple

from ..vector import F32, F64, I32, I64, Field, Value, added_up, loop, replace_if, when
from .summaries import is_not_zero


class Counting(NamedTuple, Generic[Field]):
    """A job, for a tensor of (samples, rows, columns). Either of the last two are its channels."""

    values: Field  # a slot in the list of addresses
    mask: Field  # another, or 0. It hides whole rows, so those have to be the positions
    rows_per_flag: Field  # of the mask
    samples: Field
    rows: Field
    columns: Field
    limits: Field  # two float32, at or beyond which a value is saturated; 0 if there are none
    # Places in the totals, which are added to. Each sum of magnitudes follows its counts.
    saturated: Field
    row_counts: Field
    column_counts: Field


SCRATCH_BYTES_PER_COLUMN = 12  # its count, its sum, and a zero that stands in for padding
_TOGETHER = 4  # samples whose values are added up before they go to their row and column
_BLOCK = 1024  # rows over which a column's float32 sum stays accurate


def count_units(job: Counting[Value], addresses: Value, scratch: Value, totals: Value) -> Value:
    """Add to the totals, and give the sum of all magnitudes. The scratch is zeros, and is left so.

    A NaN or infinity spoils the sums that it falls in, which is how the caller learns of it.
    """
    x, mask = addresses.load(I64, job.values), addresses.load(I64, job.mask)
    active, magnitude, zeros = (scratch + job.columns * (4 * part) for part in range(3))

    def row_at(index: Value) -> Value:
        flag = replace_if(
            mask > 0, x.constant(1, F32), lambda: mask.load(F32, index / job.rows_per_flag)
        )
        return is_not_zero(flag).where(x + index * job.columns * 4, zeros)

    def add_row(together: int, sample: Value, row: Value, whole: Value) -> list[Value]:
        starts = [row_at((sample + n) * job.rows + row) for n in range(together)]

        def add(i: Value, lanes: int) -> list[Value]:
            values = [start.load(F32, i, lanes) for start in starts]
            fired = reduce(Value.__add__, [is_not_zero(value).to(I32) for value in values])
            size = reduce(Value.__add__, map(abs, values))
            active.add_at(i, fired)
            magnitude.add_at(i, size)
            return [fired, size]

        fired, size = (part.to(F64) for part in added_up(job.columns, add, I32, F32))
        totals.add_at(job.row_counts + row, fired)
        totals.add_at(job.row_counts + job.rows + row, size)
        return [whole + size]

    def carry(column: Value) -> None:
        for sums, kind, place in ((active, I32, column), (magnitude, F32, job.columns + column)):
            totals.add_at(job.column_counts + place, sums.load(kind, column).to(F64))
            sums.store(column, x.constant(0, kind))

    def add_samples(together: int, sample: Value, whole: Value, waiting: Value) -> list[Value]:
        def block(first: Value, whole: Value, waiting: Value) -> list[Value]:
            stop = job.rows.least(first + _BLOCK)
            (whole,) = loop(first, stop, 1, partial(add_row, together, sample), whole)
            waiting += stop - first
            loop(0, (waiting >= _BLOCK).where(job.columns, 0), 1, carry)
            return [whole, (waiting < _BLOCK).where(waiting, 0)]

        return loop(0, job.rows, _BLOCK, block, whole, waiting)

    grouped, state = job.samples & -_TOGETHER, [x.constant(0, F64), x.like(0)]
    state = loop(0, grouped, _TOGETHER, partial(add_samples, _TOGETHER), *state)
    whole, _ = loop(grouped, job.samples, 1, partial(add_samples, 1), *state)
    loop(0, job.columns, 1, carry)

    low, high = (half.to(I32).view(F32) for half in (job.limits, job.limits >> 32))

    def add_saturated(index: Value) -> None:
        start = row_at(index)

        def is_beyond(i: Value, lanes: int) -> list[Value]:
            value = start.load(F32, i, lanes)
            return [((value <= low) | (value >= high)).to(I32)]

        (beyond,) = added_up(start.differs(zeros).where(job.columns, 0), is_beyond, I32)
        totals.add_at(job.saturated, beyond.to(F64))

    with when(job.limits.differs(0)):
        loop(0, job.samples * job.rows, 1, add_saturated)
    return whole
