"""Make pictures small enough to keep a history of them."""

import numpy as np


def shrink(values: np.ndarray, axis: int, factor: int) -> np.ndarray:
    """Average each stretch of `factor` cells along an axis; the last stretch may be shorter."""
    if factor <= 1:
        return values
    starts = np.arange(0, values.shape[axis], factor)
    sizes = np.diff(starts, append=values.shape[axis])
    sums = np.add.reduceat(values, starts, axis, dtype=np.float64)
    return sums / np.expand_dims(sizes, [a for a in range(values.ndim) if a != axis])


def factor(size: int, most: int) -> int:
    """The smallest factor that shrinks `size` cells to at most `most`."""
    return -(-size // most)
