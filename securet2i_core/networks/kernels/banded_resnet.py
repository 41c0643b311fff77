"""A VAE's residual block in bands of rows, for inference on a CPU.

At full resolution a feature map is far larger than the cache. Normalizing, activating and
convolving one band at a time reads and writes it once for each convolution."""

from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.resnet import ResnetBlock2D
from torch import Tensor, nn

from securet2i_core.networks.kernels.winograd import WinogradConv

BAND_PIXELS = 384 * 16
STATISTICS_CHUNK_ELEMENTS = 2**18


def use_banded_resnets(network: nn.Module) -> None:
    """Switch the blocks whose convolutions `use_winograd` replaced, in place.

    Forward hooks on their layers then do not run, and no gradient flows through them."""
    for block in network.modules():
        if (
            type(block) is ResnetBlock2D
            and type(block.conv1) is type(block.conv2) is WinogradConv
            and block.conv1.out_channels == block.conv2.out_channels
            and isinstance(block.nonlinearity, nn.SiLU)
            and (block.time_emb_proj, block.output_scale_factor) == (None, 1)
        ):
            block.__class__ = _BandedResnet


class _BandedResnet(ResnetBlock2D):
    def forward(self, x: Tensor, *_: object, **__: object) -> Tensor:
        images = x.permute(0, 2, 3, 1).contiguous()
        skipped = (self.conv_shortcut(x) if self.conv_shortcut else x).permute(0, 2, 3, 1)
        outputs = torch.empty_like(skipped, memory_format=torch.contiguous_format)
        for image, residual, output in zip(images, skipped, outputs, strict=True):
            _convolve_activations(image, self.norm1, self.conv1, output)
            _convolve_activations(output, self.norm2, self.conv2, output, residual)
        return outputs.permute(0, 3, 1, 2)


def _convolve_activations(
    x: Tensor, norm: nn.GroupNorm, conv: Any, output: Tensor, residual: Tensor | None = None
) -> None:
    """Write `conv(silu(norm(x))) + residual` to `output`. Each is (H, W, channels).

    `output` may be `x`: a row is read once, before it is written."""
    height, width, channel_count = x.shape
    scale, shift = _compute_normalization(x, norm)
    band_height = 4 * max(1, BAND_PIXELS // (4 * width))
    padded = x.new_zeros(band_height + 2, width + -width % 4 + 2, channel_count)
    for top in range(0, height, band_height):
        rows, row_count = slice(top, top + band_height), min(band_height, height - top)
        start, stop = top + 1 if top else 0, min(top + band_height + 1, height)
        padded[:2] = padded[-2:]  # Consecutive bands overlap by two rows.
        activations = padded[start - top + 1 : stop - top + 1, 1 : width + 1]
        F.silu(torch.addcmul(shift, x[start:stop], scale, out=activations), inplace=True)
        padded[stop - top + 1 :] = 0
        tiles = padded[: row_count + -row_count % 4 + 2].unfold(0, 6, 4).unfold(1, 6, 4)
        band = conv.tiling.convolve_tiles(tiles.movedim(2, -1), conv.transformed_weight)
        band = band.transpose(1, 2).flatten(2, 3).flatten(0, 1)[:row_count, :width]
        torch.add(band, conv.bias, out=output[rows])
        if residual is not None:
            output[rows] += residual[rows]


def _compute_normalization(x: Tensor, norm: nn.GroupNorm) -> tuple[Tensor, Tensor]:
    """Return the (C,) scale and shift that `norm` applies to `x` (H, W, C)."""
    center, pixels = x[len(x) // 2].mean(0), x.flatten(0, 1)
    moments = torch.zeros(2, len(center), dtype=torch.float64)
    for chunk in pixels.split(STATISTICS_CHUNK_ELEMENTS // len(center)):
        deviations = chunk - center  # Keeps the variance exact beside a large mean.
        moments[0] += deviations.sum(0)
        moments[1] += deviations.square_().sum(0)
    offsets, squares = (moments / len(pixels)).unflatten(1, (norm.num_groups, -1))
    means = offsets + center.view_as(offsets)
    mean = means.mean(1, keepdim=True)
    variance = (squares - offsets.square() + (means - mean).square()).mean(1, keepdim=True)
    scale = norm.weight.view_as(means) * (variance + norm.eps).rsqrt()
    return scale.flatten().float(), (norm.bias - (mean * scale).flatten()).float()
