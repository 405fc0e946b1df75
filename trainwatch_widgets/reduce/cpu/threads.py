"""The threads that share a kernel's work."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache

THREADS = min(os.cpu_count() or 1, 4)


def share_out(work: Callable[[], None], threads: int) -> None:
    """Call `work` here, and at once on cores that training has left idle, if they are quick enough.

    Each call takes jobs until none is left. It must keep its own buffers alive, since an interrupt
    can end this call before it.
    """
    others: list[Future[None]] = []
    with suppress(RuntimeError):  # no new threads while Python is exiting
        for _ in range(min(threads, THREADS) - 1):
            others.append(_pool().submit(work))
    work()
    for other in others:
        if not other.cancel():
            other.result()


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(THREADS - 1, "trainwatch")
