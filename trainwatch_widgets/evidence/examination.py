"""Evaluates a model whose run seems to be in trouble. A run that goes well pays for none of this.

It runs the model as in evaluation, on the newest training batches and on validation data, and notes
the facts `examinations` and `validation`.
"""

import math
from collections.abc import Iterable, Mapping
from functools import partial
from operator import mul

import numpy as np

from ..data.batch import Batch
from ..data.structure import Nest, each, leaves
from ..diagnose.history import History
from ..protocols.isolation import restoring
from ..protocols.model import IsolatedPass, Model, Passed
from ..record import budget
from ..record.context import ObserverContext
from ..record.observer import Observer, Training
from ..reduce.transfer import fetch
from ..run.errors import attempt
from ..run.facts import ExaminationFact, Moments, Scores
from .facts import FactWriter, appended
from .formulas import Formula
from .notes import Evidence
from .predictions import PredictedBatch, Predictions
from .recent_batches import fields
from .targets import only_tensor, summary
from .validation_data import some_of

_MOST_SAMPLES, _MOST_BATCHES, _MOST_VALUES = 1024, 32, 1 << 21
_FEW_SAMPLES = 128  # enough to tell whether moving statistics are stale
_MOST_SEARCHED, _RARE = 256, 0.04  # batches in which to look for classes with under this share
_MOST_CLASSES = 100
_LATE = 0.8  # the share of the steps after which training counts as late
_YOUNG = 500  # updates, after which moving averages at a momentum of 0.99 have caught up
_MOST_KEPT = 8  # examinations in the facts
_APART, _GAP = 1.25, 0.1  # a validation loss over so many times training's, plus this of guessing
# The loss over guessing: above which a run is failing, or rare classes may be neglected, and below
# which it has learned enough for stale statistics to show.
_FAILING, _MEDIOCRE, _LEARNED = 0.85, 0.5, 0.8
_STRAIGHT = 1e-3  # of the scores' change: a smaller bend is rounding
_NEXT, _NEXT_AT_THE_END = 1.5, 1.1  # how much the step must have grown since the last time


class Examination(Observer):
    title = "Examining the model"

    def __init__(
        self, context: ObserverContext, evidence: Evidence, predictions: Predictions
    ) -> None:
        self._context, self._evidence, self._predictions = context, evidence, predictions
        self._facts = FactWriter(context.store)
        self._pass: IsolatedPass | None = None
        self._examined_at = self._considered_at = 0
        self._allowance = context.allowance(budget.EXAMINATION)

    def on_begin(self, training: Training) -> None:
        self._training = training
        self._val_loss: float | None = None
        self._given: object = None  # the validation data
        self._validation: Batch | None = None
        self._has_read = False

    def on_epoch_end(self, epoch: int, logs: Mapping[str, float]) -> None:
        self._val_loss = logs.get("val_loss")
        if self._val_loss is not None and self._given is None and self._training.validation:
            self._given = self._training.validation()
        step = self._context.step
        is_nan = self._val_loss is not None and not math.isfinite(self._val_loss)
        is_due = step >= _NEXT * self._considered_at and self._allowance.is_due
        if is_due or (is_nan and not self._has_read):
            self._considered_at = step
            with self._allowance.spending():
                self._consider(is_end=False)

    def on_end(self) -> None:
        is_whole = self._context.store.info["status"] in ("finished", "stopped")
        is_due = self._context.step >= _NEXT_AT_THE_END * self._examined_at
        if is_whole and is_due and self._context.is_on_training_thread:
            self._consider(is_end=True)
        self._given = self._validation = self._pass = None

    def _consider(self, is_end: bool) -> None:
        self._context.flush(wait=False)
        history = History(self._context.run, 4)
        now, val_loss = history.standing, self._val_loss
        gap = _GAP * (now.chance if now.chance > 0 else abs(now.opening))
        is_apart = val_loss is not None and not val_loss < _APART * now.loss + gap
        is_young = now.updates < _YOUNG and now.level < _LEARNED
        counts = [n for n in history.labels.get("counts", ()) if n]
        is_uneven = bool(counts) and min(counts) < max(counts) / 2 and now.level > _MEDIOCRE
        is_failing = now.level > _FAILING if now.chance > 0 else now.follows_targets is False
        # If this fails the rules do without, and say nothing that needs it.
        with attempt("Examining the model"), np.errstate(all="ignore"):
            if is_apart and self._validation is None:
                self._has_read = True
                self._read_validation(is_end)
            if not now.is_mature or "origin" in history.facts:
                return
            may_be_linear = now.level > _MEDIOCRE and bool(history.graph.stack_without_activation)
            if is_apart or is_uneven or is_failing or may_be_linear:
                self._examine(now.step, _MOST_SAMPLES, is_apart, is_uneven, may_be_linear)
            elif is_young and is_end and val_loss is None and history.layers_with_moving_statistics:
                self._examine(now.step, _FEW_SAMPLES, False, False, False)

    def _read_validation(self, is_end: bool) -> None:
        if (found := some_of(self._given, self._training, is_end)) is None:
            return
        self._validation, is_fair = found
        x, y, _ = self._validation
        bad = [
            name
            for name, part in zip(("inputs", "targets", "weights"), self._validation, strict=True)
            if not all(np.isfinite(array).all() for array in _of_kind(part, "f"))
        ]
        inputs = labels = None
        # Pixels that nobody has rescaled are still whole numbers.
        if len(arrays := _of_kind(x, "fiu")) == 1 and not bad:
            inputs = Moments(mean=arrays[0].mean(dtype=float), std=arrays[0].std(dtype=float))
        if len(leaves(y)) == 1 and is_fair and not bad:
            labels = summary(np.asarray(leaves(y)[0], np.float64), self._predictions.formula)
        self._facts.note(validation={"inputs": inputs, "labels": labels, "bad": bad})

    def _examine(
        self, step: int, samples: int, with_validation: bool, is_uneven: bool, may_be_linear: bool
    ) -> None:
        self._examined_at, recent = step, self._evidence.batches
        # With no state to be had, the model is spread over workers, who would wait for each other.
        if recent is None or not self._predictions.reads_output or not self._training.model.state():
            return
        inside_fit = self._training.inside_fit
        by_step = {at: fields(batch, inside_fit) for at, batch in recent.fair()[:_MOST_SEARCHED]}
        if not by_step:
            return
        size = max(batch.size for batch in [*by_step.values()][:2])
        by_step = {at: b for at, b in by_step.items() if b.size == size}  # others would be traced
        picked = self._rare_first([*by_step.values()]) if is_uneven else None
        # Their loss is held against that of late training, and the data may drift.
        since = min(max(by_step) - _MOST_SEARCHED, _LATE * step)
        batches = [batch for at, batch in by_step.items() if at >= since]
        count = min(-(-samples // size), _MOST_BATCHES)
        if (trained := self._scores((picked or batches)[:count])) is None:
            return
        if picked:  # these batches are not representative
            trained["loss"] = None
        if may_be_linear:
            trained["is_linear"] = self._is_linear(batches[0])
        entry = ExaminationFact(step=step, training=trained)
        if with_validation and (whole := self._validation) is not None:
            starts = range(0, max(whole.size - size + 1, 1), size)[:count]
            entry["validation"] = self._scores([whole.cut(at, at + size) for at in starts])
        earlier = self._facts.known.get("examinations", [])
        self._facts.note(examinations=appended(earlier, entry, _MOST_KEPT))

    def _rare_first(self, batches: list[Batch]) -> list[Batch] | None:
        """None unless some classes are so rare that the newest batches would hold too few."""
        formula, tensors = self._predictions.formula, self._training.model.tensors
        counts = np.array((self._facts.known.get("labels") or {})["counts"])
        rare = np.flatnonzero(counts < _RARE * counts.sum())
        if formula is None or not 0 < counts[rare].sum() < _RARE * counts.sum():
            return None
        targets = fetch(tensors, [only_tensor(tensors, batch.y) for batch in batches])
        labels = [formula.labels(np.asarray(y, float)) for y in targets]
        found = [0 if some is None else np.isin(some, rare).sum() for some in labels]
        return [batches[i] for i in np.argsort(found, kind="stable")[::-1]]

    def _is_linear(self, batch: Batch) -> bool:
        """Whether the scores for x, 0 and -2x lie on a line, as those inputs do."""
        tensors, formula = self._training.model.tensors, self._predictions.formula
        x = only_tensor(tensors, batch.x)
        if x is None or formula is None or "float" not in tensors.dtype(x):
            return False
        scores = []
        for factor in (1, 0, -2):
            scaled = batch._replace(x=each(partial(mul, factor), batch.x))
            if (predicted := self._predict([scaled])) is None:
                return False
            scores.append(formula.logits(predicted.output))
        given, at_zero, opposite = scores
        bend = abs((2 * given + opposite) / 3 - at_zero).max()
        return bool(bend < _STRAIGHT * abs(given - opposite).max())

    def _predict(self, batches: list[Batch]) -> PredictedBatch | None:
        model = self._training.model
        self._pass = self._pass or model.forward_pass()
        return predict_in_evaluation(model, _Accounted(self._pass, self._context), batches)

    def _scores(self, batches: list[Batch]) -> Scores | None:
        predictions = self._predictions
        if (predicted := self._predict(batches)) is None:
            return None
        if predictions.formula is None or predictions.scale is None:
            return _varied(predicted, None) | {"agreement": predictions.agreement(predicted)}
        return _scored(predicted, predictions.formula, predictions.scale)


class _Accounted:
    """A pass whose tracing counts as start-up, as a frame's does. The budget pays for the rest."""

    def __init__(self, isolated: IsolatedPass, context: ObserverContext) -> None:
        self._isolated, self._context = isolated, context

    def restore(self) -> None:
        self._isolated.restore()

    @property
    def traces(self) -> int:
        return self._isolated.traces

    def run(self, data: Nest) -> Passed:
        clock = self._context.clock
        started, traces = clock(), self.traces
        passed = self._isolated.run(data)
        if self.traces > traces:
            self._context.add_start_up(clock() - started)
        return passed


def predict_in_evaluation(
    model: Model, isolated: IsolatedPass, batches: Iterable[Batch]
) -> PredictedBatch | None:
    """The model's predictions as in evaluation. It is left as it was."""
    found: list[PredictedBatch] = []
    tensors, samples, values = model.tensors, 0, 0
    with restoring(isolated):
        for batch in batches:
            passed = isolated.run(batch.x)
            parts = [only_tensor(tensors, part) for part in (passed.prediction, *batch[1:])]
            if parts[0] is None or parts[1] is None:
                break
            first = any(output.channels_first for output in passed.capture.layout.outputs[-1:])
            found.append(
                PredictedBatch.of(fetch(tensors, [p for p in parts if p is not None]), first)
            )
            samples, values = samples + batch.size, values + found[-1].output.size
            if samples >= _MOST_SAMPLES or values >= _MOST_VALUES:
                break
    found = [one for one in found if one.output.shape[1:] == found[0].output.shape[1:]]
    if not found:
        return None
    weights = [one.weights for one in found if one.weights is not None]
    return PredictedBatch(
        np.concatenate([one.output for one in found]),
        np.concatenate([one.y for one in found]),
        np.concatenate(weights) if len(weights) == len(found) else None,
    )


def _of_kind(nest: Nest, kinds: str) -> list[np.ndarray]:
    return [a for a in leaves(nest) if isinstance(a, np.ndarray) and a.dtype.kind in kinds]


def _varied(predicted: PredictedBatch, formula: Formula | None) -> Scores:
    is_entropy = formula is not None and formula.from_logits is not None
    shown = formula.probabilities(predicted.output) if formula and is_entropy else predicted.output
    return {
        "samples": len(shown),
        "loss": None,
        "spread": np.sqrt(shown.var(0).mean()),
        "target_spread": None if is_entropy else np.sqrt(predicted.y.var(0).mean()),
    }


def _scored(predicted: PredictedBatch, formula: Formula, scale: float) -> Scores:
    output, y, losses = predicted.output, predicted.y, predicted.losses(formula)
    found = _varied(predicted, formula)
    if losses is not None and not formula.is_in_doubt(output):
        found["loss"] = scale * losses.mean()
    labels, guessed = formula.labels(y), formula.classes(output)
    if labels is not None and len(labels) == len(guessed):
        size = max(labels.max(), guessed.max()) + 1
        if size <= _MOST_CLASSES:
            table = np.bincount(labels * size + guessed, minlength=size**2).reshape(size, size)
            found |= {"counts": table.sum(1).tolist(), "predicted": table.sum(0).tolist()}
            found["right"] = table.trace()
            # What would be right if each predicted class stood for its commonest label.
            found["right_if_renamed"] = table.max(0).sum()
    return found
