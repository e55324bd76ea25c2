"""Rearranging all of a weight for a product: in a phase of the product's kernel, or once if the weight is frozen."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from mstrain.kernels.codegen.code import Buffer, Code
from mstrain.kernels.codegen.ir import Index, Int, Pointer
from mstrain.kernels.kernel import Kernel
from mstrain.kernels.parts.decoding import Dequantizer
from mstrain.kernels.parts.tiling import Panels
from mstrain.kernels.parts.weights import PackedWeight, Weights
from mstrain.kernels.sizes import FLOAT_BYTES

_UNDECLARED = Buffer("input", -1)


@dataclass(frozen=True)
class Packing(ABC):
    """The form in which a product reads `weights`. Equal ones give the same array."""

    weights: Weights
    keeps_levels: ClassVar[bool] = False

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """Of the packed array, in 32-bit words."""

    @abstractmethod
    def add_phase(self, k: Kernel, destination: Buffer) -> None:
        """Add the phase that writes the packed array."""

    @property
    def nbytes(self) -> int:
        return FLOAT_BYTES * math.prod(self.shape)

    def reading(self, storage: Buffer | Dequantizer) -> Self:
        return replace(self, weights=replace(self.weights, storage=storage))

    def packed(self, k: Kernel) -> Buffer:
        """Return the packed array: the kernel's input if that is packed already, or else what a new phase writes."""
        if isinstance(self.weights.storage, PackedWeight):
            k.packing = self.reading(_UNDECLARED)
            return self.weights.storage.tensor
        destination = k.scratch(*self.shape)
        self.add_phase(k, destination)
        return destination


@dataclass(frozen=True)
class PanelPacking(Packing):
    """Panels of `size` columns, each [taps, rows, whole vectors]. If they are `paired`, they hold bfloat16."""

    size: int
    paired: bool = False

    @property
    def panels(self) -> Panels:
        return Panels(self.weights.groups, self.weights.columns, self.size)

    @property
    def rows(self) -> int:
        return self.weights.depth // (2 if self.paired else 1)

    @property
    def shape(self) -> tuple[int, int]:
        return self.panels.total, self.weights.taps * self.rows * self.size

    def pack_panel(self, c: Code, group: Index, column: Index, columns: int, destination: Pointer) -> None:
        self.weights.pack(c, self.weights.start(group, column), columns, destination, self.paired)

    def add_phase(self, k: Kernel, destination: Buffer) -> None:
        count, words = self.shape
        tasks = k.task_count(count, 8 * count * words / k.target.width, 1)

        @k.phase(tasks)
        def _(c: Code, task: Int) -> None:
            for panel, group, column, columns in self.panels.each(c, *c.share(task, tasks, count)):
                self.pack_panel(c, group, column, columns, c[destination] + panel * words)
