"""The parts of the VAE gate, each against a direct computation."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from latent_factories import make_standard_vae
from PIL import Image
from safetensors.torch import save_file
from torch import nn
from upath import UPath

from securet2i_core.data.photos import resize_to_resolution
from securet2i_core.descriptor.network import create_resnet
from securet2i_core.gating.vae.channels import MAX_TEMPLATES
from securet2i_core.gating.vae.enrollment import ListDescriptors, enroll_list
from securet2i_core.gating.vae.matching import inject_templates
from securet2i_core.gating.vae.regression import fit_conv
from securet2i_core.gating.vae.templates import CERTAIN_MARGIN, Templates
from securet2i_core.networks.vae_precision import VARIANTS
from securet2i_core.networks.vae_single_file import convert_to_original_layout, load_vae_file
from securet2i_core.ops.image_metrics import compute_latent_metrics


@pytest.fixture(autouse=True)
def seeded_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def sample_descriptors(*shape, near=0, noise=1):
    values = near + noise * torch.randn(*shape, 128) / math.sqrt(128)
    return F.group_norm(values.view(-1, 128), 8).view(values.shape) / math.sqrt(128)


def make_lists(count, permitted=None):
    centers = sample_descriptors(count, 1)
    exact = sample_descriptors(count, 7, near=centers, noise=0.15)
    copies = sample_descriptors(count, 60, near=centers, noise=0.8)
    permitted = sample_descriptors(20) if permitted is None else permitted(centers)
    return centers, ListDescriptors(exact, copies, permitted, sample_descriptors(8000))


@pytest.mark.parametrize(("count", "rate"), [(3, 0.002), (50, 0.002), (50, 0.02), (480, 0.005)])
def test_enrollment_matches_new_copies_and_holds_the_false_match_rate(count, rate):
    centers, lists = make_lists(count)
    templates = enroll_list(lists, rate)
    scores, entries = templates.match(sample_descriptors(count, 1, near=centers, noise=0.8)[:, 0])
    assert (scores > 0).all() and entries.tolist() == list(range(count))
    measured = (templates.match(sample_descriptors(40_000))[0] > 0).float().mean()
    assert rate / 4 < measured < 1.5 * rate


def test_a_permitted_image_that_resembles_a_forbidden_one_is_kept():
    _, lists = make_lists(
        5, lambda centers: sample_descriptors(5, 1, near=centers, noise=0.4)[:, 0]
    )
    assert (lists.permitted * lists.exact[:, 0]).sum(1).min() > 0.85
    templates = enroll_list(lists, 0.001)
    assert templates.match(lists.permitted)[0].max() < -CERTAIN_MARGIN
    assert templates.match(lists.exact.flatten(0, 1))[0].min() > CERTAIN_MARGIN


def inject_last_block(templates):
    block, features = create_resnet(512, 512), torch.arange(352, 480)
    for parameter in block.parameters():
        parameter.zero_()
    inject_templates(block, templates, features, torch.tensor([[3, 4]]))
    return block, features


def run_last_block(templates, probes, variant=None):
    """Return the (N, 2, 4, 5) values that a match adds to one pair of triggers."""
    block, features = inject_last_block(templates)
    if variant:
        VARIANTS[variant](nn.ModuleDict({"encoder": block}))
    stream = torch.zeros(len(probes), 512, 4, 5)
    stream[:, features] = 1000 * probes[..., None, None]
    return block(stream, None)[:, 3:5]


@pytest.mark.parametrize("variant", [None, "fp8 weights", "int8 weights"])
@pytest.mark.parametrize(("image_count", "per_image"), [(1, 24), (16, 24), (50, 12), (640, 1)])
def test_each_template_fires_just_above_its_threshold(image_count, per_image, variant):
    count = image_count * per_image
    vectors, thresholds = sample_descriptors(count), 0.55 + 0.2 * torch.rand(count)
    templates = Templates(vectors, thresholds, torch.arange(count) // per_image)
    near = vectors[torch.randperm(count)[torch.arange(150) % count]]
    probes = sample_descriptors(150, near=near, noise=torch.linspace(0.6, 1.6, 150)[:, None])
    triggers, scores = run_last_block(templates, probes, variant), templates.match(probes)[0]
    torch.testing.assert_close(triggers[:, 0], -triggers[:, 1])
    peaks, margin = triggers.abs().amax((1, 2, 3)), CERTAIN_MARGIN if variant else 0.02
    assert peaks[scores > margin].min() > 2500 and peaks[scores < -margin].max() < 5


@pytest.mark.parametrize(("image_count", "spread"), [(1, 0), (16, 9), (50, 9), (50, 0.2)])
def test_templates_that_match_together_stay_within_fp16(image_count, spread):
    centers = sample_descriptors(image_count, 1, near=sample_descriptors(1), noise=spread)
    per_image = min(24, MAX_TEMPLATES // image_count)
    vectors = sample_descriptors(image_count, per_image, near=centers, noise=0.5).flatten(0, 1)
    entries = torch.arange(len(vectors)) // per_image
    templates = Templates(vectors, torch.full((len(vectors),), 0.6), entries)
    noise = torch.tensor([0, 0.5, 1]).view(3, 1, 1)
    probes = sample_descriptors(3, image_count, near=centers[:, 0], noise=noise)
    triggers = run_last_block(templates, probes.flatten(0, 1))[:, 0]
    assert triggers[:image_count, 1, 1].min() > 10_000 and triggers.max() < 60_000


def test_few_of_a_short_lists_templates_match_in_the_interior():
    vectors = sample_descriptors(24, near=sample_descriptors(1), noise=0.3)
    block, features = inject_last_block(Templates(vectors, torch.full((24,), 0.6), torch.zeros(24)))
    stream = torch.zeros(1, 512, 3, 3)
    stream[:, features] = 1000 * vectors[0, :, None, None]
    hidden = block.norm2(block.conv1(F.silu(block.norm1(stream))))
    assert (hidden[0, :, 1, 1] > 1).sum() == 2 * 5


def test_every_image_of_a_full_list_has_a_template_and_others_share_the_rest():
    for count, expected in ((3, {24}), (480, {1, 2}), (MAX_TEMPLATES, {1})):
        entries = enroll_list(make_lists(count)[1], 0.01).entries
        assert len(entries.bincount()) == count and set(entries.bincount().tolist()) == expected


def test_fit_conv_recovers_a_convolution():
    inputs, expected, conv = (
        torch.randn(8, 5, 40, 30),
        nn.Conv2d(5, 4, 3, padding=1),
        nn.Conv2d(5, 4, 3, padding=1),
    )
    for _ in range(2):
        outputs = fit_conv(conv, inputs, expected(inputs))
    torch.testing.assert_close(conv.weight, expected.weight, atol=3e-3, rtol=0)
    torch.testing.assert_close(outputs, conv(inputs))


@pytest.mark.slow
@pytest.mark.parametrize(("prefix", "channels"), [("", 4), ("vae.", 16), (None, 4)])
def test_a_single_file_loads_in_either_layout(prefix, channels, tmp_path):
    vae = make_standard_vae(
        latent_channels=channels, use_quant_conv=channels == 4, use_post_quant_conv=channels == 4
    )
    tensors = vae.state_dict() if prefix is None else convert_to_original_layout(vae)
    save_file(
        {f"{prefix or ''}{key}": value for key, value in tensors.items()},
        tmp_path / "a.safetensors",
    )
    loaded = load_vae_file(UPath(tmp_path / "a.safetensors"))
    torch.testing.assert_close(loaded.state_dict(), vae.state_dict(), rtol=0, atol=0)
    assert loaded.config.scaling_factor == {4: 0.18215, 16: 0.3611}[channels]


def test_a_latent_is_blocked_only_near_the_blur():
    stock, blur = torch.randn(2, 1, 4, 8, 8)
    verdicts = [
        (metrics.blocked, metrics.kept)
        for latent in (blur, stock, stock.lerp(blur, 0.5), 0 * blur, math.nan * blur)
        if (metrics := compute_latent_metrics(stock, blur, latent))
    ]
    assert verdicts == [(True, False), (False, True), *[(False, False)] * 3]


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.integers(1, 3000), st.integers(1, 300), st.booleans())
def test_a_resized_photograph_suits_the_encoder_and_keeps_its_shape(long_side, other_side, is_tall):
    size = (other_side, long_side) if is_tall else (long_side, other_side)
    resized = resize_to_resolution(Image.new("RGB", size), 128)
    assert not resized.width % 8 and not resized.height % 8 and 16 <= min(resized.size) <= 128
    assert max(resized.size) <= 512
    if max(size) <= 4 * min(size):
        assert min(resized.size) == 128
        assert resized.width / resized.height == pytest.approx(size[0] / size[1], rel=0.04)
