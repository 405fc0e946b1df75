"""What the calls of modules show of one training step."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from math import prod
from typing import Any

import torch

from .. import nests, private
from ..capture.outputs import Outputs, Use, Visit
from ..capture.returned import first_rows
from ..capture.taps import Call
from ..loss.graph import Named
from ..loss.layouts import mark
from ..passes.probes import logits_of
from ..passes.reruns import Rerun
from ..structure.tree import Node

_MOST_RERUNS = 4  # calls of an unsampled step that are kept in case it goes wrong
_MOST_CALLS = 1024  # more than this are no one step's: the loop is validating with gradients on
_MOST_COPIED = 16 << 20  # bytes of a prediction
_MOST_HELD = 4 << 20  # bytes of a prediction that is held until its step ends
_OTHER_OUTPUT = "an output besides the prediction"


@dataclass(eq=False)
class Entered:
    """A call that is under way or, for an outermost one, has been made."""

    node: Node
    is_outermost: bool = False
    is_opaque: bool = False
    is_again: bool = False  # a checkpoint makes it a second time
    is_training: bool = True
    is_reached: bool = False  # a gradient has come back to it
    use: Use | None = None
    visit: Visit | None = None
    rerun: Rerun | None = None
    inputs: Any = None
    prediction: torch.Tensor | None = None
    returned: list[torch.Tensor] = field(default_factory=list)  # on a sampled step
    small_output: tuple[torch.Tensor, int] | None = None  # the prediction itself, and its version
    last_layer: str | None = None  # that gave the prediction
    terms: Mapping[str, torch.Tensor] = field(default_factory=dict)  # losses that it gave by name

    @property
    def layer(self) -> str | None:
        """The layer whose output is the prediction. Empty if none is, as after `x @ table.T`, and
        None if the step does not show."""
        if self.visit is None or self.prediction is None:
            return None
        uses = [use for use in self.visit.uses() if self.last_layer in (None, use.name)]
        sizes = [prod(given.copy.shape) for use in uses[-1:] for given in use.outputs]
        if not sizes:
            return None
        return uses[-1].name if self.prediction.numel() in sizes else ""


class Calls:
    """On a step that is not sampled, it hears only of the outermost calls."""

    def __init__(
        self,
        reached: Callable[[Entered, int, torch.Tensor], None],
        outputs: Outputs | None,
        keeps_reruns: bool,
        keeps_prediction: bool,
    ) -> None:
        """`reached` is the hook for the gradient at an outermost or opaque call's output."""
        self.outputs = outputs
        self.opaque: list[Rerun] = []
        self.depth = 0
        self._reached, self._keeps_prediction = reached, keeps_prediction
        self._reruns_left = _MOST_RERUNS if keeps_reruns else 0
        self._outermost: list[Entered] = []
        self._hooked: list[Entered] = []
        self._seen: set[str] = set()
        self._is_inside_opaque = False

    @property
    def trained(self) -> list[Entered]:
        """The outermost calls that were part of training, and not of validation."""
        reached = [one for one in self._outermost if one.is_reached]
        if len(reached) == len(self._outermost):
            return reached
        modules = {id(one.node.module) for one in reached}
        # A frozen part gets no gradient. Its newest call is the one that fed the others.
        unreached = {id(one.node.module): one for one in self._outermost if not one.is_reached}
        frozen = [one for key, one in unreached.items() if key not in modules]
        return [one for one in self._outermost if one.is_reached or one in frozen]

    def enter(self, call: Call) -> Entered | None:
        node, outputs = call.node, self.outputs
        if self._is_inside_opaque:
            return None
        if private.is_in_backward() and node.name in self._seen:
            if outputs is None or not outputs.awaits(node) or call.is_opaque:
                return None
            self.depth += 1
            return Entered(node, is_again=True, use=outputs.enter(call))
        self._seen.add(node.name)
        entered = Entered(node, not self.depth, call.is_opaque, is_training=node.module.training)
        if entered.is_outermost:
            self._add_outermost(entered, call)
        if outputs is not None and call.is_opaque:
            outputs.attention.take_off()  # a stand-in would make it compile again
            entered.rerun = Rerun(call, is_copied=True)
            self.opaque.append(entered.rerun)
            if entered.is_outermost:
                entered.visit = entered.rerun.visit
            else:
                outputs.visit.parts.append(entered.rerun.visit)
        elif outputs is not None:
            if entered.is_outermost:
                entered.visit = Visit()
                outputs.begin(call, entered.visit)
            entered.use = outputs.enter(call)
        elif entered.is_outermost and self._reruns_left:
            entered.rerun, self._reruns_left = Rerun(call, is_copied=False), self._reruns_left - 1
        self.depth, self._is_inside_opaque = self.depth + 1, call.is_opaque
        return entered

    def leave(self, entered: Entered, output: object) -> None:
        self.depth, self._is_inside_opaque = self.depth - 1, False
        outputs, use = self.outputs, entered.use
        if entered.is_outermost or entered.rerun:
            self._await_gradients(entered, output)
        if outputs is not None and use is not None and entered.is_again:
            outputs.leave_again(use, output)
        elif outputs is not None and use is not None:
            outputs.leave(use, output, entered.is_outermost)
        elif outputs is not None:
            outputs.pass_over(entered.node, output)
        if entered.is_outermost:
            self._note_prediction(entered, output)

    def forget_gradients(self) -> None:
        """Those so far came from a pass that failed, or that was not the loss's."""
        for one in self._outermost:
            one.is_reached = False
        if self.outputs is not None:
            self.outputs.forget_gradients()

    def _note_prediction(self, entered: Entered, output: object) -> None:
        if isinstance(output, Mapping):
            entered.terms = _named_terms(output)
        for made in nests.tensors_in(logits_of(output))[:1]:
            if made.ndim:  # a scalar is the model's own loss
                mark(made, entered)
            if self.outputs is not None:
                first = next(
                    (one.inputs for one in self._outermost if one.inputs is not None), None
                )
                entered.returned = first_rows(made, first)
            if _is_small(made):
                entered.small_output = made.detach(), private.version(made)
            if self._keeps_prediction:
                is_small = made.nbytes <= _MOST_COPIED  # the loop may change it in place
                entered.prediction = made.detach().clone() if is_small else made.detach()
                if self.outputs is not None and entered.use is not None:
                    entered.last_layer = self.outputs.name_of(made)

    def _add_outermost(self, entered: Entered, call: Call) -> None:
        if self._outermost:
            self._make_room_for(entered)
        self._outermost.append(entered)
        inputs = nests.only_tensors((*call.args, call.kwargs) if call.kwargs else call.args)
        entered.inputs = inputs[0] if inputs and len(inputs) == 1 else inputs

    def _make_room_for(self, entered: Entered) -> None:
        # Validation with gradients left on would fill the memory, so only its last call is kept.
        last = self._outermost[-1]
        is_validation = not last.is_training and not last.is_reached
        if (is_validation and last.node is entered.node) or self._is_full:
            self._forget(self._outermost.pop())
        # The loop has gone on without `step`, so its loss and targets will be the new batch's.
        is_alone = all(one.node is entered.node for one in self._outermost)
        with_inputs = [one for one in self._outermost if one.inputs is not None]
        for one in with_inputs if is_alone else ():
            if one.is_reached:
                one.inputs = one.prediction = one.small_output = None
        for one in with_inputs[1 : 1 - _MOST_RERUNS]:
            one.inputs = one.prediction = one.small_output = None
            one.returned = []

    def clear(self) -> None:
        """Free all that was kept. The loop's graph holds each call until its loss is dropped."""
        if self.outputs is not None:
            self.outputs.clear()
        for one in self._hooked:
            one.use = one.visit = one.rerun = one.inputs = one.prediction = one.small_output = None
            one.returned = []
        self.outputs, self.opaque, self._outermost, self._hooked = None, [], [], []
        self._reruns_left = 0

    @property
    def _is_full(self) -> bool:
        return len(self._outermost) >= _MOST_CALLS

    def _forget(self, entered: Entered) -> None:
        if entered in self._hooked:
            self._hooked.remove(entered)
        if entered.rerun in self.opaque:
            self.opaque.remove(entered.rerun)
        elif entered.rerun is not None:
            self._reruns_left += 1
        if self.outputs is not None and entered.visit is not None:
            self.outputs.forget(entered.visit)

    def _await_gradients(self, entered: Entered, output: object) -> None:
        made = nests.tensors_in(output)
        self._hooked.append(entered)
        if entered.rerun is not None:
            entered.rerun.gave(made, are_kept=self.outputs is None)
        for place, tensor in enumerate(made):
            if tensor.grad_fn is not None:  # so the hook goes with its graph
                tensor.register_hook(partial(self._reached, entered, place))
                if entered.is_outermost and tensor.ndim:
                    mark(tensor, _OTHER_OUTPUT)


def _named_terms(output: Mapping[Any, Any]) -> dict[str, torch.Tensor]:
    """The parts of its loss that a Hugging Face model gives, such as its router's "aux_loss"."""
    terms = {}
    for name, value in output.items():
        if str(name).endswith("_loss") and isinstance(value, torch.Tensor) and not value.ndim:
            terms[name] = value.detach()
            if "aux" in name or name.endswith("z_loss"):
                mark(value, Named(name))
    return terms


def _is_small(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided
    return is_plain and not tensor.is_nested and tensor.nbytes <= _MOST_HELD
