"""What Flower's mods mean for a device: which it cannot run, and which protect its data."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from flwr.app import Context, Message
from flwr.clientapp import mod as flower_mods

from mstrain.federated.privacy import Privacy

Handler = Callable[[Message, Context], Message]

_OLD_API = "flwr.client.mod"


class Mods:
    """The mods around a device's training, the first one outermost.

    Attributes:
        privacy: What Flower's own privacy mods among them call for, if there are any.
        may_protect: Whether any mod might be for privacy, which all but Flower's loggers of sizes might.
    """

    def __init__(self, mods: Iterable[Any]) -> None:
        self._mods = list(mods)
        plain = list(map(_unwrapped, self._mods))
        for mod in plain:
            _require_supported(mod)
        epsilons = [mod.epsilon for mod in plain if isinstance(mod, flower_mods.LocalDpMod)]
        clips = flower_mods.fixedclipping_mod in plain or flower_mods.adaptiveclipping_mod in plain
        self.privacy = Privacy() if clips else None
        if epsilons:
            self.privacy = Privacy(epsilon=min(epsilons))
        self.may_protect = any(mod not in (flower_mods.message_size_mod, flower_mods.arrays_size_mod) for mod in plain)

    def around(self, handler: Handler) -> Handler:
        for mod in reversed(self._mods):
            handler = functools.partial(_call, mod, handler)
        return handler


def _call(mod: Any, inner: Handler, message: Message, context: Context) -> Message:
    return mod(message, context, inner)


def _unwrapped(mod: Any) -> Any:
    return _unwrapped(mod.func) if isinstance(mod, functools.partial) else mod


def _require_supported(mod: Any) -> None:
    if not callable(mod):
        raise TypeError(f"mods: expected functions (message, context, call_next), got {mod!r}")
    name, module = getattr(mod, "__name__", type(mod).__name__), getattr(mod, "__module__", None) or ""
    if module.startswith(f"{_OLD_API}.secure_aggregation"):
        raise ValueError(
            f"mods: secure aggregation ({name}) is not supported, as Flower has it for its old API alone. "
            "The server would see each device's update."
        )
    if module.startswith(_OLD_API):
        raise ValueError(f"mods: {name} of {_OLD_API} is for Flower's old API. Import it from flwr.clientapp.mod.")
