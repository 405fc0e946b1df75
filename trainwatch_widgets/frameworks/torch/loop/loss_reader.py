"""Learns a loop's loss at its first step, and then gives the inputs and targets of each batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ....evidence.recognition import IGNORED
from ....protocols.model import Objective
from ....run.facts import REGRESSIONS
from .. import nests, objective
from ..data import split
from ..loss.graph import Reading
from ..loss.late import LateLosses, PassLoss
from ..loss.own_loss import OwnLoss, on_host
from ..loss.terms import Term
from ..model import TorchModel
from ..tensors import Number
from .calls import Entered

_ROUNDING = 0.02  # of a loss in bfloat16
_ROUGHLY = 0.25  # between two batches' losses, or with and without an auxiliary term


@dataclass(eq=False)
class PassLosses:
    """Those of one step's backward passes."""

    first: PassLoss | None = None
    last: PassLoss | None = None
    count: int = 0
    are_alike: bool = True

    def add(self, loss: PassLoss | None) -> None:
        first = self.first = self.first if self.count else loss
        self.last, self.count = loss, self.count + 1
        self.are_alike &= bool(
            loss and first and (loss is first or loss.reading.form == first.reading.form)
        )

    @property
    def are_one_loss(self) -> bool:
        """Several passes are parts of one loss only if each is divided by their number."""
        division = self.last and self.last.division
        return self.are_alike and self.count in (1, division and division.divisor)


class LossReader:
    def __init__(self, model: TorchModel) -> None:
        self._model, self._own = model, OwnLoss()
        self._late = LateLosses(lambda call: getattr(call, "prediction", None))
        self._is_new = True
        self._form: tuple[str, ...] | None = None  # of the loss whose graph holds the targets
        self.needs_predictions = True  # the values of the model's outputs

    def read(self, loss: object, is_sampled: bool) -> PassLoss | None:
        """Before the backward pass."""
        if type(loss) is not torch.Tensor and isinstance(loss, list | tuple) and len(loss) == 1:
            (loss,) = loss
        if type(loss) is not torch.Tensor or loss.grad_fn is None or loss.numel() != 1:
            return None
        return self._late.take(loss, is_sampled or self._is_new, self._is_new)

    def own_loss(
        self, losses: PassLosses, given: Number | None, ends_update: bool, is_own: bool
    ) -> Number | None:
        if is_own or given is None or losses.last is None or not losses.are_alike:
            return given
        return self._own.of(given, losses.last, losses.count, ends_update)

    def batch(self, losses: PassLosses, trained: Sequence[Entered], given: object) -> Any:
        """The inputs of the batch's first call, and the targets as the loss read them."""
        source = next((one for one in trained if one.inputs is not None), None)
        inputs, y = _as_given(source, given)
        reading = _reading_of(source, losses)
        if reading and reading.form == self._form and reading.main:
            return inputs, y if reading.main.is_derived and y is not None else reading.main.targets
        known = self._model.known_loss
        return inputs, known.aligned(y) if known else y

    def recognise(
        self,
        losses: PassLosses,
        trained: Sequence[Entered],
        given: object,
        loss: Number | None,
        loss_scale: Number | None,
        has_one_loss: bool,
    ) -> None:
        """At the first step. It waits for the device.

        The graph is asked first, then the loss's value, and last a fused head's `labels`.
        """
        self._is_new = self.needs_predictions = False
        source = next((one for one in trained if one.inputs is not None), None)
        y = _as_given(source, given)[1]
        reading = _reading_of(source, losses) if has_one_loss and losses.are_one_loss else None
        term = _as_own(reading.main, trained) if reading and reading.main else None
        if loss is None:
            return
        known = None
        if reading and term and _is_supervised(term):
            is_whole = not reading.has_others or reading.others_are_penalties
            if is_whole and not term.is_misused:
                scale = _scale(reading, term, loss, loss_scale, losses.count)
                known = _from_graph(reading, term, scale, y)
            # At its first step, an actor-critic's loss equals its critic's squared error.
            may_match = is_whole or term.family not in REGRESSIONS
            if may_match and (known is None or known.objective.scale is None):
                known = _by_value(trained, term.targets, loss) or known
            if known or (is_whole and term.is_misused):  # the core names the slip by its value
                self._form, self.needs_predictions = reading.form, term.is_derived and y is None
        known = known or _by_value(trained, y, loss)
        if known is None and reading and source is not None:
            known = _fused(reading, source, y, loss)
        self._model.known_loss = known


def _as_given(call: Entered | None, targets: object) -> tuple[Any, Any]:
    inputs = call.inputs if call else None
    if isinstance(inputs, dict):
        inputs, labels = split(inputs)
        targets = labels if targets is None else targets
    return inputs, targets if isinstance(targets, np.ndarray) else nests.only_tensors(targets)


def _reading_of(call: Entered | None, losses: PassLosses) -> Reading | None:
    """Of several batches in one step, the reading that goes with this call's inputs."""
    last = losses.last.reading if losses.last else None
    if last and last.main and last.main.output is call:
        return last
    return losses.first.reading if losses.first else None


def _as_own(term: Term, trained: Sequence[Entered]) -> Term:
    """A generator's loss reads its discriminator's output, which that one's Watch has marked."""
    call, modules = term.output, {id(one.node.module) for one in trained}
    if isinstance(call, Entered) and id(call.node.module) not in modules:
        return replace(term, output=None)
    return term


def _is_supervised(term: Term) -> bool:
    """A policy gradient is a cross-entropy with weights that are no mask. A regression on anything
    but an output, such as one action's value, has targets that say nothing of the model's."""
    if term.family != "sparse":
        return term.output is not None
    masks = [((w == 0) | (w == 1)).all().float() for w in term.path.weights]
    return all(on_host(*masks))


def _scale(
    reading: Reading, term: Term, loss: Number, loss_scale: Number | None, passes: int
) -> float | None:
    """What multiplies the term's mean in the recorded loss; None if that may vary."""
    if not term.is_exact or term.path.is_opaque:
        return None
    factor = 1.0 if loss_scale is None else loss_scale
    loss, root, share, factor = on_host(loss, reading.value, term.coefficient * term.count, factor)
    if not root or not math.isfinite(ratio := loss / root * share):
        return 1.0  # this batch has no loss to go by, as when none of its labels counts
    is_rough = passes > 1 or bool(reading.named)
    if math.isclose(ratio, 1, rel_tol=_ROUGHLY if is_rough else _ROUNDING):
        return 1.0
    divisor = reading.division.divisor if reading.division else 1
    is_same_loss = any(math.isclose(loss * factor, root * n, rel_tol=1e-3) for n in (1, divisor))
    return ratio if term.is_mean and is_same_loss and ratio > 0 else None


def _from_graph(
    reading: Reading, term: Term, scale: float | None, given: object
) -> objective.KnownLoss:
    call = term.output if isinstance(term.output, Entered) else None
    smoothing = 0.0
    if term.smoothing is not None and term.classes:
        (smoothing,) = on_host(-term.smoothing.coefficient * term.classes / term.coefficient)
    about = Objective(
        term.family,
        call.layer if call else "",
        term.from_logits,
        scale,
        term.ignored_class,
        is_inferred=not term.is_mean and not smoothing,
        # A compiled model's outputs come from another pass, whose dropout differs.
        may_have_penalty=reading.has_others and not (call and call.is_opaque),
        smoothing=smoothing if 0 < smoothing < 1 else 0.0,
        classes=term.classes,
    )
    known = objective.known_loss(about, term.class_axis, predicts_next=True)
    return known if _is_next(known, given, term.targets) else replace(known, predicts_next=False)


def _is_next(known: objective.KnownLoss, given: object, targets: torch.Tensor) -> bool:
    """Whether the loss moved the given labels by one place, as a causal language model's does."""
    if not isinstance(given, torch.Tensor) or given.shape != targets.shape or given.ndim < 2:
        return False
    given = given.to(targets.device)
    same = [(y == targets).all().float() for y in (known.aligned(given), given)]
    return on_host(*same) == [1, 0]


def _by_value(trained: Sequence[Entered], y: object, loss: Number) -> objective.KnownLoss | None:
    last = trained[-1] if trained else None
    if last is None or last.prediction is None:
        return None
    if (found := objective.recognise(last.prediction, y, torch.as_tensor(loss))) is None:
        return None
    about = replace(found.objective, output=last.layer, is_inferred=True, may_have_penalty=False)
    return replace(found, objective=about)


def _fused(reading: Reading, call: Entered, y: object, loss: Number) -> objective.KnownLoss | None:
    """A model that takes token `labels`, and whose loss is a mean of what one kernel made of them,
    has a cross-entropy fused with its head. There are no logits to check that against."""
    takes_labels = isinstance(call.inputs, dict) and "labels" in call.inputs
    if not takes_labels or not isinstance(y, torch.Tensor) or y.is_floating_point() or y.ndim != 2:
        return None
    if len(reading.fused) != 1 or reading.terms or reading.has_others:
        return None
    (path,) = reading.fused
    if path.is_opaque or any(weights.is_floating_point() for weights in path.weights):
        return None
    is_causal = not getattr(getattr(call.node.module, "config", None), "is_encoder_decoder", False)
    about = Objective("sparse", "", True, 1.0, IGNORED, may_have_penalty=False)
    known = objective.known_loss(about, -1, predicts_next=is_causal)
    if path.has_sum:
        count = (known.aligned(y) != IGNORED).sum()
        loss, root, coefficient, count = on_host(loss, reading.value, path.coefficient, count)
        if not root or not math.isclose(
            abs(loss / root * coefficient * count), 1, rel_tol=_ROUGHLY
        ):
            return replace(known, objective=replace(about, scale=None))
    return known
