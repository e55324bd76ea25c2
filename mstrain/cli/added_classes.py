"""`--add-classes`: finding the classes that the data has and the model lacks."""

from collections.abc import Sequence

import numpy as np

from mstrain import Model
from mstrain.cli import sources, task
from mstrain.cli.console import listed, note
from mstrain.data import Loader


def extended(model: Model, loaders: Sequence[Loader], named: list[str] | None) -> Model:
    """The model with the classes of `loaders` after its own. `named` has the old classes, and perhaps the new ones."""
    count = task.count_of_outputs(model)
    old = model.metadata.get("classes")
    if named and (len(named) < count or (old and named[:count] != old)):
        raise ValueError(f"classes: expected the model's {count} classes first{f', {listed(old)}' if old else ''}")
    old = old or (named or [str(number) for number in range(count)])[:count]
    is_unnamed = not named and "classes" not in model.metadata
    model.metadata["classes"] = old
    new = (named or [])[count:] or _new_classes(model, loaders, old)
    if not new:
        raise ValueError(f"add_classes: the data has no class besides the model's {listed(old)}")
    if is_unnamed and len(new) > count:
        raise ValueError(
            f"add_classes: the model records no names, so {listed(new)} would all be new. "
            f"Name its {count} classes with --class, then the new ones."
        )
    note(f"Adding {listed(new)} to the model's {count} classes")
    return model.add_classes(new)


def _new_classes(model: Model, loaders: Sequence[Loader], old: list[str]) -> list[str]:
    known, new = {name.casefold(): name for name in old}, []
    for data in loaders:
        # Binding settles which column of a table holds the labels.
        for name in _classes(sources.bound(data, model, classes=False), old):
            if name.casefold() not in known:
                known[name.casefold()] = name
                new.append(name)
            elif (other := known[name.casefold()]) != name and name not in old:
                raise ValueError(
                    f"{data.source}: {name!r} is nearly {other!r}. Spell them alike, or name all classes with --class."
                )
    return new


def _classes(data: Loader, old: list[str]) -> list[str]:
    labels = task.labels_of(data)
    if "classes" in data.metadata:
        return data.metadata["classes"]
    if not data.has_whole_labels or labels.size > len(labels):
        raise ValueError(f"{data.source}: its labels do not name one class each. Name all classes with --class.")
    numbers = np.unique(labels[labels >= 0]).astype(int)
    if all(map(str.isdecimal, old)):
        return list(map(str, numbers))
    if numbers.max(initial=0) >= len(old):
        raise ValueError(f"{data.source}: the class {numbers.max()} has no name. Name all classes with --class.")
    return []


def note_missing(model: Model, data: Loader) -> None:
    """Name the classes of which `data` has no example."""
    labels = task.labels_of(data)
    if labels.size == len(labels):
        present = set(np.unique(labels).tolist())
        if missing := [name for number, name in enumerate(model.metadata["classes"]) if number not in present]:
            note(f"Note: the data has no example of {listed(missing)}. The model will forget a class without some.")
