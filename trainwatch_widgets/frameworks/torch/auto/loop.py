"""A Loop that works out for itself what a script would tell it with `step` and `end_epoch`."""

import functools
import operator
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from ....run.errors import contain_errors
from .. import private
from ..capture.taps import Call
from ..loop.follower import Loop
from ..loop.step import OpenStep, StepResult
from .evaluation import Evaluation, scalars_in
from .feed import DataPass, LoaderFeed
from .optimizers import now

_MOST_PARTS = 4  # backward passes that can make up one step's loss
_EVALUATING: Any = object()  # the token of a call without gradients
_VALIDATION = "val_loss is the mean of the losses that the script computed with gradients off."


@dataclass(eq=False)
class Scene:
    """What all the loops of a process share."""

    stop_training: Callable[[], None]  # it raises
    on_change: Callable[[], None]  # a loop has begun to train, or has ended
    feed: LoaderFeed = field(default_factory=LoaderFeed)
    loops: list["FoundLoop"] = field(default_factory=list)  # those that are open
    backward: int = 0  # when the newest call of `backward` began
    scaler: Any = None  # that has scaled its loss
    steps: int = 0  # of all loops


@dataclass(eq=False)
class _BackwardPass:
    backward: int
    loss: torch.Tensor | None
    is_shared: bool  # it also reached another model that is being trained
    is_claimed: bool = False  # and that model's optimizer has stepped since


class FoundLoop(Loop):
    """A step ends when its optimizers have stepped, or else when the next batch begins."""

    scene: Scene
    end_epoch_with: Callable[[dict[str, float]], None]
    has_trained = False

    def join(self, scene: Scene, end_epoch_with: Callable[[dict[str, float]], None]) -> None:
        self.scene, self.end_epoch_with = scene, end_epoch_with
        self.last_used = self.steps_of_scene = 0
        self.evaluation = Evaluation(self.model, scene.feed)
        self._seen: list[_BackwardPass] = []  # those of the open step
        self._data: DataPass | None = None  # the newest pass over the training data
        self._step_ended = self._evaluated = self._epoch_steps = 0
        self._is_evaluating = self.is_adversary = self._has_own_passes = False

    def begin_inside(self, optimizers: list[Any]) -> None:
        """These are evaluating a closure, and began their step before we could hook them."""
        self.last_used = now()
        for log in self._logs:
            if any(one is log.optimizer for one in optimizers):
                log.expect_closure()

    @property
    def rivals(self) -> list["FoundLoop"]:
        """The other models that have been used since this one's last step."""
        return [x for x in self.scene.loops if x is not self and x.last_used > self._step_ended]

    def enter(self, call: Call) -> Any:
        calls = self.step.calls
        if (calls and calls.depth) or not self.is_on_training_thread or private.is_in_backward():
            return super().enter(call)
        try:
            if not torch.is_grad_enabled():
                return self._enter_evaluation(call)
            self.last_used = now()
            self._before_batch(call)
        except Exception as error:
            self._recorder.contain(error)
        return super().enter(call)

    def leave(self, token: Any, output: object) -> None:
        if token is _EVALUATING:
            self._is_evaluating = False
            self.guarded(self.evaluation.model_returned)(output)
            return
        super().leave(token, output)
        if not self.has_trained and token[1].is_outermost:
            self.evaluation.gives_loss = sum(x.requires_grad for x in scalars_in(output)) == 1

    def pass_begins(self) -> None:
        self.evaluation.stop_waiting()
        if self._is_foreign:  # and the calls that it went through may be used again
            self._passes.abandon(self.step)
            self._forget_passes(self.step)
        elif self._seen and (self._has_updated() or not self.step.trained):
            self.end_batch()
        if self.scene.scaler is not None:
            self._passes.use_scaler(self.scene.scaler)
        super().pass_begins()

    def pass_ended(self, started: float) -> None:
        super().pass_ended(started)
        step, scene = self.step, self.scene
        self.last_used = now()
        if step.losses.count > len(self._seen):  # it was `backward`, not `torch.autograd.grad`
            loss = step.losses.last.value if step.losses.last else None
            if loss is not None and step.scale is not None:
                loss = loss / step.scale
            shared = [
                x for other in scene.loops for x in other._seen if x.backward == scene.backward
            ]
            for one in shared:
                one.is_shared = True
            self._seen.append(_BackwardPass(scene.backward, loss, bool(shared)))
            if scene.feed.fetched > self._evaluated and scene.feed.latest is not None:
                self._data = self._data or scene.feed.latest
        if not self.has_trained:
            self.has_trained = True
            scene.on_change()

    def after_optimizer_step(self) -> None:
        """One of this loop's own optimizers has stepped."""
        for other in self.scene.loops:
            for one in other._seen[-1:] if other is not self and self._seen else ():
                one.is_claimed |= one.backward == self._seen[-1].backward
        if all(log.has_stepped for log in self._logs):
            self.end_batch(is_after_update=True)

    def end_batch(self, may_stop: bool = True, is_after_update: bool = False) -> None:
        recorder = self._recorder
        if may_stop and recorder.is_stopping:  # the other models have had their last step
            self.drop_step()
            self.scene.stop_training()
        seen, self._seen = self._seen, []
        own = [one for one in seen if not one.is_claimed] or seen
        self._has_own_passes |= any(not one.is_shared for one in seen)
        losses = [one.loss for one in own if one.loss is not None]
        loss = functools.reduce(operator.add, losses).reshape(()) if losses else None
        rivals, self.has_trained = self.rivals, True
        with nullcontext() if is_after_update else private.outside_forward():
            self.end_step(StepResult(loss))
            self.hand_over_waiting_step()
        self._step_ended = self.last_used = now()
        self._epoch_steps += 1
        self.scene.steps = self.steps_of_scene = self.scene.steps + 1
        if may_stop and recorder.is_stopping and all(x._recorder.is_stopping for x in rivals):
            self.scene.stop_training()

    def flush(self) -> None:
        """Record the open step and epoch, as no more may follow."""
        with contain_errors("The last step could not be recorded", self._recorder.store.warn):
            # Its peers may be gone, or may not have come this far.
            is_whole = self._recorder.workers is None and not self._recorder.is_stopping
            if self._seen and is_whole and not self._is_foreign:
                self.end_batch(may_stop=False)
            self.drop_step()
            self._close_epoch(is_over=self._data is not None)

    def release(self) -> None:
        super().release()
        if "scene" in vars(self) and self in self.scene.loops:
            self.evaluation.stop_waiting()
            self._seen, self._is_evaluating = [], False
            self.scene.loops.remove(self)
            self.scene.on_change()

    def _enter_evaluation(self, call: Call) -> object:
        if self._is_evaluating or call.node not in self._reach.outermost:
            return super().enter(call)
        self.evaluation.stop_waiting()
        if self._seen and self._has_updated() and not self._is_foreign:
            self.end_batch()
        self.last_used = now()
        if not call.node.module.training:
            self._evaluated = self.last_used
        super().enter(call)
        self._is_evaluating = True
        return _EVALUATING

    def _before_batch(self, call: Call) -> None:
        self.evaluation.stop_waiting()
        if self._passes.is_searching:
            return
        if self._is_foreign:
            self.drop_step()
        elif self._has_updated() or (self._seen and not self._has_more_parts()):
            self.end_batch()
        if self._seen or not self._epoch_steps:
            return
        feed, data = self.scene.feed, self._data
        is_fed = feed.latest is not None and feed.fetched > self._evaluated
        if data is not None and is_fed and feed.latest != data:
            assert feed.latest is not None
            # Validation with gradients left on also comes from another pass.
            if call.node.module.training or feed.latest.dataset == data.dataset:
                self._close_epoch(is_over=True)
                self._data = feed.latest
        else:
            self._close_epoch(is_over=False)

    def _has_more_parts(self) -> bool:
        """A discriminator often has one pass for real samples and one for fakes. In any other
        model, a new call before the update means that gradients are accumulated."""
        last = self.step.losses.last
        if (last and last.division) or self.scene.feed.fetched > self._seen[-1].backward:
            return False
        return len(self._seen) < _MOST_PARTS and bool(self.rivals) and not self._seen[-1].is_shared

    @property
    def _is_foreign(self) -> bool:
        """Whether the step holds only another model's passes, as a discriminator's does after the
        generator's update."""
        if not self._seen or self.has_unrecorded_update:
            return False
        is_usual = self.is_adversary and self._has_own_passes
        return all(one.is_claimed or (one.is_shared and is_usual) for one in self._seen)

    def drop_step(self) -> None:
        self._sampler.drop(self.step)
        self.step = OpenStep(self.step.is_sampled)
        self._forget_passes(self.step)

    def _forget_passes(self, step: OpenStep) -> None:
        fresh = OpenStep()
        step.losses, step.passes, step.has_loss_pass = fresh.losses, 0, False
        step.scaler_round = None
        self.is_adversary |= any(one.is_claimed for one in self._seen)
        self._seen = []
        for log in self._logs:
            log.begin_step()

    def _close_epoch(self, is_over: bool) -> None:
        """With no DataLoader to go by, each validation ends an epoch."""
        recorder, data = self._recorder, self._data
        loss = self.evaluation.take_loss(data.dataset if data else None)
        if not self._epoch_steps or (loss is None and not is_over):
            return
        logs = {} if loss is None else {"val_loss": loss}
        if logs:
            recorder.store.notice(_VALIDATION)
        if is_over or data is None:
            self._epoch_steps = 0
            with private.outside_forward():
                self.end_epoch_with(logs)
        elif (mean := recorder.take_mean_loss()) is not None:
            recorder.store.add_metrics("epochs", recorder.step - 1, {"loss": mean, **logs})
