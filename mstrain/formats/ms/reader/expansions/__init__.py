"""Lite's ops that take more than a row of the table to read, by family. Importing a family registers its ops."""

from mstrain.formats.ms import wire
from mstrain.formats.ms.reader.builder import Reading
from mstrain.formats.ms.reader.expansions import (
    arithmetic,
    blocks,
    gradients,
    layers,
    optimizers,
    recurrent,
    shapes,
    slices,
)
from mstrain.formats.ms.reader.expansions.registry import EXPANSIONS, counterpart
from mstrain.graph import Node

__all__ = [
    "EXPANSIONS",
    "arithmetic",
    "blocks",
    "gradients",
    "layers",
    "optimizers",
    "recurrent",
    "shapes",
    "slices",
    "translate",
]


def translate(r: Reading, lite: Node) -> None:
    """Append our nodes for `lite`. A fused activation becomes a node of its own."""
    fused = lite.attrs.get("activation_type", "NO_ACTIVATION")
    if fused != "NO_ACTIVATION" and not lite.op.startswith(("Activation", "Conv2DBackprop")):
        if "Pool" in lite.op and fused not in ("RELU", "RELU6"):
            raise ValueError(f"it has a fused {fused}, which Lite would silently drop")
        plain = r.fresh(f"{lite.outputs[0]}/linear")
        translate(r, lite.replace(outputs=(plain,), attrs={**lite.attrs, "activation_type": "NO_ACTIVATION"}))
        fields = wire.defaults("Activation") | {"activation_type": fused}
        translate(r, Node("Activation", (plain,), lite.outputs, fields, f"{lite.name}/activation"))
    elif lite.op in EXPANSIONS:
        EXPANSIONS[lite.op](r, lite)
    else:
        r.append(counterpart(r, lite))
