"""The sum of squares of many float32 tensors in host memory, in one call."""

from array import array
from collections.abc import Callable, Sequence
from functools import cache

from ..vector import F32, F64, I64, LANES, Value, compile_function, loop

_VECTORS = 4  # several sums at once, so that no addition waits for the one before
_BLOCK = 4096  # float32 sums stay accurate over this many values


def sum_of_squares(spans: Sequence[int]) -> float:
    """`spans` has each tensor's address and then its number of values. Both are trusted."""
    table, total = array("q", spans), array("d", [0.0])
    _kernel()(len(spans), table.buffer_info()[0], total.buffer_info()[0])
    return total[0]


@cache
def _kernel() -> Callable[..., int]:
    def kernel(count: Value, table: Value, total: Value) -> None:
        def tensor(at: Value) -> None:
            x, size = table.load(I64, at), table.load(I64, at + 1)
            whole = size & -(LANES * _VECTORS)

            def add(i: Value, *sums: Value) -> list[Value]:
                lanes = sums[0].lanes
                values = [x.load(F32, i + n * lanes, lanes) for n in range(len(sums))]
                return [one + value * value for one, value in zip(sums, values, strict=True)]

            def block(start: Value) -> None:
                zeros = [x.constant(0, F32, LANES)] * _VECTORS
                sums = loop(start, whole.least(start + _BLOCK), LANES * _VECTORS, add, *zeros)
                total.add_at(0, sum(sums[1:], sums[0]).fold(Value.__add__).to(F64))

            loop(0, whole, _BLOCK, block)
            total.add_at(0, loop(whole, size, 1, add, x.constant(0, F32))[0].to(F64))

        loop(0, count, 2, tensor)

    return compile_function(kernel)
