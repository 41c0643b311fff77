"""The forward pass of a `UNet2DModel` in stages, split around its lowest resolution."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
import torch.nn.functional as F
from diffusers import UNet2DModel
from torch import Tensor, nn

from securet2i_core.ops.schedule import TIMESTEPS, Timestep
from securet2i_core.utils.device import get_memory_format

type Skips = tuple[Tensor, ...]
TIME_RIDGE_PENALTY = 1e-6
"""A smaller penalty gives weights so large that bf16 rounding dominates the fit."""


def embed_time(unet: UNet2DModel, t: Timestep, batch_size: int) -> Tensor:
    """Return the time embedding (batch_size, D) of one timestep, or of one for each row."""
    timesteps = torch.as_tensor(t, device=unet.device).expand(batch_size)
    return unet.time_embedding(unet.time_proj(timesteps).to(unet.dtype))


def get_time_embeddings(unet: UNet2DModel) -> Tensor:
    """Return the input of every block's `time_emb_proj` for all timesteps, (TIMESTEPS, D)."""
    return F.silu(embed_time(unet, torch.arange(TIMESTEPS), TIMESTEPS).double())


def fit_time_projection(unet: UNet2DModel, values: Tensor) -> tuple[Tensor, Tensor]:
    """Fit a `time_emb_proj` weight (D,) and bias to `values` (TIMESTEPS,), by ridge regression."""
    embeddings = get_time_embeddings(unet)
    centered = embeddings - embeddings.mean(0)
    gram = centered.T @ centered
    gram.diagonal().add_(TIME_RIDGE_PENALTY * gram.diagonal().mean())
    weight = torch.linalg.solve(gram, centered.T @ values.double())
    return weight, values.mean() - weight @ embeddings.mean(0)


def run_encoder(unet: UNet2DModel, x: Tensor, time_embedding: Tensor) -> tuple[Tensor, Skips]:
    """Run all but the last down block on `x` (B, 3, H, W); return the output and the skips."""
    h = unet.conv_in(x.to(unet.dtype, memory_format=get_memory_format()))
    skips: Skips = (h,)
    for block in unet.down_blocks[:-1]:
        h, outputs = block(h, time_embedding)
        skips += outputs
    return h, skips[:-1]


def run_lowest_down_blocks(
    unet: UNet2DModel, h: Tensor, time_embedding: Tensor
) -> tuple[Tensor, Skips]:
    """Run the last down block and the mid block; return the bottleneck (h-space) and the skips."""
    output, outputs = unet.down_blocks[-1](h, time_embedding)
    return unet.mid_block(output, time_embedding), (h, *outputs)


def run_lowest_up_block(
    unet: UNet2DModel, h: Tensor, skips: Skips, time_embedding: Tensor
) -> Tensor:
    """Run the first up block. `h` may stack several versions of the bottleneck along the batch."""
    return unet.up_blocks[0](h, _tile_to_batch(skips, h), *_tile_to_batch((time_embedding,), h))


def run_decoder(unet: UNet2DModel, h: Tensor, skips: Skips, time_embedding: Tensor) -> Tensor:
    """Run the remaining up blocks, and return the fp32 noise prediction (len(h), 3, H, W)."""
    time_embedding, *remaining = _tile_to_batch((time_embedding, *skips), h)
    for block in unet.up_blocks[1:]:
        count = len(block.resnets)
        h, remaining = block(h, tuple(remaining[-count:]), time_embedding), remaining[:-count]
    return unet.conv_out(unet.conv_act(unet.conv_norm_out(h))).float()


@contextmanager
def capture_pooled_inputs(*modules: nn.Module) -> Iterator[list[Tensor]]:
    """Yield a list that collects the spatial mean (B, C) of the input of each call to `modules`."""
    pooled_inputs: list[Tensor] = []
    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(
                module.register_forward_pre_hook(
                    lambda _, x: pooled_inputs.append(x[0].float().mean((2, 3)))
                )
            )
        yield pooled_inputs


def _tile_to_batch(tensors: Skips, h: Tensor) -> Skips:
    """Repeat each tensor along the batch dimension to the batch size of `h`."""
    repeats = len(h) // len(tensors[0])
    return tensors if repeats == 1 else tuple(torch.cat([t] * repeats) for t in tensors)
