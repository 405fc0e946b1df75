"""Writes the scalars of steps and of epochs to a Run."""

import math
from collections.abc import Mapping
from functools import lru_cache

import numpy as np

from ..protocols.step import APPLIED, ENDS_UPDATE, is_loss
from ..run import points
from ..run.store import Store
from .scalar_queue import StepNumbers

_ROUNDING = 1e-2  # of a mean that a framework keeps in low precision


class Metrics:
    """Buffers the latest steps, so that one row of the table holds many."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._pending: list[StepNumbers] = []
        self._losses = _Losses()

    def add_step(self, numbers: StepNumbers) -> None:
        pending = self._pending
        if pending and (numbers.names != pending[0].names or len(pending) >= points.MOST):
            self.write()
        self._pending.append(numbers)
        if numbers.names[:1] == ("loss",):
            self._losses.add(float(numbers.values[0]))

    def write(self) -> None:
        pending, self._pending = self._pending, []
        if not pending:
            return
        steps, epochs, names, values = zip(*pending, strict=True)
        columns = dict(zip(names[0], np.array(values, np.float64).T, strict=True))
        arrays = {n: points.make(steps, v, epochs) for n, v in columns.items() if n[:1] != ":"}
        if ENDS_UPDATE in columns and "gradient_norm" in arrays:
            # The norm of a partial sum says nothing, unless it shows where a NaN began.
            kept = (columns[ENDS_UPDATE] > 0) | ~np.isfinite(columns["gradient_norm"])
            arrays["gradient_norm"] = arrays["gradient_norm"][kept]
        if arrays := {name: array for name, array in arrays.items() if len(array)}:
            self._store.append("batches", steps[-1], arrays, steps[0])

    def begin_epoch(self) -> None:
        self._losses = _Losses()

    def take_mean_loss(self) -> float | None:
        """Of the steps since the epoch began, or since this was last asked."""
        losses, self._losses = self._losses, _Losses()
        return losses.total / losses.count if losses.count else None

    def add_epoch(self, step: int, logs: Mapping[str, float]) -> None:
        if logs:
            self._store.add_metrics("epochs", step, logs)

    def with_true_loss(self, logs: Mapping[str, float]) -> dict[str, float]:
        """A custom step can feed Keras's loss tracker anything, such as the predictions.

        An epoch's "loss" that cannot be a mean of its batches' losses is kept as "reported_loss".
        """
        losses, reported = self._losses, logs.get("loss")
        if reported is None or not losses.count or not math.isfinite(losses.total):
            return dict(logs)
        margin = _ROUNDING * max(abs(losses.low), abs(losses.high))
        if losses.low - margin <= reported <= losses.high + margin:
            return dict(logs)
        return {**logs, "loss": losses.total / losses.count, "reported_loss": reported}


class _Losses:
    """The losses of one epoch's batches."""

    count, total, low, high = 0, 0.0, math.inf, -math.inf

    def add(self, loss: float) -> None:
        self.count, self.total = self.count + 1, self.total + loss
        self.low, self.high = min(self.low, loss), max(self.high, loss)


def loss_of(numbers: StepNumbers) -> float | None:
    names = numbers.names
    return float(numbers.values[0]) if names and _is_loss(names[0]) else None


def has_bad_gradient(numbers: StepNumbers) -> bool:
    """With a loss scale, an overflow now and then is how the scale is found."""
    names = numbers.names
    if "gradient_norm" not in names or "loss_scale" in names:
        return False
    return not math.isfinite(numbers.values[names.index("gradient_norm")])


def has_applied(numbers: StepNumbers) -> bool:
    """Whether the step says that it applied an update."""
    return APPLIED in numbers.names and bool(numbers.values[numbers.names.index(APPLIED)])


def ends_update(numbers: StepNumbers) -> bool:
    names = numbers.names
    return ENDS_UPDATE not in names or bool(numbers.values[names.index(ENDS_UPDATE)])


_is_loss = lru_cache(maxsize=64)(is_loss)
