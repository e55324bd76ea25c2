"""The exceptions of the public API."""

from collections.abc import Iterable

_MOST_REASONS = 50


class ModelError(ValueError):
    """A model is unreadable, unsupported or cannot be exported."""


def refuse(headline: str, reasons: Iterable[str]) -> None:
    """Raise one `ModelError` that lists all the reasons, if there are any."""
    distinct = list(dict.fromkeys(reasons))
    if len(distinct) > _MOST_REASONS:
        distinct[_MOST_REASONS:] = [f"and {len(distinct) - _MOST_REASONS} more"]
    if distinct:
        raise ModelError("\n  ".join([f"{headline}:", *distinct]))
