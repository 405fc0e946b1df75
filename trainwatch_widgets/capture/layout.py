"""What a step hands over: a flat list of tensors, and a Layout that says what each one is."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..run.schema import Layer


@dataclass(frozen=True)
class Gradient:
    """Places in the list of tensors."""

    values: int
    scale: int | None = None  # of the loss scale to divide by
    rows: int | None = None  # of a sparse gradient's row numbers


@dataclass(frozen=True)
class Piece:
    """An output in one call, on one replica."""

    values: int
    mask: int | None = None
    gradient: Gradient | None = None


@dataclass(frozen=True, eq=False)
class Weight:
    name: str
    layer: str
    variable: Any
    dtype: str
    shape: list[int | None]
    state: bool
    trained: bool  # a gradient is expected
    gradient: Gradient | None = None


@dataclass(eq=False)
class Output:
    name: str
    layer: str  # "" for an input of the model
    dtype: str
    shape: list[int | None]
    channels_first: bool = False
    bounds: tuple[float, float] | None = None
    pieces: list[Piece] = field(default_factory=list)


@dataclass(eq=False)
class Layout:
    layers: list[Layer] = field(default_factory=list)
    weights: list[Weight] = field(default_factory=list)
    outputs: list[Output] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    backward: bool = False  # the step had a backward pass
    _parts: dict[Any, "Layout"] = field(default_factory=dict, repr=False)

    def only(self, wanted: Callable[[str], bool]) -> "Layout":
        """The part that concerns the wanted layers and the model's inputs."""
        if wanted not in self._parts:
            names = {"", *(layer.name for layer in self.layers if wanted(layer.name))}
            self._parts[wanted] = Layout(
                [layer for layer in self.layers if layer.name in names],
                [weight for weight in self.weights if weight.layer in names],
                [output for output in self.outputs if output.layer in names],
                {name: why for name, why in self.skipped.items() if self._owner(name) in names},
                self.backward,
            )
        return self._parts[wanted]

    def _owner(self, name: str) -> str:
        names = (layer.name for layer in self.layers)
        owners = [n for n in names if name == n or name.startswith((f"{n}/", f"{n}:"))]
        return max(owners, key=len, default="")

    def places(self) -> list[int]:
        """Every place in the list of tensors that this Layout refers to."""
        pieces = [piece for output in self.outputs for piece in output.pieces]
        parts: Sequence[Weight | Piece] = [*self.weights, *pieces]
        found = [place for piece in pieces for place in (piece.values, piece.mask)]
        for gradient in (part.gradient for part in parts if part.gradient):
            found += [gradient.values, gradient.scale, gradient.rows]
        return sorted({place for place in found if place is not None})


@dataclass(frozen=True, eq=False)
class Capture:
    """The raw result of one sampled step."""

    layout: Layout
    tensors: Mapping[int, Any] | Sequence[Any]
    before: Mapping[str, Any]  # weights by name
    after: Mapping[str, Any]  # empty if no single update was seen
