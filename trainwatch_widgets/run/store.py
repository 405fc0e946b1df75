"""The state of a Run, and who is told when it changes.

The wire and the run file copy `documents` and `tables` without knowing what is in them, so a new
measurement needs a change to neither.

Documents are strict JSON, and are replaced, never edited: compare them with `is`.

- `info`: name, status, step, epoch and the rest that `Store.__init__` lists.
- `schema`: see `schema`.
- `events`: marks on the timeline, each {step, kind, text}.
- `notices`: sentences on what is not being recorded, and why.
- `findings`: see `finding`.
- `controls`: null, or while training can be steered {learning_rate, learning_rate_locked}, where
  the latter is null or the reason. The actions are stop, pause, resume and learning_rate.
- `records`: for each table that `record` fills, {view, ...}, which says how to draw it.

Tables are `frames` (see `frames`), `batches` and `epochs` (see `points`), and those of `record`.
"""

import logging
import threading
import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from . import points
from .schema import Schema
from .table import Arrays, Table

MOST_EVENTS = 2000
MOST_NOTICES = 50

_log = logging.getLogger("trainwatch_widgets")


class Store:
    """Documents and tables. One thread writes the tables; any thread may read."""

    def __init__(self, name: str | None = None) -> None:
        info = {
            "name": name,
            "status": "waiting",  # then training, paused, finished, stopped, interrupted or failed
            "error": None,  # the exception's text, when failed
            "step": -1,  # the newest step trained
            "epoch": 0,  # as Keras counts, from 0
            "epochs": None,
            "steps_per_epoch": None,
            "step_in_epoch": 0,
            "elapsed": 0.0,  # seconds of training
            "remaining": None,  # seconds
            "overhead": None,  # our time over training's own, without start-up
        }
        self.documents: dict[str, Any] = {
            "info": info,
            "schema": Schema().to_json(),
            "events": [],
            "notices": [],
            "findings": [],
            "controls": None,
            "records": {},
        }
        self.tables = {
            "frames": Table("frames", most_rows=512, most_bytes=96 << 20),
            "batches": Table("points"),
            "epochs": Table("points"),
        }
        # Set while training can be steered; takes {"action": ..., "value": ...} from a widget.
        self.command: Callable[[Mapping[str, Any]], None] | None = None
        self._schema = (self.documents["schema"], Schema())
        self._listeners: list[weakref.WeakMethod[Callable[[], None]]] = []
        self._lock = threading.RLock()

    @property
    def info(self) -> Mapping[str, Any]:
        return self.documents["info"]

    @property
    def schema(self) -> Schema:
        document = self.documents["schema"]
        if document is not self._schema[0]:
            self._schema = (document, Schema.from_json(document))
        return self._schema[1]

    def put(self, name: str, document: Any) -> None:
        with self._lock:
            self.documents = {**self.documents, name: document}

    def update_info(self, **fields: Any) -> None:
        with self._lock:
            self.put("info", {**self.info, **fields})

    def mark(self, kind: str, text: str, step: int | None = None) -> None:
        """Put an event on the timeline, at the newest step unless told."""
        event = {"step": self._step(step), "kind": kind, "text": text}
        with self._lock:
            self.put("events", [*self.documents["events"], event][-MOST_EVENTS:])

    def notice(self, text: str) -> bool:
        """Keep a sentence for the widget to show. Returns whether it is new."""
        with self._lock:
            notices = self.documents["notices"]
            new = text not in notices and len(notices) < MOST_NOTICES
            if new:
                self.put("notices", [*notices, text])
        return new

    def warn(self, text: str) -> None:
        """Say once, here and in the widget, what is not being recorded. It never raises."""
        if self.notice(text):
            try:
                warnings.warn(f"trainwatch: {text}", RuntimeWarning, stacklevel=2)
            except RuntimeWarning:  # warnings are errors here, and training must go on
                _log.warning(text)

    def append(self, table: str, step: int, arrays: Arrays, first_step: int | None = None) -> None:
        first = step if first_step is None else first_step
        self.tables[table].append(first, step, self.info["epoch"], self.info["elapsed"], arrays)

    def add_metrics(self, table: str, steps: ArrayLike, values: Mapping[str, ArrayLike]) -> None:
        """Add points to `batches` or `epochs`: for each name, one value a step."""
        steps = np.atleast_1d(steps)
        arrays = {name: points.make(steps, v, self.info["epoch"]) for name, v in values.items()}
        self.append(table, int(steps[-1]), arrays, int(steps[0]))

    def record(
        self,
        name: str,
        arrays: Arrays,
        about: Mapping[str, Any],
        step: int | None = None,
        merge: str = "last",
    ) -> None:
        """Add a row to a measurement's own table. `about` is JSON that says how to draw it."""
        with self._lock:
            if name not in self.tables:
                self.tables = {**self.tables, name: Table(merge)}
            if self.documents["records"].get(name) != about:
                self.put("records", {**self.documents["records"], name: dict(about)})
            self.append(name, self._step(step), arrays)

    def _step(self, step: int | None) -> int:
        return max(self.info["step"], 0) if step is None else step

    def subscribe(self, method: Callable[[], None]) -> None:
        """Call a bound method after each `publish`, for as long as its object lives."""
        with self._lock:
            self._listeners = [*self._listeners, weakref.WeakMethod(method)]

    def unsubscribe(self, method: Callable[[], None]) -> None:
        with self._lock:
            self._listeners = [ref for ref in self._listeners if ref() not in (None, method)]

    @property
    def listeners(self) -> list[Callable[[], None]]:
        return [method for ref in self._listeners if (method := ref()) is not None]

    def publish(self) -> None:
        """Tell the listeners to catch up. One that fails is dropped, and training goes on."""
        for method in self.listeners:
            try:
                method()
            except Exception:
                self.unsubscribe(method)
                _log.warning("A view of the run failed and is no longer updated.", exc_info=True)
