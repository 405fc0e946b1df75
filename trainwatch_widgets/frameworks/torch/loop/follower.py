"""Follows training whose steps we do not run, and hands each one to a Recorder.

README.md, in the folder above, says how.
"""

import sys
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import numpy as np
import torch

from ....evidence.recent_batches import SPACING
from ....protocols.layout import Capture
from ....protocols.stack import TrainingCall
from ....protocols.step import IF_ALIKE, PART_OF_NORM, POOLING, Scalars, Step
from ....record.memory import is_out_of_memory
from ....record.observer import Training
from ....record.recorder import Recorder
from ....record.stand_ins import StandIns
from ....record.workers.meetings import Meetings
from ....run.errors import contain, contain_errors, describe
from .. import peers, private
from ..capture.taps import Call
from ..model import TorchModel
from ..structure import tree
from ..tensors import Number
from . import backward_tap, scalars
from .backward import BackwardPasses
from .bad_step import BadSteps
from .calls import Calls, Entered
from .loss_reader import LossReader
from .mistakes import Mistakes
from .optimizers import OptimizerLog, gradient_norm
from .order import UpdateOrder
from .predictions import RecentPredictions
from .reach import Reach
from .sampling import Sampler, note_tap
from .step import OpenStep, StepResult
from .validation import ValidationBatches

_MOVED = (
    "Activations are not recorded, since PyTorch {} lacks {}. A newer trainwatch_widgets may know "
    "this version."
)
_NO_STEP = (
    "The model has been trained, but `watch.step(loss)` was not called, so those batches are not "
    "recorded. Call it after every batch."
)
_UNEVEN = "under `Join`, a worker that has run out of batches could not take part in a frame"
_MOST_PASSES = 256  # more than this with no `step` between them are no one batch's
_NO_SCALARS = Scalars((), np.empty(0))


@dataclass(eq=False)
class Driver:
    """What the Watch that drives a Loop tells it of the training."""

    own_step: bool = True  # the user wrote the training step
    sees_calls: bool = True  # if not, the step is compiled whole, and goes through `opaque_call`
    may_end_early: bool = False  # `end_step` may come before the optimizer's step
    before_first_step: Callable[[], None] | None = None
    may_start: Callable[[], bool] | None = None  # asked at each call until then
    on_save: Callable[[], None] | None = None  # the loop reads an optimizer's state
    passes_over: Callable[[Call], bool] | None = None  # picks out calls that are no model's
    # Methods to wrap from `begin` until `release`, as the arguments of `StandIns.put`.
    stand_ins: list[tuple[object, str, Callable[..., Any]]] = field(default_factory=list)


class Loop:
    """Call `begin`, then `end_step` after each batch. A step opens at its first model call."""

    def __init__(
        self, model: TorchModel, recorder: Recorder, driver: Driver, scaler: Any = None
    ) -> None:
        self.model, self.driver, self._recorder = model, driver, recorder
        self.step = OpenStep()
        if moved := private.moved():  # a tap would fail inside the model's own call
            recorder.store.warn(_MOVED.format(torch.__version__, ", ".join(moved)))
        self._logs = [OptimizerLog(one, self, model.engine) for one in model.optimizers]
        self._loss, self._mistakes = LossReader(model), Mistakes(self._logs)
        self._passes = BackwardPasses(self, model, self._logs, self._loss, scaler)
        sees_calls = driver.sees_calls and not moved
        self._reach = Reach(model, self, self._passes.weight_reached, sees_calls)
        self._sampler = Sampler(recorder, self._reach, self._logs)
        self._bad_steps, self._predictions = BadSteps(recorder, self._reach), RecentPredictions()
        self._validation, self._stand_ins = ValidationBatches(), StandIns()
        self._meetings: Meetings | None = None  # with the other processes, if there are any
        self._distributors = tree.distributors(model.by_name.values())
        self._thread: int | None = None  # that ended the last step, or opened the first
        self._order, self._is_first = UpdateOrder(), True

    @property
    def has_unrecorded_update(self) -> bool:
        return any(log.has_stepped for log in self._logs)

    @property
    def is_on_training_thread(self) -> bool:
        return self._thread in (None, threading.get_ident())

    def begin(
        self,
        epochs: int | None = None,
        steps: int | None = None,
        call: TrainingCall | None = None,
        updates_done: int | None = None,
    ) -> None:
        """Raises only if the user's input will not do. The arguments are a trainer's."""
        recorder, model = self._recorder, self.model
        self._meetings, self._validation = (
            peers.meetings(recorder, model.is_replicated),
            ValidationBatches(),
        )
        training = Training(
            recorder.run,
            model,
            True,
            self.driver.own_step,
            release=self.release,
            let_go=self._let_go,
            witness=self._bad_steps.witness,
            validation=self._validation.data,
            report=lambda: self._mistakes.report,
            is_fresh=lambda: model.is_fresh,
            updates_done=updates_done,
            predicted=self._predictions.at,
        )
        recorder.begin(training, epochs, steps, call)
        self.listen()
        for wanted in self.driver.stand_ins:
            self._stand_ins.put(*wanted)
        if hasattr(*private.TOTAL_NORM):
            self._stand_ins.put(*private.TOTAL_NORM, self._passes.total_norm)
        if model.engine is not None:
            with contain_errors("DeepSpeed's gradients cannot be read", recorder.store.warn):
                hooks = map(self.guarded, (self._engine_updates, self.hand_over_waiting_step))
                self._stand_ins.put(*model.engine.around_update(*hooks))

    def listen(self) -> None:
        warn = self._recorder.store.warn
        with contain_errors("The model could not be hooked", warn):
            self._reach.begin()
        for log in self._logs:
            with contain_errors("The optimizer could not be hooked", warn):
                log.attach(self.guarded, self.driver.on_save)
        backward_tap.listen(self._passes)

    def release(self) -> None:
        """Take off all that we attached. It may be called twice."""
        backward_tap.stop_listening(self._passes)
        self._stand_ins.take_back()
        self._reach.end()
        for log in self._logs:
            log.detach()
        if self._meetings is not None:
            self._meetings.close()
        elif self._recorder.is_active and self.is_on_training_thread:
            self.hand_over_waiting_step()
        if self._is_first and self.step.passes > 1:
            self._recorder.store.warn(_NO_STEP)
        self._sampler.drop(self.step)
        self._validation.step_ended()
        self.step, self._thread = OpenStep(), None
        self._mistakes.training_ended()

    def start(self) -> None:
        """The first step is under way."""
        if (first := self.driver.before_first_step) is not None:
            self.driver.before_first_step = None
            first()

    def decide(self) -> None:
        """Whether the next step is sampled."""
        if self.step.is_sampled is None:
            if self._meetings and any(map(private.allows_uneven_steps, self._distributors)):
                self._meetings.disband(_UNEVEN)
            wants = self._sampler.is_on and not self._recorder.steps_until_sample()
            self.step.is_sampled = self._meetings.agree(wants) if self._meetings else wants

    def end_epoch(self) -> None:
        self.hand_over_waiting_step()
        self._mistakes.epoch_ended()

    def end_step(self, result: StepResult) -> bool:
        """Returns whether the step was recorded with a sample."""
        self.hand_over_waiting_step()
        self._thread = threading.get_ident()
        self._validation.step_ended()
        self.decide()
        if self.driver.may_end_early and self._logs and self._order.must_wait(self._has_updated()):
            self.step.result = result  # until the optimizer steps, or the next batch begins
            return False
        return self._hand_over(result)

    def hand_over_waiting_step(self) -> None:
        if (result := self.step.result) is not None:
            self.step.result = None
            with private.outside_forward():
                self._hand_over(result)

    def opaque_call(self, run: Callable[[], Any], inputs: Any, again: Callable[[], Any]) -> Any:
        """Give what `run` does. It calls the model where no tap can, and `again` repeats that."""
        token, output = self.enter(Call(self._reach.nodes[0], (inputs,), {}, True, again)), None
        try:
            output = run()
            return output
        finally:
            if token is not None:
                self.leave(token, output)

    # What the taps, the backward passes and the optimizers tell us.

    def enter(self, call: Call) -> tuple[Calls, Entered] | None:
        try:
            if self._recorder.is_dropped:
                self._recorder.end("interrupted")
                return None
            # On a GPU, autograd's own thread runs a checkpoint's modules again.
            if not (self.is_on_training_thread or private.is_in_backward()):
                return None
            if (passes_over := self.driver.passes_over) and not call.again and passes_over(call):
                return None
            call, calls = self._reach.seen(call), self.step.calls
            if calls is None or not calls.depth:
                if not torch.is_grad_enabled():
                    if call.node in self._reach.outermost:
                        self._validation.note(call)
                    self.model.auditable.enter(call, False, call.node in self._reach.outermost)
                    return None
                if self._passes.is_searching:
                    return None
                if self.step.is_in_pass and not private.is_in_backward():
                    self._passes.abandon(self.step)
                calls = self._open()
            started, entered = perf_counter(), calls.enter(call)
            if entered is not None and entered.is_outermost:
                self._reach.called(call.node)
            if entered is not None:
                self.model.auditable.enter(call, not entered.is_outermost, entered.is_outermost)
            self.worked_since(started)
            return None if entered is None else (calls, entered)
        except Exception as error:
            self._sampler.fail(self.step, error)
            is_retried = is_out_of_memory(error) and self._recorder.memory.shortages == 1
            return self.enter(call) if is_retried else None

    def leave(self, token: tuple[Calls, Entered], output: object) -> None:
        try:
            started = perf_counter()
            token[0].leave(token[1], output)
            if token[1].is_outermost:
                self.model.auditable.leave(output, self.guarded)
            if output is None:  # a loop may catch a lack of memory, and try again
                self._recorder.survives(sys.exception())
            self.worked_since(started)
        except Exception as error:
            self._sampler.fail(self.step, error)

    def pass_begins(self) -> None:
        step = self.step
        if step.calls is None or step.sampled is not None or step.result is not None:
            self._open()
        self._mistakes.backward_begins(self._reach.outermost)

    def pass_ended(self, started: float) -> None:
        step = self.step
        self._mistakes.backward_ended()
        if step.passes % _MOST_PASSES == 0:
            self._recorder.store.warn(_NO_STEP)
            self._sampler.drop(step)
        if step.sampled is None:
            self._bad_steps.keep_weights_unless(step, self._passes.is_finite)
        self.worked_since(started)

    def norm_came_late(self) -> None:
        self._bad_steps.keep_weights_unless(self.step, self._passes.is_finite)

    def worked_since(self, started: float) -> None:
        """Charge the budget for work inside a step. That of a sampled step shows in its length."""
        if self.step.sampled is None:
            self._recorder.pacer.spent_on_step(perf_counter() - started)

    def gradients_were_set(self, log: OptimizerLog) -> None:
        """The optimizer is about to use gradients that no `backward` gave it, as under `vmap`."""
        if self._is_after_its_step:
            return
        if self.step.calls is None:
            self._begin_step()
        if (sampled := self.step.sampled) is not None:
            for weight in log.parameters:
                if weight.grad is not None:
                    sampled.take_gradient(weight, None)

    def optimizer_stepped(self, log: OptimizerLog) -> None:
        self._mistakes.optimizer_stepped(log)
        if len(self._logs) == 1 and self.model.engine is None and not self._reach.is_sharded:
            self.model.practice.updated(
                self.step.losses.last,
                log.norm,
                lambda: (self._passes.norm(self.step), gradient_norm(log.parameters)),
                lambda: log.parameters,
            )
        if self.step.result is not None:
            self._order.came_late()
            if self.model.engine is None and all(one.has_stepped for one in self._logs):
                self.hand_over_waiting_step()
        elif self._is_after_its_step:  # it can still be counted, but is no part of the next step
            log.begin_step()
            if self._order.came_late():
                self._recorder.count_late_update()

    def guarded(self, hook: Callable[..., Any]) -> Callable[..., None]:
        """A fault in a hook must not reach the loop's own code."""

        def safe(*args: Any) -> None:
            try:
                if self._reach.is_on:  # a graph keeps its hooks after the run has ended
                    hook(*args)
            except Exception as error:
                self._sampler.fail(self.step, error)

        return private.outside_compiler(safe)

    def _open(self) -> Calls:
        """Begin the step at its first module call or gradient."""
        self.hand_over_waiting_step()
        if self.driver.before_first_step is not None:
            self._start_or_wait()
        step = self.step
        if step.calls is None:
            return self._begin_step()
        if self._is_first and step.sampled is not None and step.sampled.has_replaced_weights:
            if not step.passes:
                step.sampled.forget_weights()
            elif self._meetings and not self.has_unrecorded_update:
                # A trial pass before the checkpoint was loaded would read as a drift from the rest.
                self._sampler.drop(step)
        if step.sampled is not None:  # a lazy module has weights now, or a layer was unfrozen
            step.sampled.read_weights()
            self._reach.hook_weights()
        return step.calls

    def _start_or_wait(self) -> None:
        if self.driver.may_start is not None and not self.driver.may_start():
            self.step.is_sampled = False
            return
        if self.step.calls is not None:  # the calls that were waited out made no step
            self.step = OpenStep()
        self.start()
        if not self._recorder.is_active:  # its file was refused
            self.step.is_sampled = False

    def _begin_step(self) -> Calls:
        step, reach = self.step, self._reach
        if self._thread is None and not private.is_in_backward():
            self._thread = threading.get_ident()
        self.decide()
        if step.is_sampled:
            self._recorder.before_sample()
        step.started = perf_counter()
        if step.is_sampled:
            reach.widen()
        step.is_sharded = reach.is_sharded
        keeps = self._bad_steps.needs_calls, self._loss.needs_predictions
        step.calls = calls = Calls(self._passes.output_reached, None, *keeps)
        if step.is_sampled:
            averaged = bool(self._meetings or self.model.engine or reach.is_sharded)
            self._sampler.begin(step, self.guarded, self.guarded(self._tapped), averaged)
            reach.hook_weights()
        return calls

    def _engine_updates(self) -> None:
        if self.step.sampled is not None and self.model.engine is not None:
            self.step.sampled.take_averages(self.model.engine.gradient)

    def _tapped(self, name: str, tensor: torch.Tensor) -> None:
        if self.is_on_training_thread:
            note_tap(self.step, name, tensor)

    @property
    def _is_after_its_step(self) -> bool:
        """Whether an update that comes now uses the gradients of steps that are recorded."""
        is_between_steps = not self.step.passes and self.step.result is None
        return self.driver.may_end_early and self._order.is_left_open and is_between_steps

    def _has_updated(self) -> bool:
        return self.has_unrecorded_update or self._passes.has_skipped_update(self.step)

    def _ends_update(self, result: StepResult) -> bool:
        if result.ends_update is not None:
            return result.ends_update
        only_accumulates = self._logs and self.step.has_loss_pass and not self._has_updated()
        # A GradScaler that skips the first updates has their gradients discarded too.
        return not only_accumulates or (
            self._mistakes.discards_gradients and self.step.scale is None
        )

    def _numbers(self, result: StepResult) -> dict[str, Number]:
        step = self.step
        self._order.recorded(ends_update := self._ends_update(result))
        loss = self._loss.own_loss(step.losses, result.loss, ends_update, result.is_own_loss)
        norm = None if self._reach.is_flattened else self._passes.norm(step)
        others: dict[str, Number | None] = {}
        if self._meetings:
            norms = PART_OF_NORM if step.is_sharded and self.model.engine is None else IF_ALIKE
            others = {f"{POOLING}loss": result.weight, f"{POOLING}gradient_norm": norms}
        for one in step.trained:
            others |= one.terms
        others |= result.terms
        return scalars.collect(loss, norm, step.scale, self._logs, ends_update, others)

    def _deferrable(self, found: Mapping[str, Number]) -> Mapping[str, float] | None:
        """The numbers, if they are all that is needed of the step."""
        if self.step.sampled is not None or self._is_first or self._meetings:
            return None
        # Only a finite loss and norm show that the batch has done no harm.
        if "loss" not in found or "gradient_norm" not in found or not scalars.are_on_host(found):
            return None
        return found if self._recorder.can_defer(found) else None

    def _capture(self, workers: int) -> Capture | None:
        if (sampled := self.step.sampled) is None:
            recorder = self._recorder
            is_due = recorder.paces_itself and recorder.step % SPACING == 0
            if is_due and self._mistakes.has_unfrozen:
                recorder.request_frame()
            return None
        self._mistakes.check_parameters(self._reach.nodes, sampled.gradients)
        return self._sampler.capture(self.step, workers)

    def _read_batch(self, targets: object, loss: Number | None) -> object:
        step, trained = self.step, self.step.trained
        if self._is_first:
            has_one_loss = len({log.has_stepped for log in self._logs}) < 2
            self._loss.recognise(step.losses, trained, targets, loss, step.scale, has_one_loss)
        self._predictions.add(self._recorder.step, trained)
        return self._loss.batch(step.losses, trained, targets)

    def _hand_over(self, result: StepResult) -> bool:
        meetings = self._meetings
        workers = meetings.sharing() if meetings else 1
        started, step, recorder = perf_counter(), self.step, self._recorder
        number = recorder.progress.step
        numbers, deferred, batch, capture = _NO_SCALARS, None, None, None
        try:
            found = self._numbers(result)
            if (deferred := self._deferrable(found)) is None:
                numbers = scalars.joined(found)
            self._mistakes.step_ended(number, self._reach.nodes)
            if deferred is not None:
                self._bad_steps.note_sound(number, deferred)
            else:
                capture = self._capture(workers)
                batch = self._read_batch(result.targets, found.get("loss"))
                self._bad_steps.keep_if_bad(number, step, numbers, capture, not meetings)
        except Exception as error:
            capture = None
            if not recorder.survives(error):
                self._sampler.is_on = False
                consequence = f"From step {number} on, only metrics are recorded"
                contain(error, consequence, recorder.store.warn)
                if meetings:
                    meetings.fail(f"capture failed with {describe(error)}")
        if self._reach.is_on:
            self._reach.end_step(is_lost=not step.is_reached)
        self._sampler.drop(step)
        is_first, self._is_first, self.step = self._is_first, False, OpenStep()
        for log in self._logs:
            log.begin_step()
        now = perf_counter()
        if capture is None:  # what a sample costs is the Recorder's to work out
            recorder.pacer.spent_on_step(now - started)
        seconds = now - (step.started or started)
        if deferred is not None:
            recorder.defer(deferred, seconds)
        else:
            done = Step(numbers, seconds, batch, capture, is_first)
            (meetings.record if meetings else recorder.stepped)(done)
        return capture is not None

    def _let_go(self) -> None:
        self._sampler.let_go(self.step)
        self._bad_steps.let_go()
        self._predictions.clear()
