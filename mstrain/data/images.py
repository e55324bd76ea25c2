"""Loaders of image files."""

import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from mstrain import checks
from mstrain.data import digests
from mstrain.data.loader import HELD_OUT_NAMES, NUMBERED_CLASSES, Loader
from mstrain.data.pixels import ImageOptions, Numbers
from mstrain.errors import itemized
from mstrain.files import PathLike

_UNREADABLE_PHOTOS = frozenset({".heic", ".heif", ".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw"})
_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN")
_TRAINING = frozenset({"train", "training"})
_HELD_OUT = frozenset({*HELD_OUT_NAMES, "eval", "evaluation", "holdout"})
_VERIFYING_THREADS, _VERIFIED_AT_ONCE = 4, 64
_CACHE_BYTES = 32_000_000
_ENTRY_BYTES = 500


class ImageFiles(Loader):
    """Image files, read when a batch needs them. Needs the extra `images`.

    Args:
        paths: Files, or folders to search for images.
        labels: A class name or a number for each image.
        classes: The class names in the order of the model's outputs.
        **options: `size`, `normalize`, `resize`, `layout`, `flip` and `random_crop`; see `ImageOptions`.

    Attributes:
        paths: The file of each example.
        SUFFIXES: The suffixes of the files that count as images in a folder.
    """

    SUFFIXES = (
        ".jpg",
        ".jpeg",
        ".jpe",
        ".jfif",
        ".png",
        ".bmp",
        ".gif",
        ".webp",
        ".tif",
        ".tiff",
        ".ppm",
        ".pgm",
        ".pbm",
        ".avif",
    )

    def __init__(
        self,
        paths: PathLike | Iterable[PathLike],
        labels: Any = None,
        *,
        classes: Iterable[Any] | None = None,
        **options: Any,
    ) -> None:
        given = [os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
        self.paths = [found for path in given for found in _images(path)]
        source = given[0] if len(given) == 1 else "the image files"
        if not self.paths:
            raise ValueError(f"{source}: found no images")
        if labels is not None and len(labels) != len(self.paths):
            raise ValueError(f"labels: expected one for each of the {len(self.paths)} images, got {len(labels)}")
        super().__init__(source, None if labels is None else np.asarray(labels), classes)
        self._options = ImageOptions(**options)
        self._format = self._options.format(None, {})
        self._cache: dict[str, tuple[object, np.ndarray]] = {}
        # Bound copies share this, so that a second `fit` does not decode all again.
        self._verified: set[int] = set()

    def __len__(self) -> int:
        return len(self.paths)

    @property
    def augments(self) -> bool:
        return self._options.flip or self._options.random_crop

    def verify(self) -> None:
        state = hash(tuple(_version(path) if os.path.exists(path) else None for path in self.paths))
        if state in self._verified:
            return
        parts = [self.paths[start : start + _VERIFIED_AT_ONCE] for start in range(0, len(self), _VERIFIED_AT_ONCE)]
        with ThreadPoolExecutor(min(_VERIFYING_THREADS, os.cpu_count() or 1)) as threads:
            faults = [fault for found in threads.map(self._faults, parts) for fault in found]
        if faults:
            headline = f"{self._source}: {len(faults)} of the {len(self)} images cannot be read. Remove or replace them"
            raise ValueError(itemized(headline, faults))
        self._verified.add(state)

    def _faults(self, paths: list[str]) -> list[str]:
        faults = []
        for path in paths:
            try:
                self._read(path, None)
            except ValueError as error:
                faults.append(str(error))
            except OSError as error:
                faults.append(f"{path}: {error.strerror}")
        return faults

    def place(self, index: int) -> str:
        return self.paths[index]

    def _adapt(self, inputs: tuple[Any, ...], metadata: Mapping[str, Any]) -> None:
        self._format, self._cache = self._options.format(inputs, metadata), {}

    def _preprocessing(self) -> dict[str, Any]:
        return self._format.metadata()

    def _contents(self) -> Iterable[np.ndarray]:
        return [np.fromiter(map(digests.of_file, self.paths), np.uint64)]

    def _examples(self, indices: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
        flips, crops = self._options.draw(len(indices), rng)
        try:
            pixels = np.stack([self._read(self.paths[index], crop) for index, crop in zip(indices.tolist(), crops)])
        except ValueError:
            self.verify()  # Names the other damaged files too.
            raise
        pixels[flips] = pixels[flips, :, ::-1]
        return self._format.finish(pixels)

    def _read(self, path: str, crop: Numbers | None) -> np.ndarray:
        """One image. The first ones are kept decoded for as long as their files stay the same."""
        from mstrain.data import decoding

        if crop is not None:
            return decoding.read(path, self._format, crop)
        version = _version(path)
        if (cached := self._cache.get(path)) and cached[0] == version:
            return cached[1]
        pixels = decoding.read(path, self._format, None)
        if cached or len(self._cache) * (pixels.nbytes + _ENTRY_BYTES) < _CACHE_BYTES:
            self._cache[path] = (version, pixels)
        return pixels


class ImageFolder(ImageFiles):
    """A folder with one subfolder of images for each class. Hidden files and those of other kinds are passed over.

    Example:
        >>> photos = ImageFolder("photos", flip=True)
        >>> model = mstrain.Model.load("mobilenet.onnx").replace_head(len(photos.classes))

    Args:
        classes: The class names in the order of the model's outputs. By default the model's, else the subfolders',
            sorted. Subfolders that are all named by numbers below 1000 stand for those class numbers.
        **options: `size`, `normalize`, `resize`, `layout`, `flip` and `random_crop`; see `ImageOptions`.
    """

    def __init__(self, path: PathLike, *, classes: Iterable[Any] | None = None, **options: Any) -> None:
        checks.instance("path", path, (str, os.PathLike), "a folder")
        found = [(entry.name, image) for entry in _entries(path) if entry.is_dir() for image in _images(entry.path)]
        if not found:
            raise ValueError(f"{os.fspath(path)}: expected a subfolder of images for each class, found none")
        names, paths = zip(*found)
        nested = {name for name, image in found if Path(image).parent != Path(path, name)}
        if classes is None:
            _refuse_splits(os.fspath(path), list(dict.fromkeys(names)), nested)
        numbered = all(name.isdecimal() and int(name) < NUMBERED_CLASSES for name in set(names))
        labels = np.array(names).astype(np.int32) if numbered else np.array(names, object)
        super().__init__(paths, labels, classes=classes, **options)
        self._source = os.fspath(path)

    def _adapt(self, inputs: tuple[Any, ...], metadata: Mapping[str, Any]) -> None:
        super()._adapt(inputs, metadata)
        # An unpacked archive often wraps the class folders in one more folder. Known class names catch that already.
        if self._names is None and self.classes is not None and len(self.classes) == 1:
            inner = os.path.join(self._source, self.classes[0])
            if sum(entry.is_dir() for entry in _entries(inner)) > 1:
                raise ValueError(f"{self._source}: its only subfolder would be the only class. Give {inner}")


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


def _version(path: str) -> tuple[int, ...]:
    status = os.stat(path)
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _entries(folder: PathLike) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        visible = [entry for entry in entries if not entry.name.startswith(".") and entry.name not in _SYSTEM_FOLDERS]
    return sorted(visible, key=lambda entry: entry.name)


def _images(path: str, seen: set[tuple[int, int]] | None = None) -> Iterator[str]:
    """A file itself, or the images under a folder. A folder that links lead to again is searched once."""
    status, seen = os.stat(path), set() if seen is None else seen
    if not os.path.isdir(path):
        yield path
    elif (status.st_dev, status.st_ino) not in seen:
        seen.add((status.st_dev, status.st_ino))
        entries = _entries(path)
        if photos := [entry.name for entry in entries if Path(entry.name).suffix.lower() in _UNREADABLE_PHOTOS]:
            warnings.warn(
                f"{path}: left out {len(photos)} photos such as {photos[0]!r}. Convert them to JPEG.", stacklevel=2
            )
        for entry in entries:
            if entry.is_dir():
                yield from _images(entry.path, seen)
            elif Path(entry.name).suffix.lower() in ImageFiles.SUFFIXES:
                yield entry.path
