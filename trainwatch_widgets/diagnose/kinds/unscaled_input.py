"""Inputs far from unit size that reach a trained layer as they are."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ...run import stats, units
from ...run.finding import Finding
from ..history import History, always
from ..rule import PATIENCE, Rule


@dataclass(frozen=True)
class UnscaledInput(Rule):
    kind = "unscaled_input"
    explains = (
        "exploding_gradients",
        "vanishing_gradients",
        "updates_too_large",
        "updates_too_small",
        "dead_units",
        "saturated_units",
        "fp16_underflow",
    )

    rms: float = 20.0  # of the input

    def find(self, history: History) -> Iterator[Finding]:
        graph, first = history.graph, history.stats[0]
        for weighted in graph.trained[:8]:
            name = graph.measured(weighted)
            if name is None or not history.inputs or not _reads_input(history, name):
                continue
            row = history.schema.own("activation", name)[0]
            given = history.inputs[int(np.nan_to_num(first[history.inputs, stats.RMS]).argmax())]
            size, out = first[given, stats.RMS], first[row, stats.RMS]
            saturated = history.rates[0, row, units.SATURATED]
            if _normalises(history, name) or any(
                _normalises(history, n) for n in graph.after(name)
            ):
                continue
            # A pretrained layer expects whatever scale it was trained on.
            bias = history.schema.index.get(("weight", f"{weighted}/bias"))
            if bias is not None and first[bias, stats.STD] > 0 and not history.untrained:
                continue
            if size > self.rms and (out > self.rms / 4 or saturated > 0.25):
                shows = history.stats[:, given, stats.RMS] > self.rms / 2
                episode = history.episode(shows, shows)
                effect = (
                    f"{saturated:.0%} of the outputs of {name} start saturated"
                    if saturated > 0.25
                    else f"the output of {name} starts with an rms of {out:.3g}"
                )
            else:
                shows = always(history.stats[:, given, stats.ABS_MAX] < 0.2 / self.rms)
                failing = (history.loss.level > 0.9) & history.waited(2 * PATIENCE)
                episode = history.episode(shows, failing & (0 < size < 1) & history.untrained)
                effect = f"too little reaches {name} to learn from"
            if episode:
                yield self.finding(
                    episode,
                    [name],
                    f"The input is not scaled: it runs from {first[given, stats.MIN]:.3g} to "
                    f"{first[given, stats.MAX]:.4g} (rms {size:.3g}), so {effect}.",
                    "Bring it near unit size: start the model with Rescaling(1 / 255) for images, "
                    "or with an adapted Normalization layer for features.",
                    {"panel": "histograms", "kind": "activation"},
                    rms=size,
                    output_rms=out,
                )
                return


def _normalises(history: History, name: str) -> bool:
    return history.graph.layers[name].type.endswith("Normalization")


def _reads_input(history: History, name: str) -> bool:
    """Whether the input reaches this layer at about its own size."""
    if "Embedding" in history.graph.layers[name].type:
        return False
    feeder = history.graph.before(name)
    if feeder is None:
        return True
    rows = history.schema.own("activation", feeder.name)
    if feeder.parameters or not rows:
        return False
    change = history.stats[0, rows[0], stats.RMS] / history.stats[0, history.inputs, stats.RMS]
    return bool(((change > 0.5) & (change < 2)).any())
