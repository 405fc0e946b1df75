"""Notes the facts about the loop, NaNs and duplicate units, and keeps what a replay needs."""

from collections.abc import Callable

from ..data.structure import Nest
from ..protocols.layout import Capture
from ..protocols.loop import LoopReport
from ..record.context import ObserverContext
from ..record.observer import Observer, Training
from ..record.sample import Sample
from ..run.errors import contain_errors
from ..run.facts import MistakeFact
from .duplicates import distinct_units
from .facts import FactWriter
from .nan_search import NanSearch
from .recent_batches import SPACING, RecentBatches

_LEAP = 10  # a loss this many times the highest so far gets a frame


class Evidence(Observer):
    title = "Gathering evidence for findings"

    def __init__(self, context: ObserverContext, on_origin: Callable[[bool], None]) -> None:
        """`on_origin` is told of a NaN, and of whether its place is known."""
        self.bad_batch: Nest = None
        self._context, self._store, self._on_origin = context, context.store, on_origin
        self._search: NanSearch | None = None
        self._facts = FactWriter(context.store)
        self._suspects: list[str] | None = None  # kernels with duplicate units; None at first
        self._loop_report: Callable[[], LoopReport] | None = None
        self._next_count = 0
        self._highest_loss = 0.0

    def on_begin(self, training: Training) -> None:
        self._facts.note(accumulation=training.model.accumulation, own_step=training.own_step)
        self._search, self._loop_report, self._reported = None, training.report, LoopReport()
        self._replays = training.replay is not None  # a replay needs every step's batch
        if training.is_fresh is not None and not self._context.step:
            with contain_errors("Whether the model is pretrained is not known", self._store.warn):
                self._facts.note(untrained=training.is_fresh())
        if not self._facts.known.get("origin"):
            with contain_errors("A NaN cannot be traced to its origin here", self._store.warn):
                self._search = NanSearch(training, self._context)

    def before_sample(self, step: int) -> None:
        if self._search is not None:
            self._search.guard.before_sample(step)

    def can_wait(self, step: int, loss: float) -> bool:
        """With a finite loss and gradient, the batch has done no harm that must be traced."""
        is_news = self._loop_report is not None and self._loop_report() is not self._reported
        is_due = self._replays or is_news or step % SPACING == 0
        return not (is_due or loss > _LEAP * self._highest_loss > 0)

    def on_step(self, step: int, batch: object) -> None:
        if self._search is not None:
            self._search.guard.on_step(step, batch)
        self._note_loop()

    def _note_loop(self) -> None:
        if self._loop_report is None or (report := self._loop_report()) is self._reported:
            return
        if len(report.mistakes) > len(self._reported.mistakes) and self._context.paces_itself:
            # It takes two frames to show that some weights do not move.
            self._context.request_frame(after=self._context.step - 1)
        self._reported = report
        mistakes = [
            MistakeFact(
                name=one.name,
                step=one.step,
                layers=list(one.layers),
                optimizer=one.optimizer,
                cleared=one.cleared,
            )
            for one in report.mistakes
        ]
        self._facts.note(loop=mistakes, one_loss=report.one_loss)
        if report.accumulation is not None:
            self._facts.note(accumulation=report.accumulation)

    @property
    def batches(self) -> RecentBatches | None:
        """None once there has been a NaN."""
        return self._search.guard.batches if self._search else None

    def add_frame(self, step: int) -> Capture | None:
        """Give a recent step a frame. Returns its Capture, if a replay retraced that very step."""
        return self._search.add_frame(step) if self._search else None

    def on_loss(self, step: int, loss: float) -> None:
        if self._search is not None and not self._search.guard.on_loss(step, loss):
            self._find_origin(step, loss)
        elif loss > self._highest_loss:
            if loss > _LEAP * self._highest_loss > 0 and self._context.paces_itself:
                self._context.request_frame()
            self._highest_loss = loss

    def on_bad_gradient(self, step: int) -> None:
        if self._search is not None and self._search.is_spoiled_by(step):
            self._find_origin(step)

    def on_frame(self, step: int) -> None:
        if self._search is not None and self._search.sees_trouble():
            self._find_origin(step)

    def on_memory_shortage(self) -> None:
        if self._search is not None:
            self._search.guard.let_go()

    def on_end(self) -> None:
        self._note_loop()
        self._loop_report = None
        # On another thread, the model may be training again already.
        is_ours = self._context.is_on_training_thread
        if self._search is not None and is_ours and self._search.ends_badly():
            self._find_origin(self._context.step - 1)
        self._search = None  # it holds batches and a copy of the weights

    def _find_origin(self, step: int, loss: float = 0.0) -> None:
        search, self._search = self._search, None
        assert search is not None
        self._context.flush(wait=False)
        with self._context.one_off():
            origin, self.bad_batch = search.find(step, loss)
        self._facts.note(origin=origin)
        self._on_origin(origin["source"] != "unknown")

    @property
    def wants_samples(self) -> bool:
        return self._suspects != [] and self._context.step >= self._next_count

    def on_sample(self, sample: Sample) -> None:
        kernels = {
            weight.name: (values, weight.unit_axis)
            for weight in sample.capture.layout.weights
            if weight.unit_axis is not None and weight.trained
            if self._suspects is None or weight.name in self._suspects
            if (values := sample.newest(weight.name)) is not None
        }
        counts = dict(
            zip(kernels, distinct_units(sample.tensors, [*kernels.values()]), strict=True)
        )
        self._suspects = [name for name, (distinct, count) in counts.items() if distinct < count]
        self._next_count = max(2 * sample.step, 16)
        checks = self._facts.known.get("duplicates") or []
        if (self._suspects or checks) and not self._facts.known.get("origin"):
            found = {sample.layer_of[name]: list(counts[name]) for name in self._suspects}
            self._facts.note(duplicates=[*checks, {"step": sample.step, "layers": found}])
