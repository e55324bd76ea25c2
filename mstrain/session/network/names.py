"""Finding the weights that users name."""

import fnmatch
from collections.abc import Collection, Mapping, Sequence

from mstrain import checks


def matches(pattern: str, names: Collection[str], aliases: Mapping[str, str]) -> list[str]:
    """The `names` that a glob pattern matches, by their own name or their layer's."""

    def fits(spelling: str) -> bool:
        return spelling == pattern or fnmatch.fnmatchcase(spelling, pattern)

    return [name for name in names if fits(name) or (name in aliases and fits(aliases[name]))]


def matching(place: str, patterns: Sequence[str], names: Collection[str], aliases: Mapping[str, str]) -> list[str]:
    """The `names` that any of the patterns matches. Every pattern must match one."""
    found = set()
    for pattern in patterns:
        if not (matched := matches(pattern, names, aliases)):
            known = [aliases.get(name, name) for name in names]
            hint = checks.suggestion(pattern, known) or f" The weights are {checks.first_few(known, 6)}"
            raise ValueError(f"{place}: the pattern {pattern!r} matches no weight.{hint}")
        found.update(matched)
    return [name for name in names if name in found]
