"""The loader of images with a mask of classes for each."""

import copy
import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import numpy as np

from mstrain import checks
from mstrain.data import digests
from mstrain.data.dataset import ModelOutput
from mstrain.data.disk_cache import DiskCache
from mstrain.data.folders import version
from mstrain.data.images import ImageFiles
from mstrain.data.lazy_rows import LazyRows
from mstrain.data.loader import agreed
from mstrain.data.mask_values import VOID, Legend, Value, code_of, value_of
from mstrain.data.pixels import Numbers
from mstrain.errors import itemized
from mstrain.files import PathLike


class ImageMasks(ImageFiles):
    """Images, each with a mask of the same name that gives the class of every pixel. Needs the extra `images`.

    A mask is turned, cropped and mirrored as its image is, and resized to the model's output by nearest neighbour.
    Grey levels and palette indices are class numbers, with 255 for no class. In masks of only 0 and 255, that is class 1.

    Example:
        >>> streets = ImageMasks("streets/images", "streets/masks", flip=True)
        >>> model = mstrain.Model.load("segmenter.onnx").replace_head(len(streets.classes))

    Args:
        images: A folder of images.
        masks: The folder of their masks.
        suffix: What a mask's name has after its image's, such as "_mask". The two folders may then be one.
        values: The grey level, palette index or (red, green, blue) of each class. By default those that the model
            records; colours are otherwise sorted.
        ignore: The value or colour of pixels that have no class. The loss and the metrics leave them out.
        classes: The class names in the order of the model's outputs.
        **options: `size`, `normalize`, `resize`, `layout`, `flip` and `random_crop`; see `ImageOptions`.

    Attributes:
        paths: The image of each example.
        masks: The mask of each example.
    """

    def __init__(
        self,
        images: PathLike,
        masks: PathLike,
        *,
        suffix: str = "",
        values: Iterable[Any] | None = None,
        ignore: Any = None,
        classes: Iterable[Any] | None = None,
        **options: Any,
    ) -> None:
        from mstrain.data import mask_decoding
        from mstrain.ops.training.losses import IGNORED_LABEL

        for name, folder in (("images", images), ("masks", masks)):
            checks.instance(name, folder, (str, os.PathLike), "a folder")
        super().__init__(images, classes=classes, **options)
        self._asked = Legend.checked(values, ignore)
        found = list(self._search(os.fspath(masks)))
        self.paths, self.masks = _paired(self._source, self.paths, os.fspath(masks), found, suffix)
        self._held = self._for_all(lambda at: mask_decoding.survey(self.masks[at], self.paths[at]), "pairs")
        self._palette = _shared_palette([held.palette for held in self._held])
        self._size, self._ignored, self._wants_labels = self._format.size, IGNORED_LABEL, True
        self._recorded: Legend | None = None
        # Bound copies share this, so that only the first epoch decodes.
        self._mask_cache = DiskCache()
        self._settle(self._asked.ignore)

    def _settle(self, ignore: Value | None) -> None:
        """Number the masks' values, and refuse one that stands for no class."""
        recorded = self._recorded or Legend(None, None)
        values = self._asked.values
        # After `add_classes`, the values of the new classes follow those that the model records.
        if not (values and recorded.values and values[: len(recorded.values)] == recorded.values):
            values = agreed("values", values, recorded.values)
        ignore = recorded.ignore if ignore is None else ignore
        self._by_index = self._palette is not None and not Legend(values, None).has_colors
        self._codes = [frozenset(held.palette or ()) if self._by_index else held.codes for held in self._held]
        if values is None and self._recorded is None:
            values, ignore = Legend.guessed(self._source, self._codes, ignore, self._code(ignore))
        elif values is None and ignore is None and not any(VOID - 1 in codes for codes in self._codes):
            ignore = VOID if any(VOID in codes for codes in self._codes) else None
        self._legend = Legend(values, ignore)
        present = frozenset().union(*self._codes)
        if values is None:
            self._numbers = {code: code for code in present if isinstance(value_of(code), int)}
        else:
            self._numbers = {code_of(value): number for number, value in enumerate(values)}
        self._numbers.pop(self._code(ignore), None)  # type: ignore[arg-type]
        if unknown := present - {*self._numbers, self._code(ignore)}:
            known = (
                "a class number" if values is None else f"one of the values {checks.first_few(map(str, values), 20)}"
            )
            raise self._error(min(unknown), f"is not {known}")

    def _code(self, value: Value | None) -> int | None:
        if value is None:
            return None
        if self._by_index and isinstance(value, tuple):
            return next((index for index, code in (self._palette or {}).items() if code == code_of(value)), None)
        return code_of(value)

    def _error(self, code: int, fault: str) -> ValueError:
        path = next((path for path, codes in zip(self.masks, self._codes) if code in codes), self._source)
        return ValueError(
            f"{path}: {value_of(code)} {fault}. List the value of each class in values, or leave it out with ignore."
        )

    def _adapt(self, inputs: tuple[Any, ...], metadata: Mapping[str, Any]) -> None:
        super()._adapt(inputs, metadata)
        self._size, self._recorded = self._format.size, Legend.recorded(metadata)
        if self._wants_labels:
            self._settle(self._asked.ignore)

    def aimed_at(self, output: Callable[[tuple[int, ...]], ModelOutput]) -> Self:
        target, aimed = output(self._format.shape), copy.copy(self)
        axes = [axis for axis, size in enumerate(target.shape) if size != 1]
        count = 2
        if len(axes) == 3:
            usual = axes[0] if self._format.channels_first else axes[-1]
            class_axis = target.class_axes[0] if len(target.class_axes) == 1 and target.class_axes[0] in axes else usual
            count = target.shape[class_axis]
            axes.remove(class_axis)
        if len(axes) != 2:
            if target.is_free:
                return self
            raise ValueError(
                f"{self._source}: expected a model with an output for each pixel, got shape {target.shape}"
            )
        aimed._size, aimed._ignored = (target.shape[axes[0]], target.shape[axes[1]]), target.ignored
        is_guess = self._asked == (None, None) and self._recorded is None and self._legend.values == (0, VOID)
        if is_guess and target.ignored == VOID:
            aimed._settle(VOID)
        elif is_guess and count > 2:
            raise self._error(VOID, f"may be class 1 of the model's {count}, or no class")
        if target.has_classes:
            for code, number in sorted(aimed._numbers.items()):
                if number >= count and number != target.ignored:
                    raise self._error(code, f"would be class {number}, and the model has the classes 0 to {count - 1}")
        return aimed

    @property
    def classes(self) -> list[str]:
        """The name of each class number."""
        return list(self._names or map(str, range(max(self._numbers.values(), default=0) + 1)))

    @property
    def labels(self) -> Any:
        """The class of each pixel of each example. The masks are read when this is indexed."""
        return _MaskLabels(self) if self._wants_labels else None

    def unlabelled(self) -> Self:
        bare = super().unlabelled()
        bare._wants_labels = False
        return bare

    def place(self, index: int) -> str:
        return self.masks[index]

    def take(self, indices: np.ndarray, rng: np.random.Generator | None = None) -> tuple[Any, Any]:
        indices = np.asarray(indices)
        flips, crops = self._options.draw(len(indices), rng)
        x = self._images(indices, flips, crops)
        if not self._wants_labels:
            return x, None
        y = np.stack([self.mask(index, crop) for index, crop in zip(indices.tolist(), crops)])
        y[flips] = y[flips, :, ::-1]
        return x, y

    def mask(self, index: int, crop: Numbers | None = None) -> np.ndarray:
        """One example's classes, [height, width]."""
        from mstrain.data import mask_decoding

        path, classes = self.masks[index], self._numbers | {self._code(self._legend.ignore): self._ignored}
        key = (version(path), path, self._format.size, self._format.resize, self._size, self._by_index)
        known = sorted(self._codes[index])
        places = None if crop else self._mask_cache.get(key)
        if places is None:
            codes = mask_decoding.read(path, self._held[index].turn, self._format, crop, self._size, self._by_index)
            places = np.searchsorted(known, codes).clip(max=len(known) - 1).astype(np.uint8)
            if (np.take(known, places) != codes).any():
                raise ValueError(f"{path}: the mask has changed since the loader was made")
            if not crop:
                self._mask_cache.put(key, places)
        return np.array([classes[code] for code in known], np.int32).take(places)

    def _preprocessing(self) -> dict[str, Any]:
        return super()._preprocessing() | self._legend.metadata()

    def digest(self) -> str:
        return digests.of_arrays([*self._contents(), np.fromiter(map(digests.of_file, self.masks), np.uint64)])


class _MaskLabels(LazyRows):
    def __init__(self, loader: ImageMasks) -> None:
        self._loader = loader

    def __len__(self) -> int:
        return len(self._loader)

    def rows(self, indices: np.ndarray) -> np.ndarray:
        return np.stack([self._loader.mask(index) for index in indices.tolist()])


def _shared_palette(palettes: list[dict[int, int] | None]) -> dict[int, int] | None:
    """The palette of all masks, if they have one. A PNG optimiser gives each file its own, so only the colours count."""
    shared: dict[int, int] = {}
    for palette in palettes:
        if palette is None or any(shared.setdefault(index, code) != code for index, code in palette.items()):
            return None
    return shared


def _paired(
    image_folder: str, images: list[str], mask_folder: str, masks: list[str], suffix: str
) -> tuple[list[str], list[str]]:
    """The images and their masks, by name; by the path within each folder where a name recurs."""
    checks.instance("suffix", suffix, str, "text")
    if os.path.samefile(image_folder, mask_folder):
        if not suffix:
            raise ValueError(
                f"{mask_folder}: it holds the images too. Say how the masks' names end, as suffix='_mask'."
            )
        masks = [path for path in masks if os.path.splitext(path)[0].endswith(suffix)]
    # The masks may lie in a subfolder of the images.
    real_masks = set(map(os.path.abspath, masks))
    images = [path for path in images if os.path.abspath(path) not in real_masks]
    image_names = [os.path.splitext(os.path.relpath(path, image_folder))[0] for path in images]
    mask_names = [os.path.splitext(os.path.relpath(path, mask_folder))[0].removesuffix(suffix) for path in masks]
    if all(len(set(map(os.path.basename, names))) == len(names) for names in (image_names, mask_names)):
        image_names, mask_names = (list(map(os.path.basename, names)) for names in (image_names, mask_names))
    faults = []
    sides = (images, image_names, set(mask_names), "mask"), (masks, mask_names, set(image_names), "image")
    for paths, names, partners, partner in sides:
        counts = Counter(names)
        faults += [f"{path}: it has no {partner}" for path, name in zip(paths, names) if name not in partners]
        faults += [f"{path}: another file has this name" for path, name in zip(paths, names) if counts[name] > 1]
    if faults or not images:
        is_apart = set(image_names).isdisjoint(mask_names)
        hint = ". If the masks' names have an ending of their own, give it as suffix" if is_apart else ""
        raise ValueError(itemized(f"{image_folder}: expected one mask in {mask_folder} for each image{hint}", faults))
    by_name = dict(zip(mask_names, masks))
    return images, [by_name[name] for name in image_names]
