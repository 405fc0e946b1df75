"""A learning rate that throws the weights far from where they began."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ...run import stats
from ...run.finding import Finding
from ..history import History
from ..rule import PATIENCE, Rule, times


@dataclass(frozen=True)
class UpdatesTooLarge(Rule):
    """The update ratio alone misleads: once the weights are inflated, it looks normal again."""

    kind = "updates_too_large"
    explains = (
        "exploding_gradients",
        "dead_units",
        "saturated_units",
        "vanishing_gradients",
        "no_gradient",
        "updates_too_small",
        "fp16_underflow",
    )

    ratio: float = 0.1  # one step's update over the weights, in the median kernel
    growth: float = 2.5  # the norm of the median kernel, over that before such a step

    def find(self, history: History) -> Iterator[Finding]:
        weights, updates = history.graph.kernels.T
        norms = history.stats[:, weights, stats.NORM]
        # A kernel that starts at or near zero has to grow, and a frozen one cannot.
        usable = history.stats[0, weights, stats.RMS] > 1e-3
        usable &= (history.stats[:, updates, stats.NORM] > 0).any(0)
        if not usable.any():
            return
        weights, norms = weights[usable], norms[:, usable]
        ratios = np.nan_to_num(history.stats[:, updates[usable], stats.NORM] / norms)
        ratio, size = np.median(ratios, axis=1), np.median(norms / norms[0], axis=1)
        # Between frames, growth gives a lower bound on the steps that were not sampled.
        pace = np.diff(np.log(size), prepend=0) / np.diff(history.steps, prepend=-1)
        violent = np.fmax(ratio, pace) >= self.ratio
        if not violent.any():
            return
        start = int(violent.argmax())
        before = max(start - 1, 0)
        growth, loss = size / size[before], history.loss
        shows = np.arange(len(size)) >= start
        if loss.known:
            shows &= ~(loss.good & history.waited(PATIENCE))
            spiked = loss.peak > 3 * np.fmax(abs(loss.first), loss.chance)
            proves = (growth >= self.growth) & (loss.stalled | spiked)
        else:
            proves = growth >= 2 * self.growth
        waited = history.waited(2 * PATIENCE) | (
            growth >= 4 * self.growth
        ) & loss.stalled & history.waited(PATIENCE / 2)
        if episode := history.episode(shows, proves & waited):
            at = episode.frame
            order = np.argsort(-norms[at] / norms[before])
            layers = dict.fromkeys(history.schema.tensors[row].layer for row in weights[order])
            rate = history.metric("learning_rate")[start]
            peak = np.fmax(ratio, pace)[: at + 1].max()
            yield self.finding(
                episode,
                list(layers)[:3],
                f"Updates are too large: one step moved the median kernel by {peak:.0%} of its "
                f"norm, and by step {history.steps[at]:,} it had grown {times(growth[at])} times."
                + loss.describe(at),
                "Lower the learning rate"
                + (
                    f" from {rate:.3g} to about {rate * min(0.02 / peak, 0.1):.1g}"
                    if rate > 0
                    else ""
                )
                + ", or warm it up.",
                {"panel": "weight-norms"},
                ratio=peak,
                growth=growth[at],
            )
