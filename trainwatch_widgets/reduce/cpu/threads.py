"""Kernels whose work is shared among the cores that training has left idle."""

import os
from array import array
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import Any, Generic, NamedTuple

import numpy as np

from ...protocols.tensors import Tensors
from ..vector import I64, Field, Value, address, compile_function, when

THREADS = min(os.cpu_count() or 1, 4)
_LINE = 64  # bytes of a cache line, which no two threads' scratch shares


class _Seating(NamedTuple, Generic[Field]):
    """What all threads are given. The kernel's own arguments follow it."""

    seats_taken: Field
    next_task: Field
    seats: Field  # a thread that comes when all are taken has nothing to do
    scratch: Field
    scratch_per_seat: Field


class SharedKernel:
    """Every thread runs it, with scratch of its own, and takes tasks until none is left."""

    def __init__(self, emit: Callable[..., None]) -> None:
        """`emit` takes the counter for a `shared_loop`, the scratch, and then the arguments."""

        def kernel(block: Value) -> None:
            seat, first = block.count_up(), len(_Seating._fields)
            given = range(first, first + emit.__code__.co_argcount - 2)
            _, _, seats, scratch, per_seat = block.record(_Seating)
            with when(seat < seats):
                emit(block + 8, scratch + seat * per_seat, *(block.load(I64, i) for i in given))

        self._function: Any = compile_function(kernel)

    def run(
        self, tensors: Tensors, threads: int, nbytes: int, arguments: Sequence[int], owners: object
    ) -> np.ndarray:
        """Gives the scratch, of which each of at most so many threads had so many bytes.

        `owners` hold the memory that the arguments point to.
        """
        seats, nbytes = min(max(threads, 1), THREADS), nbytes + -nbytes % _LINE
        scratch = np.empty(seats * nbytes + _LINE, np.uint8)
        start = address(scratch) + -address(scratch) % _LINE
        block = array("q", [*_Seating(0, 0, seats, start, nbytes), *arguments])

        # An interrupt can end this call before another thread's, which so holds all that it needs.
        def work(keep_alive: object = (scratch, owners)) -> None:
            self._function(block.buffer_info()[0])

        if seats == 1:
            work()
        elif not tensors.call_on_its_threads(self._function.address, block.buffer_info()[0]):
            _call_on_our_threads(work, seats)
        return scratch


def _call_on_our_threads(work: Callable[[], None], threads: int) -> None:
    others: list[Future[None]] = []
    with suppress(RuntimeError):  # no new threads while Python is exiting
        for _ in range(threads - 1):
            others.append(_pool().submit(work))
    work()
    for other in others:
        if not other.cancel():
            other.result()


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(THREADS - 1, "trainwatch")
