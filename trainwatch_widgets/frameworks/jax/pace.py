"""How far Python may run ahead of XLA on a CPU.

A loss is checked only once its step has run, so the lead has to be short. But to wait after every
step is slow where steps are: Python then sleeps and wakes each time, and finds its caches cold.
"""

from collections import deque
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import jax

from ...protocols.tensors import Array
from ...record.memory import LEAST
from ...record.recorder import Recorder
from .tensors import TENSORS

_MOST_AHEAD = 8  # steps
_LONGEST_LEAD = 0.05  # seconds
_MOST_BYTES = LEAST // 64  # of batches: a quarter of those kept for the search for a NaN
_TIMED = 64  # steps, after each so many of which the lead is chosen again


class Pace:
    """Once Python is too far ahead, it waits until only the newest step is left to run."""

    def __init__(self) -> None:
        self._is_strict = False
        self._clock: Callable[[], float] = perf_counter
        self._lead = 1
        self._running: deque[Array] = deque()  # a result of each step that may not have ended
        self._count, self._since = 0, 0.0

    def follow(self, recorders: Sequence[Recorder], steps: int) -> None:
        """Keep to one call ahead if a call has several `steps`, or a loss may end training."""
        self._is_strict = steps > 1 or any(recorder.may_stop for recorder in recorders)
        self._clock = recorders[0].clock  # which stands still outside training

    def launched(self, result: Array, batch: Any) -> None:
        running = self._running
        running.append(result)
        while len(running) > 1 and TENSORS.is_ready(running[0]):
            running.popleft()
        if len(running) > (1 if self._is_strict else self._lead):
            TENSORS.wait(running[-2])
            self._running = deque([result])
        if not self._count:
            self._since = self._clock()
        self._count += 1
        if self._count == _TIMED:
            self._choose_lead(batch)

    def catch_up(self) -> None:
        if self._running:
            TENSORS.wait(self._running[-1])

    def _choose_lead(self, batch: Any) -> None:
        seconds = max(self._clock() - self._since, 1e-9) / _TIMED
        nbytes = max(sum(map(TENSORS.nbytes, jax.tree.leaves(batch))), 1)
        self._lead = max(int(min(_MOST_AHEAD, _LONGEST_LEAD / seconds, _MOST_BYTES / nbytes)), 1)
        self._count = 0
