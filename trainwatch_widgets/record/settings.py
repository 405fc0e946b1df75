"""Fills `run.config`."""

import math
from collections.abc import Mapping

import numpy as np

from ..protocols.model import Model
from ..run import config, stats
from ..run.store import Store
from . import tuners
from .job import Describe
from .observer import Observer, Training


class Settings(Observer):
    """Records the settings at the start. A later `fit` or a restart only adds missing ones."""

    title = "Noting the run's settings"

    def __init__(self, store: Store, given: object, describe: Describe) -> None:
        self._store, self._describe = store, describe
        self._given = config.checked(given)
        self._unseen: Model | None = None  # until its first frame
        self._was_built = False
        self._first_batch: int | None = None
        self._note({})

    def on_begin(self, training: Training) -> None:
        self._unseen, self._first_batch = training.model, None
        self._was_built = training.model.is_built
        if trial := tuners.current_trial():
            self._given = {**config.checked(trial.settings), **self._given}
            self._store.update_info(name=self._store.info["name"] or trial.name)
        self._note(self._describe(training.model).settings)

    def can_wait(self, step: int, loss: float) -> bool:
        return self._first_batch is not None

    def on_step(self, step: int, batch: object) -> None:
        if self._first_batch is None:
            self._first_batch = _length(batch)

    def on_frame(self, step: int) -> None:
        if self._unseen is not None:
            model, self._unseen = self._unseen, None
            size = self._samples_in_frame() or self._first_batch or None
            seen = {"batch_size": size, "parameters": model.trainable_parameters}
            self._note(seen if self._was_built else {**seen, **self._describe(model).settings})

    def _samples_in_frame(self) -> int:
        """Unlike one process's batch, a frame covers every replica and worker."""
        found = self._store.tables["frames"].rows[-1].arrays["stats"]
        for tensor, row in zip(self._store.schema.tensors, found, strict=False):
            sample = [length or 0 for length in tensor.shape[1:]]
            if tensor.kind == "input" and all(sample):
                return int(np.nansum(row[[stats.COUNT, stats.NON_FINITE]])) // math.prod(sample)
        return 0

    def _note(self, seen: Mapping[str, object]) -> None:
        old = self._store.documents.get("config", {})
        known = config.checked({name: value for name, value in seen.items() if value is not None})
        given = {**old.get("given", {}), **self._given}
        self._store.put("config", {"given": given, "seen": {**known, **old.get("seen", {})}})


def _length(batch: object) -> int:
    """The length of the first array in a batch; 0 if it has none."""
    if isinstance(batch, Mapping | list | tuple):
        parts = batch.values() if isinstance(batch, Mapping) else batch
        return next(filter(None, map(_length, parts)), 0)
    return int(next(iter(getattr(batch, "shape", ())), 0) or 0)
