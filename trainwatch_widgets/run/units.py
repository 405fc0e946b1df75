"""Unit activity inside a frame: the arrays that hold the maps of every layer.

- `unit_layout`, int32 (outputs, 4): tensor row, channels, height, width. Height and width are 0
  for an output with no spatial axes; a 1-D output has height 1.
- `unit_rates`, float64 (outputs, len(RATES)).
- `unit_channels`, `unit_spatial`, float32: the active shares, one output after another. A position
  that held only padding is NaN. A unit that gave any NaN or infinity is neither active nor silent:
  its share is NON_FINITE, and the rates are over the other units.
- `unit_magnitudes`, `unit_spatial_magnitudes`, float32: the mean absolute values, laid out and
  marked as the shares are. Files from before they were measured lack these two.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

NON_FINITE = np.inf  # so it lasts through sums and averages

# observations: the values seen in each channel (samples x positions, without padding).
RATES = (
    "samples",
    "observations",
    "activation_rate",
    "dead_rate",
    "spatial_dead_rate",
    "saturated",
    "dormant",
)
SAMPLES, OBSERVATIONS, ACTIVATION_RATE, DEAD_RATE, SPATIAL_DEAD_RATE, SATURATED, DORMANT = range(7)


class UnitMaps(NamedTuple):
    """The activity of one output."""

    rates: np.ndarray
    channels: np.ndarray
    spatial: np.ndarray  # (height, width); (0, 0) without spatial axes
    magnitudes: np.ndarray | None = None
    spatial_magnitudes: np.ndarray | None = None


# The array that holds each of the maps of a UnitMaps, in the order of its fields.
MAPS = ("unit_channels", "unit_spatial", "unit_magnitudes", "unit_spatial_magnitudes")


def pack(outputs: Mapping[int, UnitMaps]) -> dict[str, np.ndarray]:
    """The arrays, from each tensor row's activity."""
    layout = [(row, len(u.channels), *u.spatial.shape) for row, u in outputs.items()]
    units, none = outputs.values(), np.empty(0, np.float32)
    arrays: dict[str, np.ndarray] = {
        "unit_layout": np.array(layout, np.int32).reshape(-1, 4),
        "unit_rates": np.array([u.rates for u in units], np.float64).reshape(-1, len(RATES)),
    }
    for field, name in enumerate(MAPS, 1):
        maps = [own for u in units if (own := u[field]) is not None]
        if len(maps) == len(units):
            arrays[name] = np.concatenate([none, *maps], axis=None, dtype=np.float32)
    return arrays


def unpack(arrays: Mapping[str, np.ndarray], only: int | None = None) -> dict[int, UnitMaps]:
    """Views of each tensor row's activity, or of `only` that row's."""
    if "unit_layout" not in arrays:
        return {}
    layout = arrays["unit_layout"]
    channel_ends = np.cumsum(layout[:, 1])
    spatial_ends = np.cumsum(layout[:, 2] * layout[:, 3])
    outputs = {}
    for i in range(len(layout)) if only is None else np.flatnonzero(layout[:, 0] == only).tolist():
        row, channels, height, width = layout[i].tolist()
        own = slice(channel_ends[i] - channels, channel_ends[i])
        area = slice(spatial_ends[i] - height * width, spatial_ends[i])
        maps = []
        for of_channels, of_positions in (MAPS[:2], MAPS[2:]):
            if of_channels in arrays:
                maps += [
                    arrays[of_channels][own],
                    arrays[of_positions][area].reshape(height, width),
                ]
        outputs[row] = UnitMaps(arrays["unit_rates"][i], *maps)
    return outputs


def spoil(arrays: Mapping[str, np.ndarray], row: int) -> None:
    """Mark all of a tensor row's units as having given NaN."""
    for rates, *maps in unpack(arrays, row).values():
        rates[ACTIVATION_RATE:] = np.nan
        for values in maps:
            if values is not None:
                values += NON_FINITE


def stack(arrays: Sequence[np.ndarray | None], ndim: int) -> np.ndarray:
    """Stack arrays whose sizes may differ, with NaN where one is absent or smaller."""
    shapes = {array.shape for array in arrays if array is not None}
    out = np.full((len(arrays), *map(max, zip((0,) * ndim, *shapes, strict=True))), np.nan)
    for target, array in zip(out, arrays, strict=True):
        if array is not None:
            target[tuple(map(slice, array.shape))] = array
    return out


def merge(frames: Sequence[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """Pool frames, weighing by what each saw. A unit stays dead only if it was dead in all."""
    layout = frames[0].get("unit_layout")
    if layout is not None and all(
        "unit_layout" in f and f["unit_layout"].tobytes() == layout.tobytes() for f in frames
    ):
        return _merge_alike(frames)
    parts: dict[int, list[UnitMaps]] = {}
    for frame in frames:
        for row, units in unpack(frame).items():
            parts.setdefault(row, []).append(units)
    merged: dict[int, UnitMaps] = {}
    for row, seen in parts.items():
        fields = range(1, 3 if all(u.magnitudes is None for u in seen) else 5)
        maps = [stack([u[field] for u in seen], 2 - field % 2) for field in fields]
        padded = zip((u.rates for u in seen), *maps, strict=True)
        merged |= unpack(_merge_alike([pack({row: UnitMaps(*units)}) for units in padded]))
    return pack(merged)


def _merge_alike(frames: Sequence[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
    layout = frames[0]["unit_layout"]
    rates = np.stack([frame["unit_rates"] for frame in frames])
    samples, observations = rates[..., SAMPLES], rates[..., OBSERVATIONS]
    pooled = _average(rates, observations[..., None])
    pooled[:, SAMPLES], pooled[:, OBSERVATIONS] = samples.sum(0), observations.sum(0)
    merged = {"unit_layout": layout, "unit_rates": pooled}
    for names, sizes, weights, dead_rate in (
        (MAPS[::2], layout[:, 1], observations, DEAD_RATE),
        (MAPS[1::2], layout[:, 2] * layout[:, 3], samples, SPATIAL_DEAD_RATE),
    ):
        for name in names:
            if having := [i for i, frame in enumerate(frames) if name in frame]:
                maps = [frames[i][name] for i in having]
                merged[name] = _average_maps(maps, weights[having], sizes)
        shares = merged[names[0]]
        seen = sizes - _count_in_each(~np.isfinite(shares), sizes)
        if dead_rate == DEAD_RATE:
            pooled[seen == 0, ACTIVATION_RATE:] = np.nan
        with np.errstate(invalid="ignore"):
            pooled[:, dead_rate] = _count_in_each(shares == 0, sizes) / seen
    return merged


def _average_maps(maps: Sequence[np.ndarray], weights: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """`weights` has one for each frame and output, and `sizes` says how long each output is."""
    mean = np.zeros(len(maps[0]))
    with np.errstate(invalid="ignore"):
        for values, share in zip(maps, weights / weights.sum(0), strict=True):
            mean += values * share.repeat(sizes)
    if np.isnan(mean).any():  # some frames did not see some units
        mean = _average(np.stack(maps), weights.repeat(sizes, 1))
    return mean.astype(np.float32)


def _count_in_each(flags: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """How many are true in each of the stretches that lie end to end."""
    ends = np.flatnonzero(flags).searchsorted(sizes.cumsum())
    return np.diff(ends, prepend=0)


def dead_share(shares: np.ndarray) -> float:
    """The share of the finite units seen that were never active; NaN if there was none."""
    seen = np.count_nonzero(np.isfinite(shares))
    return np.count_nonzero(shares == 0) / seen if seen else np.nan


def _average(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    known = ~np.isnan(values)
    with np.errstate(invalid="ignore"):
        return np.where(known, values * weights, 0).sum(0) / (known * weights).sum(0)
