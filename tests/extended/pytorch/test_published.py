"""`Model.from_torch` on published architectures and pretrained models. It takes about 20 minutes."""

import numpy as np
import pytest

from mstrain import Model
from tests.extended.published_architectures import PUBLISHED, build, example
from tests.extended.pytorch.judge import assert_predicts_alike, assert_trains_alike

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.mark.parametrize("name", PUBLISHED)
def test_architecture_trains_as_in_pytorch(name):
    pytest.importorskip(PUBLISHED[name].library)
    module = build(name)
    if name.startswith(("wav2vec2", "wavlm")):
        with pytest.warns(UserWarning, match="In training mode, layer"):  # LayerDrop and SpecAugment
            model = Model.from_torch(module, example(name, 1))
    else:
        model = Model.from_torch(module, example(name, 1))
    assert all(spec.shape[0] == "batch" for spec in model.inputs)
    assert_predicts_alike(model, module, example(name, 3))
    assert_trains_alike(model, module, example(name, 3))


def test_pretrained_resnet():
    module = pytest.importorskip("timm").create_model("resnet18.a1_in1k", pretrained=True)
    images = np.random.default_rng(0).normal(size=(4, 3, 96, 96)).astype(np.float32)
    model = Model.from_torch(module, images[:1, :, :64, :64])
    assert_predicts_alike(model, module, (images,))
    assert_trains_alike(model, module, (images,))


def test_pretrained_encoder_from_its_tokenizers_result():
    transformers = pytest.importorskip("transformers")
    name = "sentence-transformers/all-MiniLM-L6-v2"
    module, tokenizer = transformers.AutoModel.from_pretrained(name), transformers.AutoTokenizer.from_pretrained(name)
    model = Model.from_torch(module, tokenizer("A parcel", return_tensors="pt"))
    batch = dict(tokenizer(["Where is my parcel?", "Thanks"], padding=True, return_tensors="np"))
    assert_predicts_alike(model, module, batch)
    assert_trains_alike(model, module, batch)
