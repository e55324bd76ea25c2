"""PyTorch's two exporters, to a traced program and from that to ONNX, and the names that the module has for things."""

import ast
import io
import logging
import traceback
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path

import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from mstrain.errors import ModelError
from mstrain.formats.torch import operators
from mstrain.formats.torch.runs import Runner
from mstrain.formats.torch.sizes import FreeSize
from mstrain.graph import Builder

_PREFIX = "module."


@contextmanager
def quiet() -> Iterator[None]:
    """The exporters warn and log about their internals, and print whole graphs when they fail."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)


class _Flat(nn.Module):
    """The module with a flat list of inputs and of outputs."""

    def __init__(self, runner: Runner) -> None:
        super().__init__()
        self.module, self.call = runner.module, lambda inputs: runner.call(inputs)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        # The module may change its inputs in place.
        return tuple(self.call([x.clone() for x in inputs]).values())


def trace(runner: Runner, inputs: Sequence[Tensor], free: Sequence[FreeSize]) -> ExportedProgram:
    dynamic: list[dict[int, object]] = [{} for _ in inputs]
    for size in free:
        for position, axis in size.axes:
            dynamic[position][axis] = Dim.AUTO
    try:
        with runner.prepared():
            return torch.export.export(_Flat(runner), tuple(inputs), dynamic_shapes=(tuple(dynamic),), strict=False)
    except GuardOnDataDependentSymNode as error:
        raise ModelError(
            f"the module's course or a shape depends on the data{_place(error)}. Use torch.where for a "
            "branch, and leave steps such as non-maximum suppression out of forward."
        ) from error
    except Exception as error:
        raise ModelError(f"torch.export cannot trace the module{_place(error)}: {_root_cause(error)}") from error


def _place(error: BaseException) -> str:
    """The last line of the module's own code in the traceback."""
    ours = Path(torch.__file__).parent, Path(__file__).parent, Path(logging.__file__).parents[1] / "contextlib.py"
    frames = [
        x for x in traceback.extract_tb(error.__traceback__) if not any(map(Path(x.filename).is_relative_to, ours))
    ]
    return f", at {frames[-1].filename}:{frames[-1].lineno} ({frames[-1].line})" if frames else ""


def _root_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return str(error).strip().split("\n")[0] or type(error).__name__


def to_onnx(program: ExportedProgram) -> tuple[ir.Model, ExportedProgram]:
    """The ONNX model, and the program in the ops that it was written from.

    Nothing is optimised, since that would merge, transpose and fold weights.
    """
    try:
        result = torch.onnx.export(
            program,
            opset_version=operators.OPSET,
            dynamo=True,
            optimize=False,
            verbose=False,
            custom_translation_table=operators.TRANSLATIONS,
        )
    except torch.onnx.OnnxExporterError as error:
        raise ModelError(f"PyTorch cannot write the module as ONNX: {_root_cause(error)}") from error
    assert result and result.exported_program
    return result.model, result.exported_program


def rename(
    model: ir.Model,
    inputs: Sequence[str],
    outputs: Sequence[str],
    first_names: Mapping[str, str],
    parameters: Mapping[str, Tensor],
) -> None:
    """Name the inputs and outputs as given, the stored tensors as the module does, and other values after their layers.

    Args:
        first_names: For each name of a tensor, the first one that it has. Tied ones become one tensor.
        parameters: The traced parameters. The exporter treats one that is held in a plain list as a constant.
    """
    graph = model.graph
    stored: dict[str, ir.Value] = {}
    by_memory = {_memory(tensor): name for name, tensor in parameters.items() if tensor.numel()}
    for name in list(graph.initializers):
        value = graph.initializers.pop(name)
        name = by_memory.get(_memory(getattr(value.const_value, "raw", None)), name.removeprefix(_PREFIX))
        first = stored.setdefault(first_names.get(name, name), value)
        if first is not value:
            value.replace_all_uses_with(first, replace_graph_outputs=True)
    # An output may be an input, a stored tensor or another output.
    ends = [
        ir.node("Identity", [value], name=f"node_{name}") for name, value in zip(outputs, graph.outputs, strict=True)
    ]
    graph.extend(ends)
    for position, node in enumerate(ends):
        node.outputs[0].type, node.outputs[0].shape = graph.outputs[position].type, graph.outputs[position].shape
        graph.outputs[position] = node.outputs[0]
    builder = Builder()
    for name, value in stored.items():
        value.name = builder.fresh(name)
        graph.register_initializer(value)
    interface = dict(zip((*graph.inputs, *graph.outputs), map(builder.fresh, (*inputs, *outputs)), strict=True))
    for node in graph:
        layer = _layer_of(node)
        node.name = builder.fresh(f"{layer}/{node.op_type}" if layer else node.op_type)
        for position, value in enumerate(node.outputs):
            value.name = builder.fresh(node.name) if position else node.name
    for value, name in interface.items():
        value.name = name
    for node in (*graph.all_nodes(), *(node for function in model.functions.values() for node in function)):
        node.name = (node.name or "") + node.metadata_props.get(operators.MARK_PROPERTY, "")
        node.metadata_props.clear()


def _memory(tensor: object) -> object:
    return (tensor.data_ptr(), tensor.shape, tensor.stride()) if isinstance(tensor, Tensor) else None


def _layer_of(node: ir.Node) -> str:
    """The exporter notes scopes such as "['', 'module', 'module.head', 'linear']"."""
    scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
    return next((x.removeprefix(_PREFIX) for x in reversed(scopes) if x.startswith(_PREFIX)), "")


def declare_sizes(model: ir.Model, examples: Sequence[Tensor], dynamic: Sequence[FreeSize]) -> None:
    """Give the `dynamic` sizes their names, and every other axis of the inputs the size of the examples."""
    names = {axis: size.name for size in dynamic for axis in size.axes}
    known: dict[object, int | str] = {}
    for position, (value, example) in enumerate(zip(model.graph.inputs, examples)):
        shape = [names.get((position, axis), size) for axis, size in enumerate(example.shape)]
        for old, new in zip(value.shape or (), shape):
            known.setdefault(old, new)
        value.shape = ir.Shape(shape)
    for value in model.graph.outputs:
        if value.shape is not None:
            value.shape = ir.Shape([x if isinstance(x, int) else known.get(x) for x in value.shape])
