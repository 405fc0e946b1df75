"""Takes the gradient's norm from `clip_grad_norm_`, in a loop that calls it anyway."""

import math
from collections.abc import Sequence

import torch

from .. import private
from ..tensors import Number

_PROOF = 16  # backward passes in a row whose norm the loop's clipping had as well
_ROUNDING = 1e-4


class Clipping:
    """It trusts only a norm on the host, which it can hold against ours without waiting.

    After each backward pass call `begin`, and before the gradients are used, `end`.
    """

    def __init__(self) -> None:
        self._gradients: list[torch.Tensor] = []
        self._versions: list[int] = []
        self._proofs = 0
        self._is_open = False  # a pass has ended, and the loop has not clipped its gradients yet
        self._is_seen = self._has_failed = False

    @property
    def is_trusted(self) -> bool:
        return self._proofs >= _PROOF and not self._has_failed

    def begin(self, parameters: Sequence[torch.Tensor]) -> None:
        if self._is_seen and not self._has_failed:
            self.end()
            self._gradients = [g for one in parameters if (g := one.grad) is not None]
            self._versions, self._is_open = [*map(private.version, self._gradients)], True

    def is_of_pass(self, given: Sequence[torch.Tensor]) -> bool:
        """Whether the loop is clipping the very gradients that the pass left."""
        self._is_seen = True
        is_same = self._is_open and sorted(map(id, given)) == sorted(map(id, self._gradients))
        return is_same and self._are_unchanged()

    def overlaps(self, given: Sequence[torch.Tensor]) -> bool:
        return not {*map(id, given)}.isdisjoint(map(id, self._gradients))

    def confirm(self, theirs: float, ours: Number | None) -> None:
        """`ours` is None where that was left out, on trust."""
        agree = isinstance(ours, float) and math.isclose(theirs, ours, rel_tol=_ROUNDING)
        if ours is None or agree:
            self._proofs, self._gradients, self._is_open = self._proofs + 1, [], False

    def end(self) -> list[torch.Tensor]:
        """The gradients, if no clipping has measured them, and they are as the pass left them."""
        if not self._is_open:
            return []
        self._has_failed = self.is_trusted
        gradients = self._gradients if self._are_unchanged() else []
        self._proofs, self._gradients, self._is_open = 0, [], False
        return gradients

    def _are_unchanged(self) -> bool:
        return [*map(private.version, self._gradients)] == self._versions
