"""A named optimizer with its options, as users write it."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from mstrain import checks

_SGD = {"weight_decay": 0.0, "momentum": 0.0, "nesterov": False}
_ADAM = {"weight_decay": 0.0, "betas": (0.9, 0.999), "epsilon": 1e-8}
DEFAULTS: dict[str, dict[str, Any]] = {
    "sgd": _SGD,
    "momentum": _SGD | {"momentum": 0.9},
    "adam": _ADAM,
    "adamw": _ADAM | {"weight_decay": 0.01},
}
"""The options of each rule. The defaults are PyTorch's."""

_FOR_ALL_WEIGHTS = ("clip_norm", "groups", "ema")


@dataclass(frozen=True, repr=False)
class Optimizer:
    """A named optimizer with its options. Rules and defaults are PyTorch's; an option that does not apply is refused.

    Example:
        >>> groups = {"*.bias": {"weight_decay": 0}, "layer4.*": {"rate_scale": 0.1}}
        >>> model.compile(Optimizer("adamw", weight_decay=0.05, clip_norm=1.0, groups=groups, ema=0.999), "cross_entropy")

    Attributes:
        name: "sgd", "momentum", "adam" or "adamw".
        weight_decay: "adamw" shrinks the weights, by default with 0.01. The others add it to the gradient.
        betas: Of "adam" and "adamw". By default (0.9, 0.999).
        epsilon: Of "adam" and "adamw". By default 1e-8.
        momentum: Of "sgd", by default 0, and of "momentum", by default 0.9.
        nesterov: Whether the momentum is Nesterov's.
        clip_norm: The largest norm of all the gradients together, as in `clip_grad_norm_`.
        groups: By glob pattern over weight names, other values for the five options above `clip_norm`, and `rate_scale`, a
            factor on the learning rate. The first pattern that matches a weight applies.
        ema: The decay of a moving average of the weights. All that reads the model's weights then gets the average.
    """

    name: str
    _: KW_ONLY
    weight_decay: float | None = None
    betas: tuple[float, float] | None = None
    epsilon: float | None = None
    momentum: float | None = None
    nesterov: bool | None = None
    clip_norm: float | None = None
    groups: Mapping[str, Mapping[str, Any]] | None = dataclasses.field(default=None, hash=False)
    ema: float | None = None

    def __post_init__(self) -> None:
        name = checks.choice("optimizer", self.name, DEFAULTS)
        given = {option: value for option, value in vars(self).items() if option != "name" and value is not None}
        groups = given.pop("groups", {})
        vars(self).update(DEFAULTS[name] | _checked(given, name, _FOR_ALL_WEIGHTS), name=name)
        _require_momentum("nesterov", self.settings())
        checks.instance("groups", groups, Mapping, "a dict of options by pattern")
        vars(self)["groups"] = {pattern: self._checked_group(pattern, groups[pattern]) for pattern in groups} or None

    def _checked_group(self, pattern: Any, options: Any) -> dict[str, Any]:
        place = f"groups[{checks.instance('groups', pattern, str, 'a pattern as each key')!r}]"
        checks.instance(place, options, Mapping, "a dict such as {'weight_decay': 0}")
        checked = _checked(options, self.name, ["rate_scale"], f"{place}: ")
        _require_momentum(f"{place}: nesterov", self.settings() | checked)
        return dict(sorted(checked.items()))

    def settings(self) -> dict[str, Any]:
        """The options of the rule, for the weights that are in no group."""
        return {option: getattr(self, option) for option in DEFAULTS[self.name]}

    def _changed(self) -> dict[str, Any]:
        """The options that differ from their defaults."""
        options = {each.name: getattr(self, each.name) for each in dataclasses.fields(self)[1:]}
        return {option: value for option, value in options.items() if value != DEFAULTS[self.name].get(option)}

    def __repr__(self) -> str:
        options = (f"{option}={value!r}" for option, value in self._changed().items())
        return f"Optimizer({', '.join([repr(self.name), *options])})"

    def __str__(self) -> str:
        return repr(self) if self._changed() else self.name


def _checked(options: Mapping[str, Any], name: str, others: Collection[str], place: str = "") -> dict[str, Any]:
    """Refuse what is neither an option of the rule `name` nor one of `others`."""
    known = [*DEFAULTS[name], *others]
    for option in options:
        if option in known:
            continue
        if takers := [repr(other) for other, defaults in DEFAULTS.items() if option in defaults]:
            raise ValueError(f"{place}{option}: {name!r} has no such option. It applies to {', '.join(takers)}.")
        raise ValueError(f"{place}expected options among {', '.join(known)}, got {option!r}")
    return {option: _CHECKS[option](place + option, value) for option, value in options.items()}


def _require_momentum(place: str, settings: Mapping[str, Any]) -> None:
    if settings.get("nesterov") and not settings["momentum"]:
        raise ValueError(f"{place}: it needs a momentum above 0")


def _non_negative(place: str, value: Any) -> float:
    return checks.number(place, value, minimum=0)


def _positive(place: str, value: Any) -> float:
    if checks.number(place, value) <= 0:
        raise ValueError(f"{place}: expected a number above 0, got {value!r}")
    return float(value)


def _decay(place: str, value: Any) -> float:
    if not 0 <= checks.number(place, value) < 1:
        raise ValueError(f"{place}: expected a number of at least 0 and below 1, got {value!r}")
    return float(value)


def _two_decays(place: str, value: Any) -> tuple[float, ...]:
    if len(checks.instance(place, value, (tuple, list), "two numbers")) != 2:
        raise ValueError(f"{place}: expected two numbers, got {value!r}")
    return tuple(_decay(place, beta) for beta in value)


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "weight_decay": _non_negative,
    "betas": _two_decays,
    "epsilon": _non_negative,
    "momentum": _non_negative,
    "nesterov": checks.flag,
    "rate_scale": _non_negative,
    "clip_norm": _positive,
    "ema": _decay,
}
