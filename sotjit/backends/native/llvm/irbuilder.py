"""Writes LLVM functions from Python: each operator on a `Register` appends an instruction.

This writes a function that doubles `n` floats:

    f = FunctionBuilder()
    x, n = Pointer(f.parameter(PTR), FLOATS["float32"]), f.parameter(INT)
    for i in f.range(0, n):      # Python runs this body once, and the IR gets a loop.
        x[i] = x[i] * 2
    ir = f.define("@double")
"""

from __future__ import annotations

import contextlib
import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

_BITS = {"float": 32, "double": 64, "i1": 1, "i8": 8, "i16": 16, "i32": 32, "i64": 64, "ptr": 64}
_BITS["bfloat"] = 16  # Only instructions that take it see this type.
_BYPASS = "!nontemporal !{i32 1}"


@dataclass(frozen=True)
class Type:
    element: str
    lanes: int = 0  # 0 is a scalar.

    def __str__(self) -> str:
        return f"<{self.lanes} x {self.element}>" if self.lanes else self.element

    @property
    def is_float(self) -> bool:
        return self.element in ("float", "double")

    @property
    def bits(self) -> int:
        return _BITS[self.element]

    @property
    def suffix(self) -> str:
        """The type as it is spelt in the name of an LLVM intrinsic, such as "v8f32"."""
        scalar = f"f{self.bits}" if self.is_float else self.element
        return f"v{self.lanes}{scalar}" if self.lanes else scalar

    def of(self, element: str) -> Type:
        return replace(self, element=element)

    def vector(self, lanes: int) -> Type:
        return replace(self, lanes=lanes)


BYTE, INT, PTR = Type("i8"), Type("i64"), Type("ptr")
FLOATS = {"float32": Type("float"), "float64": Type("double")}


def _binary(of_ints: str, of_floats: str = "", swap: bool = False) -> Callable[..., Register]:
    def operator(self: Register, other: Register | float) -> Register:
        left, right = self.function.unify(*((other, self) if swap else (self, other)))
        opcode = of_floats if left.type.is_float else of_ints
        result = left.type.of("i1") if "cmp" in opcode else left.type
        return self.function.emit(result, f"{opcode} {left}, {right.name}")

    return operator


class Register:
    """An SSA value of LLVM, scalar or vector, whose Python operators write instructions.

    Integers are signed, but `//` and `%` are right only for operands that are not negative.
    """

    def __init__(self, function: FunctionBuilder, type: Type, name: str) -> None:
        self.function, self.type, self._name = function, type, name

    @property
    def name(self) -> str:
        return self._name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a value is only known at run time; use FunctionBuilder.when or select")

    __add__ = __radd__ = _binary("add", "fadd")
    __mul__ = __rmul__ = _binary("mul", "fmul")
    __sub__, __rsub__ = _binary("sub", "fsub"), _binary("sub", "fsub", swap=True)
    __truediv__, __rtruediv__ = _binary("", "fdiv"), _binary("", "fdiv", swap=True)
    __floordiv__, __mod__ = _binary("udiv"), _binary("urem")
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __lshift__, __rshift__ = _binary("shl"), _binary("ashr")
    __lt__, __le__ = _binary("icmp slt", "fcmp olt"), _binary("icmp sle", "fcmp ole")
    __gt__, __ge__ = _binary("icmp sgt", "fcmp ogt"), _binary("icmp sge", "fcmp oge")
    equals, differs = _binary("icmp eq", "fcmp oeq"), _binary("icmp ne", "fcmp une")

    def __neg__(self) -> Register:
        return self.function.emit(self.type, f"fneg {self}") if self.type.is_float else 0 - self

    def __abs__(self) -> Register:
        return self.intrinsic("fabs")

    def __getitem__(self, lane: int) -> Register:
        return self.function.emit(self.type.vector(0), f"extractelement {self}, i32 {lane}")

    def intrinsic(self, name: str, *others: Register | float) -> Register:
        values = self.function.unify(self, *others)
        type = values[0].type
        return self.function.call(type, f"@llvm.{name}.{type.suffix}", *values)

    def fma(self, factor: Register | float, addend: Register | float) -> Register:
        return self.intrinsic("fmuladd", factor, addend)

    def select(self, if_true: Register | float, if_false: Register | float) -> Register:
        first, second = self.function.unify(if_true, if_false)
        return self.function.emit(first.type, f"select {self}, {first}, {second}")

    def at_most(self, limit: Register | float) -> Register:
        """The minimum with `limit`. Like `at_least`, it keeps its own NaN but not the limit's."""
        return (self > limit).select(limit, self)

    def at_least(self, limit: Register | float) -> Register:
        return (self < limit).select(limit, self)

    def cast(self, opcode: str, element: str) -> Register:
        type = self.type.of(element)
        return self.function.emit(type, f"{opcode} {self} to {type}")

    def shuffle(self, other: Register, lanes: Sequence[int]) -> Register:
        order = self.function.constant(Type("i32", len(lanes)), lanes)
        type = self.type.vector(len(lanes))
        return self.function.emit(type, f"shufflevector {self}, {other}, {order}")

    def splat(self, lanes: int) -> Register:
        single = self.function.vector([self])
        return single.shuffle(single, [0] * lanes)

    def reduce(self, combine: Callable[[Register, Register], Register]) -> Register:
        """Reduce a vector, whose length is a power of two, to a scalar by a tree of `combine`."""
        if (half := self.type.lanes // 2) == 0:
            return self[0]
        low, high = self.shuffle(self, range(half)), self.shuffle(self, range(half, 2 * half))
        return combine(low, high).reduce(combine)

    def any(self) -> Register:
        return self.function.call(Type("i1"), f"@llvm.vector.reduce.or.{self.type.suffix}", self)

    def pointer(self, element: Type) -> Pointer:
        """This integer as an address."""
        return Pointer(self.cast("inttoptr", "ptr"), element)


def reduce_each(
    vectors: Sequence[Register], combine: Callable[[Register, Register], Register]
) -> Register:
    """A vector with a lane for each of `vectors`, reduced. Their number is a power of two."""
    count, parts = len(vectors), list(vectors)
    while len(parts) > 1 or parts[0].type.lanes > count:
        lanes = parts[0].type.lanes * min(len(parts), 2)
        evens, odds = range(0, lanes, 2), range(1, lanes, 2)
        pairs = zip(parts[::2], parts[1::2] or parts)
        parts = [combine(x.shuffle(y, evens), x.shuffle(y, odds)) for x, y in pairs]
    return parts[0]


class Variable(Register):
    """A mutable value on the stack. Each use as a `Register` loads what it holds at that point."""

    @property
    def name(self) -> str:
        return self.get().name

    def get(self) -> Register:
        return self.function.emit(self.type, f"load {self.type}, ptr {self._name}")

    def set(self, value: Register | float) -> None:
        self.function.do(f"store {self.function.coerce(value, self.type)}, ptr {self._name}")

    def set_now(self, value: Register) -> None:
        """Like `set`, but it makes LLVM compute `value` before any later load.

        Otherwise LLVM moves the loads of an unrolled loop forward, and runs out of registers.
        """
        self.set(value)
        self.function.call_void("(...) @llvm.fake.use", value)

    def add_product(self, first: Register, second: Register) -> None:
        self.set_now(first.fma(second, self))


@dataclass(frozen=True)
class Pointer:
    """A typed address, whose offsets count elements. Accesses need only an element's alignment."""

    value: Register
    element: Type
    # Whole vectors are loaded past the caches. Each must then be aligned to its own size.
    is_non_temporal: bool = field(default=False, kw_only=True)

    def __str__(self) -> str:
        return str(self.value)

    def __add__(self, offset: Register | int) -> Pointer:
        function = self.value.function
        text = f"getelementptr {self.element}, {self}, {function.coerce(offset, INT)}"
        return replace(self, value=function.emit(PTR, text))

    def __getitem__(self, offset: Register | int) -> Register:
        return (self + offset).load(0)

    def __setitem__(self, offset: Register | int, value: Register | float) -> None:
        (self + offset).store(self.value.function.coerce(value, self.element))

    def to(self, element: Type) -> Pointer:
        return Pointer(self.value, element, is_non_temporal=self.is_non_temporal)

    def load(self, lanes: int, mask: Register | None = None) -> Register:
        """Load a vector, or a scalar if `lanes` is 0. Lanes outside `mask` are 0, and unread."""
        function, type, align = self.value.function, self.element.vector(lanes), self._align
        if mask is None and lanes and self.is_non_temporal:
            return function.emit(type, f"load {type}, {self}, align {lanes * align}, {_BYPASS}")
        if mask is None:
            return function.emit(type, f"load {type}, {self}, align {align}")
        name, zero = f"@llvm.masked.load.{type.suffix}.p0", function.constant(type, 0)
        return function.call(type, name, self, f"i32 {align}", mask, zero)

    def store(self, value: Register, mask: Register | None = None) -> None:
        function = self.value.function
        if mask is None:
            function.do(f"store {value}, {self}, align {self._align}")
        else:
            name = f"@llvm.masked.store.{value.type.suffix}.p0"
            function.call_void(name, value, self, f"i32 {self._align}", mask)

    def store_non_temporal(self, value: Register) -> None:
        """Store a vector past the caches. The address must be a multiple of the vector's size."""
        align = value.type.lanes * self._align
        self.value.function.do(f"store {value}, {self}, align {align}, {_BYPASS}")

    def prefetch(self) -> None:
        self.value.function.call_void("@llvm.prefetch.p0", self, "i32 0", "i32 3", "i32 1")

    @property
    def _align(self) -> int:
        return max(self.element.bits // 8, 1)


def _literal(element: str, number: float) -> str:
    if element == "float":
        (number,) = struct.unpack("f", struct.pack("f", number))
    if element in ("float", "double"):
        return "0x" + struct.pack(">d", number).hex()
    return str(int(number))


class FunctionBuilder:
    """Collects the instructions of one LLVM function, until `define` gives its text.

    Control flow is written with Python's: `for` over `range` or `either`, and `with` on `when` or
    `repeat`.
    """

    def __init__(self) -> None:
        self.entry: list[str] = []
        self._parameters: list[Register] = []
        self._body: list[str] = []
        self._numbers = itertools.count()

    def fresh(self, prefix: str = "%v") -> str:
        return f"{prefix}{next(self._numbers)}"

    def parameter(self, type: Type) -> Register:
        self._parameters.append(Register(self, type, self.fresh()))
        return self._parameters[-1]

    def do(self, instruction: str) -> None:
        self._body.append(instruction)

    def emit(self, type: Type, instruction: str) -> Register:
        value = Register(self, type, self.fresh())
        self.do(f"{value.name} = {instruction}")
        return value

    def call(self, type: Type, callee: str, *arguments: object) -> Register:
        return self.emit(type, f"call {type} {callee}({', '.join(map(str, arguments))})")

    def call_void(self, callee: str, *arguments: object) -> None:
        self.do(f"call void {callee}({', '.join(map(str, arguments))})")

    def constant(self, type: Type, value: float | Sequence[float]) -> Register:
        if isinstance(value, Sequence):
            items = (f"{type.element} {_literal(type.element, item)}" for item in value)
            return Register(self, type, f"<{', '.join(items)}>")
        text = _literal(type.element, value)
        return Register(self, type, f"splat ({type.element} {text})" if type.lanes else text)

    def coerce(self, value: Register | float, type: Type) -> Register:
        if not isinstance(value, Register):
            return self.constant(type, value)
        return value.splat(type.lanes) if type.lanes and not value.type.lanes else value

    def unify(self, *values: Register | float) -> list[Register]:
        """Convert Python numbers and scalar registers to the type of the widest of the values."""
        types = [value.type for value in values if isinstance(value, Register)]
        widest = max(types, key=lambda type: type.lanes, default=INT)
        return [self.coerce(value, widest) for value in values]

    def vector(self, scalars: Sequence[Register]) -> Register:
        result = Register(self, scalars[0].type.vector(len(scalars)), "poison")
        for lane, scalar in enumerate(scalars):
            result = self.emit(result.type, f"insertelement {result}, {scalar}, i32 {lane}")
        return result

    def first_lanes(self, count: Register, lanes: int) -> Register:
        """A mask of `lanes` lanes, of which the first `count` are true."""
        limit = count.at_most(lanes).cast("trunc", "i32")
        return self.constant(Type("i32", lanes), range(lanes)) < limit

    def array(self, element: Type, length: int) -> Pointer:
        """Reserve an array of `length` elements on the function's stack."""
        name = self.fresh()
        self.entry.append(f"{name} = alloca {element}, i32 {length}, align 64")
        return Pointer(Register(self, PTR, name), element)

    def variable(self, type: Type, initial: Register | float = 0) -> Variable:
        variable = Variable(self, type, self.array(type, 1).value.name)
        variable.set(initial)
        return variable

    def range(
        self, start: Register | int, stop: Register | int, step: Register | int = 1, unroll: int = 1
    ) -> Iterator[Register]:
        """Write a loop like the builtin `range`, with a positive `step`, and yield its index.

        With `unroll`, the body is written that many times in a row, and once more for the
        remainder.
        """
        start, stop, step = self.unify(start, stop, step)
        index = self.variable(INT, start)
        for copies in sorted({unroll, 1}, reverse=True):
            limit, top = stop - step * (copies - 1), self.fresh("loop")
            with self.when(index < limit):
                self.do(f"br label %{top}\n{top}:")
                for _ in range(copies):
                    yield index.get()
                    index.set(index + step)
                self.do(f"br {index < limit}, label %{top}, label %{top}.end\n{top}.end:")

    @contextlib.contextmanager
    def when(self, condition: Register) -> Iterator[None]:
        """Write an `if`, whose body is the code written in the `with` block."""
        label = self.fresh("when")
        self.do(f"br {condition}, label %{label}, label %{label}.end\n{label}:")
        yield
        self.do(f"br label %{label}.end\n{label}.end:")

    @contextlib.contextmanager
    def repeat(self, condition: Callable[[], Register]) -> Iterator[None]:
        """Write a `while` loop. `condition` writes the test that runs before each iteration."""
        label = self.fresh("repeat")
        self.do(f"br label %{label}\n{label}:")
        with self.when(condition()):
            yield
            self.do(f"br label %{label}\n{label}.unreached:")

    def either(self, condition: Register) -> Iterator[bool]:
        """Write an `if` and its `else`. It yields True for the first branch, and then False."""
        label = self.fresh("either")
        self.do(f"br {condition}, label %{label}.True, label %{label}.False")
        for holds in (True, False):
            self.do(f"{label}.{holds}:")
            yield holds
            self.do(f"br label %{label}.end")
        self.do(f"{label}.end:")

    def define(self, name: str, result: Register | None = None, inline: bool = False) -> str:
        returned = "void" if result is None else str(result)
        head = f"{'void' if result is None else result.type} {name}"
        head += f"({', '.join(map(str, self._parameters))}) nounwind"
        head = f"internal {head} alwaysinline" if inline else head
        return "\n  ".join([f"define {head} {{", *self.entry, *self._body, f"ret {returned}\n}}\n"])
