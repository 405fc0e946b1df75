"""A tanh or sigmoid layer that sits at its bounds, where its slope is nearly zero."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ...run import units
from ...run.finding import Finding
from ..history import History, always
from ..rule import PATIENCE, Rule


@dataclass(frozen=True)
class SaturatedUnits(Rule):
    kind = "saturated_units"
    explains = (
        "saturated_units",
        "vanishing_gradients",
        "exploding_gradients",
        "no_gradient",
        "updates_too_small",
        "fp16_underflow",
    )

    share: float = 0.6  # of a layer's outputs

    def find(self, history: History) -> Iterator[Finding]:
        graph, loss = history.graph, history.loss
        layers = [name for name in graph.outputs if graph.layers[name].activation != "softmax"]
        rates = history.rates[:, graph.rows("activation", layers), units.SATURATED]
        for i in np.flatnonzero((rates >= self.share).any(0)):
            name, share = layers[i], rates[:, i]
            shows = share >= self.share
            born = always(shows) & history.untrained
            # Training often ends in saturation, by design; that is a fault only if it failed.
            stuck = history.twice((share >= (3 + self.share) / 4) & (loss.level >= 0.9))
            final = graph.is_final(name)
            if final and f"{name}:gradient" in history.schema.skipped:
                continue  # the loss reads the logits, so the slope does not matter
            # Rare targets rightly hold an output near its bound.
            proves = stuck & (loss.level > 1.5) if final else stuck | (born & ~loss.good)
            if episode := history.episode(shows, proves & history.waited(PATIENCE / 2)):
                yield self.finding(
                    episode,
                    [name],
                    f"{name}: {share[episode.latest]:.0%} of outputs are within 0.01 of a bound of "
                    f"its {graph.layers[name].activation}, where almost no gradient passes.",
                    "Check that the targets lie in this activation's range, and lower the "
                    "learning rate."
                    if final
                    else "Use smaller initial weights and a zero bias (glorot_uniform), "
                    "normalise this layer's input, or lower the learning rate.",
                    {"panel": "histograms", "kind": "activation"},
                    share=share[episode.latest],
                )
