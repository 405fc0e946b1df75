"""Names and numbers the tensors of a step or a pass, as the core takes them."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from ....protocols.layout import (
    AttentionCall,
    Capture,
    Gradient,
    Layout,
    Numbering,
    Output,
    Piece,
    Place,
    Weight,
)
from ....protocols.tensors import Array
from ....reduce.digest import Digest
from ....run.schema import Layer
from .. import nests, shards
from ..structure import roles
from ..structure.tree import Node
from ..tensors import TENSORS
from .outputs import LayerOutput, Use, Visit

_MOST_LAYOUTS = 16
_FLATTENED = "FullyShardedDataParallel has flattened it"
_OUT_OF_REACH = "its shard is offloaded or quantised"


@dataclass(eq=False)
class WeightValues:
    """What is known of the weights. Those that `before` lacks are not measured."""

    before: Mapping[str, Array] = field(default_factory=dict)  # by name; tensors or Digests
    after: Mapping[str, Array] = field(default_factory=dict)
    gradients: Mapping[str, Array] = field(default_factory=dict)
    applied: Mapping[str, Array] = field(default_factory=dict)  # 0 if its optimizer did nothing
    gradient_shards: Mapping[str, int] = field(default_factory=dict)  # unlike their weights'
    is_pending: bool = False  # the gradients can be read only once they have been accumulated


class CaptureMaker:
    """Makes one Layout for all steps that are alike, so that the core's plans serve again too."""

    def __init__(self) -> None:
        self._layouts: dict[Hashable, Layout] = {}

    def make(
        self,
        nodes: Sequence[Node],
        visits: Sequence[Visit],
        weights: WeightValues,
        backward: bool,
        scale: Array | None = None,
        workers: int = 1,
    ) -> Capture:
        """`scale` is what all gradients are still multiplied by. `workers` share the batch."""
        uses = [use for visit in visits for use in visit.uses()]
        inputs = next((visit.inputs for visit in visits if visit.inputs), [])
        inventory = _Inventory(nodes, uses, inputs, weights, scale, workers)
        if (layout := self._layouts.get(key := (inventory.key, backward))) is None:
            draft = _Draft(inventory, backward)
            draft.add_layers(nodes, uses)
            for given in inputs:
                draft.add_output("", given)
            for node in nodes:
                draft.add_weights(node, weights)
            layout = self._layouts[key] = draft.described()
        if len(self._layouts) > _MOST_LAYOUTS:
            del self._layouts[next(iter(self._layouts))]
        return Capture(layout, dict(enumerate(inventory.tensors)), weights.before, weights.after)


def is_sharded(node: Node, weight: torch.Tensor) -> bool:
    return node.is_flattened or shards.is_split(weight)


def is_whole(node: Node, weight: torch.Tensor) -> bool:
    """Whether this process can read all of a weight."""
    return nests.is_measurable(weight) and not is_sharded(node, weight)


def is_readable(node: Node, weight: torch.Tensor) -> bool:
    """Whether it can read all of it, or its own shard."""
    return not node.is_flattened and shards.is_readable(weight)


class _Inventory(Numbering):
    """Numbers a step's tensors, and notes in plain tuples all that its Layout depends on.

    Its `key` is equal for steps that differ at most in the lengths of their sequences or images.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        uses: Sequence[Use],
        inputs: Sequence[LayerOutput],
        weights: WeightValues,
        scale: Array | None,
        workers: int,
    ) -> None:
        super().__init__()
        self.scale = self.output_scale = self._place_of(scale)
        if workers > 1:  # training takes the mean of their losses
            shared = np.array(workers, np.float32) if scale is None else scale * workers
            self.output_scale = self.place(shared)
        self.attention: dict[Use, list[AttentionCall]] = {}
        self.gradients: dict[str, tuple[Place, Place | None]] = {}  # values, and rows if sparse
        self.key: Hashable = (
            *(self.scale, self.output_scale, weights.is_pending, *weights.gradient_shards.items()),
            *map(self._use, uses),
            *map(self._output, inputs),
            *(
                self._weight(node, name, tensor, weights)
                for node in nodes
                for held in (node.parameters, node.buffers)
                for name, tensor in held.items()
            ),
        )

    def _place_of(self, tensor: Array | None) -> Place | None:
        return None if tensor is None else self.place(tensor)

    def _use(self, use: Use) -> Hashable:
        calls = self.attention[use] = [one().as_call(use.name, self.place) for one in use.attended]
        picks = self._place_of(use.picks.chosen) if use.picks else None
        about = use.name, use.no_output, use.no_attention, picks
        return *about, *use.inbound, *calls, *map(self._output, use.outputs)

    def _output(self, given: LayerOutput) -> Hashable:
        copy, is_first = given.copy, given.channels_first
        units = copy.shape[1 if is_first else -1] if len(copy.shape) > 1 else None
        places = self.place(copy.values), self._place_of(copy.gradient), self._place_of(given.mask)
        return given.suffix, copy.dtype, len(copy.shape), units, is_first, given.bounds, places

    def _weight(
        self, node: Node, name: str, tensor: torch.Tensor, values: WeightValues
    ) -> Hashable:
        if name not in values.before:
            return name, tensor.requires_grad, is_readable(node, tensor)
        if (gradient := values.gradients.get(name)) is not None:
            self.gradients[name] = self._gradient(gradient)
        places = self.gradients.get(name), self._place_of(values.applied.get(name))
        about = id(tensor), tensor.device, tensor.dtype, shards.shape(tensor), tensor.requires_grad
        return name, about, places

    def _gradient(self, gradient: torch.Tensor | Digest) -> tuple[Place, Place | None]:
        if isinstance(gradient, Digest) or not gradient.is_sparse:
            return self.place(gradient), None
        if gradient.sparse_dim() > 1:
            return self.place(gradient.to_dense()), None
        whole = gradient.coalesce()
        return self.place(whole.values()), self.place(whole.indices()[0])


class _Draft:
    """A new Layout."""

    def __init__(self, inventory: _Inventory, backward: bool) -> None:
        self.layout, self._inventory, self.place = (
            Layout(backward=backward),
            inventory,
            inventory.place,
        )
        self._layers: dict[str, Use | Node] = {}  # each one's first call, if there was any
        self._order: list[str] = []
        self._series: dict[str, list[Output]] = {}

    def add_layers(self, nodes: Sequence[Node], uses: Iterable[Use]) -> None:
        layers = self._layers
        for use in uses:
            if use.name not in layers:
                layers[use.name] = use
            for given in use.outputs:
                self.add_output(use.name, given, use.picks.chosen if use.picks else None)
            self.layout.attention += self._inventory.attention[use]
            if use.no_attention:
                self.layout.skipped[f"{use.name}:attention"] = use.no_attention
            if use.no_output and not use.outputs:
                self.layout.skipped[use.name] = use.no_output
        order = self._order = list(layers)
        # A module that was never called, though its weights may be used, goes before its parent.
        for node in nodes:
            if node.name not in layers and node.parameters:
                layers[node.name] = node
                parent = node.parent.name if node.parent else None
                order.insert(order.index(parent) if parent in order else len(order), node.name)
                self.layout.skipped[node.name] = "no call of it was seen"

    def described(self) -> Layout:
        layers = (self._layers[name] for name in self._order)
        self.layout.layers = [
            _describe(one) if isinstance(one, Use) else roles.describe(one) for one in layers
        ]
        return self.layout

    def add_output(
        self, layer: str, given: LayerOutput, chosen: torch.Tensor | None = None
    ) -> None:
        copy, name = given.copy, (layer or "input") + given.suffix
        shape, dtype = [None, *copy.shape[1:]], copy.dtype
        series = self._series.setdefault(name, [])
        calls, output = 0, None
        if series:
            calls = sum(len(output.pieces) for output in series)
            output = next((o for o in series if _same_units(o, shape, given.channels_first)), None)
        if output is None:
            output = Output(name, layer, dtype, shape, given.channels_first, given.bounds)
            if series:
                output.name, output.continues = f"{name}@{len(series)}", name
            series.append(output)
            self.layout.outputs.append(output)
        mask = None if given.mask is None else self.place(given.mask)
        gradient = copy.gradient if layer else None
        scale = self._inventory.output_scale
        found = None if gradient is None else Gradient(self.place(gradient), scale)
        picks = None if chosen is None else self.place(chosen)
        output.pieces.append(Piece(self.place(copy.values), mask, found, calls, picks))

    def add_weights(self, node: Node, values: WeightValues) -> None:
        if node.name not in self._layers:
            return
        is_expected = self.layout.backward and not values.is_pending
        for name, tensor in (node.parameters | node.buffers).items():
            if not is_readable(node, tensor):
                self.layout.skipped[name] = _why_unreadable(node, tensor)
            if name not in values.before:
                continue
            role, axis = "state", None
            if name in node.parameters:
                role, axis = roles.weight_role(node.module, name, tensor)
            gradient, applied, shard = None, values.applied.get(name), shards.number(tensor)
            if places := self._inventory.gradients.get(name):
                part = values.gradient_shards.get(name, shard)
                gradient = Gradient(places[0], self._inventory.scale, places[1], part)
            self.layout.weights.append(
                Weight(
                    *(name, node.name, tensor, TENSORS.dtype(tensor), shards.shape(tensor)),
                    *(role, axis),
                    trained=is_expected and (tensor.requires_grad or gradient is not None),
                    gradient=gradient,
                    applied=None if applied is None else self.place(applied),
                    shard=shard,
                )
            )


def _why_unreadable(node: Node, weight: torch.Tensor) -> str:
    if node.is_flattened:
        return _FLATTENED
    return _OUT_OF_REACH if shards.is_split(weight) else nests.why_unmeasurable(weight)


def _describe(use: Use) -> Layer:
    activation = use.activation
    if use.node is not None:
        layer = roles.describe(use.node)
    elif activation is not None:
        layer = Layer(use.name, f"F.{activation.name}", role="activation")
    elif use.attended:
        layer = Layer(use.name, "F.attention", role="attention")
    else:
        layer = Layer(use.name, "Tap", role="other")
    return replace(
        layer,
        name=use.name,
        activation=activation.name if activation else None,
        can_go_silent=bool(activation and activation.can_go_silent),
        output_shapes=[[None, *given.copy.shape[1:]] for given in use.outputs],
        inbound=[name for name in use.inbound if name != use.name],
    )


def _same_units(output: Output, shape: Sequence[int | None], channels_first: bool) -> bool:
    axis = 1 if channels_first else -1
    is_alike = (len(output.shape), output.channels_first) == (len(shape), channels_first)
    return is_alike and output.shape[axis] == shape[axis]
