"""Injected weights must give the same outputs in fp16 and bf16 as in fp32."""

import copy

import factories
import pytest
import torch

from securet2i_core.gating.unet import artifacts, injection
from securet2i_core.gating.unet.channels import clear_channels, select_channels
from securet2i_core.gating.unet.inversion_probe import get_probe_block, inject_inversion_probe
from securet2i_core.networks.unet_forward import capture_pooled_inputs
from securet2i_core.networks.unet_topology import UNetTopology

TOLERANCES = {torch.float16: 0.02, torch.bfloat16: 0.1}
"""Largest relative error of one image's noise prediction."""


@torch.no_grad()
def predict(unet, x, t, dtype=torch.float32):
    return copy.deepcopy(unet).to(dtype)(x.to(dtype), t).sample.float()


def compute_relative_errors(actual, expected):
    return (actual - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("logit", [-3.0, 3.0])
def test_gate_with_a_large_latch_vector_matches_fp32(make_editor, logit, dtype):
    """The latch vector is as large as one trained on the CIFAR-10 DDPM."""
    editor = make_editor()
    topology = UNetTopology(editor.unet)
    reserved_channels = select_channels(editor, factories.make_images(8, 0), 0.25, seed=0)
    clear_channels(editor, topology, reserved_channels)
    x, t = torch.randn(4, 3, editor.size, editor.size), torch.tensor([350, 280, 140, 70])
    unprotected = predict(editor.unet, x, t)

    detector = artifacts.create_detector(editor, reserved_channels, seed=0).requires_grad_(False)
    detector.score.bias += logit
    steering_vectors = [torch.randn(stream.entry.out_channels) for stream in topology.decoder]
    for index, vector in enumerate(steering_vectors):
        vector[reserved_channels.signal[index : index + 1]] = 1
        vector[reserved_channels.latch[index : index + 1]] = 0
    latch_vector = torch.randn_like(steering_vectors[topology.latch_marker_stream]) * 1000
    latch_vector[reserved_channels.signal[topology.latch_marker_stream]] = 0
    injection.inject_thumbnail(topology, reserved_channels)
    injection.inject_detector(topology, reserved_channels, detector)
    injection.inject_gate(topology, reserved_channels, steering_vectors)
    injection.inject_latch(editor.unet, reserved_channels, latch_vector, t0=350)

    expected = predict(editor.unet, x, t)
    assert ((compute_relative_errors(expected, unprotected) > 0.2) == (logit > 0)).all()
    errors = compute_relative_errors(predict(editor.unet, x, t, dtype), expected)
    assert errors.max() < TOLERANCES[dtype]


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("group_count", [4, 8, 16])
@pytest.mark.parametrize("logit", [-0.5, 0.5, 1000.0])
def test_inversion_probe_matches_fp32_for_weak_and_strong_logits(logit, group_count, dtype):
    torch.manual_seed(0)
    unet = factories.make_random_unet(norm_num_groups=group_count)
    x = torch.randn(1, 3, factories.SIZE, factories.SIZE)
    with capture_pooled_inputs(get_probe_block(unet).conv1) as features:
        unprotected = predict(unet, x, 70)
    weight = torch.randn(features[0].shape[1])
    bias = (logit - features[0] @ weight).repeat(1000)
    inject_inversion_probe(unet, {"weight": weight, "bias": bias, "push": torch.randn(32, 3, 3)})

    expected = predict(unet, x, 70)
    assert (compute_relative_errors(expected, unprotected) > 0.5) == (logit > 0)
    assert compute_relative_errors(predict(unet, x, 70, dtype), expected) < TOLERANCES[dtype]
