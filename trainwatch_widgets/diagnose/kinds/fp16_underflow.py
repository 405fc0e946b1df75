"""Gradients too small for float16, which rounds them to zero."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ...run import stats
from ...run.finding import Finding
from ..history import History
from ..rule import PATIENCE, Rule

_SMALLEST = 2.0**-24


@dataclass(frozen=True)
class Fp16Underflow(Rule):
    kind = "fp16_underflow"
    explains = ("no_gradient", "updates_too_small", "vanishing_gradients")

    share: float = 0.5  # of a float16 gradient's elements that are zero

    def find(self, history: History) -> Iterator[Finding]:
        tensors, place = history.schema.tensors, history.graph.place
        rows = [
            row
            for row, t in enumerate(tensors)
            if t.kind == "activation_gradient" and t.dtype == "float16"
        ]
        if not rows:
            return
        rows.sort(key=lambda row: -place[tensors[row].layer])
        table = history.stats[:, rows]
        scale = np.nan_to_num(history.metric("loss_scale"), nan=1.0)
        zeros = table[..., stats.ZERO_FRACTION]
        # Masks and dropout make zeros too, but leave the other values well above the floor.
        typical = table[..., stats.ABS_MEAN] / (1 - zeros) * scale[:, None]
        # Where nothing is left, the layers above show how small it was.
        typical = np.where(zeros == 1, np.fmin.accumulate(typical, axis=1), typical)
        lost = (zeros >= self.share) & (typical < 16 * _SMALLEST)
        measured = np.flatnonzero((table[..., stats.COUNT] > 0).any(0))
        if len(measured):
            lost[:, measured[0]] |= (zeros[:, measured[0]] == 1) & (scale <= 1)
        shows = np.asarray(lost.any(1))
        proves = history.twice(shows) & ~history.loss.good & history.waited(PATIENCE / 2)
        if episode := history.episode(shows, proves):
            at = episode.frame
            found = np.flatnonzero(lost[at])
            layers = list(dict.fromkeys(tensors[rows[i]].layer for i in found))
            yield self.finding(
                episode,
                layers,
                f"Gradients underflow in float16: at {layers[0]}, {zeros[at, found[0]]:.0%} are "
                f"zero and the rest, if any, are close to its smallest number, 6e-8.",
                "Wrap the optimizer in LossScaleOptimizer (a custom step must also call its "
                "scale_loss), or use mixed_bfloat16."
                if scale[at] == 1
                else f"The loss scale is only {scale[at]:.3g}. Raise it, scale up the loss, or "
                "use mixed_bfloat16.",
                {"panel": "precision", "kind": "activation_gradient"},
                share=zeros[at, found[0]],
                loss_scale=scale[at],
            )
