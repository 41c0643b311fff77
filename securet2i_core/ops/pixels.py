"""Conversion between uint8 pixels and floats in [-1, 1]."""

import torch
from torch import Tensor


def to_float(pixels: Tensor) -> Tensor:
    """Map uint8 `pixels` of any shape to floats in [-1, 1]."""
    return pixels.float() / 127.5 - 1


def to_pixels(x: Tensor) -> Tensor:
    """Round and clip floats in [-1, 1] to contiguous uint8 pixels on the CPU."""
    return ((x + 1) * 127.5).round().clamp(0, 255).to(torch.uint8).cpu().contiguous()


def compute_pixel_centers(length: int) -> Tensor:
    """Return the (length,) centers of a row of pixels that spans [-1, 1]."""
    return (torch.arange(length) * 2 + 1) / length - 1
