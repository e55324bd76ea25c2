"""Elementwise ops, activations and reductions."""

import math

from mstrain.formats.ms.reader.builder import Reading
from mstrain.formats.ms.reader.expansions.registry import affine, counterpart, finish, reads
from mstrain.graph import Node, narrow_dtype
from mstrain.graph.enums import Activation, Reduction


@reads("Depend", "QuantDTypeCast", "DynamicQuant")
def _same_value(r: Reading, lite: Node) -> None:
    """Quantised values stay floats. The reader rounds those whose tensor has a fixed scale."""
    finish(r, lite, "Identity", lite.inputs[0])


@reads("Cast")
def _cast(r: Reading, lite: Node) -> None:
    node = counterpart(r, lite)
    if narrow_dtype(node.attrs["dtype"]) == r.types[lite.inputs[0]].dtype:
        finish(r, lite, "Identity", lite.inputs[0])
    else:
        r.append(node)


@reads("Activation")
def _activation(r: Reading, lite: Node) -> None:
    x, kind = lite.inputs[0], lite.attrs["activation_type"]
    if kind == "HARD_TANH":
        finish(r, lite, "Clip", x, r.scalar(lite.attrs["min_val"]), r.scalar(lite.attrs["max_val"]))
    elif kind == "FAST_GELU":
        finish(r, lite, "Mul", x, r.add("Activation", affine(r, x, 1.702, 0), kind=Activation.SIGMOID))
    elif kind == "SOFTSIGN":
        finish(r, lite, "Activation", x, kind=Activation.SOFTSIGN)
    elif kind in ("ABS", "SIGN"):
        finish(r, lite, kind.title(), x)
    else:
        r.append(counterpart(r, lite))


@reads("Clip")
def _clip(r: Reading, lite: Node) -> None:
    x = lite.inputs[0]
    stored = (lite.input(1), lite.input(2))
    limits = (lite.attrs["min"], lite.attrs["max"])
    bounds = (name or r.folded("Cast", r.scalar(limit), dtype=r.types[x].dtype) for name, limit in zip(stored, limits))
    finish(r, lite, "Clip", x, *bounds)


@reads("ExpFusion")
def _exp(r: Reading, lite: Node) -> None:
    rate = 1 if lite.attrs["base"] == -1 else math.log(lite.attrs["base"])
    finish(r, lite, "Exp", affine(r, lite.inputs[0], rate * lite.attrs["scale"], rate * lite.attrs["shift"]))


@reads("PowFusion")
def _pow(r: Reading, lite: Node) -> None:
    finish(r, lite, "Pow", affine(r, lite.inputs[0], lite.attrs["scale"], lite.attrs["shift"]), lite.inputs[1])


@reads("FloorDiv")
def _floor_div(r: Reading, lite: Node) -> None:
    """Lite's integer form rounds toward zero."""
    finish(r, lite, "FloorDiv" if r.types[lite.inputs[0]].is_float else "Div", *lite.inputs)


@reads("SquaredDifference")
def _squared_difference(r: Reading, lite: Node) -> None:
    finish(r, lite, "Square", r.add("Sub", *lite.inputs))


@reads("Eltwise")
def _eltwise(r: Reading, lite: Node) -> None:
    op, result = {"PROD": "Mul", "SUM": "Add", "MAXIMUM": "Maximum"}[lite.attrs["mode"]], lite.inputs[0]
    for term in lite.inputs[1:-1]:
        result = r.add(op, result, term)
    finish(r, lite, op, result, lite.inputs[1:][-1])


@reads("ScaleFusion")
def _scale(r: Reading, lite: Node) -> None:
    """The scale and the offset begin at `axis`."""
    x, *parameters = lite.inputs
    rank, own = len(r.shape(x)), len(r.shape(parameters[0]))
    trailing = tuple(range(own, rank - lite.attrs["axis"] % rank))
    parameters[1:] = [r.reshaped(name, r.shape(parameters[0])) for name in parameters[1:]]
    scale, *offset = (r.add("Unsqueeze", name, axes=trailing) if trailing else name for name in parameters)
    if offset:
        finish(r, lite, "Add", r.add("Mul", x, scale), offset[0])
    else:
        finish(r, lite, "Mul", x, scale)


@reads("PReLUFusion")
def _prelu(r: Reading, lite: Node) -> None:
    """The slopes belong to the last axis, whatever their own shape says."""
    x, slope = lite.inputs
    finish(r, lite, "PRelu", x, r.reshaped(slope, (r.types[slope].size,)))


@reads("GLU")
def _glu(r: Reading, lite: Node) -> None:
    values, gates = r.add_many("Split", 2, lite.inputs[0], axis=lite.attrs["axis"], count=2)
    finish(r, lite, "Mul", values, r.add("Activation", gates, kind=Activation.SIGMOID))


@reads("ReduceFusion")
def _reduce(r: Reading, lite: Node) -> None:
    x, mode, coefficient = lite.inputs[0], lite.attrs["mode"], 1.0
    axes = lite.inputs[1:2]
    if lite.attrs["reduce_to_end"]:
        axes = (r.ints(range(len(r.shape(x)))[r.numbers(lite.inputs[1])[0] :]),)
        coefficient = lite.attrs["coeff"] or 1.0
    if mode in ("ReduceSumSquare", "ReduceL2", "ReduceASum"):
        x = r.add("Abs" if mode == "ReduceASum" else "Square", x)
        lite = lite.replace(attrs={**lite.attrs, "mode": "ReduceSum"})
    node = counterpart(r, lite.replace(inputs=(x, *axes)))
    if mode != "ReduceL2" and coefficient == 1:
        return r.append(node)
    total = r.add("Reduce", x, **node.attrs)
    finish(r, lite, "Identity", affine(r, r.add("Sqrt", total) if mode == "ReduceL2" else total, coefficient, 0))


@reads("ArgMaxFusion", "ArgMinFusion")
def _arg_extreme(r: Reading, lite: Node) -> None:
    """With two outputs it gives indices and values; with `out_max_value`, values alone."""
    x, axis, count, largest = lite.inputs[0], lite.attrs["axis"], max(lite.attrs["top_k"], 1), lite.op == "ArgMaxFusion"
    if count == 1 and len(lite.outputs) == 1 and not lite.attrs["out_max_value"]:
        return r.append(counterpart(r, lite.replace(attrs={**lite.attrs, "top_k": 1})))
    values, indices = r.add_many("TopK", 2, x, count=count, axis=axis, largest=largest)
    results = (values,) if lite.attrs["out_max_value"] and len(lite.outputs) == 1 else (indices, values)
    for output, value in zip(lite.outputs, results):
        if count == 1 and not lite.attrs["keep_dims"]:
            r.add("Squeeze", value, output=output, axes=(axis,))
        else:
            r.add("Identity", value, output=output)


@reads("All")
def _all(r: Reading, lite: Node) -> None:
    axes = r.attribute(lite.inputs[1]) if lite.input(1) else ()
    finish(r, lite, "Reduce", lite.inputs[0], kind=Reduction.ALL, axes=axes, keepdims=bool(lite.attrs["keep_dims"]))
