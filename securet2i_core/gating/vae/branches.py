"""The two fitted branches of a protected encoder: the narrowed main path and the blur branch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from securet2i_core.descriptor.network import create_norm, create_resnet
from securet2i_core.gating.vae.channels import (
    BLUR_WIDTH,
    LAST_HIDDEN_WIDTH,
    LATE_MAIN_WIDTH,
    TRIGGERS_PER_GROUP,
    MainWidths,
)
from securet2i_core.networks.vae_topology import LEVEL_WIDTH

STATE_OFFSET = 24.0
"""Added to the blur branch's channel 0, which then dominates its group until a match does."""
FIRST_BLUR_OUTPUT = 1 + TRIGGERS_PER_GROUP
"""In the negated copy, the channels before this one are the gate's state and its triggers."""


class StridedConv(nn.Conv2d):
    """Reads the trunk's output as the encoder's last downsampler does."""

    def __init__(self, output_width: int) -> None:
        super().__init__(LEVEL_WIDTH, output_width, 3, stride=2)

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(F.pad(features, (0, 1, 0, 1)))


class OutputHead(nn.Module):
    """The encoder's output layers, up to `quant_conv`, on a narrower stream."""

    def __init__(self, width: int, moment_count: int) -> None:
        super().__init__()
        self.norm, self.conv = create_norm(width), nn.Conv2d(width, moment_count, 3, padding=1)

    def forward(self, stream: Tensor) -> Tensor:
        return self.conv(F.silu(self.norm(stream)))


class MainPath(nn.Module):
    """The encoder's last level with fewer channels and no attention, and the thumbnail readout."""

    stream_mean: Tensor
    stream_std: Tensor
    """With `stream_mean`, each channel's statistics after the second block."""

    def __init__(self, widths: MainWidths, moment_count: int) -> None:
        super().__init__()
        self.widths = widths
        self.readout, self.entry = StridedConv(3), StridedConv(widths.stream)
        self.resnets: Any = nn.ModuleList(
            create_resnet(widths.stream, width) for width in widths.hidden
        )
        self.resnets.append(create_resnet(LATE_MAIN_WIDTH, LAST_HIDDEN_WIDTH))
        self.head = OutputHead(LATE_MAIN_WIDTH, moment_count)
        self.register_buffer("stream_mean", torch.zeros(widths.stream))
        self.register_buffer("stream_std", torch.ones(widths.stream))

    def run_early_blocks(self, features: Tensor) -> Tensor:
        """Map the trunk's output to the stream after the second block."""
        return self.resnets[1](self.resnets[0](self.entry(features), None), None)

    def run_late_blocks(self, stream: Tensor) -> Tensor:
        """Map that stream to the moments, ahead of `quant_conv`."""
        stream = self.resnets[2](stream, None)[:, :LATE_MAIN_WIDTH]
        return self.head(self.resnets[3](stream, None))


class BlurBranch(nn.Module):
    """Maps a thumbnail to the latent of the image's blur. It sees nothing but the thumbnail."""

    def __init__(self, moment_count: int) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, BLUR_WIDTH, 1)
        self.resnets = nn.ModuleList(create_resnet(BLUR_WIDTH, BLUR_WIDTH) for _ in range(3))
        self.norm = create_norm(BLUR_WIDTH)
        self.conv = nn.Conv2d(BLUR_WIDTH - FIRST_BLUR_OUTPUT, moment_count, 3, padding=1)
        with torch.no_grad():
            # The stem is multiplied into the readout, whose small weights would underflow in fp8.
            nn.init.normal_(self.stem.weight, std=3)
            nn.init.zeros_(self.conv.weight)
            # Undoes what `STATE_OFFSET` does to the scale and the mean of the other channels.
            nn.init.constant_(self.norm.weight, 2.5)
            nn.init.constant_(self.norm.bias, 0.6)
            # Two constant channels dominate the normalization, which then keeps the image's
            # brightness and contrast.
            assert self.stem.bias is not None
            self.stem.weight[:2], self.stem.bias[:2] = 0, torch.tensor([12.0, -12.0])

    def forward(self, thumbnails: Tensor) -> Tensor:
        """Map (N, 3, h, w) thumbnails to (N, moment count, h, w), ahead of `quant_conv`."""
        stream = self.stem(thumbnails)
        for resnet in self.resnets:
            stream = resnet(stream, None)
        stream = torch.cat([stream[:, :1] + STATE_OFFSET, stream[:, 1:]], 1)
        return self.conv(F.silu(self.norm(stream))[:, FIRST_BLUR_OUTPUT:])
