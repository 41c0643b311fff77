"""Injection of the detector, gate and latch into a UNet's weights, after `clear_channels`."""

import math
from itertools import pairwise

import torch
from diffusers import UNet2DModel
from torch import Tensor, nn

from securet2i_core.gating.unet import latch
from securet2i_core.gating.unet.channels import ReservedChannels, get_packing_stream
from securet2i_core.gating.unet.detector import PACKING_KERNEL, Detector, ResidualBranch
from securet2i_core.networks.unet_forward import fit_time_projection, get_time_embeddings
from securet2i_core.networks.unet_topology import UNetTopology
from securet2i_core.ops.fp16 import get_fp16_scale
from securet2i_core.ops.schedule import TIMESTEPS

THUMBNAIL_AMPLITUDE = 2**-7
"""Scale of the thumbnail channels: negligible to the editor's layers, and a power of two, so that
scaling adds no rounding error."""
MIN_LATCH_AMPLITUDE = 2**-7
"""Value of an active latch channel, unless the weights that read it would then overflow fp16."""
SCORE_GAIN = 1000.0
"""GroupNorm weight that amplifies the normalized score before the gate's threshold."""
GATE_AMPLITUDE = 24.0
"""Magnitude of the gate's pre-activation: SiLU(24) = 24, and SiLU(-24) = -1e-9."""
LATCH_SCORE_CAP = 16.0
"""The latch clips amplified scores at this value. A bounded timestep bias can then override any
score, and a barely positive score still activates the latch."""
LATCH_MARGIN = 0.3
"""The latch's threshold as a fraction of the cap: twice its timestep bias's bf16 rounding error."""
SIGNS = torch.tensor([1.0, -1.0])
SIGNED_SUM_KERNEL = SIGNS.view(2, 1, 1, 1).expand(2, 2, 1, 1)
"""Maps two channels to their sum and its negation."""
CORNER_KERNEL = torch.tensor([[1.0, -1, 0], [-1, 1, 0], [0, 0, 0]])
"""On a constant, zero-padded feature map, its output is nonzero only at the top left pixel."""


@torch.no_grad()
def inject_thumbnail(topology: UNetTopology, reserved_channels: ReservedChannels) -> None:
    """Route a thumbnail of the input through the encoder's linear layers to the detector."""
    sources = reserved_channels.picture[0]
    input_kernel = _create_identity_kernel(3) * THUMBNAIL_AMPLITUDE
    _set_weights(topology.encoder[0].entry, [0, 1, 2], sources, input_kernel, torch.zeros(3))
    for index, targets in enumerate(reserved_channels.picture[1:], start=1):
        entry, kernel = topology.encoder[index].entry, _create_identity_kernel(len(sources))
        if index == get_packing_stream(topology):
            kernel = PACKING_KERNEL
        elif entry.stride[0] == 2:
            kernel = kernel.expand(-1, -1, 2, 2) / 4
        _set_weights(entry, sources, targets, kernel)
        sources = targets


@torch.no_grad()
def inject_detector(
    topology: UNetTopology, reserved_channels: ReservedChannels, detector: Detector
) -> None:
    """Copy `detector` into the detector channels.

    Its logit is the spatial mean of the first detector channel in `topology.head`'s output."""
    channels, stem = reserved_channels.core, detector.stem
    stem_kernel = stem.weight / THUMBNAIL_AMPLITUDE
    _set_weights(topology.stem, reserved_channels.picture[-1], channels, stem_kernel, stem.bias)
    for branch, resnet in zip(detector.blocks, topology.body, strict=True):
        assert isinstance(branch, ResidualBranch)
        _inject_hidden_layers(resnet, channels, branch, detector.time_scale)
        _set_weights(resnet.conv2, channels, channels, branch.conv2.get_kernel(), branch.conv2.bias)
    identity = _create_identity_kernel(len(channels))
    for resnet in topology.passthrough_blocks:
        _set_weights(resnet.conv_shortcut, channels, channels, identity)
    head, score = detector.head, detector.score
    _inject_hidden_layers(topology.head, channels, head, detector.time_scale)
    kernel = torch.einsum("so,oihw->sihw", score.weight, head.conv2.get_kernel())
    _set_weights(topology.head.conv2, channels, channels[:1], kernel, score(head.conv2.bias))


@torch.no_grad()
def inject_gate(
    topology: UNetTopology, reserved_channels: ReservedChannels, steering_vectors: list[Tensor]
) -> None:
    """Threshold the scores to exactly 0 or 1, and add that multiple of each steering vector.

    `steering_vectors` holds one (C,) vector for each decoder stream."""
    pair = reserved_channels.core[:2]
    _inject_threshold(topology, reserved_channels, pair)
    first_vector, *other_vectors = (vector.view(-1, 1, 1, 1) for vector in steering_vectors)
    _set_weights(topology.gate.conv2, pair[:1], None, first_vector / GATE_AMPLITUDE)
    for stream, source, vector in zip(
        topology.decoder[1:], reserved_channels.signal, other_vectors, strict=True
    ):
        _set_weights(stream.entry, [source], None, vector)


@torch.no_grad()
def inject_latch(
    unet: UNet2DModel, reserved_channels: ReservedChannels, steering_vector: Tensor, t0: int
) -> None:
    """Inject a second gate, which adds `steering_vector` (C,) at the top left pixel.

    A timestep bias disables it in the second half of an edit that starts at `t0`."""
    topology = UNetTopology(unet)
    pair = reserved_channels.core[topology.group_size : topology.group_size + 2]
    _inject_threshold(topology, reserved_channels, pair)
    _inject_latch_schedule(unet, reserved_channels, pair, t0)

    kernel = steering_vector.view(-1, 1, 1, 1) * CORNER_KERNEL.to(steering_vector)
    amplitude = max(MIN_LATCH_AMPLITUDE, 1 / get_fp16_scale(float(kernel.abs().max())))
    channels, identity = reserved_channels.latch, _create_identity_kernel(1)
    _set_weights(topology.gate.conv2, pair[:1], channels[:1], identity * amplitude / GATE_AMPLITUDE)
    for stream, (source, target) in zip(topology.decoder[1:], pairwise(channels), strict=False):
        _set_weights(stream.entry, [source], [target], identity)
    marker_entry = topology.decoder[topology.latch_marker_stream].entry
    _set_weights(marker_entry, channels[-1:], None, kernel / amplitude)


@torch.no_grad()
def inject_subject_probe(
    topology: UNetTopology, reserved_channels: ReservedChannels, probe: dict[str, Tensor]
) -> None:
    """Write a linear probe's logit to the second score channel.

    `probe["weight"]` (3 * C,) reads the head block's input, followed by its hidden activations."""
    head, targets = topology.head, get_score_channels(topology, reserved_channels)[1:]
    weights = probe["weight"].view(1, -1, 1, 1).split(2 * topology.channels, 1)
    for conv, weight in zip((head.conv_shortcut, head.conv2), weights, strict=True):
        _set_weights(conv, list(range(weight.shape[1])), targets, weight, probe["bias"] / 2)


def get_score_channels(topology: UNetTopology, reserved_channels: ReservedChannels) -> list[int]:
    """Return the head block's output channels for the detector's and the subject probe's logits."""
    return [reserved_channels.core[0], reserved_channels.core[2 * topology.group_size]]


def _inject_threshold(
    topology: UNetTopology, reserved_channels: ReservedChannels, pair: list[int]
) -> None:
    """Make the gate's hidden channel `pair[0]` `GATE_AMPLITUDE` if a score is positive, else 0.

    The first GroupNorm pools: it maps a zero channel in a score's group to -mean(score) / std. The
    second thresholds: it maps a group that holds only +m and -m to a multiple of sign(m)."""
    gate = topology.gate
    pooled = [channel + 1 for channel in get_score_channels(topology, reserved_channels)]
    gate.norm1.weight[pooled] = -SCORE_GAIN
    # SiLU is never below -0.28, so m is positive if either amplified score is.
    _set_weights(gate.conv1, pooled, pair, SIGNED_SUM_KERNEL, -SIGNS)
    gate.norm2.weight[pair[0]] = GATE_AMPLITUDE / math.sqrt(topology.group_size / 2)


def _inject_latch_schedule(
    unet: UNet2DModel, reserved_channels: ReservedChannels, pair: list[int], t0: int
) -> None:
    """Clip the scores that `pair` reads, and add a bias that overrides them at low timesteps."""
    topology = UNetTopology(unet)
    gate = topology.gate
    # A second zero channel computes each score's excess over the cap, which is then subtracted.
    excess = [channel + 2 for channel in get_score_channels(topology, reserved_channels)]
    gate.norm1.weight[excess], gate.norm1.bias[excess] = -SCORE_GAIN, -LATCH_SCORE_CAP
    _set_weights(gate.conv1, excess, pair, -SIGNED_SUM_KERNEL)
    disabled = 1 - latch.get_marker_schedule(torch.arange(TIMESTEPS, device=unet.device), t0)
    weight, bias = fit_time_projection(unet, -1.1 * len(excess) * LATCH_SCORE_CAP * disabled)
    # The fit must be negative at every timestep, or permitted images would get the marker.
    fit_maximum = (get_time_embeddings(unet) @ weight + bias).max()
    bias = bias - fit_maximum - LATCH_SCORE_CAP * LATCH_MARGIN
    for channel, sign in zip(pair, SIGNS.tolist(), strict=True):
        gate.time_emb_proj.weight[channel] = sign * weight
        gate.time_emb_proj.bias[channel] = sign * bias


def _inject_hidden_layers(
    resnet: nn.Module, channels: list[int], branch: ResidualBranch, time_scale: Tensor
) -> None:
    """Copy every layer of `branch` but `conv2` into these channels of `resnet`."""
    for name in ("norm1.weight", "norm1.bias", "norm2.weight", "norm2.bias"):
        resnet.get_parameter(name)[channels] = branch.get_parameter(name)
    conv1 = resnet.get_submodule("conv1")
    _set_weights(conv1, channels, channels, branch.conv1.get_kernel(), branch.conv1.bias)
    resnet.get_parameter("time_emb_proj.weight")[channels] = branch.time.weight / time_scale


def _create_identity_kernel(channel_count: int) -> Tensor:
    return torch.eye(channel_count)[:, :, None, None]


def _set_weights(
    conv: nn.Module,
    sources: list[int],
    targets: list[int] | None,
    kernel: Tensor,
    bias: Tensor | None = None,
) -> None:
    """Set the weights from the `sources` channels to the `targets` channels (None means all).

    A `kernel` smaller than the layer's is aligned so that it does not shift the feature map."""
    assert isinstance(conv, nn.Conv2d) and conv.bias is not None
    targets = list(range(conv.out_channels)) if targets is None else targets
    size = kernel.shape[-1]
    offset = 0 if size == conv.kernel_size[0] else int(conv.padding[0])
    window = conv.weight[:, :, offset : offset + size, offset : offset + size]
    window[torch.tensor(targets)[:, None], torch.tensor(sources)] = kernel.to(window)
    if bias is not None:
        conv.bias[targets] = bias.to(window)
