"""The roles of stored tensors, and what a source may tell short of a role."""

from collections.abc import Mapping
from enum import Enum, StrEnum, auto
from typing import NamedTuple


class Role(StrEnum):
    """What training does with a stored float tensor."""

    WEIGHT = "weight"
    FROZEN = "frozen"
    """A weight that trains only if `trainable` matches it."""
    STATISTIC = "statistic"
    CONSTANT = "constant"


class TensorRole(NamedTuple):
    """A role, with the reason as a short phrase that `summary` shows."""

    role: Role
    reason: str = ""


class Origin(Enum):
    """What a stored tensor was, or was computed from, in the framework that exported it."""

    PARAMETER = auto()
    """A parameter, which may have been frozen."""
    STATE = auto()
    """A parameter or a buffer, and so no literal of the code."""


def with_role(roles: Mapping[str, TensorRole], *wanted: Role) -> tuple[str, ...]:
    """The names that have one of the `wanted` roles."""
    return tuple(name for name, found in roles.items() if found.role in wanted)
