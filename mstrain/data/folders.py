"""What the loaders with a file for each example share: finding the files, their classes, and the damaged ones."""

import os
import re
import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import numpy as np

from mstrain import checks
from mstrain.data import digests
from mstrain.data.loader import HELD_OUT_NAMES, NUMBERED_CLASSES, Loader
from mstrain.errors import itemized
from mstrain.files import PathLike

T = TypeVar("T")

_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN")
_TRAINING = frozenset({"train", "training"})
_HELD_OUT = frozenset({*HELD_OUT_NAMES, "eval", "evaluation", "holdout"})
_READING_THREADS, _READ_AT_ONCE = 4, 64


class FileLoader(Loader):
    """Examples that have a file each.

    Attributes:
        paths: The file of each example.
        SUFFIXES: The suffixes of the files that count as examples in a folder.
    """

    SUFFIXES: ClassVar[tuple[str, ...]]
    _NOUN: ClassVar[str]
    """What messages call the files."""
    _UNREADABLE: ClassVar[frozenset[str]]
    _LEFT_OUT: ClassVar[str]
    """The warning for a `count` of files with those suffixes, of which `name` is one."""

    def __init__(
        self, paths: PathLike | Iterable[PathLike], labels: Any = None, *, classes: Iterable[Any] | None = None
    ) -> None:
        given = [os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
        self.paths = [found for path in given for found in self._search(path)]
        source = given[0] if len(given) == 1 else f"the list of {self._NOUN}"
        if not self.paths:
            raise ValueError(f"{source}: found no {self._NOUN}")
        if labels is not None and len(labels) != len(self):
            raise ValueError(f"labels: expected one for each of the {len(self)} {self._NOUN}, got {len(labels)}")
        super().__init__(source, None if labels is None else np.asarray(labels), classes)
        # Bound copies share this, so that a second `fit` does not decode all again.
        self._verified: set[int] = set()

    def __len__(self) -> int:
        return len(self.paths)

    @abstractmethod
    def _decode(self, path: str) -> object:
        """Read a file ahead of training. A ValueError says what is wrong with it."""

    def verify(self) -> None:
        state = hash((state_of(self.paths), repr(self._preprocessing())))
        if state not in self._verified:
            self._for_all(lambda index: self._decode(self.paths[index]))
            self._verified.add(state)

    def _for_all(self, read: Callable[[int], T], noun: str | None = None) -> list[T]:
        """What `read` gives for each example, or one error that lists all for which it fails."""

        def attempt(start: int) -> tuple[list[T], list[str]]:
            results, faults = [], []
            for index in range(start, min(start + _READ_AT_ONCE, len(self))):
                try:
                    results.append(read(index))
                except ValueError as error:
                    faults.append(str(error))
                except OSError as error:
                    faults.append(f"{error.filename or self.paths[index]}: {error.strerror}")
            return results, faults

        with ThreadPoolExecutor(min(_READING_THREADS, os.cpu_count() or 1)) as threads:
            parts = list(threads.map(attempt, range(0, len(self), _READ_AT_ONCE)))
        if faults := [fault for _, faults in parts for fault in faults]:
            share = f"{len(faults)} of the {len(self)} {noun or self._NOUN}"
            raise ValueError(itemized(f"{self._source}: {share} cannot be read. Remove or replace them", faults))
        return [result for results, _ in parts for result in results]

    def take(self, indices: np.ndarray, rng: np.random.Generator | None = None) -> tuple[Any, Any]:
        try:
            return super().take(indices, rng)
        except ValueError:
            self.verify()  # Names the other damaged files too.
            raise

    def place(self, index: int) -> str:
        return self.paths[index]

    def _contents(self) -> Iterable[np.ndarray]:
        return [np.fromiter(map(digests.of_file, self.paths), np.uint64)]

    @classmethod
    def _search(cls, path: str, seen: set[tuple[int, int]] | None = None) -> Iterator[str]:
        """A file itself, or the examples under a folder. A folder that links lead to again is searched once."""
        status, seen = os.stat(path), set() if seen is None else seen
        if not os.path.isdir(path):
            yield path
        elif (status.st_dev, status.st_ino) not in seen:
            seen.add((status.st_dev, status.st_ino))
            entries = _entries(path)
            if names := [entry.name for entry in entries if Path(entry.name).suffix.lower() in cls._UNREADABLE]:
                warnings.warn(f"{path}: {cls._LEFT_OUT.format(count=len(names), name=names[0])}", stacklevel=2)
            for entry in entries:
                if entry.is_dir():
                    yield from cls._search(entry.path, seen)
                elif Path(entry.name).suffix.lower() in cls.SUFFIXES:
                    yield entry.path


class ClassFolders(FileLoader):
    """Makes a loader of files into that of a folder with one subfolder for each class."""

    def __init__(self, path: PathLike, *, classes: Iterable[Any] | None = None, **options: Any) -> None:
        checks.instance("path", path, (str, os.PathLike), "a folder")
        found = [(entry.name, file) for entry in _entries(path) if entry.is_dir() for file in self._search(entry.path)]
        if not found:
            raise ValueError(f"{os.fspath(path)}: expected a subfolder of {self._NOUN} for each class, found none")
        names, paths = zip(*found)
        nested = {name for name, file in found if Path(file).parent != Path(path, name)}
        if classes is None:
            _refuse_splits(os.fspath(path), list(dict.fromkeys(names)), nested)
        numbered = all(name.isdecimal() and int(name) < NUMBERED_CLASSES for name in set(names))
        labels = np.array(names).astype(np.int32) if numbered else np.array(names, object)
        super().__init__(paths, labels, classes=classes, **options)
        self._source = os.fspath(path)

    def bind(self, inputs: tuple[Any, ...], metadata: Mapping[str, Any]) -> Any:
        bound = super().bind(inputs, metadata)
        # An unpacked archive often wraps the class folders in one more folder. Known class names catch that already.
        if bound._names is None and bound.classes is not None and len(bound.classes) == 1:
            inner = os.path.join(self._source, bound.classes[0])
            if sum(entry.is_dir() for entry in _entries(inner)) > 1:
                raise ValueError(f"{self._source}: its only subfolder would be the only class. Give {inner}")
        return bound


def version(path: str) -> tuple[int, ...]:
    """Numbers that change when the file does."""
    status = os.stat(path)
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def state_of(paths: Sequence[str]) -> int:
    """A number that changes when any of the files does."""
    return hash(tuple(version(path) if os.path.exists(path) else None for path in paths))


def _refuse_splits(path: str, names: list[str], nested: set[str]) -> None:
    """Refuse subfolders such as seg_train and test. `nested` are those that have folders of images inside."""
    words = {name: _words(name) for name in names}
    training = [name for name in names if words[name] & _TRAINING]
    held_out = [name for name in names if words[name] & _HELD_OUT]
    parts = [name for name in names if name in training or name in held_out]
    # A train is also a vehicle, so the names alone do not settle it.
    has_classes_inside = not nested.isdisjoint(parts)
    has_both = bool(training and held_out)
    if (has_classes_inside and (has_both or parts == names)) or (has_both and parts == names and len(parts) > 2):
        raise ValueError(
            f"{path}: {', '.join(parts)} are parts of a data set, not classes. If they are classes, name them in classes. "
            f"Otherwise give one of them, such as {os.path.join(path, (training or parts)[0])}"
        )


def _words(name: str) -> set[str]:
    """The words of names such as "seg_train", "TrainImages", "train2017" and "trainset"."""
    return {word.lower().removesuffix("set").removesuffix("data") for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", name)}


def _entries(folder: PathLike) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        visible = [entry for entry in entries if not entry.name.startswith(".") and entry.name not in _SYSTEM_FOLDERS]
    return sorted(visible, key=lambda entry: entry.name)
