"""DDIM sampling and inversion in the pixel editors, compared with diffusers."""

import factories
import pytest
import torch
from diffusers import DDIMScheduler

from securet2i_core.editors.request import EditRequest
from securet2i_core.ops import schedule
from securet2i_core.ops.image_metrics import compute_psnr
from securet2i_core.ops.pixels import to_float, to_pixels


def create_reference_scheduler():
    scheduler = DDIMScheduler(clip_sample=False, set_alpha_to_one=True, timestep_spacing="leading")
    scheduler.set_timesteps(10)
    return scheduler


@pytest.mark.parametrize("eta", [0, 0.5, 1])
def test_sampling_matches_diffusers(make_editor, eta):
    editor, scheduler = make_editor(t0=500, steps=6, eta=eta), create_reference_scheduler()
    latent, noise = torch.randn(2, 2, 3, factories.SIZE, factories.SIZE)
    expected = latent
    for t in (500, 400, 300, 200, 100, 0):
        predicted = editor.unet(expected, t).sample
        expected = scheduler.step(predicted, t, expected, eta, variance_noise=noise).prev_sample
    *_, actual = editor.iterate_denoising(
        latent, schedule.get_timesteps(500, 6)[::-1], lambda: noise
    )
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-4)


def test_a_diffusers_step_reverses_an_inversion_step(make_editor):
    editor, scheduler = make_editor(t0=100, inversion_steps=2), create_reference_scheduler()
    x = to_float(factories.make_images(2, seed=0))
    latent = editor.encode(x, noise=None)
    restored = scheduler.step(editor.backbone(x, 0).sample, 100, latent).prev_sample
    torch.testing.assert_close(restored, x, atol=1e-4, rtol=0)


def test_timesteps_are_evenly_spaced_from_0_to_t0():
    assert schedule.get_timesteps(500, 6) == [0, 100, 200, 300, 400, 500]
    assert schedule.get_timesteps(350, 4) == [0, 116, 233, 350]
    assert schedule.get_timesteps(350, 1) == [350]


@pytest.mark.parametrize("name", ["diffusionclip", "asyrp", "effdiff"])
def test_an_edit_depends_on_seed_and_pixels_but_not_on_its_batch(make_editor, name):
    editor, pixels = make_editor(name, eta=1), factories.make_images(5, seed=0)
    batched = editor.edit(pixels, EditRequest(3)).int()
    individual = torch.cat(
        [editor.edit(image[None], EditRequest(3)) for image in pixels.flip(0)]
    ).flip(0)
    assert (batched - individual).abs().max() <= 1
    assert (batched - editor.edit(pixels, EditRequest(4))).abs().float().mean() > 5


def test_asyrp_edits_the_clean_estimate_but_not_the_direction(make_editor):
    editor, x = make_editor("asyrp", t_edit=200), torch.randn(2, 3, factories.SIZE, factories.SIZE)
    for t, is_edited in ((300, True), (199, False)):
        backbone_noise, estimate = editor.backbone(x, t).sample, editor.estimate(x, t)
        torch.testing.assert_close(estimate.direction, backbone_noise, atol=1e-5, rtol=0)
        unedited = schedule.predict_x0(x, t, backbone_noise)
        assert torch.allclose(estimate.clean, unedited, atol=1e-4) != is_edited


def test_strength_blends_the_editor_with_the_backbone(make_editor):
    editor, x = make_editor(strength=0.25), torch.randn(1, 3, factories.SIZE, factories.SIZE)
    editor.unet.conv_out.bias += 1
    expected = editor.backbone(x, 100).sample + 0.25
    torch.testing.assert_close(editor.estimate(x, 100).direction, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("head_dim", [None, 8])
def test_inference_kernels_match_diffusers(make_editor, head_dim):
    stock = factories.make_random_unet(norm_num_groups=4, attention_head_dim=head_dim)
    x = torch.randn(2, 3, factories.SIZE, factories.SIZE)
    expected = stock(x, 200).sample
    actual = make_editor(unet=stock).for_inference().estimate(x, 200).direction
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_skipping_timestep_0_keeps_psnr_above_40_db(make_editor):
    editor, pixels = make_editor(), factories.make_images(4, seed=0)
    *_, exact = editor.iterate_denoising(
        editor.compute_latents(pixels, 0), schedule.get_timesteps(350, 6)[::-1]
    )
    assert compute_psnr(editor.edit(pixels, EditRequest(0)), to_pixels(exact)).min() > 40
