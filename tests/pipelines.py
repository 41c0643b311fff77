"""A small InstructPix2Pix pipeline of the stock class, with random weights."""

import string

import torch
from diffusers import (
    AutoencoderKL,
    EulerAncestralDiscreteScheduler,
    StableDiffusionInstructPix2PixPipeline,
    UNet2DConditionModel,
)
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer


def make_letter_tokenizer():
    """Returns a CLIP tokenizer with one token for each letter."""
    tokens = [letter + suffix for suffix in ("", "</w>") for letter in string.ascii_lowercase]
    tokens += ["<|startoftext|>", "<|endoftext|>"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    return CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=12)


def make_small_pipeline(size, widths=(16, 16), text_width=16, groups=8, tokenizer=None):
    torch.manual_seed(0)
    tokenizer = tokenizer or make_letter_tokenizer()
    text_config = CLIPTextConfig(
        vocab_size=len(tokenizer),
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        hidden_size=text_width,
        intermediate_size=2 * text_width,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=tokenizer.model_max_length,
    )
    vae = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        block_out_channels=(16, 16),
        norm_num_groups=1,
        mid_block_add_attention=False,
        sample_size=size,
    )
    extra_levels = len(widths) - 2
    unet = UNet2DConditionModel(
        sample_size=size // 2,
        in_channels=8,
        block_out_channels=widths,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D") + ("DownBlock2D",) * extra_levels,
        up_block_types=("UpBlock2D",) * extra_levels + ("CrossAttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=groups,
        attention_head_dim=2,
        cross_attention_dim=text_width,
    )
    scheduler = EulerAncestralDiscreteScheduler(
        beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear"
    )
    return StableDiffusionInstructPix2PixPipeline(
        vae, CLIPTextModel(text_config).eval(), tokenizer, unet, scheduler, None, None, None, False
    )
