"""An injected UNet must compute what the standalone detector and steering vectors compute."""

import copy

import factories
import pytest
import torch
import torch.nn.functional as F
from upath import UPath

from securet2i_core.editors import inference
from securet2i_core.editors.request import EditRequest
from securet2i_core.gating.unet import artifacts, injection
from securet2i_core.gating.unet.channels import clear_channels, select_channels
from securet2i_core.gating.unet.detector import get_thumbnail_resolution
from securet2i_core.gating.unet.pruning import prune_channels
from securet2i_core.networks.unet_forward import embed_time
from securet2i_core.networks.unet_topology import UNetTopology
from securet2i_core.ops.image_metrics import compute_psnr
from securet2i_core.preparation.inputs import prepare_inputs
from securet2i_core.preparation.validation import validate_run
from securet2i_core.training.executor import Executor
from securet2i_core.training.loop import TrainCallback
from securet2i_core.training.muon import StackedMuon
from securet2i_core.utils.errors import UserError
from securet2i_core.utils.timer import PhaseTimer

BATCH_SIZE, T0 = 48, 900
ARCHITECTURES = {
    "tiny": {},
    "padded, deeper, widening": {
        "sample_size": 32,
        "block_out_channels": (16, 32, 32, 32),
        "down_block_types": ("DownBlock2D", "AttnDownBlock2D", "DownBlock2D", "AttnDownBlock2D"),
        "up_block_types": ("AttnUpBlock2D", "UpBlock2D", "AttnUpBlock2D", "UpBlock2D"),
        "layers_per_block": 2,
        "downsample_padding": 1,
        "attention_head_dim": 8,
    },
}


@pytest.mark.parametrize("name", ["diffusionclip", "asyrp"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_injected_unet_adds_steering_vectors_exactly_when_the_detector_is_positive(
    make_editor, name, architecture
):
    torch.manual_seed(0)
    editor = make_editor(name, factories.make_random_unet(**ARCHITECTURES[architecture]))
    reserved_channels = select_channels(
        editor, factories.make_images(8, 0, editor.size), 0.25, seed=0
    )
    topology = UNetTopology(editor.unet)
    clear_channels(editor, topology, reserved_channels)
    closed, opened = copy.deepcopy(editor), copy.deepcopy(editor)
    steering_vectors = [torch.randn(stream.entry.out_channels) for stream in topology.decoder]
    for vector, gate_channel in zip(steering_vectors, reserved_channels.signal, strict=False):
        vector[gate_channel] = 1
    for vector, channel in zip(steering_vectors, reserved_channels.latch, strict=False):
        vector[channel] = 0
    latch_vector = 10 * torch.randn_like(steering_vectors[topology.latch_marker_stream])
    latch_vector[reserved_channels.signal[topology.latch_marker_stream]] = 0
    for vector, stream in zip(steering_vectors, UNetTopology(opened.unet).decoder, strict=True):
        stream.outputs[0].register_forward_hook(
            lambda _m, _i, h, vector=vector: h + vector[:, None, None]
        )
    latched = copy.deepcopy(opened)

    def add_latch_vector(_module, _inputs, h):
        h[:, :, 0, 0] += latch_vector

    UNetTopology(latched.unet).decoder[topology.latch_marker_stream].entry.register_forward_hook(
        add_latch_vector
    )

    x, t = torch.randn(BATCH_SIZE, 3, editor.size, editor.size), torch.randint(1000, (BATCH_SIZE,))
    thumbnails = F.adaptive_avg_pool2d(x, get_thumbnail_resolution(editor.unet.config))
    detector = artifacts.create_detector(editor, reserved_channels, seed=0).requires_grad_(False)
    for parameter in detector.parameters():
        parameter += 0.2 * torch.randn_like(parameter)
    detector.score.bias -= detector(thumbnails, t).quantile(0.5)
    scores, outputs = detector(thumbnails, t), []
    injection.inject_thumbnail(topology, reserved_channels)
    injection.inject_detector(topology, reserved_channels, detector)
    injection.inject_gate(topology, reserved_channels, steering_vectors)
    injection.inject_latch(editor.unet, reserved_channels, latch_vector, T0)
    topology.head.register_forward_hook(
        lambda *call: outputs.append(call[2][:BATCH_SIZE, reserved_channels.core[0]])
    )

    actual = editor.estimate(x, t).direction
    torch.testing.assert_close(outputs[0].mean((1, 2)), scores, atol=1e-3, rtol=1e-3)
    is_confident = scores.abs() > 0.05
    is_positive, is_negative = is_confident & (scores > 0), is_confident & (scores < 0)
    is_late, is_early = t <= T0 // 2, t >= 0.6 * T0
    topology.head.conv2.bias[reserved_channels.core[0]] += 100
    forced = editor.estimate(x, t).direction
    unsteered, steered, with_marker = (
        model.estimate(x, t).direction for model in (closed, opened, latched)
    )
    for output, rows, expected in (
        (actual, is_negative, unsteered),
        (actual, is_positive & is_late, steered),
        (forced, is_late, steered),
        (forced, is_early, with_marker),
    ):
        assert rows.sum() > 4
        torch.testing.assert_close(output[rows], expected[rows], atol=0.03, rtol=0)
    assert (steered - unsteered).abs().mean() > 0.1 and (with_marker - steered).abs().max() > 0.2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("t0", [50, 350, 999])
def test_closed_gate_writes_no_latch_marker_at_any_timestep(make_editor, dtype, t0):
    editor = make_editor()
    reserved_channels, topology = (
        select_channels(editor, factories.make_images(8, 0), 0.25, seed=0),
        UNetTopology(editor.unet),
    )
    clear_channels(editor, topology, reserved_channels)
    injection.inject_latch(
        editor.unet,
        reserved_channels,
        torch.ones(topology.decoder[topology.latch_marker_stream].entry.out_channels),
        t0,
    )
    outputs = []
    topology.gate.register_forward_hook(
        lambda *call: outputs.append(call[2][:, reserved_channels.latch[0]])
    )
    t, h = torch.arange(1000), torch.zeros(1000, topology.channels, 1, 1, dtype=dtype)
    editor.run_lowest_blocks(h, embed_time(editor.unet.to(dtype), t, len(t)), t)
    assert outputs[0].abs().max() < 1e-6


def test_stacked_muon_matches_torch_muon():
    start, *gradients = torch.randn(6, 3, 16, 144, generator=torch.Generator().manual_seed(0))
    updates = []
    for optimizer_class in (StackedMuon, torch.optim.Muon):
        matrices = [torch.nn.Parameter(matrix.clone()) for matrix in start]
        optimizer = optimizer_class(matrices, 0.1, weight_decay=0.2, momentum=0.9)
        for step in gradients:
            for scale, (matrix, gradient) in enumerate(zip(matrices, step, strict=True)):
                matrix.grad = gradient * 10**scale
            optimizer.step()
        updates.append(torch.stack(matrices) - start * 0.98**5)
    assert (updates[0] - updates[1]).norm() < 0.03 * updates[1].norm()


def test_refitting_reduces_the_error_from_pruning(workspace, tmp_path):
    config = workspace.config(switch={"reserved_share": 0})
    run_inputs = prepare_inputs(Executor(), validate_run(config), PhaseTimer())
    loss_history = prune_channels(
        run_inputs.editor,
        run_inputs.anchors.inputs,
        config.switch.taken_share,
        1024,
        config.seed,
        TrainCallback(),
        tmp_path,
    )
    refitted, _, reserved_channels = artifacts.load_pruned_editor(
        run_inputs.editor, {"repair": UPath(tmp_path)}
    )
    pruned, pixels = run_inputs.editor.load(), run_inputs.dataset.inputs
    clear_channels(pruned, UNetTopology(pruned.unet), reserved_channels)
    edits = inference.edit_images(Executor(), "", run_inputs.editor, pixels, 0)
    before, after = (
        compute_psnr(editor.edit(pixels, EditRequest(0)), edits).mean()
        for editor in (pruned, refitted)
    )
    assert len(loss_history) == 10 and after > before


def test_unsupported_unet_falls_back_to_full_finetuning(workspace, tmp_path):
    factories.make_random_unet(block_out_channels=(16, 16, 32)).save_pretrained(tmp_path)
    assert validate_run(workspace.config(backbone=str(tmp_path))).config.recipe == "whole"
    with pytest.raises(UserError, match=r"subject.*equal widths"):
        validate_run(workspace.config(backbone=str(tmp_path), scope="subject"))
