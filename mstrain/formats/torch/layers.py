"""PyTorch's layers whose training an export would lose, spelt with marks. Each has the signature of what it replaces."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mstrain.errors import ModelError
from mstrain.formats.torch import operators, symbols
from mstrain.ops.random import Distribution
from mstrain.passes import marks


def stopped(x: Tensor) -> Tensor:
    """`x`, through which no gradient flows."""
    return operators.mark(x, marks.STOP_GRADIENT, 0) if x.is_floating_point() else x


def dropped(x: Tensor, rate: float) -> Tensor:
    return operators.mark(x, marks.DROPOUT, rate) if rate else x


def noise(zeros: Tensor, kind: Distribution) -> Tensor:
    """In training, random numbers in the shape of `zeros`. Otherwise their mean."""
    centred = operators.mark(zeros, marks.NOISES[kind], 0)
    return centred + kind.mean if kind.mean else centred


def random_mask(shape: Sequence[int], share: float) -> Tensor:
    """In training, 1 with the probability `share` and else 0. Otherwise the mean of that."""
    return dropped(torch.ones(shape), 1 - share) * share


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    if not training or not p:
        return input
    return input.copy_(dropped(input, p)) if inplace else dropped(input, p)


def _channel_dropout(rank: int, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Drops whole channels of a batch that has `rank` axes. One with fewer is a single example, unless `rank` is 4."""
    if not training or not p:
        return input
    own_axes = 2 if rank in (4, input.ndim) else 1
    mask = dropped(torch.ones(*input.shape[:own_axes], *[1] * (input.ndim - own_axes)), p)
    return input.mul_(mask) if inplace else input * mask


def _embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    if max_norm is not None or scale_grad_by_freq:
        raise ModelError("an Embedding with max_norm or scale_grad_by_freq cannot be trained")
    rows = F.embedding(input, weight)
    return rows if padding_idx is None else operators.mark(rows, marks.PADDING_ROW, padding_idx % len(weight))


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """A query that may attend to nothing gives zeros, as it does in PyTorch but not in its ONNX."""
    if enable_gqa:
        key, value = (_repeated_heads(x, query.shape[-3]) for x in (key, value))
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.transpose(-1, -2)
    lowest, attends = torch.finfo(scores.dtype).min, None
    if is_causal:
        earlier = torch.arange(key.shape[-2]) <= torch.arange(query.shape[-2])[:, None]
        scores = scores + torch.where(earlier, 0.0, lowest)
    if attn_mask is not None:
        is_bool = attn_mask.dtype == torch.bool
        attends = (attn_mask if is_bool else attn_mask > -math.inf).to(scores.dtype).amax(-1, keepdim=True)
        scores = scores + (torch.where(attn_mask, 0.0, lowest) if is_bool else attn_mask.clamp(min=lowest))
    result = dropped(scores.softmax(-1), dropout_p) @ value
    return result if attends is None else result * attends


def _repeated_heads(x: Tensor, heads: int) -> Tensor:
    *batch, own, length, width = x.shape
    return x.unsqueeze(-3).expand(*batch, own, heads // own, length, width).reshape(*batch, heads, length, width)


def _recurrent(kind: str, x: Tensor, start: Any, weights: Any, *options: Any) -> tuple[Tensor, ...]:
    """A stack of recurrent layers. The exporter would unroll it to a fixed length, and lose its dropout."""
    if not isinstance(weights, list) or not isinstance(options[0], bool):
        raise ModelError("a PackedSequence has a shape that depends on the data; pass the padded batch")
    has_bias, layers, rate, training, bidirectional, batch_first = options
    directions = 2 if bidirectional else 1
    states = list(start) if kind == "lstm" else [start]
    count = len(weights) // layers
    if count != directions * (4 if has_bias else 2):
        raise ModelError("an LSTM with proj_size is not supported")
    x, ends = x.transpose(0, 1) if batch_first else x, []
    for layer in range(layers):
        x = dropped(x, rate) if layer and training else x
        own_states = [state[layer * directions : (layer + 1) * directions] for state in states]
        x, *last = operators.recurrent(x, own_states, weights[layer * count : (layer + 1) * count], kind)
        ends.append(last)
    return x.transpose(0, 1) if batch_first else x, *(torch.cat(parts) for parts in zip(*ends))


def _adaptive_average(pool: Callable, rank: int, input: Tensor, output_size: Any) -> Tensor:
    """Adaptive pooling as products with matrices that follow dynamic sizes. The exporter would fix the windows."""
    sizes = list(output_size) if isinstance(output_size, Sequence) else [output_size] * rank
    is_global = all(isinstance(size, int) and size == 1 for size in sizes)
    if is_global or all(isinstance(size, int) for size in input.shape[-rank:]):
        return pool(input, output_size)
    for axis, count in zip(range(-rank, 0), sizes):
        if count is not None:
            length, windows = input.shape[axis], torch.arange(count)
            cells = torch.arange(length)[:, None]
            inside = (((cells + 1) * count > windows * length) & (cells * count < (windows + 1) * length)).float()
            input = (input.transpose(axis, -1) @ (inside / inside.sum(0))).transpose(axis, -1)
    return input


def normalized_over_batch(x: Tensor, weight: Tensor | None, bias: Tensor | None, epsilon: float) -> Tensor:
    """A BatchNorm that keeps no statistics."""
    axes, shape = [0, *range(2, x.ndim)], (-1, *[1] * (x.ndim - 2))
    centred = x - x.mean(axes, keepdim=True)
    y = centred * (centred.square().mean(axes, keepdim=True) + epsilon).rsqrt()
    y = y if weight is None else y * weight.reshape(shape)
    return y if bias is None else y + bias.reshape(shape)


REPLACEMENTS: dict[Callable, Callable] = {
    F.dropout: _dropout,
    torch.dropout: lambda input, p, train: _dropout(input, p, train),
    F.dropout1d: partial(_channel_dropout, 3),
    F.dropout2d: partial(_channel_dropout, 4),
    F.dropout3d: partial(_channel_dropout, 5),
    F.adaptive_avg_pool1d: partial(_adaptive_average, F.adaptive_avg_pool1d, 1),
    F.adaptive_avg_pool2d: partial(_adaptive_average, F.adaptive_avg_pool2d, 2),
    F.adaptive_avg_pool3d: partial(_adaptive_average, F.adaptive_avg_pool3d, 3),
    F.pad: symbols.pad,
    F.embedding: _embedding,
    F.scaled_dot_product_attention: _attention,
    **{getattr(torch, kind): partial(_recurrent, kind) for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu")},
}
