"""Keeps the batches whose loss stood out most, and gives a spike's step a frame."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from time import perf_counter

import numpy as np

from ..data.batch import Batch
from ..data.structure import Nest, leaves
from ..diagnose.spikes import Spike, SpikeDetector, is_large
from ..protocols.isolation import restoring
from ..protocols.layout import Capture
from ..protocols.tensors import Array
from ..record import budget
from ..record.context import ObserverContext
from ..record.observer import Observer, Training
from ..record.sample import Sample
from ..run import documents, samples
from ..run.errors import attempt
from ..run.facts import SpikeFact
from . import previews, rows
from .examination import predict_in_evaluation
from .facts import FactWriter
from .formulas import Formula
from .logits import logits_behind
from .notes import Evidence
from .predictions import PredictedBatch, Predictions
from .recent_batches import fields, on_host

MOST_BATCHES = 8
_MOST_SPIKES = 64
_ROUNDING = 0.02  # of a loss in bfloat16


class WorstBatch:
    """A batch whose loss stood out from those before it.

    Attributes:
        step: the step that trained on it.
        loss: that step's loss.
        batch: as NumPy arrays: `(x, y)` under `fit`, `(args, kwargs)` in a custom loop.
        sample_losses: one for each sample, without any penalty; None if they cannot be had.
        is_exact: whether those come from the step itself. If not, they come from the model as it
            is when they are first asked for.
        indices: the samples' rows in your arrays, once training has ended or the batch has made a
            spike; None if they were not found.
    """

    def __init__(
        self,
        step: int,
        loss: float,
        rise: float,
        nbytes: int,
        fetch: Callable[[], Nest],
        measure: Callable[[Nest], np.ndarray | None],
    ) -> None:
        self.step, self.loss = step, loss
        self.indices: np.ndarray | None = None
        self._is_exact, self._was_looked_for = False, False
        self._own: Callable[[], np.ndarray | None] | None = None  # scores the step's own output
        self._rise, self._nbytes, self._measure = rise, nbytes, measure
        self._fetch: Callable[[], Nest] | None = fetch  # it holds the library's own tensors
        self._losses: np.ndarray | None = None

    @property
    def batch(self) -> Nest:
        self._to_host()
        return self._batch

    def _to_host(self) -> None:
        if self._fetch is not None:
            self._batch, self._fetch = self._fetch(), None
        if (own := self._own) is not None:
            self._own = None
            with attempt("Scoring a step's own output"):
                self._set_exactly(own())

    def _set_exactly(self, losses: np.ndarray | None) -> None:
        if losses is not None:
            self._losses, self._is_exact = losses, True

    @property
    def is_exact(self) -> bool:
        self._to_host()
        return self._is_exact

    @property
    def sample_losses(self) -> np.ndarray | None:
        self._to_host()
        if self._losses is None:
            self._losses = self._measure(self.batch)
        return self._losses

    def __repr__(self) -> str:
        return f"<WorstBatch of step {self.step:,}, loss {self.loss:.4g}>"


class WorstBatches(Observer):
    """It is called before Evidence, whose checkpoint may then move past the step of a spike."""

    title = "Keeping the worst batches"

    def __init__(
        self, context: ObserverContext, evidence: Evidence, predictions: Predictions
    ) -> None:
        self._context, self._evidence, self._predictions = context, evidence, predictions
        self._facts = FactWriter(context.store)
        self._kept: list[WorstBatch] = []
        self._least_rise = -math.inf  # that a batch needs to be kept
        self._spiked: set[int] = set()
        self._unmeasured: WorstBatch | None = None  # a spike on a step that was sampled
        self._replays = context.allowance(budget.REPLAYS)

    def worst_first(self) -> list[WorstBatch]:
        return sorted(self._kept, key=lambda one: -one.loss)

    def on_begin(self, training: Training) -> None:
        self._training, self._detector = training, SpikeDetector()
        self._first_losses: list[float] = []
        self._first_step, self._highest_spike = self._context.step, 0.0

    def can_wait(self, step: int, loss: float) -> bool:
        """False if the step may be a spike, or its batch among the worst."""
        usual = self._detector.look_ahead(loss)
        return usual is not None and loss - usual <= self._least_rise and not loss > 2 * usual > 0

    def on_loss(self, step: int, loss: float) -> None:
        if not math.isfinite(loss) or loss == 0:
            return
        rise = loss - self._detector.usual if self._first_losses else 0.0
        if len(self._first_losses) < 3:  # so that one of them may be a spike
            self._first_losses.append(abs(loss))
        spike = self._detector.add(step, loss)
        kept = self._keep(step, loss, rise) if rise > self._least_rise else None
        if spike is not None:
            self._on_spike(spike, kept)

    def on_end(self) -> None:
        for one in self._kept:
            one._to_host()
        self._look_for_rows(self._kept)

    def on_memory_shortage(self) -> None:
        self._kept = [one for one in self._kept if one._fetch is None]

    def _keep(self, step: int, loss: float, rise: float) -> WorstBatch | None:
        recent, training = self._evidence.batches, self._training
        if recent is None or (batch := recent.to_keep(step)) is None:
            return None
        nbytes = sum(map(training.model.tensors.nbytes, leaves(batch)))
        fetch = partial(on_host, training.model.tensors, batch)
        new = WorstBatch(step, loss, rise, nbytes, fetch, partial(self._losses_now, training))
        if (output := training.predicted and training.predicted(step)) is not None:
            output, known = training.model.tensors.owned(output), self._predictions
            new._own = partial(_own_losses, new, training, output, known)
            new._nbytes += training.model.tensors.nbytes(output)
        kept = sorted([*self._kept, new], key=lambda one: -one._rise)
        room = self._context.memory.reserved("batches") // 2
        while len(kept) > MOST_BATCHES or (kept[1:] and sum(k._nbytes for k in kept) > room):
            self._least_rise = kept.pop()._rise
        self._kept = kept
        return new if new in kept else None

    def _on_spike(self, spike: Spike, kept: WorstBatch | None) -> None:
        reference = self._facts.known.get("chance") or float(np.median(self._first_losses))
        labels, spikes = self._facts.known.get("labels"), self._facts.known.get("spikes") or []
        if not is_large(spike, reference, labels) or len(spikes) >= _MOST_SPIKES:
            return
        fact = SpikeFact(step=spike.step, loss=spike.loss, usual=spike.usual, kept=kept is not None)
        self._facts.note(spikes=[*spikes, fact])
        self._spiked.add(spike.step)
        # What an early spike cost must not keep a far larger one from being looked at.
        is_record = spike.loss > 2 * self._highest_spike
        self._highest_spike = max(self._highest_spike, spike.loss)
        frames = self._context.store.tables["frames"].rows
        if frames and frames[-1].step == spike.step:
            self._unmeasured = kept
        elif self._replays.is_due or is_record:
            started = perf_counter()
            with self._context.one_off():
                if capture := self._evidence.add_frame(spike.step):
                    self._measure_exactly(kept, capture)
                self._show()
            self._replays.spent(perf_counter() - started)
        elif kept is not None and kept.is_exact:
            self._show()

    @property
    def wants_samples(self) -> bool:
        return self._unmeasured is not None

    def on_sample(self, sample: Sample) -> None:
        kept, self._unmeasured = self._unmeasured, None
        if kept is not None and kept.step == sample.step:
            self._measure_exactly(kept, sample.capture)
            self._show()

    def _measure_exactly(self, kept: WorstBatch | None, capture: Capture) -> None:
        formula, training = self._predictions.exact_formula, self._training
        if kept is None or formula is None or kept.is_exact:
            return
        batch, tensors = fields(kept.batch, training.inside_fit), training.model.tensors
        if not (found := self._predictions.send_for(tensors, capture, batch)):
            return
        head, arrays = found
        predicted = PredictedBatch.of(arrays.result(), head.channels_first)
        with np.errstate(all="ignore"):
            losses = None if formula.is_in_doubt(predicted.output) else predicted.losses(formula)
            # Where training itself clips the probabilities, the clipped losses are its own.
            most = kept.loss / (self._predictions.scale or 1)
            if losses is not None and formula.is_clipped(losses) and losses.mean() < 0.999 * most:
                clipped, losses = losses, None
                logits = logits_behind(predicted.output, formula, head, capture, tensors, batch.x)
                if logits is not None:
                    of_logits = replace(formula, from_logits=True)
                    true = replace(predicted, output=logits).losses(of_logits)
                    fits = true is not None and true.mean() <= (1 + _ROUNDING) * most
                    losses = true if fits else clipped
        kept._set_exactly(losses)

    def _losses_now(self, training: Training, given: Nest) -> np.ndarray | None:
        context, formula = self._context, self._predictions.exact_formula
        if context.is_active and not context.is_on_training_thread:
            return None  # the model is in use
        if context.is_active and context.memory.is_tight:
            return None  # the pass would copy every layer's output
        batch = fields(given, training.inside_fit)
        with attempt("Measuring the samples' losses"):
            if formula is not None:
                model = training.model
                predicted = predict_in_evaluation(model, model.forward_pass(), [batch])
                if predicted is None:
                    return None
                if (losses := _unclipped(predicted, formula)) is not None:
                    return losses
            return _one_by_one(training, batch)
        return None

    def _show(self) -> None:
        """Give widgets the worst samples of the batches that spiked."""
        spiked = [one for one in self.worst_first() if one.step in self._spiked]
        self._look_for_rows(spiked)
        with attempt("Previewing a batch"):  # data that cannot be shown is still kept
            samples.put(self._context.store, worst_batches=self.previews(spiked))

    def _look_for_rows(self, batches: list[WorstBatch]) -> None:
        """Once for each, and only from inside the user's call, whose variables hold the data."""
        new = [one for one in batches if not one._was_looked_for]
        if not new or not self._context.is_on_training_thread:
            return
        for one in new:
            one._was_looked_for = True
        with attempt("Looking for a batch's rows"):
            given = [
                (fields(one.batch, self._training.inside_fit), self._start_of(one)) for one in new
            ]
            for one, indices in zip(new, rows.indices_of(given), strict=True):
                one.indices = indices

    def _start_of(self, batch: WorstBatch) -> int | None:
        """The batch's first row, if each epoch takes the rows in order."""
        ends = [row.step + 1 for row in self._context.store.tables["epochs"].rows]
        first = max([self._first_step, *(end for end in ends if end <= batch.step)])
        size = (self._facts.known.get("labels") or {}).get("batch_size")
        return size and (batch.step - first) * size

    def previews(self, batches: list[WorstBatch]) -> list[documents.BatchPreview]:
        return [
            previews.of(
                one.step,
                one.loss,
                fields(one.batch, self._training.inside_fit),
                one.sample_losses,
                one.indices,
            )
            for one in batches
        ]


def _own_losses(
    kept: WorstBatch, training: Training, output: Array, known: Predictions
) -> np.ndarray | None:
    """None unless the losses account for the step's, apart from a penalty."""
    formula, batch = known.exact_formula, fields(kept.batch, training.inside_fit)
    if formula is None or not isinstance(batch.y, np.ndarray):
        return None
    arrays = [training.model.tensors.to_numpy(output), batch.y]
    found = [_unclipped(PredictedBatch.of(arrays, is_first), formula) for is_first in (False, True)]
    most = (1 + _ROUNDING) * kept.loss / (known.scale or 1)
    return max((x for x in found if x is not None and x.mean() <= most), key=np.mean, default=None)


def _unclipped(predicted: PredictedBatch, formula: Formula) -> np.ndarray | None:
    with np.errstate(all="ignore"):
        losses = None if formula.is_in_doubt(predicted.output) else predicted.losses(formula)
    return None if losses is None or formula.is_clipped(losses) else losses


def _one_by_one(training: Training, batch: Batch) -> np.ndarray:
    """For a loss that we do not know: the model's own, on each sample alone."""
    isolated, losses = training.model.loss_pass(None, batch.y is not None), []
    for row in range(batch.size):
        with restoring(isolated):
            loss = isolated.run(batch.cut(row, row + 1)).loss
        losses.append(training.model.tensors.to_numpy(loss))
    return np.array(losses, np.float64)
