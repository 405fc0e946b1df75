"""Just enough operator overloading on llvmlite to write vector loops as ordinary expressions.

Running a Python function on `Value`s emits machine code for it, as `tf.function` emits a graph.
Such a kernel takes addresses and trusts them, so whoever calls it owns every buffer.
"""

import ctypes
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from functools import reduce
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from llvmlite import binding, ir

F32, F64, I32, I64 = ir.FloatType(), ir.DoubleType(), ir.IntType(32), ir.IntType(64)

Operand: TypeAlias = "Value | float"  # a Python number becomes a constant
Record = TypeVar("Record", bound=NamedTuple)
Field = TypeVar("Field", int, "Value")  # of a Record: a number in its table, a Value in a kernel

LANES = 8  # float32 in a register of AVX. LLVM splits a vector that is too wide for the processor

_read_pointer = ctypes.c_size_t.from_address


def address(array: np.ndarray) -> int:
    # NumPy's C struct has the data pointer right after the object header. `array.ctypes.data`
    # gives the same number ten times slower, which is a tenth of a small model's frame.
    return _read_pointer(id(array) + object.__basicsize__).value


def _arithmetic(on_floats: str, on_integers: str) -> Callable[["Value", Operand], "Value"]:
    def operate(self: "Value", other: Operand) -> "Value":
        emit = getattr(self.code, on_floats if self.is_float else on_integers)
        return Value(self.code, emit(self.raw, self.like(other).raw))

    return operate


def _comparison(sign: str) -> Callable[["Value", Operand], "Value"]:
    def compare(self: "Value", other: Operand) -> "Value":
        emit = self.code.fcmp_ordered if self.is_float else self.code.icmp_signed
        return Value(self.code, emit(sign, self.raw, self.like(other).raw))

    return compare


class Value:
    """A number or a vector of numbers in the code being emitted. Addresses are 64-bit integers."""

    def __init__(self, code: ir.IRBuilder, raw: ir.Value) -> None:
        self.code, self.raw = code, raw
        self.lanes: int = getattr(raw.type, "count", 1)
        self.element: ir.Type = getattr(raw.type, "element", raw.type)
        self.is_float = self.element in (F32, F64)

    __add__, __sub__ = _arithmetic("fadd", "add"), _arithmetic("fsub", "sub")
    __mul__, __truediv__ = _arithmetic("fmul", "mul"), _arithmetic("fdiv", "sdiv")
    __and__, __or__ = _arithmetic("", "and_"), _arithmetic("", "or_")
    __xor__, __rshift__ = _arithmetic("", "xor"), _arithmetic("", "ashr")
    __lshift__ = _arithmetic("", "shl")
    __lt__, __le__, __gt__, __ge__, differs = map(_comparison, ("<", "<=", ">", ">=", "!="))

    def __invert__(self) -> "Value":
        return Value(self.code, self.code.not_(self.raw))

    def __abs__(self) -> "Value":
        return self._intrinsic("fabs")

    def sqrt(self) -> "Value":
        return self._intrinsic("sqrt")

    def times_plus(self, factor: Operand, term: Operand) -> "Value":
        """`self * factor + term`, in one instruction where the processor has it."""
        return self._intrinsic("fmuladd", self.like(factor), self.like(term))

    def _intrinsic(self, name: str, *others: "Value") -> "Value":
        vector = f"v{self.lanes}" if self.lanes > 1 else ""
        name, kind = f"llvm.{name}.{vector}{self.element.intrinsic_name}", self.raw.type
        module, signature = self.code.module, ir.FunctionType(kind, [kind] * (1 + len(others)))
        function = module.globals.get(name) or ir.Function(module, signature, name)
        return Value(self.code, self.code.call(function, [v.raw for v in (self, *others)]))

    def constant(self, number: float, element: ir.Type, lanes: int = 1) -> "Value":
        raw = ir.Constant(element, number)
        return Value(
            self.code, raw if lanes == 1 else ir.Constant(_of(element, lanes), [raw] * lanes)
        )

    def like(self, other: Operand) -> "Value":
        """A Python number or a scalar Value, with this Value's lanes."""
        if not isinstance(other, Value):
            return self.constant(other, self.element, self.lanes)
        return other if other.lanes == self.lanes else join([other] * self.lanes)

    def view(self, element: ir.Type) -> "Value":
        return Value(self.code, self.code.bitcast(self.raw, _of(element, self.lanes)))

    def to(self, element: ir.Type) -> "Value":
        """Convert. A truth value becomes 0 or 1. An integer must not be negative to be widened."""
        if self.is_float:
            how = "fpext" if element == F64 else "fptrunc"
        elif element in (F32, F64):
            how = "sitofp" if self.element.width > 1 else "uitofp"
        else:
            how = "zext" if element.width > self.element.width else "trunc"
        return Value(self.code, getattr(self.code, how)(self.raw, _of(element, self.lanes)))

    def where(self, yes: "Value", no: Operand) -> "Value":
        return Value(self.code, self.code.select(self.raw, yes.raw, yes.like(no).raw))

    def least(self, other: Operand) -> "Value":
        """The smaller of the two; `other` if this is NaN."""
        return (self < other).where(self, other)

    def most(self, other: Operand) -> "Value":
        return (self > other).where(self, other)

    def all(self) -> "Value":
        """Whether every lane of a vector of truth values holds."""
        bits = self.code.bitcast(self.raw, ir.IntType(self.lanes))
        return Value(self.code, self.code.icmp_signed("==", bits, bits.type(-1)))

    def split(self) -> list["Value"]:
        if self.lanes == 1:
            return [self]
        pick = self.code.extract_element
        return [Value(self.code, pick(self.raw, I32(lane))) for lane in range(self.lanes)]

    def fold(self, combine: Callable[["Value", "Value"], "Value"]) -> "Value":
        """Combine the lanes into one number."""
        if self.lanes <= 2:
            return combine(*self.split()) if self.lanes == 2 else self
        half = self.lanes // 2
        picks = (ir.Constant(_of(I32, half), list(range(at, at + half))) for at in (0, half))
        halves = (Value(self.code, self.code.shuffle_vector(self.raw, self.raw, p)) for p in picks)
        return combine(*halves).fold(combine)

    def load(self, element: ir.Type, index: Operand = 0, lanes: int = 1) -> "Value":
        """Read from the array at this address."""
        return Value(self.code, self.code.load(self._pointer(element, index, lanes), align=1))

    def store(self, index: Operand, value: "Value") -> None:
        self.code.store(value.raw, self._pointer(value.element, index, value.lanes), align=1)

    def add_at(self, index: Operand, value: "Value") -> None:
        self.store(index, self.load(value.element, index, value.lanes) + value)

    def count_up(self) -> "Value":
        """Add 1 to the int64 at this address, and give what it was. No two threads get the same."""
        pointer = self._pointer(I64, 0, 1)
        return Value(self.code, self.code.atomic_rmw("add", pointer, I64(1), "monotonic"))

    def record(self, kind: type[Record], index: Operand = 0) -> Record:
        """Read a row of the `table` at this address."""
        width = len(kind._fields)
        row = self + self.like(index) * (8 * width)
        return kind._make(row.load(I64, field) for field in range(width))

    def _pointer(self, element: ir.Type, index: Operand, lanes: int) -> ir.Value:
        start = self.code.inttoptr(self.raw, element.as_pointer())
        place = self.code.gep(start, [self.like(index).raw])
        return self.code.bitcast(place, _of(element, lanes).as_pointer())


def _of(element: ir.Type, lanes: int) -> ir.Type:
    return element if lanes == 1 else ir.VectorType(element, lanes)


def table(records: Sequence[Sequence[int]]) -> np.ndarray:
    """Rows of whole numbers, as a kernel reads them with `Value.record`."""
    return np.array(records, np.int64)


def join(values: Sequence[Value]) -> Value:
    """A vector of these scalars."""
    first = values[0]
    if len(values) == 1:
        return first
    raw = ir.Constant(_of(first.element, len(values)), ir.Undefined)
    for lane, value in enumerate(values):
        raw = first.code.insert_element(raw, value.raw, I32(lane))
    return Value(first.code, raw)


def loop(
    start: Operand,
    stop: Value,
    step: int,
    body: Callable[..., Sequence[Value] | None],
    *state: Value,
) -> list[Value]:
    """Emit `for i in range(start, stop, step): state = body(i, *state)`, and give the end state."""
    return _repeat(stop.like(start), stop, lambda index: index + step, body, state)


def shared_loop(
    counter: Value, stop: Value, body: Callable[..., Sequence[Value] | None], *state: Value
) -> list[Value]:
    """A `loop` whose threads each take their next index from the int64 at `counter`."""
    return _repeat(counter.count_up(), stop, lambda _: counter.count_up(), body, state)


def _repeat(
    first: Value,
    stop: Value,
    advance: Callable[[Value], Value],
    body: Callable[..., Sequence[Value] | None],
    state: Sequence[Value],
) -> list[Value]:
    code, before = stop.code, stop.code.block
    test, inside, after = (code.append_basic_block() for _ in range(3))
    code.branch(test)
    code.position_at_end(test)
    index, *carried = slots = [Value(code, code.phi(v.raw.type)) for v in (first, *state)]
    code.cbranch((index < stop).raw, inside, after)
    code.position_at_end(inside)
    following = [*(body(index, *carried) or ()), advance(index)]
    for slot, old, new in zip((*slots[1:], index), (*state, first), following, strict=True):
        slot.raw.add_incoming(old.raw, before)
        slot.raw.add_incoming(new.raw, code.block)
    code.branch(test)
    code.position_at_end(after)
    return carried


def added_up(
    stop: Value,
    terms: Callable[[Value, int], Sequence[Value]],
    *elements: ir.Type,
    lanes: int = LANES,
) -> list[Value]:
    """Emit the sums of `terms(i, lanes)` from 0 to `stop`: in vectors, and then one by one."""

    def add(i: Value, *sums: Value) -> list[Value]:
        return [a + b for a, b in zip(sums, terms(i, sums[0].lanes), strict=True)]

    zeros = [stop.constant(0, element, lanes) for element in elements]
    sums = loop(0, stop & -lanes, lanes, add, *zeros)
    return loop(stop & -lanes, stop, 1, add, *(part.fold(Value.__add__) for part in sums))


def when(condition: Value) -> AbstractContextManager[object]:
    """Emit the body of the `with`, to run only if the condition holds."""
    return condition.code.if_then(condition.raw)


def either(condition: Value, body: Callable[[bool], object]) -> None:
    """Emit `body(True)` and `body(False)`, so that the loops in them need not test it."""
    with condition.code.if_else(condition.raw) as branches:
        for branch, holds in zip(branches, (True, False), strict=True):
            with branch:
                body(holds)


def replace_if(condition: Value, value: Value, compute: Callable[[], Value]) -> Value:
    """Emit `compute() if condition else value`, which computes nothing unless it holds."""
    code, before = value.code, value.code.block
    with code.if_then(condition.raw):
        other, inside = compute(), code.block
    result = code.phi(value.raw.type)
    result.add_incoming(value.raw, before)
    result.add_incoming(other.raw, inside)
    return Value(code, result)


def exp(x: Value) -> Value:
    """Of float32 from -87 to 87, to a few parts in a million."""
    shift = 1.5 * 2**23  # adding it leaves the nearest whole number in the last bits
    shifted = x.times_plus(1 / math.log(2), shift)
    rest = (shifted - shift).times_plus(-math.log(2), x)
    power_of_two = ((shifted.view(I32) + 127) << 23).view(F32)
    return _polynomial(rest, [1 / math.factorial(n) for n in range(7)]) * power_of_two


def log(x: Value) -> Value:
    """Of float32 that are positive and normal, to a few parts in ten million."""
    octave = (x.view(I32) - int(np.float32(math.sqrt(0.5)).view(np.int32))) >> 23
    near_one = (x.view(I32) - (octave << 23)).view(F32)
    ratio = (near_one - 1) / (near_one + 1)
    series = _polynomial(ratio * ratio, [2 / n for n in (1, 3, 5, 7, 9)])
    return octave.to(F32).times_plus(math.log(2), series * ratio)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    *lower, highest = coefficients
    return reduce(lambda above, c: above.times_plus(x, c), reversed(lower), x.like(highest))


def compile_function(emit: Callable[..., Value | None]) -> Callable[..., int]:
    """Build `emit` for this processor. Its arguments and its result are 64-bit integers."""
    arity = emit.__code__.co_argcount
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(I64, [I64] * arity), "kernel")
    code = ir.IRBuilder(function.append_basic_block())
    result = emit(*(Value(code, argument) for argument in function.args))
    code.ret(I64(0) if result is None else result.raw)

    with suppress(RuntimeError):  # needed before llvmlite 0.45, refused since
        binding.initialize()
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    features = ""
    with suppress(RuntimeError):  # not every platform lists them
        features = binding.get_host_cpu_features().flatten()
    target = binding.Target.from_triple(binding.get_process_triple())
    machine = target.create_target_machine(binding.get_host_cpu_name(), features, jit=True)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(str(module)), machine)
    engine.finalize_object()
    signature = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * arity)
    compiled: Any = signature(start := engine.get_function_address("kernel"))
    compiled.address = start  # for C code that is to call it
    compiled.engine = engine  # the code lives only as long as its engine
    return compiled
