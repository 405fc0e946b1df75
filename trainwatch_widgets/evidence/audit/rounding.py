"""`lost_updates`: whether updates round away in weights that are stored in 16 bits.

Rounding to nearest leaves a mark: within a tensor, no weight above some size ever moves, however
long one waits. With stochastic rounding or a master copy, ever more of them do. A weight without a
gradient stands still too, but at any size.
"""

from collections.abc import Callable
from concurrent.futures import Future

import numpy as np

from ...protocols.audit import Auditable
from ...protocols.tensors import Tensors
from ...reduce.transfer import fetch_later
from .outcome import failed, passed, skipped

KIND = "lost_updates"

_READINGS = (0, 2, 24)  # updates after the start of a window
_VALUES = 4096  # of each weight
_LOST = 0.5  # of the weights
_GROWTH = 2  # times as many weights may have moved at the end as at the second reading


class Rounding:
    def __init__(self, auditable: Auditable, tensors: Tensors) -> None:
        self.outcome = skipped(KIND, f"It needs {_READINGS[-1]} updates at the full learning rate.")
        self.next_update: float = 0
        self._auditable, self._tensors = auditable, tensors
        self._readings: list[Future[list[np.ndarray]]] = []
        self._rates: list[float] = []
        self._sizes: dict[str, int] = {}
        self._dtype = ""
        self._is_pushed = False  # the optimizer has a gradient and a rate

    @property
    def is_over(self) -> bool:
        """Whether it will read no more weights."""
        return self.next_update == np.inf

    def give_up(self, reason: str) -> None:
        self.outcome, self.next_update = skipped(KIND, reason), np.inf

    def read(self, update: int, curve: Callable[[str], np.ndarray]) -> None:
        """Call at `next_update`. `curve` gives the values that a metric of the batches has had."""
        weights = self._auditable.narrow_weights()
        if not weights:
            self.outcome = passed(KIND, "No trainable weight is stored in 16 bits.")
            self.next_update = np.inf
            return
        rates = curve("learning_rate")
        rate = rates[-1] if len(rates) else np.nan
        peak = rates.max(initial=self._auditable.planned_rate or 0)
        sizes = {name: int(np.prod(weight.shape)) for name, weight in weights.items()}
        # Small updates are meant during a warm-up, and at the end of a schedule.
        is_steady = self._rates and not (
            rate > 1.02 * self._rates[0] or rate < 0.3 * self._rates[0]
        )
        if sizes != self._sizes or not is_steady:
            self._readings, self._rates, self._sizes = [], [], sizes
        if not self._readings and rate < 0.5 * peak:
            self.next_update = max(update + 2, 1.1 * update)
            return
        every = self._tensors.every
        parts = [every(x, max(sizes[name] // _VALUES, 1) | 1) for name, x in weights.items()]
        self._readings.append(fetch_later(self._tensors, parts))
        self._rates.append(rate)
        self._dtype = self._tensors.dtype(parts[0])
        if (done := len(self._readings)) < len(_READINGS):
            self.next_update = update + _READINGS[done] - _READINGS[done - 1]
        else:
            self.next_update, norms = np.inf, curve("gradient_norm")[-done:]
            self._is_pushed = bool(
                rate > 0 and len(norms) and 0 < norms.min() <= norms.max() < np.inf
            )

    def receive(self, wait: bool) -> bool:
        """Returns whether there is a new outcome."""
        if len(self._readings) < len(_READINGS) or not (wait or self._readings[-1].done()):
            return False
        readings, self._readings = [one.result() for one in self._readings], []
        lost, early, late = {}, 0, 0
        for name, *values in zip(self._sizes, *readings, strict=True):
            first, second, last = (np.asarray(one, np.float32) for one in values)
            has_moved = (last != first) | (second != first)
            if not has_moved.any():  # it may have no gradient, or be too large throughout
                continue
            share = float((abs(first) > abs(first[has_moved]).max()).mean())
            is_chance = (1 - share) ** has_moved.sum() > 1e-4
            lost[name] = 0.0 if is_chance else share
            early, late = early + (second != first).sum(), late + has_moved.sum()
        if not lost and self._is_pushed:
            proof = (
                f"None of the {self._dtype} weights that were read moved in {_READINGS[-1]} "
                "updates, although they have gradients. The updates round away."
            )
            self.outcome = failed(KIND, "rounding", proof)
            return True
        if not lost:
            self.outcome = skipped(KIND, "None of the 16-bit weights that were read has moved.")
            return True
        share = np.average([*lost.values()], weights=[self._sizes[name] for name in lost])
        if share < _LOST or late > _GROWTH * early + 3:
            self.outcome = passed(KIND, f"Updates move the {self._dtype} weights.")
            return True
        self.outcome = failed(
            KIND,
            "rounding",
            f"{share:.0%} of the {self._dtype} weights that were read did not move in "
            f"{_READINGS[-1]} updates. Only the smallest do: in the others, an update is less than "
            "half the gap to the next number, and rounds away.",
            layers=[*dict.fromkeys(n.rpartition("/")[0] for n in lost if lost[n] >= _LOST)],
        )
        return True
