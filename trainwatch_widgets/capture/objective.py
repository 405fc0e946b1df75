"""What a compiled model's loss expects, and what mere guessing would score on it."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from . import layers, private

_L = keras.losses
_FAMILIES = {
    "sparse": (_L.SparseCategoricalCrossentropy, _L.sparse_categorical_crossentropy),
    "categorical": (_L.CategoricalCrossentropy, _L.categorical_crossentropy),
    "binary": (_L.BinaryCrossentropy, _L.binary_crossentropy),
    "squared": (_L.MeanSquaredError, _L.mean_squared_error),
    "absolute": (_L.MeanAbsoluteError, _L.mean_absolute_error),
}
_ENOUGH_EXAMPLES, _ENOUGH_VALUES, _MOST_STEPS = 256, 1 << 18, 16


class Objective:
    """Reads the targets of the first few batches. `family` is None for a loss we do not know."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._targets: list[np.ndarray] = []
        self.family, loss = _recognise(model)
        self._settings = loss.get_config() if isinstance(loss, _L.Loss) else {}
        self.wants_targets = self.family is not None
        self._weighted = False

    def describe(self) -> dict[str, Any] | None:
        """The built model's layer that the loss reads, and whether it takes that for logits."""
        layer = self._model
        while self.family and private.is_group(layer) and len(getattr(layer, "outputs", ())) == 1:
            layer = private.maker_of(layer.outputs[0])[0]
        names = [n.name for n in layers.walk([self._model]) if n.layer is layer and n.parent]
        if not names:
            return None
        entropy = self.family not in ("squared", "absolute")
        from_logits = bool(self._settings.get("from_logits")) if entropy else None
        return {"output": names[0], "from_logits": from_logits}

    def add(self, batch: Any) -> dict[str, Any]:
        """Take a batch, and give the facts so far."""
        targets = batch[1] if isinstance(batch, tuple) and len(batch) > 1 else None
        if not isinstance(targets, tf.Tensor) or not len(np.atleast_1d(targets)):
            self.wants_targets = False
            return {}
        values = np.atleast_1d(np.asarray(targets))
        self._weighted |= len(batch) > 2 and batch[2] is not None
        most = max(_ENOUGH_VALUES // max(values[0].size, 1), 2)
        self._targets.append(values[:most].astype(np.float64))
        alike = [t for t in self._targets if t.shape[1:] == values.shape[1:]]
        y = np.concatenate(alike)
        self.wants_targets = (
            len(y) < _ENOUGH_EXAMPLES
            and y.size < _ENOUGH_VALUES
            and len(self._targets) < _MOST_STEPS
        )
        if not self.wants_targets:
            self._targets = []
        y = y[np.isfinite(y).reshape(len(y), -1).all(1)]
        if not y.size:
            return {}
        facts: dict[str, Any] = {"chance": self._chance(y)}
        if self.family in ("squared", "absolute", "binary"):
            facts["targets"] = [float(y.min()), float(y.max())]
        return facts

    def _chance(self, y: np.ndarray) -> float | None:
        scale = private.loss_weights(self._model)
        reduction = self._settings.get("reduction", "mean")
        if (
            self._weighted
            or not isinstance(scale, int | float)
            or reduction in ("sum", "none", None)
        ):
            return None
        if (ignored := self._settings.get("ignore_class")) is not None:
            y = y[y != ignored]
        if self.family == "sparse":
            chance = _entropy(np.unique(y, return_counts=True)[1] / max(y.size, 1)).sum()
        elif self.family == "categorical":
            chance = _entropy(y.reshape(-1, y.shape[-1]).mean(0)).sum()
        elif self.family == "binary":
            chance = (_entropy(y.mean(0)) + _entropy(1 - y.mean(0))).mean()
        elif self.family == "squared":
            chance = y.var(0).mean()
        else:
            chance = np.abs(y - np.median(y, 0)).mean()
        return float(chance * scale) if 0 < chance * scale < np.inf else None


def _recognise(model: Any) -> tuple[str | None, Any]:
    stock = all(
        getattr(type(model), name) is getattr(keras.Model, name)
        for name in ("train_step", "compute_loss")
    )
    loss = getattr(model, "loss", None)
    if isinstance(loss, list | tuple) and len(loss) == 1:
        loss = loss[0]
    if not stock or not (isinstance(loss, str) or callable(loss)):
        return None, None
    loss = keras.losses.get(loss) if isinstance(loss, str) else loss
    for family, (kind, function) in _FAMILIES.items():
        if type(loss) is kind or loss is function:
            return family, loss
    return None, None


def _entropy(shares: np.ndarray) -> np.ndarray:
    return -shares * np.log(np.where(shares > 0, shares, 1))
