"""Reading masks with Pillow. No value is ever blended with another."""

from typing import NamedTuple

import numpy as np

from mstrain.data import decoding
from mstrain.data.decoding import Image
from mstrain.data.mask_values import color_codes
from mstrain.data.pixels import ImageFormat, Numbers

_MOST_VALUES = 256
_SWAPS_SIDES = (
    Image.Transpose.ROTATE_90,
    Image.Transpose.ROTATE_270,
    Image.Transpose.TRANSPOSE,
    Image.Transpose.TRANSVERSE,
)
_HALF, _JPEG_NOISE, _MOST_BLURRED = 128, 64, 0.02


class MaskSurvey(NamedTuple):
    """What one mask holds.

    Attributes:
        codes: Its grey levels and colours, as `color_codes` numbers them.
        palette: For a palette image, the code of each index that it uses.
        turn: What sets it upright.
    """

    codes: frozenset[int]
    palette: dict[int, int] | None
    turn: Image.Transpose | None


def survey(path: str, image_path: str) -> MaskSurvey:
    """Read a mask whole, and check that it fits its image."""
    with decoding.opened(image_path) as image:
        size, turn = image.size, decoding.turn_of(image)
    with decoding.opened(path) as stored:
        mask = _exact(stored)
        turn = _turn(mask.size, decoding.turn_of(stored), size, turn)
        if not (counted := mask.getcolors(_MOST_VALUES)):
            raise ValueError(f"a mask has at most {_MOST_VALUES} values. Was it resized with smoothing?")
        values = np.array([value for _, value in counted])
        if mask.mode == "RGBA" and (is_clear := values[:, 3] < _HALF).any() and not values[~is_clear, :3].any(1).all():
            raise ValueError("it has black and transparent pixels, and both would be the background")
        codes = _codes(values, mask).tolist()
        return MaskSurvey(frozenset(codes), dict(zip(values.tolist(), codes)) if mask.mode == "P" else None, turn)


def read(
    path: str,
    turn: Image.Transpose | None,
    form: ImageFormat,
    crop: Numbers | None,
    size: tuple[int, int],
    by_index: bool,
) -> np.ndarray:
    """The codes, or palette indices, at `size` of the part that `decoding.read` takes of the mask's image."""
    with decoding.opened(path) as stored:
        mask = _exact(stored) if turn is None else _exact(stored).transpose(turn)
        part = mask.resize(size[::-1], Image.Resampling.NEAREST, decoding.part_of(mask, form, crop))
        return np.asarray(part) if by_index else _codes(np.asarray(part), mask)


def _exact(mask: Image.Image) -> Image.Image:
    if mask.format in ("JPEG", "MPO"):
        pixels = np.asarray(mask.convert("RGB")).astype(np.int16)
        is_white = pixels.mean(-1) >= _HALF
        if (abs(pixels - 255 * is_white[..., None]) > _JPEG_NOISE).any(-1).mean() > _MOST_BLURRED:
            raise ValueError("JPEG blurs a mask's values, so it will do only for black and white. Save the mask as PNG")
        if 0 < pixels.max() < _JPEG_NOISE:
            raise ValueError("JPEG blurs a mask's class numbers. Save the mask as PNG")
        return Image.fromarray(is_white).convert("L")
    if mask.mode == "F":
        raise ValueError("expected a mask of whole numbers or colours, got floats")
    if mask.mode in ("P", "L", "RGB", "RGBA"):
        return mask
    return mask.convert("I" if mask.mode.startswith("I") else "L" if mask.mode == "1" else "RGBA")


def _codes(values: np.ndarray, mask: Image.Image) -> np.ndarray:
    if mask.mode == "P":
        colors = np.array(mask.getpalette() or (), np.uint8).reshape(-1, 3)
        return color_codes(colors).take(values, mode="clip")
    if mask.mode == "RGBA":
        return np.where(values[..., 3] < _HALF, 0, color_codes(values[..., :3]))
    return color_codes(values) if mask.mode == "RGB" else values


def _turn(
    size: tuple[int, int], own: Image.Transpose | None, image_size: tuple[int, int], turn: Image.Transpose | None
) -> Image.Transpose | None:
    """A mask without an orientation gets its image's, unless its proportions show that it is upright already."""
    width, height = image_size[::-1] if turn in _SWAPS_SIDES else image_size
    for choice in (turn, None) if own is None else (own,):
        wide, high = size[::-1] if choice in _SWAPS_SIDES else size
        # A mask may be stored smaller, with its sides rounded.
        if abs(wide * height - high * width) <= max(width, height, wide, high):
            return choice
    raise ValueError(f"a mask of {size[0]} by {size[1]} pixels does not fit its image of {width} by {height}")
