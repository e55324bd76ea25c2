import json
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from mstrain import LoRA
from mstrain.callbacks import ModelCheckpoint
from tests.models import assert_same, cnn, compiled, examples, linear, mlp

X, Y = examples(22)


def test_a_safetensors_name_gets_that_format(tmp_path):
    model, other = cnn(), cnn()
    model.set_weights({name: 2 * values for name, values in model.get_weights().items()})
    model.save_weights(path := tmp_path / "weights.safetensors")
    np.testing.assert_equal(safetensors.numpy.load_file(path), model.get_weights())
    other.load_weights(path)
    assert_same(other, model)


def test_a_callback_saves_safetensors(tmp_path):
    model = compiled(linear())
    model.fit(X, Y, callbacks=[ModelCheckpoint(tmp_path / "{epoch}.safetensors")], verbose=False)
    np.testing.assert_equal(safetensors.numpy.load_file(tmp_path / "1.safetensors"), model.get_weights())


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_safetensors_of_other_float_types_load(dtype, tmp_path):
    safetensors.numpy.save_file({"fc.bias": np.array([1, -2, 0.5], dtype)}, path := tmp_path / "other.safetensors")
    (model := linear()).load_weights(path)
    assert model.get_weights()["fc.bias"].tolist() == [1, -2, 0.5]


@pytest.mark.parametrize("kept", [0, 5, 20, -1])
def test_a_cut_safetensors_file_is_refused_by_name(kept, tmp_path):
    (model := linear()).save_weights(path := tmp_path / "cut.safetensors")
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ValueError, match=r"cut\.safetensors is not a whole \.safetensors file"):
        model.load_weights(path)


def adapted(alpha):
    return compiled(mlp(), lora=LoRA(2, alpha=alpha), learning_rate=0.05)


@pytest.fixture(scope="module")
def trained():
    (model := adapted(4)).fit(X, Y, epochs=2, verbose=False)
    return model


@pytest.mark.parametrize("trainable_only", [True, False])
@pytest.mark.parametrize("name", ["adapters.npz", "adapters.safetensors"])
def test_adapters_load_only_under_their_alpha(trained, name, trainable_only, tmp_path):
    trained.save_weights(tmp_path / name, trainable_only=trainable_only)
    for model in (adapted(16), mlp()):
        before = model.get_weights()
        with pytest.raises(ValueError, match=r"trained with alpha=4, .*=LoRA\(rank=2, alpha=4\.0\)"):
            model.load_weights(tmp_path / name)
        assert_same(model, before)
    (same := adapted(4)).load_weights(tmp_path / name)
    assert_same(same, trained)


def test_numpy_finds_only_the_weights_beside_the_alpha(trained, tmp_path):
    trained.save_weights(path := tmp_path / "adapters.npz")
    with np.load(path) as arrays, zipfile.ZipFile(path) as archive:
        assert_same(dict(arrays), trained)
        assert json.loads(archive.comment) == {"lora_alpha": "4.0"}


def test_the_archive_that_release_0_1_0_wrote_under_a_safetensors_name_loads(trained):
    (model := adapted(4)).load_weights(Path(__file__).parents[1] / "fixtures/adapters-0.1.0.safetensors")
    assert_same(model, trained, 1e-4)
