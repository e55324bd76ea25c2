"""A network's LoRA adapters: adding them, and merging them back."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from mstrain.formats.language.decoder import DecoderConfig
from mstrain.formats.model_file import ModelFile
from mstrain.graph import Builder, Graph
from mstrain.passes.lora import Adapter, LoRA, adaptable, add_adapters, is_tied, plan_adapters, untied, word_layers
from mstrain.session.network.core import Network
from mstrain.session.network.names import matching

_EVERY_LAYER, _WORD_LAYER = "*", "lm_head"


def _base_graph(network: Network) -> Graph:
    return network.adaptation.base if network.adaptation else network.graph


def _word_layers(network: Network) -> set[str]:
    base = _base_graph(network)
    return word_layers(base, [name for name, spec in zip(base.outputs, network.file.outputs) if len(spec.shape) == 3])


def adaptable_layers(network: Network) -> dict[str, str]:
    """By each weight that can take an adapter, the name of its layer."""
    base, aliases = _base_graph(network), network.file.aliases
    weights = adaptable(base, (name for name in network.weights if name in base.tensors and name not in network.head))
    layers = {name: aliases.get(name, name).removesuffix(".weight") for name in weights}
    # A table that is an output layer too is named after the lookup.
    tables = [name for name in _word_layers(network) if name in layers and name not in aliases and is_tied(base, name)]
    return layers | dict.fromkeys(tables[:1], _WORD_LAYER)


@dataclass(frozen=True)
class Adaptation:
    """The adapters that `lora` asks of the graph `base`.

    Attributes:
        layers: The name of each adapted weight's layer.
        loaded_with: The other weights that came from the adapters' file.
    """

    lora: LoRA
    base: Graph
    adapters: tuple[Adapter, ...]
    layers: Mapping[str, str]
    loaded_with: set[str] = field(default_factory=set)

    @classmethod
    def plan(cls, network: Network, lora: LoRA) -> "Adaptation":
        layers = adaptable_layers(network)
        aliases = {name: f"{layer}.weight" for name, layer in layers.items()} | dict(network.file.aliases)
        patterns = [pattern for pattern in lora.targets if pattern != _EVERY_LAYER]
        targets = set(matching("lora targets", patterns, layers, aliases))
        if _EVERY_LAYER in lora.targets:
            usual = layers.keys() - _word_layers(network)
            targets.update(matching("lora targets", [_EVERY_LAYER], usual or layers, aliases))
        return cls.of_layers(network, lora, {name: layer for name, layer in layers.items() if name in targets})

    @classmethod
    def of_layers(cls, network: Network, lora: LoRA, layers: Mapping[str, str]) -> "Adaptation":
        """The network's own, if it has just these adapters."""
        base, current = _base_graph(network), network.adaptation
        adapters = plan_adapters(base, layers, lora.alpha / lora.rank)
        if current and (current.adapters, current.lora.rank) == (adapters, lora.rank):
            return current
        return cls(lora, base, adapters, layers)

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the adapters' own weights."""
        return {
            name: shape
            for adapter in self.adapters
            for name, shape in zip(adapter.names, adapter.shapes(self.lora.rank))
        }

    @property
    def unties(self) -> bool:
        """Whether merging gives a layer a weight of its own."""
        return any(is_tied(self.base, name) for name in self.layers)

    def install(self, network: Network) -> None:
        """Add the adapters to a network that has none."""
        rng = np.random.default_rng(0)
        tensors = {
            name: value for adapter in self.adapters for name, value in adapter.initial(self.lora.rank, rng).items()
        }
        network.store.write(tensors)
        network.weights, network.adaptation = (*network.weights, *tensors), self
        network.use(dataclasses.replace(network.file, graph=add_adapters(self.base, self.adapters, tensors)))

    def merged(self, network: Network) -> tuple[ModelFile, dict[str, np.ndarray]]:
        """The model without adapters, and the weights that take their place. A layer whose weight was tied gets its own."""
        file, base, read = network.file, network.store.describe(self.base), network.store.read
        taken = Builder.extending(base)
        own = {name: taken.fresh(f"{layer}.weight") for name, layer in self.layers.items() if is_tied(base, name)}
        weights = {
            own.get(adapter.weight, adapter.weight): adapter.merged(read(adapter.weight), *map(read, adapter.names))
            for adapter in self.adapters
        }
        architecture = file.architecture
        if own and isinstance(architecture, DecoderConfig):
            architecture = dataclasses.replace(architecture, tied=False)
        file = dataclasses.replace(
            file,
            graph=untied(base, own),
            roles={**file.roles, **{copy: file.roles[name] for name, copy in own.items()}},
            aliases={name: alias for name, alias in file.aliases.items() if name not in own},
            architecture=architecture,
        )
        return file, weights

    def merge(self, network: Network) -> None:
        """Fold the adapters into their weights for good."""
        file, weights = self.merged(network)
        network.store.write(weights)
        network.weights = tuple(dict.fromkeys((*network.weights, *weights)))
        self.remove(network, file)

    def remove(self, network: Network, file: ModelFile | None = None) -> None:
        """Drop the adapters. `file` is the model to go on with, by default the one that they were added to."""
        network.store.remove(self.shapes)
        network.weights = tuple(name for name in network.weights if name not in self.shapes)
        network.adaptation = None
        network.use(file or dataclasses.replace(network.file, graph=self.base))


def adapt(network: Network, adaptation: Adaptation | None, *, merge: bool) -> None:
    """Give the network these adapters, or none. Any others that it has `merge` into their weights, or just go."""
    current = network.adaptation
    if adaptation is current:
        return
    if current:
        (current.merge if merge else current.remove)(network)
    if adaptation and merge and current and current.unties:
        layers = {
            name: layer for name, layer in adaptable_layers(network).items() if layer in adaptation.layers.values()
        }
        adaptation = Adaptation.of_layers(network, adaptation.lora, layers)
    if adaptation:
        adaptation.install(network)
