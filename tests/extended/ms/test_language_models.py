"""Decoders and encoders from Transformers folders, in the Lite wheel."""

import numpy as np
import pytest

from tests.extended.hugging_face.models import IDS, MASK, assert_close, loaded, random_module
from tests.extended.hugging_face.test_decoders import FAMILIES


@pytest.mark.filterwarnings("ignore:.*is int32 in the file")
@pytest.mark.parametrize(
    ("family", "head"),
    [("gemma3_text", "ForCausalLM"), ("llama", "ForSequenceClassification"), ("roberta", "ForSequenceClassification")],
)
def test_lite_gives_our_results_at_any_size(family, head, wheel, tmp_path):
    model = loaded(random_module(family, head, **FAMILIES.get(family, {})), tmp_path)
    model.export(tmp_path / "model.ms")
    for part in (np.s_[:], np.s_[:1, :5]):
        (found,) = wheel.predict(tmp_path / "model.ms", np.int32(IDS[part]), np.int32(MASK[part]))
        assert_close(found, model(IDS[part], MASK[part]))
