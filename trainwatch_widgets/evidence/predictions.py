"""Compares the model's predictions with the targets, on steps that are sampled anyway."""

from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from ..data.batch import Batch
from ..protocols.layout import Capture, Output
from ..protocols.tensors import Tensors
from ..record import budget
from ..record.context import ObserverContext
from ..record.observer import Observer, Training
from ..record.sample import Sample
from ..reduce.digest import Digest
from ..reduce.transfer import fetch_later
from ..run.facts import LossFact, Prediction, Slip
from .facts import FactWriter, appended
from .formulas import Formula, agreement
from .recent_batches import fields
from .recognition import Candidate, recognise_on_host
from .targets import TargetReader, only_tensor

_MOST_VALUES = 1 << 20  # of one batch's output
_MOST_KEPT, _MOST_TRIES = 24, 12  # predictions in the facts, and steps to recognise the loss on
_APART, _APART_OF_FIRST = 0.1, 0.02  # of this loss and the first: a wider gap refutes a formula
_ROUNDING = 1e-3  # of the loss


@dataclass(frozen=True, eq=False)
class PredictedBatch:
    """A batch's output, with classes on its last axis, and its targets and weights."""

    output: np.ndarray
    y: np.ndarray
    weights: np.ndarray | None

    @classmethod
    def of(cls, arrays: list[np.ndarray], channels_first: bool) -> "PredictedBatch":
        output, y, *weights = (np.array(array, np.float64) for array in arrays)
        if channels_first and output.ndim > 2:
            y = np.moveaxis(y, 1, -1) if y.shape == output.shape else y
            output = np.moveaxis(output, 1, -1)
        return cls(output, y, weights[0] if weights else None)

    def losses(self, formula: Formula) -> np.ndarray | None:
        losses = formula.losses(self.output, self.y)
        if losses is None or self.weights is None:
            return losses
        return losses * self.weights.ravel() if self.weights.size == len(losses) else None


class Predictions(Observer):
    """Notes the facts `loss`, `labels`, `chance` and `predictions`."""

    title = "Comparing predictions with targets"

    def __init__(self, context: ObserverContext) -> None:
        self.formula: Formula | None = None  # as it applies to the model's output
        self.scale: float | None = None
        self._context, self._facts = context, FactWriter(context.store)
        self._next_step, self._allowance = 0, context.allowance(budget.PREDICTIONS)

    @property
    def exact_formula(self) -> Formula | None:
        """None unless it gives the very values that training minimises."""
        return None if self.scale is None or not self.reads_output else self.formula

    @property
    def reads_output(self) -> bool:
        """False if the targets are not for the model's output, as under a contrastive loss."""
        return not (loss := self._facts.known.get("loss")) or loss["output"] != ""

    def on_begin(self, training: Training) -> None:
        self._training, self._first_step = training, self._context.step
        self._is_new = True  # until its first step, which may build the model
        self._targets = TargetReader(training.model.tensors, self._first_step)
        self._sent: deque[tuple[int, float, Output, Future[list[np.ndarray]]]] = deque()
        self._candidate: Candidate | None = None
        self._tries, self._first_loss, self._is_inferred = 0, 0.0, True
        self._may_have_penalty = False

    def can_wait(self, step: int, loss: float) -> bool:
        return step < self._targets.next_step

    def on_step(self, step: int, batch: object) -> None:
        if self._is_new:
            self._describe_loss(step)
        if step >= self._targets.next_step and batch is not None:
            self._targets.read(step, fields(batch, self._training.inside_fit))
            self._describe_targets(growth=1.9)

    def _describe_loss(self, step: int) -> None:
        self._is_new, self.formula, self.scale, loss = False, None, None, None
        if objective := self._training.model.objective() if self._training.inside_fit else None:
            self.formula = Formula.of(objective)
            self._may_have_penalty = objective.may_have_penalty
            self.scale, self._is_inferred = objective.scale, objective.is_inferred
            loss = _loss_fact(self.formula, objective.output, step)
        self._facts.note(loss=loss, chance=None, labels=None)

    def _describe_targets(self, growth: float) -> None:
        if self._targets.has_news(growth):
            self._note_targets()

    def _note_targets(self) -> None:
        with np.errstate(all="ignore"):
            labels, chance = self._targets.describe(self.formula, self.scale)
        self._facts.note(labels=labels, chance=chance)

    @property
    def wants_samples(self) -> bool:
        return self._context.step > self._next_step or self._allowance.is_due

    def on_sample(self, sample: Sample) -> None:
        with self._allowance.spending():
            batch = fields(sample.batch, self._training.inside_fit)
            if found := self.send_for(sample.tensors, sample.capture, batch):
                self._sent.append((sample.step, sample.loss, *found))
            self._receive(wait=False)
        self._next_step = max(2 * sample.step, sample.step + 1)

    def send_for(
        self, tensors: Tensors, capture: Capture, batch: Batch
    ) -> "tuple[Output, Future[list[np.ndarray]]] | None":
        """The model's output in a Capture, and the arrays for `PredictedBatch.of`."""
        name = loss["output"] if (loss := self._facts.known.get("loss")) else None
        output = capture.layout.last_output(name)
        if output is None or len(output.pieces) != 1:
            return None
        if name is None and not self._context.records_all_layers:
            return None  # the last layer that is watched need not be the model's last
        piece, y = output.pieces[0], only_tensor(tensors, batch.y)
        if isinstance(values := capture.tensors[piece.values], Digest):
            return None
        if piece.mask is not None and len(values.shape) > 2:
            # The loss leaves padding out, and our targets have it, unless as an ignored class.
            if self.scale is not None and self.formula and self.formula.ignored_class is None:
                self.scale = None
                self._note_targets()
            return None
        if y is None or not 0 < prod(values.shape) <= _MOST_VALUES or not len(values.shape):
            return None
        weights = only_tensor(tensors, batch.sample_weight)
        parts = [part for part in (values, y, weights) if part is not None]
        return output, fetch_later(tensors, parts)

    def on_epoch_end(self, epoch: int, logs: Mapping[str, float]) -> None:
        self._receive(wait=False)
        self._describe_targets(growth=1.25)

    def on_end(self) -> None:
        self._receive(wait=True)
        self._describe_targets(growth=1)

    def _receive(self, wait: bool) -> None:
        while self._sent and (wait or self._sent[0][-1].done()):
            step, loss, output, arrays = self._sent.popleft()
            predicted = PredictedBatch.of(arrays.result(), output.channels_first)
            if np.isfinite(loss) and np.isfinite(predicted.output).all():
                with np.errstate(all="ignore"):
                    self._compare(step, loss, output, predicted)

    def _compare(self, step: int, loss: float, output: Output, predicted: PredictedBatch) -> None:
        values = predicted.output
        # On a fresh model, an adapter may have taken one loss for another, or missed a misuse.
        if self._is_inferred and self._tries < _MOST_TRIES:
            self._tries += 1
            match, earlier = recognise_on_host(values, predicted.y, loss), self._candidate
            found = match.candidate if match and match.is_certain else None
            self._candidate = found or earlier
            if found and found == earlier:  # a single match may be a coincidence
                self.formula, self.scale, self._tries = found.formula, 1.0, _MOST_TRIES
                fact = _loss_fact(found.formula, output.layer, self._first_step, found.slip)
                self._facts.note(loss=fact)
                self._note_targets()
        self._first_loss = self._first_loss or abs(loss)
        is_pending = self._candidate is not None and self._tries < _MOST_TRIES
        if self._is_inferred and not is_pending and self._is_refuted(loss, predicted):
            self.scale, self._tries = None, _MOST_TRIES
            self._note_targets()
        entry = Prediction(
            step=step,
            shape=list(values.shape),
            target_shape=list(predicted.y.shape),
            rms=np.sqrt((values**2).mean()),
            penalty=self._penalty(loss, predicted),
        )
        if (known := self._facts.known).get("chance") is None:
            entry["agreement"] = self.agreement(predicted)
        self._facts.note(predictions=appended(known.get("predictions", []), entry, _MOST_KEPT))

    def agreement(self, predicted: PredictedBatch) -> list[float] | None:
        labels = self._facts.known.get("labels") or {}
        classes = int(labels["high"]) + 1 if labels.get("whole") else 0
        return agreement(predicted.output, predicted.y, classes)

    @property
    def _has_slip(self) -> bool:
        return bool((loss := self._facts.known.get("loss")) and loss.get("slip"))

    def _is_refuted(self, loss: float, predicted: PredictedBatch) -> bool:
        """Whether the loss no longer agrees with the formula that matched it at first."""
        if self.formula is None or self.scale is None or self._has_slip:
            return False
        losses = predicted.losses(self.formula)
        if losses is None or self.formula.is_clipped(losses):
            return False
        gap = loss - self.scale * losses.mean()
        counts = (self._facts.known.get("labels") or {}).get("counts") or [0, 1]
        if gap > 0 and min(counts) > max(counts) / 2:
            return False  # even classes are not weighted, so this is label smoothing or a penalty
        return abs(gap) > _APART * abs(loss) + _APART_OF_FIRST * self._first_loss

    def _penalty(self, loss: float, predicted: PredictedBatch) -> float | None:
        """What the loss holds besides the error on the targets."""
        if self.formula is None or self.scale is None or self._has_slip:
            return None
        if not self._may_have_penalty:
            return 0.0
        formulas = [self.formula]
        if self.formula.from_logits and predicted.output.min() >= 0 and predicted.output.max() <= 1:
            # Keras finds the logits behind a softmax, whatever its loss was told.
            formulas.append(replace(self.formula, from_logits=False))
        gaps = []
        for formula in formulas:
            losses = predicted.losses(formula)
            if (
                losses is None
                or formula.is_in_doubt(predicted.output)
                or formula.is_clipped(losses)
            ):
                continue
            gaps.append(loss - self.scale * losses.mean())
        least = min((gap for gap in gaps if gap > -_ROUNDING * abs(loss)), default=None)
        return 0.0 if least is not None and least <= _ROUNDING * abs(loss) else least


def _loss_fact(
    formula: Formula, output: str | None, step: int, slip: Slip | None = None
) -> LossFact:
    family, from_logits = formula.family, formula.from_logits
    return LossFact(step=step, output=output, family=family, from_logits=from_logits, slip=slip)
