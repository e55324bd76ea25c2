"""MobileNetV3-Small as a JAX function over timm's ImageNet weights, which needs no PyTorch.

Run it to write the model for the command line: `python examples/mobilenet.py mobilenet.onnx`.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import mstrain

REPOSITORY = "timm/mobilenetv3_small_100.lamb_in1k"
STAGES = [
    (1, 2, jax.nn.relu),
    (2, 2, jax.nn.relu),
    (3, 2, jax.nn.hard_swish),
    (2, 1, jax.nn.hard_swish),
    (3, 2, jax.nn.hard_swish),
]
"""For each stage: its blocks, the stride of its first, and its activation."""


def apply(weights, x):
    """ImageNet logits for normalised images [N, 3, height, width]."""

    def by_channel(name):
        return weights[name][:, None, None]

    def conv(x, name, stride=1):
        filters = weights[f"{name}.weight"]
        pads = [(filters.shape[-1] // 2,) * 2] * 2
        y = jax.lax.conv_general_dilated(
            x, filters, (stride, stride), pads, feature_group_count=x.shape[1] // filters.shape[1]
        )
        return y + by_channel(f"{name}.bias") if f"{name}.bias" in weights else y

    def norm(x, name):
        scale = by_channel(f"{name}.weight") * jax.lax.rsqrt(by_channel(f"{name}.running_var") + 1e-5)
        return (x - by_channel(f"{name}.running_mean")) * scale + by_channel(f"{name}.bias")

    def excite(x, name):
        if f"{name}.conv_reduce.weight" not in weights:
            return x
        squeezed = jax.nn.relu(conv(x.mean((2, 3), keepdims=True), f"{name}.conv_reduce"))
        return x * jax.nn.hard_sigmoid(conv(squeezed, f"{name}.conv_expand"))

    def block(x, name, stride, activation):
        if f"{name}.conv_pwl.weight" not in weights:
            y = activation(norm(conv(x, f"{name}.conv_dw", stride), f"{name}.bn1"))
            return norm(conv(excite(y, f"{name}.se"), f"{name}.conv_pw"), f"{name}.bn2")
        y = activation(norm(conv(x, f"{name}.conv_pw"), f"{name}.bn1"))
        y = activation(norm(conv(y, f"{name}.conv_dw", stride), f"{name}.bn2"))
        y = norm(conv(excite(y, f"{name}.se"), f"{name}.conv_pwl"), f"{name}.bn3")
        return x + y if stride == 1 and x.shape[1] == y.shape[1] else y

    x = jax.nn.hard_swish(norm(conv(x, "conv_stem", 2), "bn1"))
    for stage, (blocks, stride, activation) in enumerate(STAGES):
        for number in range(blocks):
            x = block(x, f"blocks.{stage}.{number}", stride if number == 0 else 1, activation)
    x = jax.nn.hard_swish(norm(conv(x, "blocks.5.0.conv"), "blocks.5.0.bn1"))
    x = jax.nn.hard_swish(conv(x.mean((2, 3), keepdims=True), "conv_head"))
    return jnp.squeeze(x, (2, 3)) @ weights["classifier.weight"].T + weights["classifier.bias"]


def load(size=224):
    """The pretrained model, for images of `size` by `size`."""
    weights = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
    weights = {name: values for name, values in weights.items() if values.dtype.kind == "f"}
    return mstrain.Model.from_jax(apply, weights, np.zeros((2, 3, size, size), np.float32))


if __name__ == "__main__":
    load().export(sys.argv[1])
