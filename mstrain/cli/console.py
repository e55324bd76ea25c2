"""What the command writes."""

import json
import math
import re
import sys
from collections.abc import Mapping
from typing import Any

# The library's messages name its arguments; here they are options.
_OPTIONS = {
    "decimal='.' or ','": "--decimal . or --decimal ,",
    "give its encoding": "give --encoding",
    "Give layout, such as 'channels_last'": "Give --layout",
    "Name the label column": "Name the label column with --label",
    "name both in classes": "name both with --class",
    ", or edit model.metadata": "",
}


def printable(text: object) -> str:
    """Text from files and their names, on one line and unable to steer a terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in str(text))


def note(text: str) -> None:
    """One line on stderr."""
    print(printable(re.sub(r"\n\s*", " ", text)), file=sys.stderr, flush=True)


def explain(error: BaseException) -> str:
    """An error's message in the terms of the command line."""
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.filename}: {error.strerror}"
    message = re.sub(r"(?<!:)\n\s*", "; ", str(error)) or type(error).__name__
    for words, option in _OPTIONS.items():
        message = message.replace(words, option)
    return message


def as_json(value: Any) -> str:
    """Strict JSON, in which a number that is not finite is null."""
    return json.dumps(_plain(value), allow_nan=False)


def _plain(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
