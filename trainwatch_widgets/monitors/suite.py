"""The monitors of one Watch, and its probe."""

import copy
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any

import numpy as np

from ..data.output_totals import OutputTotals
from ..protocols.isolation import CannotIsolate
from ..record.observer import Observer, Training
from ..run import store_of
from ..run.errors import contain
from ..run.names import unknown
from . import arguments, choice, records
from .base import Monitor, ProbeMonitor, Setting, StepMonitor
from .patterns import record_patterns
from .probe import Probe
from .spacing import Spacing

if TYPE_CHECKING:
    from ..record.sample import Sample


class Suite(Observer):
    """`watch.monitors`. Iterate over it, and `add` or `remove` at any time, from any thread."""

    title = "Monitoring"
    budgeted = False

    def __init__(self, probe: object = None, monitors: Any = ()) -> None:
        # A copy, as a Probe is tied to one model.
        self._probe = copy.copy(probe) if isinstance(probe, Probe) else None
        if probe is not None and self._probe is None:
            self._probe = Probe(probe)
        self._lock = threading.RLock()
        # Replaced whole, so that the training thread reads them without the lock.
        self._monitors: tuple[Monitor, ...] = ()
        self._ready: tuple[Monitor, ...] = ()
        self._wants_all = self._has_pending = False
        self._samples = 0
        self._spacing = Spacing()
        self._setting: Setting | None = None
        self._step = self._measured = -1
        self._epochs = 0
        lone = isinstance(monitors, (str, Monitor, type)) or not hasattr(monitors, "__iter__")
        for monitor in () if monitors is None else [monitors] if lone else monitors:
            self.add(monitor)

    def add(self, monitor: Monitor | str) -> None:
        """Turn on a monitor, or with "all" the built-in ones that fit. From the next step."""
        with self._lock:
            if isinstance(monitor, str) and monitor == "all":
                self._wants_all = True
            else:
                _check(monitor, self._monitors)
                assert isinstance(monitor, Monitor)
                monitor._check_data(self._probe)
                self._monitors += (monitor,)
            self._has_pending = True

    def remove(self, monitor: Monitor | str) -> None:
        """Turn off a monitor, given itself or its name. What it recorded stays."""
        with self._lock:
            found = [m for m in self._monitors if m is monitor or m.name == monitor]
            if not found:
                raise unknown("monitor", getattr(monitor, "name", monitor), self._names)
            self._monitors = tuple(m for m in self._monitors if m is not found[0])
            self._set_ready(self._ready)

    def __iter__(self) -> Iterator[Monitor]:
        return iter(self._monitors)

    def __len__(self) -> int:
        return len(self._monitors)

    def __repr__(self) -> str:
        return f"<Monitors: {', '.join(self._names + ['all'] * self._wants_all) or 'none'}>"

    @property
    def wants_samples(self) -> bool:
        return any(isinstance(monitor, StepMonitor) for monitor in self._ready)

    @property
    def needs_whole_tensors(self) -> bool:
        return self._wants_all or any(isinstance(one, StepMonitor) for one in self._monitors)

    def check(self, training: Training) -> None:
        store = store_of(training.run)
        self._setting = Setting(store, training.model, self._probe)
        self._step = self._measured = store.info["step"]
        self._spacing.begin(self._step + 1)
        self._set_ready(())
        self._has_pending = bool(self._monitors or self._wants_all)
        if self._probe is not None:
            for notice in self._probe._open(training.model):
                store.notice(notice)
        for monitor in self._monitors:
            monitor._check_data(self._probe)
        # To run an unbuilt model would draw its first weights early, so that waits for a step.
        if self._setting.model.is_built:
            self._try_probe()
            self._prepare_pending(strict=True)
        else:
            self._prepare_pending(strict=True, only=StepMonitor)

    def wants_step(self, step: int) -> bool:
        return self._samples > 0 and self._spacing.is_due(step)

    def can_wait(self, step: int, loss: float) -> bool:
        self._step = step
        return not (self._has_pending or self._ready)

    def on_step(self, step: int, batch: object) -> None:
        self._step = step
        if self._has_pending:
            self._prepare_pending(strict=False)
        if self._ready:
            extra = [m for m in self._ready if isinstance(m, ProbeMonitor) and m._wants_extra(step)]
            if extra:
                self._measure(extra, activity=False)

    def on_sample(self, sample: "Sample") -> None:
        assert self._setting is not None
        if self._samples:
            length = self._setting.store.info["steps_per_epoch"]
            self._spacing.took(sample.step, self._samples, length)
        for monitor in self._ready:
            if isinstance(monitor, StepMonitor):
                self._guarded(monitor, monitor._take, sample)

    def on_epoch_end(self, epoch: int, logs: Mapping[str, float]) -> None:
        self._epochs += 1
        self._spacing.end(self._step)
        self._measured = self._step
        self._measure([m for m in self._ready if self._epochs % m.every == 0], activity=True)

    def on_end(self) -> None:
        if self._setting is None:
            return
        # A custom loop need not mark epochs. After an interrupt nobody wants to wait.
        ended = self._setting.store.info["status"] in ("finished", "stopped")
        if ended and self._step > self._measured:
            self._measure(list(self._ready), activity=True)
        for monitor in self._ready:
            if isinstance(monitor, StepMonitor):
                monitor._forget()

    @property
    def _names(self) -> list[str]:
        return [monitor.name for monitor in self._monitors]

    def _set_ready(self, ready: Collection[Monitor]) -> None:
        with self._lock:
            self._ready = tuple(m for m in self._monitors if m in ready)
            asked = [m._samples for m in self._ready if isinstance(m, StepMonitor)]
            self._samples = max(asked, default=0)

    def _try_probe(self) -> None:
        try:
            if self._probe is not None:
                self._probe._first()
        except CannotIsolate as reason:
            self._drop_probe(reason)
        except Exception as error:
            raise ValueError(
                "The model cannot be called on the probe. Pass x, (x, y) or (x, y, sample_weight) "
                f"as for validation_data; a list means several inputs. The cause: {error}"
            ) from error

    def _prepare_pending(self, strict: bool, only: type[Monitor] = Monitor) -> None:
        """Prepare the monitors that are new. Before training their errors reach the user."""
        assert self._setting is not None
        with self._lock:
            new = [m for m in self._monitors if m not in self._ready and isinstance(m, only)]
            wants_all = self._wants_all and only is Monitor
            if only is Monitor:
                self._wants_all = self._has_pending = False
        for monitor in new:
            if strict:
                monitor._prepare(self._setting)
            else:
                self._guarded(monitor, monitor._prepare, self._setting)
        if wants_all:
            chosen = tuple(choice.fitting(self._setting, self._monitors))
            new += chosen
            with self._lock:
                self._monitors += chosen
        self._set_ready([*self._ready, *new])

    def _measure(self, monitors: Sequence[Monitor], activity: bool) -> None:
        if self._step < 0:
            return
        monitors = [m for m in monitors if m._step != self._step]
        readers = [m for m in monitors if isinstance(m, ProbeMonitor)]
        if self._probe is not None and (readers or activity):
            self._run_probe(self._probe, readers, activity)
        for monitor in monitors:
            monitor._step = self._step
            self._guarded(monitor, monitor._finish, self._step)

    def _run_probe(self, probe: Probe, readers: list[ProbeMonitor], activity: bool) -> None:
        assert self._setting is not None
        store = self._setting.store
        units = OutputTotals(self._setting.model.tensors, store.schema)
        for monitor in readers:
            self._guarded(monitor, monitor._start)
        try:
            with closing(probe._pass()) as batches:
                for seen in batches:
                    if activity:
                        units.add(seen.capture)
                    if activity and seen.start == 0:
                        record_patterns(store, seen, self._step)
                    for monitor in readers:
                        self._guarded(monitor, monitor._add, seen)
        except Exception as error:
            self._drop_probe(error)
            return
        if units.has_units:
            about = {"view": "units", "samples": len(probe)}
            store.record("probe", units.units(), about, self._step, merge="units")

    def _drop_probe(self, error: Exception) -> None:
        assert self._setting is not None
        self._probe, self._setting = None, Setting(self._setting.store, self._setting.model, None)
        with self._lock:
            for needy in [m for m in self._monitors if m.needs_probe or m.needs_labels]:
                self.remove(needy)
        if isinstance(error, CannotIsolate):
            self._setting.store.warn(f"The probe and its monitors are turned off, since {error}.")
        else:
            self._warn("The probe failed, so it and the monitors that need it were", error)

    def _guarded(self, monitor: Monitor, method: Callable[..., None], *args: object) -> None:
        if monitor not in self._monitors:
            return
        try:
            with np.errstate(all="ignore"):  # NaN and infinity are results here
                method(*args)
        except Exception as error:
            with self._lock:
                if monitor in self._monitors:
                    self.remove(monitor)
            self._warn(f"The monitor {monitor.name!r} failed and was", error)

    def _warn(self, what: str, error: Exception) -> None:
        assert self._setting is not None
        contain(error, f"{what} turned off at step {self._step:,}", self._setting.store.warn)


def _check(monitor: object, present: tuple[Monitor, ...]) -> None:
    if not isinstance(monitor, Monitor):
        names = ", ".join(f"{kind.__name__}()" for kind in choice.BUILT_IN)
        hint = f" Did you mean {monitor.__name__}()?" if isinstance(monitor, type) else ""
        raise TypeError(
            f'Expected "all", a Monitor of your own or one of tw.monitors: {names}. '
            f"Received: {monitor!r}.{hint}"
        )
    if type(monitor).measure is Monitor.measure and type(monitor)._finish is Monitor._finish:
        raise TypeError(f"{type(monitor).__name__} must define measure(self, model, probe).")
    records.check_name(monitor.name)
    arguments.whole("every", monitor.every)
    if any(other.name == monitor.name for other in present):
        raise ValueError(f"There is already a monitor called {monitor.name!r}. Pass it a `name`.")
