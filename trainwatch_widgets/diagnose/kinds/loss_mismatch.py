"""A last layer that does not give what the loss expects."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ...run import stats
from ...run.finding import Finding
from ..history import Episode, History
from ..rule import Rule

_RANGES = {"sigmoid": (0, 1), "softmax": (0, 1), "tanh": (-1, 1), "relu": (0, np.inf)}


@dataclass(frozen=True)
class LossMismatch(Rule):
    kind = "loss_mismatch"
    explains = (
        "vanishing_gradients",
        "updates_too_large",
        "updates_too_small",
        "dead_units",
        "saturated_units",
        "no_gradient",
        "symmetric_units",
    )

    def find(self, history: History) -> Iterator[Finding]:
        # Known only where one stock loss reads the model's one output.
        loss, graph = history.facts.get("loss"), history.graph
        if not loss or loss["output"] not in graph.outputs:
            return
        layer = graph.layers[loss["output"]]
        if layer.reshapes:
            layer = graph.before(layer.name) or layer
        if layer.name not in graph.outputs:
            return
        if problem := _problem(history, layer.name, loss):
            message, fix, severity = problem
            episode = Episode(loss["step"], 0, 0, None)
            chart = {"panel": "histograms", "kind": "activation"}
            yield self.finding(episode, [layer.name], message, fix, chart, severity)


def _problem(history: History, name: str, loss: dict) -> tuple[str, str, str] | None:
    graph, schema = history.graph, history.schema
    activation, row = graph.layers[name].activation, schema.own("activation", name)[0]
    table = history.stats[history.steps >= loss["step"], row]
    if not len(table):
        return None
    low, high = np.fmin.reduce(table[:, stats.MIN]), np.fmax.reduce(table[:, stats.MAX])
    feeder = graph.before(name)
    if activation == "softmax" and low > 0.999 and schema.tensors[row].shape[-1:] == [1]:
        return (
            f"{name} takes the softmax of one unit, which is always 1.",
            "Use a sigmoid for one unit.",
            "error",
        )
    bare = not graph.layers[name].parameters
    if activation == "softmax" and bare and feeder and feeder.activation == "softmax":
        return (
            f"{name} takes the softmax of {feeder.name}, which is a softmax already, so the "
            "model can never be confident.",
            "Remove one of the two.",
            "warning",
        )
    if loss["from_logits"] and activation in ("softmax", "sigmoid"):
        # Keras finds the logits behind its own softmax, and then no gradient reaches the output.
        rescued = f"{name}:gradient" in schema.skipped
        return (
            f"{name} ends in a {activation}, but the loss has from_logits=True."
            + (
                " Keras found the logits behind it, so training is unharmed."
                if rescued
                else " It is applied twice, which flattens the gradients."
            ),
            f"Remove the {activation}, or set from_logits=False.",
            "info" if rescued else "warning",
        )
    if loss["from_logits"] is False and (low < -0.01 or high > 1.01):
        return (
            f"The loss expects probabilities, but {name} gives values from {low:.3g} to "
            f"{high:.3g}.",
            "Set from_logits=True on the loss, or end the model in a softmax or sigmoid.",
            "warning",
        )
    targets = history.facts.get("targets")
    if targets and activation in _RANGES:
        least, most = _RANGES[activation]
        if targets[0] < least - 0.5 or targets[1] > most + 0.5:
            return (
                f"The targets run from {targets[0]:.3g} to {targets[1]:.3g}, but the {activation} "
                f"of {name} can only give {least} to {most}.",
                "Scale the targets into that range, or remove the activation.",
                "warning",
            )
    return None
