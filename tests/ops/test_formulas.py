"""The traced formulas of elementwise ops, as kernels and as nodes, against the functions that they were traced from."""

import itertools
import math
import pickle

import jax
import numpy as np
import pytest

from mstrain import kernels
from mstrain.graph import Builder, Node, TensorType
from mstrain.kernels.operators.stream import stream
from mstrain.kernels.peepholes import without_clamps
from mstrain.kernels.steps import STORE, Source, Step, StepKind
from mstrain.kernels.terms import Operand, Term, parts, rewritten, term
from mstrain.ops import OPS, run
from mstrain.ops.formulas import expand, formula_of
from mstrain.ops.training.gradient_nodes import gradient_node
from tests.ops.rows import ROWS, X, Y, positive, row

FLOAT = np.dtype(np.float32)
POINTS = [0, 1e-4, 0.3, 0.5, 1, 2.5, 3, 6, 17, 60, math.inf]
ELEMENTWISE = [
    *(each for each in ROWS if OPS[each.op].elementwise),
    row("LogAddExp", X, Y),
    row("AtanOfRatio", X, Y),
    row("PRelu", X, positive(3, 1)),
]


def label(row):
    return f"{row.op} {row.attrs.get('kind', '')}"


def nodes_of(row):
    """The row's node and, if it has any, its gradients; and the values that they read."""
    values = {f"x{index}": value for index, value in enumerate(row.inputs)}
    node = Node(row.op, tuple(values), ("y",), row.attrs)
    (values["dy"],) = map(np.asarray, OPS[row.op](*row.inputs, **row.attrs))
    wrt = [index for index, value in enumerate(row.inputs) if value.dtype == FLOAT]
    if values["dy"].dtype != FLOAT or not wrt or row.op.endswith("Grad"):
        return [node], values
    return [node, gradient_node(node, ["dy"], wrt, [f"dx{index}" for index in wrt])], values


def defined(node, arrays):
    return jax.jit(lambda *arrays: OPS[node.op](*arrays, **node.attrs))(*arrays)


@pytest.mark.parametrize("row", ELEMENTWISE, ids=label)
def test_expansion_gives_the_same_values(row):
    (node, *_), values = nodes_of(row)
    builder = Builder(values)
    results = expand(builder, node, {name: TensorType.of(value) for name, value in values.items()})
    if results is None:
        assert not builder.nodes
        assert row.op not in ("PRelu", "Clip", "LogAddExp", "ActivationGrad") and "gelu" not in label(row)
        return
    found = jax.jit(lambda given: run(builder.graph([], []), given))(values)
    for name, expected in zip(results, defined(node, row.inputs), strict=True):
        np.testing.assert_allclose(found[name], expected, rtol=1e-5, atol=1e-6, strict=True)


def has_float_formula(row):
    dtypes = tuple(value.dtype for value in row.inputs)
    formula = formula_of(nodes_of(row)[0][0], [Operand(index) for index in range(len(dtypes))], dtypes)
    return isinstance(formula, Term) and formula.dtype == FLOAT and set(dtypes) == {FLOAT}


@pytest.mark.skipif(not kernels.enabled(), reason="no CPU kernels on this machine")
@pytest.mark.parametrize("row", [each for each in ELEMENTWISE if has_float_formula(each)], ids=label)
def test_kernels_agree_at_kinks_infinities_and_nan(row):
    points = [*POINTS, *(-point for point in POINTS[1:]), math.nan]
    grid = np.float32(list(itertools.product(points, repeat=len(row.inputs)))).T
    for node in nodes_of(row)[0]:
        arrays = [*grid, np.full_like(grid[0], 1.5)][: len(node.inputs)]
        operands, dtypes = [Operand(index) for index in range(len(arrays))], (FLOAT,) * len(arrays)
        for output, expected in enumerate(defined(node, arrays)):
            if (formula := formula_of(node, operands, dtypes, output)) is not None:
                step = Step(StepKind.APPLY, tuple(arrays[1:]), formula, tensors=len(arrays) - 1)
                (found,) = stream(kernels.current_target(), Source(arrays[0]), [step, *STORE])
                # The slope's error is multiplied by the incoming gradient.
                scale = np.nan_to_num(np.abs(arrays[0]), nan=1, posinf=1).clip(1) if node.op == "ActivationGrad" else 1
                np.testing.assert_allclose(found / scale, expected / scale, 2e-6, 1e-6, err_msg=f"{node.op} {output}")


def test_a_constant_exponent_becomes_products():
    x, power = Operand(0), Node("Pow", ("x", "exponent"), ("y",))
    assert formula_of(power, [x, 3.0], (FLOAT, FLOAT)) == term("Mul", term("Square", x), x)
    slope = formula_of(gradient_node(power, ["dy"], [0], ["dx"]), [x, 3.0, Operand(1)], (FLOAT,) * 3)
    assert slope == term("Mul", Operand(1), term("Mul", 3.0, term("Square", x)))


@pytest.mark.parametrize(("op", "compare"), [("LessEqual", np.less_equal), ("GreaterEqual", np.greater_equal)])
@pytest.mark.parametrize(("clamp", "limit"), [("AtLeast", np.maximum), ("AtMost", np.minimum)])
@pytest.mark.parametrize("threshold", [0.0, 1.0, 2.0])
def test_a_clamp_is_dropped_only_where_the_comparison_cannot_tell(op, compare, clamp, limit, threshold):
    x = np.arange(-1, 3.5, 0.5)
    clamped, plain = (Term(op, (each, threshold), dtype="bool") for each in (term(clamp, Operand(0), 1.0), Operand(0)))
    is_same = np.array_equal(compare(limit(x, 1), threshold), compare(x, threshold))
    assert without_clamps(clamped) == (plain if is_same else clamped)


def test_shared_parts_stay_shared():
    formula = Operand(0)
    for _ in range(60):  # written out, it would have 2 ** 60 parts
        formula = term("Add", formula, formula)
    assert len(list(parts(formula))) == 61
    assert rewritten(formula, lambda part: part) is formula is pickle.loads(pickle.dumps(formula))


def test_numbers_of_different_types_make_different_terms():
    assert len({term("Add", Operand(0), number) for number in (1, 1.0, True)}) == 3
