"""Loaders of image files."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mstrain import checks
from mstrain.data import digests
from mstrain.data.loader import HELD_OUT_NAMES, NUMBERED_CLASSES, Loader
from mstrain.data.pixels import ImageOptions, Numbers
from mstrain.files import PathLike

_UNREADABLE_PHOTOS = frozenset({".heic", ".heif", ".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw"})
_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN")
_SPLITS = frozenset({"train", "training", *HELD_OUT_NAMES})
_KEPT_BYTES = 32_000_000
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
        SUFFIXES: Those of the files that count as images in a folder.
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
        self._kept: dict[str, tuple[object, np.ndarray]] = {}

    def __len__(self) -> int:
        return len(self.paths)

    @property
    def augments(self) -> bool:
        return self._options.flip or self._options.random_crop

    def _place(self, index: int) -> str:
        return self.paths[index]

    def _adapt(self, inputs: tuple[Any, ...], metadata: Mapping[str, Any]) -> None:
        self._format, self._kept = self._options.format(inputs, metadata), {}

    def _preprocessing(self) -> dict[str, Any]:
        return self._format.metadata()

    def _contents(self) -> Iterable[np.ndarray]:
        return [np.fromiter(map(digests.of_file, self.paths), np.uint64)]

    def _examples(self, indices: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
        flips, crops = self._options.draw(len(indices), rng)
        pixels = np.stack([self._read(self.paths[index], crop) for index, crop in zip(indices.tolist(), crops)])
        pixels[flips] = pixels[flips, :, ::-1]
        return self._format.finish(pixels)

    def _read(self, path: str, crop: Numbers | None) -> np.ndarray:
        """One image. The first ones are kept decoded for as long as their files stay the same."""
        from mstrain.data import decoding

        if crop is not None:
            return decoding.read(path, self._format, crop)
        status = os.stat(path)
        version = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        if (kept := self._kept.get(path)) and kept[0] == version:
            return kept[1]
        pixels = decoding.read(path, self._format, None)
        if kept or len(self._kept) * (pixels.nbytes + _ENTRY_BYTES) < _KEPT_BYTES:
            self._kept[path] = (version, pixels)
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
        is_nested = (Path(image).parent != Path(path, name) for name, image in found)
        if classes is None and {name.lower() for name in names} <= _SPLITS and all(is_nested):
            raise ValueError(
                f"{os.fspath(path)}: {', '.join(dict.fromkeys(names))} are parts of a data set, not classes. "
                f"Give one of them, such as {os.path.join(path, max(names, key=lambda name: 'train' in name.lower()))}"
            )
        numbered = all(name.isdecimal() and int(name) < NUMBERED_CLASSES for name in set(names))
        labels = np.array(names).astype(np.int32) if numbered else np.array(names, object)
        super().__init__(paths, labels, classes=classes, **options)
        self._source = os.fspath(path)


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
