"""The tensors of one sampled step."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from ....protocols.layout import Capture, Wanted
from ....protocols.tensors import Array
from ....record.weight_copies import LiveWeight, Values, WeightCopies
from .. import private, shards
from ..capture.maker import CaptureMaker, WeightValues
from ..capture.spares import Spares
from ..capture.weights import kept, kept_gradient, measurable
from ..structure.tree import Node
from ..tensors import TENSORS
from .calls import Calls
from .optimizers import OptimizerLog


class SampledStep:
    def __init__(
        self,
        nodes: Sequence[Node],
        wanted: Wanted,
        logs: Sequence[OptimizerLog],
        copies: WeightCopies,
        spares: Spares,
        whole: bool,
        reads_averages: bool,
    ) -> None:
        """With `whole`, every tensor is copied, also past the budget.

        With `reads_averages`, a hook would see only this process's share of a gradient.
        """
        self.reads_averages = reads_averages
        self.before: Values = {}
        self.gradients: dict[int, Array] = {}  # by the id of the parameter; None if not watched
        self._nodes, self._wanted, self._copies, self._whole = nodes, wanted, copies, whole
        self._spares = spares
        self._logs = {id(weight): log for log in logs for weight in log.parameters}
        self._named: dict[str, torch.Tensor] = {}
        self._watched: set[int] = set()
        self._versions: dict[str, int] = {}  # of the trained weights, as they were read
        self._gradient_shards: dict[str, int] = {}
        self._count = sum(len(node.parameters) + len(node.buffers) for node in nodes)

    def read_weights(self) -> None:
        """Those that are not read yet. A lazy module has none until its first call."""
        if self.before and len(self.before) == self._count:
            return
        named, copies = dict(measurable(self._nodes, self._wanted, with_shards=True)), self._copies
        new = [name for name in named if name not in self.before]
        if self.before and not new:
            return
        self._named, self._watched = named, set(map(id, named.values()))
        live = {name: _live(name, weight) for name, weight in named.items()}
        copies.plan([*live.values()], self._whole)
        self.before |= copies.before(TENSORS, [live[name] for name in new])
        whole = {name: live[name].current() for name in new if copies.is_whole(name)}
        self.before |= zip(whole, self._spares.copies([*whole.values()]), strict=True)
        self._versions |= {n: private.version(named[n]) for n in new if named[n].requires_grad}

    @property
    def has_replaced_weights(self) -> bool:
        """Whether all were written since they were read, as when a checkpoint is loaded."""
        changed = [private.version(self._named[n]) != was for n, was in self._versions.items()]
        return bool(changed) and all(changed)

    def forget_weights(self) -> None:
        self.before = {}

    def take_gradient(self, weight: torch.Tensor, gradient: torch.Tensor | None) -> None:
        """`gradient` is what a hook got, and is None to take `weight.grad` as it is."""
        log, key = self._logs.get(id(weight)), id(weight)
        if log is None or not log.is_done:
            self.gradients[key] = None  # which frees that of an earlier pass
            if key in self._watched:
                stride = self._copies.limits.stride(weight.shape)
                self.gradients[key] = kept_gradient(weight, gradient, stride, self._spares)

    def take_averages(
        self, gradient_of: Callable[[torch.Tensor], tuple[torch.Tensor | None, int | None]]
    ) -> None:
        """`gradient_of` also gives the number of its shard, if that is not the weight's."""
        for name, weight in self._named.items():
            log = self._logs.get(id(weight))
            if weight.requires_grad and (log is None or not log.is_done):
                gradient, shard = gradient_of(weight)
                if shard is not None:
                    self._gradient_shards[name] = shard
                if gradient is not None:
                    self.gradients[id(weight)] = None  # which frees that of an earlier pass
                    # A sample of a part of a weight's gradient is no larger than one of all of it.
                    stride = self._copies.limits.stride(shards.local(weight).shape)
                    self.gradients[id(weight)] = kept(shards.local(gradient), stride, self._spares)

    @property
    def has_whole_weights(self) -> bool:
        """Whether the trained ones can be had as they were before the update."""
        if any(map(shards.is_split, self._named.values())):
            return False
        trained = (name for name, weight in self._named.items() if weight.requires_grad)
        return all(isinstance(self.before.get(name), torch.Tensor) for name in trained)

    def first_weights(self) -> dict[str, torch.Tensor]:
        """As the step began, and as they are now where there was no room for a copy."""
        pairs = ((name, self.before.get(name), weight) for name, weight in self._named.items())
        return {n: copy if isinstance(copy, torch.Tensor) else w.detach() for n, copy, w in pairs}

    def look_inside(self, calls: Calls, on_error: Callable[[Exception], Any]) -> None:
        """Run each compiled module again, eagerly, with the weights that this step began with."""
        weights = {id(self._named[name]): values for name, values in self.first_weights().items()}
        try:
            for rerun in calls.opaque if calls.outputs else ():
                assert calls.outputs is not None
                rerun.run(self._nodes, weights, calls.outputs)
        except Exception as error:
            on_error(error)

    def capture(
        self,
        maker: CaptureMaker,
        calls: Calls,
        has_backward: bool,
        scale: Array | None,
        workers: int,
    ) -> Capture:
        named = {n: w for n, w in self._named.items() if self._has_its_shape(n, w)}
        flags = {log: _applied(log) for log in set(self._logs.values())}
        # The frame is made before the next step, so it can read the weights where they lie.
        after: Values = {name: shards.local(weight) for name, weight in named.items()}
        large = [_live(n, w) for n, w in named.items() if not self._copies.is_whole(n)]
        values = WeightValues(
            {name: self.before[name] for name in named},
            after | self._copies.after(TENSORS, large),
            {n: g for n, w in named.items() if (g := self.gradients.get(id(w))) is not None},
            {name: flags[self._logs[id(w)]] for name, w in named.items() if id(w) in self._logs},
            self._gradient_shards,
            is_pending=self.reads_averages and not self.gradients,
        )
        visits = [one.visit for one in calls.trained if one.visit] if calls.outputs else []
        capture = maker.make(self._nodes, visits, values, has_backward, scale, workers)
        return replace(capture, returned=[x for one in calls.trained[-1:] for x in one.returned])

    def _has_its_shape(self, name: str, weight: torch.Tensor) -> bool:
        """One that the step has resized, such as an observer's range, has no update to show."""
        before = self.before.get(name)
        return before is not None and (before.shape == weight.shape or shards.is_split(weight))


def _live(name: str, weight: torch.Tensor) -> LiveWeight:
    is_frozen = not weight.requires_grad
    version = private.version(weight) if is_frozen else 0
    current = partial(shards.local, weight)
    own = current() if shards.is_split(weight) else weight
    return LiveWeight(name, tuple(own.shape), own.nbytes, is_frozen, current, version)


def _applied(log: OptimizerLog) -> Array:
    if log.overflow is None:
        return np.array(log.has_stepped, np.float32)
    return (log.overflow == 0).float()
