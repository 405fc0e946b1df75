"""Unit activity: counts that add up over batches and replicas, and the shares a frame keeps."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..run import units
from . import device, host

SATURATION_MARGIN = 0.01
DORMANT_BELOW = 0.025
MOST_SIDE, MOST_STRIP = 128, 4096  # a larger spatial map is averaged in blocks


@dataclass(frozen=True, eq=False)
class Counts:
    """What one output did. Add these up with `+`; sizes may differ."""

    samples: int
    saturated: float  # NaN for an output with no bounds
    active: np.ndarray  # for each channel
    magnitude: np.ndarray
    position_active: np.ndarray  # (height, width); (1, 1) without spatial axes
    position_seen: np.ndarray
    is_spatial: bool

    def __add__(self, other: "Counts") -> "Counts":
        def total(name: str) -> np.ndarray:
            a, b = getattr(self, name), getattr(other, name)
            return a + b if a.shape == b.shape else np.nansum(units.stack([a, b], a.ndim), 0)

        return Counts(
            self.samples + other.samples,
            self.saturated + other.saturated,
            total("active"),
            total("magnitude"),
            total("position_active"),
            total("position_seen"),
            self.is_spatial or other.is_spatial,
        )


def count(
    tensor: Any,
    mask: Any = None,
    channels_first: bool = False,
    bounds: tuple[float, float] | None = None,
) -> Counts | None:
    """Count one batch of a layer's output, without the padding. None if it has no units."""
    on_device = device.is_needed(tensor) if hasattr(tensor, "backing_device") else False
    if not on_device:
        tensor = host.floats(tensor)
    if not (full := tuple(tensor.shape)) or 0 in full:
        return None
    samples, *space = full if len(full) > 1 else (*full, 1)
    channels = space.pop(0 if channels_first else -1)
    positions = math.prod(space)
    shape = (
        (samples, 1, channels, positions) if channels_first else (samples, positions, channels, 1)
    )
    kept = _kept(mask, samples, space)
    seen = (
        np.full(positions, float(samples * channels))
        if kept is None
        else kept.sum(0) * float(channels)
    )
    limits = (
        (bounds[0] + SATURATION_MARGIN, bounds[1] - SATURATION_MARGIN)
        if bounds
        else (math.nan,) * 2
    )
    out, saturated = (device if on_device else host).count_units(
        tensor,
        None if kept is None else kept.reshape(samples, shape[1], 1, shape[3]),
        shape,
        limits,
    )
    maps = [out[2 * channels :], seen]
    if len(space) > 2:
        maps = [m.reshape(*space[:2], -1).sum(2) for m in maps]
    active, seen = (m.reshape(space[:2] if len(space) > 1 else (1, -1)) for m in maps)
    return Counts(
        samples,
        saturated if bounds else math.nan,
        out[:channels],
        out[channels : 2 * channels],
        active,
        seen,
        bool(space),
    )


def _kept(mask: Any, samples: int, space: list[int]) -> np.ndarray | None:
    """A Keras mask as (samples, positions), or None if it does not describe the positions."""
    if mask is None:
        return None
    mask, shape = np.asarray(mask, bool), (samples, *space)
    if not mask.ndim or mask.shape != shape[: mask.ndim]:
        return None
    mask = mask.reshape(mask.shape + (1,) * (len(shape) - mask.ndim))
    return np.broadcast_to(mask, shape).reshape(samples, -1)


def shares(outputs: Mapping[int, Counts]) -> dict[str, np.ndarray]:
    """The four arrays of `run.units`, from the counts for each tensor row."""
    if not outputs:
        return units.pack({})
    every = list(outputs.values())

    def joined(name: str) -> np.ndarray:
        return np.concatenate([getattr(counts, name) for counts in every], axis=None)

    active, magnitude = joined("active"), joined("magnitude")
    position_active, seen = joined("position_active"), joined("position_seen")
    sizes = np.array([(c.active.size, c.position_seen.size) for c in every]).T
    channels, (first_channel, first_position) = sizes[0], sizes.cumsum(1) - sizes

    def over_channels(values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, first_channel, dtype=np.float64)

    def over_positions(values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, first_position, dtype=np.float64)

    values = over_positions(seen)
    typical = (over_channels(magnitude) / channels).repeat(channels)
    rates = np.empty((len(every), len(units.RATES)))
    rates[:, [units.SAMPLES, units.SATURATED]] = [(c.samples, c.saturated) for c in every]
    rates[:, units.OBSERVATIONS] = values / channels
    with np.errstate(invalid="ignore"):
        rates[:, units.SATURATED] /= values
        rates[:, units.ACTIVATION_RATE] = over_channels(active) / values
        rates[:, units.DEAD_RATE] = over_channels(active == 0) / channels
        dormant = (magnitude < DORMANT_BELOW * typical) | (magnitude == 0)
        rates[:, units.DORMANT] = over_channels(dormant) / channels
        dead = over_positions((position_active == 0) & (seen > 0)) / over_positions(seen > 0)
        rates[:, units.SPATIAL_DEAD_RATE] = np.where([c.is_spatial for c in every], dead, np.nan)
        rates[values == 0, units.ACTIVATION_RATE :] = np.nan
        maps = [_map(c) if c.is_spatial else np.empty((0, 0)) for c in every]
        channel_shares = active / rates[:, units.OBSERVATIONS].repeat(channels)
    layout = [(row, size, *m.shape) for row, size, m in zip(outputs, channels, maps, strict=True)]
    return {
        "unit_layout": np.array(layout, np.int32),
        "unit_rates": rates,
        "unit_channels": channel_shares.astype(np.float32),
        "unit_spatial": np.concatenate(maps, axis=None, dtype=np.float32),
    }


def _map(counts: Counts) -> np.ndarray:
    active, seen = counts.position_active, counts.position_seen
    most = MOST_STRIP if len(seen) == 1 else MOST_SIDE
    for axis, size in enumerate(seen.shape):
        if size > most:
            starts = np.arange(0, size, math.ceil(size / most))
            active, seen = (np.add.reduceat(m, starts, axis) for m in (active, seen))
    return active / seen
