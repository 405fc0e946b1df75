"""The newest batches of training, in bounded memory."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..data.batch import Batch
from ..data.structure import Nest, each, flatten, leaves
from ..protocols.tensors import Array, Tensors
from ..record.memory import MemoryBudget
from ..reduce.finite import find_non_finite

MOST_BATCHES = 4096
SPACING = 16  # every 16th step is never deferred, so those batches are a fair sample
# A NaN in one step's update shows in the loss of the next, so two batches are kept up to this size.
LARGEST = 48 << 20


def spaced(step: float, gap: float) -> int:
    """A step about `gap` after this one. It is one that is not deferred anyway, where possible."""
    unit = SPACING if gap > SPACING / 2 else SPACING // 2
    return max(round((step + gap) / unit), int(step // unit) + 1) * unit


class _KeptBatch(NamedTuple):
    step: int
    batch: Any
    nbytes: int
    is_lent: bool = False  # too large to copy, so it is the loop's own, and may soon be overwritten


@dataclass(frozen=True)
class BadBatch:
    """A batch that holds NaN or infinity."""

    step: int
    source: str  # "input" or "target"
    examples: list[int]


class RecentBatches:
    """Copies, since the loop's own tensor may be reused, be a view of a whole shard, or hold a
    file descriptor. They take half of the budget for batches, and the worst batches the rest.
    """

    def __init__(self, tensors: Tensors, memory: MemoryBudget) -> None:
        self._tensors, self._memory = tensors, memory
        self._kept: deque[_KeptBatch] = deque()
        self._nbytes = 0
        self._next: int | None = None
        self._first_gap = math.inf  # the first step that was deferred

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        return ((kept.step, kept.batch) for kept in self._kept)

    def __len__(self) -> int:
        return len(self._kept)

    def fair(self) -> list[tuple[int, Any]]:
        """Newest first. Among deferred steps, it leaves out those that were kept for their loss."""
        return [
            (step, batch)
            for step, batch, *_ in reversed(self._kept)
            if batch is not None and (step < self._first_gap or step % SPACING == 0)
        ]

    def add(self, step: int, batch: object) -> None:
        if self._next is not None and step > self._next:
            self._first_gap = min(self._first_gap, self._next)
        self._next = step + 1
        parts, rebuild = flatten(batch)
        nbytes = sum(map(self._tensors.nbytes, parts))
        is_lent = not self._makes_room_for(nbytes)
        if is_lent or (self._kept and self._kept[-1].is_lent):
            self.clear()
        while self._kept and self._overflows(len(self._kept) + 1, self._nbytes + nbytes):
            self._nbytes -= self._kept.popleft().nbytes
        batch = batch if is_lent else rebuild(map(self._tensors.owned, parts))
        self._kept.append(_KeptBatch(step, batch, nbytes, is_lent))
        self._nbytes += nbytes

    def give_back(self, step: int) -> None:
        """Drop a batch that was too large to copy, now that its step's loss has been checked."""
        if self._kept and self._kept[-1].is_lent and self._kept[-1].step <= step:
            self.clear()

    def clear(self) -> None:
        self._kept.clear()
        self._nbytes = 0

    def would_drop(self, step: int, more: int) -> bool:
        """Whether this step's batch is gone, or will be after so many more like the newest."""
        if not self._kept:
            return False
        oldest, newest = self._kept[0], self._kept[-1]
        more -= step - oldest.step  # the older ones go first
        is_full = self._overflows(len(self._kept) + more, self._nbytes + more * newest.nbytes)
        return oldest.step > step or (more > 0 and is_full)

    def _makes_room_for(self, nbytes: int) -> bool:
        """Reserve memory, if possible, for two recent batches of this size and one worst batch."""
        memory = self._memory
        if 4 * nbytes <= memory.reserved("batches"):
            return True
        if fits := nbytes <= LARGEST and memory.room("batches") >= 3 * LARGEST:
            memory.hold("batches", 3 * LARGEST)
        return fits

    def _overflows(self, count: int, nbytes: int) -> bool:
        return count > MOST_BATCHES or (count > 2 and 2 * nbytes > self._memory.reserved("batches"))

    def first_bad(self, since: int, until: int, inside_fit: bool) -> BadBatch | None:
        """The first with bad numbers, unless training survived such numbers before `since`."""
        survived = set()
        for step, batch in self:
            for source, part in (
                _inputs_and_targets(batch, inside_fit).items() if step <= until else ()
            ):
                arrays = self._dense(part)
                flags = find_non_finite(self._tensors, arrays).result()
                bad = [array for array, flag in zip(arrays, flags, strict=True) if flag]
                if bad and step < since:
                    survived.add(source)
                elif bad and source not in survived:
                    values = np.atleast_1d(self._tensors.to_numpy(bad[0]))
                    rows = ~np.isfinite(values).reshape(len(values), -1).all(1)
                    return BadBatch(step, source, np.flatnonzero(rows)[:32].tolist())
        return None

    def as_numpy(self, step: int) -> Nest:
        """A batch with NumPy arrays for tensors; None if it is gone."""
        return on_host(self._tensors, self.at(step))

    def at(self, step: int) -> Any:
        """A step's batch, for reading at once; None if it is gone."""
        return kept.batch if (kept := self._find(step)) else None

    def to_keep(self, step: int) -> Any:
        """A step's batch, in tensors that nothing will change; None if it is gone or too large."""
        kept = self._find(step)
        if kept is None or not kept.is_lent:
            return kept and kept.batch
        if kept.nbytes > self._memory.room("batches"):
            return None
        self._memory.hold("batches", kept.nbytes)
        return on_host(self._tensors, kept.batch)

    def _find(self, step: int) -> _KeptBatch | None:
        return next((kept for kept in reversed(self._kept) if kept.step == step), None)

    def _dense(self, nest: Nest) -> list[Array]:
        return [part for leaf in leaves(nest) for part in self._tensors.parts(leaf)]


def on_host(tensors: Tensors, batch: Nest) -> Nest:
    """A batch with copies in NumPy for its tensors."""

    def converted(value: object) -> object:
        parts = [tensors.to_numpy(part) for part in tensors.parts(value)]
        if not parts or tensors.is_composite(value):
            return value
        return np.concatenate([*map(np.atleast_1d, parts)]) if parts[1:] else np.array(parts[0])

    return each(converted, batch)


def fields(batch: Any, inside_fit: bool) -> Batch:
    """A step's batch as inputs, targets and weights. In a custom loop, that is a guess."""
    parts = _parts(batch, inside_fit)
    return Batch(*parts[:3]) if parts else Batch(None)


def _inputs_and_targets(batch: Any, inside_fit: bool) -> dict[str, Nest]:
    parts = _parts(batch, inside_fit)
    return {"input": parts[:1], "target": parts[1:]}


def _parts(batch: Any, inside_fit: bool) -> Sequence[Nest]:
    if not inside_fit and batch is not None:  # the arguments of the user's own step
        given = [part for part in (*batch[0], *batch[1].values()) if _has_arrays(part)]
        batch = given[0] if len(given) == 1 else given
    return batch if isinstance(batch, tuple | list) else [batch]


def _has_arrays(nest: Nest) -> bool:
    return any(hasattr(leaf, "shape") or hasattr(leaf, "values") for leaf in leaves(nest))
