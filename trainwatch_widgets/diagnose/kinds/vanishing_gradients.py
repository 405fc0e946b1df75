"""Gradients that fade, layer by layer, on their way back to the input."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ...run import stats
from ...run.finding import Finding
from ..history import History
from ..rule import PATIENCE, Rule


@dataclass(frozen=True)
class VanishingGradients(Rule):
    kind = "vanishing_gradients"
    explains = ("no_gradient", "updates_too_small", "dead_units", "fp16_underflow")

    ratio: float = 1e-3  # the first layers' gradient norm over the last layers'

    def find(self, history: History) -> Iterator[Finding]:
        layers = history.graph.trained
        norms = history.largest("gradient", layers, stats.NORM)
        reached = np.flatnonzero((norms > 0).any(0))
        if len(reached) < 3:
            return
        layers, norms = [layers[i] for i in reached], np.nan_to_num(norms[:, reached])
        # The largest norm up to each depth: one faint side branch is no fault.
        envelope = np.maximum.accumulate(norms, axis=1)
        bottom = max(len(layers) // 8, 1) - 1
        ratio = envelope[:, bottom] / envelope[:, -1]
        logs = np.log(np.where(envelope > 0, envelope, np.nan))[:, bottom:]
        drop = logs[:, -1] - np.fmin.reduce(logs, axis=1)
        # One sudden step down is a gate or a zero initialiser, not fading.
        gradual = np.fmax.reduce(np.diff(logs, axis=1), axis=1) < 0.8 * drop
        gradual &= drop > -np.log(self.ratio) / 2  # and not only zeros, or frozen layers
        shows = ratio < self.ratio
        proves = (
            history.twice(shows) & gradual & history.loss.stalled & history.waited(2 * PATIENCE)
        )
        if episode := history.episode(shows, proves):
            at = episode.frame
            faint = np.flatnonzero(envelope[at] < self.ratio * envelope[at, -1])
            first, top = faint[norms[at, faint] > 0][:1], int(norms[at].argmax())
            low = int(first[0]) if len(first) else 0
            yield self.finding(
                episode,
                [layers[i] for i in faint],
                f"Gradients fade on the way back: at step {history.steps[at]:,} their norm is "
                f"{norms[at, top]:.1e} in {layers[top]} and {norms[at, low]:.1e} in {layers[low]}."
                + history.loss.describe(at),
                "Use ReLU with he_normal or tanh with glorot_uniform, add normalisation or "
                "residual connections, or use fewer layers.",
                {"panel": "depth", "kind": "gradient", "statistic": "norm"},
                ratio=ratio[at],
            )
