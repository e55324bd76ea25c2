"""Choosing the loader for a path."""

import os
import re
from argparse import Namespace
from pathlib import Path
from typing import Any

from mstrain.data import CsvFile, IdxFile, ImageFiles, ImageFolder, Loader, NumpyFile

_IMAGE_OPTIONS = {
    "image_size": "size",
    "normalize": "normalize",
    "layout": "layout",
    "flip": "flip",
    "random_crop": "random_crop",
}
_TABLE_OPTIONS = {"column": "columns"} | {
    name: name for name in ("label", "standardize", "header", "decimal", "encoding")
}
_SWITCHES = ("flip", "random_crop")


def is_images(path: str) -> bool:
    """Whether `path` is an image or a folder."""
    return os.path.isdir(path) or Path(path).suffix.lower() in ImageFiles.SUFFIXES


def open_images(paths: list[str], options: Namespace) -> ImageFiles:
    """Images without labels."""
    return ImageFiles(paths, **_arguments(paths[0], options, _IMAGE_OPTIONS))


def open_data(path: str, options: Namespace) -> Loader:
    """The loader that a path's name calls for."""
    os.stat(path)  # Report a missing file before an unknown suffix.
    suffix, array_options = Path(path).suffix.lower(), _IMAGE_OPTIONS | {"label": "label"}
    if os.path.isdir(path):
        return ImageFolder(path, **_arguments(path, options, _IMAGE_OPTIONS))
    if suffix in (".csv", ".tsv", ".tab", ".txt", ".data"):
        return CsvFile(path, **_table_arguments(path, options))
    if suffix in (".npz", ".npy"):
        arguments = _arguments(path, options, array_options | {"standardize": "standardize"})
        return NumpyFile(path, held_out=options.command != "train", **arguments)
    if re.search(r"[-.](idx\d?|ubyte)\b", Path(path).name.lower()):
        return IdxFile(path, **_arguments(path, options, array_options))
    images = (
        "a JPEG, PNG or like image, a folder of them" if options.command == "predict" else "a folder of class folders"
    )
    raise ValueError(f"{path}: expected {images}, or a .csv, .tsv, .npz, .npy or IDX file")


def _table_arguments(path: str, options: Namespace) -> dict[str, Any]:
    if options.normalize != "none" or options.standardize:
        return _arguments(path, options, _TABLE_OPTIONS)
    return _arguments(path, options, _TABLE_OPTIONS | {"normalize": "standardize"}) | {"standardize": False}


def _arguments(path: str, options: Namespace, accepted: dict[str, str]) -> dict[str, Any]:
    values = {name: getattr(options, name, None) for name in _IMAGE_OPTIONS | _TABLE_OPTIONS}
    given = {name: value for name, value in values.items() if (value if name in _SWITCHES else value is not None)}
    if unwanted := given.keys() - accepted:
        raise ValueError(f"--{min(unwanted).replace('_', '-')} does not apply to {path}")
    return {"classes": options.classes, **{accepted[name]: value for name, value in given.items()}}
