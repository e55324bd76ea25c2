"""The tokens of an example for a decoder, and which of them it learns to give."""

import bisect
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from mstrain.data.text.model import IGNORED, TextModel
from mstrain.data.text.records import ASSISTANT, Record

Span = tuple[int, int]

_MARK = "\ue000answer\ue001"


class Answered(NamedTuple):
    """Token ids, and the spans of them that count. Nothing follows the last span."""

    ids: list[int]
    spans: list[Span]


def answered(model: TextModel, record: Record) -> Answered:
    if record.messages is not None:
        return _Chat(model, record).answered()
    encoding = model.tokenizer.encode(record.text)
    first = 1 if record.start is None else max(1, _first_token(encoding.offsets, record.start))
    ids = _ended(model, encoding.ids)
    if first >= len(ids):
        raise ValueError("the text gives no token to learn")
    return Answered(ids, [(first, len(ids))])


def _first_token(offsets: list[Span], character: int) -> int:
    """The first that reaches past `character`. A space that is a token of its own may have no width."""
    return next((index for index, (_, end) in enumerate(offsets) if end > character), len(offsets))


def _ended(model: TextModel, ids: list[int]) -> list[int]:
    """`ids` with the model's end token, if it has one."""
    end = model.special_id("eos_token")
    ends = [*([] if end is None else [end]), *model.vocabulary.end_ids]
    return ids if not ends or (ids and ids[-1] in ends) else [*ids, ends[0]]


class _Chat:
    """Finds each answer by what the template gives for the messages before it, and for those up to it."""

    def __init__(self, model: TextModel, record: Record) -> None:
        self._model, self._messages, self._start = model, record.messages or [], record.start or 0
        self._variables = {} if record.tools is None else {"tools": record.tools}
        self._text = self._rendered(self._messages)
        encoding = model.tokenizer.encode(self._text, add_special_tokens=False)
        self._ids, self._ends = encoding.ids, [end for _, end in encoding.offsets]

    def _rendered(self, messages: list[dict[str, Any]], *, prompting: bool = False) -> str:
        from mstrain.formats.chat import render_chat

        return render_chat(self._model.vocabulary, messages, add_generation_prompt=prompting, **self._variables)

    def answered(self) -> Answered:
        turns = [index for index, message in enumerate(self._messages) if message["role"] == ASSISTANT]
        spans = [self._span(index) for index in turns if index >= self._start]
        # A template that marks no end leaves it to the next turn, which the last answer lacks.
        ids = self._ids[: spans[-1][1]]
        ids = ids if self._is_special(ids[-1]) else _ended(self._model, ids)
        return Answered(ids, [*spans[:-1], (spans[-1][0], len(ids))])

    def _span(self, index: int) -> Span:
        start, so_far = self._answer_start(index), self._rendered(self._messages[: index + 1])
        first = max(1, bisect.bisect_right(self._ends, start))
        if self._text.startswith(so_far):
            stop = self._turn_end(first, bisect.bisect_right(self._ends, len(so_far)))
        else:
            # The template writes a last answer otherwise than an earlier one, as with Qwen3's reasoning.
            ends = (at + 1 for at in range(first, len(self._ids)) if self._ids[at] in self._model.vocabulary.end_ids)
            stop = next(ends, first)
            stop = stop if self._text[start : self._ends[stop - 1]] in so_far else first
        if stop <= first:
            raise self._not_found(index)
        return first, stop

    def _answer_start(self, index: int) -> int:
        """Where generation would begin; or else where the template puts the content."""
        if index and self._text.startswith(prompt := self._rendered(self._messages[:index], prompting=True)):
            return len(prompt)
        marked = [message | {"content": _MARK} if at == index else message for at, message in enumerate(self._messages)]
        before, found, _ = self._rendered(marked).partition(_MARK)
        if not found or not self._text.startswith(before):
            raise self._not_found(index)
        return len(before)

    def _turn_end(self, first: int, stop: int) -> int:
        """`stop`, without what follows the end token, such as a line break: the model never gives that."""
        for is_end in (self._model.vocabulary.end_ids.__contains__, self._is_special):
            last = next((at for at in reversed(range(first, stop)) if is_end(self._ids[at])), None)
            if last is not None and not self._model.tokenizer.decode(self._ids[last + 1 : stop]).strip():
                return last + 1
        ends = [at + 1 for at in range(first, stop) if self._ids[at] in self._model.vocabulary.end_ids]
        return ends[-1] if ends else stop

    def _is_special(self, token: int) -> bool:
        decode = self._model.tokenizer.decode
        return decode([token], skip_special_tokens=True) != decode([token], skip_special_tokens=False)

    def _not_found(self, index: int) -> ValueError:
        return ValueError(
            f"the answer in message {index + 1} cannot be found in what the model's chat template makes of the chat. "
            "Write the example as a 'prompt' and a 'completion'."
        )


def windows(example: Answered, limit: int, opening: int | None) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Inputs and labels of at most `limit` tokens, in which each token of each span is a label once.

    Args:
        opening: The token with which a text begins. If the example has it, so has each window.
    """
    ids = np.array(example.ids, np.int32)
    opens = bool(ids[0] == opening)
    for begin, spans in _cuts(example.spans, limit, 1 + opens):
        end = spans[-1][1]
        x, y = ids[begin : end - 1].copy(), np.full(end - 1 - begin, IGNORED, np.int32)
        for first, stop in spans:
            y[first - 1 - begin : stop - 1 - begin] = ids[first:stop]
        if opens:
            x[0] = ids[0]
        yield x, y


def _cuts(spans: list[Span], limit: int, least_context: int) -> list[tuple[int, list[Span]]]:
    """Where each window begins, and its spans. A span that is too long for one keeps some of its prompt, and goes on."""
    cuts: list[tuple[int, list[Span]]] = []
    for first, stop in spans:
        if cuts and stop - cuts[-1][0] <= limit:
            cuts[-1][1].append((first, stop))
            continue
        context = max(limit // 4, least_context)
        while first < stop:
            begin = max(0, min(stop - limit, first - context))
            cuts.append((begin, [(first, min(stop, begin + limit))]))
            first = begin + limit
    return cuts
