"""The exceptions of the public API, and the form of their messages."""

from collections.abc import Iterable, Sequence

_MOST_REASONS = 50


class ModelError(ValueError):
    """A model is unreadable, unsupported or cannot be exported."""


def refuse(headline: str, reasons: Iterable[str]) -> None:
    """Raise one `ModelError` that lists all the reasons, if there are any."""
    if distinct := list(dict.fromkeys(reasons)):
        raise ModelError(itemized(headline, distinct))


def itemized(headline: str, reasons: Sequence[str]) -> str:
    """A message with one indented line for each of the first reasons."""
    lines = [f"{headline}:", *reasons[:_MOST_REASONS]]
    if len(reasons) > _MOST_REASONS:
        lines.append(f"and {len(reasons) - _MOST_REASONS} more")
    return "\n  ".join(lines)
