"""Vectors of 32-bit integers."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import DTypeLike

from mstrain.kernels.codegen.ir import Flag, Index, Value

if TYPE_CHECKING:
    from mstrain.kernels.codegen.code import Code, Vector


class IntVector(Value):
    """A register of int32, or of uint32. Arithmetic wraps. An `Int` or a Python int as an operand stands for all lanes.

    The left operand decides whether a comparison or a shift to the right is signed.
    """

    code: "Code"

    def __init__(self, code: "Code", name: str, signed: bool = True) -> None:
        super().__init__(code, f"<{code.width} x i32>", name)
        self.signed = signed

    def like(self, instruction: str) -> "IntVector":
        return IntVector(self.code, self.code.assign(instruction), self.signed)

    def _binary(self, operation: str, other: "IntVector | Index") -> "IntVector":
        return self.like(f"{operation} {self}, {self.code.ints(other).name}")

    def _compare(self, relation: str, other: "IntVector | Index") -> Flag:
        name = self.code.assign(f"icmp {relation} {self}, {self.code.ints(other).name}")
        return Flag(self.code, f"<{self.code.width} x i1>", name)

    @property
    def _sign(self) -> str:
        """The letter by which LLVM tells signed instructions from unsigned ones."""
        return "s" if self.signed else "u"

    def __add__(self, other: "IntVector | Index") -> "IntVector":
        return self._binary("add", other)

    def __sub__(self, other: "IntVector | Index") -> "IntVector":
        return self._binary("sub", other)

    def __mul__(self, other: "IntVector | Index") -> "IntVector":
        return self._binary("mul", other)

    def __and__(self, other: "IntVector | Index") -> "IntVector":
        return self._binary("and", other)

    def __or__(self, other: "IntVector | Index") -> "IntVector":
        return self._binary("or", other)

    def __xor__(self, other: "IntVector | Index") -> "IntVector":
        return self._binary("xor", other)

    def __lshift__(self, bits: "IntVector | Index") -> "IntVector":
        return self._binary("shl", bits)

    def __rshift__(self, bits: "IntVector | Index") -> "IntVector":
        return self._binary("ashr" if self.signed else "lshr", bits)

    def __neg__(self) -> "IntVector":
        return self * -1

    __radd__, __rmul__ = __add__, __mul__

    def __lt__(self, other: "IntVector | Index") -> Flag:
        return self._compare(f"{self._sign}lt", other)

    def __le__(self, other: "IntVector | Index") -> Flag:
        return self._compare(f"{self._sign}le", other)

    def __gt__(self, other: "IntVector | Index") -> Flag:
        return self._compare(f"{self._sign}gt", other)

    def __ge__(self, other: "IntVector | Index") -> Flag:
        return self._compare(f"{self._sign}ge", other)

    def equals(self, other: "IntVector | Index") -> Flag:
        """Compare lane by lane for equality."""
        return self._compare("eq", other)

    def differs(self, other: "IntVector | Index") -> Flag:
        """Compare lane by lane for inequality."""
        return self._compare("ne", other)

    def where(self, condition: Flag, otherwise: "IntVector | Index" = 0) -> "IntVector":
        """Keep the lanes in which `condition` holds, and take the rest from `otherwise`."""
        return self.code.select(condition, self, self.code.ints(otherwise))

    def view(self, dtype: DTypeLike) -> "IntVector":
        """Return the same bits as int32 or as uint32."""
        return IntVector(self.code, self.name, np.dtype(dtype).kind == "i")

    def to_floats(self) -> "Vector":
        """Round each lane to float32."""
        return self.code.vector(0.0).like(f"{self._sign}itofp {self} to {self.code.vector_type}")

    def as_float_bits(self) -> "Vector":
        """Return the floats that have these bits."""
        return self.code.vector(0.0).like(f"bitcast {self} to {self.code.vector_type}")
