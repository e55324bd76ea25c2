"""Op definitions by family, and the function that evaluates a graph."""

import importlib
import pkgutil

from mstrain.ops.evaluate import evaluate, run
from mstrain.ops.registry import OPS, Op, attributes, op

__all__ = ["OPS", "Op", "attributes", "evaluate", "op", "run"]

# Importing a family registers its ops. The fusion pass imports those that kernels serve.
for _family in pkgutil.iter_modules(__path__):
    if not _family.ispkg:
        importlib.import_module(f"{__name__}.{_family.name}")
