"""Vector code: what the body of a kernel's phase is written with."""

import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from mstrain.kernels.codegen.ir import Flag, Function, Index, Int, Pointer, Value
from mstrain.kernels.target import Target

ENTRY = "routine"


@dataclass(frozen=True)
class Buffer:
    """Memory that a kernel is given. Index a `Code` with it to get its address.

    Attributes:
        kind: "input", "output", "scratch" (shared, for one call) or "local" (one thread's, for one task).
        index: Its place among the kernel's buffers of that kind.
    """

    kind: str
    index: int


class Vector(Value):
    """A register of floats. A Python number as the other operand stands for all lanes."""

    code: "Code"

    def _binary(self, operation: str, other: "Vector | float") -> "Vector":
        return self.like(f"{operation} {self}, {self.code.vector(other).name}")

    def _compare(self, relation: str, other: "Vector | float") -> Flag:
        name = self.code.assign(f"fcmp {relation} {self}, {self.code.vector(other).name}")
        return Flag(self.code, f"<{self.code.width} x i1>", name)

    def __add__(self, other: "Vector | float") -> "Vector":
        return self._binary("fadd", other)

    def __sub__(self, other: "Vector | float") -> "Vector":
        return self._binary("fsub", other)

    def __rsub__(self, other: float) -> "Vector":
        return self.code.vector(other) - self

    def __mul__(self, other: "Vector | float") -> "Vector":
        return self._binary("fmul", other)

    def __truediv__(self, other: "Vector | float") -> "Vector":
        return self._binary("fdiv", other)

    def __rtruediv__(self, other: float) -> "Vector":
        return self.code.vector(other) / self

    def __neg__(self) -> "Vector":
        return self.like(f"fneg {self}")

    __radd__, __rmul__ = __add__, __mul__

    def __lt__(self, other: "Vector | float") -> Flag:
        return self._compare("olt", other)

    def __le__(self, other: "Vector | float") -> Flag:
        return self._compare("ole", other)

    def __gt__(self, other: "Vector | float") -> Flag:
        return self._compare("ogt", other)

    def __ge__(self, other: "Vector | float") -> Flag:
        return self._compare("oge", other)

    def equals(self, other: "Vector | float") -> Flag:
        """Compare lane by lane; NaN equals nothing."""
        return self._compare("oeq", other)

    def widened(self) -> "Vector":
        """Return the lanes in float64. Such a vector takes operators, but no Python numbers, until it is `narrowed`."""
        doubles = f"<{self.code.width} x double>"
        return Vector(self.code, doubles, self.code.assign(f"fpext {self} to {doubles}"))

    def narrowed(self) -> "Vector":
        """Round a widened vector to float32."""
        return self.code.vector(0.0).like(f"fptrunc {self} to {self.code.vector_type}")

    def is_nan(self) -> Flag:
        """Tell which lanes hold NaN."""
        return self._compare("uno", self)

    def at_least(self, low: "Vector | float") -> "Vector":
        """Raise lanes below `low` to it. A NaN in this vector stays."""
        return self.code.select(self < low, self.code.vector(low), self)

    def at_most(self, high: "Vector | float") -> "Vector":
        """Lower lanes above `high` to it. A NaN in this vector stays."""
        return self.code.select(self > high, self.code.vector(high), self)

    def where(self, condition: Flag, otherwise: "Vector | float" = 0.0) -> "Vector":
        """Keep the lanes in which `condition` holds, and take the rest from `otherwise`."""
        return self.code.select(condition, self, self.code.vector(otherwise))

    def only(self, lanes: int, otherwise: float = 0.0) -> "Vector":
        """Keep the first `lanes` lanes, and fill the rest with `otherwise`."""
        return self if lanes == self.code.width else self.where(self.code.first_lanes(lanes), otherwise)


class Code(Function):
    """One routine: the function that a phase runs for each of its tasks.

    Arithmetic is never reordered or contracted: what is written is what runs.

    Attributes:
        target: The CPU.
        width: Floats in a vector.
        task: The number of the running task.
        arguments: The buffers and integers that the routine has asked for, in order.
    """

    def __init__(self, target: Target) -> None:
        super().__init__()
        self.target, self.width = target, target.width
        self.task = Int(self, "i64", "%task")
        self.arguments: list[Buffer | int] = []
        self.vector_type = f"<{self.width} x float>"
        self._addresses: dict[Buffer, Pointer] = {}

    def _argument(self, argument: Buffer | int, type: str) -> str:
        name = f"%argument{len(self.arguments)}"
        self.entry.append(f"{name}.at = getelementptr i64, ptr %arguments, i64 {len(self.arguments)}")
        self.entry.append(f"{name} = load {type}, ptr {name}.at")
        self.arguments.append(argument)
        return name

    def __getitem__(self, buffer: Buffer) -> Pointer:
        if buffer not in self._addresses:
            name = self._argument(buffer, "ptr")
            if buffer.kind == "local":
                self.entry.append(f"{name}.own = getelementptr i8, ptr {name}, i64 %thread_offset")
                name += ".own"
            self._addresses[buffer] = Pointer(self, "ptr", name)
        return self._addresses[buffer]

    def parameter(self, value: int) -> Int:
        """Pass `value` when the routine runs, so that kernels that differ only in it share their code."""
        return Int(self, "i64", self._argument(value, "i64"))

    def module(self) -> str:
        """Return the routine as an LLVM module."""
        signature = f"void @{ENTRY}(i64 %task, ptr %arguments, i64 %thread_offset)"
        return "\n".join([self.definition(signature), *self.declarations.values()])

    def blocks(self, count: int, size: int) -> Iterator[tuple[Index, int]]:
        """Cover `range(count)` as (start, length): a loop over the whole blocks, then the shorter rest."""
        whole = count - count % size
        if whole:
            with self.loop(0, whole, size) as start:
                yield (start if whole > size else 0), size
        if count > whole:
            yield whole, count - whole

    def runs(self, count: Index, size: int, *, whole: bool = False) -> Iterator[tuple[Index, int]]:
        """Like `blocks`, for a count that may be known only at run time; the rest, unless `whole`, comes one by one."""
        if isinstance(count, int):
            yield from self.blocks(count, size)
            return
        stop = count if whole else count - count % size
        with self.loop(0, stop, size) as start:
            yield start, size
        if not whole:
            with self.loop(stop, count) as start:
                yield start, 1

    def each_vector(self, start: Index, stop: Index, body: Callable[[Index, Index | None], None]) -> None:
        """Write `body(element, lanes)` for the whole vectors of a range, with no `lanes`, and again for the rest."""
        rest = (self.int(stop) - start) % self.width
        with self.loop(start, stop - rest, self.width) as element:
            body(element, None)
        with self.when(rest > 0):
            body(stop - rest, rest)

    def share(self, task: Int, tasks: Index, count: Index) -> tuple[Int, Int]:
        """Return the start and stop of a task's even share of `range(count)`."""
        return task * count // tasks, (task + 1) * count // tasks

    def vector(self, value: Vector | float) -> Vector:
        """Return `value` as a vector; a number is rounded to float32 and fills all lanes."""
        if isinstance(value, Vector):
            return value
        (rounded,) = struct.unpack("f", struct.pack("f", value))
        return Vector(self, self.vector_type, f"splat (float 0x{struct.pack('>d', rounded).hex()})")

    def first_lanes(self, lanes: Index) -> Flag:
        """Return a mask of the first `lanes` lanes."""
        if isinstance(lanes, int):
            return self._mask(lanes, self.width)
        return self._constants(range(self.width)) < self.to_float(lanes)

    def _mask(self, lanes: int, size: int) -> Flag:
        return Flag(self, f"<{size} x i1>", "<" + ", ".join(f"i1 {int(i < lanes)}" for i in range(size)) + ">")

    def _constants(self, values: Sequence[int]) -> Vector:
        return Vector(self, self.vector_type, "<" + ", ".join(f"float {value}.0" for value in values) + ">")

    def _is_whole(self, lanes: Index | None) -> bool:
        return lanes is None or (isinstance(lanes, int) and lanes >= self.width)

    def _container(self, lanes: Index) -> tuple[int, Flag]:
        """Return the narrowest register for some lanes, as it straddles the fewest cache lines, and their mask in it."""
        if not isinstance(lanes, int):
            return self.width, self.first_lanes(lanes)
        size = max(4, 1 << (lanes - 1).bit_length())
        return size, self._mask(lanes, size)

    def load(self, address: Pointer, lanes: Index | None = None) -> Vector:
        """Load a vector, or only its first `lanes` floats: the rest are zero and their memory is not touched."""
        zero = self.vector(0.0)
        if lanes is None or self._is_whole(lanes):
            return zero.like(f"load {zero.type}, {address}, align 4")
        size, mask = self._container(lanes)
        type = f"<{size} x float>"
        zeros = Vector(self, type, "zeroinitializer")
        if isinstance(lanes, int) and lanes == size:
            part = zeros.like(f"load {type}, {address}, align 4")
        else:
            part = Vector(self, type, self.call(type, f"llvm.masked.load.v{size}f32.p0", address, "i32 4", mask, zeros))
        if size == self.width:
            return part
        return Vector(self, zero.type, self._shuffle(part, zeros, [min(lane, size) for lane in range(self.width)]))

    def store(self, address: Pointer, value: Vector, lanes: Index | None = None) -> None:
        """Store a vector, or only its first `lanes` floats."""
        if lanes is None or self._is_whole(lanes):
            self.emit(f"store {value}, {address}, align 4")
        elif isinstance(lanes, int) and (lanes.bit_count() == 1 or self.target.name != "avx512"):
            # Plain narrow stores: masked ones are very slow on several AVX2 processors.
            self.emit(f"store <{lanes} x float> {self._shuffle(value, value, range(lanes))}, {address}, align 4")
        else:
            size, mask = self._container(lanes)
            part = Vector(self, f"<{size} x float>", self._shuffle(value, value, range(size)))
            self.call("void", f"llvm.masked.store.v{size}f32.p0", part, address, "i32 4", mask)

    def store_up_to(self, address: Pointer, value: Vector, left: Int) -> None:
        """Store a vector, or the `left` floats that remain if they are fewer."""
        with self.when(left >= self.width):
            self.store(address, value)
        with self.when(left < self.width):
            self.store(address, value, left)

    def _splat(self, scalar: str) -> Vector:
        first = self.vector(0.0).like(f"insertelement {self.vector_type} poison, float {scalar}, i32 0")
        return self.shuffle(first, first, [0] * self.width)

    def broadcast(self, address: Pointer) -> Vector:
        """Load one float into all lanes."""
        return self._splat(self.assign(f"load float, {address}, align 4"))

    def to_float(self, value: Int) -> Vector:
        """Convert an integer into all lanes."""
        return self._splat(self.assign(f"sitofp {value} to float"))

    def load_int(self, address: Pointer) -> Int:
        """Load an int32."""
        return Int(self, "i64", self.assign(f"sext i32 {self.assign(f'load i32, {address}')} to i64"))

    def table(self, values: Sequence[int]) -> Pointer:
        """Return the address of constant int32 values that travel with the code."""
        name, items = self.fresh(), ", ".join(f"i32 {value}" for value in values)
        self.declarations[name] = f"@{name} = private constant [{len(values)} x i32] [{items}]"
        return Pointer(self, "ptr", f"@{name}")

    def prefetch(self, address: Pointer) -> None:
        """Ask for a cache line that will be read soon. Any address is allowed."""
        self.call("void", "llvm.prefetch.p0", address, "i32 0", "i32 3", "i32 1")

    def math(self, name: str, *operands: Vector | float) -> Vector:
        """Apply an LLVM intrinsic that is an instruction: sqrt, fabs, floor, roundeven, copysign or fma."""
        vectors = map(self.vector, operands)
        return Vector(self, self.vector_type, self.call(self.vector_type, f"llvm.{name}.v{self.width}f32", *vectors))

    def fma(self, a: Vector | float, b: Vector | float, addend: Vector | float) -> Vector:
        """Return `a * b + addend`, rounded once."""
        return self.math("fma", a, b, addend)

    def power_of_two(self, exponent: Vector) -> Vector:
        """Return 2 ** exponent for whole exponents from -126 to 127; -127 gives zero."""
        integers = f"<{self.width} x i32>"
        biased = self.assign(f"bitcast {exponent + (2.0**23 + 127)} to {integers}")  # the low bits hold the integer
        return exponent.like(
            f"bitcast {integers} {self.assign(f'shl {integers} {biased}, splat (i32 23)')} to {exponent.type}"
        )

    def _shuffle(self, a: Vector, b: Vector, lanes: Sequence[int]) -> str:
        return self.assign(f"shufflevector {a}, {b}, <{len(lanes)} x i32> <{', '.join(f'i32 {i}' for i in lanes)}>")

    def shuffle(self, a: Vector, b: Vector, lanes: Sequence[int]) -> Vector:
        """Pick lanes by number from `a` followed by `b`."""
        return Vector(self, a.type, self._shuffle(a, b, lanes))

    def _swaps(self) -> Iterator[int]:
        return (1 << bit for bit in reversed(range(self.width.bit_length() - 1)))

    def sum_lanes(self, value: Vector) -> Vector:
        """Return the sum of the lanes, in every lane."""
        for distance in self._swaps():
            value = value + self.shuffle(value, value, [i ^ distance for i in range(self.width)])
        return value

    def max_lanes(self, value: Vector) -> Vector:
        """Return the largest lane, in every lane. A NaN may be passed over."""
        for distance in self._swaps():
            value = value.at_least(self.shuffle(value, value, [i ^ distance for i in range(self.width)]))
        return value

    def interleave(self, a: Vector, b: Vector, distance: int) -> tuple[Vector, Vector]:
        """Of runs of `distance` lanes, return the even ones of both vectors in turn, and the odd ones."""
        width = self.width
        even = [i - distance + width if i & distance else i for i in range(width)]
        odd = [i + width if i & distance else i + distance for i in range(width)]
        return self.shuffle(a, b, even), self.shuffle(a, b, odd)

    def load_transposed(self, address: Pointer, pitch: int, rows: int, columns: int) -> list[Vector]:
        """Return the columns of a block of at most `width` by `width` floats, whose rows are `pitch` apart."""
        square = [self.load(address + row * pitch, columns) for row in range(rows)]
        square += [self.vector(0.0)] * (self.width - rows)
        for distance in self._swaps():
            for row in (row for row in range(self.width) if not row & distance):
                square[row], square[row + distance] = self.interleave(square[row], square[row + distance], distance)
        return square[:columns]

    def copy(self, destination: Pointer, source: Pointer, count: int) -> None:
        """Copy `count` floats."""
        for start, lanes in self.blocks(count, self.width):
            self.store(destination + start, self.load(source + start, lanes), lanes)

    def fill(self, destination: Pointer, count: int, value: float = 0.0) -> None:
        """Set `count` floats to `value`."""
        for start, lanes in self.blocks(count, self.width):
            self.store(destination + start, self.vector(value), lanes)
