"""What a decoder's step on the kernels stores, and that it agrees with the step that XLA runs from the definitions."""

import numpy as np
import pytest

import mstrain
from mstrain import kernels
from mstrain.metrics import TopKAccuracy
from mstrain.session.programs import compiler
from mstrain.session.programs.schedule import schedule
from mstrain.session.training import budget
from tests.formats.hugging_face.files import llama_folder
from tests.kernels.graph_cases import left_to_xla

pytestmark = pytest.mark.skipif(not kernels.enabled(), reason="no CPU kernels on this machine")

WORDS, WIDTH, TOKENS, WIDE = 4099, 16, 131, 12
POSITIONS = np.arange(TOKENS)
IDS = np.random.default_rng(0).integers(WORDS, size=(2, TOKENS))
X = {"input_ids": IDS, "attention_mask": np.int64([POSITIONS >= 20, 1 + (POSITIONS >= 70)])}
LABELS = np.where((POSITIONS > 30) & (POSITIONS % 3 > 0), np.where(POSITIONS % 2, IDS, IDS[::-1]), -100)


@pytest.fixture
def steps(monkeypatch, tmp_path):
    """The fused graphs that are compiled."""
    graphs, lower = [], compiler.lower
    monkeypatch.setenv("MSTRAIN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(compiler, "lower", lambda spec: graphs.append(lower(spec)) or graphs[-1])
    return graphs


def decoder(folder, loss="cross_entropy", *, layers=1, dtype=np.float32, **options):
    model = mstrain.Model.load(llama_folder(folder, words=WORDS, width=WIDTH, layers=layers, dtype=dtype))
    model.compile("sgd", loss, learning_rate=0.1, **options)
    return model


def shapes(graph):
    return {graph.types[name].shape for node in graph.nodes for name in node.outputs if name}


@pytest.mark.parametrize(
    ("loss", "options"),
    [
        (mstrain.Loss("cross_entropy", label_smoothing=0.1, weight=2.0), {"metrics": ["accuracy"]}),
        ("cross_entropy", {"lora": mstrain.LoRA(2), "dtype": np.float16}),
    ],
)
def test_a_step_stores_neither_logits_nor_scores(monkeypatch, tmp_path, steps, loss, options):
    def results():
        model, weights = decoder(tmp_path, loss, **options), np.tile(np.float32(POSITIONS % 4), (2, 1))
        for _ in range(2):
            model.train_step(X, LABELS, sample_weight=weights)
        return model.evaluate(X, LABELS, verbose=False), model.get_weights()

    logs, weights = results()
    for graph in steps:
        assert left_to_xla(graph) == []
        assert not [shape for shape in shapes(graph) if shape.count(TOKENS) > 1 or {TOKENS, WORDS} <= set(shape)]
    monkeypatch.setenv("MSTRAIN_KERNELS", "xla")
    expected_logs, expected_weights = results()
    assert logs == pytest.approx(expected_logs, rel=1e-5)
    for name, expected in expected_weights.items():
        np.testing.assert_allclose(weights[name], expected, atol=1e-6, rtol=1e-5, err_msg=name)


def test_metrics_of_the_best_class_agree_with_those_that_need_the_logits(tmp_path, steps):
    model = decoder(tmp_path, metrics=["accuracy"])
    best = model.predict(X).argmax(-1)
    labels = np.where(POSITIONS % 5, LABELS, best)
    expected = (labels == best).sum() / (labels != -100).sum()
    lean = model.evaluate(X, labels, verbose=False)
    assert (2, TOKENS, WORDS) not in shapes(steps[-1])
    plain = decoder(tmp_path, metrics=[TopKAccuracy(1, name="accuracy")]).evaluate(X, labels, verbose=False)
    assert (2, TOKENS, WORDS) in shapes(steps[-1])
    assert lean == pytest.approx(plain, rel=1e-5)
    assert lean["accuracy"] == pytest.approx(expected)


def test_a_layer_keeps_neither_its_norms_nor_its_gate(tmp_path, steps):
    for layers in (2, 3):
        decoder(tmp_path, layers=layers, lora=mstrain.LoRA(1)).train_step(X, LABELS)
    fewer, more = (schedule(graph).workspace.shared_bytes for graph in steps)
    # Two residuals, queries, keys with values, and attention's result; two wide tensors; the adapters' and the moments.
    floats = 5 * WIDTH + 2 * WIDE + 7 + 4
    assert more - fewer < 4 * IDS.size * (floats + WIDE)


def test_a_budget_changes_no_gradient(tmp_path, steps):
    x = {name: np.concatenate([*array])[None] for name, array in X.items()}
    expected = decoder(tmp_path, layers=6, lora=mstrain.LoRA(2)).gradients(x, LABELS.reshape(1, -1))
    limit = int(0.8 * schedule(steps[-1]).workspace.nbytes)
    model = decoder(tmp_path, layers=6, lora=mstrain.LoRA(2), memory_budget=limit)
    for name, gradient in model.gradients(x, LABELS.reshape(1, -1)).items():
        np.testing.assert_allclose(gradient, expected[name], atol=1e-7, rtol=1e-5, err_msg=name)
    assert left_to_xla(steps[-1]) == []


def test_a_large_model_in_few_bits_keeps_fewer_activations_unless_it_has_a_budget(monkeypatch, tmp_path):
    def stepped(kind, **options):
        model = mstrain.Model.load(llama_folder(tmp_path, words=WORDS, width=32, layers=3)).quantize(kind)
        model.compile("sgd", "cross_entropy", lora=mstrain.LoRA(2), **options)
        losses = [model.train_step(X, LABELS) for _ in range(2)]
        return "keeping all activations" in model.summary(), losses

    monkeypatch.setattr(budget, "_LARGE_WEIGHTS", 1000)
    (lean, losses), (roomy, expected) = stepped("int4"), stepped("int4", memory_budget="1GB")
    assert (lean, roomy, stepped("int8")[0]) == (False, True, True)
    assert losses == pytest.approx(expected, rel=1e-6)
