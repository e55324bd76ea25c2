"""Running a graph on arrays, traced or concrete."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mstrain.errors import ModelError
from mstrain.graph import Graph, Node, Quantized, Ref, narrow
from mstrain.ops.registry import OPS

jax.tree_util.register_dataclass(Quantized, ("values", "scale", "zero_point", "offset"), meta_fields=("encoding",))


def evaluate(graph: Graph, arguments: Sequence[Any]) -> tuple[Any, ...]:
    """The outputs of `graph`, given its inputs in order."""
    values = run(graph, dict(zip(graph.input_names, arguments, strict=True)))
    return tuple(values[name] for name in graph.outputs)


def run(graph: Graph, given: Mapping[str, Any]) -> dict[str, Any]:
    """Every value of `graph`, given its inputs and any stored values to use instead of its own.

    NumPy arrays are constants: shape arithmetic on them stays in NumPy, even under a trace.
    """
    sources = {**graph.tensors, **given}
    values = {name: value.expand() if isinstance(value, Quantized) else value for name, value in sources.items()}
    for node in graph.nodes:
        with blamed_on(node):
            results = apply(resolved(node, values), [values[name] if name else None for name in node.inputs])
        values.update((name, result) for name, result in zip(node.outputs, results) if name)
    return values


def apply(node: Node, inputs: Sequence[Any]) -> tuple[Any, ...]:
    """The outputs of one node whose attributes are all known."""
    definition = OPS[node.op]
    if not definition.host:
        inputs = [None if value is None else jnp.asarray(value) for value in inputs]
    with np.errstate(all="ignore"):
        results = definition(*inputs, **node.attrs)
    if any(node.outputs[len(results) :]):
        raise ValueError(f"expected at most {len(results)} outputs, got {len(node.outputs)}")
    return tuple(narrow(result) if isinstance(result, np.ndarray | np.generic) else result for result in results)


def resolved(node: Node, values: Mapping[str, Any]) -> Node:
    """`node` with each `Ref` replaced by the contents of the constant that it names."""
    node = partly_resolved(node, values)
    for key, value in node.attrs.items():
        if isinstance(value, Ref):
            raise ValueError(
                f"its {key} ({value.name!r}) depends on the data, but must follow from constants and shapes"
            )
    return node


def partly_resolved(node: Node, values: Mapping[str, Any]) -> Node:
    """Like `resolved`, but a `Ref` stays unless `values` has an array for it."""
    refs = {key: values.get(value.name) for key, value in node.attrs.items() if isinstance(value, Ref)}
    known = {key: _hashable(array.tolist()) for key, array in refs.items() if isinstance(array, np.ndarray)}
    return node.replace(attrs={**node.attrs, **known}) if known else node


def _hashable(value: Any) -> Any:
    return tuple(map(_hashable, value)) if isinstance(value, list) else value


@contextmanager
def blamed_on(node: Node) -> Iterator[None]:
    """Report whatever goes wrong as a `ModelError` that names `node`."""
    try:
        yield
    except Exception as error:
        # JAX refuses impossible shapes and attributes with exceptions of every kind.
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ModelError(f"{node}: {reason}") from error
