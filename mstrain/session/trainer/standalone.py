"""A spec as kernel programs alone, which run without XLA."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, NoReturn

from mstrain.errors import refuse
from mstrain.graph import Graph
from mstrain.passes.fourier import fourier_as_products
from mstrain.passes.fusion.formulas import fuse_without_xla
from mstrain.passes.fusion.packing import PACK
from mstrain.passes.split import split
from mstrain.session.programs.lowering import lower
from mstrain.session.programs.spec import ProgramSpec
from mstrain.session.programs.standalone import StandaloneProgram, left_to_xla
from mstrain.session.store import Store

NO_KERNEL = "a trainer runs kernels alone, and these nodes have none"


class StandaloneStep:
    """A spec, cut where `Program` cuts it, and once more where the trainer's own steps change a frozen variable.

    Attributes:
        ahead: What depends only on variables that never change. It runs when the trainer is exported.
        preparation: What depends on no input, but on `changing` variables. It runs after those have changed.
        main: The rest, which takes the outputs of both as inputs.
    """

    def __init__(self, spec: ProgramSpec, changing: Collection[str] = ()) -> None:
        self.spec, graph = spec, lower(replace(spec, graph=fourier_as_products(spec.graph, spec.shapes)))
        late = {*graph.input_names, *(graph.variables - spec.frozen), *(graph.results & graph.producers.keys())}
        # A trainer has less memory than time, so it packs weights in each call.
        late.update(node.outputs[0] for node in graph.nodes if node.op == PACK)
        self.ahead, rest = split(graph, late.union(changing))
        preparation, main = split(rest, late)
        self.preparation = _on_kernels(preparation) if preparation.outputs else None
        self.main = _on_kernels(main)

    @property
    def working_bytes(self) -> int:
        """As `Program` counts them."""
        programs = [program for program in (self.preparation, self.main) if program]
        results = sum(self.ahead.types[name].nbytes for name in self.ahead.outputs)
        results += sum(program.output_bytes for program in programs)
        return results + max(program.workspace.nbytes for program in programs)

    def __call__(self, store: Store, inputs: dict[str, Any]) -> NoReturn:
        raise TypeError("a standalone step runs only in the trainer that it is linked into")


def _on_kernels(graph: Graph) -> StandaloneProgram:
    """Raises a `ModelError` that names the nodes without a kernel."""
    if any(left_to_xla(graph)):
        graph, needs = fuse_without_xla(graph)
        reasons = (f"{node}: it needs {needs[node]}" if needs.get(node) else str(node) for node in left_to_xla(graph))
        refuse(NO_KERNEL, reasons)
    return StandaloneProgram.of(graph)
