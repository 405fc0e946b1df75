"""The Watch's one budget of memory."""

import math
from typing import Literal, get_args

LEAST = 512 << 20  # bytes that a Watch may add, however small the model is
SHARE_OF_PLAIN = 0.1  # or this share of what plain training needs, if that is more

# What tensors are held for. "step" is for copies that are gone once their step or pass has ended.
Use = Literal["batches", "checkpoint", "first weights", "weights", "step"]

# Shares of the budget. The rest is for our code, the Run, and the temporaries of one summary.
_FOR_TENSORS = 0.78
_RESERVED: dict[Use, float] = {"batches": 0.125, "weights": 0.1, "step": 0.075}
_SPARE = 0.125  # for copies that stay allocated between sampled steps; not part of _FOR_TENSORS

_SIGNS = ("outofmemory", "out of memory", "resourceexhausted", "resource_exhausted")
_SIGNS_ON_HOST = ("can't allocate memory", "not enough memory")


class MemoryBudget:
    """Whatever copies tensors asks here first, and says what it keeps between steps.

    Example:
        if 2 * activations <= memory.room("step"):
            ...  # an extra pass
    """

    def __init__(self) -> None:
        self.shortages = 0  # how often memory has run out
        self.is_tight = False  # the newest sampled step had tensors that it could not copy
        self.holds_whole_weights = True  # and not samples of them
        self._total, self._most = LEAST, math.inf
        self._held: dict[Use, int] = {}

    @property
    def total(self) -> int:
        """The budget in bytes, which is zero once memory has run out."""
        return 0 if self.shortages else int(min(self._total, self._most))

    @property
    def spare(self) -> int:
        """The bytes of a sampled step's copies that may stay allocated for the next one's."""
        return 0 if self.is_tight else int(self.total * _SPARE)

    def allow_for(self, plain: int) -> None:
        """Plain training is known to need at least so many bytes."""
        self._total = max(self._total, int(plain * SHARE_OF_PLAIN))

    def limit_to(self, free: float) -> None:
        """The model's device has only so many bytes to spare. Training may yet need some."""
        self._most = min(self._most, max(free, 0) / 2)

    def reserved(self, use: Use) -> int:
        """The bytes that no other use can take from this one."""
        return int(self.total * _RESERVED.get(use, 0))

    def room(self, use: Use) -> int:
        """The bytes that this use may hold in all, beside what the others hold or have reserved."""
        others = [max(self._held.get(u, 0), self.reserved(u)) for u in get_args(Use) if u != use]
        return max(int(self.total * _FOR_TENSORS) - sum(others), self.reserved(use))

    def hold(self, use: Use, nbytes: int) -> None:
        """From now on this use holds so many bytes, in the place of what it held before."""
        self._held[use] = nbytes


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether any library's error means out of memory. Several say so only in the message."""
    if not isinstance(error, Exception):
        return False
    text = f"{type(error).__name__} {error}".lower()
    return isinstance(error, MemoryError) or any(s in text for s in (*_SIGNS, *_SIGNS_ON_HOST))
