"""How the optional parts of a Watch (diagnosis, monitors, the file) follow training."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ..protocols.loop import LoopReport
from ..protocols.model import IsolatedPass, Model
from ..protocols.step import BadStep
from ..protocols.tensors import Array
from ..run import Run
from .sample import Sample


@dataclass(frozen=True)
class Training:
    """One `fit` call or custom loop, as its adapter describes it."""

    run: Run
    model: Model
    inside_fit: bool  # then a batch is (x, y, ...); a custom loop's is (args, kwargs)
    own_step: bool = True  # the user wrote the training step
    # Makes a pass that trains on one batch, as `on_step` got it; None where that is not safe.
    replay: Callable[[], IsolatedPass] | None = None
    # Takes off the model whatever is still attached. It may be called twice, and on any thread.
    release: Callable[[], None] | None = None
    # Drops every tensor that the adapter keeps, when memory has run out or the run has ended.
    let_go: Callable[[], None] | None = None
    # Gives the validation data as (x, y, sample_weight), or None, while training runs.
    validation: Callable[[], object] | None = None
    # Without `replay`: gives the first step that was not finite, if the adapter could keep it.
    witness: Callable[[], BadStep | None] | None = None
    # Without `replay`: gives the model's output on a recent step, if the adapter still has it.
    predicted: Callable[[int], Array | None] | None = None
    updates_done: int | None = None  # by the trainer's count, if it prints that in place of steps
    # Gives what was seen of a hand-written loop so far. It is called after every step.
    report: Callable[[], LoopReport] | None = None
    # Whether the model is as its initialisers left it, where its first frame cannot tell.
    is_fresh: Callable[[], bool] | None = None


class Observer:
    """Hooks that run on the training thread, between steps.

    Their time counts against the Watch's budget. One that raises is turned off with a warning.
    """

    title = "An observer"  # names it in that warning
    budgeted = True  # False: its time shows in the overhead, but puts off no frame
    guarded = True  # False: its errors reach the user

    @property
    def wants_samples(self) -> bool:
        """Asked at each sampled step: `on_sample` is called only if this is true."""
        return False

    @property
    def needs_whole_tensors(self) -> bool:
        """True has a sampled step copy every tensor, also past the memory budget."""
        return False

    def check(self, training: Training) -> None:
        """Before each `fit` or loop. Raise here, and only here, if the user's input is invalid."""

    def on_begin(self, training: Training) -> None:
        """Before the first step, once every observer's `check` has passed."""

    def wants_step(self, step: int) -> bool:
        """Asked before every step, so it must take microseconds. True has the step sampled.

        That alone makes no frame.
        """
        return False

    def before_sample(self, step: int) -> None:
        """Just before a step that is sampled."""

    def can_wait(self, step: int, loss: float) -> bool:
        """Asked after an unsampled step whose scalars are all finite, so it must take microseconds.

        If all observers can, the step is deferred: it gets no `on_step`, and its `on_loss` comes
        later, with those of its neighbours. If you override `on_step`, override this too.
        """
        return False

    def on_step(self, step: int, batch: object) -> None:
        """After each step that is not deferred. It must be quick, and not wait for the device."""

    def on_loss(self, step: int, loss: float) -> None:
        """Each step's own loss, in order; 0.0 if it shows none.

        From a device or a deferred step, it comes late.
        """

    def on_bad_gradient(self, step: int) -> None:
        """After `on_loss`, if the step's gradient was not finite and no loss scale explains it."""

    def on_sample(self, sample: Sample) -> None:
        """After a sampled step, with its raw tensors."""

    def on_frame(self, step: int) -> None:
        """After a frame was added to the Run."""

    def on_epoch_end(self, epoch: int, logs: Mapping[str, float]) -> None:
        """After the epoch's metrics were added to the Run."""

    def on_memory_shortage(self) -> None:
        """Memory has run out, maybe in mid-step. Drop every tensor that is kept."""

    def on_publish(self) -> None:
        """Before the Run's listeners are told to catch up: a few times a second at most."""

    def on_end(self) -> None:
        """After the last step, also of an interrupted run. The Run's status is already set.

        After an unreported crash, this comes on another thread, and must leave the model alone.
        """
