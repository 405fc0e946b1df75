"""Statistics and histograms of many tensors at once."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..run import bins, stats
from . import device, host


class Summary:
    """Gathers tensors into rows; several tensors in one row are pooled.

    Example:
        summary = Summary(rows=1)
        summary.add(0, tensor)
        arrays = summary.arrays()  # stats, hist_keys and hist_counts, as a frame holds them
    """

    def __init__(self, rows: int) -> None:
        self._stats = stats.blank(rows)
        self._jobs: dict[Any, tuple[list[int], list[host.Job]]] = {host: ([], []), device: ([], [])}
        self._zeros: list[tuple[int, int]] = []

    def add(
        self, row: int, tensor: Any, minus: Any = None, factor: float = 1.0, histogram: bool = True
    ) -> None:
        """Count the elements of `(tensor - minus) * factor`."""
        rows, jobs = self._jobs[device if device.is_needed(tensor) else host]
        rows.append(row)
        jobs.append((tensor, minus, factor, row * bins.BINS if histogram else -1))

    def add_zeros(self, row: int, count: int) -> None:
        """Count zeros that no tensor holds."""
        if count:
            self._zeros.append((row, count))

    def add_missing(self, row: int) -> None:
        """Note that this was looked for, and that there was none."""
        self._stats[row, stats.STEPS] = 1

    def arrays(self, meanwhile: Callable[[], None] = lambda: None) -> dict[str, np.ndarray]:
        """`meanwhile` is other work, for this thread to do while other threads summarise."""
        (rows, on_host), (more_rows, on_device) = self._jobs[host], self._jobs[device]
        rows = rows + more_rows
        parts = [(stats.blank(0), np.empty(0, np.uint32), np.empty(0, np.float32))]
        if on_host:
            parts.append(host.summarise(on_host, meanwhile))
        else:
            meanwhile()
        if on_device:
            parts.append(device.summarise(on_device))
        found, keys, counts = (
            parts[-1] if len(parts) < 3 else map(np.concatenate, zip(*parts, strict=True))
        )
        for row, count in self._zeros:
            zeros = np.zeros((1, len(stats.COLUMNS)))
            zeros[0, [stats.ZERO_FRACTION, stats.COUNT, stats.STEPS]] = 1, count, 1
            rows.append(row)
            found = np.concatenate([found, zeros])
        self._stats[rows] = found
        if len(set(rows)) < len(rows):
            self._pool(np.array(rows), found)
        if (keys[1:] <= keys[:-1]).any():
            keys, counts = bins.add([keys], [counts])
        return {"stats": self._stats, "hist_keys": keys, "hist_counts": counts}

    def _pool(self, rows: np.ndarray, found: np.ndarray) -> None:
        times = np.bincount(rows)
        for count in np.unique(times[times > 1]):
            shared = np.flatnonzero(times == count)
            pieces = np.array([np.flatnonzero(rows == row) for row in shared])
            self._stats[shared] = stats.pool(found[pieces.T])
