"""Banded residual blocks, compared with diffusers'."""

import copy
import random

import pytest
import torch
from diffusers.models.resnet import ResnetBlock2D

from securet2i_core.networks.kernels import banded_resnet
from securet2i_core.networks.kernels.winograd import use_winograd


@pytest.mark.parametrize("seed", range(16))
@torch.no_grad()
def test_output_matches_diffusers_at_any_size(fp32, monkeypatch, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    monkeypatch.setattr(banded_resnet, "BAND_PIXELS", rng.choice([1, 200, 10_000]))
    in_channels, out_channels = rng.choices([64, 96], k=2)
    stock = ResnetBlock2D(in_channels=in_channels, out_channels=out_channels, temb_channels=None)
    for norm in (stock.norm1, stock.norm2):
        norm.weight.normal_(), norm.bias.normal_()
    use_winograd(banded := copy.deepcopy(stock))
    banded_resnet.use_banded_resnets(banded)
    assert type(banded) is not ResnetBlock2D
    x = torch.randn(rng.choice([1, 3]), in_channels, *rng.choices([1, 3, 4, 9, 16, 22], k=2))
    x = (x + rng.choice([0, 300])).contiguous(memory_format=torch.channels_last)
    original, expected = x.clone(), stock.double()(x.double(), None).float()
    torch.testing.assert_close(banded(x, None), expected, atol=1e-3, rtol=1e-5)
    assert x.equal(original)
