"""Edit masks: (B, 1, H, W) booleans that are true where an edit may change the image.

Training and scoring use different shape families, so scores are on held-out masks."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from securet2i_core.ops.rng import BatchRng, create_image_generators

MAX_TRAINING_MASK_AREA = 1.1


def sample_training_masks(
    rng: BatchRng, resolution: int, max_area: float | Tensor = MAX_TRAINING_MASK_AREA
) -> Tensor:
    """Sample (B, 1, R, R) blob masks that cover from 5% to `max_area` of the image. An area above 1
    covers all of it."""
    field = F.interpolate(rng.normal(1, 3, 3), resolution, mode="bicubic")
    return _select_top_fraction(field, rng.uniform(0.05, max_area))


def sample_scoring_masks(pixels: Tensor, seed: int, area: float) -> Tensor:
    """Sample a box, ellipse or diagonal band that covers the fraction `area` of each image.

    The mask of each image in `pixels` (B, 3, R, R) depends only on `seed` and that image."""
    generators = create_image_generators(pixels, seed, "mask")
    parameters = torch.stack([torch.rand(5, 1, 1, 1, generator=g) for g in generators], 1)
    shape, left, top, stretch, angle = parameters
    coordinates = torch.linspace(0, 1, pixels.shape[-1])
    offset_x, offset_y = coordinates - (0.25 + left / 2), coordinates[:, None] - (0.25 + top / 2)
    band = (offset_x * (math.pi * angle).cos() + offset_y * (math.pi * angle).sin()).abs()
    offset_x = offset_x * 2 ** (1.6 * stretch - 0.8)
    box, ellipse = torch.maximum(offset_x.abs(), offset_y.abs()), offset_x.hypot(offset_y)
    distance = box.where(shape < 0.4, ellipse.where(shape < 0.8, band))
    return _select_top_fraction(-distance, torch.full_like(shape, area))


def composite_masked(inside: Tensor, outside: Tensor, masks: Tensor | None) -> Tensor:
    """Take `inside` where `masks` is true and `outside` elsewhere. None selects `inside`."""
    return inside if masks is None else inside.where(masks, outside)


def compute_masked_mean(values: Tensor, masks: Tensor | None) -> Tensor:
    """Return the mean (B,) of `values` (B, C, H, W) inside `masks`, or everywhere for None."""
    if masks is None:
        return values.mean((1, 2, 3))
    return (values * masks).mean((1, 2, 3)) / masks.float().mean((1, 2, 3)).clamp(min=1e-9)


def _select_top_fraction(field: Tensor, fraction: Tensor) -> Tensor:
    ranked = field.flatten(1).sort(descending=True).values
    cutoff_index = (fraction.view(-1, 1) * ranked.shape[1]).long().clamp(max=ranked.shape[1] - 1)
    return field >= ranked.gather(1, cutoff_index).view(-1, 1, 1, 1)
