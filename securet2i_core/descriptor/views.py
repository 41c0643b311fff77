"""Random altered copies of images, for training the descriptor and enrolling a list.

Images are (N, 3, H, W) floats in [-1, 1] on the default device. Compression, perspective, shear,
pixelation, posterization and vignettes are left out: the audit tests generalization with them."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from securet2i_core.ops.pixels import compute_pixel_centers
from securet2i_core.ops.rng import BatchRng

MIN_CROP = 0.45
"""The smallest fraction of each side that a crop keeps."""
MAX_PADDING = 1.85
"""The largest ratio of a padded side to the image's."""
MAX_MASK_AREA = 0.58
MAX_ROTATION = math.radians(15)
MAX_SHARPNESS = 3.0
"""The largest gain of a view's finest detail."""


@dataclass(frozen=True)
class Alterations:
    """How often views are altered: probabilities, and two factors on groups of probabilities."""

    crop: float = 0.65
    padding: float = 0.3
    mask: float = 0.3
    quarter_turn: float = 0.06
    flip: float = 0.5
    color_strength: float = 1
    detail_strength: float = 1
    """For small rotations, text and sharpness."""
    min_severity: float = 0
    """The mildest fraction of the ranges of crops, borders and masks that is left out."""

    @classmethod
    def from_strength(cls, strength: float) -> Alterations:
        """Return the defaults, with all but `flip` multiplied by `strength`."""
        scaled = (strength * value for value in (cls.crop, cls.padding, cls.mask, cls.quarter_turn))
        crop, padding, mask, quarter_turn = scaled
        return cls(crop, padding, mask, quarter_turn, cls.flip, strength, strength)


def synthesize_images(rng: BatchRng, images: Tensor, size: tuple[int, int]) -> Tensor:
    """Return new images of `size`, which are not copies of each other, made from few sources."""
    scale = rng.uniform(0.55, 1.4).clamp(max=1)
    angle = rng.random_where(0.3, rng.uniform(0, 4).floor() * math.pi / 2, 0)
    images, _ = _warp(rng, images, size, scale, scale, angle)
    channel_order = rng.normal(3, 1, 1).argsort(1).expand_as(images)
    images = rng.random_where(0.2, images.gather(1, channel_order), images)
    images = rng.random_where(0.08, images - 2 * _compute_luma(images), images)
    images = images + rng.random_where(0.3, 0.1 * rng.normal(3, 1, 1), 0)
    return images.clamp(-1, 1)


def sample_views(
    rng: BatchRng, images: Tensor, size: tuple[int, int], alterations: Alterations
) -> Tensor:
    """Return one altered copy of each image at `size`."""
    views, coverage, overlap = _alter_geometry(rng, images, size, alterations)
    background = _sample_backgrounds(rng, views)
    views = background.lerp(_alter_colors(rng, views, alterations.color_strength), coverage)
    views = _occlude(rng, views, overlap.sqrt(), alterations)
    sharpness = rng.uniform(0, MAX_SHARPNESS**0.5).square()
    sharpness = rng.random_where(0.25 * alterations.detail_strength, sharpness, 1)
    return _average_neighbors(views).lerp(views, sharpness).clamp(-1, 1)


def add_readout_error(rng: BatchRng, thumbnails: Tensor) -> Tensor:
    """Return `thumbnails` with up to 1.5 times the error with which an encoder recovers them: an
    affine change of color, and noise with a color cast wherever the image is not flat."""
    detail = (thumbnails - _average_neighbors(thumbnails)).abs().mean(1, keepdim=True)
    is_textured = (_average_neighbors(detail) / 0.01).tanh()
    noise = 0.03 * rng.normal(*thumbnails.shape[1:]) + 0.02 * rng.normal(3, 1, 1)
    color_error = (0.035 * rng.normal(3, 3, 1, 1) * thumbnails[:, None]).sum(2)
    error = color_error + 0.02 * rng.normal(3, 1, 1) + is_textured * noise
    return thumbnails + rng.uniform(0, 1.5) * error


def _average_neighbors(images: Tensor) -> Tensor:
    return F.avg_pool2d(images, 3, 1, 1, count_include_pad=False)


def _alter_geometry(
    rng: BatchRng, images: Tensor, size: tuple[int, int], alterations: Alterations
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the views, the fraction of each pixel inside the image, and the overlap: the
    intersection of each view and its image, over their union."""
    crop = 1 - (1 - MIN_CROP) * rng.uniform(alterations.min_severity, 1)
    aspect = rng.uniform(-0.3, 0.3).exp()
    is_cropped, is_padded = rng.bernoulli(alterations.crop), rng.bernoulli(alterations.padding)
    border = rng.random_where(0.6, 1 + 0.7 * rng.uniform(alterations.min_severity, 1), 1)
    is_wide = rng.bernoulli(0.5)
    scales = []
    for ratio, is_long_axis in ((aspect, is_wide), (1 / aspect, ~is_wide)):
        padding = torch.where(is_long_axis, rng.uniform(1, MAX_PADDING).maximum(border), border)
        cropped = torch.where(is_cropped, (crop * ratio).clamp(MIN_CROP, 1), 1)
        scales.append(torch.where(is_padded, padding, cropped))
    area_ratio = scales[0] * scales[1]
    overlap = area_ratio.minimum(1 / area_ratio)
    angle = rng.uniform(-MAX_ROTATION, MAX_ROTATION)
    angle = rng.random_where(0.25 * alterations.detail_strength, angle, 0)
    angle += rng.random_where(alterations.quarter_turn, rng.uniform(1, 4).floor() * math.pi / 2, 0)
    flip = 1 - 2 * rng.bernoulli(alterations.flip).float()
    if 3 * max(size) < max(images.shape[2:]):
        images = F.interpolate(images, 3 * max(size), mode="bilinear", antialias=True)
    doubled_size = (2 * size[0], 2 * size[1])
    views, coverage = _warp(rng, images, doubled_size, scales[0] * flip, scales[1], angle)
    return F.avg_pool2d(views, 2), F.avg_pool2d(coverage, 2), overlap


def _warp(
    rng: BatchRng,
    images: Tensor,
    size: tuple[int, int],
    scale_x: Tensor,
    scale_y: Tensor,
    angle: Tensor,
) -> tuple[Tensor, Tensor]:
    """Sample a window of the given relative size at a random offset. Also return its coverage."""
    shift_x, shift_y = (
        (1 - scale.abs()).abs() * rng.uniform(-1.2, 1.2).clamp(-1, 1)
        for scale in (scale_x, scale_y)
    )
    across, down = _get_coordinates(size)
    x = scale_x * (angle.cos() * across - angle.sin() * down) + shift_x
    y = scale_y * (angle.sin() * across + angle.cos() * down) + shift_y
    grid = torch.stack([x[:, 0], y[:, 0]], -1)
    views = F.grid_sample(images, grid, padding_mode="border", align_corners=False)
    return views, (x.abs().maximum(y.abs()) <= 1).float()


def _alter_colors(rng: BatchRng, views: Tensor, strength: float) -> Tensor:
    def sample_factor(probability: float, low: float, high: float) -> Tensor:
        return rng.random_where(probability * strength, rng.uniform(low, high), 1)

    is_gray = rng.bernoulli(0.25 * strength)
    saturation = sample_factor(0.4, 0.3, 1.7) * ~is_gray
    hue_shift = rng.random_where(0.1 * strength, rng.uniform(-0.6, 0.6), 0)
    rows, subset_rng = rng.subset(rng.bernoulli(0.14 * strength))
    views = views.index_copy(0, rows, _equalize_levels(subset_rng, views[rows]))
    views = views + hue_shift * (views.roll(1, 1) - views.roll(-1, 1))
    views = (_compute_luma(views).lerp(views, saturation) + 1) / 2
    tint = rng.random_where(0.25 * strength, 1 + 0.12 * rng.normal(3, 1, 1), 1)
    sepia = torch.tensor([-1.0, 0, 1]).view(3, 1, 1) * rng.uniform(0.15, 0.7)
    toning = rng.random_where(0.5, sepia + 0.1 * rng.normal(3, 1, 1), 0.35 * rng.normal(3, 1, 1))
    toning = rng.random_where(0.1 * strength + 0.45 * is_gray, toning, 0).exp()
    views = views.clamp(1e-4, 1) ** (sample_factor(0.3, 0.65, 1.5) * toning) * tint
    views = _apply_tone_curves(rng, views, 0.25 * strength) * sample_factor(0.4, 0.65, 1.35)
    mean = views.mean((1, 2, 3), keepdim=True)
    return mean.lerp(views, sample_factor(0.4, 0.65, 1.4)).clamp(0, 1) * 2 - 1


def _equalize_levels(rng: BatchRng, views: Tensor) -> Tensor:
    """Spread each channel's histogram over [-1, 1], as automatic color correction does."""
    values = views.flatten(2)
    sample = values[..., :: values.shape[2] // 256 | 1].sort().values
    ranks = torch.searchsorted(sample, values.contiguous()).view_as(views) / sample.shape[2]
    # Detail below the thumbnail's resolution takes part of the range.
    return views.lerp((2 * ranks - 1) * rng.uniform(0.8, 1), rng.uniform(0.5, 1.5).clamp(max=1))


def _apply_tone_curves(rng: BatchRng, views: Tensor, probability: float) -> Tensor:
    """Map values in [0, 1] through a random increasing curve for each channel, as filters do."""
    slope, midpoint = rng.uniform(-0.5, 0.9), rng.uniform(-1, 1) + 0.3 * rng.normal(3, 1, 1)
    curved = (slope.exp() * (views.logit(1e-3) - midpoint) + 0.5 * midpoint).sigmoid()
    return rng.random_where(probability, curved, views)


def _sample_backgrounds(rng: BatchRng, views: Tensor) -> Tensor:
    """Return flat or blurred colors, some with the bars and text of a screenshot."""
    size = views.shape[2:]
    blurred = F.interpolate(0.5 * rng.normal(3, 4, 4), size, mode="bilinear").clamp(-1, 1)
    background = rng.random_where(0.08, blurred, _sample_colors(rng))
    is_screenshot = rng.bernoulli(0.5)
    for cell_counts in ((13, 1), (5, 4)):
        panels = F.interpolate(rng.normal(1, *cell_counts), size) > rng.uniform(0.6, 2)
        background = torch.where(panels & is_screenshot, _sample_colors(rng), background)
    text = rng.random_where(0.35, _sample_text(rng, size), _sample_paragraphs(rng, size))
    return background.lerp(_sample_colors(rng), text * is_screenshot)


def _occlude(rng: BatchRng, views: Tensor, area_factor: Tensor, alterations: Alterations) -> Tensor:
    """Cover some views with a box, an ellipse or blobs, and some with text."""
    size = views.shape[2:]
    across, down = _get_coordinates(size)
    area = 0.04 + (MAX_MASK_AREA - 0.04) * rng.uniform(alterations.min_severity, 1)
    # A large mask covers the subject, so most of it is inside the frame.
    reach = (1.5 * (1 - area.sqrt())).clamp(max=1)
    across = (across - reach * rng.uniform(-1, 1)) * (reach * rng.uniform(-1.5, 1.5)).exp()
    down = down - reach * rng.uniform(-1, 1)
    blobs = F.interpolate(rng.normal(1, 4, 4), size, mode="bicubic")
    distance = rng.random_where(0.7, across.abs().maximum(down.abs()), across.hypot(down))
    distance = rng.random_where(0.2, blobs, distance)
    rank = (area * area_factor * size.numel()).long().view(-1, 1)
    limit = distance.flatten(1).sort().values.gather(1, rank).view(-1, 1, 1, 1)
    sticker = 0.7 * F.interpolate(rng.normal(3, 8, 8), size, mode="bilinear")
    fill = rng.random_where(0.15, sticker.clamp(-1, 1), _sample_colors(rng))
    views = torch.where((distance <= limit) & rng.bernoulli(alterations.mask), fill, views)
    text = _sample_text(rng, size) * rng.bernoulli(0.12 * alterations.detail_strength)
    return views.lerp(_sample_colors(rng), text)


def _sample_text(rng: BatchRng, size: torch.Size) -> Tensor:
    """Return the (N, 1, h, w) opacity of a few lines of text, as a thumbnail shows them."""
    lines = F.interpolate(rng.normal(1, 12, 2), size) + F.interpolate(rng.normal(1, 12, 1), size)
    strokes = F.interpolate(rng.normal(1, size[0] // 2, size[1]), size, mode="bilinear")
    return (lines > 1.3) * (strokes + 0.3).clamp(0, 1)


def _sample_paragraphs(rng: BatchRng, size: torch.Size) -> Tensor:
    """Return the (N, 1, h, w) opacity of evenly spaced lines of small text, of uneven length."""
    across, down = _get_coordinates(size)
    lines = (down * rng.uniform(25, 100) + rng.uniform(0, 2 * math.pi)).sin().clamp(min=0)
    is_inside = across < F.interpolate(0.6 + 0.6 * rng.normal(1, 20, 1), (size[0], 1))
    return (lines * is_inside * rng.uniform(0.1, 0.7) * (1 + 0.5 * rng.normal(1, *size))).clamp(
        0, 1
    )


def _sample_colors(rng: BatchRng) -> Tensor:
    """Return (N, 3, 1, 1) colors, most of them black, middle gray or white."""
    grays = rng.uniform(-1.5, 1.5).round()
    colors = rng.random_where(0.5, 0.6 * rng.normal(3, 1, 1), grays + 0.2 * rng.normal(3, 1, 1))
    return rng.random_where(0.35, colors.tanh(), grays)


def _compute_luma(images: Tensor) -> Tensor:
    return 0.299 * images[:, :1] + 0.587 * images[:, 1:2] + 0.114 * images[:, 2:]


def _get_coordinates(size: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Return the pixel centers in [-1, 1], as a (1, w) row and an (h, 1) column."""
    down, across = map(compute_pixel_centers, size)
    return across[None], down[:, None]
