"""From a table's rows to a model's input: shape, type and scales."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mstrain import checks
from mstrain.data.labels import is_whole
from mstrain.data.loader import agreed, element_count, example_shape
from mstrain.data.mapping import block_rows
from mstrain.data.pixels import refuse_unscaled_pixels
from mstrain.data.scales import Sample, Scales

_SAMPLED_ROWS = 256


def recorded_table(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """What a model records of the table that it was trained on."""
    return checks.instance("model.metadata['table']", metadata.get("table", {}), dict, "a dict")


@dataclass(frozen=True)
class RowFormat:
    """How a table's rows become one model's input.

    Attributes:
        shape: The shape that a row is given, with the axes in the order that the model was trained with.
        moves_channels: Whether the model now takes that image channels-last, as a .ms export does.
        scales: None without `standardize`, and until `fitted_to` has seen the training rows.
    """

    source: str
    standardize: bool = False
    shape: tuple[int, ...] = (-1,)
    moves_channels: bool = False
    dtype: np.dtype = np.dtype(np.float32)  # noqa: RUF009
    scales: Scales | None = None

    @classmethod
    def for_model(
        cls, source: str, spec: Any, recorded: Mapping[str, Any], width: int, standardize: bool | None
    ) -> "RowFormat":
        """The format of rows of `width` numbers, for the input `spec` of a model with the `recorded` table."""
        declared = example_shape(spec)
        if declared != (None,) and element_count(declared) != width:
            raise ValueError(f"{source}: the model takes {checks.shape_text(declared)} features, got {width} columns")
        shape = tuple(size or width for size in declared)
        if len(shape) == 3 and len(set(shape)) == 1 and shape[0] != 1:
            raise ValueError(
                f"{source}: cannot tell which axis of {checks.shape_text(shape)} holds the channels, "
                "so the columns could not keep their meaning in an export. Give the examples as arrays."
            )
        learnt = tuple(recorded.get("shape", ()))
        moves_channels = len(learnt) == 3 and learnt != shape and (*learnt[1:], learnt[0]) == shape
        standardize = bool(agreed("standardize", standardize, "mean" in recorded if recorded else None))
        takes_floats = np.dtype(spec.dtype).kind == "f"
        if standardize and not takes_floats:
            raise ValueError(f"standardize: input {spec.name!r} takes whole numbers, and scaling would give fractions")
        return cls(
            source,
            standardize,
            learnt if moves_channels else shape,
            moves_channels,
            np.dtype(np.float32 if takes_floats else np.int64),
            Scales.recorded(recorded, width) if "mean" in recorded else None,
        )

    def check(self, rows: np.ndarray, metadata: Mapping[str, Any]) -> None:
        """Refuse numbers that the model cannot have been meant to get."""
        size = block_rows(rows.shape[1])
        if self.dtype.kind == "i" and not all(is_whole(rows[at : at + size]) for at in range(0, len(rows), size)):
            raise ValueError(f"{self.source}: the model's input takes whole numbers, got fractions")
        if not self.standardize:
            refuse_unscaled_pixels(self.source, rows, metadata)

    def fitted_to(self, sample: Sample | None) -> "RowFormat":
        """This format, with any scales that it lacks taken from `sample`."""
        return self if sample is None or self.scales else replace(self, scales=Scales.of(sample))

    def metadata(self) -> dict[str, Any]:
        shape = {"shape": list(self.shape)} if len(self.shape) > 1 else {}
        return shape | (self.scales.metadata() if self.scales else {})

    def finish(self, examples: np.ndarray) -> np.ndarray:
        """The model's input, for examples that are rows or have the input's shape."""
        rows = self._rows(examples)
        if self.scales:
            rows = self.scales.apply(rows)
        elif self.standardize:
            raise ValueError(
                f"standardize: the model records no scales for {self.source}, and only rows that it trains on "
                "may set them. Fit it on a table with standardize=True first, or leave the option out."
            )
        batch = rows.astype(self.dtype).reshape(len(rows), *self.shape)
        return np.moveaxis(batch, 1, -1) if self.moves_channels else batch

    def is_unscaled(self, examples: np.ndarray) -> bool | None:
        """Whether the examples are in the table's own units or scaled already; None unless their values show it."""
        if self.scales is None:
            return None
        return self.scales.is_unscaled(self._rows(examples[:: math.ceil(len(examples) / _SAMPLED_ROWS)]))

    def _rows(self, examples: np.ndarray) -> np.ndarray:
        if self.moves_channels and examples.ndim == 4:
            examples = np.moveaxis(examples, -1, 1)
        return examples.reshape(len(examples), -1)


def scaling_error(source: str, is_unscaled: bool | None, remedy: str) -> ValueError:
    """The error for values that may or may not be standardised. `remedy` is a format string for True or False."""
    finding = {True: "look unscaled", False: "look scaled already", None: "may be scaled already, or not"}[is_unscaled]
    return ValueError(
        f"{source}: the model was trained on standardised columns, and these values {finding}. "
        f"Give {remedy.format(True)} to apply the model's scales, or {remedy.format(False)} if they have been applied."
    )
