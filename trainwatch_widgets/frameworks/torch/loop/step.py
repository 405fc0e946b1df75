"""One step of training, from its first call of the model until it is handed to the Recorder."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from ..tensors import Number
from .calls import Calls, Entered
from .loss_reader import PassLosses
from .sampled import SampledStep


@dataclass(frozen=True, eq=False)
class StepResult:
    """What a loop or a trainer says of a batch when it is over."""

    loss: Number | None
    targets: object = None
    terms: Mapping[str, Number] = field(default_factory=dict)  # named parts of the loss
    # A trainer knows these. For a loop they are worked out.
    ends_update: bool | None = None
    is_own_loss: bool = False  # it is not the batch's share of an accumulated one
    weight: Number | None = None  # of this loss in the mean over all processes


@dataclass(eq=False)
class OpenStep:
    is_sampled: bool | None = None  # until that is decided
    calls: Calls | None = None  # until its first call or gradient
    sampled: SampledStep | None = None
    result: StepResult | None = None  # set while it waits for the optimizer
    losses: PassLosses = field(default_factory=PassLosses)
    started: float = 0.0
    passes: int = 0  # backward passes that went through the model, of any kind
    has_loss_pass: bool = False  # one of them was `backward`, and not `torch.autograd.grad`
    is_in_pass: bool = False
    is_reached: bool = False  # a gradient came back through a call that we saw
    is_local: bool = False  # under `no_sync`, so no process knows the whole gradient's norm
    is_sharded: bool = False  # so each process knows a part of that norm
    scale: torch.Tensor | None = None
    scaler_round: object = None  # see `private.round_of`
    norm: Number | None = None  # without an optimizer: that of the model's gradients
    weights: Mapping[str, torch.Tensor] = field(default_factory=dict)  # if the norm was not finite

    @property
    def trained(self) -> list[Entered]:
        return self.calls.trained if self.calls else []
