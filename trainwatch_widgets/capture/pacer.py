"""Decides which steps are sampled and when widgets are updated, and measures what that costs."""

from collections import deque
from numbers import Integral, Real
from statistics import median
from typing import Any

DENSE_UNTIL = 128  # "auto" samples every power of two up to here, whatever it costs

# Shares of the budget. The rest is left for the bookkeeping of every step, and for what we cannot
# time: caches that a frame has emptied, and the threads that send our messages.
_FOR_FRAMES, _FOR_DRAWING = 0.4, 0.15
# Frames may take a larger share, where that brings them close enough together to look live.
_AT_MOST_FOR_FRAMES, _LIVELY, _STILL_LIVE = 0.6, 1.3, 2.0  # a share, seconds, seconds
_SOONEST_DRAW, _LATEST_DRAW = 0.15, 2.0  # seconds
_CLOSEST_FRAMES = 0.25  # seconds at a budget of 2%: more would only be thinned away
_RECENT = 5


class Pacer:
    """All times are in seconds, on a clock that stands still outside training."""

    def __init__(self, every: Any, budget: Any) -> None:
        is_count = isinstance(every, Integral) and every is not True and int(every) >= 1
        if not is_count and not (isinstance(every, str) and every in ("auto", "epoch")):
            raise ValueError(
                f'`every` must be "auto", "epoch" or a whole number of steps from 1; got {every!r}.'
            )
        if isinstance(budget, bool) or not isinstance(budget, Real) or not 0 < float(budget) <= 1:
            raise ValueError(
                f"`budget` is a share of training time, above 0 and at most 1; got {budget!r}. "
                "For 5%, pass budget=0.05."
            )
        self.every: int | str = int(every) if is_count else every
        self.budget = float(budget)
        self.ours: float = 0.0  # what watching took, without start-up
        self.start_up: float = 0.0  # time in steps that traced or compiled: neither side's
        self.last_step: int | None = None
        self._plain: deque[float] = deque(maxlen=3 * _RECENT)  # durations of unsampled steps
        self._extra: deque[float] = deque(maxlen=_RECENT)  # what sampled steps took beyond that
        self._frames: deque[float] = deque(maxlen=_RECENT)
        self._draws: deque[float] = deque(maxlen=_RECENT)
        self._next_frame = self._next_draw = self._interval = 0.0
        self._framed = self._first_step = 0
        self._owed = True  # a frame is due, even if it has to wait for a usable batch
        self._in_a_row = 0

    def begin_fit(self, step: int) -> None:
        self._first_step = step

    def begin_epoch(self) -> None:
        self._owed |= self.every == "epoch"

    def steps_until_frame(self, step: int, clock: float) -> int:
        """How many steps from this one on need no frame."""
        if isinstance(self.every, int):
            return -step % self.every
        if self._owed or self.every == "epoch":
            return 0 if self._owed else 1 << 30
        if self._in_a_row >= 32:  # see an unsampled step again, to compare with
            return 1
        wait = max(self._next_frame - clock, 0.0)
        until = int(wait / self._plain[-1]) + (wait > 0) if self._plain else 1
        if self._framed < DENSE_UNTIL:
            until = min(until, (1 << self._framed.bit_length()) - step)
        # Both ends of a `fit` get a frame, taken early from the budget, so that many short fits
        # cost no more than a long one. Its very last batch is often short, and would need a trace.
        if wait <= self._interval:
            if self._framed < self._first_step:
                return 0
            if self.last_step is not None and self._framed < self.last_step - 1:
                until = min(until, self.last_step - 1 - step)
        return max(until, 0)

    def plain_step(self, seconds: float) -> None:
        self._plain.append(max(seconds, 1e-9))
        self._in_a_row = 0

    def sampled_step(self, seconds: float) -> float:
        """Note a sampled step's duration, and give what sampling typically adds to it."""
        self._in_a_row += 1
        if self._plain:
            self._extra.append(seconds - median(self._plain))
        extra = max(median(self._extra), 0.0) if self._extra else 0.0
        self.ours += extra
        return extra

    def framed(self, step: int, clock: float, seconds: float | None) -> None:
        """Note a frame and all that it cost; None if that included start-up."""
        paid_until = clock if self._framed < DENSE_UNTIL else max(self._next_frame, clock)
        self._framed, self._owed = step, False
        if seconds is not None:
            self._frames.append(seconds)
        cost = median(self._frames) if self._frames else 0.0
        self._interval = max(cost / _FOR_FRAMES, _CLOSEST_FRAMES * 0.02) / self.budget
        hurried = max(cost / _AT_MOST_FOR_FRAMES / self.budget, _LIVELY)
        if hurried < min(self._interval, _STILL_LIVE):
            self._interval = hurried
        self._next_frame = paid_until + self._interval

    def charge(self, seconds: float) -> None:
        """Put off the next frame, to pay for other work."""
        self._next_frame += seconds / self.budget

    def is_time_to_draw(self, clock: float) -> bool:
        return clock >= self._next_draw

    def drew(self, clock: float, seconds: float) -> None:
        self._draws.append(seconds)
        cost = sum(self._draws) / len(self._draws)
        wait = cost / (self.budget * _FOR_DRAWING)
        self._next_draw = clock + min(max(wait, _SOONEST_DRAW), _LATEST_DRAW)
        self.charge(max(cost - _LATEST_DRAW * self.budget * _FOR_DRAWING, 0.0))

    def overhead(self, clock: float) -> float | None:
        theirs = clock - self.start_up - self.ours
        return self.ours / theirs if theirs > 0 and self._frames else None
