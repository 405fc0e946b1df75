"""Runs steps again from an older copy of the state, to see which tensors went bad first."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from ..run.schema import Schema, Tensor
from . import private, scalars
from .harvest import harvest
from .layout import Layout
from .replay_state import Checkpoint, State, is_bad
from .taps import Recording, variable_key

# Operations whose effects no saved variable could undo.
_LASTING = ("PyFunc", "Write", "Insert", "Iterator", "queue", "Collective", "Nccl")


class CannotReplay(Exception):
    """The step does something that we could not take back."""


@dataclass(frozen=True)
class Failure:
    """The first replayed step that went bad."""

    step: int
    loss_is_bad: bool
    bad: list[tuple[str, str]]  # the kind and layer of each tensor that had been finite before
    schema: Schema


class Replay:
    """A step in a function of its own, so that its random operations have streams of their own.

    Use it in a `with` block, which puts back every variable that the step touched.
    """

    def __init__(self, step: Callable[[Any], Any], models: Sequence[Any], state: State) -> None:
        self._step, self._models, self._state = step, models, state
        self._saved: dict[int, tuple[Any, Any]] = {}
        self._layouts: list[Layout] = []
        self._inner = tf.function(self._traced, autograph=False)
        self._function = tf.function(self._saving, autograph=False, reduce_retracing=True)

    def __enter__(self) -> "Replay":
        self._save([variable.value for variable in self._state.variables.values()])
        return self

    def __exit__(self, *_: object) -> None:
        for variable, value in self._saved.values():
            variable.assign(value)

    def _save(self, variables: Sequence[Any]) -> None:
        for variable in variables:
            if id(variable) not in self._saved:
                self._saved[id(variable)] = (variable, tf.identity(variable))

    def _saving(self, batch: Any) -> Any:
        # A finished trace lists all it touches: metrics, generators, and the user's own variables.
        touched = self._inner.get_concrete_function(batch).variables
        with tf.init_scope():
            self._save(touched)
        return self._inner(batch)

    def _traced(self, batch: Any) -> Any:
        with Recording() as recording:
            result = self._step(batch)
        graph = tf.compat.v1.get_default_graph()
        for operation in private.operation_types(graph):
            if any(word in operation for word in _LASTING):
                raise CannotReplay(f"the step runs the operation {operation}")
        found = scalars.collect(recording, result, ())
        losses = [value for name, value in found.items() if scalars.is_loss(name)]
        layout, tensors = harvest(recording, self._models)
        self._layouts.append(layout)
        return {len(self._layouts) - 1: (losses[:1], tensors)}

    def run(
        self,
        checkpoint: Checkpoint,
        batches: Sequence[tuple[int, Any]],
        prepare: Callable[[int], None],
    ) -> Failure | None:
        """Train from the checkpoint until the loss or the state goes bad."""
        self._state.rewind(checkpoint)
        usual: set[tuple[str, str]] = set()
        previous = None
        for step, batch in batches:
            prepare(step)
            ((number, (losses, tensors)),) = self._function(batch).items()
            layout, spoiled = self._layouts[number], self._state.bad() - checkpoint.bad
            loss_is_bad = any(map(is_bad, losses))
            if not (loss_is_bad or spoiled):
                previous = (layout, tensors)
                continue
            if previous:
                # A mask of -inf is no fault. A gradient that loss scaling skipped may be one now.
                usual = {pair for pair in _bad(*previous) if pair[0] == "activation"}
            bad = [pair for pair in _bad(layout, tensors) if pair not in usual]
            owners = {variable_key(weight.variable): weight.layer for weight in layout.weights}
            if previous is None:
                bad += [("weight", owners[key]) for key in checkpoint.bad if key in owners]
            bad += [("update", owners[key]) for key in spoiled if key in owners]
            if spoiled and not bad:
                bad = [("update", "")]  # only the optimizer's own variables
            outputs = [Tensor("activation", o.name, o.layer) for o in layout.outputs if o.layer]
            return Failure(step, loss_is_bad, bad, Schema(layout.layers, outputs))
        return None


def _bad(layout: Layout, tensors: Mapping[int, Any] | Sequence[Any]) -> list[tuple[str, str]]:
    places = [("gradient", w.layer, w.gradient.values) for w in layout.weights if w.gradient]
    for output in layout.outputs:
        for piece in output.pieces if output.layer else ():
            places.append(("activation", output.layer, piece.values))
            if piece.gradient:
                places.append(("activation_gradient", output.layer, piece.gradient.values))
    return [(kind, layer) for kind, layer, place in places if is_bad(tensors[place])]
