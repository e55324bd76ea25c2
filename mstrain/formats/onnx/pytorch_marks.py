"""What PyTorch's two exporters leave in a file about the module that it came from."""

import re
from collections.abc import Iterator
from functools import cached_property

import onnx

from mstrain.formats.onnx.protos import text
from mstrain.ops import OPS
from mstrain.passes.analysis.roles import Origin
from mstrain.passes.analysis.roles.naming import is_module_path, names_something_learnt

_GRAPH_NAMES = ("main_graph", "torch_jit", "torch-jit-export")
_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_SIGNATURE_LINE = re.compile(r"^\w+: (PARAMETER|BUFFER|CONSTANT_TENSOR) target='([^']*)'", re.MULTILINE)
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
_NAME_SCOPES = "pkg.torch.onnx.name_scopes"
_QUOTED = re.compile(r"'([^']*)'")
# A counter, or the name of the op whose result the exporter has folded.
_ANONYMOUS = re.compile(r"([\w:]+_)?\d+|permute|transpose|t|cat|unsqueeze|view|mul|embedding|expand|repeat")
QUANTIZED_SUFFIX = "_quantized"


def is_anonymous(name: str) -> bool:
    return bool(_ANONYMOUS.fullmatch(name.removesuffix(QUANTIZED_SUFFIX)))


def _property(message: onnx.GraphProto | onnx.NodeProto | onnx.ValueInfoProto, key: str) -> str:
    return next((text(entry.value) for entry in message.metadata_props if entry.key == key), "")


class PyTorchMarks:
    """The marks in one graph. A file from elsewhere has none, and other tools may have removed some."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._graph = graph

    @cached_property
    def signature(self) -> dict[str, bool]:
        """For each tensor that the module held, whether it was a parameter. Only the newer exporter lists them."""
        lines = _SIGNATURE_LINE.findall(_property(self._graph, _SIGNATURE))
        return {target: kind == "PARAMETER" for kind, target in lines}

    @cached_property
    def _folded(self) -> dict[str, list[str]]:
        """The values from which the newer exporter's optimiser computed each tensor that it stored."""
        lists = ((value.name, _property(value, _FOLDED_FROM)) for value in self._graph.value_info if self.signature)
        return {text(name): _QUOTED.findall(sources) for name, sources in lists if sources}

    def sources(self, name: str) -> list[str]:
        """The module's tensors that a stored one is, or was computed from."""
        return [source for source in self._folded.get(name, [name]) if source in self.signature]

    def is_without_parameters(self, name: str) -> bool:
        """Whether the file says that a stored tensor is no parameter, and was computed from none."""
        is_listed = name in self.signature or name in self._folded
        return is_listed and not any(self.signature[source] for source in self.sources(name))

    def origin(self, name: str) -> Origin | None:
        """What an initialiser was in the module."""
        if self.signature:
            return Origin.PARAMETER if any(self.signature[source] for source in self.sources(name)) else None
        if text(self._graph.name) not in _GRAPH_NAMES:
            return None
        if name.startswith("onnx::") or name.isdigit():
            # Releases that did not yet name nodes after modules stored folded literals under such names too.
            return Origin.STATE if self._has_scoped_names else None
        if self._keeps_literals_apart or is_module_path(name):
            return Origin.STATE
        if name.isidentifier() and not is_anonymous(name):
            return Origin.STATE if self._has_scoped_names or names_something_learnt(name) else None
        return None

    @cached_property
    def _has_scoped_names(self) -> bool:
        """Whether the TorchScript exporter named the nodes after their modules, and so literals after their nodes."""
        return any(text(node.name).startswith("/") for node in self._graph.node)

    @cached_property
    def _keeps_literals_apart(self) -> bool:
        """Whether literals are still Constant nodes, as the TorchScript exporter writes them."""
        names = (text(tensor.name) for tensor in self._graph.initializer)
        return (
            (self._has_scoped_names or any(node.op_type == "Constant" for node in self._graph.node))
            and not any(text(node.name).startswith("node_") for node in self._graph.node)
            and not any("Constant" in name or name.startswith(("/", "val_", "_v_", "ortshared_")) for name in names)
        )

    def is_literal(self, name: str) -> bool:
        """Whether the TorchScript exporter wrote a tensor as a Constant node, which it does to no parameter."""
        return self._has_scoped_names and bool(re.fullmatch(r".*/Constant(_\d+)?_output_0", name))

    @cached_property
    def modules(self) -> dict[str, str]:
        """The module of each node, by the node's name."""
        return dict(_modules(self._graph))


def _modules(graph: onnx.GraphProto) -> Iterator[tuple[str, str]]:
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _modules(attribute.g)
        # The newer exporter writes "['', 'body', 'body.0', 'conv2d']", and the older one names the node "/body/body.0/Conv".
        modules = _QUOTED.findall(_property(node, _NAME_SCOPES))[-2:-1]
        if not modules:
            for part in filter(None, text(node.name).split("/")[:-1]):
                if modules and part.startswith(f"{modules[-1]}."):
                    modules.pop()
                modules.append(part)
        yield text(node.name), ".".join(modules)


def slot_name(op: str, position: int) -> str:
    """What a PyTorch layer calls the tensor at that input of a node."""
    if OPS[op].recurrent:
        return {1: "weight_ih", 2: "weight_hh", 3: "bias", 7: "peepholes"}.get(position, "state")
    if op == "BatchNorm" and position > 2:
        return "running_mean" if position == 3 else "running_var"
    return "bias" if position == 2 or op == "Add" else "weight"
