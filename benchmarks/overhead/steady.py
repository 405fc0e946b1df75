"""Steady-state time of each arm over plain training.

Every arm trains its own copy of the model. Arms take turns of a few steps in a shuffled order, so
that the machine's slow spells fall on all alike. Means are compared, since a median would leave
out the few steps that make a frame.
"""

import gc
import random
from collections.abc import Callable
from statistics import median
from time import perf_counter
from typing import Protocol

import numpy as np

import trainwatch_widgets as tw

OPTIONS = {"default": {}, "every=1": {"every": 1}}
WARM_UP = 260  # steps: past the dense frames of the start, and the audit's reading of every batch
_TURN = 0.1  # seconds of plain training
_COSTLY, _SELDOM = ("every=1", "wandb"), 5  # these arms take only one turn in so many


class Job(Protocol):
    watch: tw.Watch | None

    def train(self, steps: int) -> None:
        """It returns once they are done."""


class _Arm:
    def __init__(self, job: Job) -> None:
        self.watch, self._job = job.watch, job
        self.view = self.watch and tw.Dashboard(self.watch)

    def turn(self, steps: int) -> float:
        """Seconds a step. A Watch's clock stands still during the other arms' turns."""
        clock = self.watch and self.watch._recorder.progress
        if clock:
            clock.start()
        started = perf_counter()
        self._job.train(steps)
        seconds = perf_counter() - started
        if clock:
            clock.stop()
        return seconds / steps


def compare(make: Callable[[str], Job], others: list[str], seconds: float) -> dict[str, object]:
    """`make` gives an arm its job. `others` are the arms beside plain training and the default.

    It goes on until plain training has had so many `seconds`.
    """
    # All are built first: setting TensorFlow's seed makes it optimise every graph again.
    arms = {name: _Arm(make(name)) for name in ["plain", "plain again", "default", *others]}
    for name, arm in arms.items():
        arm.turn(WARM_UP if name == "default" else 5)
    gc.collect()  # a full collection is due, and would add a third of a second to one arm
    step = median(arms["plain"].turn(1) for _ in range(5))
    steps = max(round(_TURN / step), 1)
    watch, order = arms["default"].watch, random.Random(0)
    ours_then, theirs_then = _clocks(watch)
    times: dict[str, list[float]] = {name: [] for name in arms}
    turn = 0
    while steps * sum(times["plain"]) < seconds:
        for name in order.sample([*arms], len(arms)):
            if name not in _COSTLY or turn % _SELDOM == 0:
                times[name].append(arms[name].turn(steps))
        turn += 1
    plain = np.mean(times["plain"])
    ours, theirs = _clocks(watch)
    frames = watch._recorder.store.tables["frames"].rows
    ends = [frame.time for frame in frames][sum(f.step < WARM_UP for f in frames) - 1 :]
    gaps, waiting = np.diff(ends).tolist(), watch._recorder.clock() - ends[-1]
    for arm in arms.values():
        if arm.view:
            arm.view.close()
    return {
        **{name: np.mean(each) / plain for name, each in times.items()},
        "step": plain,
        "gaps": (np.mean(gaps or waiting), max([*gaps, waiting])),
        "reported": (ours - ours_then) / (theirs - theirs_then),
    }


def _clocks(watch: tw.Watch) -> tuple[float, float]:
    """The two sums behind `run.overhead`, so that the warm-up can be taken out of it."""
    pacer = watch._recorder.pacer
    return pacer.ours, watch._recorder.clock() - pacer.start_up - pacer.ours
