"""From a PyTorch module to a `ModelFile`."""

import dataclasses
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence, Set
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import nn

from mstrain import checks
from mstrain.errors import ModelError, refuse
from mstrain.formats import onnx
from mstrain.formats.model_file import ModelFile
from mstrain.formats.torch import custom_functions, exporter, modes, sizes
from mstrain.formats.torch.autograd import gradient_hooks, parameters_reached
from mstrain.formats.torch.interface import Interface
from mstrain.formats.torch.reference import Reference
from mstrain.formats.torch.runs import Runner
from mstrain.formats.torch.tidying import tidied
from mstrain.graph import Graph
from mstrain.passes.analysis.roles import Role, TensorRole


def read_with_reference(
    module: nn.Module, examples: Sequence[Any], outputs: Sequence[str] | None = None
) -> tuple[ModelFile, Reference]:
    """Trace `module(*examples)`, and leave the module as it was.

    Args:
        outputs: The names of the outputs to keep, if not all.

    Returns:
        The model, and some of the module's results to compare it with.

    Raises:
        ModelError: If the module cannot be traced, or would train in a way that a graph cannot.
    """
    checks.instance("module", module, nn.Module, "a torch.nn.Module")
    module = getattr(module, "_orig_mod", module)  # What torch.compile has wrapped.
    refuse("the module cannot be taken over", _obstacles(module))
    with exporter.quiet(), torch.inference_mode(False):
        runner, flags = Runner(module, Interface(module, examples)), modes.training_flags(module)
        with custom_functions.decomposed(runner, modes.without_norms(flags)):
            settled = modes.settle_modes(runner, flags)
            output_names = runner.interface.keep(list(runner.run(runner.interface.examples)), outputs)
            free = sizes.free_sizes(runner)
            reached = parameters_reached(runner, sizes.traced_inputs(runner, free))
            model, verdict = _exported(runner, free)
            reference = Reference(runner, free, verdict.dynamic)
    first_names = _first_names(module)
    exporter.rename(model, runner.interface.names, output_names, first_names, runner.parameters)
    exporter.declare_sizes(model, runner.interface.examples, verdict.dynamic)
    roles = _roles(module, reached, settled.moving, model)
    file = _read_onnx(model, roles)
    graph = tidied(file.graph, roles)
    floats = (name for name, tensor in graph.tensors.items() if tensor.dtype.kind == "f")
    roles = {name: roles.get(name, TensorRole(Role.CONSTANT, "made in forward")) for name in floats}
    aliases = {first: name for name, first in first_names.items() if name != first and first in roles}
    for note in _notes(settled, verdict):
        warnings.warn(note, stacklevel=3)
    return dataclasses.replace(file, graph=graph, roles=roles, aliases=aliases, keeps_layers=True), reference


def _exported(runner: Runner, free: Sequence[sizes.FreeSize]) -> tuple[ir.Model, sizes.Verdict]:
    """The module as ONNX, with as many of the `free` sizes as a trace can follow."""
    inputs = sizes.traced_inputs(runner, free)
    try:
        model, program = exporter.to_onnx(exporter.trace(runner, inputs, free))
    except ModelError:
        if not free:
            raise
        # Some code traces only with fixed sizes. Fix all but the batch first, and then the batch too.
        batch = [size for size in free if size.name == sizes.BATCH]
        return _exported(runner, batch if len(batch) < len(free) else [])
    verdict = sizes.judge_guards(runner, program, free, inputs)
    # A free size of 1 was traced as 2. If it turns out to be fixed, trace again at the example's size.
    same_inputs = sizes.traced_inputs(runner, verdict.dynamic)
    if [x.shape for x in same_inputs] != [x.shape for x in inputs]:
        return _exported(runner, verdict.dynamic)
    return model, verdict


def _obstacles(module: nn.Module) -> Iterator[str]:
    for name, layer in module.named_modules():
        if isinstance(layer, torch.jit.ScriptModule):
            yield f"{f'layer {name!r}' if name else 'it'} is TorchScript; pass the module that it was made from"
            return
    owners: dict[int, str] = {}
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            yield f"{name!r} has no shape yet; call the module once"
        elif tensor.is_meta:
            yield f"{name!r} is on the meta device, and so has no values"
        elif tensor.is_complex() and tensor.requires_grad:
            yield f"parameter {name!r} is complex"
        elif tensor.requires_grad and tensor.numel() and owners.setdefault(tensor.data_ptr(), name) != name:
            yield f"{name!r} and {owners[tensor.data_ptr()]!r} are two parameters in one memory; make them one, or copy one"
    yield from gradient_hooks(module)


def _first_names(module: nn.Module) -> dict[str, str]:
    """For each name of a parameter or buffer, the one that `named_parameters` or `named_buffers` gives."""
    first: dict[int, str] = {}
    named = (*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False))
    return {name: first.setdefault(id(tensor), name) for name, tensor in named}


def _roles(module: nn.Module, reached: Set[str], moving: Set[str], model: ir.Model) -> dict[str, TensorRole]:
    """The roles of the module's own tensors."""
    roles = {name: TensorRole(Role.CONSTANT, "a buffer") for name, _ in module.named_buffers()}
    for node in model.graph.all_nodes():
        for name in (str(x.name) for x in node.inputs[3:5] if x and node.op_type == "BatchNormalization"):
            if name in moving:
                roles[name] = TensorRole(Role.STATISTIC)
            elif name in roles:
                roles[name] = TensorRole(Role.CONSTANT, "of a BatchNorm in evaluation mode")
    for name, parameter in module.named_parameters():
        if not parameter.requires_grad:
            roles[name] = TensorRole(Role.FROZEN, "requires_grad is False")
        elif name not in reached:
            roles[name] = TensorRole(Role.FROZEN, "no gradient reaches it")
        else:
            roles[name] = TensorRole(Role.WEIGHT)
    return roles


def _read_onnx(model: ir.Model, roles: Mapping[str, TensorRole]) -> ModelFile:
    """Read the model through a file with external data, since a protobuf message holds at most 2 GB."""
    # Given the roles, the reader does not mistake a learnt scalar for a coefficient of GELU or the like.
    stand_ins = Graph((), (), (), dict.fromkeys(model.graph.initializers, np.empty(0)))
    model.metadata_props.update(ModelFile(stand_ins, (), roles=roles).facts())
    with tempfile.TemporaryDirectory(prefix="mstrain-") as folder:
        path = Path(folder, "module.onnx")
        ir.save(model, path, external_data="weights")
        file = onnx.read(path.read_bytes(), path.parent)
        # The tensors are views of a mapped file that is about to go.
        copies = {name: np.array(tensor) for name, tensor in file.graph.tensors.items()}
        file = dataclasses.replace(file, graph=file.graph.replace(tensors=copies))
    return file


def _notes(settled: modes.Modes, verdict: sizes.Verdict) -> Iterator[str]:
    if settled.left_out:
        yield (
            f"In training mode, {', '.join(settled.left_out)} computes something else than in evaluation mode, such as "
            "masked frames, skipped layers or more outputs. The model trains without that, and without dropout in that "
            "layer's own forward. To accept this, call train() on the module and then set that layer's `training` to False."
        )
    for name, size in verdict.untried.items():
        yield f"The module may take another course where the size {name!r} reaches {size}. The model does not follow it."
