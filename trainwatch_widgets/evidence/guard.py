"""Keeps the last finite state of training, cheaply, and notices when there is no newer one."""

import math
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from time import perf_counter

import numpy as np

from ..protocols.model import Model
from ..protocols.state import SavedState, Variable
from ..protocols.tensors import Array
from ..record import budget
from ..record.context import ObserverContext
from ..record.weight_copies import COPIES
from ..reduce.finite import find_non_finite
from .recent_batches import RecentBatches

MOST_WITH_SLOTS = 128 << 20  # bytes, past which the optimizer's slots are left out of a checkpoint
_WORTH_SHARING = 32 << 20  # bytes, from which a checkpoint shares a sampled step's copy
_HASTE_WHEN_FULL = 4  # times its allowance, to spend so that no batch since the last is dropped
_NEGLIGIBLE = 0.02  # seconds


@dataclass(frozen=True, eq=False)
class RewindPoint:
    step: int  # the step that it comes before
    saved: SavedState  # empty where no step can be replayed
    bad: frozenset[int]  # the keys of the variables that are not finite, such as a mask


@dataclass(frozen=True, eq=False)
class _PendingCheckpoint:
    """A state that becomes the checkpoint once it, and the losses before it, prove finite."""

    step: int
    saved: SavedState
    keys: list[int]  # of the variables that the flags are for
    flags: "Future[list[np.ndarray]]"


class Guard:
    """Holds the checkpoint and the batches since. No work at every step waits for a device."""

    def __init__(self, model: Model, context: ObserverContext, replays: bool) -> None:
        """Without `replays` it keeps no values, and only which variables were finite."""
        self.batches = RecentBatches(model.tensors, context.memory)
        self.checkpoint: RewindPoint | None = None
        self.variables: Sequence[Variable] = ()
        self.has_stepped = False
        self._model, self._clock, self._memory = model, context.clock, context.memory
        self._allowance, self._replays = context.allowance(budget.CHECKPOINTS), replays
        self._watched: Sequence[Variable] = ()  # the variables that are checked
        self._kept: Sequence[Variable] = ()  # the same if a checkpoint holds their values
        self._candidate: _PendingCheckpoint | None = None
        self._finite_until = context.step  # every loss before this has been seen, and is finite
        self._most_lag = 0  # steps that a loss has come late; a new checkpoint waits as long
        self._cost = self._proposed_at = 0.0
        self._is_spoiled = False
        if model.is_built:
            self._list_variables()
            self._propose(context.step)
            self._decide()

    def on_step(self, step: int, batch: object) -> None:
        self.batches.add(step, batch)
        self._most_lag = max(self._most_lag, step - self._finite_until)
        if not self.has_stepped:
            self.has_stepped = True
            self._list_variables()  # the first step builds the optimizer
            if self._cost < _NEGLIGIBLE:
                self._allowance.hurry()
        # With no batch, the step ran in a loop, and the state may already be that of a later one.
        if batch is not None and self._candidate is None and self._is_due():
            self._propose(step + 1)

    def before_sample(self, step: int) -> None:
        """A sampled step keeps a copy of the weights anyway. Let the checkpoint be that copy."""
        is_large = sum(v.nbytes for v in self._kept if not v.is_slot) >= _WORTH_SHARING
        if is_large and self._candidate is None and self.checkpoint and self.checkpoint.step < step:
            self._propose(step)
            self._decide()

    def on_loss(self, step: int, loss: float) -> bool:
        """Whether all is still finite, as far as we have looked."""
        if not math.isfinite(loss):
            return False
        self._finite_until = step + 1
        self._decide()
        if not self._is_spoiled:
            self.batches.give_back(step)
        return not self._is_spoiled

    def let_go(self) -> None:
        """Keep no tensor from now on."""
        self.batches.clear()
        self._kept, self._candidate, self._replays = (), None, False
        if self.checkpoint is not None:
            self.checkpoint = replace(self.checkpoint, saved=SavedState())

    @property
    def can_rewind(self) -> bool:
        return self.checkpoint is not None and bool(self.checkpoint.saved.values)

    @property
    def can_afford_replay(self) -> bool:
        """A replay saves the whole state, and so may its pass."""
        needed = 2 * sum(variable.nbytes for variable in self.variables)
        return not self._memory.is_tight and needed <= self._memory.room("step")

    def spoiled(self) -> set[int]:
        """The keys of the variables that have stopped being finite. It waits for the device."""
        if self.checkpoint is None:
            return set()
        keys = [variable.key for variable in self._watched]
        return set(_bad(keys, self._look()) - self.checkpoint.bad)

    @property
    def has_slots(self) -> bool:
        """Whether a checkpoint holds all that the optimizer needs to make the same updates."""
        return len(self._kept) == len(self.variables)

    def rewind(self) -> None:
        assert self.checkpoint is not None
        self.checkpoint.saved.restore()
        for variable in self.variables:
            if (
                variable.is_slot
                and variable.shape
                and variable.key not in self.checkpoint.saved.values
            ):
                variable.write(np.zeros(variable.shape, np.float32))

    def _list_variables(self) -> None:
        self.variables = self._model.state()
        without_slots = [v for v in self.variables if not (v.is_slot and v.shape)]
        whole, weights = (sum(v.nbytes for v in some) for some in (self.variables, without_slots))
        # A checkpoint and the next are held together. Slots must leave room for whole weights.
        room = self._memory.room("checkpoint")
        has_slots = whole <= MOST_WITH_SLOTS and 2 * whole + COPIES * weights <= room
        if self.checkpoint is None:  # the first weights, for `try_fixes`, have yet to be copied
            room -= weights
        self._watched = self.variables if has_slots else without_slots
        self._replays &= 2 * weights <= room
        self._kept = self._watched if self._replays else ()
        self._memory.hold("checkpoint", 2 * sum(variable.nbytes for variable in self._kept))

    def _is_due(self) -> bool:
        if self._allowance.is_due:
            return True
        if self.checkpoint is None or not self._kept:
            return False
        waited = _HASTE_WHEN_FULL * (self._clock() - self._proposed_at)
        is_affordable = waited > self._allowance.wait_for(self._cost)
        return is_affordable and self.batches.would_drop(self.checkpoint.step, 1 + self._most_lag)

    def _propose(self, next_step: int) -> None:
        started = perf_counter()
        if self._watched:
            saved = SavedState(self._kept)
            keys = [*saved.values] or [variable.key for variable in self._watched]
            flags = self._look([*saved.values.values()])
            self._candidate = _PendingCheckpoint(next_step, saved, keys, flags)
        # Twice, for the copy that some frameworks put off until the next update.
        self._cost, self._proposed_at = 2 * (perf_counter() - started), self._clock()
        self._allowance.spent(self._cost)

    def _look(self, copies: Sequence[Array] = ()) -> "Future[list[np.ndarray]]":
        """Start a check for non-finite values in these copies, or else in the variables."""
        tensors = self._model.tensors
        values = copies or [(variable.peek or variable.read)() for variable in self._watched]
        for value in () if copies else values:
            if not tensors.is_ready(value):  # another thread would come too late to read it
                tensors.wait(value)
        return find_non_finite(tensors, values)

    def _decide(self) -> None:
        new = self._candidate
        if new is None or new.step > self._finite_until or not new.flags.done():
            return
        self._candidate, bad = None, _bad(new.keys, new.flags)
        if self.checkpoint is not None and bad - self.checkpoint.bad:
            self._is_spoiled = True
        else:
            self.checkpoint = RewindPoint(new.step, new.saved, bad)


def _bad(keys: Sequence[int], flags: "Future[list[np.ndarray]]") -> frozenset[int]:
    return frozenset(key for key, flag in zip(keys, flags.result(), strict=True) if flag)
