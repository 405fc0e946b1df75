"""What a checkpoint is judged by: a value from the logs, and which way is better."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ..run.names import choose
from .logs import as_number

Monitor = str | Callable[[Mapping[str, float]], float]

_RISES = {
    "acc",
    "accuracy",
    "auc",
    "dice",
    "f1",
    "iou",
    "precision",
    "psnr",
    "r2",
    "recall",
    "ssim",
}
_FALLS = {"crossentropy", "divergence", "error", "loss", "mae", "mape", "mse", "msle", "rmse"}


@dataclass(frozen=True)
class Criterion:
    monitor: Monitor
    mode: str
    label: str

    @classmethod
    def of(cls, monitor: Monitor, mode: str, unnamed: str = "score") -> "Criterion":
        if callable(monitor):
            name = getattr(monitor, "__name__", "")
            label = name if name.isidentifier() else unnamed
        elif isinstance(monitor, str) and monitor:
            label = monitor
        else:
            raise TypeError(
                "A monitor is a key of the logs, such as 'val_loss', or a function of the logs. "
                f"Received: {monitor!r}"
            )
        if choose("mode", mode, ("auto", "min", "max")) == "auto":
            words = set() if callable(monitor) else set(re.split(r"[\W_]+", label.lower()))
            if not words & (_RISES | _FALLS):
                raise ValueError(
                    f"There is no telling whether {label!r} should fall or rise. "
                    "Give its mode: 'min' or 'max'."
                )
            mode = "min" if words & _FALLS else "max"  # "dice_loss" is a loss
        return cls(monitor, mode, label)

    def score(self, logs: Mapping[str, float]) -> float:
        """Raises KeyError if the logs lack what it needs."""
        given = self.monitor(logs) if callable(self.monitor) else logs[self.monitor]
        if (score := as_number(given)) is None:
            raise TypeError(f"The monitor {self.label!r} must give one number. Received: {given!r}")
        return score

    def cost(self, score: float) -> float:
        """The score, turned so that lower is better."""
        return score if self.mode == "min" else -score
