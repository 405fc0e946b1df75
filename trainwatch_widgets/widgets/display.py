"""Decides when a Run's Dashboard appears in a notebook, and when it is closed again."""

import threading
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ..notebook import cells
from ..notebook.cells import Execution
from ..record.observer import Observer, Training
from ..run import Run, store_of
from .output import Bundle, CellOutput, bundle
from .still import text

if TYPE_CHECKING:
    from .dashboard import Dashboard


@dataclass
class _Shown:
    """A Run's one Dashboard, and the runs of cells that show it."""

    dashboard: "Dashboard"
    executions: dict[str | None, Execution] = field(default_factory=dict)  # by cell


_shown: dict[Run, _Shown] = {}


class Display(Observer):
    """Shows a Dashboard under each cell of a notebook that trains. Elsewhere it does nothing."""

    title = "The notebook display"

    def __init__(self, run: Run, show: str | bool = "auto") -> None:
        if not isinstance(show, bool) and not (isinstance(show, str) and show == "auto"):
            raise ValueError(f"`show` is {show!r}. Expected 'auto', True or False.")
        self._run = run
        self._show = show
        self._execution: Execution | None = None  # in which it last showed itself
        self._shown_ahead = False
        self._trained_in: Execution | None = None  # None outside Jupyter
        self._cell_began: float | None = None  # that of the newest step

    def show(self, insist: bool = False) -> None:
        """Show the Dashboard now, for training that is about to begin on another thread.

        With `insist`, training is under way and its Stop button is needed, whatever `show` is.
        """
        if insist:
            self._appear()
        else:
            self._begin()
            self._shown_ahead = True

    def on_begin(self, training: Training) -> None:
        if not self._shown_ahead:
            self._begin()
        self._shown_ahead = False
        if cells.kernel_shell():
            cells.track()
            self._trained_in = cells.current()

    def can_wait(self, step: int, loss: float) -> bool:
        return self._cell_began == cells.running_since()

    def on_step(self, step: int, batch: object) -> None:
        """A loop of the user's own begins once, and may then train in any number of cells."""
        self._cell_began = cells.running_since()
        if self._trained_in is None or threading.current_thread() is not threading.main_thread():
            return
        if cells.is_running() and (execution := cells.current()) != self._trained_in:
            self._trained_in = execution
            self._begin()

    def mimebundle(self) -> Bundle:
        """What the Watch displays as: its Dashboard, unless this cell already shows it."""
        if self._is_in_this_cell():
            return {"text/plain": repr(self._run)}, {}
        return mimebundle(self._run)

    def display(self) -> None:
        """The same, shown in IPython, where the cell can then keep the run's last state."""
        if self._is_in_this_cell():
            _display_bundle(self.mimebundle())
        else:
            display(self._run)

    def _begin(self) -> None:
        if self._show is True or (self._show == "auto" and not self._is_bound()):
            self._appear()

    def _appear(self) -> None:
        if cells.in_marimo():
            import marimo

            self._execution = Execution()
            marimo.output.append(_dashboard(self._run))
        elif cells.kernel_shell() and not self._is_in_this_cell():
            self._execution = cells.current()
            CellOutput(_dashboard(self._run), before_training=True)

    def _is_in_this_cell(self) -> bool:
        return cells.kernel_shell() is not None and self._execution == cells.current()

    def _is_bound(self) -> bool:
        """Whether the user has made a view. The one that an earlier `fit` showed is not theirs."""
        shown = _shown.get(self._run) if self._execution else None
        ours = [*(shown.dashboard._feeds or {}).values()] if shown else []
        views = [getattr(method, "__self__", None) for method in store_of(self._run).listeners]
        return any(view not in ours and not isinstance(view, CellOutput) for view in views)


def mimebundle(run: Run) -> Bundle:
    """What a Run displays as: its Dashboard in a notebook, and text elsewhere."""
    marimo = cells.in_marimo()
    if not marimo and not cells.kernel_shell():
        return {"text/plain": text(run)}, {}
    return bundle(_dashboard(run), picture=not marimo and not store_of(run).state.is_open)


def display(run: Run) -> None:
    """The same, shown in IPython, where the cell can then keep the run's last state."""
    if cells.kernel_shell():
        CellOutput(_dashboard(run))
    else:
        _display_bundle(mimebundle(run))


def _display_bundle(shown: Bundle) -> None:
    import IPython.display

    IPython.display.display(shown[0], metadata=shown[1], raw=True)


def _dashboard(run: Run) -> "Dashboard":
    """The Run's Dashboard, about to be shown in the current cell."""
    from .dashboard import Dashboard

    execution = cells.current()
    if run not in _shown or _shown[run].dashboard.comm is None:
        _shown[run] = _Shown(Dashboard(run))
    _shown[run].executions[execution.cell] = execution
    _close_cleared(execution)
    return _shown[run].dashboard


def _close_cleared(execution: Execution) -> None:
    """Running a cell again clears its output, but ipywidgets would keep each Run for ever."""
    for run, shown in list(_shown.items()):
        if _was_cleared(shown, execution) and not _needs_its_stop(run, shown):
            del shown.executions[execution.cell]
        if not shown.executions:
            _shown.pop(run).dashboard.close()


@cells.after_each
def _keep_within_reach() -> None:
    """Show again the Dashboard of a background fit, if this cell has cleared its only one."""
    _close_cleared(execution := cells.current())
    for run, shown in list(_shown.items()):
        if _was_cleared(shown, execution):
            CellOutput(_dashboard(run))


def _was_cleared(shown: _Shown, execution: Execution) -> bool:
    return execution.repeats(shown.executions.get(execution.cell, execution))


def _needs_its_stop(run: Run, shown: _Shown) -> bool:
    return store_of(run).command is not None and len(shown.executions) == 1
