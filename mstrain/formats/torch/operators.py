"""Two PyTorch operators of our own, which reach ONNX whole: a mark, and a recurrent layer."""

from collections.abc import Callable
from typing import Any

import torch
from onnxscript import opset21
from torch import Tensor

from mstrain.passes import marks

OPSET = 21
# Its annotations do not allow the plain numbers and lists that it takes.
onnx_op: Any = opset21
MARK_PROPERTY = "mstrain.mark"

# ONNX's op and attributes, and the place in PyTorch's weights of each of ONNX's gates.
_RECURRENT: dict[str, tuple[str, dict[str, Any], list[int]]] = {
    "lstm": ("LSTM", {}, [0, 3, 1, 2]),
    "gru": ("GRU", {"linear_before_reset": 1}, [1, 0, 2]),
    "rnn_tanh": ("RNN", {}, [0]),
    "rnn_relu": ("RNN", {"activations": ["Relu", "Relu"]}, [0]),
}


@torch.library.custom_op("mstrain::mark", mutates_args=())
def mark(x: Tensor, kind: str, value: float) -> Tensor:
    return x.clone()


@torch.library.custom_op("mstrain::recurrent", mutates_args=())
def recurrent(x: Tensor, states: list[Tensor], weights: list[Tensor], kind: str) -> list[Tensor]:
    """One layer over [time, batch, features], in one or both directions. Gives its output and last states."""
    directions = len(states[0])
    start = states if kind == "lstm" else states[0]
    has_bias = len(weights) == 4 * directions
    results = getattr(torch, kind)(x, start, weights, has_bias, 1, 0.0, False, directions == 2, False)
    return [result.contiguous() for result in results]


@mark.register_fake
def _mark_type(x: Tensor, kind: str, value: float) -> Tensor:
    return torch.empty_like(x)


@recurrent.register_fake
def _recurrent_types(x: Tensor, states: list[Tensor], weights: list[Tensor], kind: str) -> list[Tensor]:
    directions, _, units = states[0].shape
    return [x.new_empty(*x.shape[:2], directions * units), *(x.new_empty(state.shape) for state in states)]


def _mark_in_onnx(x: Any, kind: str, value: float) -> Any:
    y = onnx_op.Identity(x)
    # The mark of a padding row follows the Gather that it is about.
    node = x.producer() if kind == marks.PADDING_ROW else y.producer()
    node.metadata_props[MARK_PROPERTY] = marks.marked_name("", kind, value)
    return y


def _recurrent_in_onnx(x: Any, states: list[Any], weights: list[Any], kind: str) -> list[Any]:
    op, attrs, order = _RECURRENT[kind]
    directions, _, units = states[0].shape
    count = len(weights) // directions

    def reordered(weight: Any) -> Any:
        gates = [onnx_op.Slice(weight, [gate * units], [(gate + 1) * units], [0]) for gate in order]
        return onnx_op.Unsqueeze(onnx_op.Concat(*gates, axis=0), [0])

    w, r, *biases = (onnx_op.Concat(*map(reordered, weights[part::count]), axis=0) for part in range(count))
    y, *last = getattr(onnx_op, op)(
        *(x, w, r, onnx_op.Concat(*biases, axis=1) if biases else None, None, *states),
        direction="bidirectional" if directions == 2 else "forward",
        hidden_size=units,
        **attrs,
    )
    return [onnx_op.Reshape(onnx_op.Transpose(y, perm=[0, 2, 1, 3]), [0, 0, directions * units]), *last]


def _copy_in_onnx(self: Any, src: Any, non_blocking: bool = False) -> Any:
    """`copy_` without a needless Expand or Cast, which would hide the result of an in-place op from analyses."""
    src = src if src.dtype == self.dtype else onnx_op.Cast(src, to=self.dtype)
    same_shape = src.shape is not None and src.shape == self.shape
    return onnx_op.Identity(src) if same_shape else onnx_op.Expand(src, onnx_op.Shape(self))


def _group_norm_in_onnx(
    input: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, cudnn_enabled: bool = True
) -> Any:
    """One GroupNormalization, which has a kernel. The exporter would write InstanceNormalization and reshapes."""
    channels = onnx_op.Shape(input, start=1, end=2)
    scale = onnx_op.Expand(onnx_op.Constant(value_float=1.0), channels) if weight is None else weight
    offset = onnx_op.Expand(onnx_op.Constant(value_float=0.0), channels) if bias is None else bias
    return onnx_op.GroupNormalization(input, scale, offset, num_groups=num_groups, epsilon=eps)


TRANSLATIONS: dict[Callable, Callable] = {
    torch.ops.mstrain.mark.default: _mark_in_onnx,
    torch.ops.mstrain.recurrent.default: _recurrent_in_onnx,
    torch.ops.aten.copy.default: _copy_in_onnx,
    torch.ops.aten.group_norm.default: _group_norm_in_onnx,
}
