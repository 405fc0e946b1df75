"""Reads autograd's graph, to learn which layer feeds which, and what `F.relu` did between them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .. import private
from .roles import HARD_SILU, RELU, RELU6, SIGMOID, SOFTMAX, TANH, Activation

_MOST_SOURCES = 8
_WALKED_AT_FIRST, _WALKED_EVERY = 8, 16  # sampled steps
_FUNCTIONS = {
    "ReluBackward0": RELU,
    "HardswishBackward0": HARD_SILU,
    "TanhBackward0": TANH,
    "SigmoidBackward0": SIGMOID,
    "SoftmaxBackward0": SOFTMAX,
}


@dataclass(frozen=True)
class Applied:
    """An activation function that no module applied."""

    activation: Activation
    node: Any  # autograd's
    sources: Sequence[str]  # the layers whose outputs went into it
    is_direct: bool  # its input is the output of its one source, as it is


class _NodeSources(NamedTuple):
    sources: tuple[str, ...]
    is_output: bool  # the node gave the output of its one source


class KnownWalks:
    """The layers that fed each call on earlier steps, where no activation function lay between.

    A model's wiring seldom changes, so autograd's graph is walked again only now and then.
    """

    def __init__(self) -> None:
        self.sources: dict[int, tuple[str, ...]] = {}
        self._steps = 0

    def begin_step(self) -> None:
        self._steps += 1
        if self._steps <= _WALKED_AT_FIRST or self._steps % _WALKED_EVERY == 0:
            self.sources = {}


class Links:
    """Its notes are kept on autograd's own nodes, so it keeps no graph alive."""

    def __init__(
        self,
        found: Callable[[Applied], str | None],
        walked: Callable[[Any, Sequence[str]], None] = lambda node, sources: None,
        known: KnownWalks | None = None,
    ) -> None:
        """`found` gives the name under which it records the function's result, if it does.

        `walked` gets every node between the layers once, with the layers that feed it.
        """
        self._found, self._walked, self._key = found, walked, object()
        self._known = None if known is None else known.sources
        # The way that this step has taken: a hash of the layers that have ended and of each walk.
        self._way, self._functions = 0, 0

    def walk_everywhere(self) -> None:
        """Skip no known walk from now on, so that `walked` is told of every node."""
        self._known = None

    def mark(self, output: torch.Tensor, layer: str) -> None:
        """Note a layer's output. Of layers that pass the same tensor on, the first is kept."""
        base, self._way = private.base_of(output), hash((self._way, layer))
        # An operation in place on a view takes the view's own node out of the graph.
        nodes: list[Any] = [output.grad_fn, None if base is None else base.grad_fn]
        for node in nodes:
            if node is not None and not self._is_output(node):
                node.metadata[self._key] = _NodeSources((layer,), is_output=True)

    def ending(self, output: torch.Tensor) -> Activation | None:
        """The function that gave this tensor, if it is not known as another layer's output."""
        node = output.grad_fn
        return None if node is None or self._is_output(node) else _function_of(node)

    def sources(self, last: Any, is_final: bool = False) -> tuple[str, ...]:
        """The nearest layers that feed an autograd node. Functions on the way are `found`."""
        if last is None:
            return ()
        if (known := last.metadata.get(self._key)) is not None:
            return known.sources
        if not last.next_functions:
            return ()
        self._way = way = hash((self._way, type(last)))
        if self._known is not None and (sources := self._known.get(way)) is not None:
            last.metadata[self._key] = _NodeSources(sources, is_output=False)
            return sources
        functions, sources = self._functions, self._walk(last, is_final)
        if self._known is not None and functions == self._functions:
            self._known[way] = sources
        return sources

    def _walk(self, last: Any, is_final: bool) -> tuple[str, ...]:
        key = self._key
        waiting: list[tuple[Any, list[Any] | None]] = [(last, None)]  # with its parents, once seen
        while waiting:
            node, parents = waiting.pop()
            if parents is not None:
                node.metadata[key] = self._mark_for(node, parents, is_final and node is last)
            elif key not in node.metadata:
                parents = [p for p, _ in node.next_functions if p is not None and p.next_functions]
                waiting.append((node, parents))
                for parent in reversed(parents):
                    waiting.append((parent, None))
        return last.metadata[key].sources

    def _mark_for(self, node: Any, parents: Sequence[Any], is_final: bool) -> _NodeSources:
        marks = [parent.metadata[self._key] for parent in parents]
        is_direct = len(marks) == 1 and marks[0].is_output
        if len(marks) == 1:
            sources = marks[0].sources
        else:
            sources = tuple(dict.fromkeys([name for mark in marks for name in mark.sources]))
        self._walked(node, sources)
        activation = _function_of(node)
        # Elsewhere these are parts of a formula, such as a gate or attention, and no layer's units.
        is_rectifier = activation is not None and activation.can_go_silent
        is_layer = is_rectifier or is_final or (is_direct and activation is not SOFTMAX)
        applied = Applied(activation, node, sources, is_direct) if activation and is_layer else None
        self._functions += applied is not None
        if applied and (name := self._found(applied)):
            return _NodeSources((name,), is_output=True)
        return _NodeSources(sources[:_MOST_SOURCES], is_output=False)

    def _is_output(self, node: Any) -> bool:
        mark = node.metadata.get(self._key)
        return mark is not None and mark.is_output


def _function_of(node: Any) -> Activation | None:
    if (name := node.name()) == "HardtanhBackward0":  # which is how `F.relu6` is computed
        bounds = private.saved(node, "min_val"), private.saved(node, "max_val")
        return RELU6 if bounds == (0, 6) else None
    return _FUNCTIONS.get(name)
