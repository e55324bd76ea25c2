"""Comparing the finished model with the module, since PyTorch's exporter silently ignores some ops' arguments."""

from collections.abc import Callable, Sequence

import numpy as np

from mstrain.errors import ModelError
from mstrain.formats.model_file import ModelFile
from mstrain.formats.torch import sizes
from mstrain.formats.torch.runs import Runner
from mstrain.passes.draws import always_drawn

_TOLERANCE = 1e-2
"""Far above what rounding does to a deep network, and below what a wrong op does."""
_CHOOSING = ("TopK", "ArgMax", "ArgMin")


class Reference:
    """The module's results for the examples, at another batch size than the traced one if it takes that."""

    def __init__(self, runner: Runner, free: Sequence[sizes.FreeSize], dynamic: Sequence[sizes.FreeSize]) -> None:
        examples = runner.interface.examples
        self._samples = []
        for batch in (size for size in free if size.name == sizes.BATCH):
            inputs = sizes.resized(examples, {batch.axes: 2 if batch.traced == 3 else 3})
            if outputs := sizes.outputs_or_none(runner, inputs):
                self._samples.append((inputs, outputs))
        if not self._samples or not any(size.name == sizes.BATCH for size in dynamic):
            self._samples.append((examples, runner.run(examples)))

    def require_agreement(self, file: ModelFile, run: Callable[[list[np.ndarray]], Sequence[np.ndarray]]) -> None:
        """Refuse a model whose `run` gives other results than the module."""
        # Runtimes break ties differently, and an example of zeros is full of them.
        chooses = any(node.op in _CHOOSING for node in file.graph.nodes)
        drawn = file.graph.descendants(always_drawn(file.graph))
        for inputs, outputs in self._samples:
            try:
                results = run([x.numpy() for x in inputs])
            except ValueError:
                if inputs is self._samples[-1][0]:
                    raise
                continue  # The model has a fixed batch, and says so.
            for (name, tensor), found, value in zip(outputs.items(), results, file.graph.outputs):
                expected = tensor.detach().numpy()
                if found.shape != expected.shape or (not chooses and value not in drawn and _differ(found, expected)):
                    shapes = ", ".join(str(tuple(x.shape)) for x in inputs)
                    raise ModelError(
                        f"the traced model differs from the module in output {name!r}, for inputs of shapes {shapes}. "
                        "Either forward computes with a size as a Python number, as in len(x), or PyTorch's exporter "
                        "translates one of its ops wrongly."
                    )
            return


def _differ(found: np.ndarray, expected: np.ndarray) -> bool:
    finite = np.isfinite(expected)
    if expected.dtype.kind != "f" or not finite.any():
        return False
    return not np.abs(found[finite] - expected[finite]).max() <= _TOLERANCE * np.abs(expected[finite]).max() + 1e-4
