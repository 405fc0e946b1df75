"""Which layers are watched."""

from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

from ..run.names import unknown
from . import layers

Layers = str | Iterable[str] | Callable[[Any], bool] | None


class Selection:
    """Glob patterns for layer names, or a predicate on Keras layers; None selects all.

    A pattern that matches a layer or a nested model also selects everything inside it.
    """

    def __init__(self, wanted: Layers, argument: str = "layers") -> None:
        self._argument = argument
        self._predicate = wanted if callable(wanted) else None
        self._patterns: list[str] = []
        self._verdicts: dict[str, bool] = {}
        self._models: Sequence[Any] = ()
        self.is_all = wanted is None
        if wanted is not None and not callable(wanted):
            is_many = isinstance(wanted, Iterable) and not isinstance(wanted, str)
            self._patterns = list(wanted) if is_many else [wanted]  # type: ignore[list-item]
        is_usable = self._patterns and all(isinstance(p, str) for p in self._patterns)
        if hasattr(wanted, "weights") or not (self.is_all or self._predicate or is_usable):
            raise TypeError(
                f"`{argument}` takes layer names or glob patterns, a function of a layer, or None "
                f'for all; got {wanted!r}. For example: {argument}=["conv*", "head"].'
            )

    def bind(self, models: Sequence[Any]) -> None:
        """Check, before training, that each pattern selects something in these models."""
        self._models, self._verdicts = models, {}
        if self.is_all:
            return
        names = [node.name for node in layers.walk(models) if layers.is_listed(node)]
        if not all(model.built for model in models):
            return  # it may yet make the layers that are meant
        for pattern in self._patterns:
            if not any(_matches(name, pattern) for name in names):
                raise unknown(f"layer in `{self._argument}`:", pattern, names)
        if not any(map(self, names)):
            raise ValueError(f"The function given as `{self._argument}` is false for every layer.")

    def __call__(self, name: str) -> bool:
        if self._predicate is None:
            return self.is_all or any(_matches(name, pattern) for pattern in self._patterns)
        if name not in self._verdicts:
            nodes = filter(layers.is_listed, layers.walk(self._models))
            self._verdicts |= {name: False} | {
                n.name: bool(self._predicate(n.layer)) for n in nodes
            }
        return self._verdicts[name]


def _matches(name: str, pattern: str) -> bool:
    is_literal = name == pattern or name.startswith(f"{pattern}/")
    return is_literal or fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}/*")
