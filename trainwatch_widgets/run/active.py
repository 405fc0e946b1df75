"""Lets callbacks that know no Watch add to the Runs that are recording their model."""

from typing import Any
from weakref import WeakKeyDictionary

from .store import Store

seed: int | None = None  # what `set_seed` was last given

_stores: WeakKeyDictionary[Any, set[Store]] = WeakKeyDictionary()


def enter(model: Any, store: Store) -> None:
    """Note that `store` records the model's current `fit`."""
    _stores.setdefault(_fit_of(model), set()).add(store)


def stores_of(model: Any) -> list[Store]:
    """The Stores of the Watches on the model's current or latest `fit`."""
    return list(_stores.get(_fit_of(model), ()))


def _fit_of(model: Any) -> Any:
    # Every `fit` gives the model a new History; a custom loop gives it none.
    return getattr(model, "history", None) or model
