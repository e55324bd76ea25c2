"""Loaders of image files."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from mstrain.data.folders import ClassFolders, FileLoader, version
from mstrain.data.pixels import ImageOptions, Numbers
from mstrain.files import PathLike

_CACHE_BYTES = 32_000_000
_ENTRY_BYTES = 500


class ImageFiles(FileLoader):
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
    _NOUN = "images"
    _UNREADABLE = frozenset({".heic", ".heif", ".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw"})
    _LEFT_OUT = "left out {count} photos such as {name!r}. Convert them to JPEG."

    def __init__(
        self,
        paths: PathLike | Iterable[PathLike],
        labels: Any = None,
        *,
        classes: Iterable[Any] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(paths, labels, classes=classes)
        self._options = ImageOptions(**options)
        self._format = self._options.format(None, {})
        self._cache: dict[str, tuple[object, np.ndarray]] = {}

    @property
    def augments(self) -> bool:
        return self._options.flip or self._options.random_crop

    def _adapt(self, inputs: tuple[Any, ...], metadata: Mapping[str, Any]) -> None:
        self._format, self._cache = self._options.format(inputs, metadata), {}

    def _preprocessing(self) -> dict[str, Any]:
        return self._format.metadata()

    def _examples(self, indices: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
        return self._images(indices, *self._options.draw(len(indices), rng))

    def _images(self, indices: np.ndarray, flips: np.ndarray, crops: list[Numbers | None]) -> np.ndarray:
        pixels = np.stack([self._decode(self.paths[index], crop) for index, crop in zip(indices.tolist(), crops)])
        pixels[flips] = pixels[flips, :, ::-1]
        return self._format.finish(pixels)

    def _decode(self, path: str, crop: Numbers | None = None) -> np.ndarray:
        """One image. The first ones are kept decoded for as long as their files stay the same."""
        from mstrain.data import decoding

        if crop is not None:
            return decoding.read(path, self._format, crop)
        current = version(path)
        if (cached := self._cache.get(path)) and cached[0] == current:
            return cached[1]
        pixels = decoding.read(path, self._format, None)
        if cached or len(self._cache) * (pixels.nbytes + _ENTRY_BYTES) < _CACHE_BYTES:
            self._cache[path] = (current, pixels)
        return pixels


class ImageFolder(ClassFolders, ImageFiles):
    """A folder with one subfolder of images for each class. Hidden files and those of other kinds are passed over.

    Example:
        >>> photos = ImageFolder("photos", flip=True)
        >>> model = mstrain.Model.load("mobilenet.onnx").replace_head(len(photos.classes))

    Args:
        classes: The class names in the order of the model's outputs. By default the model's, else the subfolders',
            sorted. Subfolders that are all named by numbers below 1000 stand for those class numbers.
        **options: `size`, `normalize`, `resize`, `layout`, `flip` and `random_crop`; see `ImageOptions`.
    """
