"""Elementwise ops, activations and reductions."""

import math

from mstrain.formats.ms.reader.builder import TypedBuilder
from mstrain.formats.ms.reader.expansions.registry import affine, counterpart, reads
from mstrain.graph import Node, narrow_dtype
from mstrain.graph.enums import Activation


@reads("Depend", "QuantDTypeCast", "DynamicQuant")
def _same_value(builder: TypedBuilder, lite: Node) -> None:
    """Quantised values stay floats. The reader rounds those whose tensor has a fixed scale."""
    builder.result("Identity", lite.inputs[0])


@reads("Cast")
def _cast(builder: TypedBuilder, lite: Node) -> None:
    node = counterpart(builder, lite)
    if narrow_dtype(node.attrs["dtype"]) == builder.dtype(lite.inputs[0]):
        builder.result("Identity", lite.inputs[0])
    else:
        builder.append(node)


@reads("Activation")
def _activation(builder: TypedBuilder, lite: Node) -> None:
    x, kind = lite.inputs[0], lite.attrs["activation_type"]
    if kind == "HARD_TANH":
        builder.result("Clip", x, builder.scalar(lite.attrs["min_val"]), builder.scalar(lite.attrs["max_val"]))
    elif kind == "FAST_GELU":
        builder.result("Mul", x, builder.add("Activation", affine(builder, x, 1.702, 0), kind=Activation.SIGMOID))
    elif kind == "SOFTSIGN":
        builder.result("Activation", x, kind=Activation.SOFTSIGN)
    elif kind in ("ABS", "SIGN"):
        builder.result(kind.title(), x)
    else:
        builder.append(counterpart(builder, lite))


@reads("Clip")
def _clip(builder: TypedBuilder, lite: Node) -> None:
    x = lite.inputs[0]
    low = lite.input(1) or builder.folded("Cast", lite.attrs["min"], dtype=builder.dtype(x))
    high = lite.input(2) or builder.folded("Cast", lite.attrs["max"], dtype=builder.dtype(x))
    builder.result("Clip", x, low, high)


@reads("ExpFusion")
def _exp(builder: TypedBuilder, lite: Node) -> None:
    rate = 1 if lite.attrs["base"] == -1 else math.log(lite.attrs["base"])
    builder.result("Exp", affine(builder, lite.inputs[0], rate * lite.attrs["scale"], rate * lite.attrs["shift"]))


@reads("PowFusion")
def _pow(builder: TypedBuilder, lite: Node) -> None:
    builder.result("Pow", affine(builder, lite.inputs[0], lite.attrs["scale"], lite.attrs["shift"]), lite.inputs[1])


@reads("FloorDiv")
def _floor_div(builder: TypedBuilder, lite: Node) -> None:
    """Lite's integer form rounds toward zero."""
    builder.result("FloorDiv" if builder.types[lite.inputs[0]].is_float else "Div", *lite.inputs)


@reads("SquaredDifference")
def _squared_difference(builder: TypedBuilder, lite: Node) -> None:
    builder.result("Square", builder.add("Sub", *lite.inputs))


@reads("Eltwise")
def _eltwise(builder: TypedBuilder, lite: Node) -> None:
    op, result = {"PROD": "Mul", "SUM": "Add", "MAXIMUM": "Maximum"}[lite.attrs["mode"]], lite.inputs[0]
    for term in lite.inputs[1:-1]:
        result = builder.add(op, result, term)
    builder.result(op, result, lite.inputs[1:][-1])


@reads("ScaleFusion")
def _scale(builder: TypedBuilder, lite: Node) -> None:
    """The scale and the offset begin at `axis`."""
    x, *parameters = lite.inputs
    rank, own = builder.rank(x), builder.rank(parameters[0])
    trailing = tuple(range(own, rank - lite.attrs["axis"] % rank))
    parameters[1:] = [builder.reshaped(name, builder.shape(parameters[0])) for name in parameters[1:]]
    scale, *offset = (builder.add("Unsqueeze", name, axes=trailing) if trailing else name for name in parameters)
    if offset:
        builder.result("Add", builder.add("Mul", x, scale), offset[0])
    else:
        builder.result("Mul", x, scale)


@reads("PReLUFusion")
def _prelu(builder: TypedBuilder, lite: Node) -> None:
    """The slopes belong to the last axis, whatever their own shape says."""
    x, slope = lite.inputs
    builder.result("PRelu", x, builder.reshaped(slope, (builder.types[slope].size,)))


@reads("GLU")
def _glu(builder: TypedBuilder, lite: Node) -> None:
    values, gates = builder.add_many("Split", 2, lite.inputs[0], axis=lite.attrs["axis"], count=2)
    builder.result("Mul", values, builder.add("Activation", gates, kind=Activation.SIGMOID))


@reads("ReduceFusion")
def _reduce(builder: TypedBuilder, lite: Node) -> None:
    x, mode, coefficient = lite.inputs[0], lite.attrs["mode"], 1.0
    axes = lite.inputs[1:2]
    if lite.attrs["reduce_to_end"]:
        axes = (builder.ints(range(builder.rank(x))[builder.numbers(lite.inputs[1])[0] :]),)
        coefficient = lite.attrs["coeff"] or 1.0
    if mode in ("ReduceSumSquare", "ReduceL2", "ReduceASum"):
        x = builder.add("Abs" if mode == "ReduceASum" else "Square", x)
        lite = lite.replace(attrs={**lite.attrs, "mode": "ReduceSum"})
    node = counterpart(builder, lite.replace(inputs=(x, *axes)))
    if mode != "ReduceL2" and coefficient == 1:
        return builder.append(node)
    total = builder.add("Reduce", x, **node.attrs)
    total = builder.add("Sqrt", total) if mode == "ReduceL2" else total
    builder.result("Identity", affine(builder, total, coefficient, 0))


@reads("ArgMaxFusion", "ArgMinFusion")
def _arg_extreme(builder: TypedBuilder, lite: Node) -> None:
    """With two outputs it gives indices and values; with `out_max_value`, values alone."""
    x, axis, count, largest = lite.inputs[0], lite.attrs["axis"], max(lite.attrs["top_k"], 1), lite.op == "ArgMaxFusion"
    if count == 1 and len(lite.outputs) == 1 and not lite.attrs["out_max_value"]:
        return builder.append(counterpart(builder, lite.replace(attrs={**lite.attrs, "top_k": 1})))
    values, indices = builder.add_many("TopK", 2, x, count=count, axis=axis, largest=largest)
    results = (values,) if lite.attrs["out_max_value"] and len(lite.outputs) == 1 else (indices, values)
    for output, value in zip(lite.outputs, results):
        if count == 1 and not lite.attrs["keep_dims"]:
            builder.add("Squeeze", value, output=output, axes=(axis,))
        else:
            builder.add("Identity", value, output=output)
