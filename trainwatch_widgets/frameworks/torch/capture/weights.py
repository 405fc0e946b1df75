"""The weights and their gradients on a sampled step."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch.utils.hooks import RemovableHandle

from ....protocols.layout import Wanted
from ....protocols.tensors import Array
from ....reduce.digest import Digest
from ....reduce.in_place import digest_of
from ..structure.tree import Node
from ..tensors import TENSORS
from .maker import is_readable, is_whole
from .spares import Spares


def measurable(
    nodes: Sequence[Node], wanted: Wanted, with_shards: bool = False
) -> Iterator[tuple[str, torch.Tensor]]:
    is_fit = is_readable if with_shards else is_whole
    for node in nodes:
        if node.parameters or node.buffers:
            for name, tensor in (node.parameters | node.buffers).items():
                if is_fit(node, tensor) and wanted(node.name):
                    yield name, tensor


def free_bytes(nodes: Sequence[Node]) -> float:
    """What the fullest GPU that holds the model has left, beyond training's peak so far."""
    devices = {weight.device for node in nodes for weight in node.parameters.values()}

    def left(device: torch.device) -> int:
        ours = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
        return ours - torch.cuda.max_memory_allocated(device)

    return min((left(device) for device in devices if device.type == "cuda"), default=math.inf)


class GradientHooks:
    """A parameter's own hook sees its gradient before any clipping, and is never pickled."""

    def __init__(self, hook: Callable[[torch.Tensor, torch.Tensor], None]) -> None:
        """The hook takes a parameter and its gradient."""
        self._hook = hook
        self._handles: dict[int, RemovableHandle] = {}

    def attach(self, nodes: Sequence[Node]) -> None:
        """To every trainable parameter that has none yet."""
        for node in nodes:
            for weight in node.parameters.values():
                is_new = weight.requires_grad and id(weight) not in self._handles
                if is_new and is_whole(node, weight):
                    self._handles[id(weight)] = weight.register_hook(partial(self._hook, weight))

    def detach(self) -> None:
        for handle in self._handles.values():
            handle.remove()
        self._handles = {}


def kept_gradient(
    weight: torch.Tensor, added: torch.Tensor | None, stride: int, spares: Spares
) -> Array | Digest:
    """The weight's `grad` as it will be once the gradient that its hook got has been added."""
    total, earlier = (weight.grad, None) if added is None else (added, weight.grad)
    assert total is not None
    total = total.detach() if total.requires_grad else total
    if earlier is not None:
        total = total + earlier.detach() if earlier.is_sparse else earlier.detach() + total
    return kept(total, stride, spares, is_ours=earlier is not None)


def kept(
    gradient: torch.Tensor, stride: int, spares: Spares, is_ours: bool = False
) -> Array | Digest:
    """A copy, or its Digest if there is room only for a sample."""
    is_dense = gradient.layout is torch.strided
    if stride > 1 and is_dense:
        return digest_of(TENSORS, gradient, stride=stride)
    if is_ours:
        return gradient
    return spares.copy(gradient) if is_dense else gradient.clone()
