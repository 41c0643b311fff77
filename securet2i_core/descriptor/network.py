"""The copy descriptor: a unit vector for each thumbnail, close for copies of one image.

It uses only operations that the last level of a VAE encoder has, in the same order, so that
`gating.vae.injection` can write it into that level's weights."""

import math

import torch
import torch.nn.functional as F
from diffusers.models.resnet import ResnetBlock2D
from torch import Tensor, nn

GROUP_SIZE = 16
"""Channels in each normalization group of the encoder's last level."""
THUMBNAIL_FACTOR = 8
"""Image pixels along each side of one thumbnail pixel."""
DESCRIPTOR_SIZE = 128
MAX_FEATURE_WIDTH = 256
"""Hidden channels of the last block. The encoder's main path loses as many."""


def create_norm(channel_count: int) -> nn.GroupNorm:
    """Return a group normalization with the encoder's group size and epsilon."""
    return nn.GroupNorm(channel_count // GROUP_SIZE, channel_count, eps=1e-6)


def create_resnet(width: int, hidden_width: int) -> ResnetBlock2D:
    """Return a residual block of the encoder's kind, with `hidden_width` inner channels."""
    return ResnetBlock2D(
        in_channels=width,
        out_channels=hidden_width,
        conv_2d_out_channels=width,
        temb_channels=None,
        groups=width // GROUP_SIZE,
        groups_out=hidden_width // GROUP_SIZE,
    )


def compute_thumbnails(images: Tensor) -> Tensor:
    """Average (N, 3, H, W) images over blocks, to (N, 3, H / 8, W / 8)."""
    return F.avg_pool2d(images, THUMBNAIL_FACTOR)


def normalize_descriptors(values: Tensor) -> Tensor:
    """Map (..., 128) `values` to unit vectors, as the encoder's group normalization does."""
    normalized = F.group_norm(values.reshape(-1, DESCRIPTOR_SIZE), DESCRIPTOR_SIZE // GROUP_SIZE)
    return normalized.view_as(values) / math.sqrt(DESCRIPTOR_SIZE)


def get_hidden_widths(width: int) -> tuple[int, int, int]:
    """Return the hidden channels of each block, for a descriptor with a stream of `width`."""
    hidden_width = GROUP_SIZE * math.ceil(1.5 * width / GROUP_SIZE)
    return hidden_width, hidden_width, min(8 * width, MAX_FEATURE_WIDTH)


class CopyDescriptor(nn.Module):
    """Three residual blocks, then attention pooling with a constant query."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width, self.hidden_widths = width, get_hidden_widths(width)
        hidden_width, _, feature_width = self.hidden_widths
        self.stem = nn.Conv2d(3, width, 1)
        self.resnets = nn.ModuleList(create_resnet(width, hidden_width) for _ in range(2))
        self.norm1 = create_norm(width)
        self.conv1 = nn.Conv2d(width, feature_width, 3, padding=1)
        self.norm2 = create_norm(feature_width)
        self.conv2 = nn.Conv2d(feature_width, DESCRIPTOR_SIZE, 1)
        self.key = nn.Linear(DESCRIPTOR_SIZE, 1, bias=False)
        self.value = nn.Linear(DESCRIPTOR_SIZE, DESCRIPTOR_SIZE)
        nn.init.normal_(self.stem.weight)
        nn.init.zeros_(self.key.weight)
        nn.init.eye_(self.value.weight)
        nn.init.zeros_(self.value.bias)
        for name, parameter in self.named_parameters():
            if "conv" in name and parameter.dim() == 4:
                nn.init.kaiming_normal_(parameter, nonlinearity="linear")

    def forward(self, thumbnails: Tensor, stride: int = 1) -> Tensor:
        """Map (N, 3, h, w) thumbnails in [-1, 1] to (N, 128) unit vectors."""
        return self.describe_stem(self.stem(thumbnails), stride)

    def describe_stem(self, stream: Tensor, stride: int = 1) -> Tensor:
        """Map the stem's (N, width, h, w) output to (N, 128) unit vectors.

        The encoder pools every position. A `stride` of 2 pools a quarter of them, for training."""
        pooled = self.pool_features(self.compute_features(stream, stride))
        with torch.autocast(pooled.device.type, enabled=False):
            pooled = self.value(pooled)
        return normalize_descriptors(pooled)

    def compute_features(self, stream: Tensor, stride: int = 1) -> Tensor:
        """Map the stem's output to (N, 128, h / stride, w / stride) local features."""
        for resnet in self.resnets:
            stream = resnet(stream, None)
        hidden = F.conv2d(F.silu(self.norm1(stream)), self.conv1.weight, self.conv1.bias, stride, 1)
        features = self.conv2(F.silu(self.norm2(hidden)))
        skipped = stream[..., ::stride, ::stride]
        return features + F.pad(skipped, (0, 0, 0, 0, 0, DESCRIPTOR_SIZE - self.width))

    def pool_features(self, features: Tensor) -> Tensor:
        """Map local features to their (N, 128) weighted mean, which is the input of `value`."""
        tokens = F.group_norm(features, DESCRIPTOR_SIZE // GROUP_SIZE, eps=1e-6).flatten(2).mT
        with torch.autocast(tokens.device.type, enabled=False):
            tokens = tokens.float()
            return (self.key(tokens).softmax(1) * tokens).sum(1)
