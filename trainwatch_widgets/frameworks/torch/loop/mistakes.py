"""Notices what only a hand-written loop gets wrong. `diagnose/kinds/loop_mistake.py` judges it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import nn

from ....protocols.loop import LoopReport, Mistake
from .. import private, shards
from ..structure.tree import Node
from ..tensors import TENSORS
from .optimizers import OptimizerLog

_UPDATES_UNCLEARED = 3  # in a row, each made on top of the last one's gradients
_STEPS_IN_EVAL = 10
_PATIENCE = 30  # steps. Loss scaling may skip the first twenty
# A loop that neither steps nor clears may be accumulating, for up to this many steps or an epoch.
_LONGEST_ACCUMULATION = 2048


class _Habits:
    """What happens to one optimizer's gradients. One parameter's gradient stands for all."""

    def __init__(self) -> None:
        self.weight: torch.Tensor | None = None
        self.has_ever_stepped = False
        self.piled = 0  # steps whose gradients wait for an update
        self.discarded = 0  # steps whose gradients were cleared with no update
        self.uncleared = 0
        self.stepped_after = 0  # the number of the backward pass that its last update followed
        self.clears_unseen = False  # as `grad.data.zero_()` does
        self._left: tuple[int, int] | None = None  # the gradient's id and version
        self._is_used = False  # an update has used the gradient, and nothing has cleared it
        self._was_nonzero: torch.Tensor | None = None

    def backward_begins(self) -> None:
        gradient = None if self.weight is None else self.weight.grad
        if gradient is None:
            self.discarded, self.piled = self.discarded + self.piled, 0
        if gradient is None or self._left != (id(gradient), private.version(gradient)):
            self._is_used = False
        elif self._is_used and not self.clears_unseen and self.uncleared < _UPDATES_UNCLEARED:
            values = gradient.coalesce().values() if gradient.is_sparse else shards.local(gradient)
            is_nonzero = values.any()
            earlier = self._was_nonzero
            self._was_nonzero = is_nonzero if earlier is None else is_nonzero & earlier

    def backward_ended(self, log: OptimizerLog) -> None:
        if self.weight is None or self.weight.grad is None:
            given = (p for p in reversed(log.parameters) if p.grad is not None)
            self.weight, self._is_used = next(given, None), False
        self._note_gradient()

    def stepped(self, log: OptimizerLog) -> None:
        self.has_ever_stepped = True
        if log.norm is None:  # no backward pass since the last update
            return
        self.uncleared = self.uncleared + 1 if self._is_used and not self.clears_unseen else 0
        if self.uncleared == _UPDATES_UNCLEARED and self._was_nonzero is not None:
            self.clears_unseen = not TENSORS.to_numpy(self._was_nonzero)  # one wait, in all
        if self.clears_unseen or not self.uncleared:
            self.uncleared, self._was_nonzero = 0, None
        self._is_used = True
        self._note_gradient()

    def _note_gradient(self) -> None:
        gradient = None if self.weight is None else self.weight.grad
        self._left = None if gradient is None else (id(gradient), private.version(gradient))


class Mistakes:
    """It also learns over how many steps the loop accumulates, which other rules must know."""

    def __init__(self, logs: Sequence[OptimizerLog]) -> None:
        self._habits = {log: _Habits() for log in logs}
        self.report = LoopReport()
        self._passes = 0  # backward passes so far
        self._found: dict[tuple[str, str | None], Mistake] = {}
        self._first_step: int | None = None
        self._step = self._epochs = self._in_eval = self._cleared_at = 0
        self._evaluating: list[Node] | None = None  # in eval mode, in each of this step's passes
        self._accumulation = self._longest = 1
        self._frozen: set[int] = set()  # parameters that were, when first seen
        self._still_frozen: list[torch.Tensor] = []  # on the newest sampled step

    @property
    def discards_gradients(self) -> bool:
        """Whether the loop clears its gradients with no update, and so is not accumulating."""
        return all(one.discarded and not one.has_ever_stepped for one in self._habits.values())

    def backward_begins(self, networks: Iterable[Node]) -> None:
        """`networks` are the model and the modules that the loop calls."""
        self._passes += 1
        evaluating = networks if self._evaluating is None else self._evaluating
        self._evaluating = [node for node in evaluating if not node.module.training]
        for habits in self._habits.values():
            habits.backward_begins()

    def backward_ended(self) -> None:
        for log, habits in self._habits.items():
            habits.backward_ended(log)

    def optimizer_stepped(self, log: OptimizerLog) -> None:
        habits = self._habits[log]
        habits.stepped(log)
        habits.stepped_after = self._passes

    def step_ended(self, step: int, nodes: Sequence[Node]) -> None:
        self._step = step
        if self._is_routine():
            self._cleared_at, self._in_eval, self._evaluating = step, 0, None
            return
        self._first_step = step if self._first_step is None else self._first_step
        for number, (log, habits) in enumerate(self._habits.items()):
            habits.piled += log.norm is not None
            if log.has_stepped:
                self._longest, habits.piled = max(self._longest, habits.piled), 0
            if habits.uncleared or self._found:
                holds, since = habits.uncleared >= _UPDATES_UNCLEARED, self._cleared_at
                self._set("zero_grad", holds, since, optimizer=self._name(number, log))
        if all(log.has_stepped and not h.uncleared for log, h in self._habits.items()):
            self._cleared_at = step
        self._learn_accumulation()
        self._learn_losses()
        self._check_mode(nodes)
        if self._found or step - self._first_step >= _PATIENCE:
            self._check_updates(is_over=False)

    def _is_routine(self) -> bool:
        """Whether the only optimizer has just used one fresh gradient, in training mode."""
        if self._first_step is None or self._found or self._evaluating != []:
            return False
        if len(self._habits) != 1 or self._accumulation != self._longest:
            return False
        ((log, habits),) = self._habits.items()
        return log.has_stepped and not habits.piled and not habits.uncleared

    def epoch_ended(self) -> None:
        self._epochs += 1

    def training_ended(self) -> None:
        if self._first_step is not None and self._step - self._first_step >= _PATIENCE:
            self._check_updates(is_over=True)

    @property
    def has_unfrozen(self) -> bool:
        """Whether a parameter that was frozen on the newest sampled step is trainable now."""
        return any(weight.requires_grad for weight in self._still_frozen)

    def check_parameters(self, nodes: Sequence[Node], reached: Iterable[int]) -> None:
        """On a sampled step. `reached` has the ids of the parameters that got a gradient."""
        held = {id(p): p for log in self._habits for p in log.parameters}
        own = {id(p): (node, p) for node in nodes for p in node.parameters.values()}
        self._still_frozen = [p for _, p in own.values() if not p.requires_grad]
        self._frozen.update(map(id, self._still_frozen))
        left_out = [key for key in reached if key in own and key not in held] if held else []
        # An optimizer may well have only the head, or a loss's own parameters too.
        has_strays = any(
            k not in own and p.requires_grad and p.grad is None for k, p in held.items()
        )
        is_astray = has_strays or not held.keys() & own.keys()
        for name, keys in (
            ("parameters", left_out if is_astray else []),
            ("unfrozen", [] if is_astray else [key for key in left_out if key in self._frozen]),
        ):
            layers = [node.name for key, (node, _) in own.items() if key in keys]
            self._set(name, bool(keys), self._step, [*dict.fromkeys(layers)])

    def _learn_accumulation(self) -> None:
        waiting = [habits.piled for habits in self._habits.values() if not habits.has_ever_stepped]
        is_first_update = waiting and len(waiting) == len(self._habits)
        steps = 1 << max(waiting).bit_length() >> 1 if is_first_update else self._longest
        if max(steps, 1) != self._accumulation:
            self._accumulation = max(steps, 1)
            self.report = replace(self.report, accumulation=self._accumulation)

    def _learn_losses(self) -> None:
        """Between the updates of adversaries there is a backward pass, since each has its loss."""
        if len(self._habits) > 1 and all(one.has_ever_stepped for one in self._habits.values()):
            one_loss = len({one.stepped_after for one in self._habits.values()}) == 1
            if one_loss != self.report.one_loss:
                self.report = replace(self.report, one_loss=one_loss)

    def _check_updates(self, is_over: bool) -> None:
        assert self._first_step is not None
        self._set("backward", not self._passes, self._first_step)
        # One optimizer may wait its turn while another trains, as a GAN's discriminator does.
        takes_turns = any(habits.has_ever_stepped for habits in self._habits.values())
        for number, (log, habits) in enumerate(self._habits.items()):
            if habits.has_ever_stepped and not self._found:
                continue
            is_long = habits.piled > _LONGEST_ACCUMULATION or self._epochs > 1
            is_proven = is_over or (not takes_turns and (habits.discarded >= _PATIENCE or is_long))
            holds = (
                not habits.has_ever_stepped and habits.piled + habits.discarded > 0 and is_proven
            )
            self._set("step", holds, self._first_step, optimizer=self._name(number, log))

    def _check_mode(self, nodes: Sequence[Node]) -> None:
        evaluating, self._evaluating = self._evaluating, None
        if evaluating is None:  # no backward pass
            return
        self._in_eval = self._in_eval + 1 if evaluating else 0
        if self._in_eval == _STEPS_IN_EVAL or (not evaluating and self._found):
            held = {id(p) for log in self._habits for p in log.parameters}
            layers = [name for top in evaluating for name in _switched_off(top, nodes, held)]
            self._set(
                "eval", bool(layers), self._step + 1 - self._in_eval, [*dict.fromkeys(layers)]
            )

    def _name(self, number: int, log: OptimizerLog) -> str:
        kind = type(log.optimizer).__name__
        return f"{kind} (optimizer {number + 1})" if len(self._habits) > 1 else kind

    def _set(
        self,
        name: str,
        holds: bool,
        since: int,
        layers: Sequence[str] = (),
        optimizer: str | None = None,
    ) -> None:
        known = self._found.get((name, optimizer))
        if holds == (known is not None and known.cleared is None):
            return
        if known is None:
            self._found[name, optimizer] = Mistake(name, since, tuple(layers), optimizer)
        else:
            self._found[name, optimizer] = replace(known, cleared=None if holds else self._step)
        self.report = replace(self.report, mistakes=tuple(self._found.values()))


def _switched_off(top: Node, nodes: Sequence[Node], held: set[int]) -> list[str]:
    """The layers of a module that is being trained which its `eval()` has switched off."""
    inside = [node for node in nodes if node.is_inside(top)]

    def is_trained(node: Node) -> bool:
        return any(
            p.requires_grad and (id(p) in held or not held) for p in node.parameters.values()
        )

    def matters(node: Node) -> bool:
        module = node.module
        if isinstance(module, private.BatchNorm):
            # `backbone.eval()` is a common way to freeze a part's statistics.
            return top.parent is None and module.track_running_stats and is_trained(node)
        if isinstance(module, nn.RNNBase | nn.MultiheadAttention):
            return module.dropout > 0
        return isinstance(module, private.Dropout) and module.p > 0

    if not any(map(is_trained, inside)):
        return []
    return [node.name for node in inside if not node.module.training and matters(node)]
