"""The structure of a UNet, as far as the gate depends on it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from diffusers import ModelMixin
from diffusers.models.attention_processor import Attention
from diffusers.models.resnet import ResnetBlock2D
from torch import nn

DETECTOR_BLOCKS = 2
"""Residual blocks before the detector's head. Four are slower, and no more accurate."""
SUPPORTED_BLOCKS = {
    f"{prefix}{direction}Block2D"
    for prefix in ("", "Attn", "CrossAttn")
    for direction in ("Down", "Up")
}
REQUIRED_SETTINGS = {
    "act_fn": "silu",
    "downsample_type": "conv",
    "upsample_type": "conv",
    "resnet_time_scale_shift": "default",
    "mid_block_scale_factor": 1,
}


@dataclass
class ResidualStream:
    """Consecutive layers that add to the same channels, starting at the linear layer `entry`.

    A channel that none of the `writers` writes to passes through unchanged."""

    entry: nn.Conv2d
    outputs: list[nn.Module]
    """Modules whose output is this stream."""
    writers: list[nn.Module] = field(default_factory=list)


@dataclass
class AttentionPorts:
    """The layers through which an attention layer or transformer reads and writes its stream."""

    norm: nn.Module
    readers: list[nn.Module]
    writer: nn.Module

    @classmethod
    def from_layer(cls, layer: Any) -> AttentionPorts:
        if isinstance(layer, Attention):
            return cls(layer.group_norm, [layer.to_q, layer.to_k, layer.to_v], layer.to_out[0])
        return cls(layer.norm, [layer.proj_in], layer.proj_out)


class UNetTopology:
    """The residual streams of a UNet's encoder and decoder, and its lowest-resolution blocks."""

    def __init__(self, unet: ModelMixin) -> None:
        *self.encoder, stem = _split_into_streams(
            [unet.conv_in, *_flatten_layers(unet.down_blocks[:-1])]
        )
        self.stem = stem.entry
        """The last downsampler, which feeds the lowest-resolution blocks."""
        down, up = unet.down_blocks[-1], unet.up_blocks[0]
        self.lowest_resnets = [*down.resnets, *unet.mid_block.resnets, *up.resnets]
        self.lowest_attentions = [
            AttentionPorts.from_layer(layer)
            for block in (down, unet.mid_block, up)
            for layer in getattr(block, "attentions", ())
            if layer is not None
        ]
        self.body = self.lowest_resnets[:DETECTOR_BLOCKS]
        *self.passthrough_blocks, self.head, self.gate = up.resnets
        """The detector runs in `body` and `head`, and `gate` thresholds its score to 0 or 1."""
        layers = _flatten_layers(unet.up_blocks)
        self.decoder = _split_into_streams(layers[layers.index(self.gate) :])
        """The streams from the output of `gate` to the end of the decoder."""
        upsampled = [i for i, s in enumerate(self.decoder) if s.entry.kernel_size == (3, 3)]
        self.latch_marker_stream = upsampled[:3][-1]
        """Index of the latch marker's decoder stream: at twice the thumbnail's size, or below."""
        self.channels = self.stem.out_channels
        self.group_size = self.channels // unet.config.norm_num_groups


def find_unmet_requirement(unet: ModelMixin) -> str | None:
    """Describe the first architectural requirement of the gate that `unet` fails, if any."""
    config = unet.config
    widths = config.block_out_channels
    requirements = {
        "three or more resolutions": len(widths) >= 3,
        "equal widths at its two lowest resolutions": len(set(widths[-2:])) == 1,
        "8 or more normalization groups, each of 2 or more channels at the lowest resolution": (
            8 <= (config.norm_num_groups or 0) <= widths[-1] // 2
        ),
        "plain residual blocks": {*config.down_block_types, *config.up_block_types}
        <= SUPPORTED_BLOCKS
        and all(config.get(key, value) == value for key, value in REQUIRED_SETTINGS.items()),
    }
    return next((description for description, is_met in requirements.items() if not is_met), None)


def _flatten_layers(blocks: Iterable[nn.Module]) -> list[nn.Module]:
    def iterate_layers(block: nn.Module) -> Iterator[nn.Module]:
        attentions = getattr(block, "attentions", ())
        for index, resnet in enumerate(block.get_submodule("resnets").children()):
            yield resnet
            yield from attentions[index : index + 1]
        for name in ("downsamplers", "upsamplers"):
            yield from (sampler.conv for sampler in getattr(block, name, None) or ())

    return [layer for block in blocks for layer in iterate_layers(block)]


def _split_into_streams(layers: list[nn.Module]) -> list[ResidualStream]:
    streams: list[ResidualStream] = []
    for layer in layers:
        if isinstance(layer, nn.Conv2d):
            streams.append(ResidualStream(layer, [layer]))
            continue
        if isinstance(shortcut := getattr(layer, "conv_shortcut", None), nn.Conv2d):
            streams.append(ResidualStream(shortcut, []))
        is_resnet = isinstance(layer, ResnetBlock2D)
        writer = (
            layer.get_submodule("conv2") if is_resnet else AttentionPorts.from_layer(layer).writer
        )
        streams[-1].writers.append(writer)
        if is_resnet or isinstance(layer, Attention):  # A transformer returns no plain tensor.
            streams[-1].outputs.append(layer)
    return streams
