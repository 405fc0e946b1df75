"""What an observer may ask of the Recorder."""

from contextlib import AbstractContextManager
from typing import Protocol

from ..protocols.layout import Capture
from ..run import Run
from ..run.store import Store
from .budget import Allowance, Work
from .memory import MemoryBudget


class ObserverContext(Protocol):
    run: Run
    store: Store
    memory: MemoryBudget
    is_active: bool  # training has begun, and not ended
    may_stop: bool  # set by an observer that may end training on a loss, and so needs each in time

    @property
    def step(self) -> int:
        """How many steps have ended, which is also the number of the next."""

    @property
    def epoch(self) -> int: ...

    @property
    def records_all_layers(self) -> bool:
        """False if `layers=` leaves some out."""

    @property
    def paces_itself(self) -> bool:
        """False if `every=` fixes which steps get a frame."""

    @property
    def is_on_training_thread(self) -> bool:
        """If not, and training is under way, the model must be left alone."""

    def clock(self) -> float:
        """Seconds of training so far. It stands still outside training."""

    def allowance(self, work: Work) -> Allowance:
        """A new Allowance, which spaces out this work within the Watch's budget."""

    def one_off(self) -> AbstractContextManager[None]:
        """Count the block's time as start-up, so that it puts off no frame."""

    def add_start_up(self, seconds: float) -> None:
        """The same, for work that proves only afterwards to have been one-off, such as tracing."""

    def request_frame(self, after: int = -1) -> None:
        """Have the next step that can give one make a frame, of a step later than `after`."""

    def add_frame(self, step: int, epoch: int, capture: Capture) -> None:
        """Give an earlier step a frame from a replay of it, unless it has one."""

    def flush(self, wait: bool = True) -> None:
        """Bring the Run up to the newest step. Without `wait`, leave what is still on a device."""

    def stop(self) -> None:
        """End training after this step."""
