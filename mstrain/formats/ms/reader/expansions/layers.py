"""Dropout, convolutions, pools, products, normalisations and resizing."""

import math

import numpy as np

from mstrain.formats.ms.conventions import MOST_POOL_PADS
from mstrain.formats.ms.reader.builder import TypedBuilder
from mstrain.formats.ms.reader.expansions.registry import counterpart, reads
from mstrain.graph import RANDOM_KEY, Node
from mstrain.graph.enums import Layout, Reduction


@reads("Dropout")
def _dropout(builder: TypedBuilder, lite: Node) -> None:
    node = counterpart(builder, lite)
    if not 0 <= node.attrs["rate"] <= 1:
        raise ValueError(f"keep_prob: expected a number from 0 to 1, got {lite.attrs['keep_prob']}")
    if builder.training:
        attrs = {**node.attrs, "stream": len(builder.readers(RANDOM_KEY))}
        node = Node("DropoutTraining", (lite.inputs[0], RANDOM_KEY), lite.outputs, attrs, lite.name)
    builder.append(node)


@reads("Conv2DFusion", "Conv2dTransposeFusion")
def _conv(builder: TypedBuilder, lite: Node) -> None:
    shape = builder.sizes(lite.inputs[1])
    if len(shape) != 4 or lite.attrs["kernel_size"] not in ((), shape[1:3]):
        raise ValueError(f"its kernel_size {lite.attrs['kernel_size'][:8]} does not match its weight of shape {shape}")
    node = counterpart(builder, lite, groups=lite.attrs["group"] or shape[0])
    if node.op == "ConvTranspose" and lite.attrs["pad_mode"] == "SAME":
        strides, dilations = node.attrs["strides"] or (1, 1), node.attrs["dilations"] or (1, 1)
        pads = []
        for size, stride, dilation, extra in zip(shape[1:3], strides, dilations, node.attrs["output_pads"] or (0, 0)):
            total = (size - 1) * dilation + 1 - stride
            before = int((total - extra) / 2)
            pads.append((before, total - before))
        node = node.replace(attrs={**node.attrs, "pads": tuple(pads)})
    builder.append(node)


@reads("MaxPoolFusion", "AvgPoolFusion")
def _pool(builder: TypedBuilder, lite: Node) -> None:
    x = lite.inputs[0]
    if builder.rank(x) != 4:
        raise ValueError(f"expected an image of rank 4, got shape {builder.shape(x)}")
    if lite.attrs["global"]:
        kind = Reduction.MAX if lite.op == "MaxPoolFusion" else Reduction.MEAN
        return builder.result("Reduce", x, kind=kind, axes=(1, 2), keepdims=True)
    node = counterpart(builder, lite)
    if not isinstance(node.attrs["pads"], str):
        if max(lite.attrs["pad"], default=0) > MOST_POOL_PADS:
            raise ValueError(f"its pads {lite.attrs['pad']} are past Lite's limit of {MOST_POOL_PADS}")
        # Lite gives one result even where the window is larger than the input. A dynamic size is refused there.
        axes = zip(node.attrs["pads"], node.attrs["window"], builder.shape(x)[1:3], strict=True)
        pads = tuple(
            (before, max(after, window - size - before) if isinstance(size, int) else after)
            for (before, after), window, size in axes
        )
        node = node.replace(attrs={**node.attrs, "pads": pads})
    builder.append(node)


@reads("FullConnection")
def _full_connection(builder: TypedBuilder, lite: Node) -> None:
    x, w, *bias = lite.inputs
    if lite.attrs["use_axis"]:
        leading = (0,) * (lite.attrs["axis"] % builder.rank(x))
        shape = (*leading, builder.shape(w)[1])
    else:
        shape = (-1, builder.shape(w)[1])
    if len(shape) != builder.rank(x) or builder.shape(x)[-1] != shape[-1]:
        x = builder.add("Reshape", x, shape=shape, copy_zeros=True)
    builder.result("MatMul", x, w, *bias, transpose_b=True)


@reads("FusedBatchNorm")
def _fused_batch_norm(builder: TypedBuilder, lite: Node) -> None:
    node = counterpart(builder, lite)
    x, scale, offset, *statistics = node.inputs
    if builder.training and lite.attrs["mode"]:
        # A layer that runs twice in a step moves its statistics twice.
        current = [builder.updates.pop(name, name) for name in statistics]
        moved = [builder.fresh(f"{name}/next") for name in statistics]
        outputs = (lite.outputs[0], lite.output(3), lite.output(4), *moved)
        attrs = {**node.attrs, "unbiased": builder.rank(x) != 2}
        builder.append(Node("BatchNormTraining", (x, scale, offset, *current), outputs, attrs, lite.name))
        for name, value in zip(statistics, moved):
            builder.update(name, value)
        statistics = []
    else:
        # The converter copies another framework's momentum, which weights the old value, as it is.
        builder.append(counterpart(builder, lite, momentum=1 - lite.attrs["momentum"]) if builder.foreign else node)
    for output, value in zip(lite.outputs[1:], (scale, offset, *statistics)):
        builder.add("Identity", value, output=output)


@reads("BatchNorm")
def _batch_norm(builder: TypedBuilder, lite: Node) -> None:
    x, mean, var = lite.inputs
    builder.result("BatchNorm", x, "", "", mean, var, epsilon=lite.attrs["epsilon"])


@reads("LayerNormFusion")
def _layer_norm(builder: TypedBuilder, lite: Node) -> None:
    x, *parameters = lite.inputs
    shape = builder.shape(x)[lite.attrs["begin_params_axis"] :]
    for position, name in enumerate(parameters):
        if builder.shape(name) == (math.prod(shape),) and len(shape) < builder.rank(x):
            parameters[position] = builder.reshaped(name, shape)
    builder.append(counterpart(builder, lite.replace(inputs=(x, *parameters))))


@reads("InstanceNorm")
def _instance_norm(builder: TypedBuilder, lite: Node) -> None:
    """The layout is where the channel count fits; if both fit, that of the Transpose before it or the tensor's format."""
    x, scale, offset = lite.inputs
    shape, channels, before = builder.shape(x), builder.types[scale].size, builder.producers.get(x)
    first = shape[1] == channels
    if first and shape[-1] == channels and len(shape) == 4:
        if before and before.op == "Transpose":
            first = before.attrs["perm"] == (0, 3, 1, 2)
        else:
            first = builder.records.get(x, {}).get("format") == "NCHW"
    layout = Layout.CHANNELS_FIRST if first else Layout.CHANNELS_LAST
    builder.result("GroupNorm", x, scale, offset, epsilon=lite.attrs["epsilon"], layout=layout)


@reads("GroupNormFusion")
def _group_norm(builder: TypedBuilder, lite: Node) -> None:
    attrs = {"groups": lite.attrs["num_groups"], "epsilon": lite.attrs["epsilon"], "layout": Layout.CHANNELS_FIRST}
    builder.result("GroupNorm", *lite.inputs, **attrs)


@reads("L2NormalizeFusion")
def _l2_normalize(builder: TypedBuilder, lite: Node) -> None:
    x = lite.inputs[0]
    total = builder.add("Reduce", builder.add("Square", x), kind=Reduction.SUM, axes=lite.attrs["axis"], keepdims=True)
    floor = builder.scalar(max(lite.attrs["epsilon"], 1e-6))
    builder.result("Mul", x, builder.add("Rsqrt", builder.add("Maximum", total, floor)))


@reads("LRN")
def _local_response_norm(builder: TypedBuilder, lite: Node) -> None:
    size = 2 * lite.attrs["depth_radius"] + 1
    attrs = {"size": size, "alpha": lite.attrs["alpha"] * size, "beta": lite.attrs["beta"], "bias": lite.attrs["bias"]}
    builder.result("LRN", lite.inputs[0], **attrs)


@reads("Resize")
def _resize(builder: TypedBuilder, lite: Node) -> None:
    """Input 1 holds two sizes, or sizes or scales for all four axes."""
    x, target = lite.inputs[0], lite.input(1)
    if builder.rank(x) != 4 or lite.attrs["preserve_aspect_ratio"]:
        raise ValueError("it is supported for images of rank 4, without preserve_aspect_ratio")
    target = target or builder.ints([lite.attrs["new_height"], lite.attrs["new_width"]])
    if builder.types[target].size == 4:
        target = builder.folded("Gather", builder.folded("Reshape", target, shape=(4,)), [1, 2])
    if builder.types[target].is_float:
        lengths = builder.add("Gather", builder.add("Shape", x), [1, 2])
        lengths = builder.add("Cast", lengths, dtype=np.dtype(np.float32))
        target = builder.add("Cast", builder.add("Mul", lengths, target), dtype=np.dtype(np.int32))
    builder.append(counterpart(builder, lite.replace(inputs=(x, target))))
