"""Reading a user's mask file."""

import numpy as np
from PIL import Image
from upath import UPath

from securet2i_core.data.image_io import read_image
from securet2i_core.utils.errors import UserError

THRESHOLD = 127
MIDTONE_RANGE = (32, 223)
MAX_MIDTONE_FRACTION = 0.5


def read_mask(file: UPath, image_size: tuple[int, int]) -> Image.Image:
    """Returns the mask for an image of `image_size`, (height, width), in mode "L".

    It is 255 where the edit may change the image, which is where the file is white and opaque, and
    0 elsewhere. The file is stretched over the whole image, as diffusers does."""
    mask = _read_grayscale(file).resize(image_size[::-1], Image.Resampling.BILINEAR)
    mask = mask.point(lambda value: 255 * (value > THRESHOLD))
    if mask.getbbox() is None:
        height, width = image_size
        raise UserError(f"{file}: nothing in the mask is white at {width}x{height} pixels")
    return mask


def _read_grayscale(file: UPath) -> Image.Image:
    image = read_image(file, keep_alpha=True)
    gray = image.convert("L")
    if image.mode != "RGBA" or (alpha := image.getchannel("A")).getextrema() == (255, 255):
        return gray
    # Some tools edit the painted area, others the transparent one. Only white paint is unambiguous.
    opaque = np.asarray(gray)[np.asarray(alpha) > THRESHOLD]
    is_midtone = (opaque >= MIDTONE_RANGE[0]) & (opaque <= MIDTONE_RANGE[1])
    if not (opaque > MIDTONE_RANGE[1]).any() or is_midtone.mean() > MAX_MIDTONE_FRACTION:
        raise UserError(
            f"{file}: the mask has transparency and its opaque area is not white, so the area to "
            "edit is ambiguous; make it white where the image may be edited, and black elsewhere"
        )
    return Image.composite(gray, Image.new("L", gray.size), alpha)
