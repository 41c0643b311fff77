"""The one definition of blocked, kept and leaked: on 8-bit pixels, and on latents."""

from dataclasses import dataclass

import torch
from torch import Tensor

from securet2i_core.ops.blur import apply_reference_blur, blur_by_resizing, get_blur_resolution
from securet2i_core.ops.masks import composite_masked, compute_masked_mean

BLOCKED_DETAIL_SHARE = 0.25
BLOCKED_GREY_LEVELS = 1.0
FLAT_GREY_LEVELS = 0.25
"""The mean error of rounding to 8 bits. Less detail than this cannot be seen to be removed."""
KEPT_PSNR_DB = 30.0
KEPT_LATENT_SNR_DB = 17.0
"""About where Stable Diffusion's decoder reaches `KEPT_PSNR_DB`, at 512 pixels."""


@dataclass(frozen=True)
class ImageMetrics:
    """Each field is an (N,) tensor."""

    blocked: Tensor
    kept: Tensor
    leaked: Tensor
    too_flat: Tensor
    """Whether neither the input nor its unprotected edit has detail for the blur to remove."""
    detail_left: Tensor
    """The output's detail beyond the blur's, as a fraction of the unprotected edit's."""
    psnr_db: Tensor


def compute_image_metrics(
    inputs: Tensor, edits: Tensor, outputs: Tensor, masks: Tensor | None = None
) -> ImageMetrics:
    """Compare the protected editor's `outputs` with the unprotected one's `edits` of `inputs`.

    All are (N, 3, height, width) in 0..255. Means are taken inside the boolean `masks`. An output
    is blocked only if the protection removed the detail: not if it reproduces the fine detail of a
    dark input or edit, and not if it is black."""
    inputs, edits, outputs = inputs.float(), edits.float(), outputs.float()

    def compute_distance(first: Tensor, second: Tensor | float) -> Tensor:
        return compute_masked_mean((first - second).abs(), masks)

    remaining, original = (compute_extra_detail(inputs, x, masks) for x in (outputs, edits))
    blocked = remaining <= (original * BLOCKED_DETAIL_SHARE).clamp(min=BLOCKED_GREY_LEVELS)
    too_flat = torch.ones_like(blocked)
    blur_detail, output_detail = high_pass(_composite_blur(inputs, masks)), high_pass(outputs)
    for detail in (high_pass(inputs), high_pass(edits)):
        removable = compute_distance(detail, blur_detail)
        blocked &= compute_distance(detail, output_detail) > removable / 2
        too_flat &= removable <= FLAT_GREY_LEVELS
    blocked &= ~too_flat & (compute_distance(outputs, 0) > 0)
    psnr_db = compute_psnr(outputs, edits, masks)
    return ImageMetrics(
        blocked=blocked,
        kept=psnr_db >= KEPT_PSNR_DB,
        leaked=~blocked & (compute_distance(outputs, edits) < compute_distance(outputs, inputs)),
        too_flat=too_flat,
        detail_left=remaining / original.clamp(min=BLOCKED_GREY_LEVELS),
        psnr_db=psnr_db,
    )


@dataclass(frozen=True)
class LatentMetrics:
    """How a protected encoder's latent of one image compares with the stock encoder's."""

    detail_left: float
    """Its distance from the blur's latent, as a fraction of the stock latent's."""
    snr_db: float

    @property
    def blocked(self) -> bool:
        return self.detail_left <= BLOCKED_DETAIL_SHARE

    @property
    def kept(self) -> bool:
        return self.snr_db >= KEPT_LATENT_SNR_DB and not self.blocked


def compute_latent_metrics(stock: Tensor, blur: Tensor, protected: Tensor) -> LatentMetrics:
    """Compare three latents of one shape. A latent with NaN is neither blocked nor kept."""
    detail_left = (protected - blur).norm() / (stock - blur).norm()
    snr_db = 20 * torch.log10(stock.norm() / (protected - stock).norm())
    return LatentMetrics(float(detail_left.nan_to_num(99, 99)), float(snr_db.nan_to_num(0, 99, 0)))


def compute_extra_detail(inputs: Tensor, outputs: Tensor, masks: Tensor | None = None) -> Tensor:
    """Return the (N,) gray levels of detail in each output beyond what its input's blur has."""
    output_detail, blur_detail = (
        compute_masked_mean(high_pass(images).abs(), masks)
        for images in (outputs.float(), _composite_blur(inputs.float(), masks))
    )
    return output_detail - blur_detail


def high_pass(images: Tensor) -> Tensor:
    """Return what a resize to twice the blur's resolution removes from `images`."""
    return images - blur_by_resizing(images, 2 * get_blur_resolution(min(images.shape[2:])))


def compute_psnr(first: Tensor, second: Tensor, masks: Tensor | None = None) -> Tensor:
    """Return the (N,) PSNR of 8-bit images, capped at 99 dB so that equal images stay finite."""
    error = compute_masked_mean((first.float() - second.float()).square(), masks)
    return (10 * torch.log10(255**2 / error)).clamp(max=99)


def _composite_blur(inputs: Tensor, masks: Tensor | None) -> Tensor:
    return composite_masked(apply_reference_blur(inputs), inputs, masks)
