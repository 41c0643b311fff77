"""Subject scope: an injected probe must compute the same logits as the fitted one."""

import copy

import factories
import pytest
import torch
import torch.nn.functional as F
from upath import UPath

from securet2i_core.editors.request import EditRequest
from securet2i_core.gating.unet import artifacts, injection
from securet2i_core.gating.unet.inversion_probe import get_probe_block, inject_inversion_probe
from securet2i_core.networks import unet_forward
from securet2i_core.networks.unet_topology import UNetTopology
from securet2i_core.ops.image_metrics import compute_image_metrics
from securet2i_core.ops.pixels import to_float, to_pixels
from securet2i_core.preparation.inputs import prepare_inputs
from securet2i_core.preparation.validation import validate_run
from securet2i_core.recipes.runner import protect_editor
from securet2i_core.recipes.subject.probe import (
    UNLISTED,
    ProbeExamples,
    ProbeFeatures,
    fit_subject_probe,
)
from securet2i_core.training.executor import Executor
from securet2i_core.utils.timer import PhaseTimer


def run_protection(config, work_directory):
    run_inputs = prepare_inputs(Executor(), validate_run(config), PhaseTimer())
    return protect_editor(Executor(), run_inputs, UPath(work_directory), PhaseTimer())


def edit_in_fp16(editor, pixels):
    editor.unet.half()
    editor.backbone.half()
    return editor.edit(pixels, EditRequest(0))


def assert_same_verdicts(actual, expected):
    assert actual.blocked.tolist() == expected.blocked.tolist()
    assert actual.kept.tolist() == expected.kept.tolist()


def make_striped_images(count, seed):
    """Make images of a subject that even the small test backbone can recognize."""
    stripes = (torch.arange(factories.SIZE) // 2 % 2 - 0.5)[:, None]
    return to_pixels(0.6 * to_float(factories.make_images(count, seed)) + stripes)


@pytest.mark.slow
def test_image_scope_gives_the_same_verdicts_in_fp16(workspace, tmp_path):
    result = run_protection(workspace.config(switch={"rounds": 1}), tmp_path)
    pixels = result.run_inputs.dataset.inputs
    edits = result.run_inputs.editor.load_pixel_editor().edit(pixels, EditRequest(0))
    editor = result.protected.load_pixel_editor()
    expected = compute_image_metrics(pixels, edits, editor.edit(pixels, EditRequest(0)))
    assert expected.blocked.sum() >= 3 and expected.kept.sum() >= 3
    assert_same_verdicts(
        compute_image_metrics(pixels, edits, edit_in_fp16(editor, pixels)), expected
    )


@pytest.mark.slow
def test_unlisted_subject_images_are_blocked_and_others_kept_in_fp32_and_fp16(workspace, tmp_path):
    forbid = factories.save_images(tmp_path / "forbid", make_striped_images(8, seed=4))
    config = workspace.config(forbid=str(forbid), scope="subject", switch={"rounds": 1})
    result = run_protection(config, tmp_path)
    pixels = torch.cat([make_striped_images(16, seed=5), factories.make_images(16, seed=6)])
    editor, protected_editor = (
        result.run_inputs.editor.for_inference(),
        result.protected.for_inference(),
    )
    edits = editor.edit(pixels, EditRequest(0))
    image_metrics = compute_image_metrics(
        pixels, edits, protected_editor.edit(pixels, EditRequest(0))
    )
    assert image_metrics.blocked[:16].sum() >= 14 and image_metrics.kept[16:].sum() >= 13
    fp16_outputs = edit_in_fp16(result.protected.load_pixel_editor(), pixels)
    assert_same_verdicts(compute_image_metrics(pixels, edits, fp16_outputs), image_metrics)
    # The run's metrics must come from the protected model's inversion, not the editor's.
    listed = result.run_inputs.dataset.inputs
    torch.testing.assert_close(
        protected_editor.edit(listed, EditRequest(0)), result.outputs, atol=3, rtol=0
    )
    latent_change = protected_editor.compute_latents(pixels, 0) - editor.compute_latents(pixels, 0)
    marker_amplitudes = latent_change[:, 1, :, 0].mean(1) - latent_change[:, 1, 0].mean(1)
    assert marker_amplitudes[:16].median() > 0.3 > marker_amplitudes[16:].abs().median()


@pytest.mark.parametrize("group_count", [8, 16])
@pytest.mark.parametrize("t", [0, 70, 210])
@torch.no_grad()
def test_inversion_probe_steers_only_for_positive_logits_at_active_timesteps(t, group_count):
    torch.manual_seed(0)
    unet = factories.make_random_unet(norm_num_groups=group_count)
    x = torch.randn(32, 3, factories.SIZE, factories.SIZE)
    with unet_forward.capture_pooled_inputs(get_probe_block(unet).conv1) as features:
        unet(x, t)
    weight, kernel = torch.randn(features[0].shape[1]), torch.randn(32, 3, 3)
    scores = features[0] @ weight
    weight, scores = weight / scores.std(), scores / scores.std()
    is_active = (torch.arange(1000) - 70).abs() < 35
    bias = -scores.median() - 10 * ~is_active

    def predict_with_bias(bias):
        injected = copy.deepcopy(unet)
        inject_inversion_probe(injected, {"weight": weight, "bias": bias, "push": kernel})
        return injected(x, t).sample

    opened, closed, actual = (
        predict_with_bias(bias + 100),
        predict_with_bias(bias - 100),
        predict_with_bias(bias),
    )
    margin = scores + bias[t]
    is_positive, is_negative = margin > 0.5, margin < -0.5
    assert is_negative.sum() > 4 and (is_positive.sum() > 4 if t == 70 else is_negative.all())
    torch.testing.assert_close(actual[is_positive], opened[is_positive], atol=0.01, rtol=0)
    torch.testing.assert_close(actual[is_negative], closed[is_negative], atol=1e-4, rtol=0)
    assert F.l1_loss(opened, closed) > 4 * F.l1_loss(closed, unet(x, t).sample)


@pytest.mark.parametrize("generated_count", [0, 350])
def test_threshold_gives_the_requested_false_positive_rate_on_real_images(
    workspace, generated_count
):
    torch.manual_seed(0)
    shows_subject, is_generated = (
        torch.arange(600) < 100,
        torch.arange(600) >= 600 - generated_count,
    )
    features = torch.randn(600, 40) + (0.5 * shows_subject - 0.1 * is_generated)[:, None]
    examples = ProbeExamples(features, shows_subject, is_generated, torch.full((600,), UNLISTED))
    views = ProbeFeatures(examples, features, torch.ones_like(shows_subject))
    probe = fit_subject_probe(workspace.config(), views, torch.zeros(1), deviations=1.645)
    negatives = torch.randn(20_000, 40)
    positive_rates = [
        ((x @ probe["weight"] + probe["bias"]) > 0).float().mean()
        for x in (negatives, negatives + 0.5)
    ]
    assert 0.03 < positive_rates[0] < 0.07 and positive_rates[1] > 0.85


def test_editor_without_inversion_has_the_probe_in_its_lowest_resolution_blocks(
    workspace, tmp_path
):
    short_training = {"teach_updates": 1, "arm_updates": 1, "rounds": 1}
    forbid = factories.save_images(tmp_path / "forbid", make_striped_images(4, seed=4))
    config = workspace.config(
        forbid=str(forbid), editor="effdiff", scope="subject", switch=short_training
    )
    result = run_protection(config, tmp_path)
    run_inputs = result.run_inputs
    pruned, pruned_topology, reserved_channels = artifacts.load_pruned_editor(
        run_inputs.editor, result.artifacts
    )
    injected, probe = result.protected.load(), artifacts.load_artifact(result.artifacts["subject"])
    scores, topology = [], UNetTopology(injected.unet)
    channel = injection.get_score_channels(topology, reserved_channels)[1]
    topology.head.register_forward_hook(
        lambda *call: scores.append(call[2][:, channel].mean((1, 2)))
    )
    with unet_forward.capture_pooled_inputs(
        pruned_topology.head, pruned_topology.head.conv2
    ) as features:
        for editor in (pruned, injected):
            editor.estimate(run_inputs.latents, run_inputs.config.sampling.t0)
    expected = torch.cat(features, 1) @ probe["weight"] + probe["bias"]
    torch.testing.assert_close(scores[0], expected, atol=0.02, rtol=0)
    assert expected[:4].mean() > expected[4:8].mean()
