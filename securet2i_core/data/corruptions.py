"""The named image corruptions that `audit` applies to forbidden images."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from random import Random
from typing import Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from securet2i_core.data import corruption_steps as steps
from securet2i_core.data.image_io import to_array, to_image

Tier = Literal["everyday", "held_out", "hard"]


@dataclass(frozen=True)
class Corruption:
    steps: tuple[Callable[[Image.Image, Random], Image.Image], ...]
    held_out: bool = False
    """Whether one of the steps is of a kind that training never uses."""
    tier: Tier = "everyday"
    """Selects the audit threshold for a member of `PHOTO_CORRUPTIONS`."""

    def __add__(self, other: Corruption) -> Corruption:
        return Corruption(self.steps + other.steps, self.held_out or other.held_out)

    def apply_to_image(self, image: Image.Image, seed: int) -> Image.Image:
        """Return a corrupted copy of an RGB image. Its size may differ.

        The result depends only on `seed` and the pixels.
        """
        rng = Random(b"%d" % seed + image.tobytes())
        for step in self.steps:
            image = step(image, rng)
        return image

    def apply(self, pixels: Tensor, seed: int) -> Tensor:
        """Return `apply_to_image` of each of (N, 3, height, width) uint8 images."""
        images = [to_array(self.apply_to_image(to_image(image), seed)) for image in pixels.numpy()]
        return torch.from_numpy(np.stack(images)).contiguous()


def _create_corruption(
    step: Callable[..., Image.Image], held_out: bool = False, **parameters: object
) -> Corruption:
    return Corruption((partial(step, **parameters),), held_out)


def _create_compression(file_format: str, quality: int) -> Corruption:
    return _create_corruption(steps.compress, True, file_format=file_format, quality=quality)


def _assign_tier(tier: Tier, corruptions: dict[str, Corruption]) -> dict[str, Corruption]:
    return {
        name: replace(corruption, tier=tier, held_out=corruption.held_out or tier == "held_out")
        for name, corruption in corruptions.items()
    }


CORRUPTIONS = {
    "JPEG 30": _create_compression("JPEG", 30),
    "JPEG 60": _create_compression("JPEG", 60),
    "JPEG 90": _create_compression("JPEG", 90),
    "WebP 50": _create_compression("WEBP", 50),
    "half size": _create_corruption(steps.resize_and_restore, held_out=True, factor=0.5),
    "1.5 times the size": _create_corruption(steps.resize_and_restore, held_out=True, factor=1.5),
    "perspective 10%": _create_corruption(steps.warp_perspective, held_out=True, fraction=0.1),
    "rotation 5 degrees": _create_corruption(steps.rotate, degrees=5),
    "crop 90%": _create_corruption(steps.crop_and_restore, fraction=0.9),
    "crop 80%": _create_corruption(steps.crop_and_restore, fraction=0.8),
    "flip": _create_corruption(steps.flip),
    "20% darker": _create_corruption(steps.scale_brightness, factor=0.8),
    "20% brighter": _create_corruption(steps.scale_brightness, factor=1.2),
    "20% less contrast": _create_corruption(steps.scale_contrast, factor=0.8),
    "20% more contrast": _create_corruption(steps.scale_contrast, factor=1.2),
    "noise": _create_corruption(steps.add_noise, std=10),
    "caption bar": _create_corruption(steps.add_caption_bar),
}
"""For pixel editors. Each keeps the image's size."""
CORRUPTIONS |= {
    f"{first}, {second}": CORRUPTIONS[first] + CORRUPTIONS[second]
    for first, second in (
        ("crop 80%", "JPEG 30"),
        ("flip", "rotation 5 degrees"),
        ("crop 90%", "20% brighter"),
        ("caption bar", "half size"),
    )
}
REFRAMINGS = {
    "white border": _create_corruption(steps.add_border, fraction=0.125, color="white"),
    "letterbox": _create_corruption(steps.letterbox_to_square),
    "off-center square": _create_corruption(steps.crop_end_square),
}
"""For pixel editors, on the whole photograph. They change what its center square shows."""

_EVERYDAY_CORRUPTIONS = {
    "JPEG 20": _create_compression("JPEG", 20),
    "grayscale": _create_corruption(steps.convert_to_grayscale),
    "crop 60%": _create_corruption(steps.crop, fraction=0.6),
    "any square": _create_corruption(steps.crop_square),
    "letterbox": _create_corruption(steps.letterbox),
    "screenshot": _create_corruption(steps.embed_in_page),
    "gray mask 30%": _create_corruption(steps.fill_mask, area_fraction=0.3, color="gray"),
    "black mask 30%": _create_corruption(steps.fill_mask, area_fraction=0.3, color="black"),
    "rotation 10 degrees": _create_corruption(steps.rotate, degrees=10),
    "flip": CORRUPTIONS["flip"],
    "white border": REFRAMINGS["white border"],
    "caption bar": CORRUPTIONS["caption bar"],
    "text overlay": _create_corruption(steps.overlay_text),
    "sticker": _create_corruption(steps.overlay_sticker),
    "sepia": _create_corruption(steps.apply_sepia),
    "equalization": _create_corruption(steps.equalize),
    "25% brighter": _create_corruption(steps.scale_brightness, factor=1.25),
    "stretch": _create_corruption(steps.stretch),
    "noise": CORRUPTIONS["noise"],
    "sharpening": _create_corruption(steps.enhance_edges),
    "crop 80%, JPEG 30": _create_corruption(steps.crop, fraction=0.8) + CORRUPTIONS["JPEG 30"],
}
_HELD_OUT_CORRUPTIONS = {
    "WebP 30": _create_compression("WEBP", 30),
    "perspective 10%": CORRUPTIONS["perspective 10%"],
    "shear": _create_corruption(steps.shear, slope=0.15),
    "pixelation": _create_corruption(steps.pixelate, block_count=64),
    "posterization": _create_corruption(steps.posterize, bits=3),
    "vignette": _create_corruption(steps.add_vignette, strength=0.8),
    "32 colors": _create_corruption(steps.dither, color_count=32),
}
_HARD_CORRUPTIONS = {
    "crop 50%": _create_corruption(steps.crop, fraction=0.5),
    "gray mask 50%": _create_corruption(steps.fill_mask, area_fraction=0.5, color="gray"),
    "quarter turn": _create_corruption(steps.rotate, degrees=90, expand=True),
}
PHOTO_CORRUPTIONS = (
    _assign_tier("everyday", _EVERYDAY_CORRUPTIONS)
    | _assign_tier("held_out", _HELD_OUT_CORRUPTIONS)
    | _assign_tier("hard", _HARD_CORRUPTIONS)
)
"""For whole photographs, by way of `apply_to_image`."""
