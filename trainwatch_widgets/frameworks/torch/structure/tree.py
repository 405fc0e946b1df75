"""A model's modules and weights, under the names that a Run gives them."""

import math
import operator
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from .. import private
from ..deepspeed import is_engine

_GROUPS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)


@dataclass(eq=False)
class Node:
    """A module in the model's tree."""

    name: str
    module: nn.Module  # without its wrappers
    parent: "Node | None"
    # The wrapper that runs it where we cannot look in: compiled, or as copies on several devices.
    opaque: nn.Module | None = None
    is_flattened: bool = False  # by FullyShardedDataParallel around it, or around a module above it
    is_time_major: bool = False  # its sequences have time on their first axis
    is_leaf: bool = True
    parameters: dict[str, torch.Tensor] = field(default_factory=dict)  # its own, by full name
    buffers: dict[str, torch.Tensor] = field(default_factory=dict)

    @property
    def is_listed(self) -> bool:
        """Whether it counts as a layer. The model itself and plain containers usually do not."""
        is_group = self.parent is None or _is_container(self.module)
        return bool(self.parameters) or not is_group or (self.parent is None and self.is_leaf)

    def is_inside(self, other: "Node") -> bool:
        node = self.parent
        while node is not None and node.module is not other.module:
            node = node.parent
        return node is not None


def named(networks: Any) -> dict[str, nn.Module]:
    """One module, a list or a dict of them, by name. Those in a list are named by their class."""
    if isinstance(networks, Mapping):
        return {str(name): network for name, network in networks.items()}
    found: dict[str, nn.Module] = {}
    for network in networks if isinstance(networks, list | tuple) else [networks]:
        kind = type(unwrapped(network) if isinstance(network, nn.Module) else network).__name__
        name, count = kind, 1
        while name in found:
            count += 1
            name = f"{kind}#{count}"
        found[name] = network
    return found


def unwrapped(module: nn.Module) -> nn.Module:
    return [*_wrappers(module)][-1]


def distributors(networks: Iterable[nn.Module]) -> list[nn.parallel.DistributedDataParallel]:
    wrappers = (wrapper for network in networks for wrapper in _wrappers(network))
    return [one for one in wrappers if isinstance(one, nn.parallel.DistributedDataParallel)]


def engines(networks: Iterable[nn.Module]) -> list[nn.Module]:
    """The DeepSpeed engines among the wrappers."""
    return [one for network in networks for one in _wrappers(network) if is_engine(one)]


def size_of(weight: torch.Tensor) -> int:
    """Its number of values, also if bitsandbytes packs two in a byte, or ZeRO has sharded it."""
    shape = getattr(getattr(weight, "quant_state", None), "shape", None)
    return getattr(weight, "ds_numel", weight.numel()) if shape is None else math.prod(shape)


class Walk:
    """The Nodes of some networks, which need not be made anew until a part is replaced."""

    def __init__(self, networks: Mapping[str, nn.Module]) -> None:
        self.nodes = walk(networks)
        self._modules = [one for network in networks.values() for one in network.modules()]
        self._parts = self._parts_now()

    @property
    def is_current(self) -> bool:
        now = self._parts_now()
        return len(now) == len(self._parts) and all(map(operator.is_, now, self._parts))

    def _parts_now(self) -> list[object]:
        return [part for module in self._modules for part in private.parts_of(module)]


def walk(networks: Mapping[str, nn.Module]) -> list[Node]:
    """Every module once, parents first. Several networks each become a branch of their own."""
    nodes: list[Node] = []
    seen: set[int] = set()
    sharded: dict[int, torch.Tensor] = {}

    def visit(outer: nn.Module, name: str, parent: Node | None) -> None:
        *wrappers, module = _wrappers(outer)
        if id(module) in seen:
            return
        seen.add(id(module))
        node = Node(name, module, parent)
        nodes.append(node)
        node.opaque = next(filter(_hides_its_inside, wrappers), None)
        node.is_flattened = any(private.SHARDED in private.children(w) for w in wrappers)
        node.is_time_major = _is_time_major(module, parent)
        if parent is not None:
            parent.is_leaf, node.is_flattened = False, node.is_flattened or parent.is_flattened
        for one in (*wrappers, module):
            sharded.update(private.sharded_parameters(one))
        for key, held in _own_parameters(module):
            tensor = sharded.get(id(held), held)
            if id(tensor) not in seen:  # a tied weight belongs to the first that has it
                seen.add(id(tensor))
                node.parameters[f"{name}/{key}"] = tensor
        for key, tensor in private.lasting_buffers(module).items():
            if tensor.is_floating_point():
                node.buffers[f"{name}/{key}"] = tensor
        prefix = "" if parent is None and len(networks) == 1 else f"{name}/"
        for key, child in private.children(module).items():
            if key != "parametrizations" and not _only_scores(child):
                visit(child, prefix + key, node)

    for name, network in networks.items():
        visit(network, name, None)
    return nodes


def _wrappers(module: nn.Module) -> Iterator[nn.Module]:
    """The module, what it wraps, what that wraps, and so on."""
    yield module
    children = private.children(module)
    keys = ["module"] if isinstance(module, _PARALLEL) or is_engine(module) else []
    keys += [private.SET_UP_BY_FABRIC] * type(module).__module__.startswith("lightning")
    for key in (*keys, private.COMPILED, private.SHARDED, private.CHECKPOINTED):
        if key in children:
            yield from _wrappers(children[key])
            return


def _hides_its_inside(wrapper: nn.Module) -> bool:
    is_spread = isinstance(wrapper, nn.DataParallel) and len(wrapper.device_ids) > 1
    return is_spread or private.COMPILED in private.children(wrapper)


def _own_parameters(module: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    yield from module.named_parameters(recurse=False)
    if (inner := private.children(module).get("parametrizations")) is not None:
        yield from inner.named_parameters()  # such as "weight.original"


def _is_container(module: nn.Module) -> bool:
    return isinstance(module, _GROUPS) and type(module).__module__.startswith("torch.")


def _only_scores(module: nn.Module) -> bool:
    """Whether it is a loss or a metric, which a Lightning module holds beside its layers."""
    is_metric = type(module).__module__.startswith("torchmetrics")
    return is_metric or isinstance(module, private.Loss)


def _is_time_major(module: nn.Module, parent: Node | None) -> bool:
    layers = getattr(module, "layers", None)
    if isinstance(module, nn.TransformerEncoder | nn.TransformerDecoder) and layers:
        module = layers[0]
    if isinstance(module, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer):
        module = module.self_attn
    if isinstance(batch_first := vars(module).get("batch_first"), bool):
        return not batch_first
    return parent is not None and parent.is_time_major
