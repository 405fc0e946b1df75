"""The weights that a run began with, and the first samples that it trained on."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from ..data.batch import Batch
from ..data.structure import leaves
from ..evidence.recent_batches import fields
from ..protocols.model import Model
from ..protocols.state import Variable
from ..protocols.tensors import Array
from ..record.context import ObserverContext
from ..record.observer import Observer, Training
from ..record.sample import Sample
from ..record.weight_copies import COPIES
from ..run.errors import attempt

Place = tuple[str, int]  # a layer, and which of its weights. A copy's has the same

_SAMPLED = 4096  # values of a frozen weight that there is no room for, to see whether it changes
_FIRST_ROWS, _MOST_VALUES = 4, 1 << 20


@dataclass(eq=False)
class _FirstValues:
    shape: tuple[int, ...]
    values: Array
    stride: int = 1  # above 1, the values are only a sample


class FirstWeights(Observer):
    title = "Keeping the first weights"

    def __init__(self, context: ObserverContext, shares_a_frame: bool) -> None:
        """With `shares_a_frame`, every weight is in the first frame, whose copy will do."""
        self.step = 0  # that they come before
        self._context, self._memory = context, context.memory
        self._shares, self._is_first = shares_a_frame, True
        self._by_layer: dict[str, list[_FirstValues]] | None = None
        self._rows: list[Array] | None = None  # of the first batch's first input, if it had one

    def on_begin(self, training: Training) -> None:
        self._model, self._inside_fit = training.model, training.inside_fit
        if self._is_first and not self._shares:
            self._copy()

    def before_sample(self, step: int) -> None:
        if self._is_first and self._shares:
            self._copy()

    def _copy(self) -> None:
        """Unless the frame's copy will do. Frozen weights are left out if there is no room."""
        if not self._model.is_built:
            return
        state = _weights(self._model)
        size, room = sum(variable.nbytes for variable in state), self._memory.room("first weights")
        if self._shares and COPIES * size <= self._memory.room("weights"):
            return
        strides = [_stride(variable) if size > room else 1 for variable in state]
        size = sum(v.nbytes // stride for v, stride in zip(state, strides, strict=True))
        if state and size <= room:
            self._memory.hold("first weights", size)
            kept = map(self._read, state, strides)
            self._keep(zip((variable.layer or "" for variable in state), kept, strict=True))
            self._is_first = False

    def _read(self, variable: Variable, stride: int) -> _FirstValues:
        if stride == 1:
            return _FirstValues(variable.shape, variable.read())
        sample = self._model.tensors.every((variable.peek or variable.read)(), stride)
        return _FirstValues(variable.shape, sample, stride)

    @property
    def wants_samples(self) -> bool:
        return self._is_first

    def on_sample(self, sample: Sample) -> None:
        self._is_first = False
        if self._shares and self._memory.holds_whole_weights:
            weights = sample.weights.items()
            self._keep(
                (sample.layer_of[name], _FirstValues(tuple(w.shape), w)) for name, w in weights
            )
            self.step = sample.step

    def can_wait(self, step: int, loss: float) -> bool:
        return self._rows is not None

    def on_step(self, step: int, batch: object) -> None:
        if self._rows is None:
            self._rows, tensors = [], self._model.tensors
            with attempt("Keeping the first samples"):
                x = leaves(fields(batch, self._inside_fit).x)[0]
                if not tensors.is_composite(x) and math.prod(x.shape[1:]) <= _MOST_VALUES:
                    self._rows = [tensors.owned(tensors.cut(x, 0, _FIRST_ROWS))]

    def on_end(self) -> None:
        """From now on they hold no memory of the library's or of its device."""
        for kept in (one for some in (self._by_layer or {}).values() for one in some):
            kept.values = np.array(self._model.tensors.to_numpy(kept.values))
        if self._rows:
            self._rows = [np.array(self._model.tensors.to_numpy(self._rows[0]))]

    def on_memory_shortage(self) -> None:
        self._by_layer, self._rows = None, []

    def _keep(self, weights: Iterable[tuple[str, _FirstValues]]) -> None:
        self._by_layer, self.step = {}, self._context.step
        for layer, kept in weights:
            self._by_layer.setdefault(layer, []).append(kept)

    def check_kept(self) -> None:
        if self._by_layer is None:
            raise ValueError(
                "try_fixes starts from the first weights, and this Watch did not keep them. It "
                "keeps up to about 250 MB of trainable weights, unless it has rules=False. Freeze "
                "more of the model, or try a smaller one, under a Watch with the usual rules."
            )

    def began_with(self, data: Batch) -> bool:
        """Whether the first batch was the start of this data, which was then not shuffled."""
        if not self._rows:
            return False
        seen = self._model.tensors.to_numpy(self._rows[0])
        start = leaves(data.x)[0][: len(seen)]
        return len(seen) > 1 and np.array_equal(start.astype(seen.dtype), seen)

    def unchanged(self) -> dict[Place, int]:
        """The frozen weights that are as they were, each with its `Variable.key`."""
        to_numpy = self._model.tensors.to_numpy
        return {
            place: variable.key
            for place, variable, kept in self._paired(self._model)
            if variable.is_frozen or kept.stride > 1
            if np.array_equal(
                to_numpy(self._read(variable, kept.stride).values), to_numpy(kept.values)
            )
        }

    def notes(self, unchanged: Collection[Place]) -> list[str]:
        """How the trials' start differs from that of the user's training."""
        paired, notes = self._paired(self._model), []
        if self.step:
            notes.append(
                f"The trials start from the weights of step {self.step:,}, where this Watch took "
                "over the run, with a new optimizer."
            )
        if lost := {p[0] for p, _, kept in paired if kept.stride > 1 and p not in unchanged}:
            notes.append(
                f"{len(lost):,} layers, such as {min(lost)}, were frozen at first and changed "
                "later. Their first weights were not kept, so they start as they are now."
            )
        return notes

    def write_to(self, copy: Model, unchanged: Collection[Place]) -> None:
        """The unchanged ones are left alone, since the copy may share them."""
        for place, variable, kept in self._paired(copy):
            if kept.stride == 1 and place not in unchanged:
                variable.write(np.array(copy.tensors.to_numpy(kept.values)))

    def _paired(self, model: Model) -> Iterator[tuple[Place, Variable, _FirstValues]]:
        """A frame has no weights of integers, so a Keras layer may have more than were kept."""
        by_layer, taken = self._by_layer or {}, Counter[str]()
        for variable in _weights(model):
            layer = variable.layer or ""
            for kept in by_layer.get(layer, [])[taken[layer] : taken[layer] + 1]:
                if kept.shape == variable.shape:
                    yield (layer, taken[layer]), variable, kept
                    taken[layer] += 1
        if missing := [layer for layer, kept in by_layer.items() if taken[layer] < len(kept)]:
            raise ValueError(f"The model no longer has the weights that {missing[0]!r} began with.")


def _weights(model: Model) -> list[Variable]:
    return [variable for variable in model.state() if variable.layer and not variable.is_slot]


def _stride(variable: Variable) -> int:
    return math.prod(variable.shape) // _SAMPLED | 1 if variable.is_frozen else 1
