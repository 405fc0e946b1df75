"""An older, finite copy of everything that training changes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from .taps import variable_key

# In host memory. Past the first, the optimizer's slots are left out; past the second, everything.
MOST_WITH_SLOTS, MOST_BYTES = 128 << 20, 512 << 20


@dataclass(frozen=True, eq=False)
class Checkpoint:
    step: int  # the step that it comes before
    values: dict[int, np.ndarray]  # by `variable_key`
    bad: frozenset[int]  # the keys of those that are not finite


class State:
    """The variables of some models and optimizers, which may still be unbuilt."""

    def __init__(self, models: Sequence[Any], optimizers: Sequence[Any]) -> None:
        self._models, self._optimizers = models, optimizers
        self.refresh()

    def refresh(self) -> None:
        # A metric may rightly be infinite, and no step depends on one.
        metrics = {variable_key(v) for model in self._models for v in model.metrics_variables}
        own = (v for model in self._models for v in model.variables)
        self.weights = {key: v for v in own if (key := variable_key(v)) not in metrics}
        self.slots = {variable_key(v): v for o in self._optimizers for v in o.variables}
        self.variables = self.weights | self.slots
        self._copied = self.variables
        # Reading a replicated variable can wait on other workers, which keep their own pace.
        if any(isinstance(v.value, tf.distribute.DistributedValues) for v in self._copied.values()):
            self._copied = {}
        elif _bytes(self.variables) > MOST_WITH_SLOTS:
            scalars = {key: v for key, v in self.slots.items() if len(v.shape) == 0}
            self._copied = self.weights | scalars if _bytes(self.weights) <= MOST_BYTES else {}

    def copy(self, step: int) -> Checkpoint | None:
        if not self._copied:
            return None
        values = {key: v.value.numpy() for key, v in self._copied.items()}
        return Checkpoint(step, values, frozenset(k for k, v in values.items() if is_bad(v)))

    def bad(self) -> set[int]:
        return {key for key, v in self._copied.items() if is_bad(tf.convert_to_tensor(v.value))}

    def rewind(self, checkpoint: Checkpoint) -> None:
        for key, variable in self.variables.items():
            if key in checkpoint.values:
                variable.value.assign(checkpoint.values[key])
            elif key in self.slots and len(variable.shape) > 0:
                variable.value.assign(tf.zeros_like(variable.value))


def is_bad(value: Any) -> bool:
    array = np.asarray(value)
    # NumPy files bfloat16 under "V".
    return array.dtype.kind in "fV" and not np.isfinite(array).all()


def _bytes(variables: dict[int, Any]) -> int:
    return sum(math.prod(v.shape) * v.value.dtype.size for v in variables.values())
