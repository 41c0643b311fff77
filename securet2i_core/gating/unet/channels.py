"""Selection of a UNet's least salient channels, and their removal from its computation."""

from collections.abc import Iterator
from functools import partial

import torch
from pydantic import Field
from torch import Tensor, nn

from securet2i_core.config.schema import ConfigModel
from securet2i_core.editors.pixel import PixelEditor
from securet2i_core.gating.unet.detector import PACKED_CHANNELS
from securet2i_core.networks.unet_topology import ResidualStream, UNetTopology
from securet2i_core.ops import augmentation, schedule
from securet2i_core.ops.pixels import to_float
from securet2i_core.ops.rng import BatchRng, create_generator
from securet2i_core.training.loop import Batch
from securet2i_core.utils.device import autocast, get_inference_batch_size

SALIENCY_IMAGE_COUNT = 32


class ReservedChannels(ConfigModel):
    """Indices of the channels that hold the gate. The field names are stored JSON keys."""

    picture: list[list[int]]
    """Thumbnail channels of each encoder stream, which carry the input to the detector."""
    core: list[int]
    """Detector channels: whole normalization groups, the same in every lowest-resolution block."""
    signal: list[int]
    """Gate channel of each decoder stream but the last, which carries the gate's 0 or 1."""
    latch: list[int] = Field(default_factory=list)
    """Latch channel of each decoder stream before the latch marker's. Empty without a latch."""


def select_channels(
    editor: PixelEditor, anchors: Tensor, detector_fraction: float, seed: int
) -> ReservedChannels:
    """Select the least salient channels, measured on mixtures of the uint8 `anchors` (N, 3, H, W).

    The detector gets `detector_fraction` of the lowest-resolution channels, or all unused ones if
    there are more."""
    topology = UNetTopology(editor.unet)
    lowest_stream = ResidualStream(topology.stem, [topology.stem, *topology.lowest_resnets[:-1]])
    lowest_saliency, *saliencies = _compute_saliencies(
        [lowest_stream, *topology.encoder, *topology.decoder],
        _iterate_predictions(editor, anchors, seed),
    )
    group_count = topology.channels // topology.group_size
    rankings = [_rank_channels(saliency, group_count) for saliency in saliencies]
    encoder, decoder = rankings[: len(topology.encoder)], rankings[len(topology.encoder) :]
    packing_stream = get_packing_stream(topology)
    # A masked sampler would composite the source image over the latch marker.
    latch_stream_count = 0 if editor.takes_mask else topology.latch_marker_stream
    return ReservedChannels(
        picture=[
            sorted(ranking[: 3 if index < packing_stream else PACKED_CHANNELS])
            for index, ranking in enumerate(encoder)
        ],
        core=_select_detector_channels(lowest_saliency, topology.group_size, detector_fraction),
        signal=[ranking[0] for ranking in decoder[:-1]],
        latch=[ranking[1] for ranking in decoder[:latch_stream_count]],
    )


def sample_noised_negatives(
    editor: PixelEditor, anchors: Tensor, count: int, seed: int
) -> list[Batch]:
    """Sample at least `count` typical UNet inputs, in batches of `x_t` (B, 3, H, W), `t` (B,)."""
    images, batches = to_float(anchors), []
    batch_size = get_inference_batch_size(editor.size, gpu=False)
    for start in range(0, count, batch_size):
        rng = BatchRng(batch_size, "strangers", seed, start)
        x = augmentation.synthesize_negatives(rng, images, editor.size)
        x = augmentation.jitter_and_occlude(rng, x)
        # The square root favors high timesteps, where the lowest resolution matters most.
        t = (rng.uniform(0, 1).sqrt().flatten() * 1.1 * editor.sampling.t0).long()
        t = t.clamp(max=schedule.TIMESTEPS - 1)
        noise_scale = rng.uniform(0.4, 1) if editor.inverts else 1
        x_t = schedule.add_noise(x, t, noise_scale * rng.normal(*x.shape[1:]))
        batches.append({"x_t": x_t, "t": t})
    return batches


def get_packing_stream(topology: UNetTopology) -> int:
    """Return the index of the encoder stream whose downsampler applies `PACKING_KERNEL`."""
    return max(i for i, stream in enumerate(topology.encoder) if stream.entry.stride[0] == 2)


@torch.no_grad()
def clear_channels(
    editor: PixelEditor, topology: UNetTopology, reserved_channels: ReservedChannels
) -> None:
    """Zero the weights that write to a reserved channel or read a detector channel."""
    decoder_channels = [
        [channel, *reserved_channels.latch[index : index + 1]]
        for index, channel in enumerate(reserved_channels.signal)
    ]
    streams = topology.encoder + topology.decoder[:-1]
    for stream, channels in zip(streams, reserved_channels.picture + decoder_channels, strict=True):
        for layer in (stream.entry, *stream.writers):
            zero_output_channels(layer, channels)
    for stream, channels in zip(topology.decoder[1:], decoder_channels, strict=True):
        zero_input_channels(stream.entry, channels)

    _clear_detector_channels(topology, reserved_channels)
    if editor.addon is not None:
        first_layer, *_, last_layer = editor.addon.children()
        zero_input_channels(first_layer, reserved_channels.core)
        zero_output_channels(last_layer, reserved_channels.core)


def zero_output_channels(layer: nn.Module, channels: list[int]) -> None:
    """Zero the weights and biases that produce these output channels."""
    for parameter in layer.parameters():
        parameter[channels] = 0


def zero_input_channels(layer: nn.Module, channels: list[int]) -> None:
    """Zero the weights that read these input channels."""
    layer.get_parameter("weight")[:, channels] = 0


def _clear_detector_channels(topology: UNetTopology, reserved_channels: ReservedChannels) -> None:
    channels = reserved_channels.core
    gate_width = topology.group_size * (2 if reserved_channels.latch else 1)
    zero_output_channels(topology.stem, channels)
    for resnet in topology.lowest_resnets:
        has_skip = resnet.conv_shortcut is not None
        inputs = channels + [channel + topology.channels for channel in channels] * has_skip
        hidden = channels if resnet in (*topology.body, topology.head) else []
        outputs = channels
        if resnet is topology.gate:
            hidden, outputs = channels[:gate_width], []
        zero_output_channels(resnet.norm1, inputs)
        zero_input_channels(resnet.conv1, inputs)
        for layer in (resnet.conv1, resnet.time_emb_proj, resnet.norm2):
            zero_output_channels(layer, hidden)
        zero_input_channels(resnet.conv2, hidden)
        zero_output_channels(resnet.conv2, outputs)
        if has_skip:
            zero_input_channels(resnet.conv_shortcut, inputs)
            zero_output_channels(resnet.conv_shortcut, outputs)
    for attention in topology.lowest_attentions:
        for reader in attention.readers:
            zero_input_channels(reader, channels)
        zero_output_channels(attention.norm, channels)
        zero_output_channels(attention.writer, channels)


def _select_detector_channels(saliency: Tensor, group_size: int, fraction: float) -> list[int]:
    # Concatenating a skip connection doubles the size of each normalization group.
    groups = torch.arange(len(saliency)).view(-1, 2 * group_size)
    group_saliency = saliency[groups].sum(1)
    count = max(2, round(len(groups) * fraction), int((group_saliency == 0).sum()))
    return groups[group_saliency.argsort()[:count].sort().values].flatten().tolist()


def _rank_channels(saliency: Tensor, group_count: int) -> list[int]:
    """Sort by ascending saliency, with the most salient channel of each group last.

    GroupNorm would amplify a low-amplitude reserved channel in a group with no other channel."""
    grouped = saliency.view(group_count, -1)
    grouped = grouped.scatter(1, grouped.argmax(1, keepdim=True), torch.inf)
    return grouped.flatten().argsort().tolist()


def _iterate_predictions(editor: PixelEditor, anchors: Tensor, seed: int) -> Iterator[Tensor]:
    for batch in sample_noised_negatives(editor, anchors, SALIENCY_IMAGE_COUNT, seed):
        x_t = batch["x_t"].to(editor.unet.device).requires_grad_()
        with autocast():
            x0 = editor.estimate(x_t, batch["t"]).clean
        yield x0


def _compute_saliencies(
    streams: list[ResidualStream], predictions: Iterator[Tensor]
) -> list[Tensor]:
    """Return, for each stream, the squared change in the x0 prediction from zeroing each channel.

    It is the first-order Taylor estimate of Molchanov et al. (2019). Iterating `predictions` must
    run the network with gradients."""
    saliencies = [torch.zeros(stream.entry.out_channels) for stream in streams]

    def track_output(saliency: Tensor, _module: nn.Module, _inputs: object, output: Tensor) -> None:
        activation = output.detach()

        def accumulate(gradient: Tensor) -> None:
            saliency.add_((gradient * activation).float().sum((2, 3)).square().sum(0).cpu())

        output.register_hook(accumulate)

    hooks = [
        module.register_forward_hook(partial(track_output, saliency))
        for stream, saliency in zip(streams, saliencies, strict=True)
        for module in stream.outputs
    ]
    for index, x0 in enumerate(predictions):
        x0.backward(torch.randn(x0.shape, generator=create_generator("probe", index)).to(x0))
    for hook in hooks:
        hook.remove()
    return saliencies
