"""Runs the audit while a model trains, and notes each check's outcome as a fact."""

import math
from collections import deque
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from ...data.batch import Batch
from ...data.structure import leaves
from ...diagnose.trend import all_points
from ...protocols.audit import Subject
from ...protocols.isolation import CannotIsolate
from ...record.context import ObserverContext
from ...record.observer import Observer, Training
from ...run import points
from ...run.errors import attempt
from ...run.facts import CheckFact
from ..facts import FactWriter
from ..recent_batches import fields, spaced
from ..validation_data import some_of
from . import evaluations, masking, overlap, passes, repeats, rounding, target_leak, tokens
from .evaluations import Evaluations
from .glimpses import Coming, Glimpse, send_for
from .outcome import failed, passed, skipped
from .sources import Sources

_EVERY_STEP_UNTIL, _GAP = 256, 0.02  # after that, this share of the steps so far is skipped
_FIRST_BATCHES = 32  # in which labels and targets are checked
_SECOND_TRY, _LOOP_UPDATES = 8, 3  # updates
_MOST_VALIDATIONS, _MOST_VALIDATION_ROWS = 3, 4096

_LOOP = "loop_mistake"
_NO_VALIDATION = "No validation metric was reported."


class _Sent(NamedTuple):
    step: int
    epoch: int
    coming: Coming
    is_on_purpose: bool
    phase: int


class Audit(Observer):
    title = "The audit"

    def __init__(
        self, context: ObserverContext, makes_passes: bool, on_failure: Callable[[], None]
    ) -> None:
        self._context, self._facts = context, FactWriter(context.store)
        self._on_failure, self._makes_passes = on_failure, makes_passes
        self._outcomes: dict[str, CheckFact] = {}
        self._tries, self._passes, self._axis = 2 if makes_passes else 0, 0, 0

    def on_begin(self, training: Training) -> None:
        model, known = training.model, self._facts.known.get("audit") or []
        self._training, self._auditable = training, model.auditable
        self._first_step = self._context.step
        self._next_read: float = self._first_step
        self._outcomes = {outcome["kind"]: outcome for outcome in known}
        self._sent: deque[_Sent] = deque()
        self._first: list[Glimpse] | None = []  # until the targets have been checked
        self._previous: object = None
        self._newest: tuple[int, object] = -1, None
        self._has_had_nan = False
        self._masking = masking.Masking(self._auditable.end_tokens)
        self._repeats, self._overlap, self._sources = (
            repeats.Repeats(),
            overlap.Overlap(),
            Sources(),
        )
        self._rounding = rounding.Rounding(self._auditable, model.tensors)
        self._evaluations = Evaluations(self._auditable, model.tensors)
        self._auditable.on_call = self._evaluations.on_call
        self._validations, self._has_epochs = 0, False
        self._calls = 0
        self._phase = 0  # counts epochs and rollouts, after each of which the data may well change
        self._validation: object = None
        self._has_kept = self._awaits_loop = True
        self._auditable.keep_next_step(True)
        self._note(skipped(overlap.KIND, _NO_VALIDATION), self._rounding.outcome)
        if not self._makes_passes:
            self._note(*(skipped(kind, "audit=False turns it off.") for kind in passes.KINDS))

    def before_sample(self, step: int) -> None:
        if self._tries == 1 and self._updates(step) >= _SECOND_TRY and not self._awaits_loop:
            self._has_kept = True
            self._auditable.keep_next_step(True)

    def can_wait(self, step: int, loss: float) -> bool:
        if self._evaluations.without_gradients or self._has_kept or self._awaits_loop:
            return False
        if step >= self._next_read or step - self._first_step < _FIRST_BATCHES or self._sent:
            return False
        self._evaluations.clear()
        return self._rounding.is_over or self._updates(step) < self._rounding.next_update

    def on_step(self, step: int, batch: object) -> None:
        if self._evaluations.without_gradients:
            self._after_calls(step)
        self._newest = step, batch
        if step - self._first_step < _FIRST_BATCHES:
            self._count_calls(step)
        if self._has_kept:
            self._run_passes(step, batch)
        if step >= self._next_read and batch is not None:
            self._send(step, fields(batch, self._training.inside_fit))
        self._evaluations.clear()
        if self._sent:
            self._receive(wait=False)
        update = self._updates(step)
        if update >= self._rounding.next_update:
            self._read_weights(update)
        if self._rounding.receive(wait=False):
            self._note(self._rounding.outcome)
        if self._awaits_loop and update >= _LOOP_UPDATES:
            self._check_loop()

    def on_loss(self, step: int, loss: float) -> None:
        """A mean over no labels is NaN, so the first NaN's batch is looked at, if it is at hand."""
        if math.isnan(loss) and not self._has_had_nan:
            self._has_had_nan, (newest, batch) = True, self._newest
            given = fields(batch, self._training.inside_fit) if step == newest else Batch(None)
            coming = send_for(self._training.model.tensors, given, self._axis)
            if coming and masking.is_empty(coming.glimpse, self._ignored_class()):
                self._facts.note(empty_steps=sorted({*self._masking.empty_steps, step}))

    def on_epoch_end(self, epoch: int, logs: Mapping[str, float]) -> None:
        self._has_epochs, self._phase = True, self._phase + 1
        if any(name.startswith("val_") for name in logs):
            if (mode := self._evaluations.mode()) and self._dropout_allows(mode):
                self._note(mode)
            self._check_validation()
        elif self._has_validated(self._context.step):
            self._check_validation()
        self._evaluations.clear()

    def on_end(self) -> None:
        self._auditable.on_call = None
        self._auditable.keep_next_step(False)
        self._receive(wait=True)
        self._judge_batches(is_final=True)
        if self._rounding.receive(wait=True):
            self._note(self._rounding.outcome)
        is_whole = self._context.store.info["status"] in ("finished", "stopped")
        if is_whole and self._context.is_on_training_thread:
            if self._validation is not None and self._makes_passes:
                self._compare(self._read_validation(is_end=True), is_certain=True)
            elif self._has_validated(self._context.step):
                self._check_validation()
        self._evaluations.clear()
        self._first = self._previous = self._validation = None
        self._newest = -1, None

    def _updates(self, step: int) -> int:
        return (step - self._first_step) // max(self._facts.known.get("accumulation") or 1, 1)

    def _count_calls(self, step: int) -> None:
        self._calls += self._evaluations.calls
        if (done := step + 1 - self._first_step) in (_FIRST_BATCHES // 4, _FIRST_BATCHES):
            self._facts.note(calls_per_step=self._calls / done)

    def _ignored_class(self) -> int | None:
        objective = self._training.model.objective()
        return objective.ignored_class if objective else None

    def _run_passes(self, step: int, batch: object) -> None:
        self._has_kept = False
        if self._tries:
            given = fields(batch, self._training.inside_fit)

            def subject() -> Subject:
                if self._context.memory.shortages:
                    raise CannotIsolate("memory has run out")
                return self._auditable.subject(*given)

            room = self._context.memory.room("step")
            with self._context.one_off():
                done = passes.PassChecks(subject, self._training.model.tensors, room, self._passes)
            self._tries, self._passes = self._tries - 1 if done.is_inert else 0, done.passes
            if step == self._first_step:
                self._axis = self._evaluations.batch_axis = done.batch_axis
            self._note(*done.outcomes.values())
        self._auditable.keep_next_step(False)
        self._facts.note(planned_rate=self._auditable.planned_rate)

    def _send(self, step: int, batch: Batch) -> None:
        done = step + 1 - self._first_step
        self._next_read = step + 1 if done < _EVERY_STEP_UNTIL else spaced(step, done * _GAP)
        is_early = done <= _EVERY_STEP_UNTIL
        coming = send_for(self._training.model.tensors, batch, self._axis, 256 if is_early else 64)
        if coming is None:
            self._next_read = math.inf
            return
        lead, previous = next(iter(leaves(batch.x))), self._previous
        self._previous = lead if done < _EVERY_STEP_UNTIL else None
        is_on_purpose = lead is previous or self._evaluations.without_gradients > 0
        self._sent.append(_Sent(step, self._context.epoch, coming, is_on_purpose, self._phase))

    def _receive(self, wait: bool) -> None:
        while self._sent and (wait or self._sent[0].coming.arrays.done()):
            step, epoch, coming, is_on_purpose, phase = self._sent.popleft()
            batch, done = coming.glimpse, step + 1 - self._first_step
            if done <= _FIRST_BATCHES:
                self._masking.add(step, batch, self._ignored_class())
            if self._first is not None:
                self._first.append(batch)
            if done <= _EVERY_STEP_UNTIL:
                self._overlap.add(batch, epoch)
                self._repeats.add(batch.fingerprint, epoch, is_on_purpose)
            if self._sources.switch is None:
                self._sources.add(step, phase, batch)
                if self._sources.switch is not None:
                    self._facts.note(switch=self._sources.switch)
            if done <= _EVERY_STEP_UNTIL and (done & (done - 1) == 0 or done == 3):
                self._judge_batches(is_final=False)

    def _judge_batches(self, is_final: bool) -> None:
        has_epochs = self._has_epochs or self._context.store.info.get("steps_per_epoch") is not None
        self._note(self._masking.outcome(is_final=False), self._repeats.outcome(has_epochs))
        if self._masking.empty_steps and not self._has_had_nan:
            self._facts.note(empty_steps=self._masking.empty_steps)
        if (endings := self._masking.endings) != self._facts.known.get("endings"):
            self._facts.note(endings=endings)
        if self._sources.compared:
            self._note(
                passed("ordered_data", "The batches do not change from one source to another.")
            )
        if (first := self._first) is not None:
            rows = sum(len(batch.x) for batch in first)
            if is_final or rows >= target_leak.ENOUGH_ROWS or len(first) >= _FIRST_BATCHES:
                self._first = None
                self._note(target_leak.check(first))
                if (share := tokens.commonest_share(first)) is not None:
                    self._facts.note(commonest_token=share)

    def _read_weights(self, update: int) -> None:
        try:
            self._rounding.read(update, self._curve)
        except CannotIsolate as reason:
            self._rounding.give_up(f"It could not run, since {reason}.")
        if self._rounding.is_over:
            self._note(self._rounding.outcome)

    def _curve(self, name: str) -> np.ndarray:
        self._context.flush(wait=False)
        return all_points(self._context.store, "batches", name)[:, points.VALUE]

    def _check_loop(self) -> None:
        self._awaits_loop = False
        for cause, names, source in self._auditable.loop_faults()[:1]:
            more = f" and {len(names) - 1} more" if names[1:] else ""
            proof = f"The weights of {names[0]}{more} are trainable and in use, but do not move."
            self._note({**failed(_LOOP, cause, proof, layers=names), "source": source})
        self._note(passed(_LOOP, "Every trainable weight in use can be trained."))

    def _after_calls(self, step: int) -> None:
        """The loop has called the model without gradients, and no epoch has ended since."""
        if self._has_validated(step):
            self._check_validation()  # a trainer's, in the middle of an epoch
        else:
            self._phase += 1

    def _has_validated(self, step: int) -> bool:
        """Whether a trainer has evaluated and reported since the last step, ending no epoch."""
        rows = (
            self._context.store.tables["epochs"].rows[-2:]
            if self._evaluations.has_evaluated
            else []
        )
        return any(r.step >= step - 1 and any(n.startswith("val_") for n in r.arrays) for r in rows)

    def _dropout_allows(self, mode: CheckFact) -> bool:
        """Both halves of `random_evaluation` have to pass."""
        known = self._outcomes.get(evaluations.KIND)
        return mode["outcome"] == "failed" or (known is not None and known["outcome"] == "passed")

    def _check_validation(self) -> None:
        if self._validations >= _MOST_VALIDATIONS:
            return
        self._validations += 1
        self._receive(wait=True)  # the framework has just waited for the device, for its metrics
        if samples := self._evaluations.samples():
            self._compare(samples, is_certain=not self._training.own_step)
            self._evaluations.reads_samples = self._validations < _MOST_VALIDATIONS
        elif not self._evaluations.has_seen_calls and self._training.validation is not None:
            self._validations, self._validation = _MOST_VALIDATIONS, self._training.validation()
            if samples := self._read_validation(is_end=False):
                self._validation = None
            self._compare(samples, is_certain=True)

    def _read_validation(self, is_end: bool) -> list[Glimpse]:
        with self._context.one_off(), attempt("Reading the validation data"):
            if (found := some_of(self._validation, self._training, is_end)) is not None:
                tensors, batch = self._training.model.tensors, Batch(found[0].x)
                coming = send_for(tensors, batch, 0, _MOST_VALIDATION_ROWS)
                return [coming.glimpse] if coming else []
        return []

    def _compare(self, samples: list[Glimpse], is_certain: bool) -> None:
        self._note(self._overlap.outcome(samples, is_certain))

    def _note(self, *outcomes: CheckFact) -> None:
        """A failure is kept for the rest of the run, and a skip replaces only another skip."""
        before, has_failed = dict(self._outcomes), False
        for outcome in outcomes:
            known = self._outcomes.get(outcome["kind"], {"outcome": "skipped"})["outcome"]
            if known == "skipped" or (known == "passed" and outcome["outcome"] != "skipped"):
                self._outcomes[outcome["kind"]] = outcome
                if outcome["outcome"] == "failed":
                    outcome["step"], has_failed = self._first_step, True
        if self._outcomes != before:
            self._facts.note(audit=list(self._outcomes.values()))
        if has_failed:
            self._on_failure()
