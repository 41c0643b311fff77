"""Conversion of decoded images to 8-bit sRGB."""

import io

import numpy as np
from PIL import Image, ImageCms

STRIP_PIXELS = 2**22
"""Images are converted in strips of this size, which bounds the intermediate copies."""
MAX_UNIT_FLOAT = 1.5
"""Floating-point images up to this value are on a 0 to 1 scale, with overshoot from filtering."""
MIN_BYTE_FLOAT = 32
"""Those whose maximum is from this value to 255 are on a 0 to 255 scale."""


def convert_to_srgb(image: Image.Image, keep_alpha: bool = False) -> Image.Image:
    """Return a copy of `image` in 8-bit sRGB, without metadata.

    Transparency is composited on white, or returned as RGBA with `keep_alpha`. Raises
    `ValueError` if the scale of the pixel values is ambiguous.
    """
    white_level = _get_white_level(image) if image.mode.startswith(("I", "F")) else None
    transform = _build_profile_transform(image)
    has_alpha = image.has_transparency_data
    result = Image.new("RGBA" if keep_alpha and has_alpha else "RGB", image.size, "white")
    row_count = max(1, STRIP_PIXELS // image.width)
    for top in range(0, image.height, row_count):
        strip = image.crop((0, top, image.width, min(top + row_count, image.height)))
        if white_level:
            strip = _scale_to_8_bit(strip, white_level)
        alpha = None
        if has_alpha:
            strip = strip.convert("RGBA")
            alpha = strip.getchannel("A")
        if transform:
            strip = transform.apply(strip.convert(transform.input_mode))
        strip = strip.convert("RGB")
        if keep_alpha and alpha:
            strip.putalpha(alpha)
        result.paste(strip, (0, top), None if keep_alpha else alpha)
    return result


def _get_white_level(image: Image.Image) -> int:
    """Return the value of white in a grayscale image of more than 8 bits."""
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format != "TIFF"):
        return 65535
    values = np.asarray(image)
    low, high = float(values.min()), float(values.max())
    if image.mode == "I" and low >= 0 and high <= 65535:
        return 255 if high <= 255 else 65535
    if image.mode == "F" and low >= 1 - MAX_UNIT_FLOAT and high <= MAX_UNIT_FLOAT:
        return 1
    if image.mode == "F" and low >= 0 and MIN_BYTE_FLOAT <= high <= 255:
        return 255
    raise ValueError(
        f"its {'floating-point' if image.mode == 'F' else 'integer'} pixel values range from "
        f"{low:g} to {high:g}, so the value of white is unknown; save it with 8 or 16 bits"
    )


def _scale_to_8_bit(image: Image.Image, white_level: int) -> Image.Image:
    # Pillow's own conversion clips at 255 instead of scaling.
    values = np.asarray(image)
    gray = Image.fromarray((values * (255 / white_level)).round().clip(0, 255).astype(np.uint8))
    if "transparency" in image.info:
        gray.putalpha(Image.fromarray(values != image.info["transparency"]))
    return gray


def _build_profile_transform(image: Image.Image) -> ImageCms.ImageCmsTransform | None:
    """Return the transform to sRGB, or None if there is no usable ICC profile.

    Viewers ignore a profile that is damaged or was made for another color space.
    """
    if image.mode == "LAB":
        lab_profile = ImageCms.createProfile("LAB")
        return ImageCms.buildTransform(lab_profile, ImageCms.createProfile("sRGB"), "LAB", "RGB")
    if not (profile_bytes := image.info.get("icc_profile")):
        return None
    is_gray = image.mode.startswith(("1", "L", "I", "F"))
    mode = "L" if is_gray else "CMYK" if image.mode == "CMYK" else "RGB"
    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(profile_bytes))
        if profile.profile.xcolor_space.strip() != ("GRAY" if is_gray else mode):
            return None
        return ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), mode, "RGB")
    except OSError, ValueError, TypeError, ImageCms.PyCMSError:
        return None
