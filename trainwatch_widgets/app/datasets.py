"""The playground's data. None of it needs a network."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np

SAMPLES = 6400  # in an epoch, whatever the data, so that runs take about as long


@dataclass(frozen=True, eq=False)
class Dataset:
    x: np.ndarray
    y: np.ndarray
    held_x: np.ndarray
    held_y: np.ndarray
    classes: list[str]

    @property
    def plane(self) -> np.ndarray:
        """Where to draw the held-out samples: as they are, or along their two main axes."""
        flat = self.held_x.reshape(len(self.held_x), -1)
        if flat.shape[1] == 2:
            return flat
        centred = flat - flat.mean(0)
        return centred @ np.linalg.svd(centred, full_matrices=False)[2][:2].T


def _digits() -> Dataset:
    from sklearn.datasets import load_digits

    data = load_digits()
    return _split(data.images[..., None] / 16, data.target, list("0123456789"), noise=0.2)


def _tumours() -> Dataset:
    from sklearn.datasets import load_breast_cancer

    data = load_breast_cancer()
    return _split(data.data, data.target, list(data.target_names), noise=0.7, standardise=True)


def _spirals() -> Dataset:
    rng = np.random.default_rng(0)
    y = np.arange(1800) % 3
    radius = np.sqrt(rng.uniform(0.01, 1, len(y)))
    angle = 2 * np.pi * (y / 3 + radius) + rng.normal(0, 0.2, len(y))
    x = 2 * radius[:, None] * np.stack([np.cos(angle), np.sin(angle)], 1)
    return _split(x, y, ["first arm", "second arm", "third arm"], noise=0.05)


def _split(
    x: np.ndarray, y: np.ndarray, classes: list[str], noise: float, standardise: bool = False
) -> Dataset:
    """Hold out a fifth, and fill an epoch with noisy copies of the rest."""
    rng = np.random.default_rng(0)
    held, rest = np.split(rng.permutation(len(x)), [len(x) // 5])
    if standardise:
        x = (x - x[rest].mean(0)) / x[rest].std(0)
    picks = np.resize(rest, SAMPLES)
    noisy = x[picks] + rng.normal(0, noise, x[picks].shape)
    return Dataset(noisy.astype("float32"), y[picks], x[held].astype("float32"), y[held], classes)


DIGITS = "Handwritten digits"
DATASETS: dict[str, Callable[[], Dataset]] = {
    DIGITS: cache(_digits),
    "Three spirals": cache(_spirals),
    "Breast tumours": cache(_tumours),
}
CREDITS = {
    DIGITS: "8 x 8 images by E. Alpaydin and C. Kaynak (UCI), from scikit-learn.",
    "Three spirals": "Generated points.",
    "Breast tumours": "By W. Wolberg, W. Street and O. Mangasarian (UCI), from scikit-learn.",
}
