"""How many of a layer's units are distinct."""

from typing import Any

import numpy as np

_TOLERANCE = 1e-5
_ROWS = 64  # units that differ at all almost surely differ in these


def distinct_units(kernel: Any) -> tuple[int, int]:
    """The number of distinct units and of all units, for a kernel with units on its last axis."""
    columns = np.asarray(kernel).reshape(-1, kernel.shape[-1])
    count = columns.shape[1]
    # Only a kernel that looks as if it had copies is read whole.
    if _distinct(columns[:: max(len(columns) // _ROWS, 1)]) > 0.9 * count:
        return count, count
    return _distinct(columns), count


def _distinct(columns: np.ndarray) -> int:
    """Equal columns have equal projections, and so are neighbours once sorted by one."""
    mixing = np.random.default_rng(0).standard_normal((2, len(columns)), np.float32)
    shadows = mixing @ columns.astype(np.float32)
    shadows = shadows[:, np.argsort(shadows[0])]
    alike = np.abs(np.diff(shadows)) <= _TOLERANCE * np.abs(shadows[:, 1:]).max(0)
    return 1 + int(np.count_nonzero(~alike.all(0)))
