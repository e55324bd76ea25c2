"""What a training graph's nodes are for follows from its structure, whatever they are called."""

import numpy as np
import pytest

import mstrain
from mstrain.formats import ms
from mstrain.formats.ms import wire
from mstrain.ops import run
from tests.formats.ms.cases import normal
from tests.formats.ms.files import File
from tests.helpers import LITE, op_types

W, X, Y = normal(3, 2), normal(4, 3), normal(4, 2)
GRADIENT = X.T @ (X @ W - Y)


def renamed(name, rename):
    model = wire.decode((LITE / f"{name}.ms").read_bytes())
    return bytes(wire.encode(model | {"nodes": [node | {"name": rename(node["name"])} for node in model["nodes"]]}))


@pytest.mark.parametrize("name", ["mlp_adam", "regress_mse"])
@pytest.mark.parametrize("rename", [lambda name: "node", lambda name: f"loss_fct/{name}"], ids=["no loss", "all loss"])
def test_names_change_no_role(name, rename):
    original, model = ms.read((LITE / f"{name}.ms").read_bytes()), ms.read(renamed(name, rename))
    assert (model.graph.outputs, model.training.labels) == (original.graph.outputs, ("inputs1",))
    assert op_types(model.graph) == op_types(original.graph)


class Regression(File):
    """Least squares for one weight, without its optimizer."""

    def __init__(self, masked=False, loss_name="", label_first=False):
        super().__init__()
        x, self.w = self.input(X.shape, name="x"), self.constant(W, "w")
        y = self.node("MatMulFusion", x, self.w)
        self.y = self.node("MulFusion", y, self.input((4, 1), name="mask")) if masked else y
        errors = self.node("SubFusion", self.y, self.input(Y.shape, name="label"), name=loss_name)
        self.loss = self.node("ReduceFusion", self.node("Square", errors), [0, 1])
        self.gradient = self.node("MatMulFusion", x, errors, transpose_a=True)
        self.inputs = self.inputs[:: -1 if label_first else 1]

    def momentum(self, weight=None, rate=(0.1,), **fields):
        weight = self.w if weight is None else weight
        self.node("ApplyMomentum", weight, self.constant(np.ones(6), "velocity"), rate, self.gradient, [0.5], **fields)
        return self

    def read(self):
        return ms.read(self.bytes(self.loss))

    def after_one_step(self):
        step = self.read().training.step
        values = run(step, {"x": X, "label": Y})
        return {name: np.asarray(values[value]) for name, value in step.updates.items()}


def test_the_label_may_come_first():
    model = Regression(label_first=True).momentum().read()
    assert (model.graph.input_names, model.training.labels) == (("x",), ("label",))


def test_a_name_tells_a_late_mask_from_a_label_and_without_one_it_is_refused():
    model = Regression(masked=True, loss_name="loss_fct/Sub").momentum().read()
    assert (model.graph.input_names, model.training.labels) == (("x", "mask"), ("label",))
    with pytest.raises(mstrain.ModelError, match=r"unclear which of the inputs \['mask', 'label'\] are labels"):
        Regression(masked=True).momentum().read()


def test_a_penalty_on_the_weights_is_part_of_the_loss():
    file = Regression().momentum()
    file.loss = file.node("AddFusion", file.loss, file.node("ReduceFusion", file.node("Square", file.w), [0, 1]))
    model = file.read()
    assert (op_types(model.graph), model.training.loss.variables) == (["MatMul"], {"w"})


def test_a_weight_that_only_the_loss_reads_trains_too(tmp_path):
    file = Regression().momentum()
    gain = file.constant([2.0, 2.0], "gain")
    file.node(
        "ApplyMomentum",
        gain,
        np.zeros(2),
        [0.1],
        file.node("TileFusion", file.node("Reshape", file.loss, [1]), [2]),
        [0.0],
    )
    total = file.node("MulFusion", file.loss, file.node("ReduceFusion", gain, [0], mode="ReduceSum"))
    model = mstrain.Model.load(file.bytes(total))
    error = model.train_step(X, Y) / 4
    model.export(tmp_path / "saved.ms", training=True)
    saved = ms.read((tmp_path / "saved.ms").read_bytes()).training.step.tensors
    np.testing.assert_allclose(saved["gain"], 2 - 0.1 * error, rtol=1e-5)


def test_a_graph_without_labels_is_refused_rather_than_taken_for_inference():
    file = File()
    x, w = file.input(X.shape), file.constant(W)
    y = file.node("MatMulFusion", x, w)
    file.node("ApplyMomentum", w, W, [0.1], file.node("MatMulFusion", x, y, transpose_a=True), [0.0])
    with pytest.raises(mstrain.ModelError, match="has no labels"):
        ms.read(file.bytes(file.node("ReduceFusion", y, [0, 1])))


def test_nesterov_momentum():
    after, velocity = Regression().momentum(use_nesterov=True).after_one_step(), 0.5 + GRADIENT
    np.testing.assert_allclose(after["velocity"], velocity, atol=1e-5)
    np.testing.assert_allclose(after["w"], W - 0.1 * (GRADIENT + 0.5 * velocity), atol=1e-5)


@pytest.mark.parametrize("first", [1.0, 0.0])
def test_sgd_starts_its_momentum_on_the_first_step_only(first):
    file = Regression()
    velocity, flag = file.constant(np.ones(6), "velocity"), file.constant([first], "first")
    file.node("SGD", file.w, file.gradient, [0.1], velocity, [0.5], flag, dampening=0.25, weight_decay=0.5)
    after, gradient = file.after_one_step(), GRADIENT + 0.5 * W
    np.testing.assert_allclose(after["w"], W - 0.1 * (gradient if first else 0.5 + 0.75 * gradient), atol=1e-5)
    assert after["first"] == 0


def test_a_weight_behind_a_view_is_updated_and_a_counter_counts():
    file = Regression()
    file.gradient = file.node("Transpose", file.gradient, [1, 0])
    file.momentum(file.node("Transpose", file.w, [1, 0])).node("AssignAdd", file.constant([7], "step"), [1], dtype="i4")
    after = file.after_one_step()
    np.testing.assert_allclose(after["w"], W - 0.1 * (0.5 + GRADIENT), atol=1e-5)
    assert after["step"] == 8


def test_two_writers_of_one_tensor_are_refused():
    file = Regression().momentum()
    file.node("Assign", file.w, W)
    with pytest.raises(mstrain.ModelError, match="their order is unclear"):
        file.read()


def test_a_rate_that_shares_a_constant_with_the_loss_gets_its_own():
    file = Regression()
    tenth = file.constant([0.1])
    file.loss = file.node("MulFusion", file.momentum(rate=tenth).loss, tenth)
    model = mstrain.Model.load(file.bytes(file.loss))
    model.learning_rate = 0.0
    assert model.train_step(X, Y) == pytest.approx(0.1 * np.mean((X @ W - Y) ** 2))


@pytest.mark.parametrize("shape", [(4, 3), (2, 2, 1, 3)])
def test_batch_norm_moves_its_statistics_as_lite_does_and_its_gradient_leaves_them(shape):
    file = File()
    x, scale, var = file.input(shape, name="x"), file.constant(np.ones(3)), file.constant(np.ones(3), "var")
    y, _, _, mu, s2 = file.node("FusedBatchNorm", x, scale, np.zeros(3), np.zeros(3), var, count=5, mode=1)
    errors = file.node("SubFusion", y, file.input(shape, name="label"))
    gradients = file.node("BatchNormGrad", errors, x, scale, mu, s2, mu, count=3, is_training=True, epsilon=1e-4)
    file.node("ApplyMomentum", scale, np.zeros(3), [0.1], gradients[1], [0.0])
    step = ms.read(file.bytes(file.node("Square", errors))).training.step
    values = run(step, {"x": X.reshape(shape), "label": X.reshape(shape)})
    # The schema's default momentum of 0.9 weights the new value.
    np.testing.assert_allclose(values[step.updates["var"]], 0.1 + 0.9 * X.var(0, ddof=len(shape) == 4), rtol=1e-5)
