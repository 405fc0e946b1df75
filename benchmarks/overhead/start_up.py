"""Added start-up: a six-step `fit` in a new process, from importing trainwatch to its end."""

from time import perf_counter
from typing import Any

import keras

from . import models


def measure(name: str, watched: bool) -> None:
    model, batches, ends = models.build(name), models.batches(name, 6), []
    first = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: ends.append(perf_counter())
    )
    callbacks: list[Any] = [first]
    started = perf_counter()
    if watched:
        import trainwatch_widgets as tw

        callbacks.append(tw.Watch())  # in a kernel, so it also shows its Dashboard
    model.fit(**batches, callbacks=callbacks)
    print(ends[0] - started, perf_counter() - started)
