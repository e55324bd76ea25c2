"""The readers of Lite's ops for which a row of `ms.table` is not enough, by family. Importing one registers its ops."""

from mstrain.formats.ms import wire
from mstrain.formats.ms.reader.builder import TypedBuilder
from mstrain.formats.ms.reader.expansions import (  # noqa: F401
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


def translate(builder: TypedBuilder, lite: Node) -> None:
    """Append our nodes for `lite`. A fused activation becomes a node of its own."""
    fused = lite.attrs.get("activation_type", "NO_ACTIVATION")
    if fused != "NO_ACTIVATION" and not lite.op.startswith(("Activation", "Conv2DBackprop")):
        if "Pool" in lite.op and fused not in ("RELU", "RELU6"):
            raise ValueError(f"it has a fused {fused}, which Lite would silently drop")
        plain = builder.fresh(f"{lite.outputs[0]}/linear")
        translate(builder, lite.replace(outputs=(plain,), attrs={**lite.attrs, "activation_type": "NO_ACTIVATION"}))
        fields = wire.defaults("Activation") | {"activation_type": fused}
        translate(builder, Node("Activation", (plain,), lite.outputs, fields, f"{lite.name}/activation"))
    elif lite.op in EXPANSIONS:
        builder.node_output = lite.outputs[0]
        EXPANSIONS[lite.op](builder, lite)
    else:
        builder.append(counterpart(builder, lite))
