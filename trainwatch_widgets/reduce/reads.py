"""What is asked of the reduction, and what its two versions give back."""

import math
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from ..protocols.layout import Place
from ..run import stats
from .activity import Counts, UnitAxes

SAMPLE = 4096  # a larger tensor's histogram is estimated from this many values
FEWEST_BINNED = 256  # unless fewer than this would be non-zero: then all are counted


@dataclass(frozen=True)
class Difference:
    """The difference between a weight and another copy of it, as a row of its own."""

    other: Place
    row: int


@dataclass(frozen=True)
class Read:
    """One tensor, and all that is measured while it is read. Reads of one row are pooled."""

    values: Place
    row: int
    statistics: bool = True
    histogram: bool = True
    scale: Place | None = None  # a number that the values are divided by
    dense_size: int | None = None  # with the zeros that a sparse gradient leaves out
    update: Difference | None = None  # the other copy minus this one, with a histogram
    distance: Difference | None = None  # this copy minus the other, without
    units: UnitAxes | None = None
    mask: Place | None = None  # the padding that unit counts leave out

    @property
    def places(self) -> list[Place]:
        changes = [change.other for change in (self.update, self.distance) if change]
        return [p for p in (self.values, self.scale, self.mask, *changes) if p is not None]


@dataclass(eq=False)
class Pieces:
    """Measurements before pooling: `rows[i]` is the row that `stats[i]` belongs to."""

    rows: list[int] = field(default_factory=list)
    stats: list[np.ndarray] = field(default_factory=list)  # blocks of rows, one after another
    hist_keys: list[np.ndarray] = field(default_factory=list)
    hist_counts: list[np.ndarray] = field(default_factory=list)
    units: list[tuple[int, Counts]] = field(default_factory=list)


@lru_cache(maxsize=4096)
def stride(size: int) -> int:
    """A step that spreads a sample evenly, and shares no factor with any axis of the tensor."""
    step = int(size * (math.sqrt(5) - 1) / 2)
    while math.gcd(step, size) != 1:
        step += 1
    return step


@lru_cache(maxsize=256)
def sampled_places(size: int) -> np.ndarray:
    """Where the SAMPLE values of a larger tensor lie, in rising order."""
    return np.sort(np.arange(SAMPLE) * stride(size) % size)


def complete(
    out: np.ndarray,
    size: np.ndarray,
    finite: np.ndarray,
    active: np.ndarray,
    binned_from: np.ndarray,
    factor: np.ndarray,
) -> np.ndarray:
    """Derive the other columns from the means, spreads and extremes, and apply the factor."""
    out[:, stats.ABS_MAX] = np.maximum(abs(out[:, stats.MIN]), abs(out[:, stats.MAX]))
    out[:, stats.RMS] = np.hypot(out[:, stats.MEAN], out[:, stats.STD])
    out[:, stats.NORM] = out[:, stats.RMS] * np.sqrt(finite)
    out[:, : stats.ZERO_FRACTION] *= np.where(finite > 0, factor, np.nan)[:, None]
    out[:, stats.ZERO_FRACTION] = np.maximum(finite - active, 0) / finite
    out[:, stats.NON_FINITE], out[:, stats.COUNT], out[:, stats.STEPS] = size - finite, finite, 1
    out[:, stats.SAMPLED] = (binned_from > 0) & (binned_from < size)
    return out
