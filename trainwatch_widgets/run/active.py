"""Lets callbacks that know no Watch add to the Runs that are recording their model."""

from typing import Any
from weakref import WeakKeyDictionary, ref

from .store import Store

seed: int | None = None  # what `set_seed` was last given

_stores: WeakKeyDictionary[Any, set[Store]] = WeakKeyDictionary()
_recorders: WeakKeyDictionary[Store, ref[Any]] = WeakKeyDictionary()


def enter(model: Any, store: Store, recorder: Any) -> None:
    """Note that `store` records the model's current `fit`."""
    _stores.setdefault(_fit_of(model), set()).add(store)
    _recorders[store] = ref(recorder)


def stores_of(model: Any) -> list[Store]:
    """The Stores of the Watches on the model's current or latest `fit`."""
    return list(_stores.get(_fit_of(model), ()))


def flush(store: Store) -> None:
    """Bring a Store up to the newest step, so that what is added next is placed there."""
    if (recorder := _recorders[store]()) is not None:
        recorder.flush()


def publish(store: Store) -> None:
    """Have the views and the run file catch up with what was added after training."""
    recorder = _recorders[store]()
    (store if recorder is None else recorder).publish()


def _fit_of(model: Any) -> Any:
    # Every `fit` gives the model a new History; a custom loop gives it none.
    return getattr(model, "history", None) or model
