"""Attention and upsampling kernels, compared with the diffusers layers that they replace."""

import copy

import pytest
import torch
from diffusers.models.attention_processor import Attention
from diffusers.models.upsampling import Upsample2D
from torch import nn

from securet2i_core.networks.kernels.fast_layers import use_cpu_kernels
from securet2i_core.networks.kernels.folded_layers import fold_layers
from securet2i_core.networks.kernels.winograd import use_winograd
from securet2i_core.ops.rng import seed_initialization


def apply_to_copy(optimize, layer):
    network = nn.Sequential(copy.deepcopy(layer))
    optimize(network)
    return network[0]


@pytest.mark.parametrize("output_size", [None, (16, 24), (15, 24), torch.Size([16, 23])])
@pytest.mark.parametrize("optimize", [fold_layers, use_winograd])
@torch.no_grad()
def test_upsamplers_honor_output_size(fp32, optimize, output_size):
    with seed_initialization(0):
        stock, x = Upsample2D(64, use_conv=True), torch.randn(2, 64, 8, 12)
    optimized = apply_to_copy(optimize, stock)
    assert type(optimized) is not Upsample2D
    torch.testing.assert_close(optimized(x, output_size), stock(x, output_size), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("size", "is_fused"), [((16, 16), False), ((24, 40), True)])
@pytest.mark.parametrize(("optimize", "heads"), [(fold_layers, 1), (use_cpu_kernels, 2)])
@torch.no_grad()
def test_attention_matches_diffusers_and_is_fused_on_large_maps(optimize, heads, size, is_fused):
    options = {"norm_num_groups": 4, "residual_connection": True, "bias": True}
    with seed_initialization(0):
        stock = Attention(16, heads=heads, dim_head=16 // heads, **options)
        x = torch.randn(2, 16, *size)
    optimized = apply_to_copy(optimize, stock)
    with torch.profiler.profile(acc_events=True) as profile:
        actual = optimized(x)
    torch.testing.assert_close(actual, stock(x), atol=1e-5, rtol=0)
    assert any("flash_attention" in event.name for event in profile.events()) == is_fused


def test_seed_initialization_is_reproducible_and_restores_the_global_generator():
    state, weights = torch.get_rng_state(), []
    for seed in (0, 0, 1):
        with seed_initialization(seed):
            weights.append(nn.Linear(4, 4).weight)
    assert torch.equal(weights[0], weights[1]) and not torch.equal(weights[0], weights[2])
    assert torch.equal(torch.get_rng_state(), state)
