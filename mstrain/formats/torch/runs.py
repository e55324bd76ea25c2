"""Running a user's module in float32 on the CPU, and putting it back as it was."""

import copy
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mstrain.formats.torch.draws import CallSite
from mstrain.formats.torch.interception import Interception
from mstrain.formats.torch.interface import Interface, widened


@contextmanager
def restored(module: nn.Module) -> Iterator[None]:
    """Undo what the block does to the attributes of the module's layers, and to the random generators."""
    saved = [(layer, dict(vars(layer))) for layer in module.modules()]
    generators = random.getstate(), np.random.get_state()
    try:
        for layer, attributes in saved:
            vars(layer).update({key: copy.copy(x) for key, x in attributes.items() if isinstance(x, dict | list | set)})
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        for layer, attributes in saved:
            vars(layer).clear()
            vars(layer).update(attributes)
        random.setstate(generators[0])
        np.random.set_state(generators[1])


class Runner:
    """Calls a module with copies of its tensors. None requires a gradient, and layers that share one share its copy.

    Attributes:
        modes: The `training` flag that each layer gets. One that is not listed is in evaluation mode.
        assumes_finite: As for `Interception`.
        always_drawn: Where the module draws random numbers in evaluation mode, once that is known.
        parameters: The copies, under every name that each has.
    """

    def __init__(self, module: nn.Module, interface: Interface) -> None:
        self.module, self.interface = module, interface
        self.modes: Mapping[nn.Module, bool] = {}
        self.assumes_finite = False
        self.always_drawn: frozenset[CallSite] | None = None
        self._copies = {id(x): nn.Parameter(widened(x), requires_grad=False) for x in module.parameters()}
        self.parameters = {name: self._copies[id(x)] for name, x in module.named_parameters(remove_duplicate=False)}

    @contextmanager
    def prepared(self) -> Iterator[None]:
        """Within the block the module has the copies, fresh buffers, and the `modes`."""
        copies: dict[int, Tensor] = dict(self._copies)

        def own(value: Tensor) -> Tensor:
            if id(value) not in copies:
                copies[id(value)] = widened(value)
            return copies[id(value)]

        with restored(self.module), torch.inference_mode(False), torch.enable_grad():
            for layer in self.module.modules():
                layer.training = self.modes.get(layer, False)
                tables: list[Any] = [vars(layer), *(x for x in vars(layer).values() if isinstance(x, dict | list))]
                for table in tables:
                    for key, value in list(table.items() if isinstance(table, dict) else enumerate(table)):
                        if isinstance(value, Tensor):
                            table[key] = own(value)
            yield

    def interception(self) -> Interception:
        return Interception(assumes_finite=self.assumes_finite, always_drawn=self.always_drawn)

    def call(self, inputs: Sequence[Tensor], interception: Interception | None = None) -> dict[str, Tensor]:
        """The outputs of the module, which must be `prepared`."""
        with interception or self.interception():
            return self.interface.call(self.module, inputs)

    def run(self, inputs: Sequence[Tensor]) -> dict[str, Tensor]:
        with self.prepared():
            return self.call([x.clone() for x in inputs])


def are_close(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors hold the same values, up to rounding."""
    if first.numel() != second.numel():
        return False
    first, second = (torch.nan_to_num(x.detach().flatten().double(), 0.0, 0.0, 0.0) for x in (first, second))
    return not first.numel() or bool((first - second).abs().max() <= 1e-4 * first.abs().max() + 1e-7)
