"""From the tensors that were not finite on one step, to the place where that began."""

from collections.abc import Collection

from ..run.schema import Schema
from .graph import Graph


def locate(
    schema: Schema, bad: Collection[tuple[str, str]], loss_is_bad: bool
) -> tuple[str, str | None] | None:
    """The source and its layer, given the (kind, layer) of each bad tensor."""
    graph = Graph(schema)

    def layers(kind: str) -> list[str]:
        """In the order in which their calls end, which puts a sublayer before its holder."""
        names = (layer for of, layer in bad if of == kind)
        return sorted(names, key=lambda name: graph.place.get(name, -1))

    if layers("input"):
        return "input", None
    if found := layers("weight"):
        return "weight", found[0]
    if found := layers("activation"):
        return "forward", found[0]
    if loss_is_bad:
        return "loss", None
    outputs = layers("activation_gradient")
    weights = layers("gradient")
    if outputs and not (weights and graph.place[weights[-1]] > graph.place[outputs[-1]]):
        # The gradient of an output is computed by what reads it.
        readers = graph.after(outputs[-1])
        return ("backward", readers[0]) if readers else ("loss", None)
    if weights:
        return "backward", weights[-1]
    if found := layers("update"):
        return "update", found[0]
    return None
