"""From a prompt to new tokens, and from those to text."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mstrain import checks
from mstrain.formats.vocabulary import Vocabulary
from mstrain.passes.analysis.outputs import Scale
from mstrain.session.generating import decoders
from mstrain.session.generating.sampling import Sampler
from mstrain.session.network.core import Network
from mstrain.session.network.outputs import output_meaning

# A bare tokenizer does not say which of its special tokens end a text.
_USUAL_ENDS = (
    "</s>",
    "<eos>",
    "<end_of_turn>",
    "<|im_end|>",
    "<|end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
)
_PARTIAL = "\ufffd"  # what the first bytes of a character decode as


class Generation:
    """One answer. The arguments are checked at once, and tokens are computed as they are asked for."""

    def __init__(
        self, network: Network, prompt: Any, max_tokens: int, temperature: float, top_p: float, seed: int
    ) -> None:
        decoders.require_decoder(network)
        self._network, self._prompt, self._vocabulary = network, prompt, network.file.vocabulary
        self._count = checks.integer("max_tokens", max_tokens, minimum=0)
        self._choose = Sampler(temperature, top_p, seed)
        self._is_text = isinstance(prompt, str) or _is_chat(prompt)
        self._ids = _checked_ids(network, _encoded(self._vocabulary, prompt) if self._is_text else prompt)
        self._ends = _end_ids(self._vocabulary)
        if most := decoders.most_tokens(network):
            if len(self._ids) > most:
                raise ValueError(f"prompt: the model takes at most {most} tokens, got {len(self._ids)}")
            self._count = min(self._count, most - len(self._ids) + 1)

    def whole(self) -> Any:
        """The new text, or the new ids in the form of the prompt's."""
        ids = list(self._tokens())
        if self._is_text:
            return self._text(ids)
        return ids if isinstance(self._prompt, Sequence) else np.array(ids, np.int64, ndmin=np.ndim(self._prompt))

    def pieces(self) -> Iterator[Any]:
        """The same as it comes: pieces of text that end in whole characters, or ids."""
        return self._text_pieces() if self._is_text else self._tokens()

    def _tokens(self) -> Iterator[int]:
        if not self._count:
            return
        network, ids, graph = self._network, list(self._ids), self._network.graph
        next_logits = decoders.start_decoding(network, len(ids) + self._count - 1)
        gives_probabilities = (
            not network.file.architecture and output_meaning(network.file).scale == Scale.PROBABILITIES
        )
        for _ in range(self._count):
            if network.graph is not graph:
                raise ValueError("stream: the model's layers or adapters were replaced in the middle of the answer")
            logits = next_logits(ids)
            if gives_probabilities:
                with np.errstate(divide="ignore"):
                    logits = np.log(logits)
            ids.append(self._choose(logits))
            yield ids[-1]
            if ids[-1] in self._ends:
                return

    def _text(self, ids: Sequence[int]) -> str:
        return self._vocabulary.tokenizer.decode([token for token in ids if token not in self._ends])

    def _text_pieces(self) -> Iterator[str]:
        ids, sent = [], 0
        for token in self._tokens():
            ids.append(token)
            # A token's text depends on its neighbours, so all are decoded again.
            if piece := self._text(ids).rstrip(_PARTIAL)[sent:]:
                sent += len(piece)
                yield piece
        if rest := self._text(ids)[sent:]:
            yield rest


def _is_chat(prompt: Any) -> bool:
    return isinstance(prompt, Sequence) and any(isinstance(item, Mapping) for item in prompt)


def _encoded(vocabulary: Vocabulary, prompt: Any) -> list[int]:
    tokenizer = vocabulary.tokenizer
    if tokenizer is None:
        raise ValueError("prompt: the model has no tokenizer. Set model.tokenizer, or pass token ids.")
    if tokenizer.truncation or tokenizer.padding:
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.no_truncation()
        tokenizer.no_padding()
    if isinstance(prompt, str):
        return tokenizer.encode(prompt).ids
    from mstrain.formats.chat import render_chat

    for number, message in enumerate(prompt):
        if not (isinstance(message, Mapping) and "role" in message and message.keys() & {"content", "tool_calls"}):
            raise ValueError(f"prompt[{number}]: expected a dict with a 'role' and a 'content', got {message!r}")
    return tokenizer.encode(render_chat(vocabulary, prompt, add_generation_prompt=True), add_special_tokens=False).ids


def _checked_ids(network: Network, prompt: Any) -> list[int]:
    expectation = "prompt: expected one text, one list of messages or one row of token ids"
    try:
        ids = checks.numeric("prompt", prompt)
    except (TypeError, ValueError):
        raise TypeError(f"{expectation}, got {type(prompt).__name__} {prompt!r:.60}") from None
    if not ids.size:
        raise ValueError("prompt: it has no tokens, and the model needs one to go on from")
    if ids.dtype.kind not in "iu" or ids.shape not in ((ids.size,), (1, ids.size)):
        raise TypeError(f"{expectation}, got {ids.dtype} of shape {ids.shape}")
    name = decoders.ids_input(network)
    network.inputs.check_ids(name, "prompt", ids.reshape(1, -1))
    return ids.reshape(-1).tolist()


def _end_ids(vocabulary: Vocabulary) -> set[int]:
    if vocabulary.end_ids or vocabulary.tokenizer is None:
        return set(vocabulary.end_ids)
    added = vocabulary.tokenizer.get_added_tokens_decoder()
    return {number for number, token in added.items() if token.content in _USUAL_ENDS}
