"""What a loop does besides its backward pass and update, which a trial must do too."""

from collections.abc import Callable, Sequence
from typing import Literal

import torch

from .loss.late import PassLoss
from .loss.own_loss import on_host
from .tensors import Number

_MOST_LOOKS = 64
_ROUNDING = 0.01


class Practice:
    """Clipping shows as a gradient that is smaller at the update than the backward pass left it."""

    def __init__(self) -> None:
        self.divisor: int | None = None  # of the loss, as under accumulation
        # The norm before and at an update, and on a CPU the largest value at it.
        self._looks: list[tuple[Number, Number, float]] = []
        self._updates, self._highest = 0, 0.0

    def updated(
        self,
        loss: PassLoss | None,
        norm: Number | None,
        norms: Callable[[], tuple[Number | None, Number | None]],
        weights: Callable[[], Sequence[torch.Tensor]],
    ) -> None:
        """Sample updates 1, 2, 4, ... and, if that needs no wait, each with a new highest `norm`.

        `norms` gives the unscaled ones after the backward pass and now.
        """
        self._updates += 1
        is_record = isinstance(norm, float) and norm > 1.25 * self._highest
        is_due = is_record or not self._updates & (self._updates - 1)
        if is_due and self.divisor is None and loss and loss.division:
            self.divisor = loss.division.divisor
        if norm is None or not is_due or len(self._looks) >= _MOST_LOOKS:
            return
        before, after = norms()
        if before is not None and after is not None:
            largest = _largest(weights()) if isinstance(after, float) else 0.0
            self._highest = max(self._highest, norm if isinstance(norm, float) else 0.0)
            self._looks.append((before, after, largest))

    def clipping(self) -> tuple[Literal["norm", "value"], float] | None:
        """How the loop clips, and to what. It waits for the device."""
        looks = [on_host(*look) for look in self._looks]
        cut = [(after, top) for before, after, top in looks if 0 < after < (1 - _ROUNDING) * before]
        if not cut:
            return None
        norms, values = zip(*cut, strict=True)
        if max(norms) < (1 + _ROUNDING) * min(norms):
            return "norm", float(f"{max(norms):.3g}")
        return ("value", values[0]) if min(values) == max(values) > 0 else None


def _largest(weights: Sequence[torch.Tensor]) -> float:
    """Of the dense gradients, since PyTorch cannot clip a sparse one by value."""
    gradients = [w.grad for w in weights if w.grad is not None and not w.grad.is_sparse]
    found = [one.aminmax() for one in gradients if one.numel() and not one.is_complex()]
    return max((float(max(-low, high)) for low, high in found), default=0.0)
