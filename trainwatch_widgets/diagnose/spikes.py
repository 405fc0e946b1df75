"""Notices a step whose loss stands far above those before it."""

import math
from collections import deque
from dataclasses import dataclass
from itertools import pairwise

from ..run.facts import Labels

_WINDOW, _FEWEST = 64, 12  # losses to compare with
_SPAN = 16  # losses that the running mean follows
_RISE = 4  # times as far above the usual loss as any of those was
_LARGE, _USUAL_BATCH = 0.4, 32  # of guessing; in a smaller batch, one hard sample weighs more
_MOST_POSITIONS = 4  # a sequence's tokens count as so many samples, since they are hard together


@dataclass(frozen=True)
class Spike:
    step: int
    loss: float
    usual: float


class SpikeDetector:
    """It takes each step's loss in a few operations. The rule decides which spikes matter."""

    def __init__(self) -> None:
        self.usual = 0.0  # a running mean that spikes do not move
        self._recent: deque[float] = deque(maxlen=_WINDOW)
        self._in_a_row = 0
        self._ahead: float | None = None  # `usual`, once the losses that wait have been added

    def look_ahead(self, loss: float) -> float | None:
        """What `usual` will be when this loss is added, if those that wait before it are no spikes.

        None where that cannot be told.
        """
        if len(self._recent) < _SPAN or self._in_a_row or not loss:
            return None
        usual = self.usual if self._ahead is None else self._ahead
        self._ahead = usual + (loss - usual) / _SPAN
        return usual

    def add(self, step: int, loss: float) -> Spike | None:
        """A Spike for the step on which one begins."""
        recent, usual, self._ahead = self._recent, self.usual, None
        is_high = loss > 2 * usual > 0 and len(recent) >= _FEWEST
        if is_high and loss - usual > _RISE * (max(recent) - usual):
            self._in_a_row += 1
            if self._in_a_row <= _FEWEST:  # after that, it is the new level
                return Spike(step, loss, usual) if self._in_a_row == 1 else None
        self._in_a_row = 0
        recent.append(loss)
        self.usual += (loss - usual) / min(len(recent), _SPAN)
        if len(recent) == _FEWEST:
            self._forget_early_spikes()
        return None

    def _forget_early_spikes(self) -> None:
        """Those among the first losses had nothing to stand out from, and would hide the next."""
        ordered = sorted(self._recent)
        for below, loss in pairwise(ordered[_FEWEST * 3 // 4 - 1 :]):
            if loss > _RISE * below > 0:
                self._recent = deque((min(one, below) for one in self._recent), _WINDOW)
                self.usual = sum(self._recent) / _FEWEST
                return


def is_large(spike: Spike, reference: float, labels: Labels | None = None) -> bool:
    """Whether it is far beyond what one hard sample does to a batch.

    `reference` is the loss of guessing or, failing that, the loss at the start.
    """
    labels = labels or {}
    size = labels.get("batch_size", _USUAL_BATCH)
    if labels.get("integer"):
        positions = math.prod(length or _MOST_POSITIONS for length in labels["shape"])
        size *= min(positions, _MOST_POSITIONS)
    return spike.loss - spike.usual > _LARGE * reference * max(1, _USUAL_BATCH / size)
