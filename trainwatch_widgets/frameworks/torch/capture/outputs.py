"""Gathers what the layers give during one step or pass."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ....protocols.layout import Wanted
from ....record.memory import is_out_of_memory
from ....reduce.activity import UnitAxes
from ....run.errors import describe
from .. import nests, private
from ..structure import roles
from ..structure.links import Applied, KnownWalks, Links
from ..structure.roles import Activation
from ..structure.tree import Node
from ..tensors import TENSORS
from .attention import (
    Arguments,
    Attended,
    AttentionTaps,
    Reader,
    bytes_to_keep,
    summarised_now,
)
from .by_tensor import ByTensor
from .output_copies import Copies, Copy
from .picks import Picks
from .plans import plan_for
from .spares import Spares
from .taps import Call

_NO_ROOM = "the memory budget has no room for the copy that it would be measured on"
_APPLY: dict[Activation, Callable[[torch.Tensor], torch.Tensor]] = {
    roles.RELU: torch.relu,
    roles.RELU6: torch.nn.functional.relu6,
    roles.HARD_SILU: torch.nn.functional.hardswish,
    roles.TANH: torch.tanh,
    roles.SIGMOID: torch.sigmoid,
}
_SAVE_THEIR_INPUT = (roles.RELU6, roles.HARD_SILU)  # for the others, autograd saves the result


@dataclass(eq=False)
class LayerOutput:
    """One output, in one call of its layer."""

    suffix: str  # "" for a layer's only output, else ":0", ":1", ...
    copy: Copy
    channels_first: bool = False
    bounds: tuple[float, float] | None = None
    mask: torch.Tensor | None = None  # false on padding


@dataclass(eq=False)
class Use:
    """One call of a layer. Without a node, the layer is a function or a tap."""

    name: str
    node: Node | None
    inbound: Sequence[str] = ()
    activation: Activation | None = None
    outputs: list[LayerOutput] = field(default_factory=list)
    no_output: str | None = None  # why none is measured
    no_attention: str | None = None
    mask: torch.Tensor | None = None  # false on padding, if the call was told where that is
    attended: list[Attended] = field(default_factory=list)
    picks: Picks | None = None  # if it is a router


@dataclass(eq=False)
class Visit:
    """What happened inside one outermost call, in the order in which calls ended."""

    inputs: list[LayerOutput] = field(default_factory=list)
    # The inside of a compiled module is a Visit of its own, which is filled in later.
    parts: "list[Use | Visit]" = field(default_factory=list)
    mask: torch.Tensor | None = None

    def uses(self) -> Iterator[Use]:
        for part in self.parts:
            yield from part.uses() if isinstance(part, Visit) else [part]


class Outputs:
    """Its owner calls `begin`, and passes on every call's `enter` and `leave`."""

    def __init__(
        self,
        wanted: Wanted,
        guarded: Callable[[Any], Any],
        room: float = math.inf,
        spares: Spares | None = None,
        walks: KnownWalks | None = None,
    ) -> None:
        """Past `room` bytes of copies, tensors are summarised in place."""
        self.visit = Visit()
        self._wanted, self._copies = wanted, Copies(guarded, room, spares)
        self._links = Links(self._found, self._walked, walks)
        self._picks: Picks | None = None  # of the newest router
        self._open: list[Use] = []
        self._newest: dict[str, Use] = {}  # by name, in the order of their last calls
        self._previous = ""  # the layer whose call ended last
        self._follows: dict[str, list[str]] = {}  # for a module with no weights, what came before
        self._copied = ByTensor[tuple[int, Copy]]()  # with the version that was copied
        self._names = ByTensor[str]()  # for a tensor outside any graph: its layer
        self._channels: tuple[bool, int] | None = None  # of the last layer that said: first, count
        self._without_graph: dict[str, list[Use]] = {}
        self._visits: dict[Use, Visit] = {}
        self.attention = AttentionTaps(guarded(self._attended))

    def begin(self, call: Call, visit: Visit) -> None:
        """Fill this Visit from now on. The call is an outermost one."""
        self.visit = visit
        mask = call.kwargs.get("attention_mask")
        visit.mask = mask != 0 if isinstance(mask, torch.Tensor) and mask.ndim == 2 else None
        given = nests.tensors_in((call.args, [*call.kwargs.values()]))
        # What a layer gave is no input of the model, though it may go into an outermost call.
        given = [x for x in given if x.grad_fn is None and not self._names.get(x) and x is not mask]
        for suffix, tensor in _measurable(given):
            self._names.put(tensor, "input")
            visit.inputs.append(LayerOutput(suffix, self._copies.add(tensor)))

    def enter(self, call: Call) -> Use:
        node, plan = call.node, plan_for(call.node)
        given = nests.tensors_in((*call.args, *call.kwargs.values()))
        inbound = [name for tensor in given for name in self._sources(tensor)]
        self._open.append(use := Use(node.name, node, [*dict.fromkeys(inbound)]))
        if plan.padding:
            use.mask = plan.padding(call.args, call.kwargs)
        if plan.experts:
            self._picks = use.picks = Picks(node, plan.experts, self._mask_of(use))
            self._links.walk_everywhere()
        if self._picks:
            self._picks.enter(node, given)
        self.attention.put_on(node.module)
        return use

    def leave(self, use: Use, output: object, is_outermost: bool = False) -> None:
        assert use.node is not None
        plan, measured = plan_for(use.node), _measurable(nests.tensors_in(output))
        if self._picks:
            self._picks.leave(use.node, output)
        use.activation = plan.activation
        if plan.may_end_in_function and measured:
            use.activation = self._links.ending(measured[0][1])
        for _, tensor in measured if plan.may_hold_layers else ():
            self._look_inside(use, tensor, is_outermost)
        del self._open[self._open.index(use) :]
        self._follow_attention()
        if plan.is_listed and output is not None:
            use.name = self._name_by_place(use.name) if plan.is_named_by_place else use.name
            self._record(use, measured, plan.channels_first)
            if self._picks:
                self._keep_if_routing(use, measured, self._picks)
        for _, tensor in measured if is_outermost else ():
            if copy := self._copy_of(tensor):
                self._copies.keep_prediction(copy, tensor)

    def note(self, name: str, tensor: torch.Tensor) -> None:
        """Record a tensor as if a layer of this name had given it."""
        self._record(Use(name, None, self._sources(tensor)), _measurable([tensor]))

    def pass_over(self, node: Node, output: object) -> None:
        """Note what a module gave that we could not see into."""
        for tensor in nests.tensors_in(output):
            self._links.mark(tensor, node.name)
        self._follow_attention()

    def name_of(self, output: torch.Tensor) -> str | None:
        """The layer that gave this tensor."""
        sources = self._sources(output)
        return sources[0] if len(sources) == 1 and sources[0] != "input" else None

    def awaits(self, node: Node) -> bool:
        """Whether it ran with no graph, as under reentrant checkpointing, which runs it again."""
        return bool(self._without_graph.get(node.name))

    def leave_again(self, use: Use, output: object) -> None:
        """In place of `leave`, for such a second run. It supplies the first one's gradients."""
        del self._open[self._open.index(use) :]
        self._follow_attention()
        first = self._without_graph[use.name].pop()
        measured = _measurable(nests.tensors_in(output))
        for given, (_, tensor) in zip(first.outputs, measured, strict=False):
            self._links.mark(tensor, first.name)
            if not given.copy.is_hooked:
                self._copies.await_gradient(given.copy, tensor)

    def forget(self, visit: Visit) -> None:
        """Give back the memory of a Visit that proves to be no part of training."""
        uses = [*visit.uses()]
        self._copies.drop(
            [one.copy for one in (*visit.inputs, *(g for u in uses for g in u.outputs))]
        )
        for use in uses:
            self._visits.pop(use, None)
        self._newest = {name: use for name, use in self._newest.items() if use in self._visits}
        self._previous, self._follows, self._without_graph = "", {}, {}
        self._copied.clear()

    def forget_gradients(self) -> None:
        self._copies.forget_gradients()

    def release(self) -> None:
        """Take off the hooks. The copies are then freed with the last Visit that has them."""
        self.attention.close()
        self._copies.release()
        self._links = Links(lambda _: None)  # it referred back to this object

    def clear(self) -> None:
        """Free the copies now. The loop's graph may hold on to a Visit for long."""
        self.release()
        self._copies.clear()
        for use in (*self._visits, *self._open):
            use.attended, use.picks = [], None
        self._picks = None

    def _keep_if_routing(
        self, use: Use, measured: Sequence[tuple[str, torch.Tensor]], picks: Picks
    ) -> None:
        """A router's scores are few, and its entropy needs them all."""
        if use.picks or not picks.has_returned:
            for given, (_, tensor) in zip(use.outputs, measured, strict=False):
                if tensor.shape[-1] == picks.experts:
                    self._copies.keep_prediction(given.copy, tensor)

    def _walked(self, node: Any, sources: Sequence[str]) -> None:
        if self._picks:
            self._picks.walked(node, sources)

    def _follow_attention(self) -> None:
        if self._open and (node := self._open[-1].node):
            self.attention.put_on(node.module)
        else:
            self.attention.take_off()

    def _attended(self, read: Reader, given: Arguments) -> None:
        use = self._open[-1]
        if use.node and not use.node.is_listed:  # the model's own code, which is no layer
            name = f"{self._previous.partition('.')[0]}.attention".lstrip(".")
            use = Use(name, None, self._sources(given["query"]))
        if not self._wanted(use.name):
            return
        query, is_copied = given["query"], self._copies.take_room(bytes_to_keep(given))
        operands = read(given, torch.clone if is_copied else torch.detach, self._mask_of(use))
        if operands is None:
            return
        if is_copied:
            use.attended.append(operands)
        elif private.is_dispatching() and (TENSORS.is_on_device(query) or "num_heads" in given):
            use.no_attention = _NO_ROOM  # selective checkpointing would count our products
        else:
            use.attended.append(summarised_now(operands, query.device))
        if use.node is None:
            self._add(use, self.visit, len(self.visit.parts))

    def _mask_of(self, use: Use) -> torch.Tensor | None:
        for one in (use, *reversed(self._open)):
            if one.mask is not None:
                return one.mask
        return self.visit.mask

    def _sources(self, tensor: torch.Tensor) -> Sequence[str]:
        if tensor.grad_fn is not None:
            return self._links.sources(tensor.grad_fn)
        return [name] if (name := self._names.get(tensor)) else []

    def _copy_of(self, tensor: torch.Tensor) -> Copy | None:
        """Unless the tensor has changed since. A block's output is often its last layer's."""
        known = self._copied.get(tensor)
        return known[1] if known and known[0] == private.version(tensor) else None

    def _look_inside(self, use: Use, output: torch.Tensor, is_outermost: bool) -> None:
        node = output.grad_fn
        if node is not None and use.activation and self._links.ending(output):
            for parent, _ in node.next_functions:  # the last function is the layer's own
                self._links.sources(parent)
        else:
            self._links.sources(node, is_final=is_outermost)

    def _record(
        self,
        use: Use,
        measured: Sequence[tuple[str, torch.Tensor]],
        channels_first: bool | None = None,
    ) -> None:
        if use.node is not None and not torch.is_grad_enabled():
            self._without_graph.setdefault(use.node.name, []).append(use)
        for _, tensor in measured:
            self._links.mark(tensor, use.name)
            if tensor.grad_fn is None and not self._names.get(tensor):
                self._names.put(tensor, use.name)
        self._add(use, self.visit, len(self.visit.parts))
        self._previous = use.name
        if not measured:
            use.no_output = "its output holds no dense floats"
        for i, (suffix, tensor) in enumerate(measured):
            swaps = _swaps_axes(use.node, tensor, i)
            is_first = self._has_channels_first(channels_first, tensor, swaps)
            if not self._wanted(use.name):
                continue
            # An LSTM's cell state, its last output, has no bounds.
            bounds = use.activation.bounds if use.activation and i == 0 else None
            known = self._copy_of(tensor)
            copy = self._give(use, suffix, tensor, swaps, UnitAxes(is_first, bounds), known)
            if copy and not known:
                self._copies.await_gradient(copy, tensor)
                self._copied.put(tensor, (private.version(tensor), copy))

    def _give(
        self,
        use: Use,
        suffix: str,
        tensor: torch.Tensor,
        swaps: bool,
        axes: UnitAxes,
        copy: Copy | None = None,
    ) -> Copy | None:
        """Note an output, which is copied unless a copy is given. None if it cannot be read."""
        mask = self._mask_of(use)
        leading = slice(1, None, -1) if swaps else slice(2)
        is_fit = mask is not None and tensor.ndim == 3 and tensor.shape[leading] == mask.shape
        try:
            mask = mask.to(tensor.device) if mask is not None and is_fit else None
            mask = None if axes.channels_first else mask
            copy = copy or self._copies.add(tensor, swaps, axes, mask)
        except (RuntimeError, TypeError) as error:  # such as a type with no kernel on its device
            if is_out_of_memory(error):
                raise
            use.no_output = f"it cannot be read: {describe(error)}"
            return None
        use.outputs.append(LayerOutput(suffix, copy, axes.channels_first, axes.bounds, mask))
        return copy

    def _add(self, use: Use, visit: Visit, place: int) -> None:
        visit.parts.insert(place, use)
        self._visits[use] = visit
        self._newest.pop(use.name, None)
        self._newest[use.name] = use

    def _name_by_place(self, name: str) -> str:
        """One ReLU module that follows several layers is several layers: "relu", "relu#2"."""
        follows = self._follows.setdefault(name, [])
        before = self._previous.partition("#")[0]
        if before not in follows:
            follows.append(before)
        return f"{name}#{count + 1}" if (count := follows.index(before)) else name

    def _found(self, applied: Applied) -> str | None:
        """Record a function's result as a layer named after what fed it: "fc1.relu"."""
        newest = (use for use in reversed(self._newest.values()) if use.name in applied.sources)
        source = next(newest, None)
        fed_by = source or (self._open[-1] if self._open else None)
        if fed_by is None:
            return None
        name = f"{fed_by.name.partition('.')[0]}.{applied.activation.name}"
        use = Use(name, None, applied.sources, applied.activation)
        if self._wanted(name):
            values = _result_of(applied)
            if values is None:
                return self._recomputed(use, applied, source)
            if values.ndim and values.numel():
                swaps = bool(source and source.node and _swaps_axes(source.node, values, 0))
                is_first = self._has_channels_first(None, values, swaps)
                axes = UnitAxes(is_first, applied.activation.bounds)
                if copy := self._give(use, "", values, swaps, axes):
                    self._copies.await_gradient_at(copy, applied.node)
        self._add_after(use, source)
        return name

    def _recomputed(self, use: Use, applied: Applied, source: Use | None) -> str | None:
        """Inside a checkpoint autograd keeps no result, so it is worked out from the input."""
        if not (applied.is_direct and source and source.outputs and applied.activation in _APPLY):
            return None
        given = source.outputs[0]
        if copy := self._copies.derive(given.copy, _APPLY[applied.activation]):
            self._copies.await_gradient_at(copy, applied.node)
            bounds = applied.activation.bounds
            use.outputs.append(LayerOutput("", copy, given.channels_first, bounds, given.mask))
        else:
            use.no_output = _NO_ROOM
        self._add_after(use, source)
        return use.name

    def _add_after(self, use: Use, source: Use | None) -> None:
        visit = self._visits[source] if source else self.visit
        self._add(use, visit, visit.parts.index(source) + 1 if source else len(visit.parts))

    def _has_channels_first(self, said: bool | None, tensor: torch.Tensor, swaps: bool) -> bool:
        """A layer that has not `said`, since it takes either kind, follows the last that has."""
        if tensor.ndim < 3:
            return False
        said = False if swaps else said
        if said is not None:
            self._channels = said, tensor.shape[1 if said else -1]
            return said
        if self._channels is not None:
            was_first, count = self._channels
            fits = {True: tensor.shape[1] == count, False: tensor.shape[-1] == count}
            if fits[was_first] or fits[not was_first]:
                return was_first if fits[was_first] else not was_first
        return tensor.ndim > 3


def _result_of(applied: Applied) -> torch.Tensor | None:
    if applied.activation not in _SAVE_THEIR_INPUT:
        return private.saved_result(applied.node)
    given = private.saved(applied.node, "self")
    return None if given is None else _APPLY[applied.activation](given)


def _measurable(tensors: Sequence[torch.Tensor]) -> list[tuple[str, torch.Tensor]]:
    found = [x for x in tensors if nests.is_measurable(x) and x.ndim and x.numel()]
    return [(f":{i}" if len(found) > 1 else "", tensor) for i, tensor in enumerate(found)]


def _swaps_axes(node: Node | None, output: torch.Tensor, index: int) -> bool:
    """Whether the samples are on its second axis."""
    if node is None or output.ndim != 3:
        return False
    if index:  # a recurrent layer's last states have them there, and attention's weights never
        return isinstance(node.module, torch.nn.RNNBase)
    return node.is_time_major
