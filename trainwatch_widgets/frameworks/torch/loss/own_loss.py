"""Gives each batch its own loss, where a loop that accumulates hands over only its share."""

import math

import torch

from ....reduce.transfer import fetch
from ..tensors import TENSORS, Number
from .graph import Reading
from .late import PassLoss


def on_host(*numbers: Number) -> list[float]:
    """It waits for the device, once for all."""
    tensors = fetch(TENSORS, [x for x in numbers if isinstance(x, torch.Tensor)])[::-1]
    return [tensors.pop().item() if isinstance(x, torch.Tensor) else x for x in numbers]


class OwnLoss:
    """Two shares are undone: a loss over the number of batches in an update, and a sum over the
    tokens of a whole update. Which one the loop hands over is learnt from its first value."""

    def __init__(self) -> None:
        self._share: str | None = None  # "batches", "tokens" or "none"
        self._passes = 0  # since the last update
        self._periods: list[int] = []  # of the first updates, in passes
        self._is_confirmed = False  # an update has had as many passes as the loss was divided by

    def of(self, given: Number, last: PassLoss, passes: int, ends_update: bool) -> Number:
        self._passes += passes
        is_accumulating = self._passes > 1 or not ends_update
        is_asked = is_accumulating or self._share == "batches"
        divisor = last.division.divisor if is_asked and last.division else None
        if ends_update:
            self._is_confirmed |= self._passes == divisor
            self._periods, self._passes = [*self._periods[:2], self._passes], 0
        if self._share is None and is_accumulating:
            self._share = self._kind_of_share(given, last.reading)
        if self._share == "tokens" and (term := last.reading.main) is not None:
            # Without the loss scale, which is in the coefficient too. No token gives 0, not NaN.
            total = last.value / term.coefficient
            return total / torch.as_tensor(term.count).clamp(min=1)
        # A loop that steps when `i % n == 0` makes its first update after a single batch.
        is_early = is_accumulating and len(self._periods) < 2
        if self._share == "batches" and divisor and (self._is_confirmed or is_early):
            return given * divisor
        return given

    def _kind_of_share(self, given: Number, last: Reading) -> str | None:
        """None if this batch cannot tell."""
        term, division = last.main, last.division
        if division is not None:
            handed, root, scale = on_host(given, last.value, division.scale)
            kind, share = "batches", root / scale
        elif term and term.family == "sparse" and term.path.has_sum and not last.has_others:
            handed, root, part = on_host(given, last.value, term.coefficient * term.count)
            kind, share = "tokens" if 0 < part < 0.999 and term.is_exact else "none", root
        else:
            return "none"
        if not handed or not math.isfinite(handed - share):
            return None
        return kind if math.isclose(handed, share, rel_tol=0.01) else "none"
