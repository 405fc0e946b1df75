"""What the three Watches for PyTorch share."""

import functools
import operator
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch

from ...protocols.layout import everything
from ...record.job import Job
from ...trials.copies import Copier
from ...trials.recorded import Recorded
from ...watch.base import BaseWatch
from . import shards
from .capture.weights import measurable
from .copies import TorchCopier
from .model import TorchModel
from .tensors import Number


class LoopWatch(BaseWatch):
    def _copier(self, model: Any, loss: Any, recorded: Recorded) -> Copier:
        return TorchCopier(model, loss, recorded)

    def _describe(self, model: Any, **position: Any) -> Job:
        """A Job with the model's weights and settings, at this position."""
        assert isinstance(model, TorchModel)
        settings: dict[str, object] = {}
        for optimizer in model.optimizers[:1]:
            group = optimizer.param_groups[0]
            rate = group.get("initial_lr", group.get("lr"))  # a schedule may begin at zero
            settings = {"optimizer": type(optimizer).__name__, "learning_rate": _plain(rate)}
        if not model.is_built:
            return Job(settings=settings, **position)
        nodes = [node for node in model.nodes() if node.is_listed]
        weights = {n: shards.shape(w) for n, w in measurable(nodes, everything, with_shards=True)}
        return Job(weights, settings | {"parameters": model.trainable_parameters}, **position)

    def _with_loss(self, logs: Mapping[str, Any]) -> dict[str, Any]:
        """The rules hold the validation loss against that of training, which few loops report."""
        mean = self._recorder.take_mean_loss()
        return dict(logs) if mean is None else {"loss": mean, **logs}


def as_loss(value: object) -> Number | None:
    """One number that is outside any graph. None for what is no loss."""
    if isinstance(value, torch.Tensor):
        return value.detach().float().mean() if value.ndim else value.detach()
    if isinstance(value, Mapping):
        return as_loss(value.get("loss"))
    if isinstance(value, np.ndarray):
        return float(value.mean()) if value.dtype.kind == "f" and value.size else None
    return float(value) if isinstance(value, Real) else None


def with_terms(value: object) -> tuple[Number | None, dict[str, Number]]:
    """A loss and its named terms. In a dict, "loss" is the loss, or else the sum of all."""
    if isinstance(value, torch.Tensor) or not isinstance(value, Mapping):
        return as_loss(value), {}
    # Beside its loss, a model's output holds tensors that are no terms, such as its logits.
    parts = {n: v for n, v in value.items() if "loss" not in value or not getattr(v, "ndim", 0)}
    numbers = {str(name): as_loss(part) for name, part in parts.items() if name != "loss"}
    terms = {name: number for name, number in numbers.items() if number is not None}
    if "loss" in value or not terms:
        return as_loss(value), terms
    return functools.reduce(operator.add, terms.values()), terms


def _plain(rate: Any) -> float | None:
    return None if rate is None else float(rate)
