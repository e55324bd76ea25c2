"""Turning messages into text by a model's chat template, as Transformers does.

A template is a stranger's program. It runs in Jinja's sandbox, with limits on its time and on the size of its values.
"""

import contextvars
import datetime
import functools
import json
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2 import ext, nodes, sandbox, visitor

from mstrain.errors import ModelError
from mstrain.formats.vocabulary import Vocabulary

MOST_SECONDS = 2.0
"""The CPU time of one rendering."""
SPARE_CHARACTERS = 1_000_000
"""What a template may write beyond eight times the text of its arguments."""
_INTEGER_BITS = 4096
# These make as many characters as a number among their arguments says.
_PADDING = frozenset({"center", "ljust", "rjust", "zfill", "expandtabs", "indent", "batch", "slice", "tojson"})


def render_chat(
    vocabulary: Vocabulary, messages: Sequence[Mapping[str, Any]], *, add_generation_prompt: bool = False, **more: Any
) -> str:
    """The text of a conversation. It has its special tokens, so encode it with `add_special_tokens=False`.

    Args:
        add_generation_prompt: End with the opening of the assistant's next turn.
        more: Other variables of the template, such as `tools`.

    Raises:
        ValueError: If there is no template, or it does not take these messages.
        ModelError: If the template is damaged, or goes past a limit.
    """
    if not vocabulary.chat_template:
        raise ValueError("messages: the model has no chat template. Use plain text, or the model's instruct version.")
    template = _compiled(vocabulary.chat_template)
    given = {"tools": None, "documents": None, **vocabulary.special_tokens, **more, "messages": messages}
    budget = _Budget(time.thread_time() + MOST_SECONDS, SPARE_CHARACTERS + 8 * len(repr(given)))
    token = _budget.set(budget)
    try:
        return _Sandbox.concat(template.generate(given, add_generation_prompt=add_generation_prompt))
    except ModelError:
        raise
    except (sandbox.SecurityError, RecursionError, OverflowError, MemoryError) as error:
        raise ModelError(f"the chat template does what no template may: {error}") from error
    except (jinja2.TemplateError, ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(f"messages: the model's chat template refuses them: {error}") from error
    finally:
        _budget.reset(token)


class _Budget(NamedTuple):
    deadline: float
    size: int


_budget = contextvars.ContextVar[_Budget]("budget")


def _spend(size: int = 0) -> None:
    budget = _budget.get()
    if size > budget.size:
        raise ModelError(f"the chat template makes a value past the limit of {budget.size} characters")
    if time.thread_time() > budget.deadline:
        raise ModelError(f"the chat template runs past the limit of {MOST_SECONDS:g} seconds")


def _size(value: Any) -> int:
    """About the length of `value` as text."""
    if isinstance(value, str):
        return len(value)
    if not isinstance(value, list | tuple | dict):
        return 1
    _spend()
    return 1 + sum(map(_size, value.items() if isinstance(value, dict) else value))


def _measured(value: Any) -> Any:
    _spend(_size(value))
    return value


def _timed(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _spend()
        yield item


def _foresee(name: str, arguments: Sequence[Any]) -> None:
    """Refuse a method or a filter whose result could be too large to measure afterwards."""
    texts = [argument for argument in arguments if isinstance(argument, str)]
    if name in _PADDING:
        width = max((argument for argument in arguments if isinstance(argument, int)), default=0)
        _spend(width * (1 + sum(text.count("\n") + text.count("\t") for text in texts)))
    elif name == "replace" and len(texts) == 3:
        _spend(texts[0].count(texts[1]) * len(texts[2]))
    elif name == "join" and texts:
        counts = (len(argument) for argument in arguments if isinstance(argument, list | tuple | range))
        _spend(max(counts, default=len(texts[0]) if len(texts) > 1 else 0) * len(texts[-1]))


def _foreseeing(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def run(*arguments: Any, **options: Any) -> Any:
        _foresee(name, (*arguments, *options.values()))
        return function(*arguments, **options)

    return run


class _Sandbox(sandbox.ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})

    @staticmethod
    def concat(pieces: Iterable[str]) -> str:
        kept, size = [], 0
        for piece in pieces:
            _spend(size := size + len(piece))
            kept.append(piece)
        return "".join(kept)

    def call(self, context: Any, function: Any, /, *arguments: Any, **options: Any) -> Any:
        _foresee(getattr(function, "__name__", ""), (getattr(function, "__self__", None), *arguments))
        _spend()
        return _measured(super().call(context, function, *arguments, **options))

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            if left.bit_length() * (right if operator == "**" else 1) > _INTEGER_BITS:
                raise OverflowError(f"it computes a number of more than {_INTEGER_BITS} bits")
        elif operator == "*" and isinstance(count := left if isinstance(left, int) else right, int):
            _spend(count * _size(right if count is left else left))
        return _measured(super().call_binop(context, operator, left, right))


class _Metering(visitor.NodeTransformer):
    """Makes each loop watch the time, and each expression that can grow a value measure it."""

    def generic_visit(self, node: nodes.Node, *arguments: Any, **options: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = self._through("timed", node.iter)
        is_tuple = isinstance(node, nodes.Tuple) and node.ctx == "load"
        grows = is_tuple or isinstance(node, nodes.Concat | nodes.List | nodes.Dict | nodes.Filter)
        return self._through("measured", node) if grows else node

    @staticmethod
    def _through(name: str, node: nodes.Node) -> nodes.Filter:
        return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class _AssistantTag(ext.Extension):
    """`{% generation %}` marks the assistant's text for Transformers, and writes it as it is."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter sorts keys, and escapes what HTML would read."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@functools.lru_cache(maxsize=8)
def _compiled(source: str) -> jinja2.Template:
    # The optimiser would evaluate constant expressions outside the limits.
    jinja = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[_AssistantTag, ext.loopcontrols], optimized=False
    )
    filters: dict[str, Any] = {**jinja.filters, "tojson": _to_json, "timed": _timed, "measured": _measured}
    jinja.filters = {name: _foreseeing(name, function) for name, function in filters.items()}
    del jinja.globals["lipsum"]
    jinja.globals["raise_exception"] = _raise_exception
    jinja.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    token = _budget.set(_Budget(time.thread_time() + MOST_SECONDS, SPARE_CHARACTERS))
    try:
        return jinja.from_string(_Metering().visit(jinja.parse(source)).set_environment(jinja))
    except (jinja2.TemplateError, RecursionError, SyntaxError) as error:
        raise ModelError(f"the chat template is damaged: {error}") from error
    finally:
        _budget.reset(token)
