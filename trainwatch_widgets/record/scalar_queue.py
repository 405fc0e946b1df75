"""Brings each step's scalars to the host, without making training wait for a device."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from time import perf_counter
from typing import NamedTuple

import numpy as np

from ..protocols.step import Scalars
from ..protocols.tensors import Array, Tensors
from ..reduce.transfer import fetch, fetch_later

_MOST_WAITING, _LONGEST_WAIT = 64, 0.1  # steps and seconds, before those on a device are fetched


class StepNumbers(NamedTuple):
    step: int
    epoch: int
    names: tuple[str, ...]
    values: Sequence[float]


class _Waiting(NamedTuple):
    step: int
    epoch: int
    scalars: Scalars


class ScalarQueue:
    """Scalars go in as tensors and come out as numbers, in the order of their steps.

    Those in host memory come out once they are computed. Those on a device are fetched in bulk by
    another thread, or travel with a frame's summaries.
    """

    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors
        self._waiting: list[_Waiting] = []
        self._sent: tuple[list[_Waiting], Future[list[np.ndarray]]] | None = None
        self._sent_at = 0.0
        self._arrived: deque[StepNumbers] = deque()

    def add(self, step: int, epoch: int, scalars: Scalars) -> None:
        one = _Waiting(step, epoch, scalars)
        if self._waiting or self._sent or not self._is_at_hand(scalars.values):
            self._waiting.append(one)
        else:
            self._receive([one], [self._tensors.to_numpy(scalars.values)])

    def add_numbers(self, step: int, epoch: int, numbers: Mapping[str, float]) -> None:
        """Only while nothing `is_waiting`."""
        self._arrived.append(StepNumbers(step, epoch, tuple(numbers), tuple(numbers.values())))

    @property
    def is_waiting(self) -> bool:
        return bool(self._waiting or self._sent)

    def advance(self) -> None:
        """Take what has arrived, and start the next transfer if it is due. It never waits."""
        if self._sent and self._sent[1].done():
            self._finish_sent()
        while self._waiting and not self._sent and self._is_at_hand(self._oldest):
            values = self._tensors.to_numpy(self._oldest)
            self._receive([self._waiting.pop(0)], [values])
        if self._waiting and not self._sent and self._tensors.is_on_device(self._oldest):
            now = perf_counter()
            if len(self._waiting) >= _MOST_WAITING or now - self._sent_at >= _LONGEST_WAIT:
                future = fetch_later(self._tensors, self._vectors())
                self._sent, self._waiting, self._sent_at = (self._waiting, future), [], now

    def unfetched(self) -> list[Array]:
        """The tensors for the caller to fetch, in a transfer that it makes anyway."""
        self._finish_sent()
        return self._vectors()

    def fetched(self, values: Sequence[np.ndarray]) -> None:
        """Take the values of what `unfetched` gave."""
        waiting, self._waiting = self._waiting, []
        self._receive(waiting, values)

    def drain(self) -> None:
        """Block until the queued scalars have reached the host."""
        if vectors := self.unfetched():
            self.fetched(fetch(self._tensors, vectors))

    def arrived(self) -> Iterator[StepNumbers]:
        while self._arrived:
            yield self._arrived.popleft()

    @property
    def newest(self) -> StepNumbers | None:
        """Of those that have arrived, and have not been taken yet."""
        return self._arrived[-1] if self._arrived else None

    @property
    def _oldest(self) -> Array:
        return self._waiting[0].scalars.values

    def _is_at_hand(self, vector: Array) -> bool:
        return not self._tensors.is_on_device(vector) and self._tensors.is_ready(vector)

    def _vectors(self) -> list[Array]:
        return [one.scalars.values for one in self._waiting]

    def _finish_sent(self) -> None:
        if self._sent:
            (sent, future), self._sent = self._sent, None
            self._receive(sent, future.result())

    def _receive(self, waiting: Sequence[_Waiting], fetched: Sequence[np.ndarray]) -> None:
        for (step, epoch, scalars), values in zip(waiting, fetched, strict=True):
            names = (*scalars.names, *scalars.known) if scalars.known else scalars.names
            numbers = [*values.tolist(), *scalars.known.values()]
            self._arrived.append(StepNumbers(step, epoch, names, numbers))
