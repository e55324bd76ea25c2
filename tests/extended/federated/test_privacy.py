import functools

import numpy as np
import pytest
from flwr.app import Array
from flwr.client import mod as old_mods
from flwr.clientapp.mod import LocalDpMod, adaptiveclipping_mod, fixedclipping_mod, message_size_mod
from flwr.serverapp import strategy as strategies

from mstrain import Objective, federated
from tests.extended.federated.nodes import X, Y, compiled, contents, context, grid, request

LOCAL = LocalDpMod(clipping_norm=1.0, sensitivity=0.01, epsilon=1.0, delta=1e-5)


@pytest.fixture(scope="module")
def model():
    return compiled()


@pytest.fixture
def replies(model):
    """The metrics of a device's answers to one round of training and one of evaluation."""
    arrays = federated.get_arrays(compiled())

    def ask(mods, **options):
        app = federated.client_app(lambda context: federated.Client(model, X, Y, **options), mods=mods)
        answers = [app(request(arrays, kind, clipping_norm=1.0), context()) for kind in ("train", "evaluate")]
        assert [set(answer.content) for answer in answers] == [{"arrays", "metrics"}, {"metrics"}]
        return [dict(answer.content["metrics"]) for answer in answers]

    return ask


@pytest.mark.parametrize(
    "mod",
    [LOCAL, fixedclipping_mod, functools.partial(adaptiveclipping_mod), lambda *arguments: LOCAL(*arguments)],
    ids=["local", "fixed", "adaptive", "wrapped"],
)
def test_no_exact_figure_leaves_a_device_with_a_privacy_mod(mod, replies):
    (training, first), (_, second) = replies([mod]), replies([message_size_mod, mod])
    training.pop("norm_bit", None)
    assert training == {"num-examples": 1}
    assert first.keys() == {"eval_loss", "eval_accuracy", "num-examples"} and first["num-examples"] == 1
    assert replies([])[1]["eval_loss"] not in (first["eval_loss"], second["eval_loss"])


def test_an_objective_sends_no_private_loss():
    """This one is 0 for any single example."""
    model = compiled()
    model.compile("sgd", Objective(lambda net, batch: net(batch[0]).var(axis=0).sum()))
    reply = federated.Client(model, X, Y, privacy=True).evaluate(
        request(federated.get_arrays(model), "evaluate"), context()
    )
    assert dict(reply.content["metrics"]) == {"num-examples": 1}


def test_mods_wrap_training_alone_and_harmless_ones_cost_nothing(replies):
    seen = []

    def watch(message, context, call_next):
        seen.append(message.metadata.message_type)
        return call_next(message, context)

    exact = replies([])
    assert replies([message_size_mod])[1] == replies([watch], privacy=False)[1] == exact[1]
    assert replies([watch])[0].keys() == exact[0].keys() and seen == ["train", "train"]


def test_the_noise_is_that_of_laplaces_mechanism():
    model, bound, epsilon = compiled(), 2.0, 30.0
    scores = model.predict(X).astype(float)
    losses = np.minimum(np.logaddexp.reduce(scores, 1) - scores[np.arange(40), Y], bound)
    client = federated.Client(model, X, Y, privacy=federated.Privacy(epsilon=epsilon, loss_bound=bound))
    message = request(federated.get_arrays(model), "evaluate")
    sent = [client.evaluate(message, context()).content["metrics"]["eval_loss"] for _ in range(100)]
    # The count and two sums share the budget, and the mean has the noise of its sum and of the count.
    spread = bound * np.sqrt(2) * 3 / epsilon / 40 * np.hypot(1, losses.mean() / bound)
    assert abs(np.mean(sent) - losses.mean()) < 0.6 * spread and 0.5 * spread < np.std(sent) < 2 * spread


def test_local_statistics_keep_a_private_devices_losses_at_home(model):
    client = federated.Client(model, X, Y, local_statistics=True, privacy=True)
    reply = client.evaluate(request(federated.get_arrays(model, local_statistics=True), "evaluate"), context())
    assert dict(reply.content["metrics"]) == {"num-examples": 1}


def central(kind, inner=None):
    return getattr(strategies, f"DifferentialPrivacy{kind}Clipping")(inner or strategies.FedAvg(), 4.0, 1.0, 2)


@pytest.mark.parametrize(
    ("strategy", "mods"),
    [
        (lambda model: federated.Screened(strategies.FedAvg(), model), [LocalDpMod(1.0, 0.5, 1.0, 1e-5)]),
        (lambda model: central("ClientSideFixed"), [fixedclipping_mod]),
        (lambda model: federated.Screened(central("ServerSideFixed"), model), None),
    ],
    ids=["on the device", "on the server", "on the server, without a mod"],
)
def test_noisy_variances_do_not_void_a_round(strategy, mods):
    np.random.seed(0)  # Flower draws its noise there.
    model = compiled()
    start = federated.get_arrays(model)
    result = strategy(model).start(grid(mods=mods), start, num_rounds=2)
    assert set(result.evaluate_metrics_clientapp) == {1, 2}
    federated.set_arrays(model, result.arrays)
    variances = model.get_weights()["bn2.running_var"]
    assert (variances > 0).all() and np.abs(variances - contents(start)["bn2.running_var"]).max() > 1


def test_a_layer_of_negative_variances_is_no_noise(model):
    arrays = federated.get_arrays(model)
    arrays["bn2.running_var"] = Array(-np.ones(32, np.float32))
    with pytest.raises(ValueError, match="is negative"):
        federated.set_arrays(model, arrays)


def test_a_private_device_does_not_say_why_it_failed():
    app = federated.client_app(lambda context: federated.Client(compiled(), X, Y + 1), mods=[LOCAL])
    assert app(request(federated.get_arrays(compiled())), context()).error.reason.startswith("The task failed;")


@pytest.mark.parametrize(
    ("mod", "message"),
    [
        (old_mods.secaggplus_mod, "secure aggregation .* is not supported"),
        (old_mods.secagg_mod, "secure aggregation .* is not supported"),
        (old_mods.fixedclipping_mod, "Import it from flwr.clientapp.mod"),
        (old_mods.LocalDpMod(1.0, 1.0, 1.0, 0.1), "LocalDpMod of flwr.client.mod"),
    ],
)
def test_the_mods_of_flowers_old_api_are_refused(mod, message):
    with pytest.raises(ValueError, match=message):
        federated.client_app(lambda context: None, mods=[mod])
