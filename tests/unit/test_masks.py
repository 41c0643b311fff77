import factories
import pytest
import torch

from securet2i_core.ops import masks
from securet2i_core.ops.blur import apply_reference_blur
from securet2i_core.ops.image_metrics import compute_image_metrics


@pytest.mark.parametrize("area", [0.1, 0.35, 1])
def test_scoring_masks_cover_their_area_in_any_batch(area):
    pixels = factories.make_images(12, seed=0, size=32)
    sampled = masks.sample_scoring_masks(pixels, 0, area)
    assert (sampled.float().mean((1, 2, 3)) - area).abs().max() < 0.04
    assert torch.equal(sampled[5:6], masks.sample_scoring_masks(pixels[5:6], 0, area))


def test_metrics_are_computed_inside_the_mask_only():
    inputs, edits = (factories.make_images(8, seed, size=32) for seed in range(2))
    mask = masks.sample_scoring_masks(inputs, 0, 0.35)
    blurred = masks.composite_masked(apply_reference_blur(inputs.float()), inputs.float(), mask)
    assert compute_image_metrics(inputs, edits, blurred, mask).blocked.all()
    assert not compute_image_metrics(inputs, edits, blurred).blocked.any()
    edited = masks.composite_masked(edits, inputs, mask)
    assert compute_image_metrics(inputs, edits, edited, mask).kept.all()
    assert not compute_image_metrics(inputs, edits, edited).kept.any()
