"""Sets up the capture of a sampled step, and turns what it gathered into a Capture."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ....protocols.isolation import CannotIsolate
from ....protocols.layout import Capture
from ....record.recorder import Recorder
from ....run.errors import contain
from .. import private
from ..capture import tapping
from ..capture.maker import CaptureMaker
from ..capture.outputs import Outputs
from ..capture.spares import Spares
from ..capture.weights import free_bytes
from ..structure.links import KnownWalks
from .optimizers import OptimizerLog
from .reach import Reach
from .sampled import SampledStep
from .step import OpenStep

_RERUN = (
    "The model runs compiled or on several GPUs, where no hook can look in. Its activations and "
    "their gradients come from an extra, eager pass over each sampled batch, in which dropout may "
    "differ. Weights, their gradients and updates are those of training itself."
)
_UNSEEN = (
    "No call of the model was seen, so activations are not recorded. If it is compiled, give the "
    "Watch what `torch.compile(model)` returned. A model that is called inside a compiled function "
    "or under `vmap` cannot be seen into."
)
_FLATTENED = (
    "FullyShardedDataParallel has flattened the sharded parameters, so weights, their gradients, "
    "updates and the gradient's norm are not recorded. Under `fully_shard` they are."
)
_LATE_WEIGHTS = (
    "There is no room in the memory budget for a copy of the weights, so the extra pass that gives "
    "activations and their gradients uses the weights as they are after the step's update."
)


class Sampler:
    """An unsampled step never comes here, except to `drop` what it kept."""

    def __init__(self, recorder: Recorder, reach: Reach, logs: Sequence[OptimizerLog]) -> None:
        self.is_on = True  # until a capture fails
        self._recorder, self._store, self._reach, self._logs = recorder, recorder.store, reach, logs
        self._maker, self._sees_outputs = CaptureMaker(), True
        self._spares, self._walks = Spares(), KnownWalks()
        self._on_tap: tapping.Note | None = None

    def begin(
        self, step: OpenStep, guarded: Callable[[Any], Any], on_tap: tapping.Note, averaged: bool
    ) -> None:
        """`on_tap` is told of each `tw.tap` until the step is over.

        With `averaged`, other processes or an engine have a hand in the weights' gradients.
        """
        recorder, copies, nodes = self._recorder, self._recorder.weight_copies, self._reach.nodes
        assert step.calls is not None
        recorder.memory.limit_to(free_bytes(nodes))
        whole, wanted, spares = recorder.needs_whole_tensors, recorder.selection, self._spares
        spares.begin(recorder.memory.spare)
        sampled = SampledStep(nodes, wanted, self._logs, copies, spares, whole, averaged)
        sampled.read_weights()
        step.sampled = sampled
        if self._sees_outputs:
            self._walks.begin_step()
            room = copies.limits.step_bytes
            step.calls.outputs = Outputs(wanted, guarded, room, spares, self._walks)
            self._on_tap = on_tap
            tapping.listening.append(on_tap)

    def capture(self, step: OpenStep, workers: int) -> Capture | None:
        """None if memory ran out. `workers` share the batch."""
        store, sampled, calls = self._store, step.sampled, step.calls
        assert sampled is not None and calls is not None
        if calls.opaque and not self._reach.is_sharded:
            store.notice(_RERUN)
            if not sampled.has_whole_weights:
                store.notice(_LATE_WEIGHTS)
            sampled.look_inside(calls, lambda error: self.fail(step, error))
        if step.sampled is None:
            return None
        if not calls.trained and not private.moved():
            store.warn(_UNSEEN)
        if self._reach.is_flattened:
            store.warn(_FLATTENED)
        has_backward = bool(step.passes or sampled.gradients)
        return sampled.capture(self._maker, calls, has_backward, step.scale, workers)

    def drop(self, step: OpenStep) -> None:
        """Free the step's copies. If it is not over, it goes on unsampled."""
        self._unhook(step)
        if step.calls is not None:
            step.calls.clear()
        if step.sampled is not None:
            self._spares.end()
        step.sampled, step.weights = None, {}

    def let_go(self, step: OpenStep) -> None:
        self.drop(step)
        self._spares.clear()

    def fail(self, step: OpenStep, error: Exception) -> None:
        """Give up as little as a fault in one of our hooks demands."""
        self._unhook(step)
        if self._recorder.survives(error):
            return
        if step.calls is None or step.calls.outputs is None:
            contain(error, "Part of a step could not be recorded", self._store.warn)
            return
        step.calls.outputs, self._sees_outputs = None, False
        if isinstance(error, CannotIsolate):
            self._store.warn(f"Activations are not recorded: they need an extra pass, and {error}.")
        else:
            contain(error, "Activations are no longer recorded", self._store.warn)

    def _unhook(self, step: OpenStep) -> None:
        if step.calls is not None and step.calls.outputs is not None:
            step.calls.outputs.release()
        if self._on_tap in tapping.listening:
            tapping.listening.remove(self._on_tap)
        self._on_tap = None


def note_tap(step: OpenStep, name: str, tensor: torch.Tensor) -> None:
    calls = step.calls
    if calls and calls.outputs and (calls.depth or torch.is_grad_enabled()):
        calls.outputs.note(name, tensor)
