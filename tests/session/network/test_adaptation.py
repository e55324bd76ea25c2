import numpy as np

from mstrain import LoRA, Model
from tests.models import assert_same, cnn, compiled, examples

X, Y = examples(10, (2, 6, 6))


def test_lora_starts_as_the_identity_trains_alone_and_merges(tmp_path):
    model, lora = cnn(), LoRA(rank=2, alpha=3, targets=["conv*", "fc.*"])
    before, weights = model.predict(X), model.get_weights()
    model.compile("adam", "cross_entropy", lora=lora, learning_rate=0.1)
    np.testing.assert_allclose(model.predict(X), before, atol=1e-6)
    model.fit(X, Y, epochs=3, verbose=False)
    trained, after = model.predict(X), model.get_weights()
    assert abs(trained - before).max() > 0.1
    assert_same({name: after[name] for name in weights}, weights)

    merged = cnn()
    products = {name: after[f"{name}.lora_b"] @ after[f"{name}.lora_a"] for name in ("conv1.weight", "fc.weight")}
    merged.set_weights(
        {name: weights[name] + 1.5 * product.reshape(weights[name].shape) for name, product in products.items()}
    )
    np.testing.assert_allclose(merged.predict(X), trained, atol=1e-5)
    model.export(tmp_path / "merged.onnx")
    assert_same(Model.load(tmp_path / "merged.onnx"), merged, 1e-6)

    model.save_weights(tmp_path / "adapters.npz", trainable_only=True)
    assert all(".lora_" in name for name in np.load(tmp_path / "adapters.npz"))
    other = compiled(cnn(), lora=lora)
    other.load_weights(tmp_path / "adapters.npz")
    np.testing.assert_array_equal(other.predict(X), trained)
    other.compile("sgd", "cross_entropy", lora=lora)
    assert_same(other, after)
    other.compile("sgd", "cross_entropy")
    assert_same(other, merged, 1e-6)
