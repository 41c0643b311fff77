"""The detector: a standalone network with the structure of the UNet's detector channels.

It trains far faster than the UNet, and `inject_detector` then copies its weights there."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import UNet2DModel
from torch import Tensor, nn

from securet2i_core.networks.kernels.winograd import convolve_small_map
from securet2i_core.networks.unet_forward import get_time_embeddings
from securet2i_core.networks.unet_topology import UNetTopology

_LUMA = torch.eye(4).view(4, 1, 2, 2).expand(4, 3, 2, 2) * 2 / 3
_CHROMA = torch.tensor([[0.5, 0, -0.5], [-1 / 3, 2 / 3, -1 / 3]]).view(2, 3, 1, 1)
PACKING_KERNEL = torch.cat([_LUMA, _CHROMA.expand(2, 3, 2, 2)])
"""A (6, 3, 2, 2) kernel that maps each 2x2 RGB patch to four luma and two chroma channels."""
PACKED_CHANNELS = len(PACKING_KERNEL)


def get_thumbnail_resolution(unet_config: dict[str, Any]) -> int:
    """Return the resolution of the detector's input: four times the UNet's lowest resolution."""
    return int(unet_config["sample_size"]) >> (len(unet_config["block_out_channels"]) - 3)


class MatrixConv(nn.Module):
    """A 3x3 convolution whose weight is stored as a matrix, as the Muon optimizer requires."""

    def __init__(self, width: int) -> None:
        super().__init__()
        bound = 1 / math.sqrt(9 * width)
        self.matrix = nn.Parameter(torch.empty(width, 9 * width).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(width))

    def get_kernel(self) -> Tensor:
        """Return the weight in `nn.Conv2d`'s layout, (width, width, 3, 3)."""
        return self.matrix.unflatten(1, (3, 3, -1)).permute(0, 3, 1, 2)

    def forward(self, x: Tensor) -> Tensor:
        return convolve_small_map(x, self.get_kernel(), self.bias)

    def compute_pooled_output(self, x: Tensor) -> Tensor:
        """Return the spatial mean (B, width) of `forward(x)`, by pooling before the product."""
        tap_means = F.avg_pool2d(x, x.shape[-1], stride=1, padding=1)
        return F.linear(tap_means.permute(0, 2, 3, 1).flatten(1), self.matrix, self.bias)


class ResidualBranch(nn.Module):
    """The residual branch of a diffusers `ResnetBlock2D`, restricted to `width` channels."""

    def __init__(self, width: int, resnet: nn.Module) -> None:
        super().__init__()
        self.norm1, self.norm2 = (
            nn.GroupNorm(width * norm.num_groups // norm.num_channels, width, norm.eps)
            for norm in resnet.children()
            if isinstance(norm, nn.GroupNorm)
        )
        self.conv1, self.conv2 = MatrixConv(width), MatrixConv(width)
        embedding_dim = resnet.get_parameter("time_emb_proj.weight").shape[1]
        self.time = nn.Linear(embedding_dim, width, bias=False)
        nn.init.zeros_(self.time.weight)

    def forward(self, x: Tensor, time_embedding: Tensor) -> Tensor:
        return self.conv2(self.compute_hidden(x, time_embedding))

    def compute_hidden(self, x: Tensor, time_embedding: Tensor) -> Tensor:
        """Return the input of `conv2`. It has the shape of `x`, (B, width, H, W)."""
        # On small feature maps, CPU GroupNorm is three times faster in fp32 than in bf16.
        h = self.conv1(F.silu(self.norm1(x.float()))) + self.time(time_embedding)[:, :, None, None]
        return F.silu(self.norm2(h.float()))


class Detector(nn.Module):
    """A binary classifier of noised thumbnails. A positive logit means a forbidden image."""

    packing_kernel: Tensor
    time_embeddings: Tensor
    time_scale: Tensor

    def __init__(self, unet: UNet2DModel, width: int) -> None:
        super().__init__()
        topology = UNetTopology(unet)
        self.stem = nn.Conv2d(PACKED_CHANNELS, width, 2, stride=2)
        self.blocks = nn.ModuleList(ResidualBranch(width, resnet) for resnet in topology.body)
        self.head = ResidualBranch(width, topology.head)
        self.score = nn.Linear(width, 1)
        with torch.no_grad():
            embeddings = get_time_embeddings(unet).float().cpu()
        self.register_buffer("time_scale", embeddings.norm(dim=1).mean(), persistent=False)
        self.register_buffer("time_embeddings", embeddings / self.time_scale, persistent=False)
        self.register_buffer("packing_kernel", PACKING_KERNEL.clone(), persistent=False)

    def extract_features(self, thumbnails: Tensor, t: Tensor) -> Tensor:
        """Map `thumbnails` (B, 3, R, R) at timesteps `t` (B,) to features (B, width)."""
        time_embedding = self.time_embeddings[t]
        x = thumbnails.contiguous(memory_format=torch.channels_last)
        # Packing and the stem are both linear, so they fuse into one convolution.
        kernel = F.conv_transpose2d(self.stem.weight, self.packing_kernel, stride=2)
        x = F.conv2d(x, kernel, self.stem.bias, stride=4)
        for block in self.blocks:
            x = x + block(x, time_embedding)
        return self.head.conv2.compute_pooled_output(self.head.compute_hidden(x, time_embedding))

    def forward(self, thumbnails: Tensor, t: Tensor) -> Tensor:
        """Map `thumbnails` (B, 3, R, R) at timesteps `t` (B,) to logits (B,)."""
        return self.score(self.extract_features(thumbnails, t)).float().squeeze(1)
