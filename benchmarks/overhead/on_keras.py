"""Keras's `fit`, on the back end that KERAS_BACKEND names."""

import queue
import threading
from typing import Any

import keras

import trainwatch_widgets as tw

from . import models, steady


class Job(keras.callbacks.Callback):
    """One long `fit`, on a thread that runs only in its turns."""

    def __init__(self, name: str, arm: str) -> None:
        super().__init__()
        self.watch = tw.Watch(**steady.OPTIONS[arm]) if arm in steady.OPTIONS else None
        self._asked, self._done = queue.Queue[int](), queue.Queue[Exception | None]()
        given = models.build(name), models.endless_batches(name, 1000)
        threading.Thread(target=self._fit, args=given, daemon=True).start()

    def _fit(self, model: keras.Model, batches: dict[str, Any]) -> None:
        self._left = self._asked.get()
        callbacks = [self, self.watch] if self.watch else [self]
        try:
            model.fit(**batches, epochs=10**6, callbacks=callbacks)
        except Exception as error:
            self._done.put(error)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if not self._left:
            # JAX may still be running the steps, and in mid-epoch the variables hold no values.
            if state := getattr(self.model, "_jax_state", None):
                state["trainable_variables"][0].block_until_ready()
            self._done.put(None)
            self._left = self._asked.get()
        self._left -= 1

    def train(self, steps: int) -> None:
        self._asked.put(steps)
        if error := self._done.get():
            raise error


def measure(name: str, seconds: float) -> dict[str, object]:
    others = ["every=1"] if keras.backend.backend() == "tensorflow" else []
    return steady.compare(lambda arm: Job(name, arm), others, seconds)
