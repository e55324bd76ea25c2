"""Vector code: what the body of a kernel's phase is written with."""

import math
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from mstrain.kernels.codegen.integers import IntVector
from mstrain.kernels.codegen.ir import FLOAT32, Flag, Function, Index, Int, Pointer, V, Value
from mstrain.kernels.target import Target

ENTRY = "routine"
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)

# LLVM's type of each element that a buffer may hold. bfloat16 is converted by hand, since few CPUs have it.
ELEMENT_TYPES: dict[np.dtype, str] = {
    FLOAT32: "float",
    np.dtype(np.float16): "half",
    BFLOAT16: "i16",
    np.dtype(np.int32): "i32",
    np.dtype(np.uint32): "i32",
    np.dtype(np.int16): "i16",
    np.dtype(np.uint16): "i16",
    np.dtype(np.int8): "i8",
    np.dtype(np.uint8): "i8",
    np.dtype(np.bool_): "i8",
}


@dataclass(frozen=True)
class Buffer:
    """Memory that a kernel is given. Index a `Code` with it to get its address.

    Attributes:
        kind: "input", "output", "scratch" (shared, for one call) or "local" (one thread's, for one task).
        index: Its place among the kernel's buffers of that kind.
        dtype: The type of its elements, one of `ELEMENT_TYPES`.
    """

    kind: str
    index: int
    dtype: np.dtype = FLOAT32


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

    def bits(self) -> IntVector:
        """Return each float's bits as uint32."""
        return self.code.ints(0, np.uint32).like(f"bitcast {self} to <{self.code.width} x i32>")

    def to_ints(self, dtype: DTypeLike = np.int32) -> IntVector:
        """Round towards zero, as XLA does: what `dtype` cannot hold becomes its nearest limit, and NaN becomes zero."""
        c, limits = self.code, np.iinfo(np.dtype(dtype))
        zero = c.ints(0, dtype)
        instruction = "fptosi" if zero.signed else "fptoui"
        whole = zero.like(f"{instruction} {self.at_least(limits.min)} to {zero.type}")
        return zero.where(self.is_nan(), whole.where(self < limits.max, limits.max))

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
            self._addresses[buffer] = Pointer(self, "ptr", name, buffer.dtype)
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
        return self.int_constants(range(self.width)) < lanes

    def _mask(self, lanes: int, size: int) -> Flag:
        return Flag(self, f"<{size} x i1>", "<" + ", ".join(f"i1 {int(i < lanes)}" for i in range(size)) + ">")

    def _is_whole(self, lanes: Index | None) -> bool:
        return lanes is None or (isinstance(lanes, int) and lanes >= self.width)

    def _container(self, lanes: Index) -> tuple[int, Flag]:
        """Return the narrowest register for some lanes, as it straddles the fewest cache lines, and their mask in it."""
        if not isinstance(lanes, int):
            return self.width, self.first_lanes(lanes)
        size = max(4, 1 << (lanes - 1).bit_length())
        return size, self._mask(lanes, size)

    def ints(self, value: IntVector | Flag | Index, dtype: DTypeLike = np.int32) -> IntVector:
        """Return `value` as an integer vector, if it is none. Flags become 0 and 1, and a number fills all lanes."""
        if isinstance(value, IntVector):
            return value
        if isinstance(value, Flag):
            name = self.assign(f"zext {value} to <{self.width} x i32>")
        elif isinstance(value, Int):
            name = self._splat(Value(self, "i32", self.assign(f"trunc {value} to i32"))).name
        else:
            name = f"splat (i32 {(value + 2**31) % 2**32 - 2**31})"
        return IntVector(self, name).view(dtype)

    def int_constants(self, values: Iterable[int]) -> IntVector:
        """Return an int32 vector that holds one of `values` in each lane."""
        return IntVector(self, "<" + ", ".join(f"i32 {value}" for value in values) + ">")

    def _load_elements(self, address: Pointer, lanes: Index | None) -> Value:
        """Load a vector in the type that it has in memory."""
        element, align = ELEMENT_TYPES[address.dtype], address.dtype.itemsize
        whole = f"<{self.width} x {element}>"
        if lanes is None or self._is_whole(lanes):
            return Value(self, whole, self.assign(f"load {whole}, {address}, align {align}"))
        size, mask = self._container(lanes)
        zeros = Value(self, f"<{size} x {element}>", "zeroinitializer")
        if isinstance(lanes, int) and lanes == size:
            part = zeros.like(f"load {zeros.type}, {address}, align {align}")
        else:
            intrinsic = f"llvm.masked.load.v{size}{_mangled(element)}.p0"
            part = Value(self, zeros.type, self.call(zeros.type, intrinsic, address, f"i32 {align}", mask, zeros))
        if size == self.width:
            return part
        return Value(self, whole, self._shuffle(part, zeros, [min(lane, size) for lane in range(self.width)]))

    def _as_ints(self, elements: Value, dtype: np.dtype) -> IntVector:
        if dtype.itemsize == 4:
            return IntVector(self, elements.name).view(dtype)
        extend = "sext" if dtype.kind == "i" else "zext"
        return IntVector(self, self.assign(f"{extend} {elements} to <{self.width} x i32>"))

    def _as_floats(self, elements: Value, dtype: np.dtype) -> Vector:
        if dtype == FLOAT32:
            return Vector(self, elements.type, elements.name)
        if dtype == np.float16:
            return self.vector(0.0).like(f"fpext {elements} to {self.vector_type}")
        if dtype == BFLOAT16:
            return (self._as_ints(elements, dtype) << 16).as_float_bits()
        return self._as_ints(elements, dtype).to_floats()

    def load(self, address: Pointer, lanes: Index | None = None) -> Vector:
        """Load a vector as float32, or only its first `lanes` elements: the rest are zero, and are not touched."""
        return self._as_floats(self._load_elements(address, lanes), address.dtype)

    def load_ints(self, address: Pointer, lanes: Index | None = None) -> IntVector:
        """Like `load`, for integers or booleans. All but uint32 become int32."""
        return self._as_ints(self._load_elements(address, lanes), address.dtype)

    def _as_elements(self, value: Vector | IntVector | Flag, dtype: np.dtype) -> Value:
        """Convert a vector to the type that `dtype` has in memory."""
        if dtype.kind == "b" and not isinstance(value, Flag):
            value = ~value.equals(0)
        if isinstance(value, Flag):
            value = self.ints(value)
        elements = f"<{self.width} x {ELEMENT_TYPES[dtype]}>"
        if dtype.kind in "iub":
            value = value.to_ints(dtype) if isinstance(value, Vector) else value
        else:
            value = value if isinstance(value, Vector) else value.to_floats()
        if dtype == BFLOAT16 and isinstance(value, Vector):
            # To nearest, ties to even. Adding to the bits of a NaN could make it a number, so it is replaced first.
            bits = self.vector(math.nan).where(value.is_nan(), value).bits()
            value = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        if value.type == elements:
            return value
        narrow = "fptrunc" if isinstance(value, Vector) else "trunc"
        return Value(self, elements, self.assign(f"{narrow} {value} to {elements}"))

    def store(self, address: Pointer, value: Vector | IntVector | Flag, lanes: Index | None = None) -> None:
        """Store a vector, or only its first `lanes` elements, converted to the address's type as `astype` does."""
        element, align = ELEMENT_TYPES[address.dtype], address.dtype.itemsize
        elements = self._as_elements(value, address.dtype)
        if lanes is None or self._is_whole(lanes):
            self.emit(f"store {elements}, {address}, align {align}")
        elif isinstance(lanes, int) and (lanes.bit_count() == 1 or self.target.name != "avx512"):
            # Plain narrow stores: masked ones are very slow on several AVX2 processors.
            first = self._shuffle(elements, elements, range(lanes))
            self.emit(f"store <{lanes} x {element}> {first}, {address}, align {align}")
        else:
            size, mask = self._container(lanes)
            part = Value(self, f"<{size} x {element}>", self._shuffle(elements, elements, range(size)))
            self.call("void", f"llvm.masked.store.v{size}{_mangled(element)}.p0", part, address, f"i32 {align}", mask)

    def store_up_to(self, address: Pointer, value: Vector, left: Int) -> None:
        """Store a vector, or the `left` floats that remain if they are fewer."""
        with self.when(left >= self.width):
            self.store(address, value)
        with self.when(left < self.width):
            self.store(address, value, left)

    def _splat(self, scalar: Value) -> Value:
        type = f"<{self.width} x {scalar.type}>"
        first = Value(self, type, self.assign(f"insertelement {type} poison, {scalar}, i32 0"))
        return self.shuffle(first, first, [0] * self.width)

    def _load_element(self, address: Pointer) -> Value:
        element = ELEMENT_TYPES[address.dtype]
        return Value(self, element, self.assign(f"load {element}, {address}, align {address.dtype.itemsize}"))

    def broadcast(self, address: Pointer) -> Vector:
        """Load one element into all lanes, as float32."""
        return self._as_floats(self._splat(self._load_element(address)), address.dtype)

    def broadcast_int(self, address: Pointer) -> IntVector:
        """Load one integer or boolean into all lanes."""
        return self._as_ints(self._splat(self._load_element(address)), address.dtype)

    def to_float(self, value: Int) -> Vector:
        """Convert an integer into all lanes."""
        return self._as_floats(self._splat(Value(self, "float", self.assign(f"sitofp {value} to float"))), FLOAT32)

    def load_int(self, address: Pointer) -> Int:
        """Load one integer or boolean. Of a float, this gives the bits."""
        element = f"i{8 * address.dtype.itemsize}"
        extend = "zext" if address.dtype.kind in "ub" else "sext"
        return self.int(0).like(f"{extend} {element} {self.assign(f'load {element}, {address}')} to i64")

    def store_int(self, address: Pointer, value: Index) -> None:
        """Store the low bits of one integer."""
        element = f"i{8 * address.dtype.itemsize}"
        self.emit(f"store {element} {self.assign(f'trunc {self.int(value)} to {element}')}, {address}")

    def table(self, values: Sequence[int]) -> Pointer:
        """Return the address of constant int32 values that travel with the code."""
        name, items = self.fresh(), ", ".join(f"i32 {value}" for value in values)
        self.declarations[name] = f"@{name} = private constant [{len(values)} x i32] [{items}]"
        return Pointer(self, "ptr", f"@{name}", np.dtype(np.int32))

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
        biased = exponent + (2.0**23 + 127)  # the low bits hold the integer
        return (biased.bits() << 23).as_float_bits()

    def _shuffle(self, a: Value, b: Value, lanes: Sequence[int]) -> str:
        return self.assign(_shuffle_instruction(a, b, lanes))

    def shuffle(self, a: V, b: V, lanes: Sequence[int]) -> V:
        """Pick lanes by number from `a` followed by `b`."""
        return a.like(_shuffle_instruction(a, b, lanes))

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


def _mangled(element: str) -> str:
    """Return an element type as the names of intrinsics spell it."""
    return {"float": "f32", "half": "f16"}.get(element, element)


def _shuffle_instruction(a: Value, b: Value, lanes: Sequence[int]) -> str:
    return f"shufflevector {a}, {b}, <{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
