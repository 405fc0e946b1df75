"""One run of the playground: its model, its Watch and its background `fit`."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from ..watch import Watch
from . import models
from .datasets import Dataset
from .recipes import Recipe

BATCH = 32
BUDGET = 0.2  # far above the default: here, watching is the point


class Trial(keras.callbacks.Callback):
    def __init__(self, name: str, recipe: Recipe, data: Dataset) -> None:
        super().__init__()
        keras.backend.clear_session()
        self.network = models.build(recipe, data)
        self.watch = Watch(name=name, budget=BUDGET, show=False)
        self._recipe, self._data = recipe, data
        self._accuracy: tuple[list[float], list[float]] = ([], [])

    def start(self, on_epoch: Callable[[list[float], list[float], np.ndarray], None]) -> None:
        """`on_epoch` gets the training and held-out accuracy so far, and the held-out logits."""
        self._on_epoch, data = on_epoch, self._data
        self.fit = self.watch.start(
            self.network,
            data.x,
            data.y,
            batch_size=BATCH,
            epochs=self._recipe.epochs,
            validation_data=(data.held_x, data.held_y),
            validation_batch_size=len(data.held_x),
            callbacks=[self],
        )

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._accuracy[0].append(logs["accuracy"])
        self._accuracy[1].append(logs["val_accuracy"])
        self._on_epoch(*self._accuracy, self.network.predict_on_batch(self._data.held_x))
        if not np.isfinite(logs["loss"]):
            self.network.stop_training = True  # nothing more can happen
