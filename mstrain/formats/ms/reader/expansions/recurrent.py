"""LSTM and its gradient ops."""

from typing import cast

from mstrain.formats.ms.reader.builder import TypedBuilder
from mstrain.formats.ms.reader.expansions.gradients import gradient_of
from mstrain.formats.ms.reader.expansions.registry import counterpart, reads
from mstrain.graph import Node
from mstrain.graph.windows import Ints
from mstrain.ops.lite import unpacked_lstm


@reads("LSTM")
def _lstm(builder: TypedBuilder, lite: Node) -> None:
    unsupported = ("zoneout_cell", "zoneout_hidden", "proj_size")
    if any(lite.attrs[key] for key in unsupported) or lite.attrs["num_layers"] > 1 or len(lite.inputs) not in (4, 6):
        raise ValueError("it is supported for one layer, without zoneout or projection")
    if len(lite.inputs) == 6:
        return builder.append(counterpart(builder, lite))
    x, h, _, w = (cast(Ints, builder.shape(name)) for name in lite.inputs)
    if h[0] != 1 + lite.attrs["bidirectional"]:
        raise ValueError(f"its state of shape {h} does not match bidirectional={lite.attrs['bidirectional']}")
    builder.lstm_inputs[lite.outputs[0]] = lite.inputs
    if builder.training:
        builder.append(Node("PackedLSTM", lite.inputs, lite.outputs[:3]))
    else:
        for output, value in zip(lite.outputs, builder.inline(unpacked_lstm(w, x[2], h[2], h[0]), lite.inputs)):
            builder.add("Identity", value, output=output)
    # The gradient is computed from the inputs, so the outputs for saved gates are only placeholders.
    for output in lite.outputs[3:]:
        builder.add("Identity", 0.0, output=output)


@reads("LSTMGrad", "LSTMGradData")
def _lstm_grad(builder: TypedBuilder, lite: Node) -> None:
    if lite.op == "LSTMGrad":
        inputs, incoming = lite.inputs[:4], lite.inputs[7:10]
    else:
        inputs, incoming = builder.lstm_inputs[lite.inputs[0]], lite.inputs[1:4]
    outputs = (*lite.outputs, builder.fresh(f"{lite.name}/weight"))[:4]
    gradient_of(builder, Node("PackedLSTM", inputs, ()), incoming, outputs)


@reads("LSTMGradWeight")
def _lstm_weight_grad(builder: TypedBuilder, lite: Node) -> None:
    """The LSTMGradData that shares its `y` has computed it."""
    inputs = builder.lstm_inputs[lite.inputs[2]]
    gradients = [node for node in builder.readers(inputs[3]) if node.op == "Gradient" and node.inputs[:4] == inputs]
    if len(gradients) != 1:
        raise ValueError(f"expected one LSTMGradData for its LSTM, found {len(gradients)}")
    builder.result("Identity", gradients[0].outputs[3])
