"""Calls a concrete function without binding its arguments and typing its outputs each time.

That work takes a fifth of a millisecond for a step, and over one for the many outputs of a sampled
one.
"""

from collections.abc import Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import optree
import tensorflow as tf

from . import private


class Arguments:
    """The arguments of one call."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        nest: Any = (args, kwargs)
        self.flat: list[Any]
        self.flat, structure = optree.tree_flatten(nest)
        self.are_plain = not kwargs and all(type(x) is private.EagerTensor for x in self.flat)
        self.signature: Hashable
        if self.are_plain:
            self.signature = (structure, *[(private.shape_of(x), x.dtype) for x in self.flat])
        else:
            self.signature = tuple(str(getattr(x, "shape", None)) for x in self.flat)


class DirectCall:
    """For a concrete function that returns a result and a vector.

    With `more`, it also gives out those tensors of the function's graph.
    """

    def __init__(self, concrete: Any, more: Sequence[Any] = ()) -> None:
        self._result = concrete.structured_outputs[0]
        leaves = [] if self._result is None else tf.nest.flatten(self._result)
        self._is_flat = all(isinstance(leaf, tf.Tensor) for leaf in leaves)
        self._result_size = len(leaves)
        self._widened = private.Widened(concrete, more) if more else None
        self._concrete = self._widened.concrete if self._widened else concrete
        # Not from `captured_inputs`: reading that uses up keys that pair the workers' collectives.
        self._input_size = len(concrete.function_type.flat_inputs)
        self._optimising: Future[None] | None = None

    def optimise_meanwhile(self, arguments: Arguments) -> None:
        """Have another thread optimise the graph, which takes many seconds for a large model."""
        if self._takes_flat(arguments) and arguments.flat and private.optimises_without_running():
            pool = ThreadPoolExecutor(1, "trainwatch-graph")
            self._optimising = pool.submit(private.optimise, self._concrete, arguments.flat)
            pool.shutdown(wait=False)

    def __call__(self, arguments: Arguments) -> tuple[Any, Sequence[Any]]:
        """Gives the result, and the vector followed by the other tensors."""
        if self._optimising is not None:
            wait([self._optimising])  # if that failed, the call below does the same work
            self._optimising = None
        if self._is_flat and self._takes_flat(arguments) and not private.is_taping():
            flat, size = private.call_flat(self._concrete, arguments.flat), self._result_size
            result = tf.nest.pack_sequence_as(self._result, flat[:size]) if size else self._result
            return result, flat[size:]
        if self._widened is None:
            result, vector = self._concrete(*arguments.args, **arguments.kwargs)
            return result, [vector]
        (result, vector), more = self._widened(*arguments.args, **arguments.kwargs)
        return result, [vector, *more]

    def _takes_flat(self, arguments: Arguments) -> bool:
        return arguments.are_plain and len(arguments.flat) == self._input_size
