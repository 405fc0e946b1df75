"""Decides which steps are sampled and when widgets are updated, and measures what that costs."""

from collections import deque
from numbers import Integral, Real
from statistics import median, median_low

from .budget import DRAWING, FRAMES
from .cadence import Cadence

DENSE_UNTIL = 128  # "auto" samples every power of two up to here, whatever it costs

# Frames more than _STILL_LIVE seconds apart do not look live. To come closer than that, though no
# closer than _LIVELY seconds, they may take the larger share _AT_MOST_FOR_FRAMES.
_AT_MOST_FOR_FRAMES, _LIVELY, _STILL_LIVE = 0.6, 1.3, 2.0
# A frame that is dearer still may take the whole budget, to come within _SLOWEST seconds. Past that
# its share falls smoothly, so that a frame a little dearer does not come four times as seldom.
_SLOWEST = 2.7
_LEAST_SPARE = 0.5  # of the budget, which is left for other work however dear each step's is
_LATEST_DRAW = 2.0  # seconds
_CLOSEST_FRAMES = 0.25  # seconds at a budget of 2%: more would only be thinned away
_FREE_COMPILATIONS = 4  # frames that may compile something before the budget has to pay for that
_RECENT = 5
_NEVER = 1 << 30


class Pacer:
    """All times are in seconds, on a clock that stands still outside training."""

    def __init__(self, every: object, budget: object) -> None:
        self.every = _checked_every(every)
        if isinstance(budget, bool) or not isinstance(budget, Real) or not 0 < float(budget) <= 1:
            raise ValueError(
                f"`budget` is a share of training time, above 0 and at most 1; got {budget!r}. "
                "For 5%, pass budget=0.05."
            )
        self.budget = float(budget)
        self.spare = self.budget  # what the work on every step leaves of the budget
        self.cadence = Cadence()
        self.ours: float = 0.0  # what watching took, without start-up
        self.start_up: float = 0.0  # one-off work such as tracing; not overhead
        self.last_step: int | None = None
        self._plain: deque[float] = deque(maxlen=3 * _RECENT)  # durations of unsampled steps
        self._extra: deque[float] = deque(maxlen=_RECENT)  # what sampled steps took beyond that
        self._frames: deque[float] = deque(maxlen=_RECENT)
        self._draws: deque[float] = deque(maxlen=_RECENT)
        self._next_frame = self._next_draw = self._next_compilation = self._interval = 0.0
        self._delay = self._most_delay = 0.0  # of the next frame, to pay for other work
        self._fixed = self._framed_at = 0.0  # the work on every step since that frame, and its time
        self._framed = -1  # the step of the newest frame
        self._first_step = self._in_a_row = self._compilations = self._compiled_frames = 0
        self._owed = True  # a frame is due, even if it has to wait for a usable batch
        self._owed_after = -1

    def begin_fit(self, step: int, accumulation: int = 1) -> None:
        self._first_step = step
        self.cadence.declare(step, accumulation)

    def begin_epoch(self) -> None:
        self._owed |= self.every == "epoch"

    def request_frame(self, after: int = -1) -> None:
        """The frame that is being made will do, unless it is of step `after` or before."""
        self._owed, self._owed_after = True, max(after, self._owed_after)

    def steps_until_frame(self, step: int, clock: float) -> int:
        """How many steps from this one on need no frame.

        A frame waits for a step that applies an update. Only the first, which shows how the model
        began, does not.
        """
        until = 0 if self._owed else self._steps_until_due(step, clock)
        if self._framed < 0 or self.every == 1:
            return until
        return self.cadence.next_from(step + until) - step

    def _steps_until_due(self, step: int, clock: float) -> int:
        if isinstance(self.every, int):
            is_late = self.cadence.period > 1 and step // self.every > self._framed // self.every
            return 0 if is_late else -step % self.every
        if self.every == "epoch":
            return _NEVER
        if self._in_a_row >= 32:  # see an unsampled step again, to compare with
            return 1
        wait = max(self._next_frame + self._delay - clock, 0.0)
        until = int(wait / self._plain[-1]) + (wait > 0) if self._plain else 1
        if self._framed < DENSE_UNTIL:
            until = min(until, (1 << self._framed.bit_length()) - step)
        # Both ends of a `fit` get a frame, taken early from the budget, so that many short fits
        # cost no more than a long one. Its very last batch is often short, and would need a trace.
        if self._next_frame - clock <= self._interval:
            if self._framed < self._first_step:
                return 0
            if self.last_step is not None:
                end = self.cadence.last_until(self.last_step - 1)
                until = min(until, end - step) if self._framed < end else until
        return max(until, 0)

    def spent_on_step(self, seconds: float) -> None:
        """Note work that every step needs. It cannot be put off, so other work makes way."""
        self.ours += seconds
        self._fixed += seconds

    def plain_step(self, seconds: float) -> None:
        self._plain.append(max(seconds, 1e-9))
        self._in_a_row = 0

    def sampled_step(self, seconds: float) -> float:
        """Note a sampled step's duration, and give what sampling typically adds to it."""
        self._in_a_row += 1
        if self._plain:
            self._extra.append(seconds - median(self._plain))
        extra = max(median_low(self._extra), 0.0) if self._extra else 0.0
        self.ours += extra
        return extra

    def framed(self, step: int, clock: float, seconds: float | None) -> None:
        """Note a frame and all that it cost; None if that included start-up."""
        is_free = self._framed < DENSE_UNTIL or self._owed  # a requested frame delays no later one
        paid_until = clock if is_free else max(self._next_frame, clock)
        lacks_first_update = self._framed < 0 and self.cadence.next_from(step) > step
        self._owed, self._owed_after = lacks_first_update or step <= self._owed_after, -1
        self._framed, self._delay = step, 0.0
        if seconds is not None:
            self._frames.append(seconds)
        if clock > self._framed_at:
            left = self.budget - self._fixed / (clock - self._framed_at)
            self.spare = max(left, self.budget * _LEAST_SPARE)
        self._fixed, self._framed_at = 0.0, clock
        # The lower median, so that one slow frame among the first two does not set the pace.
        cost = median_low(self._frames) if self._frames else 0.0
        closest = _CLOSEST_FRAMES * 0.02 / self.budget
        self._interval = max(cost / FRAMES.share / self.spare, closest)
        hurried = max(cost / _AT_MOST_FOR_FRAMES / self.budget, _LIVELY)
        if hurried < min(self._interval, _STILL_LIVE):
            self._interval = hurried
        excess = max(cost / (_SLOWEST * self.budget), 1.0)
        longest = max(_SLOWEST * excess**2, closest)
        self._interval = min(self._interval, longest)
        self._most_delay = min(self._interval, longest - self._interval)
        self._next_frame = paid_until + self._interval

    def frame_compiled(self, seconds: float) -> None:
        """After `framed`, if the summaries had to be compiled, and were counted as start-up.

        Only the first few are that: batches of ever new lengths have to be paid for.
        """
        self._compiled_frames += 1
        if self._compiled_frames > _FREE_COMPILATIONS:
            self.start_up, self.ours = self.start_up - seconds, self.ours + seconds
            self._next_frame += seconds / (FRAMES.share * self.spare)

    def compiled(self, clock: float, seconds: float) -> None:
        """Note that a sampled step compiled something. If all shapes are new, that recurs."""
        self._compilations += 1
        if self._compilations >= _FREE_COMPILATIONS:
            self._next_compilation = clock + seconds / self.budget

    def may_compile(self, clock: float) -> bool:
        return clock >= self._next_compilation

    def charge(self, seconds: float) -> None:
        """Delay the next frame to make up for other work, but by no more than the usual wait.

        Work that no frame causes, such as ending one-step epochs, could otherwise starve frames.
        """
        self._delay = min(self._delay + seconds / self.budget, self._most_delay)

    def is_time_to_draw(self, clock: float) -> bool:
        return clock >= self._next_draw

    def drew(self, clock: float, seconds: float) -> None:
        self._draws.append(seconds)
        cost = sum(self._draws) / len(self._draws)
        wait = cost / (self.spare * DRAWING.share)
        self._next_draw = clock + min(max(wait, DRAWING.soonest), _LATEST_DRAW)
        self.charge(max(cost - _LATEST_DRAW * self.budget * DRAWING.share, 0.0))

    def overhead(self, clock: float) -> float | None:
        theirs = clock - self.start_up - self.ours
        return self.ours / theirs if theirs > 0 and self._frames else None


def _checked_every(every: object) -> int | str:
    if isinstance(every, Integral) and every is not True and int(every) >= 1:
        return int(every)
    if isinstance(every, str) and every in ("auto", "epoch"):
        return every
    raise ValueError(
        f'`every` must be "auto", "epoch" or a whole number of steps from 1; got {every!r}.'
    )
