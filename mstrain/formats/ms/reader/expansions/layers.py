"""Dropout, convolutions, pools, products, normalisations and resizing."""

import math

import numpy as np

from mstrain.formats.ms.conventions import MOST_POOL_PADS
from mstrain.formats.ms.reader.builder import Reading
from mstrain.formats.ms.reader.expansions.registry import counterpart, finish, reads
from mstrain.graph import RANDOM_KEY, Node
from mstrain.graph.enums import Layout, Reduction


@reads("Dropout")
def _dropout(r: Reading, lite: Node) -> None:
    node = counterpart(r, lite)
    if not 0 <= node.attrs["rate"] <= 1:
        raise ValueError(f"keep_prob: expected a number from 0 to 1, got {lite.attrs['keep_prob']}")
    if r.training:
        attrs = {**node.attrs, "stream": len(r.readers(RANDOM_KEY))}
        node = Node("DropoutTraining", (lite.inputs[0], RANDOM_KEY), lite.outputs, attrs, lite.name)
    r.append(node)


@reads("Conv2DFusion", "Conv2dTransposeFusion")
def _conv(r: Reading, lite: Node) -> None:
    shape = r.sizes(lite.inputs[1])
    if len(shape) != 4 or lite.attrs["kernel_size"] not in ((), shape[1:3]):
        raise ValueError(f"its kernel_size {lite.attrs['kernel_size'][:8]} does not match its weight of shape {shape}")
    node = counterpart(r, lite, groups=lite.attrs["group"] or shape[0])
    if node.op == "ConvTranspose" and lite.attrs["pad_mode"] == "SAME":
        axes = zip(
            shape[1:3],
            *(node.attrs[key] or (one, one) for key, one in (("strides", 1), ("dilations", 1), ("output_pads", 0))),
        )
        excess = [((size - 1) * dilation + 1 - stride, extra) for size, stride, dilation, extra in axes]
        pads = tuple((before := int((cells - extra) / 2), cells - before) for cells, extra in excess)
        node = node.replace(attrs={**node.attrs, "pads": pads})
    r.append(node)


@reads("MaxPoolFusion", "AvgPoolFusion")
def _pool(r: Reading, lite: Node) -> None:
    x = lite.inputs[0]
    if len(r.shape(x)) != 4:
        raise ValueError(f"expected an image of rank 4, got shape {r.shape(x)}")
    if lite.attrs["global"]:
        kind = Reduction.MAX if lite.op == "MaxPoolFusion" else Reduction.MEAN
        return finish(r, lite, "Reduce", x, kind=kind, axes=(1, 2), keepdims=True)
    node = counterpart(r, lite)
    if not isinstance(node.attrs["pads"], str):
        if max(lite.attrs["pad"], default=0) > MOST_POOL_PADS:
            raise ValueError(f"its pads {lite.attrs['pad']} are past Lite's limit of {MOST_POOL_PADS}")
        # Lite gives one result even where the window is larger than the input. A dynamic size is refused there.
        axes = zip(node.attrs["pads"], node.attrs["window"], r.shape(x)[1:3], strict=True)
        pads = tuple(
            (before, max(after, window - size - before) if isinstance(size, int) else after)
            for (before, after), window, size in axes
        )
        node = node.replace(attrs={**node.attrs, "pads": pads})
    r.append(node)


@reads("FullConnection")
def _full_connection(r: Reading, lite: Node) -> None:
    x, w, *bias = lite.inputs
    if lite.attrs["use_axis"]:
        leading = (0,) * (lite.attrs["axis"] % len(r.shape(x)))
        shape = (*leading, r.shape(w)[1])
    else:
        shape = (-1, r.shape(w)[1])
    if len(shape) != len(r.shape(x)) or r.shape(x)[-1] != shape[-1]:
        x = r.add("Reshape", x, shape=shape, copy_zeros=True)
    finish(r, lite, "MatMul", x, w, *bias, transpose_b=True)


@reads("FusedBatchNorm")
def _fused_batch_norm(r: Reading, lite: Node) -> None:
    node = counterpart(r, lite)
    x, scale, offset, *statistics = node.inputs
    if r.training and lite.attrs["mode"]:
        # A layer that runs twice in a step moves its statistics twice.
        current = [r.updates.pop(name, name) for name in statistics]
        moved = [r.fresh(f"{name}/next") for name in statistics]
        outputs = (lite.outputs[0], lite.output(3), lite.output(4), *moved)
        attrs = {**node.attrs, "unbiased": len(r.shape(x)) != 2}
        r.append(Node("BatchNormTraining", (x, scale, offset, *current), outputs, attrs, lite.name))
        for name, value in zip(statistics, moved):
            r.update(name, value)
        statistics = []
    else:
        # The converter copies another framework's momentum, which weights the old value, as it is.
        r.append(counterpart(r, lite, momentum=1 - lite.attrs["momentum"]) if r.foreign else node)
    for output, value in zip(lite.outputs[1:], (scale, offset, *statistics)):
        r.add("Identity", value, output=output)


@reads("BatchNorm")
def _batch_norm(r: Reading, lite: Node) -> None:
    x, mean, var = lite.inputs
    finish(r, lite, "BatchNorm", x, "", "", mean, var, epsilon=lite.attrs["epsilon"])


@reads("LayerNormFusion")
def _layer_norm(r: Reading, lite: Node) -> None:
    x, *parameters = lite.inputs
    shape = r.shape(x)[lite.attrs["begin_params_axis"] :]
    parameters = [
        r.reshaped(name, shape)
        if r.types[name].size == math.prod(shape) and len(r.shape(name)) == 1 and len(shape) < len(r.shape(x))
        else name
        for name in parameters
    ]
    r.append(counterpart(r, lite.replace(inputs=(x, *parameters))))


@reads("InstanceNorm")
def _instance_norm(r: Reading, lite: Node) -> None:
    """This op goes by its input's label, which a Transpose before it sets. The channel count settles most cases."""
    x, scale, offset = lite.inputs
    shape, channels, before = r.shape(x), r.types[scale].size, r.producers.get(x)
    first = shape[1] == channels
    if first and shape[-1] == channels and len(shape) == 4:
        if before and before.op == "Transpose":
            first = before.attrs["perm"] == (0, 3, 1, 2)
        else:
            first = r.records.get(x, {}).get("format") == "NCHW"
    layout = Layout.CHANNELS_FIRST if first else Layout.CHANNELS_LAST
    finish(r, lite, "GroupNorm", x, scale, offset, epsilon=lite.attrs["epsilon"], layout=layout)


@reads("GroupNormFusion")
def _group_norm(r: Reading, lite: Node) -> None:
    attrs = {"groups": lite.attrs["num_groups"], "epsilon": lite.attrs["epsilon"], "layout": Layout.CHANNELS_FIRST}
    finish(r, lite, "GroupNorm", *lite.inputs, **attrs)


@reads("L2NormalizeFusion")
def _l2_normalize(r: Reading, lite: Node) -> None:
    x = lite.inputs[0]
    total = r.add("Reduce", r.add("Square", x), kind=Reduction.SUM, axes=lite.attrs["axis"], keepdims=True)
    floor = r.scalar(max(lite.attrs["epsilon"], 1e-6))
    finish(r, lite, "Mul", x, r.add("Rsqrt", r.add("Maximum", total, floor)))


@reads("LRN")
def _local_response_norm(r: Reading, lite: Node) -> None:
    size = 2 * lite.attrs["depth_radius"] + 1
    attrs = {"size": size, "alpha": lite.attrs["alpha"] * size, "beta": lite.attrs["beta"], "bias": lite.attrs["bias"]}
    finish(r, lite, "LRN", lite.inputs[0], **attrs)


@reads("Resize")
def _resize(r: Reading, lite: Node) -> None:
    """Input 1 holds two sizes, or sizes or scales for all four axes."""
    x, target = lite.inputs[0], lite.input(1)
    if len(r.shape(x)) != 4 or lite.attrs["preserve_aspect_ratio"]:
        raise ValueError("it is supported for images of rank 4, without preserve_aspect_ratio")
    target = target or r.ints([lite.attrs["new_height"], lite.attrs["new_width"]])
    if r.types[target].size == 4:
        target = r.folded("Gather", r.folded("Reshape", target, shape=(4,)), r.ints([1, 2]))
    if r.types[target].is_float:
        lengths = r.add("Cast", r.add("Gather", r.add("Shape", x), r.ints([1, 2])), dtype=np.dtype(np.float32))
        target = r.add("Cast", r.add("Mul", lengths, target), dtype=np.dtype(np.int32))
    r.append(counterpart(r, lite.replace(inputs=(x, target))))
