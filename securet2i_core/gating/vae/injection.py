"""Writing the branches, the descriptor and the templates into a VAE's own tensors.

Each gain keeps weights between about 0.005 and 448, so that they survive fp8 and weight noise, and
activations below fp16's 65,504. A group normalization follows every scaled stream, so the scales
do not change the result."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKL
from torch import Tensor

from securet2i_core.descriptor.network import (
    DESCRIPTOR_SIZE,
    GROUP_SIZE,
    CopyDescriptor,
    compute_thumbnails,
)
from securet2i_core.gating.vae.branches import FIRST_BLUR_OUTPUT, STATE_OFFSET, BlurBranch, MainPath
from securet2i_core.gating.vae.channels import (
    BLUR,
    BLUR_WIDTH,
    LATE_MAIN_WIDTH,
    NEGATED_BLUR,
    TRIGGERS_PER_GROUP,
)
from securet2i_core.gating.vae.matching import inject_templates
from securet2i_core.gating.vae.samples import sample_fit_images
from securet2i_core.gating.vae.templates import Templates
from securet2i_core.networks.vae_topology import LEVEL_WIDTH, LastLevel

MAIN_STD = 6.0
"""The most that a group of the main stream may spread. A match must dwarf this."""
OVERWRITTEN_STD = 1.75
"""The same for the channels that the descriptor's features overwrite. What remains of them is an
error in the features, which the projection amplifies; much less would not survive fp8."""
BLUR_SCALE = 1.0
"""More needs a larger trigger to suppress the negated copy; less makes the blur noisy in fp8."""
FEATURE_RMS = 180.0
POOLED_PEAK = 28_000.0
"""The pooled descriptor must dwarf the local features that it is added to."""
POOLED_OUTPUT_GAIN = 448.0
STATE_GAIN, STATE_SHIFT = -8.0, 12.0
"""The state channel normalizes to about 3, which gives 0 after SiLU, or on a match to about 0."""
UNTILED_SIDE = 2048
"""`enable_tiling()` cuts images above `sample_size` into tiles, and a small tile is no copy."""


@torch.no_grad()
def inject_gate(
    vae: AutoencoderKL,
    main: MainPath,
    blur: BlurBranch,
    descriptor: CopyDescriptor,
    templates: Templates,
) -> None:
    """Replace the last level of `vae`'s encoder in place. All modules are on the CPU."""
    level = LastLevel(vae)
    for name, parameter in level.named_parameters():
        if not name.startswith("quant_conv"):
            parameter.zero_()
    overwritten_mean = _inject_main_path(level, main)
    _inject_blur_branch(level, main, blur)
    _inject_descriptor(level, main, descriptor, overwritten_mean)
    triggers = _inject_suppression(level, blur)
    inject_templates(level.resnets[3], templates, main.widths.get_feature_channels(), triggers)
    vae.register_to_config(sample_size=max(vae.config.sample_size, UNTILED_SIDE))


def _inject_main_path(level: LastLevel, main: MainPath) -> Tensor:
    """Return the mean of the stream channels that the descriptor's features overwrite."""
    std, mean = (values.view(-1, GROUP_SIZE) for values in (main.stream_std, main.stream_mean))
    spatial_variance, late_groups = std.square().mean(1), LATE_MAIN_WIDTH // GROUP_SIZE
    scales = MAIN_STD / (spatial_variance + mean.var(1)).sqrt()
    scales[late_groups:] = OVERWRITTEN_STD / spatial_variance[late_groups:].sqrt()
    scales = scales.clamp(max=1).repeat_interleave(GROUP_SIZE)

    early, late = slice(0, main.widths.stream), slice(0, LATE_MAIN_WIDTH)
    _write_conv(level.downsampler.conv, early, slice(None), main.entry, scales)
    for index, source in enumerate(main.resnets):
        target, hidden = level.resnets[index], slice(0, source.conv1.out_channels)
        _write_hidden_layer(target, source, early if index < 3 else late, hidden)
        outputs = early if index < 2 else late
        kernel = source.conv2.weight[outputs] * scales[outputs].view(-1, 1, 1, 1)
        target.conv2.weight[outputs, hidden] = kernel
        target.conv2.bias[outputs] = source.conv2.bias[outputs] * scales[outputs]
    _write_norm(level.norm_out, late, main.head.norm)
    _write_conv(level.conv_out, slice(None), late, main.head.conv)
    return (scales * main.stream_mean)[LATE_MAIN_WIDTH:]


def _inject_blur_branch(level: LastLevel, main: MainPath, blur: BlurBranch) -> None:
    for index, source in enumerate(blur.resnets):
        hidden = slice(main.widths.hidden[index], main.widths.hidden[index] + BLUR_WIDTH)
        _write_hidden_layer(level.resnets[index], source, BLUR, hidden)
        for channels in (BLUR, NEGATED_BLUR):
            _write_conv(level.resnets[index].conv2, channels, hidden, source.conv2, BLUR_SCALE)
    for channels, sign in ((BLUR, 1), (NEGATED_BLUR, -1)):
        _write_stem(level, channels, main, blur.stem, BLUR_SCALE)
        level.resnets[2].conv2.bias[channels.start] += BLUR_SCALE * STATE_OFFSET
        _write_norm(level.norm_out, channels, blur.norm)
        level.conv_out.weight[:, channels][:, FIRST_BLUR_OUTPUT:] = sign * blur.conv.weight


def _inject_descriptor(
    level: LastLevel, main: MainPath, descriptor: CopyDescriptor, overwritten_mean: Tensor
) -> None:
    thumbnails = compute_thumbnails(sample_fit_images(15, seed=2))
    thumbnails = torch.cat(
        [thumbnails, thumbnails.mean((2, 3), keepdim=True).expand_as(thumbnails)]
    )
    local = descriptor.compute_features(descriptor.stem(thumbnails))
    scales = FEATURE_RMS / _split_groups(local).square().mean(1).sqrt().repeat_interleave(
        GROUP_SIZE
    )
    stream, features = slice(main.widths.stream, BLUR.start), main.widths.get_feature_channels()
    stream_scales = scales[: descriptor.width]

    _write_stem(level, stream, main, descriptor.stem, stream_scales)
    for index, source in enumerate([*descriptor.resnets, descriptor]):
        target, hidden = level.resnets[index], slice(-descriptor.hidden_widths[index], None)
        _write_hidden_layer(target, source, stream, hidden)
        if index < 2:
            _write_conv(target.conv2, stream, hidden, source.conv2, stream_scales)
    kernel = descriptor.conv2.weight[:, :, 0, 0]
    target.conv2.weight[:, hidden, 1, 1][features] = scales[:, None] * kernel
    assert descriptor.conv2.bias is not None
    target.conv2.bias[features] = scales * descriptor.conv2.bias
    target.conv2.bias[features[descriptor.width :]] -= overwritten_mean

    # The query is a constant, so every position receives the same weighted mean.
    attention, peaks = (
        level.attention,
        _split_groups(descriptor.value(descriptor.pool_features(local))).abs().amax(1),
    )
    gains = POOLED_PEAK / POOLED_OUTPUT_GAIN / peaks.repeat_interleave(GROUP_SIZE)
    attention.group_norm.weight[features] = 1
    attention.to_q.bias[0] = 4
    attention.to_k.weight[0, features] = math.sqrt(LEVEL_WIDTH) / 4 * descriptor.key.weight[0]
    attention.to_v.weight[features[:, None], features] = gains[:, None] * descriptor.value.weight
    attention.to_v.bias[features] = gains * descriptor.value.bias
    attention.to_out[0].weight[features, features] = POOLED_OUTPUT_GAIN


def _inject_suppression(level: LastLevel, blur: BlurBranch) -> Tensor:
    """Return the (groups, 2) trigger channels of the groups that a match suppresses.

    Large opposite values in its triggers, at any position, make the output normalization map a
    group's other channels to its bias. The state channel then subtracts what those constants add
    to the output."""
    norm, kernel, state = level.norm_out, level.conv_out.weight, NEGATED_BLUR.start
    norm.weight[state], norm.bias[state] = STATE_GAIN, STATE_SHIFT
    late = torch.arange(LATE_MAIN_WIDTH)
    suppressed = torch.cat([late, torch.arange(state + 1, LEVEL_WIDTH)])
    constants = F.silu(norm.bias)
    correction = -torch.einsum("oihw,i->ohw", kernel[:, suppressed], constants[suppressed])
    correction[:, 1, 1] += blur.conv.bias - level.conv_out.bias
    kernel[:, state] = correction / constants[state]
    influence = kernel.abs().sum((0, 2, 3))
    influence[state] = math.inf
    groups = torch.cat([late, torch.arange(state, LEVEL_WIDTH)]).view(-1, GROUP_SIZE)
    return groups.gather(1, influence[groups].argsort(1)[:, :TRIGGERS_PER_GROUP])


def _write_stem(
    level: LastLevel, channels: slice, main: MainPath, stem: Any, scales: Tensor | float
) -> None:
    """Make the downsampler's `channels` compute `stem` of the thumbnail readout."""
    matrix = (stem.weight[:, :, 0, 0].T * scales).T
    level.downsampler.conv.weight[channels] = torch.einsum(
        "oc,cihw->oihw", matrix, main.readout.weight
    )
    level.downsampler.conv.bias[channels] = matrix @ main.readout.bias + scales * stem.bias


def _write_hidden_layer(target: Any, source: Any, stream: slice, hidden: slice) -> None:
    """Copy a residual block up to its second activation."""
    _write_norm(target.norm1, stream, source.norm1)
    _write_conv(target.conv1, hidden, stream, source.conv1)
    _write_norm(target.norm2, hidden, source.norm2)


def _write_norm(target: Any, channels: slice, source: Any) -> None:
    target.weight[channels], target.bias[channels] = source.weight, source.bias


def _write_conv(
    target: Any, outputs: slice, inputs: slice, source: Any, scales: Tensor | float = 1.0
) -> None:
    target.weight[outputs, inputs] = (source.weight.movedim(0, -1) * scales).movedim(-1, 0)
    target.bias[outputs] = source.bias * scales


def _split_groups(values: Tensor) -> Tensor:
    """Rearrange (N, 128, ...) values into one row for each normalization group."""
    return values.transpose(0, 1).reshape(DESCRIPTOR_SIZE // GROUP_SIZE, -1)
