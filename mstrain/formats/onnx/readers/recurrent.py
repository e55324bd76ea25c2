"""RNN, GRU and LSTM."""

from typing import Any

from mstrain import checks
from mstrain.formats.onnx import names
from mstrain.formats.onnx.hints import Hint
from mstrain.formats.onnx.registry import Floats, Texts, reader
from mstrain.formats.onnx.site import Site
from mstrain.ops.recurrent import Direction, Gates


def _gates(activations: Texts, alphas: Floats, betas: Floats) -> Gates:
    """Each activation takes the next alpha and beta if it has a use for them."""
    given, gates = (list(alphas), list(betas)), []
    for name in activations:
        form = names.GATES[checks.choice("activations", name, names.GATES)]
        values = [supply.pop(0) if supply else default for (_, default), supply in zip(form.parameters, given)]
        alpha, beta = (*values, 0.0, 0.0)[:2]
        gates.append((form.kind, alpha, beta))
    return tuple(gates)


@reader("RNN", "GRU", "LSTM")
def recurrent(
    builder: Site, x: str, w: str, r: str, bias: str = "", lengths: str = "", h: str = "", c: str = "",
    peepholes: str = "", *,
    activations: Texts = (), activation_alpha: Floats = (), activation_beta: Floats = (), clip: float | None = None,
    direction: str = "forward", hidden_size: int = 0, layout: int = 0, linear_before_reset: int = 0, input_forget: int = 0,
) -> Texts:  # fmt: skip
    op = builder.op_type if builder.op_type in ("RNN", "GRU") else "LSTM"
    if hidden_size and r in builder.model.stored and builder.model.stored[r].shape[-1:] != (hidden_size,):
        raise ValueError(f"hidden_size: expected the last size of {builder.model.stored[r].shape}, got {hidden_size}")
    attrs: dict[str, Any] = {"direction": checks.member("direction", direction, Direction)}
    if op == "RNN" and attrs["direction"] != Direction.BIDIRECTIONAL:
        activations = activations[:1]  # The schema's own default names two.
    optional = {
        "activations": _gates(activations, activation_alpha, activation_beta),
        "clip": clip,
        "linear_before_reset": bool(linear_before_reset),
        "input_forget": bool(input_forget),
    }
    attrs |= {key: value for key, value in optional.items() if value}

    def swapped(name: str) -> str:
        return builder.add("Transpose", name, perm=(1, 0, 2)) if layout and name else name

    dtype = builder.dtype(x)
    hints = [Hint(dtype, 4), *[Hint(dtype, 3)] * (2 if op == "LSTM" else 1)]
    inputs = swapped(x), w, r, bias, lengths, swapped(h), swapped(c), peepholes
    y, *states = builder.add_many(op, len(hints), *inputs, hints=hints, **attrs)
    return builder.add("Transpose", y, perm=(2, 0, 1, 3)) if layout else y, *map(swapped, states)
