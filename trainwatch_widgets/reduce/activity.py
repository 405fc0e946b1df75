"""Unit activity: counts that add up over batches and replicas, and the shares a frame keeps."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from ..run import units
from . import rates

SATURATION_MARGIN = 0.01


@dataclass(frozen=True)
class UnitAxes:
    """Where an output has its channels, and the bounds at which it saturates."""

    channels_first: bool = False
    bounds: tuple[float, float] | None = None

    @property
    def limits(self) -> tuple[float, float]:
        """A value at or beyond these is saturated. No value is beyond NaN."""
        low, high = self.bounds or (math.nan, math.nan)
        return low + SATURATION_MARGIN, high - SATURATION_MARGIN


@dataclass(frozen=True, eq=False)
class Counts:
    """What one output did. Add these up with `+`; sizes may differ.

    A channel or position that gave any NaN or infinity has `units.NON_FINITE` as its active count.
    """

    samples: int
    saturated: float  # NaN for an output with no bounds
    active: np.ndarray  # for each channel
    magnitude: np.ndarray  # the sum of the absolute values
    position_active: np.ndarray  # (height, width); (1, 1) without spatial axes
    position_magnitude: np.ndarray
    position_seen: np.ndarray
    is_spatial: bool

    def __add__(self, other: "Counts") -> "Counts":
        def total(a: np.ndarray, b: np.ndarray) -> np.ndarray:
            return a + b if a.shape == b.shape else np.nansum(units.stack([a, b], a.ndim), 0)

        return Counts(
            self.samples + other.samples,
            self.saturated + other.saturated,
            total(self.active, other.active),
            total(self.magnitude, other.magnitude),
            total(self.position_active, other.position_active),
            total(self.position_magnitude, other.position_magnitude),
            total(self.position_seen, other.position_seen),
            self.is_spatial or other.is_spatial,
        )


@dataclass(frozen=True)
class Grid:
    """An output's shape, read as samples, positions and channels."""

    samples: int
    space: tuple[int, ...]  # the spatial axes
    channels: int
    axes: UnitAxes

    @cached_property
    def positions(self) -> int:
        return math.prod(self.space)

    @property
    def shape(self) -> tuple[int, int, int]:
        """The tensor's shape, with its spatial axes joined into one."""
        if self.axes.channels_first:
            return self.samples, self.channels, self.positions
        return self.samples, self.positions, self.channels

    def mask_shape(self, given: Sequence[int]) -> tuple[int, ...] | None:
        """The shape in which a mask broadcasts against `full_shape`; None if it is no fit."""
        wanted = (self.samples, *self.space)
        if not given or tuple(given) != wanted[: len(given)]:
            return None
        samples, *space = (*given, *[1] * (len(wanted) - len(given)))
        return (samples, 1, *space) if self.axes.channels_first else (samples, *space, 1)

    @property
    def full_shape(self) -> tuple[int, ...]:
        if self.axes.channels_first:
            return self.samples, self.channels, *self.space
        return self.samples, *self.space, self.channels

    def counts(
        self,
        saturated: float,
        active: np.ndarray,
        magnitude: np.ndarray,
        position_active: np.ndarray,
        position_magnitude: np.ndarray,
        position_seen: np.ndarray,
    ) -> Counts:
        """The Counts, from flat totals. Spatial axes after the second are added up."""
        maps = [position_active, position_magnitude, position_seen]
        if len(self.space) > 2:
            maps = [m.reshape(*self.space[:2], -1).sum(2) for m in maps]
        shape = self.space[:2] if len(self.space) > 1 else (1, -1)
        return Counts(
            self.samples,
            saturated if self.axes.bounds else math.nan,
            active,
            magnitude,
            maps[0].reshape(shape),
            maps[1].reshape(shape),
            maps[2].reshape(shape),
            bool(self.space),
        )


@lru_cache(maxsize=4096)
def grid_of(shape: tuple[int, ...], axes: UnitAxes) -> Grid | None:
    """None for an output that has no units."""
    if not shape or 0 in shape:
        return None
    samples, *space = shape if len(shape) > 1 else (*shape, 1)
    channels = space.pop(0 if axes.channels_first else -1)
    return Grid(samples, tuple(space), channels, axes)


def pooled(parts: Iterable[tuple[int, Counts]]) -> dict[int, Counts]:
    """The sum of the Counts of each tensor row."""
    found: dict[int, Counts] = {}
    for row, counts in parts:
        found[row] = found[row] + counts if row in found else counts
    return found


class PackedCounts(Mapping[int, Counts]):
    """The Counts of each tensor row in one vector, from which a frame needs no object for each."""

    def __init__(self, packing: rates.Packing, totals: np.ndarray) -> None:
        self.packing, self.totals = packing, totals

    @classmethod
    def of(cls, outputs: Mapping[int, Counts]) -> "PackedCounts":
        if isinstance(outputs, PackedCounts):
            return outputs
        spans, parts, start = {}, [np.empty(0)], 0
        for row, c in outputs.items():
            height, width = c.position_seen.shape
            spans[row] = rates.Span(start, c.samples, c.active.size, height, width, c.is_spatial)
            parts += np.array([c.saturated]), c.active, c.magnitude
            parts += c.position_active, c.position_magnitude, c.position_seen
            start += rates.length(c.active.size, height * width)
        return cls(rates.Packing(spans), np.concatenate(parts, axis=None, dtype=np.float64))

    def __getitem__(self, row: int) -> Counts:
        start, samples, channels, height, width, is_spatial = self.packing.spans[row]
        saturated, active, magnitude, *maps = rates.parts(
            self.totals[start:], channels, height * width
        )
        fired, sizes, seen = (one.reshape(height, width) for one in maps)
        return Counts(
            samples, saturated[0], active, magnitude, fired, sizes, seen, bool(is_spatial)
        )

    def __iter__(self) -> Iterator[int]:
        return iter(self.packing.spans)

    def __len__(self) -> int:
        return len(self.packing.spans)


def shares(outputs: Mapping[int, Counts]) -> dict[str, np.ndarray]:
    """The arrays of `run.units`, from the counts for each tensor row."""
    packed = PackedCounts.of(outputs)
    return packed.packing.shares(packed.totals)
