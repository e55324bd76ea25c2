"""Tracing a function, and naming its weights, inputs and outputs."""

import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mstrain.errors import ModelError, refuse
from mstrain.formats.jaxpr import dims
from mstrain.formats.jaxpr.emitter import UNSUPPORTED
from mstrain.formats.jaxpr.translator import Translator, is_key
from mstrain.formats.model_file import ModelFile
from mstrain.graph import Builder, Graph, Node, TensorSpec, narrow_dtype, validate
from mstrain.passes.analysis.roles import Role, TensorRole, running_statistics
from mstrain.passes.rebatch import BATCH

_ARRAYS = (np.ndarray, np.generic, jax.Array)
_STATISTICS_KEYS = {"batch_stats", "mean", "var"}


def read(apply: Callable[..., Any], params: Any, example_inputs: Sequence[Any]) -> ModelFile:
    """Trace `apply(params, *example_inputs)` with a symbolic batch size, and translate the jaxpr.

    The float arrays in `params` are stored under their paths, joined with "."; its other leaves stay as they are. The
    batch is axis 0 of each input that has as many rows as the first. A function that needs its batch size as a Python
    number is traced at the examples' size, which the graph then declares.

    Raises:
        ModelError: Listing every primitive that has no op.
    """
    if not callable(apply):
        raise TypeError(f"apply: expected a function of (params, *inputs), got {type(apply).__name__}")
    paths, structure = jax.tree_util.tree_flatten_with_path(params)
    stored = {
        position: _path_name(path) or "params" for position, (path, leaf) in enumerate(paths) if _is_weight(path, leaf)
    }
    if repeated := [name for name, count in Counter(stored.values()).items() if count > 1]:
        raise ValueError(f"params: two leaves have the name {repeated[0]!r}")
    builder = Translator(list(stored.values()))
    for position, name in stored.items():
        builder.store(name, np.array(paths[position][1]))
    weights = [
        builder.declare(name, builder.tensors[name].shape, builder.tensors[name].dtype) for name in stored.values()
    ]
    specs = [spec._replace(name=builder.fresh(spec.name)) for spec in _input_specs(apply, example_inputs)]

    def function(*arrays: Any) -> Any:
        given = dict(zip(stored, arrays))
        leaves = [given.get(position, _as_given(leaf)) for position, (_, leaf) in enumerate(paths)]
        inputs = jax.tree.unflatten(jax.tree.structure(list(example_inputs)), arrays[len(stored) :])
        return apply(jax.tree.unflatten(structure, leaves), *inputs)

    dtypes = [jax.dtypes.canonicalize_dtype(np.asarray(paths[position][1]).dtype) for position in stored]
    jaxpr, results = _trace(
        function, [jax.ShapeDtypeStruct(x.shape, dtype) for x, dtype in zip(weights, dtypes)], specs
    )
    inputs = [
        builder.input(spec.name, x.shape, narrow_dtype(x.dtype))
        for spec, x in zip(specs, jaxpr.in_avals[len(stored) :])
    ]
    names = [builder.fresh(name) for name in _output_names(results)]
    outputs = builder.call(jaxpr, weights + inputs)
    graph = builder.finish([spec._replace(shape=dims.declared(x.shape)) for spec, x in zip(specs, inputs)], outputs)
    refuse("the function cannot be read", (x.attrs["reason"] for x in graph.all_nodes() if x.op == UNSUPPORTED))
    graph = _with_output_names(graph, names)
    fixed = _statistics(graph, set(stored.values()))
    graph = graph.replace(tensors={**{x.name: builder.tensors[x.name] for x in weights}, **graph.tensors})
    roles = dict.fromkeys(graph.tensors, TensorRole(Role.CONSTANT, "not a leaf of params"))
    roles |= dict.fromkeys(stored.values(), TensorRole(Role.WEIGHT))
    roles |= dict.fromkeys(fixed, TensorRole(Role.CONSTANT, "a running statistic"))
    roles |= dict.fromkeys(running_statistics(graph), TensorRole(Role.STATISTIC))
    return ModelFile(
        validate(graph),
        tuple(TensorSpec(name, dims.declared(x.shape), x.dtype) for name, x in zip(names, outputs)),
        roles=roles,
    )


def _path_name(path: Sequence[Any]) -> str:
    return jax.tree_util.keystr(tuple(path), simple=True, separator=".")


def _is_weight(path: Sequence[Any], leaf: Any) -> bool:
    if isinstance(leaf, _ARRAYS):
        return jnp.issubdtype(leaf.dtype, jnp.floating)
    # A number in a module's attribute is a setting, such as a dropout rate.
    return isinstance(leaf, float) and not (path and isinstance(path[-1], jax.tree_util.GetAttrKey))


def _as_given(leaf: Any) -> Any:
    """A leaf that is not a weight. A table of integers must be a JAX array to take traced indices."""
    return jnp.asarray(leaf) if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biu" else leaf


def _input_specs(apply: Callable[..., Any], examples: Sequence[Any]) -> list[TensorSpec]:
    """Each array among the examples, named after its parameter of `apply` and its path within that."""
    try:
        named = [p.name for p in inspect.signature(apply).parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD][1:]
    except ValueError:
        named = []
    specs = []
    for index, example in enumerate(examples):
        argument = named[index] if index < len(named) else "input"
        for path, leaf in jax.tree_util.tree_leaves_with_path(example):
            is_array = isinstance(leaf, (*_ARRAYS, jax.ShapeDtypeStruct))
            if is_key(leaf):
                raise TypeError(f"example input {index} is a random key. Close over it: `fit` draws its own masks")
            if not is_array or not jnp.isdtype(leaf.dtype, ("bool", "numeric")):
                raise TypeError(f"example input {index}: expected an array of numbers, got {type(leaf).__name__}")
            dtype = np.float32 if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf.dtype
            specs.append(TensorSpec(_path_name(path) or argument, leaf.shape, np.dtype(dtype)))
    if not any(spec.shape for spec in specs):
        raise ValueError("expected at least one example input, with the batch on its first axis")
    return specs


def _trace(function: Callable[..., Any], weights: list[Any], specs: list[TensorSpec]) -> tuple[Any, Any]:
    rows = next(spec.shape[0] for spec in specs if spec.shape)

    def traced(batch: dims.Dim) -> tuple[Any, Any]:
        shapes = [(batch, *spec.shape[1:]) if spec.shape[:1] == (rows,) else spec.shape for spec in specs]
        inputs = [jax.ShapeDtypeStruct(shape, narrow_dtype(spec.dtype)) for shape, spec in zip(shapes, specs)]
        return jax.make_jaxpr(function, return_shape=True)(*weights, *inputs)

    try:
        return traced(*jax.export.symbolic_shape(BATCH))
    except Exception:
        # A symbolic size fails in users' code with exceptions of every kind. A real fault fails again below.
        pass
    return traced(rows)


def _output_names(results: Any) -> list[str]:
    paths = [path for path, _ in jax.tree_util.tree_leaves_with_path(results)]
    if not paths:
        raise ModelError("the function returns no array")
    if any(map(is_key, jax.tree.leaves(results))):
        raise ModelError("the function returns a random key. Return its predictions alone")
    prefix = "output_" if isinstance(results, tuple | list) else ""
    return [prefix + _path_name(path) if path else "output" for path in paths]


def _with_output_names(graph: Graph, names: list[str]) -> Graph:
    builder, renames = Builder.extending(graph), dict[str, str]()
    for value, name in zip(graph.outputs, names):
        if value in graph.producers and graph.producers[value].op == "Identity":
            value = graph.producers[value].input(0)
        if value in graph.producers and value not in renames:
            renames[value] = name
        else:
            builder.append(Node("Identity", (value,), (name,)))
    return builder.graph(graph.inputs, names).renamed(renames).pruned()


def _statistics(graph: Graph, stored: set[str]) -> frozenset[str]:
    """The leaves that are running statistics, even where arithmetic stands between them and a BatchNorm."""
    in_slots = graph.ancestors(name for node in graph.nodes if node.op == "BatchNorm" for name in node.inputs[3:])
    unread = {name for name in stored - set(graph.tensors) if _STATISTICS_KEYS.intersection(name.split("."))}
    return frozenset(name for name in stored if name in in_slots or "batch_stats" in name.split(".")) | unread
