"""Train the model you already ship, on the device that holds the data."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from mstrain.errors import ModelError
from mstrain.session import forks  # noqa: F401 - must see every fork from now on

if TYPE_CHECKING:
    from mstrain.model import Model
    from mstrain.passes.lora import LoRA
    from mstrain.session.objectives.function import Objective
    from mstrain.session.objectives.options import Loss
    from mstrain.session.optimizers.options import Optimizer

__all__ = ["LoRA", "Loss", "Model", "ModelError", "Objective", "Optimizer"]

# A checkout links to `callbacks` and `metrics` beside this package. Where git cannot make links, it leaves plain files.
if os.path.isfile(os.path.join(__path__[0], "callbacks")):
    __path__.append(os.path.dirname(__path__[0]))

_HOMES = {
    "Model": "mstrain.model",
    "LoRA": "mstrain.passes.lora",
    "Loss": "mstrain.session.objectives.options",
    "Objective": "mstrain.session.objectives.function",
    "Optimizer": "mstrain.session.optimizers.options",
}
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
