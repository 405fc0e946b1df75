"""Keras's variables on JAX, as the core saves and restores them."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from ...protocols.state import Variable
from ...protocols.tensors import Array
from ..keras.model import Owned
from . import private

_LARGE = 1 << 13  # values


def places_in_state(network: Any) -> dict[int, tuple[int, int]]:
    """Where each variable's value is, by the variable's id."""
    parts = enumerate(private.variables_of(network))
    return {id(v): (part, i) for part, variables in parts for i, v in enumerate(variables)}


class VariableValues:
    """Finds a variable's value without a sync, which would cost more than a small model's step."""

    def __init__(self, network: Any) -> None:
        self._network = network
        self._places = places_in_state(network) if hasattr(network, "train_function") else {}

    def of(self, variables: Sequence[Any]) -> list[Array]:
        """The next step donates these buffers, so they must not be kept."""
        if private.is_synced(self._network):
            return [variable.value for variable in variables]
        state = private.newest_state(self._network)
        places = (self._places.get(id(variable)) for variable in variables)
        return [
            state[at[0]][at[1]] if at and state[at[0]] else variable.value
            for variable, at in zip(variables, places, strict=True)
        ]

    def one(self, variable: Any) -> Array:
        return self.of([variable])[0]


@jax.jit
def copied(arrays: Any) -> Any:
    """A nest of arrays, in one call that does not wait for the device."""
    return jax.tree.map(lambda array: array.copy(), arrays)


class _Group:
    """Variables that are always read together, so the first read copies them all."""

    def __init__(self, values: VariableValues, variables: Sequence[Any]) -> None:
        self._values, self._variables = values, variables
        self._unread: dict[int, Array] = {}
        copied.lower(values.of(variables)).compile()  # now, so that no read is slow

    def read(self, number: int) -> Array:
        if number == 0 or number not in self._unread:
            self._unread = dict(enumerate(copied(self._values.of(self._variables))))
        return self._unread.pop(number)


def described(network: Any, owned: Sequence[Owned]) -> list[Variable]:
    values, found = VariableValues(network), {}
    groups: dict[str, list[Owned]] = {}
    for one in owned:
        groups.setdefault(_kind(one), []).append(one)
    for members in groups.values():
        group = _Group(values, [one.variable for one in members])
        for i, one in enumerate(members):
            found[id(one.variable)] = _one(network, one, partial(group.read, i), values)
    return [found[id(one.variable)] for one in owned]


def _kind(owned: Owned) -> str:
    """A large model's slots, though not its optimizer's counters, and its large frozen weights may
    be left out of a copy. So reading another variable must not copy those."""
    variable = owned.variable
    if owned.is_slot and variable.ndim > 0:
        return "slot"
    return "frozen" if not variable.trainable and math.prod(variable.shape) >= _LARGE else "other"


def _one(network: Any, owned: Owned, read: Any, values: VariableValues) -> Variable:
    variable, layer, is_slot = owned

    def write(value: Array) -> None:
        private.sync(network)
        # A copy, since a step would donate the buffer that was saved.
        variable.assign(
            value if isinstance(value, np.ndarray) else jax.device_put(value, may_alias=False)
        )

    nbytes = math.prod(variable.shape) * jax.numpy.dtype(variable.dtype).itemsize
    peek = partial(values.one, variable)
    return Variable(
        id(variable),
        tuple(variable.shape),
        nbytes,
        read,
        write,
        layer,
        is_slot,
        peek,
        not variable.trainable,
    )
