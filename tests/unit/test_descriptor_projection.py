import torch
from torch import nn

from securet2i_core.descriptor.network import normalize_descriptors
from securet2i_core.descriptor.projection import fit_projection
from securet2i_core.ops.rng import create_generator


def test_the_projection_separates_new_images_that_a_few_directions_dominate():
    generator = create_generator("projection test")
    scales = torch.ones(128).index_fill(0, torch.arange(6), 8)
    mixing = scales[:, None] * torch.linalg.qr(torch.randn(128, 128, generator=generator)).Q
    images = torch.randn(1200, 128, generator=generator)
    views = (images + 0.4 * torch.randn(3, 1200, 128, generator=generator)) @ mixing + 3
    layer = nn.Linear(128, 128)
    fit_projection(layer, views[:, :1000])

    def compute_margin(values):
        first, second, _ = normalize_descriptors(values)
        cosines = first @ second.T
        return cosines.diagonal().min() - cosines.fill_diagonal_(0).max()

    assert compute_margin(views[:, 1000:] - 3) < 0
    assert compute_margin(layer(views[:, 1000:]).detach()) > 0.2
