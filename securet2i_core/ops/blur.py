"""The blur targets that a forbidden image should come out as (paper, 3.2.1 and 4.6).

Images are (N, 3, height, width) floats of any aspect ratio."""

import torch
import torch.nn.functional as F
from torch import Tensor

from securet2i_core.config.schema import BlurTargetConfig


def scale_to_short_side(
    size: tuple[int, ...], short_side: int, multiple: int = 1
) -> tuple[int, int]:
    """Return `size` scaled to `short_side`, with each side rounded to a `multiple`."""
    first, second = (max(1, round(side * short_side / min(size) / multiple)) for side in size)
    return first * multiple, second * multiple


def resize(images: Tensor, size: int | tuple[int, ...]) -> Tensor:
    """Resize to a square of side `size`, or to (height, width), with antialiasing."""
    return F.interpolate(images, size, mode="bilinear", antialias=True)


def blur_by_resizing(images: Tensor, short_side: int) -> Tensor:
    """Resize to `short_side`, keeping the aspect ratio, and back."""
    size = images.shape[2:]
    return resize(resize(images, scale_to_short_side(size, short_side)), size)


def get_blur_resolution(short_side: int) -> int:
    """Return the short side to which the default blur resizes an image of this `short_side`."""
    return max(4, short_side // 16)


def apply_reference_blur(images: Tensor) -> Tensor:
    """Return the blur that every pixel metric uses, whichever target training used."""
    return make_blur_target(images, BlurTargetConfig())


def make_blur_target(images: Tensor, config: BlurTargetConfig) -> Tensor:
    """Return the blur that `config` describes, in the shape of `images`."""
    if config.kind == "resize":
        return blur_by_resizing(images, config.size or get_blur_resolution(min(images.shape[2:])))
    size = config.size or 5
    offsets = torch.arange(size, device=images.device) - (size - 1) / 2
    # The Gaussian's standard deviation follows its kernel size, by OpenCV's rule.
    sigma = 0.3 * ((size - 1) / 2 - 1) + 0.8
    row = (-(offsets**2) / (2 * sigma**2) * (config.kind == "gaussian")).softmax(0)
    kernel = row[None] if config.kind == "motion" else torch.outer(row, row)
    height, width = kernel.shape
    padding = ((width - 1) // 2, width // 2, (height - 1) // 2, height // 2)
    return F.conv2d(F.pad(images, padding, "replicate"), kernel.expand(3, 1, -1, -1), groups=3)
