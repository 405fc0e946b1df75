"""The numbers recorded for every step."""

from collections.abc import Mapping, Sequence
from typing import TypeGuard

import numpy as np
import torch

from ....protocols.step import APPLIED, ENDS_UPDATE, Scalars
from ..tensors import TENSORS, Number, as_tensor
from .optimizers import OptimizerLog


def collect(
    loss: Number | None,
    norm: Number | None,
    scale: Number | None,
    logs: Sequence[OptimizerLog],
    ends_update: bool,
    others: Mapping[str, Number | None],
) -> dict[str, Number]:
    """By name, with the loss first. Only those on a device are left as tensors."""
    found = {"loss": loss, "gradient_norm": norm}
    for i, log in enumerate(logs):
        found[f"learning_rate_{i + 1}" if i else "learning_rate"] = log.rate
    found["loss_scale"] = scale
    if logs:
        found[APPLIED] = _has_applied(logs)
    found[ENDS_UPDATE] = float(ends_update)
    for name, value in others.items():
        found.setdefault(name, value)
    return {
        name: value if type(value) is float or TENSORS.is_on_device(value) else float(value)
        for name, value in found.items()
        if value is not None
    }


def are_on_host(numbers: Mapping[str, Number]) -> TypeGuard[Mapping[str, float]]:
    return {*map(type, numbers.values())} <= {float}


def joined(found: Mapping[str, Number]) -> Scalars:
    """What is on a device stays there, in one vector."""
    if are_on_host(found):
        return Scalars(tuple(found), np.array([*found.values()]))
    numbers = dict(found)
    device = next(one.device for one in found.values() if isinstance(one, torch.Tensor))
    if isinstance(loss := numbers.get("loss"), float):
        numbers["loss"] = torch.full((), loss, device=device)  # it must stay first
    tensors = {n: v for n, v in numbers.items() if isinstance(v, torch.Tensor)}
    parts = [as_tensor(v, device).float().reshape(()) for v in tensors.values()]
    known = {name: float(value) for name, value in numbers.items() if name not in tensors}
    return Scalars(tuple(tensors), torch.stack(parts), known)


def _has_applied(logs: Sequence[OptimizerLog]) -> Number:
    overflows = [log.overflow for log in logs if log.has_stepped]
    if not overflows or any(overflow is None for overflow in overflows):
        return float(bool(overflows))
    flags = [one.reshape(()) == 0 for one in overflows if one is not None]
    return torch.stack([as_tensor(flag, flags[0].device) for flag in flags]).any()
