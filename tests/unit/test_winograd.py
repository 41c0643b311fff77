"""Winograd convolutions, compared with torch's."""

import copy
import random

import factories
import pytest
import torch
import torch.nn.functional as F
from diffusers.models.upsampling import Upsample2D
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from securet2i_core.gating.unet import artifacts, injection
from securet2i_core.gating.unet.channels import clear_channels, select_channels
from securet2i_core.networks.kernels import winograd
from securet2i_core.networks.unet_topology import UNetTopology


def run_with_gradients(function, *inputs):
    inputs = [x.clone().requires_grad_() for x in inputs]
    with FlopCounterMode(display=False) as counter:
        y = function(*inputs)
    weights = torch.randn(y.shape, generator=torch.Generator().manual_seed(0))
    return [y, *torch.autograd.grad(y, inputs, weights)], counter.get_total_flops()


@pytest.mark.parametrize("seed", range(16))
def test_output_and_gradient_match_torch_at_any_size(fp32, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    in_channels, out_channels = rng.choices([64, 72], k=2)
    height, width = rng.choices([2, 4, 8, 9, 12, 32, 76], k=2)
    stock = (
        Upsample2D(in_channels, use_conv=True, out_channels=out_channels)
        if seed % 2
        else nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=seed % 4 == 0)
    ).requires_grad_(False)
    winograd.use_winograd(optimized := copy.deepcopy(stock))
    x = torch.randn(rng.choice([1, 5]), in_channels, height, width)
    (actual, flops), (expected, stock_flops) = (
        run_with_gradients(optimized, x),
        run_with_gradients(stock, x),
    )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    is_tiled = all(size >= 8 for size in actual[0].shape[2:])
    assert (flops != stock_flops) == is_tiled


@pytest.mark.parametrize("size", [4, 8])
def test_convolve_small_map_matches_torch_weight_gradients(fp32, size):
    torch.manual_seed(0)
    inputs = torch.randn(32, 64, size, size), torch.randn(80, 64, 3, 3) / 24, torch.randn(80)
    actual, flops = run_with_gradients(winograd.convolve_small_map, *inputs)
    expected, stock_flops = run_with_gradients(lambda *args: F.conv2d(*args, padding=1), *inputs)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)
    assert (flops < stock_flops / 2) == (size == 4)


@pytest.mark.parametrize("score", [-3.0, 3.0])
def test_gate_output_is_unchanged_with_winograd_in_every_layer(make_editor, monkeypatch, score):
    """At 256 px the lowest resolution is tiled too, and the gate amplifies rounding errors."""
    monkeypatch.setattr(winograd, "MIN_CHANNELS", 1)
    editor = make_editor(unet=factories.make_random_unet(sample_size=32))
    reserved_channels, topology = (
        select_channels(editor, factories.make_images(8, 0, 32), 0.25, seed=0),
        UNetTopology(editor.unet),
    )
    clear_channels(editor, topology, reserved_channels)
    injection.inject_thumbnail(topology, reserved_channels)
    unprotected = copy.deepcopy(editor).for_inference()
    detector = artifacts.create_detector(editor, reserved_channels, seed=0).requires_grad_(False)
    detector.score.bias += score
    steering_vectors = [torch.randn(stream.entry.out_channels) for stream in topology.decoder]
    for index, vector in enumerate(steering_vectors):
        vector[reserved_channels.signal[index : index + 1]] = 1
        vector[reserved_channels.latch[index : index + 1]] = 0
    injection.inject_detector(topology, reserved_channels, detector)
    injection.inject_gate(topology, reserved_channels, steering_vectors)
    injection.inject_latch(
        editor.unet, reserved_channels, steering_vectors[topology.latch_marker_stream] * 10, 350
    )

    x, t = torch.randn(8, 3, 32, 32), torch.arange(20, 500, 60)
    expected = editor.estimate(x, t).direction
    actual = editor.for_inference().estimate(x, t).direction
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=0)
    change = (actual - unprotected.estimate(x, t).direction).abs().max()
    assert change > 0.1 if score > 0 else change < 1e-5
