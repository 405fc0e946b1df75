"""Reads a loss from autograd's graph and the tensors that it has saved.

The walk goes from the loss down through sums, means, masks and constant factors, until it meets a
loss function. It visits a handful of nodes, and never waits for a device.
"""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch.autograd.function import BackwardCFunction

from .. import private
from ..tensors import Number
from .layouts import Edge, label_of
from .linear import Path, constant_of, inputs_of, kind_of
from .terms import SUM, FoundTerm, Term, Values, term_at

_MOST_NODES = 64


class Named(NamedTuple):
    """The label (see `layouts.mark`) of a part of the loss that a model returns under a name."""

    name: str


class Division(NamedTuple):
    """The last division of a loss by a whole number, such as the one that accumulation asks for."""

    divisor: int
    scale: Number  # what the quotient was then multiplied by, as a GradScaler does


@dataclass(frozen=True, eq=False)
class Reading:
    """What a loss is made of. It holds no part of the graph."""

    value: torch.Tensor
    terms: list[Term]
    named: dict[str, Path]
    fused: list[Path]  # kernels of their own, or compiled graphs, which cannot be looked into
    has_others: bool  # there are parts that were not recognised
    others_are_penalties: bool  # none of those reads a model's output. Only a thorough walk tells
    division: Division | None
    form: tuple[str, ...]  # equal for two batches of the same loss

    @property
    def main(self) -> Term | None:
        """The loss function, if there is exactly one."""
        return self.terms[0] if len(self.terms) == 1 and not self.fused else None


def read(root: Edge, value: torch.Tensor, values: Values, thorough: bool) -> Reading:
    """`root` gave the loss. With `thorough`, its other parts are followed to the end."""
    waiting: deque[tuple[Edge, Path]] = deque([(root, Path())])
    found: list[FoundTerm] = []
    others: list[tuple[Edge, Path]] = []
    form: list[str] = []
    named, fused = {}, []
    while waiting and len(form) < _MOST_NODES:
        edge, path = waiting.popleft()
        form.append(edge[0].name())
        if isinstance(label := label_of(edge), Named) and edge != root:
            named[label.name] = path
        elif (one := term_at(edge, path, values)) is not None:
            found.append(one)
        elif (inputs := inputs_of(edge, path)) is not None:
            waiting += inputs
        elif isinstance(edge[0], BackwardCFunction):
            fused.append(path)
        else:
            others.append((edge, path))
    terms = [_with_smoothing(one, others) for one in found]
    rest = [edge for edge, _ in (*others, *waiting)]
    are_penalties = thorough and bool(rest) and not _reach_an_output(rest)
    about = (bool(rest), are_penalties, last_division(root), tuple(form))
    return Reading(value, terms, named, fused, *about)


def _with_smoothing(found: FoundTerm, others: list[tuple[Edge, Path]]) -> Term:
    """Label smoothing adds up all the log-probabilities. That part is taken out of `others`."""
    for i, (edge, path) in enumerate(others):
        if edge[0] is found.log_softmax:
            del others[i]
            return replace(found.term, smoothing=path)
    return found.term


def last_division(edge: Edge) -> Division | None:
    scale: Number = 1.0
    while (kind := kind_of(node := edge[0])) in ("Mul", "Div", "ToCopy"):
        edges = [one for one in node.next_functions if one[0] is not None]
        constant = 1.0 if kind == "ToCopy" else constant_of(node)
        if len(edges) != 1 or constant is None or node.next_functions[0][0] is None:
            return None
        edge = edges[0]
        if isinstance(constant, torch.Tensor):
            scale = scale * constant if kind == "Mul" else scale / constant
        elif constant != 1:
            divisor = constant if kind == "Div" else 1 / (constant or 1)
            if divisor < 2 or abs(divisor - round(divisor)) > 1e-6:
                return None
            # To divide a sum is to take its mean.
            below = edge[0].next_functions[0][0] if kind_of(edge[0]) == "Neg" else edge[0]
            is_sum = kind_of(below) == "Sum" or private.saved(below, "reduction") == SUM
            return None if is_sum else Division(round(divisor), scale)
    return None


def _reach_an_output(edges: Iterable[Edge]) -> bool:
    waiting, seen = list(edges), set()
    while waiting:
        if (edge := waiting.pop())[0] is None or edge in seen:
            continue
        if label_of(edge) is not None:
            return True
        seen.add(edge)
        waiting += edge[0].next_functions
    return False
