"""Reads the targets of some batches: what they are like, and what mere guessing would score."""

from collections import deque
from concurrent.futures import Future
from math import prod

import numpy as np

from ..data.batch import Batch
from ..data.structure import Nest, leaves
from ..protocols.tensors import Array, Tensors
from ..reduce.transfer import fetch_later
from ..run.facts import REGRESSIONS, Labels
from .formulas import Formula
from .recent_batches import SPACING, spaced

_EVERY_STEP_UNTIL, _SPACING = 48, 1.05  # after that, the steps that are read grow by this factor
_VALUES_OF_A_BATCH, _MOST_VALUES, _MOST_BATCHES = 1 << 15, 1 << 19, 192
_MOST_CLASSES = 100  # whose counts are kept
_MOST_CHANNELS = 4  # a last axis no longer than this holds an image's colours
_FEW_UNSEEN = 0.01  # of the labels: if fewer occur only once, the classes have been seen
_FOR_QUANTILES = 8191  # values; a prime, so that the stride does not follow the layout


def only_tensor(tensors: Tensors, nest: Nest) -> Array | None:
    """The one dense tensor of numbers in a nest, if that is all it holds."""
    found = leaves(nest)
    if len(found) != 1 or [id(part) for part in tensors.parts(found[0])] != [id(found[0])]:
        return None
    shape, dtype = tuple(found[0].shape), tensors.dtype(found[0])
    is_number = any(word in dtype for word in ("float", "int", "bool"))
    return found[0] if is_number and shape and 0 not in shape else None


class TargetReader:
    """It reads ever fewer steps, so its cost does not grow with the run. It never waits."""

    def __init__(self, tensors: Tensors, first_step: int) -> None:
        self.next_step: float = first_step
        self._tensors, self._first_step = tensors, first_step
        self._sent: deque[Future[list[np.ndarray]]] = deque()
        self._targets: list[np.ndarray] = []
        self._weights: list[np.ndarray] = []
        self._values = self._described = self._batch_size = 0
        self._has_odd_weights = self._is_integer = False

    def read(self, step: int, batch: Batch) -> None:
        done = step + 1 - self._first_step
        self.next_step = self._first_step + done * (1 if done < _EVERY_STEP_UNTIL else _SPACING)
        if (gap := self.next_step - step) > SPACING / 2:
            self.next_step = spaced(step, gap)
        y = only_tensor(self._tensors, batch.y)
        if y is None or self._values > _MOST_VALUES or len(self._targets) > _MOST_BATCHES:
            self.next_step = np.inf
            return
        self._is_integer = "float" not in self._tensors.dtype(y)
        count, each = y.shape[0], prod(y.shape[1:])
        rows = min(max(_VALUES_OF_A_BATCH // each, 2), count)
        weights = only_tensor(self._tensors, batch.sample_weight)
        if weights is not None and prod(weights.shape) != count:
            weights = None
        self._has_odd_weights |= weights is None and bool(leaves(batch.sample_weight))
        parts = [
            part if rows == count else part[:rows] for part in (y, weights) if part is not None
        ]
        self._sent.append(fetch_later(self._tensors, parts))
        self._values, self._batch_size = self._values + rows * each, max(self._batch_size, count)

    def has_news(self, growth: float) -> bool:
        """Whether more than `growth` times as many batches have arrived as were last described."""
        while self._sent and self._sent[0].done():
            y, *weights = (np.array(part, np.float64) for part in self._sent.popleft().result())
            finite = np.isfinite(y).reshape(len(y), -1).all(1)
            if finite.any():
                self._targets.append(y[finite])
                self._weights.append((weights[0].ravel() if weights else np.ones(len(y)))[finite])
        return len(self._targets) > growth * self._described

    def describe(
        self, formula: Formula | None, scale: float | None
    ) -> tuple[Labels | None, float | None]:
        """The facts `labels` and `chance`. `scale` multiplies the mean loss."""
        self._described = len(self._targets)
        targets, each = _counted(self._targets, self._weights, formula)
        if not targets:
            return None, None
        is_ragged = len({y.shape[1:] for y in targets}) > 1
        if is_ragged:
            y, weights = _positions(targets, each, formula)
        else:
            y, weights = np.concatenate(targets), np.concatenate(each)
        if not len(y):
            return None, None
        labels = summary(y, formula, is_ragged)
        labels |= {"batch_size": self._batch_size, "integer": self._is_integer}
        labels["weighted"] = self._has_odd_weights or bool(np.ptp(weights) > 0)
        if formula is None:
            return labels, None
        classes = formula.labels(y)
        if not is_ragged and (classes is not None or y[0].size == 1):
            batches = np.repeat(np.arange(len(targets)), list(map(len, targets)))
            labels["order"] = _order(y.ravel() if classes is None else classes, batches)
        if scale is None or self._has_odd_weights or not weights.mean() > 0:
            return labels, None
        losses = scale * weights * formula.guessing(y, y, weights)
        if formula.family == "sparse":
            unseen = _entropy_of_the_unseen(y[y != formula.ignored_class])
            losses += scale * weights.mean() * (1 - formula.smoothing) * unseen
        labels["chance_error"] = losses.std() / len(y) ** 0.5
        labels["chance_on_new"] = scale * _on_new_samples(formula, y, weights)
        if y.ndim > 2 and formula.family in (*REGRESSIONS, "binary"):
            # A convolution cannot give each position a constant of its own.
            flat = y.reshape(-1, y.shape[-1] if y.shape[-1] <= _MOST_CHANNELS else 1)
            anywhere = scale * weights.mean() * formula.guessing(flat, flat).mean()
            labels["chance_on_new"] = np.fmax(labels["chance_on_new"], anywhere)
        labels["floor"] = scale * weights.mean() * formula.floor(y)
        return labels, losses.mean() if 1e-30 < losses.mean() < np.inf else None


def _counted(
    targets: list[np.ndarray], weights: list[np.ndarray], formula: Formula | None
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Without the samples whose labels the loss ignores, and the batches that leaves empty."""
    if formula is None or formula.ignored_class is None:
        return targets, weights
    rows = [(y != formula.ignored_class).reshape(len(y), -1).any(1) for y in targets]
    kept = [i for i, counts in enumerate(rows) if counts.any()]
    return [targets[i][rows[i]] for i in kept], [weights[i][rows[i]] for i in kept]


def _positions(
    targets: list[np.ndarray], weights: list[np.ndarray], formula: Formula | None
) -> tuple[np.ndarray, np.ndarray]:
    """Batches that were padded to different lengths, as one row for each position that counts."""
    is_sparse = formula is not None and formula.family == "sparse"
    has_features = not is_sparse and len({y.shape[-1] for y in targets}) == 1
    rows = [y.reshape(-1, y.shape[-1]) if has_features else y.ravel() for y in targets]
    each = [np.repeat(w, len(part) // len(w)) for w, part in zip(weights, rows, strict=True)]
    y, row_weights = np.concatenate(rows), np.concatenate(each)
    counted = y != formula.ignored_class if formula and is_sparse else np.ones(len(y), bool)
    return y[counted], row_weights[counted]


def summary(y: np.ndarray, formula: Formula | None, are_positions: bool = False) -> Labels:
    """What some finite targets are like. With `are_positions`, a row is only part of a sample."""
    some = y.ravel()[:: max(y.size // _FOR_QUANTILES, 1)]
    found: Labels = {
        "samples": len(y),
        "shape": [None] * are_positions + list(y.shape[1:]),
        "low": y.min(),
        "high": y.max(),
        "usual": np.quantile(some, [0.05, 0.95]).tolist(),
        "mean": y.mean(),
        "std": y.std(),
        "whole": bool((y == np.round(y)).all()),
        "zeros": (y == 0).mean(),
    }
    if y.ndim > 1 and y.shape[-1] > 1:
        sums = y.sum(-1)
        found |= {"several": (sums > 1.5).mean(), "sum_to_one": (abs(sums - 1) < 0.02).mean()}
    if formula and formula.family == "sparse" and (y != formula.ignored_class).any():
        counted = y[y != formula.ignored_class]
        found |= {"low": counted.min(), "high": counted.max()}
    classes = formula.labels(y) if formula and not are_positions else None
    if classes is not None and classes.max() < _MOST_CLASSES:
        found["counts"] = np.bincount(classes).tolist()
    return found


def _entropy_of_the_unseen(labels: np.ndarray) -> float:
    """By how much the entropy of few labels from many classes understates that of their source.

    This is Chao and Shen's estimator: the share of labels that occur once is taken as the share of
    the source that was not seen, and each class counts by the inverse of its chance to be seen.
    """
    counts, total = np.unique(labels, return_counts=True)[1], len(labels)
    if (once := min((counts == 1).sum(), total - 1)) < _FEW_UNSEEN * total:
        return 0.0
    seen = counts / total
    shares = seen * (1 - once / total)
    entropy = -(shares * np.log(shares) / (1 - (1 - shares) ** total)).sum()
    most = np.log(labels.max() + 1)  # there may be no more classes than the highest shows
    return float(max(min(entropy, most) + (seen * np.log(seen)).sum(), 0))


def _on_new_samples(formula: Formula, y: np.ndarray, weights: np.ndarray) -> float:
    """What guessing scores on samples that it was not fitted to.

    With many classes or few samples that is well above its score on those that it was.
    """
    halves = [(slice(0, None, 2), slice(1, None, 2)), (slice(1, None, 2), slice(0, None, 2))]
    if len(y) < 2:
        return np.nan
    parts = [weights[b] * formula.guessing(y[a], y[b], weights[a], prior=0.5) for a, b in halves]
    return float(np.concatenate(parts).mean())


def _order(values: np.ndarray, batches: np.ndarray) -> float | None:
    """How alike the targets within a batch are: about 0 if shuffled, and 1 if sorted."""
    sizes = np.bincount(batches)
    if len(sizes) < 8 or sizes.mean() < 2 or np.ptp(values) == 0:
        return None
    if values.dtype.kind == "i":  # the chance that two samples of a batch differ in class
        cells, counts = np.unique(batches * (values.max() + 1) + values, return_counts=True)
        within = len(values) - (counts**2 / sizes[cells // (values.max() + 1)]).sum()
        total = len(values) - (np.bincount(values) ** 2).sum() / len(values)
    else:
        within = ((values - (np.bincount(batches, values) / sizes)[batches]) ** 2).sum()
        total = values.var() * len(values)
    return float(1 - within / (len(values) - len(sizes)) / (total / (len(values) - 1)))
