"""Calls a Watch's observers in their order, times them, and turns off any that fails."""

from collections.abc import Callable, Iterable
from time import perf_counter
from typing import Concatenate, ParamSpec

from ..run.errors import contain
from ..run.store import Store
from .observer import Observer

_P = ParamSpec("_P")
_Hook = Callable[..., object]


class Observers:
    def __init__(
        self, store: Store, observers: Iterable[Observer], survives: Callable[[Exception], bool]
    ) -> None:
        """`survives` is true for an error that was no fault of the observer's: a lack of memory."""
        self._survives = survives
        self.unbudgeted = 0.0  # seconds spent in those that the budget does not cover
        self._store = store
        self.replace(observers)

    def replace(self, observers: Iterable[Observer]) -> None:
        self.all = list(observers)
        self._overrides: dict[_Hook, list[tuple[Observer, _Hook]]] = {}
        self._can_wait = [
            one.can_wait
            for one in self.all
            if (type(one).on_step, type(one).can_wait) != (Observer.on_step, Observer.can_wait)
        ]

    def can_wait(self, step: int, loss: float) -> bool:
        return all(ask(step, loss) for ask in self._can_wait)

    def each(
        self, hook: Callable[Concatenate[Observer, _P], object], *args: _P.args, **kw: _P.kwargs
    ) -> bool:
        """Call a hook, such as `Observer.on_loss`. Returns whether any observer answered true."""
        if (overrides := self._overrides.get(hook)) is None:
            methods = [(one, getattr(type(one), hook.__name__)) for one in self.all]
            # Some hooks run at every step, so those that do nothing are not called.
            overrides = self._overrides[hook] = [pair for pair in methods if pair[1] is not hook]
        answer = False
        for observer, method in overrides:
            answer |= bool(self.call(observer, method, observer, *args, **kw))
        return answer

    def call(
        self, observer: Observer, work: Callable[_P, object], *args: _P.args, **kw: _P.kwargs
    ) -> object:
        """Do some of one observer's work, and turn the observer off if it fails."""
        started = 0.0 if observer.budgeted else perf_counter()
        try:
            return work(*args, **kw)
        except Exception as error:
            if not observer.guarded:
                raise
            if self._survives(error):
                return None
            self.replace(other for other in self.all if other is not observer)
            contain(error, f"{observer.title} failed and is turned off", self._store.warn)
            return None
        finally:
            if not observer.budgeted:
                self.unbudgeted += perf_counter() - started
