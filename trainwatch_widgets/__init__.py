"""See inside a Keras model while it trains: ``model.fit(x, y, callbacks=[tw.Watch()])``."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .run import Run

__version__ = "0.1.0"

if TYPE_CHECKING:
    from .watch import Watch

# Loaded on first use, so that opening a saved run never pays for TensorFlow.
_HOMES = {
    "Watch": "watch",
}

__all__ = ["Run", "Watch"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)
