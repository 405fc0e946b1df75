"""Measures the same Reads again and again, each where its tensor lies."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..protocols.layout import Place
from ..protocols.tensors import Array, StepwiseMath, Tensors
from ..run import bins, stats
from . import accelerator, activity, chunks
from .activity import Counts
from .cpu.plan import HostPlan
from .digest import Summary
from .numpy_tensors import NUMPY
from .reads import SAMPLE, Pieces, Read
from .stepwise import StepwisePlan
from .transfer import fetch
from .twins import Twins


@dataclass(frozen=True, eq=False)
class Measured:
    """The statistics and histograms of every row, as a frame holds them, and the unit counts."""

    stats: np.ndarray
    hist_keys: np.ndarray
    hist_counts: np.ndarray
    units: Mapping[int, Counts]
    also: Sequence[np.ndarray] = ()
    is_start_up: bool = False  # something was compiled for it


@dataclass(frozen=True, eq=False)
class _Routes:
    """What measures each Read."""

    twins: Twins
    on_device: list[Read]
    stepwise: StepwisePlan | None  # for those, if their library fuses nothing
    wide: list[Read]  # float64 on the host, which the kernels do not take
    converted: list[Read]  # on the host, and copied part by part to be read
    on_host: HostPlan
    sparse: list[Read]  # of all the above, those whose zeros are left out


class Plan:
    """Example: `Plan(tensors, [Read(values=0, row=0)], rows=1).run({0: tensor}).stats`."""

    def __init__(
        self,
        tensors: Tensors,
        reads: Sequence[Read],
        rows: int,
        expected: Sequence[int] = (),
        any_layout: bool = False,
    ) -> None:
        """A row in `expected` that nothing is read for says "there was none", not "unmeasured".

        With `any_layout`, large tensors may not be contiguous, and so are read part by part.
        """
        self._tensors, self._reads, self._any_layout = tensors, reads, any_layout
        self._blank = stats.blank(rows)
        self._blank[list(expected), stats.STEPS] = 1
        self._routes: _Routes | None = None

    def run(self, arrays: Mapping[Place, Array], also: Sequence[Array] = ()) -> Measured:
        """`also` are other small tensors, to be fetched in the same transfer."""
        tensors, pieces, compiled = self._tensors, Pieces(), accelerator.compilations()
        routes = self._routes = self._routes or self._sort(arrays)
        if routes.stepwise:
            fetched = routes.stepwise.run(arrays, also, pieces)
        elif routes.on_device:
            fetched = accelerator.measure(tensors, routes.on_device, arrays, also, pieces)
        else:
            fetched = fetch(tensors, also) if also else []
        is_start_up = not routes.stepwise and accelerator.compilations() > compiled
        if routes.wide:
            views = {p: tensors.to_numpy(arrays[p]) for read in routes.wide for p in read.places}
            reads, parts = chunks.split(routes.wide, views)
            accelerator.measure(NUMPY, reads, parts, (), pieces)
        if routes.converted:
            self._in_parts(routes.converted, arrays, pieces)
        units = routes.on_host.run(arrays, pieces)
        if pieces.units:
            units = activity.pooled([*pieces.units, *units.items()])
        for read in routes.sparse:
            _add_zeros(
                pieces, read.row, (read.dense_size or 0) - math.prod(arrays[read.values].shape)
            )
        twins = routes.twins
        histograms = twins.histograms(*_histograms(pieces))
        table = twins.stats(self._pooled(pieces))
        return Measured(table, *histograms, twins.units(units), fetched, is_start_up)

    def _in_parts(self, reads: list[Read], arrays: Mapping[Place, Array], pieces: Pieces) -> None:
        tensors = self._tensors
        own = {place: arrays[place] for read in reads for place in read.places}
        own |= {p: tensors.to_numpy(x) for p, x in own.items() if tensors.dtype(x) == "float32"}
        reads, parts = chunks.split(reads, own)
        for group in chunks.in_groups(reads, parts):
            pieces.units += HostPlan(tensors, group).run(parts, pieces).items()

    def _sort(self, arrays: Mapping[Place, Array]) -> _Routes:
        tensors, ways = self._tensors, dict[Place, str]()
        at_once = 0  # values that the host's plan converts
        for place in dict.fromkeys(read.values for read in self._reads):
            values = arrays[place]
            dtype, size = tensors.dtype(values), math.prod(values.shape)
            if tensors.is_on_device(values):
                ways[place] = "device"
            elif dtype == "float64":
                ways[place] = "wide"
            elif dtype == "float32" and not (self._any_layout and size > SAMPLE):
                ways[place] = "host"
            elif at_once + size <= chunks.MOST_VALUES:
                ways[place] = "host"
                at_once += size
            else:
                ways[place] = "converted"
        # The host's plan finds its own twins, and copies their figures faster.
        apart = {read.row for read in self._reads if ways[read.values] == "host"}
        twins = Twins(self._reads, len(self._blank), apart)
        device, wide, converted, host = (
            [read for read in twins.distinct if ways[read.values] == way]
            for way in ("device", "wide", "converted", "host")
        )
        stepwise = None
        if device and isinstance(m := tensors.math, StepwiseMath):
            stepwise = StepwisePlan(tensors, m, device)
        sparse = [read for read in twins.distinct if read.dense_size is not None]
        return _Routes(twins, device, stepwise, wide, converted, HostPlan(tensors, host), sparse)

    def _pooled(self, pieces: Pieces) -> np.ndarray:
        out, found = self._blank.copy(), np.concatenate([self._blank[:0], *pieces.stats])
        out[pieces.rows] = found
        if len(set(pieces.rows)) < len(pieces.rows):
            rows = np.array(pieces.rows)
            times = np.bincount(rows)
            for count in np.unique(times[times > 1]):
                shared = np.flatnonzero(times == count)
                parts = np.array([np.flatnonzero(rows == row) for row in shared])
                out[shared] = stats.pool(found[parts.T])
        return out


def _add_zeros(pieces: Pieces, row: int, count: int) -> None:
    if count:
        pieces.rows.append(row)
        pieces.stats.append(Summary.of_zeros(count).stats[None])


def _histograms(pieces: Pieces) -> tuple[np.ndarray, np.ndarray]:
    keys = np.concatenate([np.empty(0, np.uint32), *pieces.hist_keys])
    counts = np.concatenate([np.empty(0, np.float32), *pieces.hist_counts])
    return bins.add([keys], [counts]) if (keys[1:] <= keys[:-1]).any() else (keys, counts)
