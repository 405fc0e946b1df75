"""Trainable weights that the loss does not reach."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ...run import stats
from ...run.finding import Finding
from ..history import Episode, History, always
from ..rule import PATIENCE, Rule, listed


@dataclass(frozen=True)
class NoGradient(Rule):
    kind = "no_gradient"
    explains = ("no_gradient", "updates_too_small", "vanishing_gradients")

    def find(self, history: History) -> Iterator[Finding]:
        schema, layers = history.schema, history.graph.trained
        rows = [row for name in layers for row in schema.own("gradient", name)]
        if not rows:
            return
        owner = np.array([history.graph.place[schema.tensors[row].layer] for row in rows])
        table = history.stats[:, rows]
        offered = table[..., stats.STEPS] > 0
        missing = offered & (
            table[..., stats.COUNT] + np.nan_to_num(table[..., stats.NON_FINITE]) == 0
        )
        zero = table[..., stats.ABS_MAX] == 0
        # One zero gradient is common (a key's bias, LoRA's first factor); a whole layer's is not.
        flows = offered & ~missing & ~(zero & ~(table[..., stats.NON_FINITE] > 0))
        starts = np.flatnonzero(np.diff(owner, prepend=-1))
        fed = np.repeat(
            np.logical_or.reduceat(flows, starts, axis=1), np.diff([*starts, len(rows)]), 1
        )
        # A weight that moves is being trained on steps that were not sampled.
        weights = [schema.index.get(("weight", schema.tensors[row].name), row) for row in rows]
        moved = history.drift[:, weights] > 1e-3 * history.stats[:, weights, stats.NORM]
        moved = np.repeat(
            np.logical_or.reduceat(moved & ~flows, starts, axis=1), np.diff([*starts, len(rows)]), 1
        )
        never = always(~flows)
        for absent, starved in ((True, never & missing), (False, never & zero & ~fed)):
            lasting = starved & ~moved & (np.cumsum(offered, 0) > 1)
            episode = history.episode(starved.any(1), lasting.any(1) & history.waited(PATIENCE))
            if episode:
                found = [rows[i] for i in np.flatnonzero(lasting[episode.frame])]
                yield self._describe(history, episode, found, absent)

    def _describe(
        self, history: History, episode: Episode, rows: list[int], absent: bool
    ) -> Finding:
        schema = history.schema
        layers = list(dict.fromkeys(schema.tensors[row].layer for row in reversed(rows)))
        whole = all(set(schema.own("gradient", name)) <= set(rows) for name in layers)
        names = layers if whole else [schema.tensors[row].name for row in reversed(rows)]
        what = "no gradient" if absent else "a gradient of exactly zero"
        cut = _cut(history, episode.frame, layers[0]) if whole else None
        return self.finding(
            episode,
            [*layers, cut] if cut else layers,
            f"{listed(names)} had {what} on every sampled step, so cannot learn."
            + (f" It stops at {cut}." if cut else ""),
            "Look above it for stop_gradient, a step with no derivative (round, sign, argmax, a "
            "cast to int) or an output that no loss reads. If this is meant, set trainable=False.",
            {"panel": "overview", "kind": "gradient", "statistic": "norm"},
            missing=absent,
            weights=len(rows),
        )


def _cut(history: History, frame: int, start: str) -> str | None:
    """The first layer above `start` that receives a gradient and passes none on."""
    name = history.graph.measured(start)
    for _ in history.graph.outputs:
        if name is None or not (readers := history.graph.after(name)):
            break
        name = readers[0]
        rows = history.schema.own("activation_gradient", name)
        if (history.stats[frame, rows, stats.ABS_MAX] > 0).any():
            return name
    return None
