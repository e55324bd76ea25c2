"""A network's LoRA adapters: adding them, and merging them back."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mstrain.graph import Graph
from mstrain.passes.lora import Adapter, LoRA, adaptable, add_adapters, plan_adapters
from mstrain.session.network.core import Network
from mstrain.session.network.names import matching


@dataclass(frozen=True)
class Adaptation:
    """The adapters that `lora` asks of the graph `base`."""

    lora: LoRA
    base: Graph
    adapters: tuple[Adapter, ...]

    @classmethod
    def plan(cls, network: Network, lora: LoRA, current: "Adaptation | None") -> "Adaptation":
        base = current.base if current else network.graph
        candidates = adaptable(
            base, (name for name in network.weights if name in base.tensors and name not in network.head)
        )
        targets = matching("lora targets", lora.targets, candidates, network.file.aliases)
        return cls(lora, base, plan_adapters(base, targets, lora.alpha / lora.rank))

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the adapters' own weights."""
        return {
            name: shape
            for adapter in self.adapters
            for name, shape in zip(adapter.names, adapter.shapes(self.lora.rank))
        }

    def install(self, network: Network) -> None:
        rng = np.random.default_rng(0)
        tensors = {
            name: value for adapter in self.adapters for name, value in adapter.initial(self.lora.rank, rng).items()
        }
        network.store.write(tensors)
        network.weights = (*network.weights, *tensors)
        network.use(dataclasses.replace(network.file, graph=add_adapters(self.base, self.adapters, tensors)))

    def merged_weights(self, network: Network) -> dict[str, np.ndarray]:
        read = network.store.read
        return {
            adapter.weight: adapter.merged(read(adapter.weight), *map(read, adapter.names)) for adapter in self.adapters
        }

    def merge(self, network: Network) -> None:
        """Fold the adapters into their weights for good."""
        network.store.write(self.merged_weights(network))
        network.store.remove(self.shapes)
        network.weights = tuple(name for name in network.weights if name not in self.shapes)
        network.use(dataclasses.replace(network.file, graph=self.base))
