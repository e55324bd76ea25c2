"""Writes api.md from the docstrings of the public names: python -m docs.write_api"""

import inspect
import re
from pathlib import Path

import mstrain
from mstrain import callbacks, data, metrics

PAGE = Path(__file__).with_name("api.md")
INTRODUCTION = """# API reference

Written from the docstrings by `python -m docs.write_api`. [`mstrain.federated`](federated.md) and
[`mstrain.coreml`](coreml.md) have their own pages. Bad arguments and data raise `ValueError` or `TypeError`."""
WITH_MEMBERS = (mstrain.Model, callbacks.Callback, callbacks.History, metrics.Metric, data.Dataset)


def call(function):
    parameters = inspect.signature(function).parameters.values()
    plain = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return str(inspect.Signature(plain))


def prose(thing):
    """The docstring, with its sections as Markdown."""
    parts = []
    for part in inspect.cleandoc(thing.__doc__ or "").split("\n\n"):
        title, _, body = part.partition(":\n")
        if title == "Example":
            part = f"```pycon\n{inspect.cleandoc(chr(10) + body)}\n```"
        elif title in ("Args", "Attributes", "Raises"):
            items = re.sub(r"^    (\S+):", r"- `\1`:", body, flags=re.MULTILINE).replace("\n        ", "\n  ")
            part = items if title == "Args" else f"{title}:\n\n{items}"
        elif title == "Returns":
            part = f"Returns: {' '.join(body.split())}"
        parts.append(part)
    return "\n\n".join(parts)


def entries(name, thing):
    is_made_by_users = thing not in (mstrain.Model, mstrain.ModelError, callbacks.History, callbacks.Run)
    yield f"### `{name}{call(thing) if is_made_by_users else ''}`\n\n{prose(thing)}"
    for member_name, member in vars(thing).items() if thing in WITH_MEMBERS else ():
        bound = getattr(thing, member_name)
        if not member_name.startswith("_") and bound.__doc__ and hasattr(member, "__get__"):
            yield f"#### `{name}.{member_name}{call(bound) if callable(bound) else ''}`\n\n{prose(bound)}"


def page():
    parts = [INTRODUCTION]
    for module in (mstrain, callbacks, metrics, data):
        parts.append(f"## `{module.__name__}`")
        parts += [entry for name in module.__all__ for entry in entries(name, getattr(module, name))]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
