"""Judging a translated function by JAX's own values and gradients."""

import jax
import jax.numpy as jnp
import numpy as np

from mstrain.formats.jaxpr import read
from mstrain.ops import run
from mstrain.passes.specialize import specialize


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def named_leaves(tree):
    leaves = jax.tree_util.tree_leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def _values_and_gradients(function, params, differentiate):
    def total(params):
        outputs = jax.tree.leaves(function(params))
        return sum(jnp.sum(jnp.sin(y)) for y in outputs if y.dtype.kind == "f") + 0.0, outputs

    if not differentiate:
        return jax.jit(total)(params)[1], {}
    gradients, outputs = jax.jit(jax.grad(total, has_aux=True, allow_int=True))(params)
    return outputs, named_leaves(gradients)


def assert_same_as_jax(apply, params, *inputs, differentiate=True):
    """Read `apply` from one example, and compare it on all of `inputs`."""
    model = read(apply, params, [x[:1] for x in inputs])
    graph = specialize(model.graph.replace(variables=frozenset(model.weights)), [x.shape for x in inputs])
    given = dict(zip(graph.input_names, map(jnp.asarray, inputs)))

    def translated(weights):
        values = run(graph, given | weights)
        return [values[name] for name in graph.outputs]

    weights = {name: model.graph.tensors[name] for name in model.weights}
    outputs, gradients = _values_and_gradients(translated, weights, differentiate)
    expected, expected_gradients = _values_and_gradients(lambda p: apply(p, *given.values()), params, differentiate)
    pairs = [*zip(outputs, expected, strict=True), *((gradients[name], expected_gradients[name]) for name in gradients)]
    for actual, wanted in pairs:
        assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(
            actual, wanted, rtol=1e-4, atol=2e-5 * np.nanmax(np.abs(np.float32(wanted)), initial=1)
        )
    return model
