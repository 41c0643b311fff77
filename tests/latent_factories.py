"""Photographs, VAEs and small pipelines for the tests of the latent route."""

import torch
from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel
from PIL import Image
from pipelines import make_small_pipeline

from securet2i_core.data.bundled_photos import list_bundled_photos
from securet2i_core.networks.vae_topology import STANDARD_ENCODER


def read_photo(name):
    return Image.open(list_bundled_photos()[name]).convert("RGB")


def save_photos(directory, *names):
    directory.mkdir(parents=True)
    for name in names:
        read_photo(name).save(directory / f"{name}.jpg", quality=95)
    return directory


def make_standard_vae(**settings):
    torch.manual_seed(0)
    decoder = {"up_block_types": ["UpDecoderBlock2D"] * 4}
    return AutoencoderKL(**STANDARD_ENCODER | decoder | settings).eval()


def make_denoiser(input_channels, **settings):
    return UNet2DConditionModel(
        sample_size=32,
        in_channels=input_channels,
        block_out_channels=(16, 16),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=8,
        attention_head_dim=2,
        cross_attention_dim=16,
        **settings,
    )


def make_text_to_image_pipeline():
    """Returns a pipeline with a small, nonstandard VAE. Its usual resolution is 64 pixels."""
    components = make_small_pipeline(32).components
    scheduler = DDIMScheduler(steps_offset=1, clip_sample=False)
    components |= {"unet": make_denoiser(4), "scheduler": scheduler}
    return StableDiffusionPipeline(**components, requires_safety_checker=False)
