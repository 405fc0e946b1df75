"""Puts off reading a loss, since most steps need nothing from it.

A backward pass frees the tensors that the graph has saved, but leaves its nodes. So it is enough to
keep the few tensors that the last reading asked for.
"""

from collections import deque
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import torch

from .. import private
from . import graph
from .graph import Division, Reading
from .terms import Values

_MOST_NODES = 256  # that are searched for those that a reading asked


class PassLoss:
    """What `backward` was called on. It holds the graph's nodes until its step is over."""

    def __init__(self, loss: torch.Tensor, saved: private.Saved, values: Values) -> None:
        self._loss, self._root = loss, (loss.grad_fn, loss.output_nr)
        self._saved, self._values = saved, values

    @property
    def value(self) -> torch.Tensor:
        return self._loss.detach()

    @cached_property
    def reading(self) -> Reading:
        return self.read()

    @cached_property
    def division(self) -> Division | None:
        with private.remembering(self._saved):
            return graph.last_division(self._root)

    def read(self, thorough: bool = False) -> Reading:
        with private.remembering(self._saved):
            return graph.read(self._root, self.value, self._values, thorough)


class _Hop(NamedTuple):
    start: int  # the number of an earlier hop; 0 is the root
    slot: int  # of that one's `next_functions`
    kind: type
    names: list[str]  # of the tensors to keep


class Route:
    """The way from a loss to the tensors that reading it took."""

    def __init__(self, root: Any, saved: private.Saved) -> None:
        names: dict[Any, list[str]] = {}
        for node, name in saved:
            names.setdefault(node, []).append(name)
        reached_from = _search(root, lambda found: found.keys() >= names.keys())
        self._hops = [_Hop(0, 0, type(root), names.get(root, []))]
        numbers = {root: 0}

        def number(node: Any) -> int:
            if node not in numbers:
                child, slot = reached_from[node]
                self._hops.append(_Hop(number(child), slot, type(node), names.get(node, [])))
                numbers[node] = len(self._hops) - 1
            return numbers[node]

        self.is_whole = reached_from.keys() >= names.keys()
        for node in names if self.is_whole else ():
            number(node)

    def follow(self, root: Any) -> private.Saved | None:
        """Those tensors of another loss. None if its graph is not alike."""
        nodes: list[Any] = []
        saved: private.Saved = {}
        for start, slot, kind, names in self._hops:
            node = root
            if nodes:
                edges = nodes[start].next_functions
                node = edges[slot][0] if slot < len(edges) else None
            if type(node) is not kind:
                return None
            for name in names:
                if (tensor := private.saved(node, name)) is None:
                    return None
                saved[node, name] = tensor
            nodes.append(node)
        return saved


def _search(root: Any, is_done: Callable[[dict[Any, Any]], bool]) -> dict[Any, tuple[Any, int]]:
    """For each node near the root: the one before it, and its slot there."""
    found, waiting = {root: (None, 0)}, deque([root])
    while waiting and len(found) < _MOST_NODES and not is_done(found):
        for slot, (parent, _) in enumerate((node := waiting.popleft()).next_functions):
            if parent is not None and parent not in found:
                found[parent] = node, slot
                waiting.append(parent)
    return found


class LateLosses:
    def __init__(self, values: Values) -> None:
        self._values = values
        self._route: Route | None = None

    def take(self, loss: torch.Tensor, now: bool, thorough: bool = False) -> PassLoss:
        """Before its backward pass. Unless it is read `now`, the last loss's route is tried."""
        root = loss.grad_fn
        if not now and self._route and (saved := self._route.follow(root)) is not None:
            return PassLoss(loss, saved, self._values)
        taken = PassLoss(loss, saved := {}, self._values)
        taken.reading = taken.read(thorough)
        route = Route(root, saved)
        self._route = route if route.is_whole else None
        return taken
