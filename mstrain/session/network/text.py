"""Telling whether a model takes text, and whether it is a decoder."""

import dataclasses
import weakref

import numpy as np

from mstrain.data.text.model import TextModel
from mstrain.formats.language.decoder import DecoderConfig
from mstrain.formats.language.layers import LOGITS
from mstrain.formats.language.rope import RopeScaling
from mstrain.passes.lora import word_layers
from mstrain.session.network.core import Network

_PROBED_TOKENS = 4
_probed: "weakref.WeakKeyDictionary[Network, bool]" = weakref.WeakKeyDictionary()


def text_model(network: Network) -> TextModel:
    """The model as a loader of text sees it. Masks are left to the padding, unless the model takes one length."""
    model = TextModel(network.file.vocabulary, network.graph.inputs)
    if model.ids is None:
        return model
    inputs = model.inputs if model.fixed_length else network.padder.data_inputs
    return dataclasses.replace(model, inputs=inputs, is_decoder=is_decoder(network))


def is_decoder(network: Network) -> bool:
    """Whether the model scores the words of its own table at each position, and sees no later token there."""
    if _definition(network):
        return True
    if network not in _probed:
        model = TextModel(dataclasses.replace(network.file.vocabulary, special_tokens={}), network.graph.inputs)
        has_words = (
            model.ids
            and len(network.file.outputs[0].shape) == 3
            and word_layers(network.graph, network.graph.outputs[:1])
        )
        _probed[network] = bool(has_words) and _is_causal(network, model)
    return _probed[network]


def _definition(network: Network) -> DecoderConfig | None:
    config, outputs = network.file.architecture, network.file.outputs
    if not isinstance(config, DecoderConfig) or network.head:
        return None
    is_whole = [(spec.name, spec.shape[2:]) for spec in outputs] == [(LOGITS, (config.vocabulary_size,))]
    return config if is_whole else None


def _is_causal(network: Network, model: TextModel) -> bool:
    """Whether another last token leaves the earlier scores as they were. A masked language model's would change."""
    declared = model.inputs[0].shape[0]
    count, length = declared if isinstance(declared, int) else 2, model.fixed_length or _PROBED_TOKENS
    ids = np.full((max(count, 2), length), 2, np.int32)
    ids[1, -1] = 3
    batches = (model.batch(list(some)) for some in np.split(ids, len(ids) // count))
    scores = np.concatenate([network.run(network.inputs.arrange(x))[0] for x in batches])
    network.release()
    return scores.shape[:2] == ids.shape and abs(scores[0, :-1] - scores[1, :-1]).max() <= 1e-5 * abs(scores).max()


def keeps_examples_apart(network: Network) -> bool:
    """Whether examples that share a row, and have their own numbers in its mask, give their own results."""
    if not (config := _definition(network)):
        return False
    # These change their frequencies with the length of a row.
    ropes = filter(None, (config.rope, config.window_rope))
    return not any(rope.scaling == RopeScaling.DYNAMIC or rope.long_divisors for rope in ropes)
