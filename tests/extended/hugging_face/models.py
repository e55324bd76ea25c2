"""Tiny random models of Transformers, and the comparison with them."""

import numpy as np
import torch
import torch.nn.functional as F
import transformers

import mstrain

TOKENS = 40
IDS = np.random.default_rng(0).integers(3, TOKENS, (3, 11))
IDS[0, 4] = 1  # The pad token, where the mask lets it through.
MASK = np.ones_like(IDS)
MASK[1, 7:] = MASK[2, :3] = 0
IDS[MASK == 0] = 1

_SIZES = {"vocab_size": TOKENS, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "pad_token_id": 1}
_DECODER = _SIZES | {"intermediate_size": 48, "num_key_value_heads": 2, "max_position_embeddings": 64}
_ENCODER = _SIZES | {"intermediate_size": 48, "max_position_embeddings": 16}
_DEFAULTS = {
    "bert": _ENCODER,
    "roberta": _ENCODER,
    "xlm-roberta": _ENCODER,
    "distilbert": _SIZES | {"hidden_dim": 48, "max_position_embeddings": 16},
}


def random_module(family, head="ForCausalLM", **settings):
    """Norms and biases start as ones and zeros, which hide faults, so every weight is drawn again."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **_DEFAULTS.get(family, _DECODER) | settings)
    module = getattr(transformers, f"AutoModel{head}").from_config(config)
    for weight in module.parameters():
        torch.nn.init.normal_(weight, std=0.15 if weight.ndim > 1 else 0.5)
    return module.eval()


def loaded(module, folder, **options):
    module.save_pretrained(folder, **options)
    return mstrain.Model.load(folder)


def first_output(module, ids=IDS, mask=MASK):
    return module(input_ids=torch.tensor(ids), attention_mask=torch.tensor(mask))[0]


def assert_close(found, expected, tolerance=1e-4, floor=0, name=""):
    expected = expected.detach().numpy() if isinstance(expected, torch.Tensor) else expected
    assert found.shape == expected.shape, name
    assert np.linalg.norm(found - expected) <= tolerance * np.linalg.norm(expected) + floor, name


def assert_same_gradients(model, module, ids=IDS, mask=MASK):
    """The outputs at every position, and every weight's gradient of a cross-entropy over the last axis."""
    expected = first_output(module, ids, mask)
    assert_close(model(ids, mask), expected)
    labels = np.random.default_rng(1).integers(expected.shape[-1], size=expected.shape[:-1])
    if labels.shape == mask.shape:
        labels[mask == 0] = -100
    F.cross_entropy(expected.flatten(0, -2), torch.tensor(labels).flatten()).backward()
    model.compile("sgd", mstrain.Loss("cross_entropy", from_logits=True, class_axis=-1))
    found = model.gradients((ids, mask), labels)
    wanted = {name: weight.grad for name, weight in module.named_parameters() if weight.grad is not None}
    assert found.keys() == wanted.keys()
    # The gradient of the keys' bias is 0, but for rounding.
    floor = 1e-6 * max(float(gradient.norm()) for gradient in wanted.values())
    for name, gradient in wanted.items():
        assert_close(found[name], gradient, floor=floor, name=name)
