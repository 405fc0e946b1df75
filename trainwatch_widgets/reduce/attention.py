"""Each head's entropy and largest logit, worked out beside the step from its queries and keys.

The step's own attention is left alone, so a fused kernel stays fused. Only a sample of the queries
is used when there are many, so memory grows with the length of a sequence and not with its square.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

import numpy as np

from ..protocols.layout import AttentionCall, Place
from ..protocols.tensors import Array, DeviceMath, StepwiseMath, Tensors
from ..run import attention
from .cpu import heads as on_host
from .formulas import count, flattened
from .numpy_tensors import NUMPY

MOST_LOGITS = 2**20  # of one call; a call that has no more is measured exactly
FEWEST_QUERIES = 16  # of a sample, however many logits they make
HIDDEN_BELOW = -9000.0  # an additive mask hides a key with -1e4, -1e9 or minus infinity
_NO_WEIGHT = -200.0  # a logit this far below the largest has none, in float32

Stride = tuple[int, int]  # the first index that is taken, and the step to the next


@dataclass(frozen=True)
class _AttentionForm:
    """All that decides a call's computation. Calls of one form share one compiled function."""

    shapes: tuple[tuple[int, ...] | None, ...]  # of the operands
    heads_first: bool
    scale: float
    is_causal: bool
    samples: Stride = (0, 1)
    queries: Stride = (0, 1)


@dataclass(frozen=True, eq=False)
class HeadFigures:
    """One call's result. In a Capture it stands in for queries and keys too large to keep."""

    vector: Array  # it may still be on the device
    is_sampled: bool


def figures_of(tensors: Tensors, call: AttentionCall, arrays: Mapping[Place, Array]) -> HeadFigures:
    """It waits for no device."""
    operands = [None if place is None else arrays[place] for place in call.places]
    form = _sampled_form(call, operands)
    if tensors.is_on_device(operands[0]):
        vector = _summariser(tensors.math, form)(*operands)
    else:
        views = [None if x is None else tensors.to_numpy(x) for x in operands]
        with np.errstate(over="ignore"):  # float64 may not fit
            vector = on_host.measure(tensors, *_taken(NUMPY.math, form, *views), form.scale)
    return HeadFigures(vector, (form.samples[1], form.queries[1]) != (1, 1))


class Launched:
    """Work that has been started. Once `vectors` are on the host, `frame` makes sense of them."""

    def __init__(
        self,
        tensors: Tensors,
        calls: Sequence[tuple[int, AttentionCall]],
        arrays: Mapping[Place, Array],
    ) -> None:
        """Each call comes with the row of its series in the schema."""
        self.vectors: list[Array] = []
        self.is_start_up = False  # something was compiled for it
        self._labels: list[tuple[int, bool]] = []
        for row, call in calls:
            found, made = arrays[call.queries], _summariser.cache_info().misses
            if not isinstance(found, HeadFigures):
                if 0 in (*found.shape, *arrays[call.keys].shape):
                    continue
                found = figures_of(tensors, call, arrays)
            is_new = _summariser.cache_info().misses > made
            if is_new and tensors.is_on_device(found.vector):
                self.is_start_up = not isinstance(tensors.math, StepwiseMath)
            self.vectors.append(found.vector)
            self._labels.append((row, found.is_sampled))

    def frame(self, vectors: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        if not vectors:
            return {}
        pairs = zip(self._labels, vectors, strict=True)
        labels = [(row, head, flag) for (row, flag), v in pairs for head in range(len(v) // 4)]
        found = np.concatenate([vector.reshape(4, -1) for vector in vectors], 1, dtype=np.float64)
        entropy, even, peak, queries = found
        is_spoiled = ~np.isfinite(entropy)
        entropy[is_spoiled] = peak[is_spoiled] = np.inf
        peak[queries == 0] = np.nan
        row, head, is_sampled = np.array(labels).T
        with np.errstate(invalid="ignore", over="ignore"):
            columns = np.array(
                [row, head, entropy / queries, even / queries, peak, queries, is_sampled]
            )
            if all(a < b for (a, _), (b, _) in pairwise(self._labels)):  # nothing to pool or sort
                return {"attention": columns.T.astype(np.float32, "C")}
        return {"attention": attention.pool([columns.T])}


def _sampled_form(call: AttentionCall, operands: Sequence[Array | None]) -> _AttentionForm:
    shapes = tuple(None if x is None else tuple(map(int, x.shape)) for x in operands)
    assert shapes[0] is not None and shapes[1] is not None
    along = 2 if call.heads_first else 1
    samples, queries, keys = shapes[0][0], shapes[0][along], shapes[1][along]
    room = MOST_LOGITS // (call.heads * keys)
    each = min(queries, max(room // samples, FEWEST_QUERIES))
    strides = _stride(samples, max(room // each, 1)), _stride(queries, each)
    return _AttentionForm(shapes, call.heads_first, call.scale, call.is_causal, *strides)


def _stride(size: int, most: int) -> Stride:
    step = math.ceil(size / most)
    # A step that divides the size could keep to a few columns of an image's patches.
    while 1 < step < size and math.gcd(step, size) > 1:
        step += 1
    return (size - 1) % step // 2, step


def _taken(
    m: DeviceMath,
    form: _AttentionForm,
    q: Array,
    k: Array,
    mask: Array,
    bias: Array,
    padding: Array,
) -> tuple[Array, Array, Array, Array]:
    """Of the samples and queries that the form takes: the queries and keys, with the heads first.

    Then which logits no mask hides, and the bias or None. Those two broadcast against the logits.
    """
    samples, queries = (slice(start, None, step) for start, step in (form.samples, form.queries))

    def cut(x: Array) -> Array:
        x = m.reshape(x, (1,) * (4 - len(x.shape)) + tuple(x.shape))
        x = x[samples] if x.shape[0] > 1 else x
        return x[:, :, queries] if x.shape[2] > 1 else x

    q, k = q[samples], k[samples]
    if not form.heads_first:
        q, k = m.transpose(q, (0, 2, 1, 3)), m.transpose(k, (0, 2, 1, 3))
    asked, keys = np.arange(int(q.shape[2]), dtype=np.int32)[queries], int(k.shape[2])
    q, k = m.cast(q[:, :, queries], "float32"), m.cast(k, "float32")
    reach = asked if form.is_causal else np.full_like(asked, keys)
    positions = np.arange(keys, dtype=np.int32).reshape(1, 1, 1, -1)
    is_open = m.constant(positions, q) <= m.constant(reach.reshape(1, 1, -1, 1), q)
    for given in (mask, padding):
        is_open = is_open if given is None else is_open & m.cast(cut(given), "bool")
    if bias is None:
        return q, k, is_open, None
    bias = m.cast(cut(bias), "float32")
    return q, k, is_open & ~(bias < HIDDEN_BELOW), bias


def _logits(m: DeviceMath, form: _AttentionForm, *operands: Array) -> tuple[Array, Array, Array]:
    """The scaled products, the same with the bias, and which of them no mask hides.

    Each is (samples, heads, queries, keys), of the samples and queries that the form takes.
    """
    q, k, is_open, bias = _taken(m, form, *operands)
    (size, heads, rows, depth), (_, key_heads, keys, _) = q.shape, k.shape
    # The heads that share their keys are multiplied with them as one.
    grouped = m.reshape(q * form.scale, (size, key_heads, -1, depth))
    products = m.reshape(grouped @ m.transpose(k, (0, 1, 3, 2)), (size, heads, rows, keys))
    return products, products if bias is None else products + bias, is_open


def _softmax(m: DeviceMath, logits: Array, is_open: Array) -> tuple[Array, Array, Array]:
    """Each query's largest logit, how far each logit lies below that, and e to that power."""
    below = m.where(is_open, logits, -math.inf)
    top = m.max(below, (3,))
    has_keys = count(m, is_open, "float32", (3,)) > 0
    below -= m.reshape(m.where(has_keys, top, 0.0), (*top.shape, 1))
    return top, m.clip(below, _NO_WEIGHT, 0.0), m.exp(below)


@lru_cache(maxsize=256)
def _summariser(m: DeviceMath, form: _AttentionForm) -> Callable[..., Array]:
    def summarise(*operands: Array) -> Array:
        products, logits, is_open = _logits(m, form, *operands)
        top, below, weights = _softmax(m, logits, is_open)
        total = m.sum(weights, (3,))
        weights *= below
        entropy = m.log2(total) * math.log(2) - m.sum(weights, (3,)) / total
        counts = ~(total <= 0)  # false for a query that has no key, and true for NaN
        even = m.log2(count(m, is_open, "float32", (3,))) * math.log(2)
        sums = [m.sum(m.where(counts, x, 0.0), (0, 2)) for x in (entropy, even)]
        if logits is not products:
            top = m.max(m.where(is_open, products, -math.inf), (3,))
        return flattened(m, [*sums, m.max(top, (0, 2)), count(m, counts, "float32", (0, 2))])

    return m.compile(summarise)


def pattern(
    tensors: Tensors, call: AttentionCall, arrays: Mapping[Place, Array], side: int
) -> tuple[np.ndarray, list[int]]:
    """The first sample's weights as (heads, queries, keys), without the padding at its end.

    Of more than `side` positions, a cell stands for a stretch: the weight that the stretch's last
    query gives to a stretch of keys. The lengths of the two kinds of stretch come second.
    """

    def first(place: Place | None) -> np.ndarray | None:
        x = None if place is None else arrays[place]
        return None if x is None else tensors.to_numpy(x[:1] if len(x.shape) == 4 else x)

    operands = list(map(first, call.places))
    length = int(arrays[call.queries].shape[2 if call.heads_first else 1])

    def weights_of(step: int) -> tuple[np.ndarray, np.ndarray]:
        form = _AttentionForm(
            (), call.heads_first, call.scale, call.is_causal, queries=(step - 1, step)
        )
        with np.errstate(all="ignore"):
            _, logits, is_open = _logits(NUMPY.math, form, *operands)
            weights = _softmax(NUMPY.math, logits, is_open)[2][0]
            used = np.broadcast_to(is_open, logits.shape)[0].any(0)
            return np.nan_to_num(weights / weights.sum(-1, keepdims=True)), used

    down = math.ceil(length / side)
    weights, used = weights_of(down)
    rows, columns = (int(places.max(initial=0)) + 1 for places in np.nonzero(used))
    weights = weights[:, :rows, :columns]
    across = down if used.shape[1] == length else math.ceil(weights.shape[2] / side)
    return np.add.reduceat(weights, np.arange(0, weights.shape[2], across), 2), [down, across]
