"""Finds the step and the place where training stopped being finite."""

import math

import numpy as np

from ..data.structure import Nest, leaves
from ..diagnose.origin import locate
from ..diagnose.trend import finite_points
from ..protocols.isolation import CannotIsolate, restoring
from ..protocols.layout import Capture
from ..protocols.model import IsolatedPass
from ..record.context import ObserverContext
from ..record.observer import Training
from ..run import points, stats
from ..run.errors import attempt, log_failure
from ..run.facts import Origin
from . import rows
from .guard import Guard
from .recent_batches import fields
from .replay import Failure, TrainedSteps, replay, retrace
from .witness import failure_of


class NanSearch:
    """Follows one `fit` or loop, up to its first NaN or infinity."""

    def __init__(self, training: Training, context: ObserverContext) -> None:
        self._training, self._context, self._store = training, context, context.store
        self.guard = Guard(training.model, context, replays=training.replay is not None)
        self._most, self._next_look = 0.0, 0
        self._pass: IsolatedPass | None = None  # kept, since each new one is traced anew

    def sees_trouble(self) -> bool:
        """Whether the newest frame shows non-finite weights, which a finite loss can hide."""
        counts = self._store.tables["frames"].rows[-1].arrays["stats"][:, stats.NON_FINITE]
        if not (counts > 0).any():
            return False
        tensors = self._store.schema.tensors
        bad = np.flatnonzero(counts > 0).tolist()
        total = counts[[t for t in bad if tensors[t].kind in ("weight", "update")]].sum()
        # Only an increase counts: a weight may hold a mask of infinities.
        rose, self._most = total > self._most, max(total, self._most)
        return bool(rose) and self.ends_badly()

    def is_spoiled_by(self, step: int) -> bool:
        """Whether this step's bad gradient has reached the weights, and can be traced already.

        It can if the batch has a NaN, which some ReLUs hide from the loss, or if the step was kept.
        """
        if step < self._next_look:
            return False
        self._next_look = 2 * step  # checking waits for the device, and a step may zero its NaNs
        bad = self.guard.batches.first_bad(step, step, self._training.inside_fit)
        is_kept = self._training.witness is not None and step == self._context.step - 1
        return (bad is not None or is_kept) and self.ends_badly()

    def ends_badly(self) -> bool:
        return self.guard.has_stepped and bool(self.guard.spoiled())

    def find(self, step: int, loss: float) -> tuple[Origin, Nest]:
        """The origin as JSON, and its batch. Trouble was noticed at `step`, with this loss."""
        guard = self.guard
        origin: Origin = {"step": step, "source": "unknown", "layer": None, "exact": False}
        since = guard.checkpoint.step if guard.checkpoint else step - 1
        bad = guard.batches.first_bad(since, step, self._training.inside_fit)
        # A bad number in the data, just as the loss failed, is the origin whatever a replay finds.
        is_certain = bad is not None and bad.step == step and not math.isfinite(loss)
        failure = self._replay(step, loss, quietly=is_certain)
        if bad and (is_certain or failure is None or bad.step == failure.step):
            origin |= {"step": bad.step, "source": bad.source, "examples": bad.examples}
            origin["exact"] = True
        elif failure and (place := locate(failure.schema, failure.bad, failure.loss_is_bad)):
            source, layer = place
            origin = {"step": failure.step, "source": source, "layer": layer}
            origin["exact"] = failure.is_whole
        self._add_frames(failure, origin["step"])
        # With no origin, this is the batch on which the loss failed, if it did.
        is_known = origin["source"] != "unknown" or not math.isfinite(loss)
        batch = guard.batches.as_numpy(origin["step"]) if is_known else None
        origin |= {"kept": batch is not None, "spoiled": bool(guard.spoiled())}
        if origin["source"] == "input" and batch is not None:
            with attempt("Looking for a batch's rows"):
                origin["indices"] = self._in_users_data(batch, origin.get("examples", []))
        return origin, batch

    def _in_users_data(self, batch: Nest, examples: list[int]) -> list[int]:
        """Rows are matched by the first input, so only a NaN in that one tells them from twins."""
        given = fields(batch, self._training.inside_fit)
        if not self._context.is_on_training_thread:
            return []
        (indices,) = rows.indices_of([(given, None)])
        if indices is None or any(np.isfinite(leaves(given.x)[0][row]).all() for row in examples):
            return []
        return [int(indices[row]) for row in examples]

    def add_frame(self, step: int) -> Capture | None:
        """Give a recent step whose loss was finite a frame. Returns its Capture, if it is exact."""
        self._context.flush(wait=False)
        model, make_pass, capture = self._training.model, self._training.replay, None
        try:
            if make_pass is not None and self.guard.can_afford_replay:
                self._pass = self._pass or make_pass()
                recorded = TrainedSteps(self._by_step("learning_rate"), self._by_step("loss"))
                capture = retrace(model, self._pass, self.guard, recorded, step)
            shown = capture or self._after_the_fact(step)
            self._context.add_frame(step, self._epoch_of(step), shown)
        except Exception as error:
            self._context.request_frame()
            log_failure(f"Giving step {step} a frame", error)
        return capture

    def _after_the_fact(self, step: int) -> Capture:
        """The step's batch, run through the model as it is now."""
        model, batch = self._training.model, self.guard.batches.as_numpy(step)
        if self._context.memory.is_tight:
            raise CannotIsolate("a pass would copy more than the memory budget allows")
        if batch is None or not self.guard.variables:
            raise CannotIsolate("its batch is gone, or the model is spread over several devices")
        given = fields(batch, self._training.inside_fit)
        try:
            isolated, data = model.loss_pass(None, given.y is not None), given
        except ValueError:  # the model does not know its loss
            isolated, data = model.forward_pass(), given.x
        with restoring(isolated):
            capture = isolated.run(data).capture
        self._store.notice(
            "A spike's step could not be replayed, so its frame shows that batch in the model as "
            "it was just after the spike."
        )
        return capture

    def _replay(self, step: int, loss: float, quietly: bool) -> Failure | None:
        training, failure = self._training, None
        try:
            if training.replay is not None:
                if self.guard.checkpoint and not self.guard.can_rewind:
                    raise CannotIsolate("the memory budget has no room for a copy of the weights")
                recorded = TrainedSteps(self._by_step("learning_rate"), self._by_step("loss"))
                failure = replay(training.model, training.replay, self.guard, recorded, step)
            elif seen := training.witness and training.witness():
                failure = failure_of(seen, training.model.tensors, self._store)
        except Exception as error:
            reason = str(error).strip().splitlines()[:1] or [type(error).__name__]
            if not quietly:
                self._store.notice(f"The steps before the NaN could not be replayed: {reason[0]}.")
            log_failure("The replay", error)
            return None
        # If the replay's loss is not finite where training's was, it has not reproduced training.
        if failure and failure.loss_is_bad and (failure.step < step or math.isfinite(loss)):
            return None
        return failure

    def _by_step(self, metric: str) -> dict[int, float]:
        found = finite_points(self._store, "batches", metric)
        return dict(found[:, [points.STEP, points.VALUE]].tolist())

    def _add_frames(self, failure: Failure | None, first_bad: int) -> None:
        """The first bad step gets a frame from the replay, and the next one shows the damage."""
        for step, capture in failure.captures.items() if failure else ():
            self._context.add_frame(step, self._epoch_of(step), capture)
        self._context.request_frame(after=first_bad)

    def _epoch_of(self, step: int) -> int:
        """Epochs are recorded under their last step."""
        ended = [row for row in self._store.tables["epochs"].rows if row.step >= step]
        return ended[0].epoch if ended else self._context.epoch
