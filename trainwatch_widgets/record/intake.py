"""Takes each step's scalars, and passes them on in order once they are numbers on the host."""

import math
from collections.abc import Mapping

from ..reduce.numpy_tensors import NUMPY
from ..run.store import Store
from .cadence import Cadence
from .metrics import Metrics, ends_update, has_applied, has_bad_gradient, loss_of
from .observer import Observer
from .observers import Observers
from .scalar_queue import ScalarQueue
from .updates import Updates


class Intake:
    """They go to the Run's metrics, the count of updates, the Cadence and the observers."""

    def __init__(self, store: Store, cadence: Cadence, observers: Observers) -> None:
        self.queue = ScalarQueue(NUMPY)
        self.metrics, self.updates = Metrics(store), Updates(store)
        self.loss: float | None = None  # of the newest step that has been passed on
        self.has_deferred = False
        self._cadence, self._observers = cadence, observers

    def can_defer(self, step: int, numbers: Mapping[str, float]) -> bool:
        if self.queue.is_waiting or not math.isfinite(sum(numbers.values())):
            return False
        return self._observers.can_wait(step, numbers["loss"])

    def defer(self, step: int, epoch: int, numbers: Mapping[str, float]) -> None:
        self.queue.add_numbers(step, epoch, numbers)
        self.has_deferred = True

    def pass_on_deferred(self) -> None:
        if self.has_deferred:
            self.pass_on()

    def catch_up(self) -> None:
        """It waits for the device."""
        self.queue.drain()
        self.pass_on()

    def pass_on(self) -> None:
        """Those that have arrived."""
        self.has_deferred = False
        for arrived in self.queue.arrived():
            self.metrics.add_step(arrived)
            self.updates.add(arrived.step, ends_update(arrived))
            if has_applied(arrived):
                self._cadence.applied(arrived.step)
            self.loss = loss_of(arrived)
            self._observers.each(Observer.on_loss, arrived.step, self.loss or 0.0)
            if has_bad_gradient(arrived):
                self._observers.each(Observer.on_bad_gradient, arrived.step)

    def write(self, wait: bool) -> None:
        """Bring the Run up to date. Without `wait`, leave out what is still on a device."""
        (self.catch_up if wait else self.pass_on_deferred)()
        self.metrics.write()
        self.updates.write()
