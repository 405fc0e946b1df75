"""Values that multiply with depth at the start, or gradients that run away with time."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ...run import stats
from ...run.finding import Finding
from ..history import History, always
from ..rule import PATIENCE, Rule, times


@dataclass(frozen=True)
class ExplodingGradients(Rule):
    kind = "exploding_gradients"
    explains = (
        "exploding_gradients",
        "updates_too_large",
        "updates_too_small",
        "dead_units",
        "saturated_units",
        "vanishing_gradients",
        "no_gradient",
    )

    gain: float = (
        30.0  # a layer's output over the input, or the first layer's gradient over the last's
    )
    growth: float = 1e4  # the gradient norm over that of the first step

    def find(self, history: History) -> Iterator[Finding]:
        yield from self._forward(history)
        yield from self._backward(history)
        yield from self._runaway(history)

    def _forward(self, history: History) -> Iterator[Finding]:
        graph, loss = history.graph, history.loss
        spreads = history.largest("activation", graph.outputs, stats.STD)
        # A mask adds a huge negative number, and makes nothing explode.
        sizes = np.minimum(spreads, abs(history.largest("activation", graph.outputs, stats.MAX)))
        if not sizes.size:
            return
        given = np.fmax.reduce(history.stats[0, history.inputs, stats.RMS], initial=1.0)
        if not history.inputs and not graph.layers[graph.outputs[0]].parameters:
            given = np.fmax(given, sizes[0, 0])  # integer inputs are not measured
        gains = np.nan_to_num(sizes / given)
        peak = gains.max(1)
        # Large values do no harm if a later layer scales them back, or the targets are as large.
        if loss.chance > 0:
            harms = loss.first > (2 if peak[0] > self.gain**2 else 5) * loss.chance
        else:
            harms = history.untrained and not loss.first < self.gain / 4
        if not (episode := history.episode(always(peak > self.gain), np.full(len(peak), harms))):
            return
        top = int(gains[0].argmax())
        large = [graph.outputs[i] for i in np.flatnonzero(gains[0] > 3)]
        large = [name for name in large if not graph.layers[name].reshapes] or [graph.outputs[top]]
        yield self.finding(
            episode,
            large,
            f"Activations explode from {large[0]} on: before any update, the standard deviation of "
            f"{graph.outputs[top]} is {sizes[0, top]:.3g}."
            + (f" The first loss is {loss.first:.3g}." if loss.known else ""),
            "Use smaller initial weights (he_normal or glorot_uniform, and orthogonal in an RNN), "
            "or add normalisation.",
            {"panel": "depth", "kind": "activation", "statistic": "std"},
            gain=peak[0],
        )

    def _backward(self, history: History) -> Iterator[Finding]:
        layers = history.graph.trained
        if len(layers) < 2:
            return
        norms = history.largest("gradient", layers, stats.NORM)
        top = np.fmax.reduce(norms[:, -max(len(layers) // 4, 1) :], axis=1)
        gain = np.fmax.reduce(norms, axis=1) / top
        shows = always((gain > 10 * self.gain) & (top > 0))
        if episode := history.episode(shows, history.waited(PATIENCE) & (history.loss.level > 0.9)):
            name = layers[int(np.nanargmax(norms[0]))]
            yield self.finding(
                episode,
                [name],
                f"Gradients grow on the way back: in {name} their norm is {times(gain[0])} times "
                f"that of the last layers." + history.loss.describe(episode.frame),
                "Use smaller initial weights or residual connections, and clip gradients "
                "(global_clipnorm=1.0).",
                {"panel": "depth", "kind": "gradient", "statistic": "norm"},
                gain=gain[0],
            )

    def _runaway(self, history: History) -> Iterator[Finding]:
        layers, loss = history.graph.trained, history.loss
        if not layers:
            return
        norms = np.nan_to_num(history.largest("gradient", layers, stats.NORM))
        total = norms.max(1)
        growth = total / total[0]
        shows = (growth > self.growth) & (total[0] > 0)
        # One wild step may pass. Wait, unless there was no later frame to wait for.
        settled = history.waited(PATIENCE / 2) | (len(history.rows) < len(history.all_rows))
        if episode := history.episode(shows, settled & (loss.recent > 100 * abs(loss.first))):
            at = episode.frame
            name = layers[int(norms[at].argmax())]
            yield self.finding(
                episode,
                [name],
                f"Training diverges: by step {history.steps[at]:,} the gradient norm had grown "
                f"{times(growth[at])} times, to {total[at]:.3g} in {name}." + loss.describe(at),
                "Lower the learning rate, or clip gradients (global_clipnorm=1.0).",
                {"panel": "overview", "kind": "gradient", "statistic": "norm"},
                growth=growth[at],
            )
