"""The first step that was not finite, kept so that the place where that began can be found.

On a CPU, the gradient's norm shows a NaN before the optimizer spreads it to the weights. So the
step's calls can be made again exactly. On a device the norm comes late, and nothing is kept.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from ....protocols.layout import Capture, everything
from ....protocols.step import APPLIED, BadStep, Scalars
from ....record.recorder import Recorder
from ....reduce.finite import find_non_finite
from .. import nests
from ..capture.maker import CaptureMaker, WeightValues
from ..capture.outputs import Outputs
from ..capture.weights import measurable
from ..passes.isolation import unguarded
from ..passes.reruns import Rerun
from ..structure.tree import Node
from ..tensors import TENSORS
from .reach import Reach
from .step import OpenStep


@dataclass(frozen=True, eq=False)
class KeptStep:
    step: int
    loss_is_bad: bool
    nodes: Sequence[Node]
    weights: Mapping[str, torch.Tensor]  # before the update, by name
    reruns: Sequence[Rerun]
    scale: torch.Tensor | None
    capture: Capture | None  # if the step was sampled
    last_update: int | None
    is_whole: bool
    room: float  # bytes, for the copies of outputs

    def retraced(self) -> BadStep | None:
        if (capture := self.capture or self._again()) is None:
            return None
        return BadStep(self.step, self.loss_is_bad, capture, self.last_update, self.is_whole)

    def _again(self) -> Capture | None:
        if not self.reruns or not self.weights:
            return None
        named = dict(measurable(self.nodes, everything))
        by_id = {id(named[name]): values for name, values in self.weights.items()}
        outputs = Outputs(everything, unguarded, self.room)
        gradients: dict[str, torch.Tensor] = {}
        for rerun in self.reruns:
            # Code between the calls made this, or the data had it, which the core looks for.
            if not _are_finite(nests.tensors_in(rerun.given)):
                return None
            made, found = rerun.run(self.nodes, by_id, outputs)
            if _are_finite(made) != _are_finite(rerun.outputs):  # other random numbers, say
                return None
            gradients |= {name: found[id(w)] for name, w in named.items() if id(w) in found}
        outputs.release()
        # The moving statistics had seen this step's batch already when they were copied.
        before = {n: w for n, w in self.weights.items() if isinstance(named[n], torch.nn.Parameter)}
        visits = [rerun.visit for rerun in self.reruns]
        values = WeightValues(before, gradients=gradients)
        return CaptureMaker().make(self.nodes, visits, values, True, self.scale)


class BadSteps:
    """Keeps the first bad step of a run, until the core asks for it."""

    def __init__(self, recorder: Recorder, reach: Reach) -> None:
        self._recorder, self._reach = recorder, reach
        self._kept: KeptStep | None = None
        self._last_update: int | None = None

    @property
    def needs_calls(self) -> bool:
        """Whether an unsampled step should keep its calls, in case it is the one."""
        return self._reach.is_on_host and not self._reach.is_sharded and self._kept is None

    def keep_weights_unless(self, step: OpenStep, is_finite: Callable[[], bool]) -> None:
        """After a backward pass, and so before the optimizer can spoil them."""
        if self._reach.is_on_host and self._kept is None and not step.weights and not is_finite():
            step.weights = self._weights_now(copies=True)

    def note_sound(self, number: int, found: Mapping[str, float]) -> None:
        if found.get(APPLIED, 1):
            self._last_update = number

    def keep_if_bad(
        self, number: int, step: OpenStep, numbers: Scalars, capture: Capture | None, is_alone: bool
    ) -> None:
        if not isinstance(numbers.values, np.ndarray) or self._kept is not None:
            return
        found = dict(zip(numbers.names, numbers.values.tolist(), strict=True))
        has_applied = bool(found.get(APPLIED, 1))
        loss_is_bad = not math.isfinite(found.get("loss", 0))
        if not loss_is_bad and (not has_applied or math.isfinite(found.get("gradient_norm", 0))):
            self.note_sound(number, found)
            return
        weights, sampled, trained = step.weights, step.sampled, step.trained
        if sampled is not None and sampled.has_whole_weights:
            weights = sampled.first_weights()
        elif not weights and not has_applied:
            weights = self._weights_now(copies=False)
        reruns = [one.rerun for one in trained if one.rerun]
        self._kept = KeptStep(
            *(number, loss_is_bad, self._reach.nodes, weights),
            reruns if len(reruns) == len(trained) else (),
            *(step.scale, capture and replace(capture, after={}), self._last_update),
            is_whole=is_alone and (capture is None or self._recorder.selection.is_all),
            room=self._recorder.memory.room("step"),
        )

    def witness(self) -> BadStep | None:
        """It is asked for once."""
        kept = self._kept
        self.let_go()
        return None if kept is None else kept.retraced()

    def let_go(self) -> None:
        if self._kept is not None:
            self._kept = replace(self._kept, weights={}, reruns=(), capture=None)

    def _weights_now(self, copies: bool) -> dict[str, torch.Tensor]:
        """With `copies`, those that an update may change are copied; none if there is no room."""
        named, memory = dict(measurable(self._reach.nodes, everything)), self._recorder.memory
        changing = {name for name, w in named.items() if copies and w.requires_grad}
        if sum(named[name].nbytes for name in changing) > memory.room("weights") // 2:
            return {}
        return {n: w.detach().clone() if n in changing else w.detach() for n, w in named.items()}


def _are_finite(tensors: Sequence[torch.Tensor]) -> bool:
    dense = [tensor for tensor in tensors if nests.is_measurable(tensor)]
    return not any(find_non_finite(TENSORS, dense).result())
