"""Summaries of tensors in host memory, read in place by the compiled kernels."""

import ctypes
import math
import os
import struct
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache, lru_cache
from itertools import pairwise
from typing import Any

import numpy as np

from ..run import bins, stats
from . import kernels as k

# values, what to subtract from them or None, a positive factor, the first key or -1
Job = tuple[Any, Any, float, int]

Summaries = tuple[np.ndarray, np.ndarray, np.ndarray]

_THREADS = min(os.cpu_count() or 1, 4)
_WORTH_A_THREAD = 200_000  # values

_scratch = threading.local()


def floats(tensor: Any) -> np.ndarray:
    """A contiguous float32 view; a copy only for other types."""
    return np.asarray(tensor, np.float32, order="C")


def _address(array: np.ndarray) -> int:
    # NumPy's C struct has the data pointer right after the object header. `array.ctypes.data`
    # gives the same number ten times slower, which is a tenth of a small model's frame.
    return ctypes.c_size_t.from_address(id(array) + object.__basicsize__).value


def _zeros(size: int) -> np.ndarray:
    """This thread's scratch space, which the kernels leave as they found it."""
    if len(getattr(_scratch, "zeros", ())) < size:
        _scratch.zeros = np.zeros(size, np.int32)
    return _scratch.zeros


@lru_cache(maxsize=4096)
def stride(size: int) -> int:
    """A step that spreads a sample evenly, and shares no factor with any axis of the tensor."""
    step = int(size * (math.sqrt(5) - 1) / 2)
    while math.gcd(step, size) != 1:
        step += 1
    return step


@lru_cache(maxsize=64)
def _bits(number: float) -> int:
    return struct.unpack("q", struct.pack("d", number))[0]


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_THREADS - 1, "trainwatch")


def summarise(jobs: Sequence[Job], meanwhile: Callable[[], None] = lambda: None) -> Summaries:
    """A row of statistics for each job, and the keys and counts of their histograms.

    Training is waiting, so its cores share the work, and this thread first does `meanwhile`.
    """
    views: dict[int, tuple[np.ndarray, int]] = {}  # also keeps every copy alive
    rows = []
    for values, minus, factor, first_key in jobs:
        for tensor in (values, minus):
            if tensor is not None and id(tensor) not in views:
                array = floats(tensor)
                views[id(tensor)] = (array, _address(array))
        array, address = views[id(values)]
        other, other_address = (array, 0) if minus is None else views[id(minus)]
        if other.size != array.size:
            raise ValueError(f"cannot subtract {other.shape} from {array.shape}")
        rows.append(
            (address, other_address, array.size, stride(array.size), _bits(factor), first_key)
        )
    table = np.array(rows, np.int64).reshape(-1, k.JOB)
    sums = np.zeros((len(table), k.SUMS))
    waiting = _stretches(table[:, k.SIZE])
    found: dict[int, tuple[np.ndarray, np.ndarray]] = {}
    kernel = k.summarise()

    def work(keep_alive: object = views) -> None:  # even if an interrupt ends this call first
        with suppress(IndexError):
            while True:
                start, stop = waiting.pop()
                room = (stop - start) * bins.BINS + 1
                keys, counts = np.empty(room, np.uint32), np.empty(room, np.float32)
                buffers = (table[start:], sums[start:], _zeros(bins.BINS + 1), keys, counts)
                written = kernel(stop - start, *map(_address, buffers))
                found[start] = keys[:written], counts[:written]

    helpers: list[Future[None]] = []
    if len(waiting) > 1:
        with suppress(RuntimeError):  # no new threads while Python is exiting
            helpers = [_pool().submit(work) for _ in range(_THREADS - 1)]
    meanwhile()
    work()
    for helper in helpers:
        if not helper.cancel():
            helper.result()
    keys, counts = map(np.concatenate, zip(*(found[start] for start in sorted(found)), strict=True))
    with np.errstate(all="ignore"):
        return _statistics(table, sums), keys, counts


def _stretches(sizes: np.ndarray) -> list[tuple[int, int]]:
    """Ranges of jobs with about equal work, a few for each thread."""
    ends = np.cumsum(sizes)
    parts = min(int(ends[-1]) // _WORTH_A_THREAD, 3 * _THREADS) if _THREADS > 1 else 1
    cuts = np.searchsorted(ends, [int(ends[-1]) * i // parts for i in range(1, parts)])
    return list(pairwise(sorted({0, *cuts.tolist(), len(sizes)})))


def _statistics(table: np.ndarray, sums: np.ndarray) -> np.ndarray:
    size = table[:, k.SIZE].astype(np.float64)
    count = sums[:, k.FINITE]
    offsets = sums[:, k.SUM : k.ABS_SUM + 1] / count[:, None]
    variances = sums[:, k.SQUARES : k.ABS_SQUARES + 1] / count[:, None] - offsets**2
    out = np.empty((len(sums), len(stats.COLUMNS)))
    out[:, stats.MEAN], out[:, stats.ABS_MEAN] = (sums[:, k.CENTRE : k.ABS_CENTRE + 1] + offsets).T
    out[:, stats.STD], out[:, stats.ABS_STD] = np.sqrt(np.maximum(variances, 0)).T
    out[:, stats.MIN], out[:, stats.MAX] = sums[:, k.LOW], sums[:, k.HIGH]
    out[:, stats.ABS_MIN] = sums[:, k.NEAREST]
    factors = table[:, k.FACTOR].copy().view(np.float64)
    return complete(out, size, count, sums[:, k.ACTIVE], sums[:, k.BINNED_FROM], factors)


def complete(
    out: np.ndarray, size: Any, count: Any, active: Any, binned_from: Any, factor: Any
) -> np.ndarray:
    """Derive the other columns from the means, spreads and extremes, and apply the factor."""
    out[:, stats.ABS_MAX] = np.maximum(abs(out[:, stats.MIN]), abs(out[:, stats.MAX]))
    out[:, stats.RMS] = np.hypot(out[:, stats.MEAN], out[:, stats.STD])
    out[:, stats.NORM] = out[:, stats.RMS] * np.sqrt(count)
    out[:, : stats.ZERO_FRACTION] *= np.where(count > 0, factor, np.nan)[:, None]
    out[:, stats.ZERO_FRACTION] = (count - active) / count
    out[:, stats.NON_FINITE], out[:, stats.COUNT], out[:, stats.STEPS] = size - count, count, 1
    out[:, stats.SAMPLED] = (binned_from > 0) & (binned_from < size)
    return out


def count_units(
    tensor: Any, mask: Any, shape: tuple[int, int, int, int], bounds: tuple[float, float]
) -> tuple[np.ndarray, int]:
    """See `kernels.count_units`. `mask` is None or broadcasts against `shape`."""
    values = floats(tensor).reshape(shape)
    if mask is not None:
        values = floats(np.where(mask, values, np.float32(np.nan)))  # neither active nor saturated
    _, outer, channels, inner = shape
    out, limits = np.zeros(2 * channels + outer * inner), np.array(bounds, np.float32)
    scratch = _zeros(2 * outer * channels * inner)
    saturated = k.count_units()(_address(values), *shape, *map(_address, (limits, scratch, out)))
    return out, saturated
