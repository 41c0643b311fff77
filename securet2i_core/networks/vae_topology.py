"""An `AutoencoderKL`'s encoder in two parts: the trunk, and the last level that holds the gate."""

from typing import Any

from diffusers import AutoencoderKL
from torch import Tensor, nn

from securet2i_core.utils.device import get_memory_format

LEVEL_WIDTH = 512
STANDARD_ENCODER = {
    "block_out_channels": [128, 256, 512, 512],
    "down_block_types": ["DownEncoderBlock2D"] * 4,
    "layers_per_block": 2,
    "norm_num_groups": 32,
    "act_fn": "silu",
    "in_channels": 3,
    "mid_block_add_attention": True,
}
"""The encoder of Stable Diffusion 1.x, 2, XL and 3, and of FLUX.1."""


def find_nonstandard_setting(config: dict[str, Any]) -> str | None:
    """Describe the first setting of a VAE's `config` that differs from `STANDARD_ENCODER`."""
    for key, expected in STANDARD_ENCODER.items():
        value = config.get(key, expected)
        if (list(value) if isinstance(value, tuple) else value) != expected:
            return f"{key}={value}, not {expected}"
    return None


class LastLevel(nn.Module):
    """The layers of a standard encoder that work at an eighth of the image's size."""

    def __init__(self, vae: AutoencoderKL) -> None:
        super().__init__()
        encoder = vae.encoder
        self.downsampler = encoder.down_blocks[2].downsamplers[0]
        self.resnets: Any = nn.ModuleList(
            [*encoder.down_blocks[3].resnets, *encoder.mid_block.resnets]
        )
        self.attention = encoder.mid_block.attentions[0]
        """Runs before the last of the four `resnets`."""
        self.norm_out, self.conv_out = encoder.conv_norm_out, encoder.conv_out
        self.quant_conv = vae.quant_conv or nn.Identity()

    def forward(self, features: Tensor) -> Tensor:
        """Map the trunk's (N, 512, H / 4, W / 4) output to the posterior's moments: the mean and
        the log variance, as (N, 2 * latent channels, H / 8, W / 8)."""
        stream = self.downsampler(features)
        for resnet in self.resnets[:3]:
            stream = resnet(stream, None)
        stream = self.resnets[3](self.attention(stream), None)
        return self.quant_conv(self.conv_out(nn.functional.silu(self.norm_out(stream))))


def run_trunk(vae: AutoencoderKL, images: Tensor) -> Tensor:
    """Return the (N, 512, H / 4, W / 4) input of the last level, for images in [-1, 1]."""
    encoder = vae.encoder
    features = encoder.conv_in(images.to(vae.device, memory_format=get_memory_format()))
    features = encoder.down_blocks[1](encoder.down_blocks[0](features))
    for resnet in encoder.down_blocks[2].resnets:
        features = resnet(features, None)
    return features


def encode_moments(vae: AutoencoderKL, images: Tensor) -> Tensor:
    """Return the posterior's moments for (N, 3, H, W) images in [-1, 1], by `vae.encode`.

    The memory format of the weights decides that of the feature maps."""
    images = images.to(vae.device, vae.dtype).contiguous()
    return vae.encode(images).latent_dist.parameters.float()


def get_mean(moments: Tensor) -> Tensor:
    """Return the posterior's mean, which is the latent that pipelines use."""
    return moments.chunk(2, 1)[0]


def decode_latents(vae: AutoencoderKL, latents: Tensor) -> Tensor:
    """Return the (N, 3, H, W) images, in about [-1, 1], for unscaled `latents`."""
    return vae.decode(latents.to(vae.device, vae.dtype, memory_format=get_memory_format())).sample


def has_same_trunk(first: AutoencoderKL, second: AutoencoderKL) -> bool:
    """Return whether two standard encoders have equal weights ahead of their last level."""
    last_level = set(LastLevel(first).parameters())
    pairs = zip(first.encoder.parameters(), second.encoder.parameters(), strict=True)
    return all(one in last_level or one.equal(other) for one, other in pairs)
