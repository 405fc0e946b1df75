"""For `ordered_data`: finds where the batches change from one source to another."""

from typing import NamedTuple

import numpy as np

from ...run.facts import SwitchFact
from .glimpses import Glimpse, padding

_FEATURES = 16
_SIDE = 5  # batches on each side of a switch
_APART = 1.0  # standard deviations of one sample, by which two sources differ at least
_ABRUPT = 4.0  # times the scatter among the batches of one source
_SHUFFLED = 2.5  # times the scatter that shuffled samples would have


class _BatchMoments(NamedTuple):
    step: int
    phase: int
    mean: np.ndarray
    variance: np.ndarray  # among the samples
    samples: int


class Sources:
    """A drift is no switch: a time series and a policy's own experience drift."""

    def __init__(self) -> None:
        self.switch: SwitchFact | None = None
        self.compared = 0
        self._recent: list[_BatchMoments] = []

    @np.errstate(all="ignore")  # inputs may be infinite, and then show no switch
    def add(self, step: int, phase: int, batch: Glimpse) -> None:
        if self.switch is not None or len(batch.x) < 4:
            return
        features = _features(batch.x[:64])
        if self._recent and features.shape[1:] != self._recent[-1].mean.shape:
            self._recent = []
        summary = _BatchMoments(
            step, phase, features.mean(0), features.var(0, ddof=1), len(features)
        )
        # The batch in the middle may hold the end of one source and the start of the next.
        self._recent = [*self._recent[-2 * _SIDE :], summary]
        if len(self._recent) > 2 * _SIDE:
            self.compared += 1
            self._compare(self._recent[:_SIDE], self._recent[-_SIDE:])

    def _compare(self, before: list[_BatchMoments], after: list[_BatchMoments]) -> None:
        if before[-1].phase != after[0].phase:  # a curriculum, or a policy's next rollouts
            return
        means = np.array([[one.mean for one in side] for side in (before, after)])
        variance = np.mean([one.variance for one in (*before, *after)], 0)
        spread = np.sqrt(variance + 1e-3 * variance.mean() + 1e-30)
        apart = np.linalg.norm((means[0].mean(0) - means[1].mean(0)) / spread)
        scatter = np.sqrt((means.var(1, ddof=1) / spread**2).sum(1).max())
        expected = np.sqrt(len(spread) / min(one.samples for one in (*before, *after)))
        if apart >= max(_APART, _ABRUPT * scatter) and scatter <= _SHUFFLED * expected:
            self.switch = {"before": before[-1].step, "after": after[0].step, "apart": float(apart)}


def _every_nth_mean(rows: np.ndarray) -> np.ndarray:
    """Column i is the mean of the columns i, i + _FEATURES, and so on.

    A matrix product would wake BLAS's threads, which then spin beside those of training.
    """
    rounds, left = divmod(rows.shape[1], _FEATURES)
    sums = rows[:, : rounds * _FEATURES].reshape(len(rows), rounds, _FEATURES).sum(1)
    sums[:, :left] += rows[:, rounds * _FEATURES :]
    return sums / (rounds + (np.arange(_FEATURES) < left))


def _features(x: np.ndarray) -> np.ndarray:
    """A few numbers for each sample, which do not follow its length."""
    if x.dtype.kind == "i" and x.ndim == 2:
        groups, counts = (x * 2654435761 >> 7) % _FEATURES, ~padding(x)
        cells = (np.arange(len(x))[:, None] * _FEATURES + groups)[counts]
        totals = np.bincount(cells, minlength=len(x) * _FEATURES).reshape(len(x), -1)
        return totals / np.maximum(totals.sum(1, keepdims=True), 1)
    x = x.astype(np.float64) if np.isfinite(x).all() else np.nan_to_num(x.astype(np.float64))
    rows = x.reshape(len(x), -1)
    if x.ndim <= 2 and rows.shape[1] <= _FEATURES:
        return rows
    if x.ndim == 2:
        return _every_nth_mean(rows)
    channels = np.moveaxis(x, 1 if x.ndim > 3 and x.shape[1] < x.shape[-1] else -1, 1)
    channels = channels.reshape(*channels.shape[:2], -1)[:, : _FEATURES // 2]
    counts = np.maximum((channels != 0).sum(2), 1)  # zeros may be padding
    return np.concatenate([channels.sum(2) / counts, abs(channels).sum(2) / counts], 1)
