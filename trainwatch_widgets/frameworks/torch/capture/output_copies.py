"""What is kept of outputs and of their gradients: copies while there is room, and then Digests.

A reference would not do, because the next operation may overwrite its input, as
ReLU(inplace=True) does.
"""

import copy as shallow
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from ....reduce.activity import UnitAxes
from ....reduce.digest import Digest, coarsest_stride
from ....reduce.in_place import digest_of
from .. import private
from ..tensors import TENSORS
from .spares import Spares

_FOR_PREDICTIONS = 0.25  # of the room, which earlier layers leave to the model's own outputs
_ALWAYS_COPIED = 2048  # values, which take no more room than their Digest would


class Copy:
    """One tensor with its samples first, and its gradient once that has come."""

    def __init__(self, tensor: torch.Tensor, swaps_axes: bool, spares: Spares) -> None:
        self._spares = spares
        self._swaps_axes, self._original_shape = swaps_axes, tensor.shape
        shape = tuple(tensor.shape)
        self.shape = (*shape[1::-1], *shape[2:]) if swaps_axes else shape
        self.dtype = TENSORS.dtype(tensor)
        self.values: Any = None  # a tensor or a Digest
        self.nbytes = 0  # of the room, for the values and their gradient
        self.is_hooked = False
        self._gradients: dict[str, Any] = {}

    @property
    def is_whole(self) -> bool:
        return not isinstance(self.values, Digest)

    @property
    def gradient(self) -> torch.Tensor | Digest | None:
        found = self._gradients
        return found.get("own", found.get("base", found.get("inner")))

    def mapped(self, function: Callable[[torch.Tensor], torch.Tensor]) -> "Copy":
        other = shallow.copy(self)
        other.values, other._gradients = function(self.values), {}
        return other

    def take(self, gradient: torch.Tensor | None, key: str = "own") -> None:
        """Keep a gradient. Those of several backward passes add up."""
        if gradient is None or gradient.layout is not torch.strided:
            return
        # A pass that builds a graph is usually a part of the loss, such as a gradient penalty.
        key = "inner" if torch.is_grad_enabled() else key
        kept: Any = self.arranged(gradient)
        if self.is_whole:
            kept = self._spares.copy(kept)
        else:
            kept = digest_of(TENSORS, kept, stride=coarsest_stride(self.shape, _ALWAYS_COPIED))
        earlier = self._gradients.get(key)
        self._gradients[key] = kept if earlier is None or key == "inner" else earlier + kept

    def take_if_bypassed(self, gradient: torch.Tensor | None) -> None:
        """The gradient of the tensor that this is a view of. A view's own hook comes first."""
        if "own" not in self._gradients:
            self.take(gradient, "base")

    def take_first(self, gradients: Sequence[torch.Tensor | None]) -> None:
        self.take(gradients[0])

    def arranged(self, tensor: torch.Tensor) -> torch.Tensor:
        """A view with the samples first."""
        tensor = tensor.detach() if tensor.requires_grad else tensor
        if tensor.shape != self._original_shape:
            tensor = tensor.reshape(self._original_shape)
        return tensor.transpose(0, 1) if self._swaps_axes else tensor

    def forget_gradient(self) -> None:
        self._gradients = {}

    def clear(self) -> None:
        self.values, self._gradients = None, {}


class Copies:
    """The copies of outputs that one step or pass keeps."""

    def __init__(
        self, guarded: Callable[[Any], Any], room: float = math.inf, spares: Spares | None = None
    ) -> None:
        """`guarded` wraps each hook, so that a fault in it cannot reach the backward pass."""
        self._hook, self._room = guarded(operator.call), room
        self._spares = spares or Spares()
        self._all: list[Copy] = []
        self._bytes = 0
        self._handles: list[RemovableHandle] = []

    def add(
        self,
        tensor: torch.Tensor,
        swaps_axes: bool = False,
        axes: UnitAxes | None = None,
        mask: torch.Tensor | None = None,
    ) -> Copy:
        """With no room for a copy it is summarised now, and its units are counted along `axes`."""
        copy = Copy(tensor, swaps_axes, self._spares)
        if tensor.numel() <= _ALWAYS_COPIED or self.has_room(2 * tensor.nbytes):
            self._fill(copy, tensor)
        else:
            copy.values = digest_of(TENSORS, copy.arranged(tensor), [axes] if axes else (), mask)
        self._all.append(copy)
        return copy

    def has_room(self, nbytes: int) -> bool:
        return self._bytes + nbytes <= self._room * (1 - _FOR_PREDICTIONS)

    def take_room(self, nbytes: int) -> bool:
        """Reserve memory for copies that the caller makes. False if there is not enough."""
        if fits := self.has_room(nbytes):
            self._bytes += nbytes
        return fits

    def keep_prediction(self, copy: Copy, tensor: torch.Tensor) -> None:
        """Copy an output of the model after all, since the findings read its values."""
        if not copy.is_whole and self._bytes + 2 * tensor.nbytes <= self._room:
            self._fill(copy, tensor)

    def _fill(self, copy: Copy, tensor: torch.Tensor) -> None:
        copy.values = self._spares.copy(copy.arranged(tensor))
        copy.nbytes = 2 * tensor.nbytes
        self._bytes += copy.nbytes

    def derive(self, source: Copy, function: Callable[[torch.Tensor], torch.Tensor]) -> Copy | None:
        """The copy that an elementwise function's result would have; None without room."""
        if not (source.is_whole and self.take_room(source.nbytes)):
            return None
        self._all.append(copy := source.mapped(function))
        return copy

    def drop(self, copies: Iterable[Copy]) -> None:
        gone = set(copies)
        self._bytes -= sum(copy.nbytes for copy in self._all if copy in gone)
        self._all = [copy for copy in self._all if copy not in gone]

    def await_gradient(self, copy: Copy, tensor: torch.Tensor) -> None:
        if not tensor.requires_grad:
            return
        copy.is_hooked = True
        self._handles.append(tensor.register_hook(partial(self._hook, copy.take)))
        base = private.base_of(tensor)
        if base is None or base.grad_fn is None or base.numel() != tensor.numel():
            return
        if base.is_contiguous() and tensor.is_contiguous():
            # Changing a view in place bypasses its hook. A Linear on sequences gives such a view.
            self._handles.append(base.register_hook(partial(self._hook, copy.take_if_bypassed)))

    def await_gradient_at(self, copy: Copy, node: Any) -> None:
        """As `await_gradient`, for the result of one of autograd's nodes."""
        copy.is_hooked = True
        self._handles.append(node.register_prehook(partial(self._hook, copy.take_first)))

    def forget_gradients(self) -> None:
        for copy in self._all:
            copy.forget_gradient()

    def release(self) -> None:
        """Take off the hooks."""
        for handle in self._handles:
            handle.remove()
        self._handles = []

    def clear(self) -> None:
        """Free the memory now, whoever still refers to a Copy."""
        for copy in self._all:
            copy.clear()
        self._all, self._bytes = [], 0
