"""Checks that every format's reader makes."""

import json
from typing import Any

from mstrain.errors import ModelError
from mstrain.graph import limits


def require_file_size(size: int) -> None:
    if size > limits.FILE_BYTES:
        raise ModelError(f"the file has {size} bytes, past the limit of {limits.FILE_BYTES}")


def json_object(text: str | bytes, place: str) -> dict[str, Any]:
    """The JSON object that a file holds at `place`."""
    try:
        found = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{place} is not valid JSON: {error}") from error
    if not isinstance(found, dict):
        raise ModelError(f"{place} must be a JSON object, got {type(found).__name__}")
    return found
