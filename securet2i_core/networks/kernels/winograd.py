"""3x3 convolutions by Winograd's F(4x4, 3x3) algorithm (Lavin and Gray, 2016).

It needs a quarter of the multiplications, which is faster only in fp32 on a CPU."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from diffusers.models.upsampling import Upsample2D
from torch import Tensor, nn

from securet2i_core.utils.device import get_compute_dtype, is_gpu_active

MIN_CHANNELS, MIN_RESOLUTION = 64, 8
"""Below these sizes, the transforms and the 4x larger weights cancel the saving."""
CHUNK_ELEMENTS = 2**15
"""Number of tiles times channels in one chunk, chosen to fit the CPU cache."""
MIN_CHUNK_TILES = 128
"""With fewer, reading a wide layer's transformed weights takes longer than using them."""

# One row or column for each interpolation point: 0, 1, -1, 2, -2 and infinity.
_INPUT_TRANSFORM = torch.tensor(
    [
        [4.0, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
_KERNEL_TRANSFORM = (
    torch.tensor([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
)
_OUTPUT_TRANSFORM = torch.tensor(
    [[1.0, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]
)


class _Tiling(NamedTuple):
    """Winograd transforms between flattened tiles and interpolation points, for 4x4 outputs."""

    input_transform: Tensor
    kernel_transform: Tensor
    output_transform: Tensor
    tile_size: int

    @classmethod
    def from_rows(cls, *rows: int) -> Self:
        """Create the transforms for a tile whose six rows are the input `rows`; -1 is padding."""
        input_transform = _INPUT_TRANSFORM @ F.one_hot(torch.tensor(rows) + 1)[:, 1:].float()
        used = input_transform.any(1)
        matrices = (input_transform[used], _KERNEL_TRANSFORM[used], _OUTPUT_TRANSFORM[:, used])
        input_2d, kernel_2d, output_2d = (torch.kron(matrix, matrix) for matrix in matrices)
        return cls(input_2d, kernel_2d, output_2d, input_transform.shape[1])

    def transform_weight(self, weight: Tensor) -> Tensor:
        """Map `weight` (C_out, C_in, 3, 3) to one matrix for each point, (points, C_in, C_out)."""
        taps = weight.permute(2, 3, 1, 0)
        return (self.kernel_transform @ taps.reshape(9, -1)).view(-1, *taps.shape[2:])

    def convolve_tiles(self, tiles: Tensor, transformed_weight: Tensor) -> Tensor:
        """Map `tiles` (..., tile_size, tile_size, C_in) to outputs (..., 4, 4, C_out)."""
        flat = tiles.reshape(-1, self.tile_size**2, tiles.shape[-1])
        points = torch.bmm(self.input_transform.expand(len(flat), -1, -1), flat)
        products = torch.bmm(points.transpose(0, 1), transformed_weight).transpose(0, 1)
        outputs = torch.bmm(self.output_transform.expand(len(flat), -1, -1), products)
        return outputs.view(*tiles.shape[:-3], 4, 4, -1)


_SINGLE_TILE = _Tiling.from_rows(-1, 0, 1, 2, 3, -1)


def convolve_small_map(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Compute a padded 3x3 convolution of `x` (B, C, H, W), with gradients for the weights too.

    It uses Winograd's algorithm for a 4x4 map, which is a single tile."""
    if x.shape[2:] != (4, 4) or not _is_winograd_faster(weight):
        return F.conv2d(x, weight, bias, padding=1)
    y = _SINGLE_TILE.convolve_tiles(x.permute(0, 2, 3, 1), _SINGLE_TILE.transform_weight(weight))
    return (y + bias).permute(0, 3, 1, 2)


def use_winograd(network: nn.Module) -> None:
    """Switch the convolutions that benefit to Winograd's algorithm, in place.

    Their weights must not change afterwards. Gradients still flow to the inputs."""
    for module in network.modules():
        if type(module) is Upsample2D and module.norm is None and _is_replaceable(module.conv):
            module.__class__, module.conv.__class__ = _WinogradUpsampler, _UpsamplingConv
        elif _is_replaceable(module):
            module.__class__ = WinogradConv


def _is_winograd_faster(weight: Tensor) -> bool:
    is_fp32_cpu = not is_gpu_active() and get_compute_dtype() == torch.float32
    return is_fp32_cpu and min(weight.shape[:2]) >= MIN_CHANNELS


def _is_replaceable(conv: nn.Module | None) -> bool:
    return (
        type(conv) is nn.Conv2d
        and (conv.kernel_size, conv.stride, conv.padding) == ((3, 3), (1, 1), (1, 1))
        and _is_winograd_faster(conv.weight)
    )


class WinogradConv(nn.Conv2d):
    tiling = _Tiling.from_rows(0, 1, 2, 3, 4, 5)

    @cached_property
    def transformed_weight(self) -> Tensor:
        return self.tiling.transform_weight(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        tile_size = self.tiling.tile_size
        stride = tile_size - 2
        height, width = (length * 4 // stride for length in x.shape[2:])
        if min(height, width) < MIN_RESOLUTION:
            return super().forward(x if stride == 4 else F.interpolate(x, (height, width)))
        padding = (1, 1 + -x.shape[3] % stride, 1, 1 + -x.shape[2] % stride)
        chunk_pixels = 16 * max(MIN_CHUNK_TILES, CHUNK_ELEMENTS // x.shape[1])
        chunk_images, band_rows = (max(1, chunk_pixels // n) for n in (height * width, 4 * width))
        band_outputs = []
        for chunk in x.split(chunk_images):
            padded = F.pad(chunk, padding).permute(0, 2, 3, 1)
            tiles = padded.unfold(1, tile_size, stride).unfold(2, tile_size, stride).movedim(3, -1)
            for band in tiles.split(band_rows, 1):
                outputs = self.tiling.convolve_tiles(band, self.transformed_weight)
                band_outputs.append(outputs.flatten(0, 1).transpose(1, 2))
        y = torch.cat(band_outputs).view(len(x), -1, width + -width % 4, self.out_channels)
        y = y[:, :height, :width].contiguous().permute(0, 3, 1, 2)
        return y if self.bias is None else y.add_(self.bias[:, None, None])


class _UpsamplingConv(WinogradConv):
    """Convolves the 2x nearest-neighbor upsampled input, which needs 25 of the 36 points."""

    tiling = _Tiling.from_rows(0, 1, 1, 2, 2, 3)


class _WinogradUpsampler(Upsample2D):
    def forward(self, x: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        if output_size is not None and list(output_size) != [2 * size for size in x.shape[2:]]:
            return nn.Conv2d.forward(self.conv, F.interpolate(x, tuple(output_size)))
        return self.conv(x)
