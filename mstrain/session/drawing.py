"""A model as Graphviz text."""

from pathlib import Path

from mstrain import files
from mstrain.files import PathLike
from mstrain.graph import Graph
from mstrain.graph.draw import to_dot
from mstrain.ops import OPS
from mstrain.session.network.core import Network


def draw(graph: Graph, path: PathLike) -> None:
    files.write_bytes(path, to_dot(graph, {name: op.defaults for name, op in OPS.items()}).encode())


def draw_passes(network: Network, path: PathLike) -> None:
    """Write one drawing after each pass that prepares a prediction, beside `path`."""
    from mstrain.session.programs.lowering import lower

    path, drawn = Path(path), []

    def observe(name: str, graph: Graph) -> None:
        drawn.append(name)
        draw(graph, path.with_stem(f"{path.stem}-{len(drawn):02}-{name}"))

    shapes = [tuple(spec.shape) for spec in network.example().inputs]
    lower(network.spec(tuple(shapes)), observe)  # type: ignore[arg-type]
