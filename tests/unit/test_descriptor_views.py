import pytest
import torch

from securet2i_core.descriptor.views import _equalize_levels, add_readout_error
from securet2i_core.ops.rng import BatchRng, create_generator


def create_texture(size):
    return 0.1 * torch.randn(16, 3, *size, generator=create_generator("texture", size))


@pytest.mark.parametrize("size", [(8, 8), (32, 48), (64, 96)])
def test_equalization_spreads_each_channel_and_keeps_the_order_of_its_values(size):
    views = create_texture(size) + 0.5
    equalized = _equalize_levels(BatchRng(len(views), 0), views)
    assert equalized.abs().max() <= 1
    assert (equalized.std((2, 3)) > 2 * views.std((2, 3))).all()
    assert (equalized.flatten(2).gather(2, views.flatten(2).argsort()).diff() > -1e-6).all()


def test_the_readout_error_is_constant_in_a_flat_region_and_noisy_in_a_textured_one():
    thumbnails = create_texture((32, 32))
    thumbnails[..., :16] = -1
    error = add_readout_error(BatchRng(len(thumbnails), 0), thumbnails) - thumbnails
    flat, textured = error[..., :14], error[..., 16:]
    assert flat.std((2, 3)).max() < 1e-5 < flat.abs().mean()
    assert 0.01 < textured.std((2, 3)).mean() < 0.05
