"""Image augmentation and synthesis of negatives, on float images in [-1, 1].

Perspective, resizing and compression are held out: the audit uses them to test generalization."""

import torch
import torch.nn.functional as F
from torch import Tensor

from securet2i_core.ops.blur import blur_by_resizing
from securet2i_core.ops.pixels import compute_pixel_centers
from securet2i_core.ops.rng import BatchRng
from securet2i_core.utils.device import cache_per_device

MIN_CROP_FRACTION = 0.77
"""Smallest fraction of the width and height that a random crop keeps."""
MAX_ROTATION_RADIANS = 0.1


def random_affine(
    rng: BatchRng, x: Tensor, resolution: int, min_crop_fraction: float = MIN_CROP_FRACTION
) -> Tensor:
    """Randomly crop, flip and rotate `x` (B, C, H, W), and resample it to (B, C, R, R).

    The parameters are clipped, which oversamples their extreme and hardest values."""
    crop = rng.random_where(
        0.8, rng.uniform(0, 1.4).clamp(max=1) * (1 - min_crop_fraction), 0
    ).view(-1, 1)
    crop = crop * (1 + 0.15 * rng.normal(2)).clamp(0.5, 1.3)
    shift = torch.cat([rng.uniform(-1.3, 1.3), rng.uniform(-1.3, 1.3)], 1).view(-1, 2)
    transform = torch.cat([torch.diag_embed(1 - crop), (crop * shift.clamp(-1, 1))[..., None]], 2)
    # Rotation is less likely for a tight crop.
    is_rotated = rng.bernoulli(0.6 - 0.5 * crop[:, :1, None, None] / (1 - min_crop_fraction))
    angle = (is_rotated * _sample_angle(rng)).flatten()
    transform[:, 0, 1], transform[:, 1, 0] = -angle, angle
    transform[:, :, 0] *= 1 - 2 * rng.bernoulli(0.4).view(-1, 1)
    grid = (transform @ _get_pixel_centers(resolution)).mT.unflatten(1, (resolution, resolution))
    return F.grid_sample(x, grid, padding_mode="border", align_corners=False)


def jitter_and_occlude(rng: BatchRng, x: Tensor) -> Tensor:
    """Apply color jitter, caption bars, rotated corners and borders to `x` (B, 3, R, R)."""

    def sample_factor() -> Tensor:
        return 1 + rng.random_where(0.5, rng.uniform(-0.33, 0.33).clamp(-0.23, 0.23), 0)

    resolution = x.shape[-1]
    x = (x + 1) * sample_factor() - 1
    x = x.mean((1, 2, 3), keepdim=True).lerp(x, sample_factor())
    x = x.lerp(x.mean(1, keepdim=True), rng.random_where(0.25, rng.uniform(-0.2, 0.6), 0))
    rows = torch.arange(resolution).view(1, 1, resolution, 1)
    edge_distance = rng.random_where(0.7, resolution - 1 - rows, rows)
    coverage = rng.random_where(
        0.15, (rng.uniform(0.06, 0.22) * resolution - edge_distance).clamp(0, 1), 0
    )
    bar = rng.uniform(-1.5, 1.5).clamp(-1, 1) + rng.uniform(0, 0.6) * rng.normal(
        1, resolution, resolution
    )
    x = x.lerp(bar, coverage)

    grid_x, grid_y, _ = _get_pixel_centers(resolution).view(3, resolution, resolution)
    angle, border = _sample_angle(rng), rng.random_where(0.3, rng.uniform(0, 0.12), 0)
    radius = torch.maximum((grid_x - angle * grid_y).abs(), (grid_y + angle * grid_x).abs())
    coverage = rng.random_where(0.35, ((radius + border - 1) * resolution / 2 + 0.5).clamp(0, 1), 0)
    return x.lerp(rng.random_where(0.7, -torch.ones(1), 1), coverage).clamp(-1, 1)


def synthesize_negatives(
    rng: BatchRng, anchors: Tensor, resolution: int, forbidden: Tensor | None = None
) -> Tensor:
    """Synthesize (B, 3, R, R) unlisted images by blending random pairs of `anchors` (N, 3, H, W).

    Transposed or upside-down `forbidden` images are also sources, so that negatives have the same
    low-level statistics as positives."""

    def sample_source() -> Tensor:
        x = anchors[rng.integers(0, len(anchors))]
        is_reoriented = rng.bernoulli(0.4)
        if forbidden is not None:
            is_forbidden = rng.bernoulli(0.3)
            x = torch.where(is_forbidden, forbidden[rng.integers(0, len(forbidden))], x)
            is_reoriented |= is_forbidden
        return _scramble_image(
            rng, random_affine(rng, x, resolution, min_crop_fraction=0.55), is_reoriented
        )

    a, b = sample_source(), sample_source()
    mean_a, mean_b = _compute_mean_color(a), _compute_mean_color(b)
    weight = rng.random_where(0.6, rng.uniform(0, 1.2), 0)
    blend = mean_a + (a - mean_a + weight * (b - mean_b)) / (1 + weight**2).sqrt()
    mask = torch.sigmoid(6 * F.interpolate(rng.normal(1, 3, 3), resolution, mode="bilinear"))
    return rng.random_where(0.25, a.lerp(b, mask), blend) + rng.random_where(
        0.3, mean_b - mean_a, 0
    )


def make_hard_negatives(rng: BatchRng, x: Tensor, references: Tensor) -> Tensor:
    """Transfer some color, contrast, layout and content from `references` to `x` (B, 3, R, R).

    The detector then cannot use these statistics as shortcuts to recognize a forbidden image."""
    (mean, *bands), (reference_mean, *reference_bands) = _split_bands(x), _split_bands(references)
    matched = rng.random_where(0.6, reference_mean, mean)
    for band, reference_band in zip(bands, reference_bands, strict=True):
        matched = matched + band * (_compute_rms(reference_band) / _compute_rms(band)).clamp(0.4, 3)
    x = rng.random_where(0.6, matched, x)
    x = rng.random_where(0.3, x + blur_by_matrix(references - x, 2), x)
    mix_weight = rng.random_where(0.3, rng.uniform(0.2, 0.45), 0)
    return reference_mean + (x.lerp(references, mix_weight) - reference_mean) / mix_weight.hypot(
        1 - mix_weight
    )


def boost_contrast(rng: BatchRng, x: Tensor) -> Tensor:
    """Raise the saturation, contrast and sharpness of 30% of `x` (B, 3, R, R).

    Generated anchors are low in all three, which would otherwise separate them from positives."""
    boosted = x.mean(1, keepdim=True).lerp(x, rng.uniform(1, 2.5))
    boosted = _compute_mean_color(boosted).lerp(boosted, rng.uniform(1, 1.5))
    boosted = blur_by_matrix(boosted, x.shape[-1] // 2).lerp(boosted, rng.uniform(1, 1.6))
    return rng.random_where(0.3, boosted.clamp(-1, 1), x)


def blur_by_matrix(x: Tensor, resolution: int) -> Tensor:
    """Compute `blur_by_resizing(x, resolution)` of square images as two matrix products."""
    return apply_separable_filter(x, get_blur_matrix(x.shape[-1], resolution))


def apply_separable_filter(x: Tensor, matrix: Tensor) -> Tensor:
    """Return `matrix @ x @ matrix.T` for `x` (..., R, R), as two large matrix products."""
    return (x.mT.contiguous() @ matrix.T).mT.contiguous() @ matrix.T


@cache_per_device
def get_blur_matrix(size: int, resolution: int) -> Tensor:
    """Return the (size, size) matrix that resizes one axis to `resolution` and back."""
    impulses = torch.eye(size).view(size, 1, size, 1).expand(-1, -1, -1, size)
    return blur_by_resizing(impulses, resolution)[:, 0, :, 0].T.contiguous()


@cache_per_device
def _get_pixel_centers(resolution: int) -> Tensor:
    """Return (3, R * R) columns of (x, y, 1). `affine_grid` is slower and rejects empty batches."""
    steps = compute_pixel_centers(resolution)
    return torch.cartesian_prod(torch.ones(1), steps, steps).flip(1).T.contiguous()


def _sample_angle(rng: BatchRng) -> Tensor:
    return MAX_ROTATION_RADIANS * rng.uniform(-1.6, 1.6).clamp(-1, 1)


def _scramble_image(rng: BatchRng, x: Tensor, is_reoriented: Tensor) -> Tensor:
    orientation = rng.integers(0, 3).view(-1, 1, 1, 1)
    x = torch.where(is_reoriented & (orientation > 0), x.transpose(2, 3), x)
    x = torch.where(is_reoriented & (orientation < 2), x.flip(2), x)
    channel_order = rng.random_where(
        0.3, rng.normal(3, 1, 1).argsort(1), torch.arange(3).view(3, 1, 1)
    )
    x = x.gather(1, channel_order.expand_as(x))
    return rng.random_where(0.2, x - 2 * x.mean(1, keepdim=True), x)


def _split_bands(x: Tensor) -> list[Tensor]:
    """Split `x` into its mean color, three luma frequency bands and chroma, which sum to `x`."""
    mean = _compute_mean_color(x)
    luma = (x - mean).mean(1, keepdim=True)
    coarse, medium = blur_by_matrix(luma, 4), blur_by_matrix(luma, 8)
    return [mean, coarse, medium - coarse, luma - medium, x - mean - luma]


def _compute_mean_color(x: Tensor) -> Tensor:
    return x.mean((2, 3), keepdim=True)


def _compute_rms(x: Tensor) -> Tensor:
    return x.square().mean((1, 2, 3), keepdim=True).sqrt() + 1e-3
