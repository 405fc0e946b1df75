"""A batch's own loss, from the share of an update's loss that Hugging Face's Trainer gives."""

from collections.abc import Mapping
from typing import Any

import torch

from ....evidence.recognition import IGNORED
from .. import private
from ..loop.step import OpenStep
from ..tensors import Number, as_tensor


def own_loss(
    trainer: Any, step: OpenStep, batch: Mapping[str, Any], share: Number, tokens: Number | None
) -> tuple[Number, Number | None]:
    """The loss, and its weight among the processes' losses if they do not count alike.

    `tokens` are those of the whole update. Where the Trainer counts them, a batch's share is its
    sum over that count, and else its mean over the number of batches.
    """
    batches = trainer.current_gradient_accumulation_steps
    if trainer.args.gradient_accumulation_steps == 1:
        return share, None
    if not isinstance(tokens, torch.Tensor) or not _is_left_undivided(trainer):
        return share * batches, None
    if trainer.args.average_tokens_across_devices:  # the Trainer has undone their averaging
        share = share / trainer.accelerator.num_processes
    reading = step.losses.last.reading if step.losses.last else None
    if reading and reading.main and reading.main.is_mean:
        return share, None  # the model took the count, and made no use of it
    labels = batch.get("shift_labels")
    if labels is None:
        labels = batch["labels"][..., 1:] if private.shifts_labels(trainer) else batch["labels"]
    device = torch.as_tensor(share).device
    own = as_tensor((labels != IGNORED).sum(), device)
    in_share, in_own = _auxiliary(trainer, step)
    total = (share - in_share) * as_tensor(tokens, device).flatten()[0]
    return total / own.clamp(min=1) + in_own, own


def _is_left_undivided(trainer: Any) -> bool:
    """Whether the Trainer takes the loss for a share already."""
    if (said := getattr(trainer, "loss_is_scaled_for_ga", None)) is not None:
        return said
    return trainer.model_accepts_loss_kwargs or trainer.compute_loss_func is not None


def _auxiliary(trainer: Any, step: OpenStep) -> tuple[Number, Number]:
    """What a router's loss adds to the share, and to the batch's own loss. It counts no tokens."""
    reading = step.losses.last.reading if step.losses.last else None
    terms = [one.terms for one in step.trained if one.terms]
    if reading is None or not terms or "aux_loss" not in reading.named:
        return 0.0, 0.0
    # The coefficient also holds the loss scale, and the factor that `own_loss` has undone.
    value, coefficient = terms[-1]["aux_loss"], reading.named["aux_loss"].coefficient
    coefficient = coefficient / (1.0 if step.scale is None else step.scale)
    if trainer.args.average_tokens_across_devices:
        coefficient = coefficient / trainer.accelerator.num_processes
    configured = getattr(trainer.model.config, "router_aux_loss_coef", coefficient)
    return coefficient * value, getattr(trainer, "router_aux_loss_coef", configured) * value
