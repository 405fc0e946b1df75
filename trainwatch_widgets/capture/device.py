"""The summaries of `host`, made with TensorFlow ops on the device that holds the tensor.

It serves accelerators, from which only summaries are copied, and float64.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import tensorflow as tf

from ..run import bins, stats
from . import host, kernels


def is_needed(tensor: Any) -> bool:
    if not isinstance(tensor, tf.Tensor):  # an array of another back end
        return tensor.dtype == np.float64
    return tensor.dtype is tf.float64 or (has_accelerator() and "CPU" not in tensor.backing_device)


@cache
def has_accelerator() -> bool:
    return any(device.device_type != "CPU" for device in tf.config.list_logical_devices())


@tf.function(autograph=False, input_signature=[tf.TensorSpec([None], tf.float64)])
def _moments(x: Any) -> Any:
    finite = tf.math.is_finite(x)
    count = tf.math.count_nonzero(finite, dtype=tf.float64)
    value = tf.where(finite, x, 0)
    size = tf.abs(value)
    unit = tf.maximum(tf.reduce_max(size), 1e-300)  # keeps the squares in range
    found = []
    for values in (value / unit, size / unit):
        mean = tf.reduce_sum(values) / count
        variance = tf.reduce_sum(tf.where(finite, tf.square(values - mean), 0)) / count
        found += [mean * unit, tf.sqrt(variance) * unit]
    low, nearest, high = (tf.reduce_min(tf.where(finite, v, np.inf)) for v in (value, size, -value))
    return tf.stack(
        [*found, low, -high, nearest, count, tf.math.count_nonzero(value, dtype=x.dtype)]
    )


def summarise(jobs: Sequence[host.Job]) -> host.Summaries:
    """See `host.summarise`."""
    columns = [stats.MEAN, stats.STD, stats.ABS_MEAN, stats.ABS_STD, stats.MIN, stats.MAX]
    out, totals = stats.blank(len(jobs)), np.zeros((5, len(jobs)))
    keys, counts = [np.empty(0, np.uint32)], [np.empty(0, np.float32)]
    for i, (values, minus, factor, first_key) in enumerate(jobs):
        with tf.device(getattr(values, "backing_device", None)):
            x = tf.cast(tf.reshape(values, [-1]), tf.float64)
            if minus is not None:
                x -= tf.cast(tf.reshape(minus, [-1]), tf.float64)
            *moments, count, active = _moments(x).numpy()
            out[i, [*columns, stats.ABS_MIN]] = moments
            size = binned_from = len(x)
            if first_key >= 0 and active:
                binned_from, found = _binned(x, active, factor)
                keys.append(first_key + np.flatnonzero(found).astype(np.uint32))
                counts.append(found[found > 0].astype(np.float32))
        totals[:, i] = size, count, active, binned_from, factor
    with np.errstate(all="ignore"):
        host.complete(out, *totals)
    return out, np.concatenate(keys), np.concatenate(counts)


def _binned(x: Any, active: float, factor: float) -> tuple[int, np.ndarray]:
    """How many values were looked at, and the count in every bin."""
    taken = size = len(x)
    if size > kernels.SAMPLE and active * kernels.SAMPLE >= size * kernels.FEWEST_BINNED:
        taken = kernels.SAMPLE
        x = tf.gather(x, np.arange(taken) * host.stride(size) % size)
    x = x[tf.math.is_finite(x) & (x != 0)] * factor
    level = tf.searchsorted(bins.EDGES[bins.SIDE + 1 : -1], tf.abs(x), side="right")
    place = tf.where(x > 0, bins.SIDE + level, bins.SIDE - 1 - level)
    found = tf.math.unsorted_segment_sum(tf.ones_like(x), place, bins.BINS).numpy()
    return taken, found * (active / max(len(x), 1))


@tf.function(
    autograph=False,
    input_signature=[tf.TensorSpec([None] * 4, tf.float64), tf.TensorSpec([2], tf.float64)],
)
def _units(x: Any, bounds: Any) -> tuple[Any, Any]:
    on = tf.math.is_finite(x) & (x != 0)
    active = tf.math.count_nonzero(on, 0, dtype=tf.float64)
    magnitude = tf.reduce_sum(tf.where(on, tf.abs(x), 0), (0, 1, 3))
    parts = [tf.reduce_sum(active, (0, 2)), magnitude, tf.reshape(tf.reduce_sum(active, 1), [-1])]
    return tf.concat(parts, 0), tf.math.count_nonzero((x <= bounds[0]) | (x >= bounds[1]))


def count_units(
    tensor: Any, mask: Any, shape: tuple[int, int, int, int], bounds: tuple[float, float]
) -> tuple[np.ndarray, int]:
    """See `host.count_units`."""
    with tf.device(tensor.backing_device):
        x = tf.cast(tf.reshape(tensor, shape), tf.float64)
        out, saturated = _units(x if mask is None else tf.where(mask, x, np.nan), np.array(bounds))
    return out.numpy(), int(saturated)
