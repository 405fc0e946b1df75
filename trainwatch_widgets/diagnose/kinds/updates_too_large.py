"""A learning rate that throws the weights far from where they began."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ...run import stats
from ...run.finding import Finding
from ..history import Episode, History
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
        # A kernel that starts at or near zero has to grow, and a frozen one cannot.
        usable = history.stats[0, weights, stats.RMS] > 1e-3
        usable &= (history.stats[:, updates, stats.NORM] > 0).any(0)
        if not usable.any():
            return
        weights, steps, loss = weights[usable], history.steps, history.loss
        norms = history.stats[:, weights, stats.NORM]
        ratio = np.median(np.nan_to_num(history.stats[:, updates[usable], stats.NORM] / norms), 1)
        size = np.median(norms / norms[0], axis=1)
        spike = loss.highest > 3 * np.fmax(abs(loss.first), loss.chance)
        # Weights that leap between two frames show a blow-up on steps that were not sampled.
        leap = size / np.append(size[0], size[:-1]) >= self.growth
        violent = (ratio >= self.ratio) | (leap & spike & loss.stalled)
        for start in np.flatnonzero(violent & ~np.append(False, violent[:-1])).tolist():
            before, since = max(start - 1, 0), np.arange(len(steps)) >= start
            growth = size / size[before]
            peak = np.maximum.accumulate(np.where(since, ratio, 0))
            wild = (peak >= 3 * self.ratio) | leap[start]
            spiked = np.logical_or.accumulate(spike & since)
            # A high rate that learns well is a choice. Growth over a long time is no sign at all.
            soon = np.append(0, steps[:-1]) < steps[start] + 4 * PATIENCE
            shows = since & ~(loss.level < np.where(wild & spiked, 0.2, 0.5))
            failed = wild & loss.stalled & ~(loss.fall > 0.25) & (growth >= 1.5 * self.growth)
            proves = soon & (growth >= self.growth) & (spiked | failed)
            proves &= np.where(
                wild & spiked & loss.stalled,
                history.waited(PATIENCE / 2),
                history.waited(2 * PATIENCE),
            )
            # A trained model's loss is still low on the step that ruins it.
            shows[start : start + 2] = True
            if episode := history.episode(shows, proves & ~(loss.level < 0.2)):
                at = episode.frame
                order = weights[np.argsort(-norms[at] / norms[before])]
                layers = dict.fromkeys(history.schema.tensors[row].layer for row in order)
                yield self._describe(history, episode, list(layers)[:3], peak[at], growth[at])
                return

    def _describe(
        self, history: History, episode: Episode, layers: list[str], ratio: float, growth: float
    ) -> Finding:
        at = episode.frame
        rate = history.metric("learning_rate")[: at + 1].max()
        step = f" One step moved it by {ratio:.0%} of its norm." if ratio >= self.ratio else ""
        lower = rate * min(0.02 / max(ratio, self.ratio), 0.1)
        amount = f" from {rate:.3g} to about {lower:.1g}" if rate > 0 else ""
        return self.finding(
            episode,
            layers,
            f"Updates are too large: by step {history.steps[at]:,} the median kernel had grown "
            f"{times(growth)} times.{step}{history.loss.describe(at)}",
            f"Lower the learning rate{amount}, or warm it up.",
            {"panel": "weight-norms"},
            ratio=ratio,
            growth=growth,
        )
