"""Data in any of the forms that Keras takes, as batches of NumPy arrays."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

FORMS = (
    "arrays or a DataFrame (x, (x, y) or (x, y, sample_weight)), a tf.data.Dataset or a PyDataset"
)
_COMPOSITE = (tf.RaggedTensor, tf.SparseTensor)
_GROUP = 256  # samples taken at once from a data set that is not batched


class Batch(NamedTuple):
    """Each field is an array, a list or dict of arrays, or None."""

    x: Any
    y: Any = None
    sample_weight: Any = None

    @property
    def size(self) -> int:
        return int(leaves(self.x)[0].shape[0])

    @property
    def nbytes(self) -> int:
        return sum(np.asarray(a).nbytes for a in tf.nest.flatten(self, expand_composites=True))

    def cut(self, start: int, stop: int) -> "Batch":
        return self if stop - start >= self.size else each(lambda a: _cut(a, start, stop), self)


def leaves(structure: Any) -> list[Any]:
    return [leaf for leaf in tf.nest.flatten(structure) if leaf is not None]


def each(function: Any, *structures: Any) -> Any:
    """Map over the arrays of a structure, leaving None alone."""
    return tf.nest.map_structure(lambda *a: None if a[0] is None else function(*a), *structures)


def is_stream(data: Any) -> bool:
    return isinstance(data, (tf.data.Dataset, keras.utils.PyDataset, Iterator))


def length(data: Any) -> float | None:
    """How many elements a stream has: infinity if endless, None if it does not say."""
    if isinstance(data, tf.data.Dataset):
        count = int(data.cardinality())
        return {tf.data.INFINITE_CARDINALITY: np.inf, tf.data.UNKNOWN_CARDINALITY: None}.get(
            count, count
        )
    if isinstance(data, keras.utils.PyDataset):
        return np.inf if data.num_batches is None else data.num_batches
    return None


def from_arrays(data: Any) -> Batch:
    """One batch that shares the arrays' memory."""
    fields = data if isinstance(data, tuple) else (data,)
    if not 1 <= len(fields) <= 3 or fields[0] is None:
        raise ValueError(f"Expected {FORMS}. Received a tuple of {len(fields)} with no such x.")
    batch = Batch(*(_arrays(field, is_input=i == 0) for i, field in enumerate(fields)))
    shapes = [tuple(leaf.shape) for leaf in leaves(batch)]
    if not leaves(batch.x) or not all(shapes):
        raise TypeError(f"Expected {FORMS}. Received: {str(data)[:80]!r}.")
    if len({shape[0] for shape in shapes}) > 1:
        raise ValueError(f"The arrays must hold the same number of samples. Shapes: {shapes}.")
    return batch


def from_stream(data: Any, model: Any) -> Iterator[Batch]:
    if isinstance(data, tf.data.Dataset):
        if not _is_batched(data.element_spec, model):
            specs = leaves(data.element_spec)
            data = data.batch(_GROUP if all(s.shape.is_fully_defined() for s in specs) else 1)
    elif isinstance(data, keras.utils.PyDataset):
        count = data.num_batches
        data = map(data.__getitem__, itertools.count() if count is None else range(count))
    for element in data:
        batch = from_arrays(tuple(element) if isinstance(element, list) else element)
        if batch.size:
            # A PyDataset may fill the same buffer again.
            yield each(lambda a: a if isinstance(a, _COMPOSITE) else a.copy(), batch)


def joined(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Concatenate neighbours of equal shape."""
    for _, group in itertools.groupby(batches, _shapes):
        yield each(lambda *a: a[0] if len(a) == 1 else np.concatenate(a), *group)


def input_shapes(model: Any) -> list[tuple[int | None, ...]]:
    """The shapes of the model's inputs, as far as it knows them."""
    if inputs := getattr(model, "inputs", None):
        return [tuple(tensor.shape) for tensor in inputs]
    shape = (model.get_build_config() or {}).get("input_shape") if model.built else None
    flat = isinstance(shape, (list, tuple)) and all(d is None or isinstance(d, int) for d in shape)
    return [tuple(shape)] if flat and shape else []


def _is_batched(spec: Any, model: Any) -> bool:
    shapes = [s.shape for s in leaves(spec) if s.shape.rank is not None]
    if any(shape.rank == 0 for shape in shapes):
        return False
    given = [s.shape.rank for s in leaves(spec[0] if isinstance(spec, tuple) else spec)]
    wanted = [len(shape) for shape in input_shapes(model)]
    leading = {shape[0] for shape in shapes}
    if None not in given and len(given) == len(wanted):
        if sum(given) >= sum(wanted):
            return True
        # Keras also takes a batch that lacks a last axis of size 1.
        return leading == {None} and any(shape[-1] == 1 for shape in input_shapes(model))
    return None in leading or (len(leading) == 1 and given != [1]) or not shapes


def _arrays(value: Any, is_input: bool) -> Any:
    if value is None or isinstance(value, _COMPOSITE):
        return value
    if isinstance(value, dict):
        return {key: _arrays(item, is_input) for key, item in value.items()}
    if isinstance(value, (list, tuple)) and value and _is_structure(value):
        return (list if isinstance(value, list) else tuple)(_arrays(v, is_input) for v in value)
    array = np.asarray(value.toarray() if hasattr(value, "toarray") else value)
    holds_objects = array.dtype == object and array.ndim and array.size
    if holds_objects and not isinstance(array.flat[0], (str, bytes)):
        array = array.astype(np.float32)  # a DataFrame whose columns differ in type
    if is_input and array.ndim == 1 and hasattr(value, "iloc"):
        return array[:, None]  # as Keras reads a Series
    return array


def _is_structure(items: Any) -> bool:
    """Whether a list holds several inputs, rather than the rows of one."""
    return all(item is None or isinstance(item, dict) or _has_axes(item) for item in items)


def _has_axes(item: Any) -> bool:
    return len(getattr(item, "shape", ())) > 0


def _cut(array: Any, start: int, stop: int) -> Any:
    if isinstance(array, tf.SparseTensor):
        rest = list(array.shape[1:])
        return tf.sparse.slice(array, [start] + [0] * len(rest), [stop - start, *rest])
    return array[start:stop]


def _shapes(batch: Batch) -> list[Any]:
    return [object() if isinstance(a, _COMPOSITE) else a.shape[1:] for a in leaves(batch)]
