"""What the body of a kernel's phase is written with: its buffers, and typed loads and stores."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from mstrain.kernels.codegen.ir import FLOAT32, Flag, Index, Int, Pointer, Value
from mstrain.kernels.codegen.vectors import IntVector, Vector, VectorFunction
from mstrain.kernels.target import Target

ENTRY = "routine"
SHORT_STRIDE = 4  # up to which loading a whole run and picking from it is faster than a gather
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)

# LLVM's type of each element that a buffer may hold. bfloat16 is kept as bits, since few CPUs have it.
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
_BFLOAT16_DOTS = {"avx512": "llvm.x86.avx512bf16.dpbf16ps.512", "neon": "llvm.aarch64.neon.bfdot.v4f32.v8bf16"}
_BYTE_DOTS = {
    "avx512": "llvm.x86.avx512.vpdpbusd.512",
    "avx2": "llvm.x86.avx512.vpdpbusd.256",
    "neon": "llvm.aarch64.neon.sdot.v4i32.v16i8",
}
_INT16_DOTS = {"avx512": "llvm.x86.avx512.pmaddw.d.512", "avx2": "llvm.x86.avx2.pmadd.wd"}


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


class Code(VectorFunction):
    """One routine: the function that a phase runs for each of its tasks.

    Attributes:
        target: The CPU.
        task: The number of the running task.
        arguments: The buffers and integers that the routine has asked for, in order.
    """

    def __init__(self, target: Target) -> None:
        super().__init__(target.width)
        self.target = target
        self._bfloat16_dot = _BFLOAT16_DOTS.get(target.name) if target.uses_bfloat16 else None
        self.task = Int(self, "i64", "%task")
        self.arguments: list[Buffer | int] = []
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

    def _is_whole(self, lanes: Index | None) -> bool:
        return lanes is None or (isinstance(lanes, int) and lanes >= self.width)

    def _container(self, lanes: Index) -> tuple[int, Flag]:
        """Return the narrowest register for some lanes, as it straddles the fewest cache lines, and their mask in it."""
        if not isinstance(lanes, int):
            return self.width, self.first_lanes(lanes)
        size = max(4, 1 << (lanes - 1).bit_length())
        return size, self._mask(lanes, size)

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

    def load_strided(
        self, address: Pointer, stride: int, lanes: Index | None, shifts: IntVector | None = None
    ) -> Vector | IntVector | Flag:
        """Load floats, integers or booleans as such. Lane i is `i * stride + shifts[i]` elements past `address`."""
        element = ELEMENT_TYPES[address.dtype]
        whole = f"<{self.width} x {element}>"
        if shifts is None and stride in (0, 1):
            elements = self._load_elements(address, lanes) if stride else self._splat(self._load_element(address))
        elif shifts is None and 1 < stride <= SHORT_STRIDE and self._is_whole(lanes):
            span = f"<{(self.width - 1) * stride + 1} x {element}>"
            run = Value(self, span, self.assign(f"load {span}, {address}, align 1"))
            elements = Value(self, whole, self._shuffle(run, run, range(0, self.width * stride, stride)))
        else:
            offsets = self.int_constants(lane * stride for lane in range(self.width)) + (
                0 if shifts is None else shifts
            )
            mask = self.first_lanes(self.width if lanes is None else lanes)
            places = Value(self, f"<{self.width} x ptr>", self.assign(f"getelementptr {element}, {address}, {offsets}"))
            intrinsic = f"llvm.masked.gather.v{self.width}{_mangled(element)}.v{self.width}p0"
            elements = Value(
                self, whole, self.call(whole, intrinsic, places, "i32 1", mask, Value(self, whole, "zeroinitializer"))
            )
        if address.dtype.kind not in "iub":
            return self._as_floats(elements, address.dtype)
        integers = self._as_ints(elements, address.dtype)
        return integers.differs(0) if address.dtype.kind == "b" else integers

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
            if self._bfloat16_dot:
                rounded = self.assign(f"fptrunc {value} to <{self.width} x bfloat>")
                return Value(self, elements, self.assign(f"bitcast <{self.width} x bfloat> {rounded} to {elements}"))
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

    def store_up_to(self, address: Pointer, value: Vector | IntVector | Flag, left: Int) -> None:
        """Store a vector, or the `left` elements that remain if they are fewer."""
        with self.when(left >= self.width):
            self.store(address, value)
        with self.when(left < self.width):
            self.store(address, value, left)

    def pair(self, first: Vector, second: Vector) -> Vector:
        """Round two vectors to bfloat16, and return words whose low halves hold `first` and whose high ones `second`."""
        lanes = [lane + half for lane in range(self.width) for half in (0, self.width)]
        halves = self._shuffle(self._as_elements(first, BFLOAT16), self._as_elements(second, BFLOAT16), lanes)
        return first.like(f"bitcast <{2 * self.width} x i16> {halves} to {self.vector_type}")

    def dot_pairs(self, a: Vector, b: Vector, addend: Vector) -> Vector:
        """Multiply words that each hold two bfloat16 numbers half by half, and add both products to `addend`."""
        if not self._bfloat16_dot:  # what the instructions do, so that any CPU can test the code around them
            low, high = zip(*((x.bits() << 16, x.bits() & 0xFFFF0000) for x in (a, b)))
            addend = self.fma(high[0].as_float_bits(), high[1].as_float_bits(), addend)
            return self.fma(low[0].as_float_bits(), low[1].as_float_bits(), addend)
        halves = f"<{2 * self.width} x bfloat>"
        factors = (Value(self, halves, self.assign(f"bitcast {words} to {halves}")) for words in (a, b))
        return Vector(self, addend.type, self.call(addend.type, self._bfloat16_dot, addend, *factors))

    def dot_levels(self, a: Vector, b: Vector, addend: Vector) -> Vector:
        """Multiply words that each hold `target.levels_per_word` integers, and add the products to words of int32.

        On x86, bytes are unsigned in `a`. All others are signed.
        """

        def as_integers(words: Vector, bits: int) -> Value:
            type = f"<{32 // bits * self.width} x i{bits}>"
            return Value(self, type, self.assign(f"bitcast {words} to {type}"))

        sums = addend.bits()
        if self.target.has_byte_dots:
            factors = (as_integers(words, 8 if self.target.is_arm else 32) for words in (a, b))
            return IntVector(self, self.call(sums.type, _BYTE_DOTS[self.target.name], sums, *factors)).as_float_bits()
        products = self.call(sums.type, _INT16_DOTS[self.target.name], as_integers(a, 16), as_integers(b, 16))
        return (sums + IntVector(self, products)).as_float_bits()

    def _load_element(self, address: Pointer) -> Value:
        element = ELEMENT_TYPES[address.dtype]
        return Value(self, element, self.assign(f"load {element}, {address}, align {address.dtype.itemsize}"))

    def broadcast(self, address: Pointer) -> Vector:
        """Load one element into all lanes, as float32."""
        return self._as_floats(self._splat(self._load_element(address)), address.dtype)

    def broadcast_int(self, address: Pointer) -> IntVector:
        """Load one integer or boolean into all lanes."""
        return self._as_ints(self._splat(self._load_element(address)), address.dtype)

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

    def copy(self, destination: Pointer, source: Pointer, count: int) -> None:
        """Copy `count` floats."""
        for start, lanes in self.blocks(count, self.width):
            self.store(destination + start, self.load(source + start, lanes), lanes)

    def fill(self, destination: Pointer, count: int) -> None:
        """Set `count` floats to zero."""
        for start, lanes in self.blocks(count, self.width):
            self.store(destination + start, self.vector(0.0), lanes)


def _mangled(element: str) -> str:
    """Return an element type as the names of intrinsics spell it."""
    return {"float": "f32", "half": "f16"}.get(element, element)
