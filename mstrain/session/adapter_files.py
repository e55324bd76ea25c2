"""Writing a network's adapters apart from it, and reading them into one."""

import glob
import os
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from mstrain import checks
from mstrain.errors import ModelError
from mstrain.files import PathLike
from mstrain.formats import dispatch
from mstrain.formats.adapter_file import AdapterFile
from mstrain.passes.lora import LoRA, is_tied
from mstrain.session.export import ExportReport
from mstrain.session.network.adaptation import Adaptation, adaptable_layers
from mstrain.session.network.core import Network


def export(path: PathLike, network: Network, changing: Collection[str]) -> ExportReport:
    """Write the adapters, and the whole layers of the other variables that are `changing`."""
    adaptation: Adaptation | None = network.adaptation
    if adaptation is None:
        raise ValueError(
            "export_adapter: the model has no adapters. Compile it with lora=mstrain.LoRA(...) and fit it."
        )
    whole = _whole_layers(network, adaptation, {*changing, *adaptation.loaded_with}.difference(adaptation.shapes))
    values = network.store.read_all((*adaptation.shapes, *whole))
    factors = {}
    for adapter in adaptation.adapters:
        down, up = map(values.pop, adapter.names)
        factors[adaptation.layers[adapter.weight]] = down.reshape(-1, *adapter.upright_shape[1:]), up
    file = AdapterFile(adaptation.lora.rank, float(adaptation.lora.alpha), factors, values)
    try:
        paths = dispatch.write_adapter(file, network.file, path)
    except ModelError as refusal:
        raise ModelError(f"{os.fspath(path)} was not written: {refusal}") from refusal
    return ExportReport(os.fspath(path), sum(map(os.path.getsize, paths)), 0.0, ())


def _whole_layers(network: Network, adaptation: Adaptation, names: Collection[str]) -> list[str]:
    def layer_of(name: str) -> str:
        return network.file.aliases.get(name, name).rpartition(".")[0] or name

    layers = set(map(layer_of, names))
    whole = [name for name in (*network.weights, *network.statistics) if layer_of(name) in layers]
    for name in whole:
        if name in adaptation.layers or is_tied(adaptation.base, name):
            raise ModelError(
                f"export_adapter: the layer {layer_of(name)!r} trains, and is adapted or tied as well, which an "
                "adapter's file cannot hold. Use export, or save_weights with trainable_only=True."
            )
    return whole


class LoadedAdapters(NamedTuple):
    """The adapters of a file, and the checked values to set once the network has them."""

    adaptation: Adaptation
    weights: dict[str, np.ndarray]


def load(path: PathLike, network: Network) -> LoadedAdapters:
    """Check a file against the network, which does not change. Its own `adaptation` is given if the file's is the same."""
    try:
        return _fitted(dispatch.read_adapter(path, network.file), network)
    except ValueError as error:
        raise ModelError(f"{os.fspath(path)}: {error}") from error


def _fitted(file: AdapterFile, network: Network) -> LoadedAdapters:
    if not file.factors:
        raise ModelError("it holds no adapters")
    weight_of = {layer: name for name, layer in adaptable_layers(network).items()}
    if unknown := [layer for layer in file.factors if layer not in weight_of]:
        raise ModelError(
            f"the model has no layer {checks.first_few(map(repr, unknown), 3)} that takes an adapter."
            f"{checks.suggestion(unknown[0], weight_of)}"
        )
    targets = [glob.escape(weight_of[layer]) for layer in file.factors]
    adaptation = Adaptation.plan(network, LoRA(file.rank, file.alpha, targets))
    weights: dict[str, np.ndarray] = {}
    for adapter in adaptation.adapters:
        layer, (outputs, *inputs) = adaptation.layers[adapter.weight], adapter.upright_shape
        down, up = file.factors[layer]
        if (down.shape, up.shape) != (expected := ((file.rank, *inputs), (outputs, file.rank))):
            raise ModelError(f"the adapter of {layer!r}: expected shapes {expected}, got {down.shape, up.shape}")
        weights |= dict(zip(adapter.names, (down.reshape(file.rank, -1), up)))
    weights = {name: np.array(tensor, np.float32) for name, tensor in weights.items()}
    whole = {name: np.array(tensor, np.float32) for name, tensor in file.weights.items()}
    whole = network.checked("weights", whole, {*network.weights, *network.statistics})
    for name, tensor in (weights | whole).items():
        if not np.isfinite(tensor).all():
            raise ModelError(f"{name!r} holds values that are not finite")
    # PEFT also saves the table beneath an adapted output layer, which is no part of what was learnt.
    changed = {name: tensor for name, tensor in whole.items() if not np.array_equal(tensor, network.store.read(name))}
    if tied := [name for name in changed if is_tied(adaptation.base, name)]:
        raise ModelError(f"it replaces one use of {tied[0]!r}, which is tied in this model")
    return LoadedAdapters(adaptation, weights | changed)
