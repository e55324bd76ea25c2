import numpy as np
import optax
import pandas as pd
import pytest
from flwr.app import Array, ArrayRecord
from flwr.serverapp import strategy as strategies

import mstrain
from mstrain import federated
from mstrain.data import CsvFile, NumpyFile, Rows
from tests.extended.federated.nodes import PARTS, X, Y, compiled, contents, context, grid, request
from tests.helpers import LITE


def alone(node):
    model = compiled()
    model.fit(X[PARTS[node]], Y[PARTS[node]], seed=1, verbose=False)
    return model.get_weights()


def test_weights_and_statistics_are_averaged_by_example_count():
    model = compiled()
    result = strategies.FedAvg().start(grid(), federated.get_arrays(model), num_rounds=1)
    federated.set_arrays(model, result.arrays)
    first, second = alone(1), alone(2)
    assert "bn1.running_var" in result.arrays
    for name, values in model.get_weights().items():
        np.testing.assert_allclose(values, 0.25 * first[name] + 0.75 * second[name], rtol=1e-5, atol=1e-7)
    assert result.evaluate_metrics_clientapp[1]["eval_loss"] == pytest.approx(
        model.evaluate(X, Y, verbose=False)["loss"]
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("FedAdam", {"eta": 0.003}),
        ("FedYogi", {"eta": 0.003}),
        ("FedAvgM", {"server_momentum": 0.5}),
        ("FedProx", {"proximal_mu": 0.1}),
        ("FedMedian", {}),
        ("QFedAvg", {"client_learning_rate": 0.01}),
    ],
)
def test_stock_strategies_lower_the_loss(name, options):
    strategy = federated.Screened(getattr(strategies, name)(fraction_evaluate=0, **options), compiled())
    arrays = federated.get_arrays(compiled(), local_statistics=True)
    losses = strategy.start(grid(local_statistics=True), arrays, num_rounds=3).train_metrics_clientapp
    assert losses[3]["train_loss"] < losses[1]["train_loss"]


def test_only_what_trains_is_sent():
    model = compiled(head=10)
    reply = federated.Client(model, X, Y).train(request(federated.get_arrays(model)), context())
    assert set(reply.content["arrays"]) == {"head.weight", "head.bias"}
    assert dict(reply.content["metrics"]).keys() == {"train_loss", "train_accuracy", "num-examples"}
    adapters = federated.get_arrays(compiled(lora=mstrain.LoRA(rank=2, targets=["conv2*"])))
    assert sum(values.size for values in contents(adapters).values()) == 2 * (32 + 3 * 3 * 16)


def test_local_statistics_stay_and_outlive_the_process():
    device, arrays = context(), federated.get_arrays(compiled(), local_statistics=True)
    first, second = compiled(), compiled()
    reply = federated.Client(first, X, Y, local_statistics=True).train(request(arrays), device)
    assert not any("running" in name for name in reply.content["arrays"])
    federated.Client(second, X, Y, local_statistics=True).evaluate(request(reply.content["arrays"], "evaluate"), device)
    np.testing.assert_equal(second.get_weights(), first.get_weights())


@pytest.mark.parametrize(
    ("optimizer", "accumulate"),
    [("sgd", 1), ("momentum", 2), (optax.sgd(0.02, 0.9), 1)],
    ids=["sgd", "momentum", "optax"],
)
def test_fedprox_follows_its_gradient(optimizer, accumulate):
    model = compiled(optimizer=optimizer, freeze_batch_norm=True, accumulate=accumulate)
    judge = compiled(optimizer=optimizer, freeze_batch_norm=True)
    start = judge.get_weights()
    message = request(federated.get_arrays(model), **{"proximal-mu": 5.0, "local-epochs": 3})
    reply = federated.Client(model, X, Y, batch_size=40 // accumulate).train(message, context())
    for _ in range(3):
        now = judge.get_weights()
        judge.apply_gradients({name: g + 5 * (now[name] - start[name]) for name, g in judge.gradients(X, Y).items()})
    for name, values in contents(reply.content["arrays"]).items():
        np.testing.assert_allclose(values, judge.get_weights()[name], atol=2e-6)


def test_the_proximal_term_serves_a_stored_step_and_ends_with_its_block():
    model, judge = (mstrain.Model.load(LITE / "regress_mse.ms") for _ in range(2))
    x = np.random.default_rng(0).random(model.inputs[0].shape, np.float32)
    y, start = model.predict(x) + 1, judge.get_weights()
    with model.proximal(3):
        model.train_step(x, y)
        model.train_step(x, y)
    model.train_step(x, y)
    for mu in (3, 3, 0):
        now = judge.get_weights()
        judge.apply_gradients({name: g + mu * (now[name] - start[name]) for name, g in judge.gradients(x, y).items()})
    for name, values in model.get_weights().items():
        np.testing.assert_allclose(values, judge.get_weights()[name], atol=1e-6)


def test_the_servers_rate_is_taken_or_refused_by_name():
    model = compiled()
    federated.Client(model, X, Y).train(request(federated.get_arrays(model), lr=0.02), context())
    assert model.learning_rate == pytest.approx(0.02)
    client = federated.Client(compiled(optimizer=optax.sgd(0.1)), X, Y)
    assert "inject_hyperparams" in client.train(request(federated.get_arrays(model), lr=0.02), context()).error.reason


FAULTS = {
    "negative": lambda arrays: arrays.update({"bn2.running_var": Array(-np.ones(32, np.float32))}),
    "not finite": lambda arrays: arrays.update({"dense.bias": Array(np.full(10, np.nan))}),
    "are not finite": lambda arrays: arrays.update({"dense.bias": Array(np.full(10, 1e300))}),
    "shape": lambda arrays: arrays.update({"dense.bias": Array(np.ones(1, np.float32))}),
    "not a NumPy": lambda arrays: arrays.update({"dense.bias": Array("float32", (10,), "numpy.ndarray", b"junk")}),
    "Missing: ['dense.bias']": lambda arrays: arrays.pop("dense.bias"),
    "Unknown: ['other']": lambda arrays: arrays.update(other=Array(np.ones(1))),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_update_changes_nothing(fault):
    model = compiled()
    before = model.get_weights()
    arrays = ArrayRecord({name: Array(values + 1) for name, values in before.items()})
    FAULTS[fault](arrays)
    assert fault in federated.Client(model, X, Y).train(request(arrays, lr=0.5), context()).error.reason
    np.testing.assert_equal(model.get_weights(), before)
    assert model.learning_rate == pytest.approx(0.01)

    nodes = grid(lambda node, reply: node == 1 and FAULTS[fault](reply.content["arrays"]))
    result = federated.Screened(strategies.FedAvg(fraction_evaluate=0), model).start(
        nodes, federated.get_arrays(model), 1
    )
    np.testing.assert_equal(contents(result.arrays), alone(2))


def test_an_odd_reply_or_an_unusable_result_does_not_end_the_run(caplog):
    model = compiled()
    nodes = grid(lambda node, reply: node == 2 and reply.content["metrics"].update(other=1.0), nodes=(1, 2, 3))
    result = federated.Screened(strategies.FedAvg(fraction_evaluate=0), model).start(
        nodes, federated.get_arrays(model), 1
    )
    np.testing.assert_equal(contents(result.arrays), alone(1))
    reckless = federated.Screened(strategies.FedAdam(fraction_evaluate=0, eta=100.0), model)
    assert not reckless.start(grid(), federated.get_arrays(model), 1).arrays
    assert "keep statistics local" in caplog.text


def test_private_names_stay_on_the_device(caplog):
    app = federated.client_app(lambda context: federated.Client(compiled(), NumpyFile("diagnoses.npz")))
    assert "diagnoses" not in app(request(federated.get_arrays(compiled())), context()).error.reason
    assert "diagnoses" in caplog.text


def test_devices_must_agree_on_class_names(tmp_path):
    np.savez(tmp_path / "d.npz", x=X[:2], y=["cat", "dog"])
    with pytest.raises(ValueError, match="each device would number its own"):
        federated.Client(compiled(), NumpyFile(tmp_path / "d.npz"))


def test_devices_must_agree_on_scales(tmp_path):
    np.savetxt(tmp_path / "d.csv", np.c_[X.reshape(40, -1), Y], delimiter=",")
    model, rows = compiled(), CsvFile(tmp_path / "d.csv", 65, standardize=True)
    with pytest.raises(ValueError, match="each device would find its own scales"):
        federated.Client(model, rows)
    model.metadata["table"] = {"mean": [0.5] * 64, "std": [2.0] * 64}
    reply = federated.Client(model, rows).evaluate(request(federated.get_arrays(model), "evaluate"), context())
    want = model.evaluate((X - 0.5) / 2, Y, verbose=False)["loss"]
    assert reply.content["metrics"]["eval_loss"] == pytest.approx(want)


def test_an_evaluation_round_prepares_images_as_training_does(tmp_path):
    pixels = (X * 255).astype(np.uint8)
    np.savez(tmp_path / "d.npz", x=pixels, y=Y)
    model, training = compiled(), NumpyFile(tmp_path / "d.npz", normalize="signed")
    client = federated.Client(model, training, validation_data=NumpyFile(tmp_path / "d.npz"))
    reply = client.evaluate(request(federated.get_arrays(model), "evaluate"), context())
    want = model.evaluate(pixels / 127.5 - 1, Y, verbose=False)["loss"]
    assert reply.content["metrics"]["eval_loss"] == pytest.approx(want)


def test_the_examples_of_a_stream_are_counted():
    model = mstrain.Model.from_jax(
        lambda w, a, b: (a + b) @ w["w"], {"w": np.ones((8, 10), "f")}, *[X[:2, 0, :, 0]] * 2
    )
    model.compile("sgd", "cross_entropy")
    # As PyTorch's DataLoader gives several inputs.
    batches = [[[X[:5, 0, :, 0]] * 2, Y[:5]]] * 3
    reply = federated.Client(model, batches).train(request(federated.get_arrays(model)), context())
    assert reply.content["metrics"]["num-examples"] == 15
    with pytest.raises(ValueError, match="an iterator gives once"):
        federated.Client(model, iter(batches))


def test_a_devices_frame_gets_the_federations_columns_scales_and_classes():
    weights, names = np.array([[1, -1], [2, 0]], np.float32), ["no", "yes"]
    model = mstrain.Model.from_jax(lambda w, x: x @ w["w"], {"w": weights}, X[:2, 0, :2, 0])
    model.compile("sgd", "cross_entropy")
    scaled, y = X[:, 0, :2, 0], Y % 2
    frame, labels = pd.DataFrame(100 + 5 * scaled, columns=["a", "b"])[["b", "a"]], np.array(names)[y]
    want = model.evaluate(scaled, y, verbose=False)["loss"]
    with pytest.raises(ValueError, match="each device would number its own"):
        federated.Client(model, frame, labels)
    with pytest.raises(ValueError, match="each device would find its own scales"):
        federated.Client(model, Rows(frame, standardize=True), y)
    model.metadata |= {"classes": names, "table": {"columns": ["a", "b"], "mean": [100, 100], "std": [5, 5]}}
    reply = federated.Client(model, frame, labels).evaluate(request(federated.get_arrays(model), "evaluate"), context())
    assert dict(reply.content["metrics"]) == {"eval_loss": pytest.approx(want, rel=1e-4), "num-examples": 40}
