"""Checked access to the JSON files of a folder."""

from collections.abc import Callable, Mapping
from typing import Any

from mstrain import checks
from mstrain.errors import ModelError
from mstrain.graph.enums import Activation

FROM_TORCH = "Load the model with Transformers, and convert it with Model.from_torch."
_LARGEST = 2**31 - 1
_ACTIVATIONS = {
    "silu": Activation.SWISH,
    "swish": Activation.SWISH,
    "gelu": Activation.GELU,
    "gelu_python": Activation.GELU,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
    "gelu_new": Activation.GELU_TANH,
    "gelu_fast": Activation.GELU_TANH,
    "relu": Activation.RELU,
    "relu6": Activation.RELU6,
    "tanh": Activation.TANH,
    "sigmoid": Activation.SIGMOID,
}


def activation_name(kind: Activation) -> str:
    return next(name for name, known in _ACTIVATIONS.items() if known == kind)


class Settings:
    """A JSON object. Each getter gives its `default` for a setting that is absent or null, and refuses a wrong one."""

    def __init__(self, place: str, values: Mapping[str, Any]) -> None:
        self.place, self.values = place, values

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def error(self, message: str) -> ModelError:
        return ModelError(f"{self.place}: {message}")

    def count(self, key: str, default: int | None = None, *, minimum: int = 1) -> int:
        found = self._checked(checks.integer, key, default, minimum=minimum)
        if found > _LARGEST:
            raise self.error(f"{key}: expected at most {_LARGEST}, got {found}")
        return found

    def number(self, key: str, default: float | None = None) -> float:
        return self._checked(checks.number, key, default, minimum=0, maximum=1e30)

    def rate(self, key: str, default: float) -> float:
        return self._checked(checks.number, key, default, minimum=0, maximum=1)

    def positive(self, key: str, default: float | None = None) -> float:
        return self._checked(checks.number, key, default, minimum=1e-30, maximum=1e30)

    def flag(self, key: str, default: bool = False) -> bool:
        return self._checked(checks.flag, key, default)

    def text(self, key: str, default: str | None = None) -> str:
        return self._checked(checks.instance, key, default, kind=str, expectation="a text")

    def choice(self, key: str, options: Any, default: str | None = None) -> str:
        return self._checked(checks.choice, key, default, options=options)

    def activation(self, key: str, default: str) -> Activation:
        return _ACTIVATIONS[self.choice(key, _ACTIVATIONS, default)]

    def section(self, key: str) -> "Settings":
        values = self._checked(checks.instance, key, {}, kind=dict, expectation="an object")
        return Settings(f"{self.place}: {key}", values)

    def each(self, key: str, getter: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[Any, ...]:
        """The result of a getter for each entry of a list. A single value counts as a list of one."""
        found = self.values.get(key)
        entries = [] if found is None else found if isinstance(found, list) else [found]
        return tuple(getter(Settings(self.place, {key: entry}), key, *arguments, **options) for entry in entries)

    def padding_id(self, rows: int) -> int | None:
        """The row that `pad_token_id` names. A negative one counts from the end."""
        if not self.has("pad_token_id"):
            return None
        if (found := self.count("pad_token_id", minimum=-rows)) >= rows:
            raise self.error(f"pad_token_id: expected one of the {rows} tokens, got {found}")
        return found % rows

    def require(self, advice: str = FROM_TORCH, /, **supported: Any) -> None:
        """Refuse each of these settings, unless it is absent, empty or has the one value that is supported."""
        for key, value in supported.items():
            if self.values.get(key) not in (None, value, {}, []):
                raise self.error(f"the setting {key}={self.values[key]!r:.200} is not supported. {advice}")

    def _checked(self, check: Callable[..., Any], key: str, default: Any, **options: Any) -> Any:
        try:
            return check(key, self.values[key] if self.has(key) else default, **options)
        except (TypeError, ValueError, OverflowError) as error:
            raise self.error(str(error)[:400]) from error
