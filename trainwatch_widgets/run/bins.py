"""The fixed histogram bins: signed, log-spaced, four to the octave, over all of float32.

Bin `SIDE + i` holds the magnitudes from `2 ** (LOWEST + i / 4)` up to the next edge, and bin
`SIDE - 1 - i` mirrors it below zero. The innermost and outermost bins also take the float64
values beyond them. A frame stores only occupied bins, under the key `tensor row * BINS + bin`.
"""

from collections.abc import Sequence

import numpy as np

PER_OCTAVE = 4
LOWEST, HIGHEST = -150, 128
SIDE = PER_OCTAVE * (HIGHEST - LOWEST)
BINS = 2 * SIDE

_OUTER = 2.0 ** (LOWEST + np.arange(1, SIDE + 1) / PER_OCTAVE)
EDGES = np.concatenate([-_OUTER[::-1], [0.0], _OUTER])
EDGES.flags.writeable = False


def add(keys: Sequence[np.ndarray], counts: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Sum sparse histograms into one, with sorted and unique keys."""
    every = np.concatenate(keys)
    total = np.bincount(every, np.concatenate(counts))
    occupied = np.flatnonzero(total > 0)
    return occupied.astype(np.uint32), total[occupied].astype(np.float32)


def dense(keys: np.ndarray, counts: np.ndarray, rows: Sequence[int]) -> np.ndarray:
    """The counts in every bin, summed over the given tensor rows."""
    out = np.zeros(BINS)
    for row in rows:
        start, stop = np.searchsorted(keys, np.array([row, row + 1], keys.dtype) * BINS)
        out[keys[start:stop] - row * BINS] += counts[start:stop]
    return out
