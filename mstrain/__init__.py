"""Train the model you already ship, on the device that holds the data."""

import importlib
from typing import TYPE_CHECKING, Any

from mstrain.errors import ModelError

if TYPE_CHECKING:
    from mstrain.model import Model
    from mstrain.passes.lora import LoRA

__all__ = ["LoRA", "Model", "ModelError"]

_HOMES = {"Model": "mstrain.model", "LoRA": "mstrain.passes.lora"}
_SUBMODULES = ("callbacks", "coreml", "data", "federated", "metrics")


def __getattr__(name: str) -> Any:
    # Importing JAX takes longer than the command line may take to answer `--help`.
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_SUBMODULES]
