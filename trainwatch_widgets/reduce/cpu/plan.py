"""Reads of tensors in host memory, which one compiled call measures in place."""

import math
from array import array
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Generic, NamedTuple

import numpy as np

from ...protocols.layout import Place
from ...protocols.tensors import Array, Tensors
from ...run import bins, stats
from ..activity import Counts
from ..reads import SAMPLE, Pieces, Read, sampled_places
from ..vector import (
    F32,
    F64,
    I32,
    I64,
    LANES,
    Field,
    Value,
    address,
    compile_function,
    loop,
    shared_loop,
    table,
    when,
)
from . import summaries, unit_counts
from .summaries import RESULT, Summing
from .threads import SharedKernel
from .unit_counts import Counting
from .unit_jobs import Shape, UnitJobs

_MOST_SHAPES = 8  # sets of shapes whose jobs are kept
_WORTH_A_THREAD = 400_000  # values


class HostPlan:
    def __init__(self, tensors: Tensors, reads: Sequence[Read]) -> None:
        self._tensors, self._reads = tensors, reads
        self._places = list(dict.fromkeys(place for read in reads for place in read.places))
        self._jobs: dict[tuple[Shape, ...], _Jobs] = {}

    def run(self, arrays: Mapping[Place, Array], pieces: Pieces) -> Mapping[int, Counts]:
        """Add the statistics and histograms to the pieces, and give the unit counts."""
        if not self._reads:  # all lie on a device, so nothing need be compiled
            return {}
        tensors, held = self._tensors, [arrays[place] for place in self._places]
        addresses = array("q", [0, *map(tensors.address, held)])
        for i, tensor in enumerate(held):
            if not addresses[i + 1]:  # a copy is made only of what is not contiguous float32
                held[i] = view = np.asarray(tensors.to_numpy(tensor), np.float32, "C")
                addresses[i + 1] = address(view)
        shapes = tuple([tensor.shape for tensor in held])
        if (jobs := self._jobs.get(shapes)) is None:
            if len(self._jobs) >= _MOST_SHAPES:
                del self._jobs[next(iter(self._jobs))]
            by_place = dict(zip(self._places, map(tuple, shapes), strict=True))
            jobs = self._jobs[shapes] = _Jobs(self._reads, by_place)
        totals, is_finite = jobs.run(tensors, addresses, held, pieces)
        return jobs.units.counts(totals, is_finite, lambda slot: tensors.to_numpy(held[slot - 1]))


class _TensorJobs(NamedTuple, Generic[Field]):
    """The jobs that read one tensor. One thread does them all, while it is still in its cache."""

    first_summing: Field
    summing_end: Field
    first_counting: Field
    counting_end: Field


class _Filling(NamedTuple, Generic[Field]):
    """A row that gets a job's figures. Several get the same, as a block and its last layer do."""

    row: Field
    job: Field


class _Jobs:
    """The kernel's tables, for tensors of known shapes. A run only brings their addresses."""

    def __init__(self, reads: Sequence[Read], shapes: Mapping[Place, Shape]) -> None:
        self._shapes = shapes
        self._slots: dict[Place | None, int] = {p: i for i, p in enumerate([None, *shapes])}
        self._samples: dict[int, np.ndarray] = {}  # which the jobs point to
        self.units = UnitJobs(reads, shapes, self._slots)
        by_tensor: dict[Place, list[Read]] = {}
        # The largest go first, so that the threads end together.
        for read in sorted(reads, key=lambda read: -math.prod(shapes[read.values])):
            by_tensor.setdefault(read.values, []).append(read)
        summing: dict[Summing[int], int] = {}
        counting: list[Counting[int]] = []
        tasks, fillings = [], []
        for place, own in by_tensor.items():
            first_summing, first_counting = len(summing), len(counting)
            for row, job in [pair for read in own for pair in self._summing(read)]:
                fillings.append(_Filling(row, summing.setdefault(job, len(summing))))
            counting += self.units.jobs.get(place, ())
            tasks.append(_TensorJobs(first_summing, len(summing), first_counting, len(counting)))
        fillings.sort()
        self._rows = [filling.row for filling in fillings]
        self._tables = table(tasks), table([*summing]), table(counting)
        self._fillings = table(fillings)
        self._filled_from = np.array([filling.job for filling in fillings], np.intp)
        self._threads = sum(job.size for job in summing) // _WORTH_A_THREAD
        columns = max((job.columns for job in counting), default=0)
        # A thread's scratch begins with zeros for the loops, and ends with room for all histograms.
        # The kernel writes each bin before it knows whether it is occupied, so there is one more.
        self._zeros = summaries.SCRATCH_BYTES + columns * unit_counts.SCRATCH_BYTES_PER_COLUMN
        most_bins = 1 + sum(min(job.size, bins.BINS) for job in summing if job.has_histogram)
        self._scratch = self._zeros + 8 * most_bins

    def _summing(self, read: Read) -> list[tuple[int, Summing[int]]]:
        shapes, size = self._shapes, math.prod(self._shapes[read.values])
        for change in filter(None, (read.update, read.distance)):
            if math.prod(shapes[change.other]) != size:
                was, now = shapes[change.other], shapes[read.values]
                raise ValueError(f"a weight changed its shape from {was} to {now}")
        if read.scale is not None and math.prod(shapes[read.scale]) != 1:
            raise ValueError(f"a loss scale has the shape {shapes[read.scale]}")
        places = 0
        if size > SAMPLE:
            places = address(self._samples.setdefault(size, sampled_places(size)))

        def job(*operands: Place | None, histogram: bool) -> Summing[int]:
            values, minus, scale = (self._slots[place] for place in operands)
            return Summing(values, minus, scale, size, histogram, places)

        x, update, distance, found = read.values, read.update, read.distance, []
        if read.statistics:
            found.append((read.row, job(x, None, read.scale, histogram=read.histogram)))
        if update:
            found.append((update.row, job(update.other, x, None, histogram=True)))
        if distance:
            found.append((distance.row, job(x, distance.other, None, histogram=False)))
        return found

    def run(
        self, tensors: Tensors, addresses: "array[int]", held: Sequence[Array], pieces: Pieces
    ) -> tuple[np.ndarray, bool]:
        """Gives the totals of the units, and whether all of those are finite."""
        tasks, summing, _ = self._tables
        results, totals = np.empty((len(summing), RESULT), np.int64), self.units.blank.copy()
        is_spoiled = np.zeros(1, np.int64)
        buffers = (*self._tables, results, totals, is_spoiled)
        given = len(tasks), self._zeros, addresses.buffer_info()[0], *map(address, buffers)
        owners = self, addresses, held, buffers
        histograms = _measure().run(tensors, self._threads, self._scratch, given, owners)

        room = sum(results[self._filled_from, summaries.OCCUPIED].tolist())
        figures = np.empty((len(self._rows), len(stats.COLUMNS)))
        keys, counts = np.empty(room, np.uint32), np.empty(room, np.float32)
        _fill()(len(figures), *map(address, (self._fillings, results, figures, keys, counts)))
        del histograms  # the results pointed into it
        pieces.rows += self._rows
        pieces.stats.append(figures)
        pieces.hist_keys.append(keys)
        pieces.hist_counts.append(counts)
        return totals, not is_spoiled[0]


@cache
def _measure() -> SharedKernel:
    def kernel(
        counter: Value,
        scratch: Value,
        count: Value,
        zeros: Value,
        addresses: Value,
        tasks: Value,
        summing: Value,
        counting: Value,
        results: Value,
        totals: Value,
        is_spoiled: Value,
    ) -> None:
        def summarise(i: Value, end: Value) -> list[Value]:
            job, result = summing.record(Summing, i), results + i * (8 * RESULT)
            return [summaries.summarise(job, addresses, scratch, result, end)]

        def count_units(i: Value) -> None:
            job, own = counting.record(Counting, i), scratch + summaries.SCRATCH_BYTES
            with when(~(unit_counts.count_units(job, addresses, own, totals) < math.inf)):
                is_spoiled.store(0, i.like(1))

        def do(i: Value, end: Value) -> list[Value]:
            task = tasks.record(_TensorJobs, i)
            (end,) = loop(task.first_summing, task.summing_end, 1, summarise, end)
            loop(task.first_counting, task.counting_end, 1, count_units)
            return [end]

        # It may clear a little more, since nothing is there yet and a thread has whole cache lines.
        loop(0, zeros >> 2, LANES, lambda i: scratch.store(i, i.constant(0, I32, LANES)))
        shared_loop(counter, count, do, scratch + zeros)

    return SharedKernel(kernel)


@cache
def _fill() -> Callable[..., int]:
    """Copies each row's statistics and histogram from its job."""

    def kernel(
        count: Value, fillings: Value, results: Value, figures: Value, keys: Value, counts: Value
    ) -> None:
        def fill(i: Value, end: Value) -> list[Value]:
            row, job = fillings.record(_Filling, i)
            result, width = results + job * (8 * RESULT), len(stats.COLUMNS)
            loop(0, i.like(width), 1, lambda c: figures.store(i * width + c, result.load(F64, c)))
            pairs, occupied = (result.load(I64, f) for f in (summaries.BINS_AT, summaries.OCCUPIED))

            def copy(n: Value) -> None:
                keys.store(end + n, pairs.load(I32, n * 2) + (row * bins.BINS).to(I32))
                counts.store(end + n, pairs.load(F32, n * 2 + 1))

            loop(0, occupied, 1, copy)
            return [end + occupied]

        loop(0, count, 1, fill, count.like(0))

    return compile_function(kernel)
