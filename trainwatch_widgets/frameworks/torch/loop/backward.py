"""Follows a step's backward passes, and takes the norm of the gradient that they leave."""

import math
import threading
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, Protocol

import torch

from .. import private
from ..loss.late import PassLoss
from ..model import TorchModel
from ..structure import tree
from ..tensors import TENSORS, Number
from .calls import Entered
from .loss_reader import LossReader
from .optimizers import OptimizerLog, gradient_norm, part_of_norm, unscaled_norm
from .step import OpenStep


class Owner(Protocol):
    """The Loop's side."""

    step: OpenStep

    @property
    def is_on_training_thread(self) -> bool: ...

    def guarded(self, hook: Callable[..., Any]) -> Callable[..., None]: ...
    def pass_begins(self) -> None: ...
    def pass_ended(self, started: float) -> None: ...
    def worked_since(self, started: float) -> None: ...


class BackwardPasses:
    """A call of `backward` is the loss's pass. One of `torch.autograd.grad` is a side pass, as for
    a gradient penalty or an adversarial example, and counts only in a step that has no other.

    Either belongs to the step once a gradient reaches one of our hooks.
    """

    def __init__(
        self,
        owner: Owner,
        model: TorchModel,
        logs: Sequence[OptimizerLog],
        reader: LossReader,
        scaler: Any,
    ) -> None:
        self._owner, self._model, self._logs, self._reader = owner, model, logs, reader
        self.use_scaler(scaler or next(filter(None, model.scalers), None))
        self._distributors = tree.distributors(model.by_name.values())
        self._caller: int | None = None  # the thread that is inside `backward`
        self._loss: PassLoss | None = None
        self.backward_called = owner.guarded(self._called)
        self.backward_returned = owner.guarded(self._returned)
        self.output_reached = owner.guarded(self._output_reached)
        self.weight_reached = owner.guarded(self._weight_reached)
        self._clipping_measured = owner.guarded(self._measured)
        self._side_pass_ended = owner.guarded(self._ended)

    def use_scaler(self, scaler: Any) -> None:
        self._scaler = scaler if scaler is not None and scaler.is_enabled() else None

    @property
    def is_searching(self) -> bool:
        """Whether an optimizer such as L-BFGS is trying other weights than the step's own."""
        return any(log.is_searching for log in self._logs)

    def has_skipped_update(self, step: OpenStep) -> bool:
        """Whether the GradScaler has been updated since the step's backward pass."""
        earlier = step.scaler_round
        return earlier is not None and earlier is not private.round_of(self._scaler)

    def norm(self, step: OpenStep) -> Number | None:
        """Of the whole gradient as the last pass left it: unscaled, and before any clipping."""
        if self._model.engine is not None:
            has_stepped = any(log.has_stepped for log in self._logs)
            return self._model.engine.gradient_norm() if has_stepped else None
        if step.is_local:
            return None
        for log in self._logs:
            log.settle_norm()
        if norms := self._norms(step):
            return unscaled_norm(norms, step.scale)
        given = [log.given_norm for log in self._logs if log.given_norm is not None]
        return unscaled_norm(given, None) if given and self._scaler is None else None

    def is_finite(self) -> bool:
        """Whether the step's gradient is, as far as that is known. It waits for a device."""
        return all(map(math.isfinite, self._norms(self._owner.step)))

    def total_norm(self, measure: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Stands in for the part of `clip_grad_norm_` that measures the gradients."""
        norm = measure(*args, **kwargs)
        if not torch.compiler.is_compiling():
            self._clipping_measured(args, norm)
        return norm

    def _measured(self, args: tuple[Any, ...], norm: torch.Tensor) -> None:
        if len(args) < 2 or not isinstance(args[0], list) or not self._owner.is_on_training_thread:
            return
        is_at_hand = type(norm) is torch.Tensor and not (TENSORS.is_on_device(norm) or norm.is_meta)
        for log in self._logs:
            log.clips(args[0], norm.item() if is_at_hand and args[1] == 2 else None)

    def abandon(self, step: OpenStep) -> None:
        """After a pass that raised. The loop may try the batch again."""
        step.is_in_pass = False
        if step.calls is not None:
            step.calls.forget_gradients()

    def _norms(self, step: OpenStep) -> list[Number]:
        return [n for n in (*(log.norm for log in self._logs), step.norm) if n is not None]

    def _called(self, loss: object) -> None:
        step = self._owner.step
        # A reentrant checkpoint calls `backward` again, in the middle of a pass.
        if not self._owner.is_on_training_thread or self.is_searching or private.is_in_backward():
            return
        started = perf_counter()
        self._caller = threading.get_ident()
        self._loss = self._reader.read(loss, step.sampled is not None)
        self._owner.worked_since(started)
        if step.passes and not step.has_loss_pass and step.result is None:
            # A loss on a derivative may reach the weights without passing any of our hooks.
            self.abandon(step)
            self._begin(loss if isinstance(loss, torch.Tensor) else torch.empty(0))

    def _returned(self, has_failed: bool) -> None:
        if self._caller != threading.get_ident() or private.is_in_backward():
            return
        step, loss, self._caller, self._loss = self._owner.step, self._loss, None, None
        if step.is_in_pass and has_failed:
            self.abandon(step)
        elif step.is_in_pass:
            step.has_loss_pass = True
            step.losses.add(loss)
            if step.sampled and step.sampled.reads_averages and self._model.engine is None:
                step.sampled.take_averages(lambda weight: (weight.grad, None))
            self._take_norms(step)

    def _output_reached(self, entered: Entered, place: int, gradient: torch.Tensor | None) -> None:
        if self._begin(gradient):
            entered.is_reached = self._owner.step.is_reached = True
            if entered.rerun is not None:
                entered.rerun.take(place, gradient)

    def _weight_reached(self, weight: torch.Tensor, gradient: torch.Tensor | None) -> None:
        sampled = self._owner.step.sampled if self._begin(gradient) else None
        if sampled is not None and not (sampled.reads_averages and self._caller is not None):
            sampled.take_gradient(weight, gradient)

    def _begin(self, gradient: torch.Tensor | None) -> bool:
        """Begin the pass at its first gradient. False if it is no part of the step."""
        step, is_side_pass = self._owner.step, self._caller is None
        if step.is_in_pass or gradient is None:
            return gradient is not None
        if self.is_searching or (is_side_pass and step.has_loss_pass and step.result is None):
            return False
        self._owner.pass_begins()
        step = self._owner.step  # one that was waiting for the optimizer is over now
        step.is_in_pass = True
        step.is_local = any(not one.require_backward_grad_sync for one in self._distributors)
        if is_side_pass:
            private.after_backward(self._side_pass_ended)
        if self._scaler is not None:
            step.scale = self._scaler.scale(torch.ones((), device=gradient.device))
            step.scaler_round = private.round_of(self._scaler)
        return True

    def _take_norms(self, step: OpenStep) -> None:
        started = perf_counter()
        for log in self._logs if self._model.engine is None else ():
            if not log.is_done and step.is_sharded:
                log.norm = part_of_norm(log.parameters)
            elif not log.is_done:
                log.take_norm(may_leave=step.sampled is None and step.scale is None)
        if not self._logs:
            norm_of = part_of_norm if step.is_sharded else gradient_norm
            step.norm = norm_of(p for n in self._model.networks for p in n.parameters())
        self._ended(started)

    def _ended(self, started: float | None = None) -> None:
        step = self._owner.step
        step.is_in_pass, step.passes = False, step.passes + 1
        self._owner.pass_ended(started or perf_counter())
