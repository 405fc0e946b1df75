"""A thread on each worker that talks to the others, so that an unsampled step need not.

The threads go in rounds, which the chief's begins a few times a second. A round pools the scalars
of the steps that all workers have made. It depends on no training thread, so it also goes on while
a worker computes, evaluates or waits at a barrier.
"""

import json
import math
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...protocols.peers import Peers
from ...protocols.step import Scalars
from ...protocols.tensors import Array, Tensors
from ...run.errors import describe, log_failure
from ..scalar_queue import ScalarQueue, StepNumbers
from .scalars import own_share, pool

ROUND = 0.25  # seconds between two rounds
_URGENT_ROUND = 0.002  # while the chief waits for one
PATIENCE = 5.0  # seconds to wait for the scalars of a worker that has yet to end its step


class _Posted(NamedTuple):
    step: int
    epoch: int
    scalars: Scalars
    read: Callable[[], np.ndarray]  # gives its values, on any thread

    def by_name(self) -> dict[str, float]:
        values = dict(zip(self.scalars.names, self.read().tolist(), strict=True))
        return values | dict(self.scalars.known)


class Courier(ScalarQueue):
    """Scalars go in as this worker's, and come out as those of the whole batch.

    It also keeps the appointment: the turn at which the workers next meet. A turn is a step,
    counted from when they joined, since only the chief knows the steps of a resumed run.
    """

    def __init__(self, tensors: Tensors, is_chief: bool) -> None:
        super().__init__(tensors)
        self.trouble: str | None = None  # why the rounds have ended
        self.gave_own_share = (
            False  # the last steps have this worker's scalars, not the pooled ones
        )
        self._is_chief, self._state = is_chief, threading.Condition()
        self._thread: threading.Thread | None = None
        self._unsent: deque[_Posted] = deque()
        self._unpooled: deque[_Posted] = deque()
        self._is_running = self._is_leaving = self._is_awaited = False
        self._appointment: float = 0
        self._free_turn = 0  # the first that the training thread has not decided on
        self._call: tuple[int, int] | None = None  # the chief wants this turn, or a period later
        self._is_calling = False  # the workers are agreeing on a turn for that

    def start(self, peers: Peers) -> None:
        self._is_running = True
        self._thread = threading.Thread(target=self._run, args=(peers,), daemon=True)
        self._thread.name = "trainwatch courier"
        self._thread.start()

    def stop(self) -> None:
        """End the rounds, for all workers."""
        with self._state:
            self._is_leaving = True
            self._state.notify_all()
        if self._thread is not None:
            self._thread.join(PATIENCE)

    def is_appointed(self, turn: int) -> bool:
        """Whether the workers meet at this turn. All get the same answer."""
        with self._state:
            self._state.wait_for(lambda: not self._is_calling)
            self._free_turn = turn + 1
            return turn >= self._appointment

    def appoint(self, turn: float) -> None:
        """Set the turn of the next meeting. Every worker gives the same, during a meeting."""
        with self._state:
            self._state.wait_for(lambda: not self._is_calling)
            self._appointment = turn

    def call(self, turn: int, period: int) -> None:
        """The chief brings the appointment forward to `turn`.

        If a worker has begun that turn, it moves by whole periods to the first that none has begun.
        """
        with self._state:
            self._call = turn, period
            self._state.notify_all()
            self._state.wait_for(lambda: self._call is None or not self._is_running)

    def add(self, step: int, epoch: int, scalars: Scalars) -> None:
        with self._state:
            if not self._is_running:
                super().add(step, epoch, scalars)
                return
            values, tensors = scalars.values, self._tensors
            read = tensors.hand_over(values) if tensors.is_on_device(values) else lambda: values
            self._unsent.append(posted := _Posted(step, epoch, scalars, read))
            self._unpooled.append(posted)

    def unfetched(self) -> list[Array]:
        return [] if self._is_running else super().unfetched()

    def drain(self) -> None:
        with self._state:
            self._is_awaited = True
            self._state.notify_all()
            self._state.wait_for(lambda: not self._unpooled, PATIENCE)
            self._is_awaited = False
        super().drain()

    def arrived(self) -> Iterator[StepNumbers]:
        for one in super().arrived():
            own = own_share(dict(zip(one.names, one.values, strict=True)))
            yield _numbers(one.step, one.epoch, own)

    def _run(self, peers: Peers) -> None:
        inboxes: list[deque[dict[str, float]]] = [deque() for _ in range(peers.size)]
        trouble = "another worker's Watch has finished"
        try:
            while self._go_round(peers, inboxes):
                pass
        except Exception as error:  # the training thread reports it
            log_failure("A round of the workers", error)
            trouble = f"another worker is out of reach ({describe(error)})"
        with self._state:
            self.trouble, self._is_running, self._is_calling = trouble, False, False
            self._state.notify_all()
            left, self._unpooled = self._unpooled, deque()
            self.gave_own_share = bool(left)
            self._arrived.extend(_numbers(one.step, one.epoch, one.by_name()) for one in left)

    def _go_round(self, peers: Peers, inboxes: Sequence[deque[dict[str, float]]]) -> bool:
        """Exchange and pool the waiting scalars once. Returns False after the last round."""
        with self._state:
            if self._is_chief and self._call is None and not self._is_leaving:
                is_urgent = self._is_awaited and self._unpooled
                self._state.wait(_URGENT_ROUND if is_urgent else ROUND)
            call = self._call
        # The others wait here, and so send their newest scalars in the second half of the round.
        call = _gather(peers, call)[0]
        with self._state:
            # No step may begin between giving our free turn and learning the outcome.
            self._is_calling = call is not None
            posted, self._unsent = self._unsent, deque()
            news = self._free_turn, self._is_leaving
        everyone = _gather(peers, [*news, [one.by_name() for one in posted]])
        free_turns, leaving, scalars = zip(*everyone, strict=True)
        for inbox, steps in zip(inboxes, scalars, strict=True):
            inbox.extend(steps)
        pooled = [pool([one.popleft() for one in inboxes]) for _ in range(min(map(len, inboxes)))]
        with self._state:
            for values in pooled:
                one = self._unpooled.popleft()
                self._arrived.append(_numbers(one.step, one.epoch, values))
            if call is not None:
                turn, period = call
                turn += math.ceil(max(max(free_turns) - turn, 0) / period) * period
                self._appointment = min(self._appointment, turn)
                self._call, self._is_calling = None, False
            self._state.notify_all()
        return not any(leaving)


def _gather(peers: Peers, news: object) -> list[Any]:
    return [json.loads(one) for one in peers.gather(json.dumps(news).encode())]


def _numbers(step: int, epoch: int, values: dict[str, float]) -> StepNumbers:
    return StepNumbers(step, epoch, tuple(values), [*values.values()])
