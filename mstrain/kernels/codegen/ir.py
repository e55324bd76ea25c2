"""Writing one LLVM function as text: integers, pointers, variables and control flow.

Python's operators on these values emit instructions, and `with` blocks emit loops and branches.
"""

import contextlib
from collections.abc import Iterator
from typing import Generic, Self, TypeVar

import numpy as np
from numpy.typing import DTypeLike

FLOAT32 = np.dtype(np.float32)
_LIKELY = ', !prof !{!"branch_weights", i32 255, i32 1}'


class Value:
    """An SSA value or a constant of the function being written."""

    __slots__ = ("code", "name", "type")

    def __init__(self, code: "Function", type: str, name: str) -> None:
        self.code, self.type, self.name = code, type, name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("A generated value has no truth while the code is written; use `when` or `select`.")

    def like(self, instruction: str) -> Self:
        """Emit an instruction whose result has this value's type."""
        return type(self)(self.code, self.type, self.code.assign(instruction))


class Flag(Value):
    """A truth value, or one for each lane of a vector."""

    def __and__(self, other: "Flag") -> "Flag":
        return self.like(f"and {self}, {other.name}")

    def __or__(self, other: "Flag") -> "Flag":
        return self.like(f"or {self}, {other.name}")

    def __xor__(self, other: "Flag") -> "Flag":
        return self.like(f"xor {self}, {other.name}")

    def __invert__(self) -> "Flag":
        return self.like(f"icmp eq {self}, zeroinitializer")

    def any(self) -> "Flag":
        """Tell whether any lane holds."""
        lanes = self.type.removeprefix("<").split()[0]
        return Flag(self.code, "i1", self.code.call("i1", f"llvm.vector.reduce.or.v{lanes}i1", self))


class Int(Value):
    """A signed 64-bit integer. `//` and `%` are for values that are not negative."""

    def _binary(self, operation: str, other: "Index", neutral: int | None = None) -> "Int":
        if isinstance(other, Int):
            return self.like(f"{operation} {self}, {other.name}")
        return self if other == neutral else self.like(f"{operation} {self}, {other}")

    def _compare(self, relation: str, other: "Index") -> Flag:
        return Flag(self.code, "i1", self.code.assign(f"icmp {relation} {self}, {self.code.int(other).name}"))

    def __add__(self, other: "Index") -> "Int":
        return self._binary("add nsw", other, 0)

    def __sub__(self, other: "Index") -> "Int":
        return self._binary("sub nsw", other, 0)

    def __rsub__(self, other: int) -> "Int":
        return self.code.int(other) - self

    def __mul__(self, other: "Index") -> "Int":
        return self._binary("mul nsw", other, 1)

    def __floordiv__(self, other: "Index") -> "Int":
        return self._binary("udiv", other, 1)

    def __mod__(self, other: "Index") -> "Int":
        return self._binary("urem", other)

    def __and__(self, other: "Index") -> "Int":
        return self._binary("and", other)

    __radd__, __rmul__ = __add__, __mul__

    def __lt__(self, other: "Index") -> Flag:
        return self._compare("slt", other)

    def __le__(self, other: "Index") -> Flag:
        return self._compare("sle", other)

    def __gt__(self, other: "Index") -> Flag:
        return self._compare("sgt", other)

    def __ge__(self, other: "Index") -> Flag:
        return self._compare("sge", other)

    def equals(self, other: "Index") -> Flag:
        """Compare for equality."""
        return self._compare("eq", other)

    def differs(self, other: "Index") -> Flag:
        """Compare for inequality."""
        return self._compare("ne", other)


Index = Int | int


class Pointer(Value):
    """The address of elements of `dtype`. Adding an index moves it by that many elements."""

    def __init__(self, code: "Function", type: str, name: str, dtype: np.dtype = FLOAT32) -> None:
        super().__init__(code, type, name)
        self.dtype = dtype

    def like(self, instruction: str) -> "Pointer":
        return Pointer(self.code, self.type, self.code.assign(instruction), self.dtype)

    def view(self, dtype: DTypeLike) -> "Pointer":
        """Return the same address as one of elements of `dtype`."""
        return Pointer(self.code, self.type, self.name, np.dtype(dtype))

    def __add__(self, elements: Index) -> "Pointer":
        if isinstance(elements, int) and elements == 0:
            return self
        return self.like(f"getelementptr i{8 * self.dtype.itemsize}, {self}, {self.code.int(elements)}")

    def plus_bytes(self, count: Index) -> "Pointer":
        """Return the address `count` bytes further on."""
        return self.like(f"getelementptr i8, {self}, {self.code.int(count)}")


V = TypeVar("V", bound=Value)


class Variable(Generic[V]):
    """A value that loops and branches may change. It ends up in a register."""

    def __init__(self, initial: V) -> None:
        self._initial = initial
        self._slot = initial.code.stack_slot(initial.type)
        self.value = initial

    @property
    def value(self) -> V:
        """The current value; assign to change it."""
        return self._initial.like(f"load {self._initial.type}, {self._slot}")

    @value.setter
    def value(self, new: V) -> None:
        new.code.emit(f"store {new}, {self._slot}")


class Function:
    """The body of one function, and the declarations that it needs."""

    def __init__(self) -> None:
        self.declarations: dict[str, str] = {}
        self.entry: list[str] = []
        self._lines: list[str] = []
        self._count = 0

    def fresh(self) -> str:
        """Return an unused name."""
        self._count += 1
        return f"v{self._count}"

    def emit(self, instruction: str) -> None:
        """Append an instruction that has no result."""
        self._lines.append(instruction)

    def assign(self, instruction: str) -> str:
        """Append an instruction and return the name of its result."""
        name = f"%{self.fresh()}"
        self._lines.append(f"{name} = {instruction}")
        return name

    def stack_slot(self, type: str) -> Pointer:
        """Reserve room on the stack for one small value."""
        name = f"%{self.fresh()}"
        self.entry.append(f"{name} = alloca {type}")
        return Pointer(self, "ptr", name)

    def call(self, result: str, name: str, *arguments: Value | str) -> str:
        """Call an intrinsic or an external function; arguments given as text are "type value"."""
        types = ", ".join(a.type if isinstance(a, Value) else a.split()[0] for a in arguments)
        self.declarations[name] = f"declare {result} @{name}({types})"
        instruction = f"call {result} @{name}({', '.join(map(str, arguments))})"
        if result != "void":
            return self.assign(instruction)
        self.emit(instruction)
        return ""

    def int(self, value: Index) -> Int:
        """Return `value` as a generated integer."""
        return value if isinstance(value, Int) else Int(self, "i64", str(value))

    def minimum(self, a: Index, b: Index) -> Int:
        """Return the smaller of two integers."""
        return Int(self, "i64", self.call("i64", "llvm.smin.i64", self.int(a), self.int(b)))

    def maximum(self, a: Index, b: Index) -> Int:
        """Return the larger of two integers."""
        return Int(self, "i64", self.call("i64", "llvm.smax.i64", self.int(a), self.int(b)))

    def select(self, condition: Flag, if_true: V, if_false: V) -> V:
        """Choose between two values, lane by lane if `condition` has lanes."""
        return if_true.like(f"select {condition}, {if_true}, {if_false}")

    def _jump(self, condition: Flag, if_true: str, if_false: str, then: str, weights: str = "") -> None:
        self.emit(f"br {condition}, label %{if_true}, label %{if_false}{weights}\n{then}:")

    @contextlib.contextmanager
    def when(self, condition: Flag) -> Iterator[None]:
        """Run the block only if `condition` holds."""
        body, end = self.fresh(), self.fresh()
        self._jump(condition, body, end, body)
        yield
        self.emit(f"br label %{end}\n{end}:")

    @contextlib.contextmanager
    def loop(self, start: Index, stop: Index | None = None, step: Index = 1, *, hot: bool = False) -> Iterator[Int]:
        """Run the block for each value of `range(start, stop, step)`, or of `range(start)`; `step` is positive.

        A `hot` loop is a short innermost one, whose addresses are worth the compiler's time, and whose values
        are the last to be spilled.
        """
        if stop is None:
            start, stop = 0, start
        if not (isinstance(start, Int) or isinstance(stop, Int) or isinstance(step, Int)) and 0 < stop - start <= step:
            yield self.int(start)
            return
        counter = Variable(self.int(start))
        body, end = self.fresh(), self.fresh()
        if isinstance(start, int) and isinstance(stop, int) and start < stop:
            self.emit(f"br label %{body}\n{body}:")
        else:
            self._jump(self.int(start) < stop, body, end, body)
        index = counter.value
        # An empty `asm` hides the counter from LLVM's strength reduction, which would double the time to compile.
        yield index if hot else index.like(f'call i64 asm "", "=r,0"({index}) nounwind memory(none) willreturn')
        counter.value = following = index + step
        self._jump(following < stop, body, end, end, _LIKELY if hot else "")

    @contextlib.contextmanager
    def forever(self) -> Iterator[str]:
        """Repeat the block until `leave` is called with the label that it yields."""
        body, end = self.fresh(), self.fresh()
        self.emit(f"br label %{body}\n{body}:")
        yield end
        self.emit(f"br label %{body}\n{end}:")

    def leave(self, label: str, condition: Flag) -> None:
        """Leave a `forever` block if `condition` holds."""
        onward = self.fresh()
        self._jump(condition, label, onward, onward)

    def definition(self, signature: str, last: str = "ret void") -> str:
        """Return the function's text, without its declarations."""
        return "\n".join([f"define {signature} nounwind {{", *self.entry, *self._lines, last, "}"])
