"""The notebook around training: which cell is running, and for how long it has held the kernel."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

_BRIEF = 1.0  # seconds; a click that waits for a shorter cell is not noticeably late

_running_since: float | None = None
_is_tracking = False
_after_each: list[Callable[[], None]] = []


@dataclass(frozen=True)
class Execution:
    """One run of a cell."""

    cell: str | None = None  # the cell's id, if the front end tells it
    request: str | None = None

    def repeats(self, earlier: "Execution") -> bool:
        """Whether this is the same cell run again, which has cleared the earlier output."""
        return self.cell is not None and self.cell == earlier.cell and self != earlier


def current() -> Execution:
    request = _request()
    metadata = request.get("metadata", {})
    cell = metadata.get("cellId") or metadata.get("colab", {}).get("cell_id")
    return Execution(cell, request.get("header", {}).get("msg_id"))


def ipython_shell() -> Any:
    """None outside IPython, which this never imports."""
    return ipython.get_ipython() if (ipython := sys.modules.get("IPython")) else None


def kernel_shell() -> Any:
    """IPython's shell, if it runs behind a notebook and not in a terminal."""
    shell = ipython_shell()
    return shell if hasattr(shell, "kernel") else None


def in_marimo() -> bool:
    return "marimo" in sys.modules and sys.modules["marimo"].running_in_notebook()


def in_colab() -> bool:
    return "google.colab" in sys.modules


def can_reach_page() -> bool:
    """Whether a widget's message from this thread arrives. On Colab, only the main thread's do."""
    return not in_colab() or threading.current_thread() is threading.main_thread()


def is_asked_for_all_widgets() -> bool:
    """Whether the kernel is answering a page that has just loaded, with every widget's state."""
    return _widget_method(_message()) == "request_states"


def question_for(model_id: str) -> str | None:
    """The id of the kernel's latest message, if it asks for this one widget's whole state."""
    message = _message()
    is_asked = _widget_method(message) == "request_state"
    return message["msg_id"] if is_asked and message["content"]["comm_id"] == model_id else None


def track() -> None:
    """From now on, note when cells begin and end. Outside Jupyter this does nothing."""
    global _is_tracking
    if _is_tracking or (shell := kernel_shell()) is None:
        return
    _is_tracking = True
    shell.events.register("pre_run_cell", _begin)
    shell.events.register("post_run_cell", _end)
    in_cell = _request().get("header", {}).get("msg_type") == "execute_request"
    if in_cell and threading.current_thread() is threading.main_thread():
        _begin()


def after_each(callback: Callable[[], None]) -> Callable[[], None]:
    """A decorator for a function to call when a cell has ended, once cells are tracked."""
    _after_each.append(callback)
    return callback


def is_running() -> bool:
    return _running_since is not None


def running_since() -> float | None:
    """When the cell began, which tells one run of a cell from the next."""
    return _running_since


def is_kernel_busy() -> bool:
    """Whether a cell keeps the kernel from handling the browser's messages."""
    since = _running_since
    return since is not None and time.monotonic() - since > _BRIEF


@contextmanager
def blocking() -> Iterator[None]:
    """Count as a running cell, in marimo, which does not tell when its cells run."""
    global _running_since
    if not in_marimo():
        yield
        return
    try:
        _running_since = time.monotonic()
        yield
    finally:
        _running_since = None


def _request() -> dict[str, Any]:
    return getattr(kernel_shell(), "parent_header", None) or {}


def _message() -> dict[str, Any]:
    kernel = getattr(kernel_shell(), "kernel", None)
    return (kernel.get_parent() if kernel and hasattr(kernel, "get_parent") else None) or {}


def _widget_method(message: dict[str, Any]) -> object:
    data = message.get("content", {}).get("data")
    return data.get("method") if isinstance(data, dict) else None


def _begin(_info: object = None) -> None:
    global _running_since
    _running_since = time.monotonic()


def _end(_result: object = None) -> None:
    global _running_since
    _running_since = None
    for callback in _after_each:
        callback()
