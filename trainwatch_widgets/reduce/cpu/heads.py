"""The vector loops that give each attention head's figures, without ever holding its logits.

Each lane has a query of its own, so no sum or maximum runs across lanes.
"""

import math
from functools import cache
from typing import Generic, NamedTuple

import numpy as np

from ...protocols.tensors import Tensors
from ..vector import F32, F64, I32, Field, Value, address, exp, join, log, loop, shared_loop, table
from .threads import SharedKernel

_QUERIES, _KEYS = 16, 4  # that are multiplied at a time, which fills the registers of AVX
_PEAK = 2  # of the four figures, the one that is not a sum
_NO_WEIGHT = -80.0  # a logit this far below the largest has none, in float32
_WORTH_A_THREAD = 2_000_000  # multiplications


class _Strided(NamedTuple, Generic[Field]):
    """An array of (samples, heads, rows, columns): its address, and its strides in bytes."""

    start: Field
    per_sample: Field
    per_head: Field
    per_row: Field
    per_column: Field


class _Sizes(NamedTuple, Generic[Field]):
    samples: Field
    heads: Field
    queries: Field
    depth: Field
    key_heads: Field
    keys: Field
    scale: Field  # the bits of a float32


def measure(
    tensors: Tensors,
    q: np.ndarray,
    k: np.ndarray,
    is_open: np.ndarray,
    bias: np.ndarray | None,
    scale: float,
) -> np.ndarray:
    """Four figures, each for every head, as `HeadFigures.vector` has them.

    They are the sum of the queries' entropies, the same for even weights, the largest product, and
    the number of queries that have a key.
    `q` and `k` are float32 with the heads first. The others broadcast against the logits.
    """
    (samples, heads, queries, depth), (_, key_heads, keys, _) = q.shape, k.shape
    fits = {len(k), len(is_open)} <= {1, samples} and is_open.shape[1] in (1, heads)
    if not fits or k.shape[3] != depth or heads % key_heads:
        shapes = f"keys of shape {k.shape} and a mask of shape {is_open.shape}"
        raise ValueError(f"queries of shape {q.shape} do not fit {shapes}")
    # What is added to each product, by key and then by query. Minus infinity hides it.
    shape = (*is_open.shape[:2], keys + -keys % _KEYS, queries)
    flat = np.full(math.prod(shape) + _QUERIES, -np.inf, np.float32)  # the kernel reads past a row
    added = flat[:-_QUERIES].reshape(shape)
    own = added[:, :, :keys].swapaxes(2, 3)
    np.copyto(own, np.float32(0) if bias is None else bias, where=is_open)

    found = np.zeros((4, heads))
    found[_PEAK] = -np.inf
    bits = int(np.float32(scale).view(np.int32))
    sizes = _Sizes(samples, heads, queries, depth, key_heads, keys, bits)
    tables = table([sizes]), table([_strided(x) for x in (q, k, added)]), found
    threads = samples * heads * queries * keys * depth // _WORTH_A_THREAD
    scratch = (depth + shape[2]) * _QUERIES * 4
    _kernel().run(tensors, threads, scratch, [*map(address, tables)], (tables, q, k, added))
    return found.ravel()


def _strided(x: np.ndarray) -> _Strided[int]:
    """An axis of length 1 is broadcast."""
    steps = [step * (size > 1) for size, step in zip(x.shape, x.strides, strict=True)]
    return _Strided(address(x), *steps)


class _Matrix:
    """The part of an array that belongs to one sample and one head."""

    def __init__(self, whole: _Strided[Value], sample: Value, head: Value) -> None:
        self._whole = whole
        self._start = whole.start + sample * whole.per_sample + head * whole.per_head

    def at(self, row: Value, column: Value, lanes: int = 1) -> Value:
        offset = row * self._whole.per_row + column * self._whole.per_column
        return (self._start + offset).load(F32, 0, lanes)


def _tile(
    sizes: _Sizes[Value], q: _Matrix, k: _Matrix, added: _Matrix, first: Value, scratch: Value
) -> list[Value]:
    """The four figures of the _QUERIES queries from `first` on."""
    turned, logits = scratch, scratch + sizes.depth * (4 * _QUERIES)
    scale, zeros = sizes.scale.to(I32).view(F32), first.constant(0, F32, _QUERIES)
    hidden = zeros.like(-math.inf)
    is_query = join([first + lane for lane in range(_QUERIES)]).to(I32) < sizes.queries.to(I32)

    def offsets(key: Value) -> Value:
        return is_query.where(added.at(key, first, _QUERIES), hidden)

    def turn(lane: Value) -> None:
        row = (first + lane).least(sizes.queries - 1)
        loop(0, sizes.depth, 1, lambda d: turned.store(d * _QUERIES + lane, q.at(row, d) * scale))

    def extend(key: Value, reach: Value) -> list[Value]:
        is_hidden = (offsets(key) <= hidden).all()
        return [is_hidden.where(reach, key + 1)]

    def multiply(key: Value, top: Value, peak: Value, count: Value) -> list[Value]:
        rows = [(key + n).least(sizes.keys - 1) for n in range(_KEYS)]

        def add(d: Value, *sums: Value) -> list[Value]:
            queries = turned.load(F32, d * _QUERIES, _QUERIES)
            return [queries.times_plus(k.at(r, d), s) for r, s in zip(rows, sums, strict=True)]

        for n, product in enumerate(loop(0, sizes.depth, 1, add, *[zeros] * _KEYS)):
            offset = offsets(key + n)
            is_hidden = offset <= hidden
            logit = is_hidden.where(hidden, product + offset)
            logits.store((key + n) * _QUERIES, logit)
            top, peak = logit.most(top), is_hidden.where(hidden, product).most(peak)
            count += is_hidden.where(zeros, 1)
        return [top, peak, count]

    def weigh(key: Value, total: Value, weighted: Value) -> list[Value]:
        below = logits.load(F32, key * _QUERIES, _QUERIES) - top
        is_nothing = below < _NO_WEIGHT  # false for NaN, which so spoils the sums
        below = is_nothing.where(zeros, below)
        weight = is_nothing.where(zeros, exp(below))
        return [total + weight, weight.times_plus(below, weighted)]

    loop(0, first.like(_QUERIES), 1, turn)
    (reach,) = loop(0, sizes.keys, 1, extend, first.like(0))  # causal attention needs only half
    top, peak, count = loop(0, reach, _KEYS, multiply, hidden, hidden, zeros)
    total, weighted = loop(0, reach, 1, weigh, zeros, zeros)
    has_keys = count > 0
    entropy, even = (has_keys.where(x, 0) for x in (log(total) - weighted / total, log(count)))
    return [entropy, even, peak, has_keys.to(F32)]


@cache
def _kernel() -> SharedKernel:
    """A head is one thread's task, so its sums do not depend on how the threads fare."""

    def kernel(
        counter: Value, scratch: Value, numbers: Value, operands: Value, found: Value
    ) -> None:
        sizes = numbers.record(_Sizes)
        queries, keys, offsets = (operands.record(_Strided, i) for i in range(3))

        def one(head: Value, sample: Value) -> None:
            q, added = _Matrix(queries, sample, head), _Matrix(offsets, sample, head)
            k = _Matrix(keys, sample, head / (sizes.heads / sizes.key_heads))

            def add(first: Value) -> None:
                for row, lanes in enumerate(_tile(sizes, q, k, added, first, scratch)):
                    combine = Value.most if row == _PEAK else Value.__add__
                    place = sizes.heads * row + head
                    found.store(place, combine(lanes.fold(combine).to(F64), found.load(F64, place)))

            loop(0, sizes.queries, _QUERIES, add)

        shared_loop(counter, sizes.heads, lambda h: loop(0, sizes.samples, 1, lambda s: one(h, s)))

    return SharedKernel(kernel)
