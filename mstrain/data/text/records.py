"""The texts, chats and labels in a file of JSON Lines or of plain text."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from mstrain import checks
from mstrain.data.labels import listed

TEXT_NAMES = ("text", "sentence", "content", "review", "message", "body", "comment")
"""What people call the texts among columns or a record's entries, the likeliest first."""
ASSISTANT = "assistant"

_ROLES = ("system", "developer", "user", ASSISTANT, "tool", "ipython", "function")


class Record(NamedTuple):
    """One example as its file has it.

    Attributes:
        line: Where it starts, from 1.
        text: The whole text, unless it is a chat.
        start: The character, or the message, from which on the model learns to answer. None for a text without a prompt.
        tools: What a chat's template is told of the functions that may be called.
    """

    line: int
    text: str = ""
    messages: list[dict[str, Any]] | None = None
    start: int | None = None
    tools: Any = None


def read_text(path: str) -> str:
    """A file in UTF-8, with its lines ended as on Unix."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: it is not UTF-8 text. Save the file as UTF-8.") from error
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"{path}, line {line}: it has a zero byte, so it is not UTF-8 text. Save the file as UTF-8.")
    return text


def numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    """The lines that are not blank. `splitlines` would also cut at characters that JSON allows within a string."""
    return ((number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip())


def json_objects(path: str, text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in numbered_lines(text):
        try:
            values = json.loads(line.removeprefix("\ufeff"))
            # Half of a surrogate pair is valid JSON, but no text.
            json.dumps(values, ensure_ascii=False).encode()
        except (ValueError, RecursionError) as error:
            reason = f"{error.msg} at character {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
            raise ValueError(f"{path}, line {number}: expected a JSON object on each line: {reason}") from error
        if not isinstance(values, dict):
            raise ValueError(f"{path}, line {number}: expected a JSON object on each line, got {line.strip()!r:.60}")
        yield number, values


def record_of(line: int, values: Mapping[str, Any], text: str | None) -> Record:
    """The example in a JSON object. `text` names the entry that holds it."""
    given = {name: value for name, value in values.items() if value is not None}
    if text is None and "messages" in given:
        return _chat(line, _messages("messages", given["messages"]), 0, given)
    if text is None and "prompt" in given and "completion" in given:
        prompt, completion = given["prompt"], given["completion"]
        if isinstance(prompt, list):
            messages = _messages("prompt", prompt)
            return _chat(line, messages + _messages("completion", completion), len(messages), given)
        return Record(line, _text("prompt", prompt) + _text("completion", completion), start=len(prompt))
    name = text or next((name for name in TEXT_NAMES if name in given), None)
    if name not in given:
        wanted = repr(text) if text else "'messages', 'prompt' and 'completion', or 'text'"
        raise ValueError(f"expected {wanted}, got {listed(given) or 'nothing'}")
    return Record(line, _text(str(name), given[name]))


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"expected text as {name!r}, got {value!r:.60}")
    return value


def _messages(name: str, values: Any) -> list[dict[str, Any]]:
    if not isinstance(values, list) or not values:
        raise ValueError(f"expected a list of messages as {name!r}, got {values!r:.60}")
    return [_message(f"message {number} of {name!r}", message) for number, message in enumerate(values, 1)]


def _message(place: str, message: Any) -> dict[str, Any]:
    if not isinstance(message, dict) or "role" not in message or not {"content", "tool_calls"} & message.keys():
        raise ValueError(f"{place}: expected an object with a 'role' and a 'content', got {message!r:.80}")
    # Most templates would take a misspelt role, and its answer would then not count.
    if (role := message["role"]) not in _ROLES:
        raise ValueError(f"{place}: expected one of the roles {listed(_ROLES)}, got {role!r:.40}.{_nearest(role)}")
    content = message.get("content")
    if isinstance(content, list) and all(isinstance(part, dict) and type(part.get("text")) is str for part in content):
        content = "".join(part["text"] for part in content)
    if content is None and message.get("tool_calls"):
        content = ""
    if not isinstance(content, str) or (role == ASSISTANT and not content.strip() and not message.get("tool_calls")):
        raise ValueError(f"{place}: expected text as its 'content', got {content!r:.60}")
    return {name: value for name, value in message.items() if value is not None} | {"content": content}


def _nearest(role: Any) -> str:
    return checks.suggestion(str(role).lower(), _ROLES)


def _chat(line: int, messages: list[dict[str, Any]], start: int, values: Mapping[str, Any]) -> Record:
    if not any(message["role"] == ASSISTANT for message in messages[start:]):
        raise ValueError(f"the chat has no answer: no message has the role {ASSISTANT!r}")
    return Record(line, messages=messages, start=start, tools=values.get("tools"))
