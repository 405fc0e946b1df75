"""What an optimizer does in each step, and the gradients that it is given."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import torch
from torch.utils.hooks import RemovableHandle

from ....reduce.cpu.squares import sum_of_squares
from .. import private, shards
from ..deepspeed import Engine
from ..tensors import TENSORS, Number, as_tensor
from .clipping import Clipping

_MOST_FOR_KERNEL = 1 << 20  # values. A larger gradient is worth PyTorch's threads


class OptimizerListener(Protocol):
    def gradients_were_set(self, log: "OptimizerLog") -> None: ...
    def optimizer_stepped(self, log: "OptimizerLog") -> None: ...
    def norm_came_late(self) -> None: ...


class OptimizerLog:
    """Follows one optimizer. Nothing here waits for a device."""

    def __init__(self, optimizer: Any, listener: OptimizerListener, engine: Engine | None) -> None:
        self.optimizer, self._listener, self._engine = optimizer, listener, engine
        self._handles: list[RemovableHandle] = []
        self._clipping = Clipping()
        self.begin_step()

    def begin_step(self) -> None:
        self._clipping.end()
        self._has_left_norm = False  # to the loop's clipping
        self.has_stepped = False
        self.norm: Number | None = None  # of its gradients, which are still scaled
        self.given_norm: Number | None = None  # in its place, if no `backward` made them
        self._inside: tuple[torch.Tensor, int] | None = None  # in `step`: a weight, and its version
        self.overflow: torch.Tensor | None = None  # not 0 if a fused step left the weights alone
        self._rate: float | torch.Tensor | None = None  # of its update, or else of its pass

    def attach(self, guarded: Callable[..., Any], on_save: Callable[[], None] | None) -> None:
        # An optimizer leaves its hooks out of its copies and pickles.
        self.detach()
        self._handles.append(self.optimizer.register_step_pre_hook(guarded(self._stepping)))
        self._handles.append(self.optimizer.register_step_post_hook(guarded(self._stepped)))
        if on_save is not None:
            hook = guarded(lambda _: on_save())
            self._handles.append(self.optimizer.register_state_dict_pre_hook(hook))

    def detach(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles = []

    @property
    def parameters(self) -> list[torch.Tensor]:
        if self._engine is not None:
            return self._engine.parameters
        return [p for group in self.optimizer.param_groups for p in group["params"]]

    @property
    def rate(self) -> float | torch.Tensor | None:
        """That of its first group, before a scheduler set the next."""
        return self._rate_now() if self._rate is None else self._rate

    def _rate_now(self) -> float | torch.Tensor | None:
        rate = self.optimizer.param_groups[0].get("lr")
        return rate.detach().clone() if isinstance(rate, torch.Tensor) else rate

    @property
    def is_done(self) -> bool:
        """Whether it has used this step's gradients. A later pass is for another optimizer."""
        return self.has_stepped and self.norm is not None

    @property
    def is_searching(self) -> bool:
        """Whether it has moved the weights inside `step`, to evaluate its closure once more."""
        return self._inside is not None and private.version(self._inside[0]) != self._inside[1]

    def take_norm(self, may_leave: bool) -> None:
        """After a backward pass. With `may_leave`, it can come later from the loop's clipping."""
        self._rate = self._rate if self.has_stepped else self._rate_now()
        self._clipping.begin(parameters := self.parameters)
        self._has_left_norm = may_leave and self._clipping.is_trusted
        self.norm = None if self._has_left_norm else gradient_norm(parameters)

    def clips(self, gradients: Sequence[torch.Tensor], norm: float | None) -> None:
        """The loop is about to clip these. `norm` is their 2-norm, if it has that on the host."""
        if norm is not None and self._clipping.is_of_pass(gradients):
            self._clipping.confirm(norm, self.norm)
            self._set_late(norm)
        elif self._clipping.is_trusted and self._clipping.overlaps(gradients):
            self.settle_norm()

    def settle_norm(self) -> None:
        """No clipping can give it any more. Gradients that the loop has changed give none."""
        if gradients := self._clipping.end():
            self._set_late(_norm_of(gradients) if self._has_left_norm else None)

    def _set_late(self, norm: Number | None) -> None:
        if self._has_left_norm:
            self.norm = norm
            self._listener.norm_came_late()

    def expect_closure(self) -> None:
        weight = next((p for p in self.parameters if p.requires_grad), None)
        self._inside = None if weight is None else (weight, private.version(weight))

    def _stepping(self, _: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.settle_norm()
        if any(map(callable, (*args[1:], kwargs.get("closure")))):
            self.expect_closure()
        elif self.norm is None and self._engine is None and not self._has_left_norm:
            self.given_norm = gradient_norm(self.parameters)
            if self.given_norm is not None:
                self._listener.gradients_were_set(self)

    def _stepped(self, *_: object) -> None:
        self._rate = self.rate if self.has_stepped else self._rate_now()
        self.has_stepped, self._inside = True, None
        self.overflow = getattr(self.optimizer, "found_inf", None)  # which GradScaler sets
        self._listener.optimizer_stepped(self)


def gradient_norm(parameters: Iterable[torch.Tensor]) -> Number | None:
    """The norm of all their gradients. None if there are none, or if any is only a shard."""
    return _norm_of([parameter.grad for parameter in parameters])


def part_of_norm(parameters: Iterable[torch.Tensor]) -> Number | None:
    """This process's part of the norm of sharded gradients. The norm of all parts is the whole."""
    groups = shards.gradients_by_share(parameters).items()
    parts = [n * math.sqrt(share) for share, each in groups if (n := _norm_of(each)) is not None]
    return joint_norm(parts) if parts else None


def _norm_of(gradients: Iterable[torch.Tensor | None]) -> Number | None:
    spans: list[int] = []
    others = []
    for gradient in gradients:
        if gradient is None:
            continue
        if type(gradient) is not torch.Tensor:
            return None
        address = not TENSORS.is_on_device(gradient) and TENSORS.address(gradient)
        if address and (size := gradient.numel()) <= _MOST_FOR_KERNEL:
            spans += address, size
        else:
            dense = (
                gradient.detach().coalesce().values() if gradient.is_sparse else gradient.detach()
            )
            others.append(torch.view_as_real(dense) if dense.is_complex() else dense)
    norms: list[Number] = [math.sqrt(sum_of_squares(spans))] if spans else []
    if others:
        is_wide = any(gradient.dtype is torch.float64 for gradient in others)
        norms += private.norms(others, torch.float64 if is_wide else torch.float32)
    return joint_norm(norms) if norms else None


def joint_norm(norms: Sequence[Number]) -> Number:
    if len(norms) == 1:
        return norms[0]
    far = [norm for norm in norms if isinstance(norm, torch.Tensor) and TENSORS.is_on_device(norm)]
    if not far:
        return math.hypot(*norms)
    device = far[0].device
    parts = [
        as_tensor(n, device) if isinstance(n, torch.Tensor) else far[0].new_full((), n)
        for n in norms
    ]
    return torch.linalg.vector_norm(torch.stack(parts))


def unscaled_norm(norms: Sequence[Number], scale: torch.Tensor | None) -> Number:
    """Their joint norm, divided by the loss scale. Each may lie on another device."""
    norm = joint_norm(norms)
    if scale is None:
        return norm
    return norm / (as_tensor(scale, norm.device) if isinstance(norm, torch.Tensor) else scale)


def updates_made(optimizer: Any) -> int | None:
    """How often it has stepped; None for one that does not count, such as SGD."""
    counts = [state["step"] for state in optimizer.state.values() if "step" in state]
    if counts:
        return max(map(int, counts))
    return 0 if not optimizer.state and "betas" in optimizer.defaults else None
