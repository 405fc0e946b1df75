"""Host memory for a sampled step's copies, which the next sampled step uses again.

The C library gives freed memory back to the system, and getting it anew takes longer than filling
it. A device's allocator keeps its memory anyway.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from .. import private
from ..tensors import TENSORS

_LEAST = 32 << 10  # bytes. Smaller blocks the C library keeps for us


class _Spare(NamedTuple):
    tensor: torch.Tensor
    storage: torch.UntypedStorage
    own_users: int  # of the storage, while no copy lives in it


class Spares:
    """Steps that are alike copy their tensors in the same order, so each finds its own again."""

    def __init__(self) -> None:
        self._kept: list[_Spare] = []
        self._next, self._room = 0, 0

    def begin(self, room: int) -> None:
        """A step begins, after which at most `room` bytes may stay."""
        self._next, self._room = 0, room

    def end(self) -> None:
        """Free what the step did not use."""
        del self._kept[self._next :]
        self._room = 0

    def clear(self) -> None:
        self._kept, self._next, self._room = [], 0, 0

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        """A contiguous copy of a dense, detached tensor. Nothing overwrites one that is in use."""
        at = self._next
        if not (_is_plain(tensor) and _LEAST <= tensor.nbytes <= self._room):
            return tensor.clone(memory_format=torch.contiguous_format)
        if at == len(self._kept) or not _fits(self._kept[at], tensor):
            made = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
            storage = made.untyped_storage()
            self._kept[at : at + 1] = [_Spare(made, storage, private.users_of(storage))]
        spare = self._kept[at]
        self._next, self._room = at + 1, self._room - spare.storage.nbytes()
        if spare.tensor.shape != tensor.shape:
            spare.tensor.resize_(tensor.shape)
        return spare.tensor.copy_(tensor).detach()

    def copies(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """On a device, in a few kernels for all."""
        if any(map(TENSORS.is_on_device, tensors)):
            return private.copies(tensors)
        return [*map(self.copy, tensors)]


def _is_plain(tensor: torch.Tensor) -> bool:
    """Selective checkpointing would note a copy into old memory as a change of its results."""
    if type(tensor) is not torch.Tensor or TENSORS.is_on_device(tensor):
        return False
    return not (private.is_dispatching() or torch.is_inference_mode_enabled())


def _fits(spare: _Spare, tensor: torch.Tensor) -> bool:
    """A shorter sequence fits where a longer one was."""
    is_free = private.users_of(spare.storage) == spare.own_users
    has_room = tensor.nbytes <= spare.storage.nbytes() <= 2 * tensor.nbytes
    return is_free and has_room and spare.tensor.dtype is tensor.dtype
