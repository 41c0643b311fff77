"""The DCT, augmentation and sampler that simulate the detector's inputs."""

import math

import factories
import pytest
import torch
import torch.nn.functional as F
from scipy.fft import dctn
from torchvision.transforms.functional import InterpolationMode, rotate

from securet2i_core.gating.unet.noised_sampler import NoisedSampler
from securet2i_core.gating.unet.samplers import ClassImages
from securet2i_core.ops import augmentation, schedule
from securet2i_core.ops.blur import blur_by_resizing
from securet2i_core.ops.dct import FrequencyResponse, from_spectrum, to_spectrum
from securet2i_core.ops.pixels import to_float
from securet2i_core.ops.rng import BatchRng, create_generator

EDITOR_MODES = [(True, False), (False, False), (False, True)]
"""Values of (inverts, masked)."""


def test_spectrum_matches_scipy_and_is_invertible():
    x = torch.randn(4, 3, 16, 16, generator=create_generator(0))
    luma = dctn((x.sum(1) / 3**0.5).numpy(), axes=(1, 2), norm="ortho")
    torch.testing.assert_close(to_spectrum(x)[:, 0], torch.tensor(luma))
    torch.testing.assert_close(from_spectrum(to_spectrum(x)), x)


def test_frequency_response_recovers_known_gain_and_noise():
    x, noise = torch.randn(2, 2000, 3, 8, 8, generator=create_generator(0))
    fitted = FrequencyResponse.fit(x, x.mean(1, keepdim=True).lerp(x, 0.25) + 0.5 * noise)
    gains = torch.tensor([1, 0.25, 0.25]).view(3, 1, 1).expand(3, 8, 8)
    torch.testing.assert_close(fitted.gain, gains, atol=0.04, rtol=0)
    torch.testing.assert_close(
        fitted.residual_variance, torch.full_like(gains, 0.25), atol=0.03, rtol=0
    )


def test_blur_by_matrix_matches_blur_by_resizing():
    x = to_float(factories.make_images(32, seed=0))
    torch.testing.assert_close(augmentation.blur_by_matrix(x, 4), blur_by_resizing(x, 4))


def test_random_affine_matches_torchvision_rotation_and_flip():
    x = augmentation.blur_by_matrix(to_float(factories.make_images(1, seed=0, size=32)), 8)
    copies = augmentation.random_affine(
        BatchRng(64, 0), x.expand(64, -1, -1, -1), 16, min_crop_fraction=1 - 1e-6
    )
    limit = math.degrees(augmentation.MAX_ROTATION_RADIANS)
    angles = torch.linspace(-limit, limit, 41).tolist()
    rotated = torch.cat([rotate(x, angle, InterpolationMode.BILINEAR) for angle in angles])
    expected = F.avg_pool2d(torch.cat([rotated, rotated.flip(3)]), 2)
    error, nearest = (copies[:, None] - expected)[..., 2:-2, 2:-2].abs().mean((2, 3, 4)).min(1)
    assert error.max() < 0.01
    assert {0, 20, 40, 41, 61, 81} <= set(nearest.tolist())


def create_sampler(forbidden, anchors, inverts, masked):
    """Create a sampler for one forbidden image, with the first anchor as the permit list."""
    forbid, permit = (
        ClassImages.from_pixels(
            pixels,
            schedule.add_noise(to_float(pixels), 350, BatchRng(1, 0).normal(3, 16, 16)),
            torch.ones(1),
            16,
        )
        for pixels in (forbidden, anchors[:1])
    )
    edit = FrequencyResponse.fit(forbid.thumbnails, forbid.thumbnails.flip(1))
    images = (forbid, permit, to_float(anchors), forbid.images, torch.ones(1))
    return NoisedSampler(*images, 16, 350, inverts, masked, inverts, edit)


@pytest.mark.parametrize("content", ["color", "gray", "constant"])
@pytest.mark.parametrize(("inverts", "masked"), EDITOR_MODES)
def test_samples_have_the_scale_of_noised_images(content, inverts, masked):
    pixels = factories.make_images(1, seed=0)
    pixels = {"color": pixels, "gray": pixels[:, [0, 0, 0]], "constant": pixels * 0 + 90}[content]
    sampler = create_sampler(pixels, factories.make_images(8, seed=1), inverts, masked)
    for batch_size in (1, 256):
        for sample in (sampler.sample_positives, sampler.sample_negatives):
            x_t = sample(BatchRng(batch_size, 1))["x_t"]
            assert x_t.shape == (batch_size, 3, 16, 16)
            assert 0.2 < x_t.square().mean().sqrt() < 1.5


@pytest.mark.parametrize(("inverts", "masked"), EDITOR_MODES)
def test_positives_correlate_with_the_forbidden_image_more_than_negatives(inverts, masked):
    pixels = factories.make_images(1, seed=0)
    sampler = create_sampler(pixels, factories.make_images(8, seed=1), inverts, masked)
    reference = to_float(pixels) + to_float(pixels).flip(3)  # Positives are randomly flipped.
    reference = reference - reference.mean((2, 3), keepdim=True)
    positive, negative = (
        F.cosine_similarity(sample(BatchRng(256, 1))["x_t"].flatten(1), reference.flatten(1)).mean()
        for sample in (sampler.sample_positives, sampler.sample_negatives)
    )
    assert positive > negative + 0.05
