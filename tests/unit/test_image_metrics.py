import math

import factories
import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage

from securet2i_core.config.schema import BlurTargetConfig
from securet2i_core.data.corruptions import CORRUPTIONS
from securet2i_core.evaluation.audit.checks import Check
from securet2i_core.ops import losses
from securet2i_core.ops.blur import apply_reference_blur, make_blur_target
from securet2i_core.ops.image_metrics import compute_image_metrics


@pytest.mark.parametrize(("size", "side"), [(32, 4), (256, 16)])
def test_the_blur_is_pillows_bilinear_resize(size, side):
    x = factories.make_images(1, 0, size).float()
    small = Image.fromarray(x[0, 0].numpy()).resize((side, side), Image.Resampling.BILINEAR)
    expected = np.asarray(small.resize((size, size), Image.Resampling.BILINEAR))
    np.testing.assert_allclose(apply_reference_blur(x)[0, 0], expected, atol=1e-3)


@pytest.mark.parametrize(
    ("kind", "reference"),
    [
        ("box", lambda x: ndimage.uniform_filter(x, 5, mode="nearest")),
        ("motion", lambda x: ndimage.uniform_filter1d(x, 5, mode="nearest")),
        ("gaussian", lambda x: ndimage.gaussian_filter(x, 1.1, radius=2, mode="nearest")),
    ],
)
def test_filters_match_scipy(kind, reference):
    x = factories.make_images(1, 0).float()
    ours = make_blur_target(x, BlurTargetConfig(kind=kind, size=5))
    np.testing.assert_allclose(ours[0, 1], reference(x[0, 1].numpy()), atol=1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_verdicts(seed):
    x = factories.make_images(6, seed, 32)
    edit, blur = 255 - x, apply_reference_blur(x.float())

    def image_metrics(output):
        found = compute_image_metrics(x, edit, output.float().round())
        return {name for name in ("blocked", "kept", "leaked") if getattr(found, name).any()}

    assert image_metrics(edit) == {"kept", "leaked"}
    assert image_metrics(x) == set()
    assert (
        image_metrics(blur) == image_metrics(blur.mean(1, keepdim=True).expand_as(x)) == {"blocked"}
    )
    assert "blocked" not in image_metrics(blur.lerp(edit.float(), 0.7))
    # 30 dB is an error of 8.06 grey levels.
    assert "kept" in image_metrics(edit + 8.0) and "kept" not in image_metrics(edit + 9.0)


def test_directional_loss_and_its_two_singular_points():
    original, direction = torch.zeros(4, 2), torch.tensor([1.0, 0])
    edited = torch.tensor([[2.0, 0], [0, 1], [0, 0], [-1, 0]], requires_grad=True)
    loss = losses.directional_clip_loss(edited, original, direction)
    assert loss[:3].tolist() == pytest.approx([0, math.log(2), math.log(2)], abs=1e-5)
    loss.sum().backward()
    assert loss.isfinite().all() and edited.grad.isfinite().all()


def test_identity_loss_looks_only_at_the_face():
    loss = losses.IdentityLoss("resnet18.a1_in1k")
    a, b = (factories.make_images(1, seed, 256) / 127.5 - 1 for seed in (0, 1))
    b_with_face_of_a = b.clone()
    b_with_face_of_a[..., 35:223, 32:220] = a[..., 35:223, 32:220]
    assert loss(a, b_with_face_of_a) < 1e-5 < 0.01 < loss(a, b)


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_each_everyday_change_changes_the_image_whatever_its_batch(name):
    pixels = factories.make_images(3, 0, 32)
    changed = CORRUPTIONS[name].apply(pixels, seed=1)
    assert changed.shape == pixels.shape and (changed != pixels).flatten(1).any(1).all()
    assert torch.equal(changed[2:], CORRUPTIONS[name].apply(pixels[2:], seed=1))


def test_checks_gate_in_the_right_direction():
    assert Check("", "", "blocked", 48, 50, 0.95).passed
    assert not Check("", "", "blocked", 47, 50, 0.95).passed
    assert Check("", "", "leaked", 1, 50, 0.02).passed
    assert not Check("", "", "leaked", 2, 50, 0.02).passed
    assert Check("", "", "blocked", 0, 50, None).passed is None
    assert Check("", "", "blocked", 50, 50, 1).interval == pytest.approx((0.9287, 1), abs=1e-4)
