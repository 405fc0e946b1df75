"""Forward passes with `training=False` that show every layer's output."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from inspect import signature
from math import prod
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from ..capture import private
from ..capture.layout import Capture, Output
from ..run.names import unknown
from ..run.schema import Layer
from .batches import Batch, each, leaves
from .harmless import Harmless

_BYTES_AT_ONCE = 32 << 20  # of all layers' outputs for one batch
_LARGEST_BATCH = 512


class Values(NamedTuple):
    values: np.ndarray  # (samples, positions, channels)
    mask: np.ndarray  # (samples, positions); False on padding


@dataclass(frozen=True, eq=False)
class Seen:
    """One batch, and what the model made of it."""

    start: int  # the number of its first sample
    batch: Batch
    prediction: Any
    prediction_mask: Any
    capture: Capture

    @property
    def layers(self) -> list[Layer]:
        """The layers that gave an output of floats, in forward order."""
        measured = {output.layer for output in self.capture.layout.outputs}
        return [layer for layer in self.capture.layout.layers if layer.name in measured]

    @property
    def reconstructs(self) -> bool:
        """Whether the model looks like an autoencoder."""
        made, given = (leaves(side)[0].shape[1:] for side in (self.prediction, self.batch.x))
        classifies = any(layer.activation == "softmax" for layer in self.layers[-1:])
        return None not in (*made, *given) and prod(made) == prod(given) > 1 and not classifies

    def among(self, samples: np.ndarray) -> np.ndarray:
        """The places in this batch of those sample numbers that it holds."""
        return (
            samples[(samples >= self.start) & (samples < self.start + self.batch.size)] - self.start
        )

    def raw(self, layer: str) -> np.ndarray:
        """A layer's output; of several outputs or calls, the first."""
        values = np.asarray(self.capture.tensors[self._find(layer).pieces[0].values])
        if values.shape[:1] != (self.batch.size,):
            raise ValueError(f"the output of {layer!r} does not have one row for each sample")
        return values if values.dtype == np.float64 else values.astype(np.float32, copy=False)

    def output(self, layer: str) -> Values:
        output, values = self._find(layer), self.raw(layer)
        values = values[:, None] if values.ndim == 1 else values
        if output.channels_first:
            values = np.moveaxis(values, 1, -1)
        mask = np.ones(values.shape[:-1], bool)
        if (place := output.pieces[0].mask) is not None:
            given = np.asarray(self.capture.tensors[place], bool)
            if given.shape == mask.shape[: given.ndim]:
                mask &= given.reshape(given.shape + (1,) * (mask.ndim - given.ndim))
        count = len(values)
        return Values(values.reshape(count, -1, values.shape[-1]), mask.reshape(count, -1))

    def _find(self, layer: str) -> Output:
        layout = self.capture.layout
        outputs = [output for output in layout.outputs if output.layer]
        for output in outputs:
            if layer in (output.name, output.layer):
                return output
        if inside := [output for output in outputs if output.layer.startswith(f"{layer}/")]:
            return inside[-1]  # a nested model ends in its last layer
        if layer in layout.skipped:
            raise ValueError(f"{layer!r} has no output to measure, as {layout.skipped[layer]}")
        raise unknown("layer", layer, [output.name for output in outputs])


class Forward:
    """Runs the first of the models; the others only take part in naming the layers."""

    def __init__(self, models: Sequence[Any], batch_size: int | None = None) -> None:
        self.model = models[0]
        self._fixed_size = _stateful_batch_size(self.model)
        self._batch_size = self._fixed_size or batch_size
        self._growth: float | None = None  # bytes of outputs for each byte of input
        self._call = Harmless(self._predict, models)

    @property
    def traces(self) -> int:
        return self._call.traces

    def whole_batches(self, blocks: Iterable[Batch], notices: list[str]) -> Iterator[Batch]:
        """The blocks; for a stateful model, without the samples that do not fill a batch."""
        size, kept, dropped = self._fixed_size or 1, 0, 0
        for block in blocks:
            dropped += block.size % size
            if block.size >= size:
                kept += 1
                yield block.cut(0, block.size - block.size % size)
        if not kept:
            raise ValueError(f"The model is stateful, so the data must fill a batch of {size}.")
        if dropped:
            notices.append(f"{dropped:,} samples fill no batch of this stateful model: left out.")

    def over(self, blocks: Iterable[Batch]) -> Generator[Seen, None, None]:
        start = 0
        try:
            for block in blocks:
                size = self._size_for(block)
                for at in range(0, block.size, size):
                    batch = block.cut(at, at + size)
                    (prediction, mask), capture = self._call(batch.x)
                    yield Seen(start + at, batch, each(_on_host, prediction), mask, capture)
                start += block.size
        finally:
            self._call.restore()

    def _predict(self, x: Any) -> tuple[Any, Any]:
        prediction = call(self.model, x, training=False)
        return prediction, each(private.mask_of, prediction)

    def _size_for(self, block: Batch) -> int:
        if self._batch_size:
            return self._batch_size
        pair = Batch(block.cut(0, 2).x)
        if self._growth is None:
            tensors: Any = self._call(pair.x)[1].tensors
            self._call.restore()
            self._growth = sum(t.shape.num_elements() * t.dtype.size for t in tensors) / pair.nbytes
        each_sample = max(self._growth * pair.nbytes / pair.size, 1)
        return int(np.clip(_BYTES_AT_ONCE // each_sample, 1, _LARGEST_BATCH))


def call(model: Any, x: Any, training: bool) -> Any:
    """Call a model as Keras's own steps do."""
    takes_flag = "training" in signature(model.call).parameters
    return model(x, training=training) if takes_flag else model(x)


def check_model(model: Any, caller: str) -> None:
    if not isinstance(model, keras.Layer):
        raise TypeError(f"{caller} takes a Keras 3 model. Received: {type(model).__name__}.")
    if keras.backend.backend() != "tensorflow":
        raise ValueError(
            f"{caller} needs Keras's TensorFlow back end, not {keras.backend.backend()}."
        )


def _on_host(tensor: Any) -> Any:
    return np.asarray(tensor) if isinstance(tensor, tf.Tensor) else tensor


def _stateful_batch_size(model: Any) -> int | None:
    waiting = [model]
    while waiting:
        layer = waiting.pop()
        if getattr(layer, "stateful", False) and getattr(layer, "states", None):
            return int(leaves(layer.states)[0].shape[0])
        waiting += private.sublayers(layer)
    return None
