"""Reading and resizing images with Pillow."""

import math
import struct
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np

from mstrain.data.pixels import ImageFormat, Numbers

try:
    from PIL import Image
except ImportError as error:
    raise ImportError("Images need Pillow: pip install 'mstrain[images]'") from error

# Pillow's other readers include ones that start programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM", "AVIF")
_FILTERS = threading.Lock()
_ORIENTATION, _SHORT = 274, 3
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""What sets a photo upright, by its EXIF orientation."""


def read(path: str, form: ImageFormat, crop: Numbers | None) -> np.ndarray:
    """The uint8 pixels [height, width, channels] of a file, turned upright and resized."""
    with opened(path) as image:
        # A large JPEG decodes many times faster at a fraction of its size.
        image.draft(None, (2 * max(form.size),) * 2)
        image.load()
        turn = turn_of(image)
        return _fit(image if turn is None else image.transpose(turn), form, crop)


@contextmanager
def opened(path: str) -> Iterator[Image.Image]:
    """A file's image. Whatever fails while it is in use becomes an error that names the file."""
    with open(path, "rb") as file:
        try:
            yield _image_in(file)
        except Image.UnidentifiedImageError as error:
            raise ValueError(f"{path}: expected an image, in one of the formats {', '.join(_FORMATS)}") from error
        # Pillow's readers meet damaged bytes with exceptions of many types.
        except Exception as error:
            raise ValueError(f"{path}: cannot read the image: {error}") from error


def _image_in(file: IO[bytes]) -> Image.Image:
    try:
        return Image.open(file, formats=_FORMATS)
    except UserWarning:
        # Pillow warns of a damaged EXIF block, and the program has made warnings errors. Filters are shared by threads.
        with _FILTERS, warnings.catch_warnings(action="ignore", category=UserWarning):
            return Image.open(file, formats=_FORMATS)


def turn_of(image: Image.Image) -> Image.Transpose | None:
    """What the EXIF orientation asks for. `ImageOps.exif_transpose` fails if any other tag has a wrong type."""
    try:
        return _TURNS.get(_exif_orientation(image.info.get("exif", b"")) or image.getexif().get(_ORIENTATION, 1))
    except Exception:
        return None  # An EXIF block that cannot be read says nothing, and viewers show such a photo as it is stored.


def _exif_orientation(block: bytes) -> int | None:
    """The orientation in the first directory of an EXIF block. Pillow gives up if a tag before it is damaged."""
    tiff = block.removeprefix(b"Exif\0\0")
    if not (order := {b"II": "<", b"MM": ">"}.get(tiff[:2])):
        return None
    (start,) = struct.unpack_from(f"{order}I", tiff, 4)
    (count,) = struct.unpack_from(f"{order}H", tiff, start)
    for entry in range(count):
        tag, kind, _, value = struct.unpack_from(f"{order}HHIH", tiff, start + 2 + 12 * entry)
        if (tag, kind) == (_ORIENTATION, _SHORT):
            return value
    return None


def resized(pixels: np.ndarray, form: ImageFormat, crop: Numbers | None) -> np.ndarray:
    """Resize uint8 pixels [height, width, channels] as `read` resizes a file's."""
    return _fit(Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels), form, crop)


def _fit(image: Image.Image, form: ImageFormat, crop: Numbers | None) -> np.ndarray:
    image, mode = _opaque(image), "L" if form.channels == 1 else "RGB"
    if image.mode != mode:
        image = image.convert(mode)
    height, width = form.size
    if crop is not None or image.size != (width, height):
        image = image.resize((width, height), Image.Resampling.BILINEAR, part_of(image, form, crop))
    return np.asarray(image).reshape(height, width, form.channels)


def part_of(image: Image.Image, form: ImageFormat, crop: Numbers | None) -> tuple[float, float, float, float]:
    """The left, top, right and bottom of what the model gets to see."""
    (height, width), (area, across, down) = form.size, crop or (1.0, 0.5, 0.5)
    scale = min(image.width / width, image.height / height)
    whole = (width * scale, height * scale) if form.resize == "crop" else image.size
    wide, high = (min(side * math.sqrt(area), most) for side, most in zip(whole, image.size))
    left, top = across * (image.width - wide), down * (image.height - high)
    return left, top, min(left + wide, image.width), min(top + high, image.height)


def _opaque(image: Image.Image) -> Image.Image:
    """The image with 8 bits a channel, as it looks on white."""
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        # Pillow widens a 16-bit PGM to the mode that otherwise means 32 bits.
        if image.mode == "F" or (image.mode == "I" and image.format != "PPM"):
            raise ValueError("expected 8 or 16 bits a channel, since other pixels have no known range")
        return Image.fromarray((values >> 8).astype(np.uint8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image
