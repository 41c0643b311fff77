"""Stage 1: prune the reserved channels, and refit the lowest-resolution blocks to compensate.

This stage does not depend on the image lists."""

import copy
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from upath import UPath

from securet2i_core.editors.pixel import PixelEditor
from securet2i_core.editors.reference import EditorRef
from securet2i_core.gating.unet import artifacts
from securet2i_core.gating.unet.channels import (
    ReservedChannels,
    clear_channels,
    sample_noised_negatives,
    select_channels,
)
from securet2i_core.gating.unet.injection import inject_thumbnail
from securet2i_core.networks import unet_forward
from securet2i_core.networks.unet_topology import UNetTopology
from securet2i_core.training.loop import Batch, TrainCallback
from securet2i_core.utils import storage
from securet2i_core.utils.device import autocast, get_compute_dtype

RIDGE_PENALTY = 0.1
"""Relative to the mean diagonal of the Gram matrix."""
GRAM_CHUNK_SIZE = 128
"""Images in each matrix product that accumulates the Gram matrix."""


def prune_channels(
    model: EditorRef,
    anchors: Tensor,
    detector_fraction: float,
    sample_count: int,
    seed: int,
    callback: TrainCallback,
    output_directory: Path,
) -> list[float]:
    """Prune the editor, and save the reserved channels' indices and the refitted blocks.

    The refit uses `sample_count` mixtures of the uint8 `anchors` (N, 3, H, W). Returns each
    refitted layer's relative residual, or an empty list if the channels were already unused."""
    editor, reserved_channels, residuals = _prune_and_refit(
        model, anchors, detector_fraction, sample_count, seed, callback
    )
    blocks = artifacts.get_lowest_resolution_blocks(editor)
    artifacts.save_artifact(blocks.state_dict(), output_directory)
    channels_file = UPath(output_directory / artifacts.CHANNELS_FILE)
    storage.write_record(channels_file, reserved_channels.model_dump())
    return residuals


def reserve_channels(
    model: EditorRef,
    anchors: Tensor,
    detector_fraction: float,
    sample_count: int,
    seed: int,
    callback: TrainCallback,
    output_directory: Path,
) -> list[float]:
    """Save the pruned editor, with its thumbnail channels injected, to `output_directory/model`.

    Guided sampling amplifies any rounding error into a different image. If the unprotected editor
    already has the thumbnail channels, a closed gate leaves its edits bit-identical."""
    editor, reserved_channels, residuals = _prune_and_refit(
        model, anchors, detector_fraction, sample_count, seed, callback
    )
    inject_thumbnail(UNetTopology(editor.unet), reserved_channels)
    editor.save(output_directory / "model")
    return residuals


def _prune_and_refit(
    model: EditorRef,
    anchors: Tensor,
    detector_fraction: float,
    sample_count: int,
    seed: int,
    callback: TrainCallback,
) -> tuple[PixelEditor, ReservedChannels, list[float]]:
    original = model.load_pixel_editor()
    reserved_channels = select_channels(original, anchors, detector_fraction, seed)
    pruned = copy.deepcopy(original)
    clear_channels(pruned, UNetTopology(pruned.unet), reserved_channels)
    before, after = (
        artifacts.get_lowest_resolution_blocks(editor).parameters() for editor in (original, pruned)
    )
    if all(map(torch.equal, before, after, strict=True)):
        return pruned, reserved_channels, []
    batches = sample_noised_negatives(original, anchors, sample_count, seed)
    with torch.no_grad(), autocast():
        inputs = _collect_block_inputs(original, batches, callback)
        residuals = _refit_blocks(original, pruned, reserved_channels, inputs, callback)
    return pruned, reserved_channels, residuals


def _collect_block_inputs(
    editor: PixelEditor, batches: list[Batch], callback: TrainCallback
) -> list[Tensor]:
    """Return the arguments of `run_lowest_blocks`, concatenated over `batches`."""
    inputs = []
    for step, batch in enumerate(batches, start=1):
        time_embedding = unet_forward.embed_time(editor.unet, batch["t"], len(batch["t"]))
        x_t = batch["x_t"].to(time_embedding.device)
        h, _ = unet_forward.run_encoder(editor.unet, x_t, time_embedding)
        inputs.append((h, time_embedding, batch["t"]))
        callback.on_step("collecting activations", step, len(batches))
    return [torch.cat(column) for column in zip(*inputs, strict=True)]


def _refit_blocks(
    original: PixelEditor,
    pruned: PixelEditor,
    reserved_channels: ReservedChannels,
    inputs: list[Tensor],
    callback: TrainCallback,
) -> list[float]:
    """Refit each convolution of `pruned` by least squares, during one forward pass.

    Each layer reads the refitted layers before it, so it also compensates for their residuals."""
    h, time_embedding, t = inputs
    targets: list[Tensor] = []
    for _, module in _get_refit_layers(original):
        module.register_forward_hook(lambda _module, _inputs, output: targets.append(output))
    original.run_lowest_blocks(h, time_embedding, t)
    conv_inputs: dict[nn.Module, Tensor] = {}
    residuals: list[float] = []

    def refit_layer(conv: nn.Conv2d, _module: nn.Module, _inputs: object, output: Tensor) -> Tensor:
        target, x = targets.pop(0).float(), conv_inputs.pop(conv)
        is_used = conv.weight.flatten(1).any(1)
        weight, bias = _fit_correction(conv, x, (target - output) * is_used[:, None, None])
        conv.weight += weight
        conv.get_parameter("bias").add_(bias)
        output = output + F.conv2d(x, weight, bias, padding=1)
        residuals.append(float((target - output)[:, is_used].square().mean() / target.var()))
        callback.on_step("repair", len(residuals), len(residuals) + len(targets), residuals[-1])
        return output

    for conv, module in _get_refit_layers(pruned):
        conv.register_forward_pre_hook(lambda conv, args: conv_inputs.update({conv: args[0]}))
        module.register_forward_hook(partial(refit_layer, conv))
    pruned_h = h.index_fill(1, torch.tensor(reserved_channels.core, device=h.device), 0)
    pruned.run_lowest_blocks(pruned_h, time_embedding, t)
    return residuals


def _get_refit_layers(editor: PixelEditor) -> list[tuple[nn.Conv2d, nn.Module]]:
    """Pair each convolution with the module whose output it is fitted to reproduce."""
    return [
        pair
        for resnet in UNetTopology(editor.unet).lowest_resnets
        for pair in ((resnet.conv1, resnet.conv1), (resnet.conv2, resnet))
    ]


def _fit_correction(conv: nn.Conv2d, x: Tensor, error: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weight and bias updates that best add `error` to `conv(x)`, by ridge regression.

    Pruned input channels keep zero weights."""
    is_used = conv.weight.transpose(0, 1).flatten(1).any(1)
    patch_chunks = [
        F.unfold(chunk.to(get_compute_dtype()), 3, padding=1).transpose(1, 2).flatten(0, 1)
        for chunk in x[:, is_used].split(GRAM_CHUNK_SIZE)
    ]
    error_chunks = [
        chunk.permute(0, 2, 3, 1).flatten(0, 2) for chunk in error.split(GRAM_CHUNK_SIZE)
    ]
    row_count = sum(map(len, patch_chunks))
    mean = torch.stack([patches.float().sum(0) for patches in patch_chunks]).sum(0) / row_count
    mean_error = error.mean((0, 2, 3))
    gram, moment = mean.new_zeros(len(mean), len(mean)), mean.new_zeros(len(mean), len(mean_error))
    for patches, errors in zip(patch_chunks, error_chunks, strict=True):
        centered = patches - mean
        gram += centered.T @ centered
        moment += centered.T @ (errors - mean_error)
    gram.diagonal().add_(RIDGE_PENALTY * gram.diagonal().mean())
    solution = torch.linalg.solve(gram, moment)
    weight = torch.zeros_like(conv.weight)
    weight[:, is_used] = solution.T.reshape(len(weight), -1, 3, 3)
    return weight, mean_error - (mean[:, None] * solution).sum(0)
