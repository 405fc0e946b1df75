"""The raw tensors of one sampled step, by name, as monitors and users' hooks take them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..protocols.layout import Capture, Gradient, Piece, Place, Weight
from ..protocols.tensors import Array, Tensors
from ..reduce.digest import Digest
from ..reduce.numpy_tensors import unique_rows


@dataclass(frozen=True, eq=False)
class SparseRows:
    """A sparse gradient, on the host: the rows that it reaches, each once."""

    values: np.ndarray
    rows: np.ndarray
    shape: Sequence[int]


@dataclass(frozen=True, eq=False)
class Sample:
    """Tensors stay on the device that made them, and holding one keeps its memory.

    It has those that were copied whole. That is all, if an observer `needs_whole_tensors`.
    """

    step: int
    loss: float  # this batch's own; NaN if the step shows none
    capture: Capture
    tensors: Tensors
    batch: object = None  # as `Observer.on_step` got it

    @cached_property
    def about(self) -> dict[str, Weight]:
        """What each weight is."""
        before = self.capture.before
        return {
            w.name: w
            for w in self.capture.layout.weights
            if w.name in before and not isinstance(before[w.name], Digest)
            if w.name not in self._shards
            if not w.gradient or (self._is_whole(w.gradient.values) and w.gradient.shard is None)
        }

    def newest(self, name: str) -> Array | None:
        """Any weight, whole, as it was before the update or else as it is now. Read it at once."""
        value = None if name in self._shards else self.capture.before.get(name)
        return value.current and value.current() if isinstance(value, Digest) else value

    @property
    def trained(self) -> list[str]:
        return [name for name, weight in self.about.items() if weight.trained]

    @cached_property
    def weights(self) -> dict[str, Array]:
        """As they were before the update."""
        return {name: self.capture.before[name] for name in self.about}

    @cached_property
    def updated(self) -> dict[str, Array]:
        return {name: self.capture.after[name] for name in self.about if name in self.capture.after}

    @cached_property
    def gradients(self) -> dict[str, Array | SparseRows | None]:
        """Unscaled and summed over replicas. A trained weight with no gradient has None."""
        found = {name: self.about[name] for name in self.trained}
        return {name: w.gradient and self._whole(w.gradient, w.shape) for name, w in found.items()}

    @cached_property
    def activations(self) -> dict[str, list[Array]]:
        """One tensor for each call of a layer, on each replica."""
        return {n: [self.capture.tensors[p.values] for p in ps] for n, ps in self._calls.items()}

    @cached_property
    def activation_gradients(self) -> dict[str, list[Array]]:
        return {
            name: [self._whole(piece.gradient) for piece in pieces if piece.gradient]
            for name, pieces in self._calls.items()
        }

    @cached_property
    def layer_of(self) -> dict[str, str]:
        """The layer of each weight and output."""
        layout = self.capture.layout
        return {w.name: w.layer for w in layout.weights} | {o.name: o.layer for o in layout.outputs}

    @cached_property
    def _calls(self) -> dict[str, list[Piece]]:
        calls: dict[str, list[Piece]] = {}
        for output in self.capture.layout.outputs:
            places = [piece.values for piece in output.pieces]
            places += [piece.gradient.values for piece in output.pieces if piece.gradient]
            if output.layer and all(map(self._is_whole, places)):
                calls.setdefault(output.continues or output.name, []).extend(output.pieces)
        return {name: sorted(pieces, key=lambda p: p.call) for name, pieces in calls.items()}

    @cached_property
    def _shards(self) -> set[str]:
        return {w.name for w in self.capture.layout.weights if w.shard is not None}

    def _is_whole(self, place: Place) -> bool:
        return not isinstance(self.capture.tensors[place], Digest)

    def _whole(self, gradient: Gradient, shape: Sequence[int] = ()) -> Array | SparseRows:
        tensors, m = self.tensors, self.tensors.math
        values = self.capture.tensors[gradient.values]
        if gradient.scale is not None:  # float16 could not hold the unscaled values
            wide = "float64" if tensors.dtype(values) == "float64" else "float32"
            values = m.cast(values, wide) / m.cast(self.capture.tensors[gradient.scale], wide)
        if gradient.rows is None:
            return values
        rows = tensors.to_numpy(self.capture.tensors[gradient.rows])
        return SparseRows(*unique_rows(tensors.to_numpy(values), rows), shape)


def by_call(calls: Mapping[str, list[Array]]) -> dict[str, Array]:
    """A layer's first call under its name; further calls and replicas as "name@1", "name@2"."""
    return {f"{name}@{i}" if i else name: x for name in calls for i, x in enumerate(calls[name])}
