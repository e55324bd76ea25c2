"""What `trainable=` selects."""

from collections.abc import Collection, Sequence
from typing import Any

from mstrain import checks
from mstrain.passes.analysis.roles import Role, running_statistics, size_sources, with_role
from mstrain.session.network.core import Network
from mstrain.session.network.names import matches, matching


def choose_trainable(
    network: Network, weights: Sequence[str], patterns: Any, adapters: Collection[str]
) -> tuple[str, ...]:
    """The tensors that `trainable=patterns` selects among `weights`, the `adapters` and the constants.

    Patterns that start with "!" exclude, wherever they stand. If there are no others, they subtract from the default.
    """
    default = [name for name in network.default_trainable if name in weights]
    head = [name for name in default if name in network.head]
    texts = () if patterns is None else checks.texts("trainable", patterns)
    excluding = [text[1:] for text in texts if text.startswith("!") and text not in network.file.roles]
    including = [text for text in texts if not text.startswith("!") or text in network.file.roles]
    if patterns is None or (excluding and not including):
        chosen = head if adapters else default
    else:
        chosen = _included(network, weights, including)
        # Patterns that only unfreeze parts of a backbone leave its head training.
        if adapters or (chosen and network.head.isdisjoint(chosen)):
            chosen += head
    stored = dict.fromkeys([*weights, *adapters, *network.file.roles])
    excluded = set(matching("trainable", excluding, stored, network.file.aliases))
    for pattern in excluding:
        if set(matches(pattern, stored, network.file.aliases)) <= set(network.statistics):
            raise ValueError(
                f"trainable: '!{pattern}' matches only running statistics, which move whenever their BatchNorm's scale or "
                "offset trains. Exclude those, or pass freeze_batch_norm=True."
            )
    trainable = tuple(name for name in dict.fromkeys([*chosen, *adapters]) if name not in excluded)
    if not trainable:
        raise ValueError("trainable: nothing would train" if weights else "compile: the model has no weights to train")
    return trainable


def _included(network: Network, weights: Sequence[str], patterns: Sequence[str]) -> list[str]:
    """The `weights` that the patterns match, and the constants that they name exactly."""
    roles, aliases = network.file.roles, network.file.aliases
    constants = with_role(roles, Role.CONSTANT)
    by_spelling = {spelling: name for name in constants for spelling in (aliases.get(name, name), name)}
    globs = [pattern for pattern in patterns if pattern not in by_spelling]
    for pattern in globs:
        if not matches(pattern, weights, aliases) and (found := matches(pattern, constants, aliases)):
            raise ValueError(
                f"trainable: the pattern {pattern!r} matches no weight, only constants such as {found[0]!r} "
                f"({roles[found[0]].reason}). A constant trains only if its exact name is given."
            )
    promoted = [by_spelling[pattern] for pattern in patterns if pattern in by_spelling]
    _refuse_untrainable(network, [*promoted, *(pattern for pattern in globs if pattern in network.statistics)])
    return [*matching("trainable", globs, weights, aliases), *promoted]


def _refuse_untrainable(network: Network, names: Sequence[str]) -> None:
    if not names:
        return
    statistics, sizes = running_statistics(network.graph), size_sources(network.graph)
    for name in names:
        if name in statistics:
            raise ValueError(
                f"trainable: {name!r} matches no weight, but a running statistic. "
                "It has no gradient, and moves when its BatchNorm's scale or offset trains."
            )
        if name in sizes:
            raise ValueError(f"trainable: {name!r} cannot train, since a size follows from it")
