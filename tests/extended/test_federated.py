import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.serverapp import strategy as strategies
from flwr.supercore.task_identity import TaskIdentity

import mstrain
from mstrain import federated
from mstrain.data import CsvFile, NumpyFile

EXAMPLES = Path(__file__).parents[2] / "examples"
X = np.random.default_rng(0).random((40, 8, 8, 1), np.float32)
Y = np.arange(40) % 10
PARTS = {1: slice(10), 2: slice(10, 40), 3: slice(10)}


@pytest.fixture(autouse=True)
def inside_a_flower_task(monkeypatch):
    for name in ("_run_id", "_node_id", "_task_id"):
        monkeypatch.setattr(TaskIdentity, name, 1)


def compiled(head=None, **options):
    model = mstrain.Model.load(EXAMPLES / "digits.ms")
    model = model.replace_head(head) if head else model
    model.compile("sgd", "cross_entropy", learning_rate=0.01, metrics=["accuracy", "confusion_matrix"], **options)
    return model


def context(node=1):
    return Context(run_id=1, node_id=node, node_config={}, state=RecordDict(), run_config={})


def request(arrays, kind="train", **config):
    return Message(RecordDict({"arrays": arrays, "config": ConfigRecord(config)}), 1, kind)


def contents(arrays):
    return {name: array.numpy() for name, array in arrays.items()}


def grid(tamper=lambda node, reply: None, nodes=(1, 2), **options):
    """Nodes that build their model anew for each task, as Flower's processes do."""
    app = federated.client_app(
        lambda c: federated.Client(compiled(), X[PARTS[c.node_id]], Y[PARTS[c.node_id]], **options)
    )
    contexts = {node: context(node) for node in nodes}

    def answer(message):
        reply = app(message, contexts[message.metadata.dst_node_id])
        assert not reply.has_error(), reply.error
        tamper(message.metadata.dst_node_id, reply)
        return reply

    return SimpleNamespace(
        get_node_ids=lambda: list(nodes), send_and_receive=lambda messages, timeout: list(map(answer, messages))
    )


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


def test_fedprox_follows_its_gradient():
    model, judge = compiled(freeze_batch_norm=True), compiled(freeze_batch_norm=True)
    start = judge.get_weights()
    message = request(federated.get_arrays(model), **{"proximal-mu": 2.0, "local-epochs": 3, "lr": 0.02})
    reply = federated.Client(model, X, Y, batch_size=40).train(message, context())
    judge.learning_rate = 0.02
    for _ in range(3):
        now = judge.get_weights()
        judge.apply_gradients({name: g + 2 * (now[name] - start[name]) for name, g in judge.gradients(X, Y).items()})
    for name, values in contents(reply.content["arrays"]).items():
        np.testing.assert_allclose(values, judge.get_weights()[name], atol=1e-6)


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


def test_later_rounds_compile_nothing(tmp_path):
    code = """
import sys, jax.monitoring
from tests.extended.test_federated import *
TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1
events = []
jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
model, number = compiled(), int(sys.argv[1])
arrays = ArrayRecord({name: Array(values * number) for name, values in model.get_weights().items()})
client, message = federated.Client(model, X, Y), request(arrays, **{"server-round": number, "lr": 0.01 / number})
assert not client.train(message, context()).has_error() and not client.evaluate(message, context()).has_error()
print(sum("backend_compile" in name for name in events))
"""
    options = {"cwd": EXAMPLES.parent, "env": os.environ | {"MSTRAIN_CACHE_DIR": str(tmp_path)}}
    first, second = (int(subprocess.check_output([sys.executable, "-c", code, number], **options)) for number in "12")
    assert first > 0 and second == 0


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


def test_three_real_nodes_beat_each_alone_though_one_is_killed():
    command = [sys.executable, EXAMPLES / "federated" / "run.py", "--rounds", "4", "--kill", "4"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    print(done.stdout)
    together, *apart = map(float, re.findall(r"([\d.]+)% on the joint", done.stdout))
    assert "Killed node 0" in done.stdout and "Received 2 results" in done.stderr
    assert len(apart) == 3 and together > max(apart) + 10
