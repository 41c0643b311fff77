"""The inversion probe: a linear classifier in the inversion UNet that marks a subject's latent."""

import math
from contextlib import ExitStack

import torch
import torch.nn.functional as F
from diffusers import UNet2DModel
from diffusers.models.resnet import ResnetBlock2D
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from securet2i_core.gating.unet.channels import zero_input_channels, zero_output_channels
from securet2i_core.networks.backbone import predict_noise
from securet2i_core.networks.unet_forward import fit_time_projection
from securet2i_core.ops.fp16 import FP16_LIMIT

PROBE_GAIN = 1e4
"""GroupNorm weight that amplifies the normalized score, whose magnitude is at most 1."""
CLIP_FRACTION = 1 / 64
"""The amplified score is clipped at this fraction of its maximum. Clipping subtracts two large
activations, and this fraction is twice their largest rounding error in bf16."""
REFERENCE_MAGNITUDE = 1e5
"""Scale of the steering kernel in training. GroupNorm gives the same output for any scale that
dominates the residual stream, so `inject_inversion_probe` can reduce it to fit fp16."""


def get_probe_block(unet: UNet2DModel) -> ResnetBlock2D:
    """Return the block that reads the decoder's second resolution, which best separates classes."""
    return unet.up_blocks[2].resnets[0]


def create_subject_marker(resolution: int) -> Tensor:
    """Return a (3, R, R) one-pixel border: magenta at the top and bottom, green at the sides.

    Steering is spatially constant, so it can only create a pattern next to the zero padding."""
    edge = torch.ones(resolution).index_fill(0, torch.arange(1, resolution - 1), 0)
    return torch.tensor([1.0, -1, 1]).view(3, 1, 1) * (edge[:, None] - edge)


def register_steering_hook(unet: UNet2DModel, kernel: Tensor) -> RemovableHandle:
    """Simulate an active probe: add `kernel` (C, 1, 3, 3), convolved with a constant map."""

    def add_steering(_module: nn.Module, _inputs: object, h: Tensor) -> Tensor:
        return h + F.conv2d(torch.full_like(h[:, :1], REFERENCE_MAGNITUDE), kernel, padding=1)

    return get_probe_block(unet).register_forward_hook(add_steering)


@torch.no_grad()
def inject_inversion_probe(unet: UNet2DModel, probe: dict[str, Tensor]) -> None:
    """Write the probe into hidden channels of the probe block.

    `probe` holds `weight` (C_in,), a `bias` for each timestep (TIMESTEPS,), and the steering kernel
    `push` (C_out, 3, 3). GroupNorm maps a zero channel in the score's group to -mean(score) / std.
    Two such channels compute SiLU(s) - SiLU(s - cap) of the amplified score s, which is 0 for a
    negative score and `cap` for a positive one. That value scales the steering kernel."""
    probe = {name: tensor.to(unet.device) for name, tensor in probe.items()}
    block = get_probe_block(unet)
    groups = _prune_hidden_groups(block)
    scores = groups[:, 0]
    pooled, excess = groups[:, 1:].flatten()[:2].tolist()
    cap = CLIP_FRACTION * PROBE_GAIN / math.sqrt(groups.shape[1] - 1)
    kernel = probe["push"] * (_calibrate_magnitude(unet, probe["push"]) / cap)

    time_weight, time_bias = fit_time_projection(unet, probe["bias"])
    block.conv1.weight[scores, :, 1, 1] = probe["weight"]
    block.time_emb_proj.weight[scores] = time_weight.to(unet.dtype)
    block.time_emb_proj.bias[scores] = time_bias.to(unet.dtype)
    block.norm2.weight[[pooled, excess]] = -PROBE_GAIN
    block.norm2.bias[excess] = -cap
    block.conv2.weight[:, pooled], block.conv2.weight[:, excess] = kernel, -kernel


def _calibrate_magnitude(unet: UNet2DModel, kernel: Tensor) -> float:
    """Return the scale of `kernel` (C, 3, 3) at which the peak activation is `FP16_LIMIT`.

    Steering dominates the residual stream, so the peak is linear in the scale, for any input."""
    peaks: list[float] = []

    def record_peak(_module: nn.Module, _inputs: object, output: Tensor) -> None:
        peaks.append(float(output.abs().max()))

    resolution = unet.config.sample_size
    x = torch.zeros(1, unet.config.in_channels, resolution, resolution, device=unet.device)
    with ExitStack() as hooks:
        hooks.enter_context(register_steering_hook(unet, kernel[:, None]))
        for module in unet.up_blocks.modules():
            if isinstance(module, nn.Conv2d | ResnetBlock2D):
                hooks.enter_context(module.register_forward_hook(record_peak))
        predict_noise(unet, x, 0)
    return REFERENCE_MAGNITUDE * FP16_LIMIT / max(peaks)


def _prune_hidden_groups(block: ResnetBlock2D) -> Tensor:
    """Zero the hidden groups with the least output variance, and fold their mean into the bias.

    Returns their channel indices (groups, group_size): enough for two channels beside the score."""
    norm, conv2 = block.norm2, block.conv2
    typical_inputs = torch.linspace(-2, 2, 41, device=norm.weight.device)[:, None]
    activations = F.silu(typical_inputs * norm.weight + norm.bias)
    variances = activations.var(0) * conv2.weight.square().sum((0, 2, 3))
    groups = torch.arange(norm.num_channels).view(norm.num_groups, -1)
    group_count = 1 if groups.shape[1] > 2 else 2
    groups = groups[variances.view_as(groups).sum(1).argsort(stable=True)[:group_count].cpu()]
    channels = groups.flatten().tolist()
    conv2.bias += conv2.weight[:, channels].sum((2, 3)) @ activations.mean(0)[channels]
    zero_input_channels(conv2, channels)
    for layer in (block.conv1, block.time_emb_proj, norm):
        zero_output_channels(layer, channels)
    return groups
