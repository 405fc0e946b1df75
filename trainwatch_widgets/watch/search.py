"""What `tw.auto` has found so far. Each framework's finder asks it for Watches."""

import math
import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from ..protocols.isolation import GlobalRandomState, restoring
from ..protocols.stack import calling_modules
from ..record.observer import Observer, Training
from ..record.recorder import Recorder
from ..run import Run, store_of
from ..run.file import database
from . import base
from .base import BaseWatch
from .options import Options
from .patches import Patches

_W = TypeVar("_W", bound=BaseWatch)

AT_LIMIT = "at the step limit"
_KEPT = "_trainwatch"
_PACKAGE = __name__.partition(".")[0]
_RUN_MODELS = tuple(
    f"{_PACKAGE}.{name}" for name in ("app", "evidence", "inspection", "monitors", "trials")
)


class TrainingStopped(BaseException):
    """Ends a loop that has no other way of being stopped. `except Exception` lets it pass."""


class Finder:
    """A framework's part of a Search. Its constructor patches the framework."""

    def stand_back(self) -> None:
        """End this finder's runs, since another Watch or a trainer is about to take over."""

    def look_again(self) -> None:
        """Resume the search for loops, since a trainer's `fit` has returned."""

    def flush(self) -> None:
        """Record what is held back, since the process is about to end."""

    def end_runs(self, status: str, error: BaseException | None) -> None:
        """The script or the cell is over. If training goes on later, so do the runs."""

    def stop(self) -> None:
        """Take off all that the Search's `patches` do not cover."""


@dataclass(eq=False)
class Watched:
    """One run that was found. It does not hold its Watch, which would keep the model alive."""

    run: Run
    recorder: "weakref.ref[Recorder]"
    path: Path | None
    is_own: bool  # False if the script made the Watch itself


class Search:
    def __init__(self, options: Options, ends_script: bool = False, steps: int | None = None):
        """With `ends_script`, a run that is stopped raises TrainingStopped out of its trainer."""
        if options.path is not None:  # the script may change directory
            end = os.sep if database.is_folder(options.path) else ""
            options = replace(options, path=f"{database.absolute(options.path)}{end}")
        stop_on = options.stop_on
        is_iterable = isinstance(stop_on, Iterable) and not isinstance(stop_on, str)
        options = replace(options, stop_on=[*stop_on] if is_iterable else stop_on)
        BaseWatch()._assemble(options)  # so that bad options are refused now, not in training
        self.options, self.ends_script, self.steps = options, ends_script, steps
        self.patches, self.finders = Patches(), list[Finder]()
        self.watched: list[Watched] = []
        self.missed: dict[object, str] = {}  # sentences on training that is not recorded
        self.on_begin: Callable[[Watched], None] = lambda watched: None
        self.trainers = 0  # calls of `fit` and the like that are under way
        self._is_making = False
        self._keepers: weakref.WeakSet[_HeldWatch] = weakref.WeakSet()

    def take_over(self, command: "Search") -> None:
        """A script under `trainwatch run` has called `tw.auto`. The command's flags still hold."""
        stop_on = [*self.kinds_to_stop_on, *command.kinds_to_stop_on]
        path = self.options.path or command.options.path
        self.options = replace(self.options, stop_on=stop_on, path=path)
        self.ends_script, self.steps, self.on_begin = True, command.steps, command.on_begin
        self.watched, self.missed = command.watched, command.missed

    def start(self) -> None:
        base.on_assembled.append(self._assembled)

    def miss(self, text: str) -> None:
        """Note some training that is not recorded. Each sentence is said once."""
        self.missed[text] = text

    def trained(self) -> list[Watched]:
        """The runs that have recorded at least one step, brought up to date."""
        for recorder in self._recorders():
            recorder.settle()
        return [one for one in self.watched if one.run.info["step"] >= 0]

    def make(self, kind: Callable[[], type[_W]], *arguments: object) -> _W:
        """`kind` imports the class. Libraries draw random numbers as they are imported."""
        with restoring(GlobalRandomState()):
            made = kind()
        self._is_making = True
        try:
            return made(*arguments, **vars(replace(self.options, path=self._next_path())))
        finally:
            self._is_making = False

    def discard(self, watch: BaseWatch) -> None:
        """Forget a Watch of ours that has ended with no step, and remove the file that it made."""
        self.watched[:] = [one for one in self.watched if one.run is not watch._recorder.run]
        if watch._streaming is not None and not self.options.resume:
            watch._streaming.remove_file()

    def keep(self, owner: object, watch: BaseWatch) -> None:
        """Hold a Watch for as long as `owner` lives, which the Watch refers to in turn."""
        vars(owner)[_KEPT] = kept = _HeldWatch(owner, watch)
        self._keepers.add(kept)

    @property
    def watches(self) -> list[BaseWatch]:
        by_run = {id(kept.watch._recorder.run): kept.watch for kept in self._keepers}
        return [by_run[id(one.run)] for one in self.trained() if id(one.run) in by_run]

    def let_go(self, owner: object) -> None:
        vars(owner).pop(_KEPT, None)

    def kept(self, owner: object) -> Any:
        kept = vars(owner).get(_KEPT)
        return kept.watch if kept is not None and kept.owner is owner else None

    @contextmanager
    def inside_trainer(self) -> Iterator[None]:
        """Around a trainer's `fit`, whose loop is no loop of the user's own."""
        self.trainers += 1
        try:
            for finder in self.finders:
                finder.stand_back()
            yield
        except BaseException as error:
            for recorder in self._recorders():
                recorder.settle(error)
            raise
        finally:
            self.trainers -= 1
            for finder in self.finders:
                finder.look_again()
        if self.ends_script and not self.trainers and self.stopped_by:
            self.stop_training()

    @property
    def stopped_by(self) -> Watched | None:
        """The run that has reached the limit of steps, or has a finding to stop on."""
        reasons = {AT_LIMIT, *(f"on {kind}" for kind in self.kinds_to_stop_on)}
        stopped = [one for one in self.watched if one.run.info.get("reason") in reasons]
        return max(stopped, key=lambda one: one.run.info["reason"] != AT_LIMIT, default=None)

    @property
    def was_stopped_on_a_finding(self) -> bool:
        return (one := self.stopped_by) is not None and one.run.info["reason"] != AT_LIMIT

    @property
    def kinds_to_stop_on(self) -> list[str]:
        kinds = self.options.stop_on
        return [kinds] if isinstance(kinds, str) else [*kinds]

    def stop_training(self) -> NoReturn:
        """End the runs of all loops, and leave the user's code."""
        cause = self.stopped_by
        reason = cause and cause.run.info["reason"]
        for recorder in self._recorders():
            if recorder.is_active and recorder.call is None and self._controls(recorder):
                recorder.store.will_stop(reason or "on request")
                recorder.stop_now()
        self.end_runs("finished")
        summary = store_of(cause.run).state.summary if cause else "stopped"
        raise TrainingStopped(f"Training was {summary}.")

    def end_runs(self, status: str, error: BaseException | None = None) -> None:
        for finder in self.finders:
            finder.end_runs(status, error)
        for recorder in self._recorders():
            recorder.settle(error)
            if self.ends_script and recorder.call is None:
                recorder.end(status, error)

    def stop(self) -> None:
        self.patches.take_back()
        for finder in self.finders:
            finder.stop()
        for kept in [*self._keepers]:
            self.let_go(kept.owner)
        if self._assembled in base.on_assembled:
            base.on_assembled.remove(self._assembled)

    def _recorders(self) -> list[Recorder]:
        return [recorder for one in self.watched if (recorder := one.recorder()) is not None]

    def _controls(self, recorder: Recorder) -> bool:
        return self.ends_script or any(x.is_own and x.run is recorder.run for x in self.watched)

    def _next_path(self) -> str | os.PathLike[str] | None:
        """After the first run, "job.trainwatch" becomes "job-2.trainwatch" and so on."""
        path = self.options.path
        if path is None or database.is_folder(path):
            return path
        first, taken = Path(path), {one.path for one in self.watched}
        may_exist = self.options.overwrite or self.options.resume
        paths = (first.with_stem(f"{first.stem}-{n}") if n > 1 else first for n in count(1))
        return next(one for one in paths if one not in taken and (may_exist or not one.exists()))

    def _assembled(self, watch: BaseWatch) -> None:
        if not self._is_making and is_our_own_pass():
            return
        recorder, path = watch._recorder, watch._streaming.path if watch._streaming else None
        is_own = self._is_making or any(kept.watch is watch for kept in self._keepers)
        self.watched.append(watched := Watched(recorder.run, weakref.ref(recorder), path, is_own))
        if not is_own:
            for finder in self.finders:
                finder.stand_back()
        if not is_own and self.ends_script:
            watch._diagnosis.stop_also_on(self.kinds_to_stop_on)
        if is_own or self.ends_script:
            overseer = _Overseer(self, watched, recorder, watch._streaming)
            recorder.observers.replace([overseer, *recorder.observers.all])


class _Overseer(Observer):
    """Tells the Search that a run has begun, and stops it at the limit of steps."""

    title = "The limit of steps"

    def __init__(self, search: Search, watched: Watched, recorder: Recorder, streaming: Any):
        self._search, self._watched, self._recorder = search, watched, recorder
        self._streaming = streaming
        self._last_step: float | None = None

    def on_begin(self, training: Training) -> None:
        is_written = self._streaming in self._recorder.observers.all  # by the chief alone
        self._watched.path = self._streaming.path if is_written else None
        self._search.on_begin(self._watched)

    def wants_step(self, step: int) -> bool:
        """A loop with a Watch of the script's own is left before its next step."""
        recorder = self._recorder
        may_go_on = not recorder.is_stopping or recorder.call is not None or self._watched.is_own
        if not may_go_on and self._search.stopped_by is self._watched:
            self._search.stop_training()
        return False

    def can_wait(self, step: int, loss: float) -> bool:
        return self._last_step not in (None, step)

    def on_step(self, step: int, batch: object) -> None:
        if self._last_step is None:
            self._last_step = step + (self._search.steps or math.inf) - 1
        if step == self._last_step:  # on every process at once, so none needs asking
            self._recorder.store.will_stop(AT_LIMIT)
            self._recorder.stop_now()


class _HeldWatch:
    def __init__(self, owner: object, watch: BaseWatch) -> None:
        self.owner, self.watch = owner, watch

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy or a pickle of the owner has None here."""
        return type(None), ()


def is_our_own_pass() -> bool:
    """Whether this package is running or training a model itself, as `try_fixes` does."""
    return any(name.startswith(_RUN_MODELS) for name in calling_modules())
