"""From what Pillow decodes to the picture that a viewer shows."""

from __future__ import annotations

import contextlib
import struct
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from dnnbind._core.dtypes import Array

_GREY_MODES = ("1", "L", "LA", "La")
_WHITE = 65535
# TIFF's tag for what the samples mean, and two of its values.
_PHOTOMETRIC, _WHITE_IS_ZERO, _YCBCR = 262, 0, 6
_SUBSAMPLING = 530


def shown_pixels(picture: Any) -> Array:
    """Decode an image that has just been opened."""
    packing = picture.tile[0].args if picture.format == "PNG" and picture.tile else None
    if packing == "LA;16B":  # Pillow would keep only the high bytes
        picture.tile = [picture.tile[0]._replace(args="RGBA")]
    # Before version 13, Pillow takes these samples for RGBX.
    if mistaken := _is_plain_ycbcr(picture) and picture.mode == "RGB":
        picture.tile = [t._replace(args=(t.args[0][:3], *t.args[1:])) for t in picture.tile]
    picture.load()
    with contextlib.suppress(SyntaxError, TypeError, ValueError, struct.error):  # damaged EXIF
        ImageOps.exif_transpose(picture, in_place=True)
    if mistaken:
        picture = Image.merge("YCbCr", picture.split())
    if packing == "LA;16B":
        grey, alpha = np.moveaxis(np.asarray(picture).view(">u2").astype(np.uint32), 2, 0)
        return np.asarray(_WHITE - ((_WHITE - grey) * alpha + _WHITE // 2) // _WHITE, np.uint16)
    if picture.mode == "F" or picture.mode.startswith("I"):
        return _deep_grey(picture)
    mode = "L" if picture.mode in _GREY_MODES else "RGB"
    if "transparency" in picture.info:
        picture.info["transparency"] = _key_in_8_bits(picture.info["transparency"], packing)
    if picture.has_transparency_data:
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    return np.array(picture if picture.mode == mode else picture.convert(mode))


def _is_plain_ycbcr(picture: Any) -> bool:
    """Tell whether `picture` is an uncompressed YCbCr TIFF. Raise if Pillow would garble it."""
    tags = picture.tag_v2 if picture.format == "TIFF" else {}
    if tags.get(_PHOTOMETRIC) != _YCBCR or picture.info["compression"] != "raw":
        return False
    if tags.get(_SUBSAMPLING, (2, 2)) != (1, 1) and picture.mode != "L":
        raise ValueError("Pillow reads subsampled YCbCr only from a compressed TIFF")
    return True


def _key_in_8_bits(key: Any, packing: str | None) -> Any:
    """Pillow scales a PNG's samples to 8 bits, but not the colour that stands for transparency."""
    if packing == "RGB;16B":
        return tuple(sample >> 8 for sample in key)
    largest = {"L;2": 3, "L;4": 15}.get(packing or "")
    return key * 255 // largest if largest and key <= largest else key


def _deep_grey(picture: Any) -> Array:
    values = np.asarray(picture)
    if picture.mode == "F" or values.min() < 0 or values.max() > _WHITE:
        raise ValueError(f"its {values.dtype} samples have no agreed white; read it with Pillow")
    pixels = values.astype(np.uint16)
    if "transparency" in picture.info:
        pixels[pixels == picture.info["transparency"]] = _WHITE
    # Pillow inverts such a file only if it has 8 bits or fewer.
    is_negative = picture.format == "TIFF" and picture.tag_v2.get(_PHOTOMETRIC) == _WHITE_IS_ZERO
    return ~pixels if is_negative else pixels
