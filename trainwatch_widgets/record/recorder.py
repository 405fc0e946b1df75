"""Takes the steps of training as they end, and fills one Run."""

import functools
import math
import platform
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from time import perf_counter
from typing import Concatenate, ParamSpec, Protocol

import numpy as np

from ..protocols.layout import Capture
from ..protocols.stack import TrainingCall
from ..protocols.step import Step, numbers
from ..reduce.activity import Counts
from ..reduce.digest import Digest
from ..reduce.numpy_tensors import NUMPY
from ..run import Run, active, store_of
from ..run.errors import contain, describe
from ..version import __version__
from . import watchdog
from .budget import Allowance, Work
from .frames import Frame, FrameMaker, without_gradients
from .intake import Intake
from .memory import MemoryBudget, is_out_of_memory
from .metrics import ends_update
from .observer import Observer, Training
from .observers import Observers
from .pacer import Pacer
from .progress import TrainingProgress
from .sample import Sample
from .scalar_queue import ScalarQueue
from .selection import Selection
from .step_clock import StepClock
from .unreadable import Unreadable
from .weight_copies import WeightCopies

_P = ParamSpec("_P")

_MOST_SHORTAGES = 3  # after which no step is sampled
_SHORTAGE = (
    "Memory ran out, so the Watch has let go of its copies and keeps only small samples from here "
    "on. Updates are estimates, and it keeps no batches and cannot replay a step."
)


class Workers(Protocol):
    """The other processes that train the same model. See `record.workers`."""

    @property
    def scalars(self) -> ScalarQueue | None:
        """A queue that pools the workers' scalars, unless steps come with those pooled."""

    def merge(self, frame: Frame, units: Mapping[int, Counts]) -> Frame | None:
        """The frame of all workers, from this one's. None if this step is to have none."""

    def ask_to_stop(self) -> None: ...


def _contained(
    method: Callable[Concatenate["Recorder", _P], None],
) -> Callable[Concatenate["Recorder", _P], None]:
    """An error in the method becomes a notice, and training goes on."""

    @functools.wraps(method)
    def guarded(self: "Recorder", /, *args: _P.args, **kwargs: _P.kwargs) -> None:
        try:
            method(self, *args, **kwargs)
        except Exception as error:
            if not all(observer.guarded for observer in self.observers.all):
                raise  # it may come from the user's own hook
            self.contain(error)

    return guarded


class Recorder:
    """An adapter calls `begin`, and at the end `end`. Around each step it calls:

        if sampled := recorder.steps_until_sample() == 0:
            recorder.before_sample()
        ...  # the step, which also makes a Capture if it is sampled
        recorder.stepped(Step(...))

    An unsampled step whose scalars are numbers already may go to `defer` instead, if `can_defer`.

    With `frames=False` it only samples, for observers.
    """

    def __init__(
        self,
        run: Run,
        pacer: Pacer,
        selection: Selection,
        observers: Sequence[Observer] = (),
        frames: bool = True,
    ) -> None:
        self.run, self.store = run, store_of(run)
        self.pacer, self.selection = pacer, selection
        self.observers = Observers(self.store, observers, self.survives)
        self.progress = TrainingProgress()
        self.training: Training | None = None  # the current or latest
        self.call: TrainingCall | None = None
        self.workers: Workers | None = None
        self.is_active = self.is_stopping = self.frame_is_due = False
        self.may_stop = False
        self.is_dropped = False  # nothing refers to its Watch any more
        self.memory = MemoryBudget()
        self.weight_copies = WeightCopies(self.memory)
        self._frames = FrameMaker(self.store, self.weight_copies.stride) if frames else None
        self._unreadable = Unreadable()
        self._intake = Intake(self.store, pacer.cadence, self.observers)
        self._step_clock = StepClock(NUMPY, pacer, self.progress.clock)
        self._can_sample, self._was_asked = True, False
        self._preparation = 0.0  # seconds spent before the step that is being sampled
        self._thread, self._handled_at_begin = threading.get_ident(), id(None)
        self._ending = threading.RLock()  # the watchdog may end a run while the next one begins

    def begin(
        self,
        training: Training,
        epochs: int | None = None,
        steps: int | None = None,
        call: TrainingCall | None = None,
    ) -> None:
        """Raises only for invalid user input. The run ends if `call` exits without ending it."""
        self._check(training)
        with self._ending:
            self.training, self.call, self._thread = training, call, threading.get_ident()
            self.is_stopping, self.is_active = False, True
            self._handled_at_begin = id(sys.exception())  # a whole loop may run in an `except`
            watchdog.guard(self)
            self._set_up(training, epochs, steps)
            self.observers.each(Observer.on_begin, training)
            self._number_updates(training)  # an observer may have moved the step, for a restart
            self.store.move("begin")
            self.publish()
            self.progress.start()

    def _check(self, training: Training) -> None:
        earlier, model = self.training and self.training.model, training.model
        is_other = earlier and not {*map(id, earlier.networks)} & {*map(id, model.networks)}
        if earlier and is_other and self._frames and self.progress.step:
            raise ValueError(
                f"This Watch holds the run of the model {earlier.name!r}, and was now "
                f"given another, {model.name!r}. Make a new tw.Watch() for each model."
            )
        self.selection.bind(model)
        for observer in self.observers.all:
            observer.check(training)

    @_contained
    def _set_up(self, training: Training, epochs: int | None, steps: int | None) -> None:
        model = training.model
        self._intake.queue = (self.workers and self.workers.scalars) or ScalarQueue(model.tensors)
        self._step_clock = StepClock(model.tensors, self.pacer, self.progress.clock)
        self._step_clock.after_sample()
        self.progress.final_step = None
        self.progress.epochs = None if epochs is None else int(epochs)
        self.progress.steps_per_epoch = None if steps is None or steps < 1 else int(steps)
        self.pacer.begin_fit(self.progress.step, model.accumulation)
        versions = {
            "trainwatch_widgets": __version__,
            **model.versions,
            "numpy": np.__version__,
            "python": platform.python_version(),
        }
        self.store.update_info(seed=active.seed, versions=versions, model=model.name)
        for network in model.networks if self._frames else ():
            active.enter(network, self.store, self)

    @_contained
    def _number_updates(self, training: Training) -> None:
        self._intake.updates.begin(self.step, training.model.accumulation, training.updates_done)

    def count_late_update(self) -> None:
        """The newest step ended an update after all. It waits for the device."""
        self._intake.catch_up()
        self._intake.updates.add(self.step - 1, True)

    def begin_epoch(self, epoch: int) -> None:
        self._intake.pass_on_deferred()
        self.progress.begin_epoch(int(epoch))
        self._intake.metrics.begin_epoch()
        self.pacer.begin_epoch()
        self.pacer.last_step = self.progress.last_step

    def take_mean_loss(self) -> float | None:
        """For a framework whose epochs report none. It waits for the device."""
        self.flush()
        return self._intake.metrics.take_mean_loss()

    @_contained
    def end_epoch(self, logs: Mapping[str, object]) -> None:
        started, unbudgeted = perf_counter(), self.observers.unbudgeted
        one_off = self.pacer.start_up
        self._intake.pass_on_deferred()
        self.progress.end_epoch()
        found = numbers(logs)
        if self.training and self.training.inside_fit and self.training.own_step:
            self._intake.catch_up()  # the framework has just waited for the device, for its logs
            found = self._intake.metrics.with_true_loss(found)
        self._update_info()
        self._intake.metrics.add_epoch(max(self.progress.step - 1, 0), found)
        self.observers.each(Observer.on_epoch_end, self.progress.epoch, found)
        spent = perf_counter() - started - (self.pacer.start_up - one_off)
        self.pacer.ours += spent
        self.pacer.charge(spent - (self.observers.unbudgeted - unbudgeted))
        self._publish_if_due()

    def end(self, status: str, error: BaseException | None = None) -> None:
        """If an interrupt cuts this short, the run is still active, and it can be called again."""
        with self._ending:
            if self.is_active:
                self.progress.stop()
                self._close(status, error)
                self.is_active, self.call = False, None
                watchdog.release(self)

    def end_after(self, error: BaseException | None) -> None:
        """End the run because this exception, or else an unknown one, has left training."""
        self.end(watchdog.status_after(error), error)

    def contain(self, error: Exception) -> None:
        """Tell the user of a fault of ours, which must not reach training."""
        contain(error, "Part of this run could not be recorded", self.store.warn)

    def finish(self) -> None:
        """End a custom loop's run. A `finally` also calls this on the way out of an exception."""
        error = sys.exception()
        if error is None or id(error) == self._handled_at_begin or isinstance(error, StopIteration):
            self.end("finished")
        else:
            self.end_after(error)

    def _close(self, status: str, error: BaseException | None) -> None:
        if self.training and self.training.release:
            self.training.release()
        self._write(wait=True)
        status = "stopped" if self.is_stopping and status == "finished" else status
        self.store.end(status, describe(error) if error and status == "failed" else None)
        self.observers.each(Observer.on_end)
        self._release_tensors()
        self.store.publish()

    @_contained
    def _release_tensors(self) -> None:
        self.weight_copies.release()
        if self.training and self.training.let_go:
            self.training.let_go()
        if self._frames and self.training:
            self._frames.release(self.training.model.tensors)

    def survives(self, error: BaseException | None) -> bool:
        """Whether the error is a lack of memory. If so, all that was kept has now been let go."""
        if not is_out_of_memory(error):
            return False
        self.memory.shortages += 1
        self.memory.is_tight = True
        self.observers.each(Observer.on_memory_shortage)
        self._release_tensors()
        self.store.warn(_SHORTAGE)
        if self.memory.shortages >= _MOST_SHORTAGES and self._can_sample:
            self._can_sample = False
            self.store.warn(f"From step {self.step} on, only metrics are recorded, to save memory.")
        return True

    @property
    def needs_whole_tensors(self) -> bool:
        is_asked = any(observer.needs_whole_tensors for observer in self.observers.all)
        return is_asked and not self.memory.shortages

    def settle(self, error: BaseException | None = None) -> None:
        """End the run if its `fit` has exited, and else bring it up to the newest step."""
        if self.call is not None and not self.call.is_running:
            with self._ending:
                if self.call is not None and not self.call.is_running:
                    self.end_after(error)
        self.flush()

    def stop(self) -> None:
        """End training after this step; on several workers, after the same step on all."""
        (self.workers.ask_to_stop if self.workers else self.stop_now)()

    def stop_now(self) -> None:
        self.is_stopping = True
        if self.training:
            self.training.model.stop()

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.flush()
        self.progress.stop()
        self.store.move("pause")
        self.publish()
        try:
            yield
        finally:
            self.store.move("resume")
            self.publish()
            self.progress.start()

    @property
    def is_on_training_thread(self) -> bool:
        return self._thread == threading.get_ident()

    @property
    def step(self) -> int:
        return self.progress.step

    @property
    def epoch(self) -> int:
        return self.progress.epoch

    @property
    def records_all_layers(self) -> bool:
        return self.selection.is_all

    @property
    def paces_itself(self) -> bool:
        return self.pacer.every == "auto"

    def add_start_up(self, seconds: float) -> None:
        self.pacer.start_up += seconds

    def clock(self) -> float:
        return self.progress.clock()

    def allowance(self, work: Work) -> Allowance:
        return Allowance(work, self.pacer, self.progress.clock)

    def request_frame(self, after: int = -1) -> None:
        self.pacer.request_frame(after)

    def steps_until_sample(self, most: int = 1) -> int:
        """How many of the next `most` steps need not be sampled."""
        if not self._can_sample:
            return most
        started, step = perf_counter(), self.progress.step
        until = self.pacer.steps_until_frame(step, self.progress.clock())
        if self._intake.has_deferred and until < self.pacer.cadence.period:  # it may have moved
            self._intake.pass_on_deferred()
            until = self.pacer.steps_until_frame(step, self.progress.clock())
        self.frame_is_due, self._was_asked = until == 0, False
        for ahead in range(min(until + 1, most)):
            if self.observers.each(Observer.wants_step, step + ahead):
                until, self._was_asked = ahead, ahead == 0
                break
        self.pacer.spent_on_step(perf_counter() - started)
        return min(until, most)

    @property
    def may_wait(self) -> bool:
        """Whether the sample that is due can as well be taken a step or two later."""
        return self.pacer.every == "auto" and not self._was_asked

    @property
    def may_compile(self) -> bool:
        """Whether the budget allows a sample for which something has to be compiled."""
        return self.pacer.may_compile(self.progress.clock())

    @_contained
    def before_sample(self) -> None:
        self._intake.pass_on_deferred()
        self._step_clock.before_sample()
        started = perf_counter()
        self.observers.each(Observer.before_sample, self.progress.step)
        self._preparation = perf_counter() - started

    def can_defer(self, numbers: Mapping[str, float]) -> bool:
        """Whether nothing needs the batch of the step that has just ended. Ask once for a step."""
        return not self.workers and self._intake.can_defer(self.progress.step, numbers)

    @_contained
    def defer(self, numbers: Mapping[str, float], seconds: float) -> None:
        """Only buffer the step's numbers, for the observers to read with many others."""
        progress = self.progress
        self._intake.defer(progress.step, progress.epoch, numbers)
        self._thread = threading.get_ident()
        progress.step += 1
        self.pacer.plain_step(seconds)
        self._publish_if_due()

    @_contained
    def stepped(self, step: Step) -> None:
        number, pacer = self.progress.step, self.pacer
        self.progress.step += 1
        self._thread = threading.get_ident()  # `begin` may have run on autograd's
        if step.capture is not None:
            self._take_sampled(number, step, step.capture)
            return
        started, unbudgeted, one_off = perf_counter(), self.observers.unbudgeted, pacer.start_up
        self._intake.pass_on_deferred()
        self._step_clock.plain(step)
        self._intake.queue.add(number, self.progress.epoch, step.scalars)
        self.observers.each(Observer.on_step, number, step.batch)
        self._intake.queue.advance()
        self._intake.pass_on()
        spent = perf_counter() - started - (pacer.start_up - one_off)
        if step.is_start_up:
            pacer.start_up += step.seconds + spent
        else:
            pacer.ours += (outside := self.observers.unbudgeted - unbudgeted)
            pacer.spent_on_step(spent - outside)
        self._publish_if_due()

    def _take_sampled(self, number: int, step: Step, capture: Capture) -> None:
        pacer, seconds = self.pacer, self._step_clock.sampled(step)
        started, unbudgeted, one_off = perf_counter(), self.observers.unbudgeted, pacer.start_up
        self._intake.queue.add(number, self.progress.epoch, step.scalars)
        self.observers.each(Observer.on_step, number, step.batch)
        has_compiled = self._record(number, capture, step.batch)
        is_start_up = has_compiled or step.is_start_up
        spent = perf_counter() - started - (pacer.start_up - one_off) + self._preparation
        self._preparation, clock, cost = 0.0, self.progress.clock(), None
        if is_start_up:
            pacer.start_up += seconds + spent
            pacer.compiled(clock, seconds + spent)
        else:
            pacer.ours += spent
            cost = pacer.sampled_step(seconds) + spent - (self.observers.unbudgeted - unbudgeted)
        if self.frame_is_due:
            pacer.framed(number, clock, cost)
        if has_compiled:
            pacer.frame_compiled(spent)
        self._publish_if_due(now=is_start_up)
        self._step_clock.after_sample()

    def _record(self, step: int, capture: Capture, batch: object) -> bool:
        """Make the frame, and tell the observers. Returns whether something was compiled."""
        assert self.training is not None
        tensors, queue, compiled = self.training.model.tensors, self._intake.queue, False
        maker = self._frames if self.frame_is_due else None
        self._update_info()
        held = (*capture.tensors.values(), *capture.before.values())
        self.memory.is_tight = any(isinstance(tensor, Digest) for tensor in held)
        try:
            capture = self._selected(capture)
            if maker:
                try:
                    frame, measured = maker.frame(tensors, capture, queue.unfetched())
                except Exception as error:
                    is_hopeless = self.workers or is_out_of_memory(error)
                    if is_hopeless or not self._unreadable.find(tensors, capture):
                        raise
                    capture = self._selected(capture)
                    frame, measured = maker.frame(tensors, capture, queue.unfetched())
                queue.fetched(measured.also)
                compiled = measured.is_start_up
                whole = self.workers.merge(frame, measured.units) if self.workers else frame
                if whole is None:
                    maker = None
                elif (scalars := queue.newest) and not ends_update(scalars):
                    self.store.append("frames", step, without_gradients(whole, self.store.schema))
                else:
                    self.store.append("frames", step, whole)
        except Exception as error:
            if self.survives(error):
                self._intake.catch_up()
                return False
            self._can_sample = False
            why = "because the step's tensors could not be summarised"
            contain(
                error, f"From step {step} on, only metrics are recorded, {why}", self.store.warn
            )
        self._intake.catch_up()
        if self._can_sample:
            loss = math.nan if self._intake.loss is None else self._intake.loss
            sample = Sample(step, loss, capture, tensors, batch)
            for observer in [one for one in self.observers.all if one.wants_samples]:
                self.observers.call(observer, observer.on_sample, sample)
            if maker:
                self.observers.each(Observer.on_frame, step)
        return compiled

    def _selected(self, capture: Capture) -> Capture:
        capture = self._unreadable.left_out(capture)
        if self.selection.is_all:
            return capture
        return replace(capture, layout=capture.layout.only(self.selection))

    def add_frame(self, step: int, epoch: int, capture: Capture) -> None:
        """Give an earlier step a frame from a replay of it, unless it has one."""
        table = self.store.tables["frames"]
        is_covered = any(row.first_step <= step <= row.step for row in table.rows)
        if self._frames and self.training and self._can_sample and not is_covered:
            frame, _ = self._frames.frame(self.training.model.tensors, self._selected(capture))
            table.append(step, step, epoch, self.progress.clock(), frame)

    @contextmanager
    def one_off(self) -> Iterator[None]:
        clock, earlier = self.progress.clock(), self.pacer.start_up
        yield
        self.pacer.start_up = earlier + self.progress.clock() - clock

    def flush(self, wait: bool = True) -> None:
        """Bring the Run up to the newest step, unless another thread is training.

        Without `wait`, scalars that are still on a device are left out.
        """
        if self.is_active and self.is_on_training_thread:
            self._write(wait)

    @_contained
    def _write(self, wait: bool = False) -> None:
        self._intake.write(wait)
        self._update_info()

    def _update_info(self) -> None:
        overhead = self.pacer.overhead(self.progress.clock())
        self.store.update_info(**self.progress.info(self.pacer.start_up) | {"overhead": overhead})

    def _publish_if_due(self, now: bool = False) -> None:
        if now or self.pacer.is_time_to_draw(self.progress.clock()):
            started, unbudgeted = perf_counter(), self.observers.unbudgeted
            self.publish()
            spent = perf_counter() - started
            if now:
                self.pacer.start_up += spent
            else:
                self.pacer.ours += spent
                spent -= self.observers.unbudgeted - unbudgeted
                self.pacer.drew(self.progress.clock(), spent)

    def publish(self) -> None:
        """Draw now, unless another thread is training and will."""
        if not self.is_active or self.is_on_training_thread:
            self._write()
            self.observers.each(Observer.on_publish)
            self.store.publish()
