"""Editing files and images with stored models that need no training."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import factories
import numpy as np
import pytest
import torch
from factories import STORED_DIRECTORY
from helpers import read_images
from PIL import Image
from safetensors.torch import load_file, save_file
from upath import UPath

from securet2i_core.editors.file_editing import edit_files, load_image_editor
from securet2i_core.editors.mask_io import read_mask
from securet2i_core.editors.reference import EditorRef
from securet2i_core.editors.request import EditRequest, FileEditRequest
from securet2i_core.utils.errors import UserError

MODELS = {
    "diffusionclip": UPath(STORED_DIRECTORY, "version3", "protected"),
    **{
        name: UPath(STORED_DIRECTORY, "version3_variants", name, "protected")
        for name in ("asyrp", "blended", "instructpix2pix")
    },
}
WEIGHTS_FILE = "diffusion_pytorch_model.safetensors"


@pytest.fixture(autouse=True)
def change_to_stored_directory(monkeypatch):
    monkeypatch.chdir(STORED_DIRECTORY)  # Blended's `clip_model` is a relative path.


@pytest.fixture
def edit(tmp_path):
    """Returns a function that edits `images`, or else one small image, and returns the pixels."""
    default_images = factories.save_images(tmp_path / "inputs", factories.make_images(1, seed=0))

    def edit_directory(model, images=default_images, prompt=None, mask=None, **settings):
        output_directory, mask = UPath(tmp_path, "edits"), mask and UPath(mask)
        edit_files(
            UPath(model),
            FileEditRequest([str(images)], output_directory, 0, settings, prompt, mask),
        )
        return read_images(output_directory)

    return edit_directory


def save_mask(file, size, box, color="white", background="black", mode="RGB"):
    mask = Image.new(mode, size, background)
    mask.paste(color, box)
    mask.save(file)
    return UPath(file)


@pytest.mark.parametrize("background", [(0, 0, 0, 0), (255, 255, 255, 0), (0, 0, 0, 255)])
def test_a_mask_selects_its_opaque_white_area(tmp_path, background):
    file = save_mask(tmp_path / "m.png", (64, 64), (0, 0, 32, 32), "white", background, "RGBA")
    mask = read_mask(file, (16, 16))
    assert mask.getbbox() == (0, 0, 8, 8) and np.count_nonzero(mask) == 64


@pytest.mark.parametrize("color", ["black", "red", "gray"])
def test_other_paint_on_transparency_is_ambiguous(tmp_path, color):
    file = save_mask(tmp_path / "m.png", (64, 64), (0, 0, 32, 32), color, (0, 0, 0, 0), "RGBA")
    with pytest.raises(UserError, match=r"m\.png: .*ambiguous"):
        read_mask(file, (16, 16))


def test_a_mask_of_any_aspect_ratio_is_aligned_with_each_image(edit, tmp_path):
    (images := tmp_path / "mixed").mkdir()
    noise = np.random.default_rng(0).integers(256, size=(16, 32, 3), dtype=np.uint8)
    Image.fromarray(noise).save(images / "a_wide.png")
    Image.fromarray(noise[:, 8:24]).save(images / "b_square.png")
    for size, box in (((128, 64), (32, 0, 64, 64)), ((64, 64), (16, 0, 32, 64))):
        mask = save_mask(tmp_path / "mask.png", size, box)
        outputs = edit(MODELS["blended"], images, "a prompt", mask)
        is_changed = (outputs != torch.tensor(noise[:, 8:24]).permute(2, 0, 1)).any(1).any(1)
        columns = [row.nonzero().flatten().tolist() for row in is_changed]
        assert columns == [list(range(8)), list(range(4, 8))]

    full_size_mask = torch.from_numpy(np.array(read_mask(mask, (16, 32))) > 0)[None, None]
    request = EditRequest(0, "a prompt", full_size_mask)
    output = load_image_editor(MODELS["blended"]).edit_image(Image.fromarray(noise), request)
    assert np.array_equal(output, outputs[0].permute(1, 2, 0))


@pytest.mark.parametrize(
    ("name", "prompt", "mask_color", "message"),
    [
        ("blended", None, "white", "prompt: the blended editor needs one"),
        ("blended", "a", None, "mask: the blended editor needs one"),
        ("blended", "a", "black", "mask.png: nothing in the mask"),
        ("instructpix2pix", "a", "white", "mask: the instructpix2pix editor takes none"),
        ("diffusionclip", "a", None, "makes one fixed edit"),
    ],
)
def test_a_missing_or_unsupported_argument_is_named(
    edit, tmp_path, name, prompt, mask_color, message
):
    mask = mask_color and save_mask(tmp_path / "mask.png", (16, 16), (0, 0, 8, 8), mask_color)
    with pytest.raises(UserError, match=message):
        edit(MODELS[name], prompt=prompt, mask=mask)


@pytest.mark.parametrize("name", ["blended", "instructpix2pix"])
def test_concurrent_edits_with_different_prompts_are_independent(name):
    editor = load_image_editor(MODELS[name])
    image = Image.fromarray(factories.make_images(1, seed=0)[0].permute(1, 2, 0).numpy())
    mask = torch.ones(1, 1, 16, 16, dtype=torch.bool) if name == "blended" else None

    def edit_with_prompt(prompt):
        return editor.edit_image(image, EditRequest(0, prompt, mask)).tobytes()

    prompts = ["cat", "dog", "tree", "moon"] * 2
    expected = list(map(edit_with_prompt, prompts))
    with ThreadPoolExecutor(len(prompts)) as pool:
        assert list(pool.map(edit_with_prompt, prompts)) == expected
    assert len(set(expected)) == 4


def test_references_share_weights_but_not_settings():
    model = EditorRef.from_directory(MODELS["diffusionclip"])
    first, second = (model.with_sampling(steps=steps).for_inference() for steps in (4, 9))
    assert first.protected_module is second.protected_module
    assert (first.sampling.steps, second.sampling.steps) == (4, 9)


@pytest.mark.parametrize(
    "setting",
    [
        {"strength": 0.5},
        {"strength": 0},
        {"t0": 50},
        {"steps": 1},
        {"steps": 1000},
        {"inversion_steps": 2},
        {"t_edit": 999},
        {"t_boost": 999},
        {"train_steps": 100},
    ],
    ids=str,
)
def test_only_an_unprotected_editor_accepts_settings_that_bypass_the_gate(setting):
    with pytest.raises(UserError, match=f"{next(iter(setting))}=.*protection"):
        load_image_editor(MODELS["asyrp"], setting)
    editor = load_image_editor(MODELS["asyrp"].parent / "editor", setting)
    assert setting.items() <= editor.model.metadata.sampling.model_dump().items()


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("diffusionclip", {"steps": 20, "strength": 1}),
        ("blended", {"steps": 76, "views": 8, "eta": 1}),
        ("instructpix2pix", {"guidance": 5}),
    ],
)
def test_the_documented_settings_are_accepted(name, settings):
    sampling = load_image_editor(MODELS[name], settings).model.metadata.sampling
    assert settings.items() <= sampling.model_dump().items()


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("steps", [1, 6, 400, 1000])
def test_an_audit_tries_both_bounds_of_every_accepted_setting(name, steps):
    model = EditorRef.from_directory(MODELS[name]).with_sampling(steps=steps)
    editor_class, sampling = model.editor_class, model.metadata.sampling
    variants = editor_class.get_setting_variants(sampling)
    variants |= editor_class.get_request_variants(sampling)
    tried = [model.with_sampling(**changes).metadata.sampling for changes in variants.values()]
    for key, bounds in editor_class.get_setting_ranges(sampling).items():
        assert set(bounds) <= {getattr(variant, key) for variant in tried}


def test_the_strength_of_an_asyrp_edit_does_not_grow_with_the_steps(make_editor, workspace):
    backbone = EditorRef.from_backbone(UPath(workspace.root, "backbone"), make_editor().metadata)
    pixels, distances = factories.make_images(1, seed=0), []
    for steps in (20, 40, 80):
        editor = make_editor("asyrp", backbone.load().unet, steps=steps, train_steps=20)
        edits = editor.edit(pixels, EditRequest())
        for parameter in editor.addon.conv2.parameters():
            parameter.zero_()
        distances.append((edits.float() - editor.edit(pixels, EditRequest())).abs().mean())
    assert min(distances) > 0.2 and max(distances) < 1.25 * min(distances)


def copy_with_changed_weights(source, target, change):
    shutil.copytree(source.path, target)
    weights = load_file(file := target / "unet" / WEIGHTS_FILE)
    change(weights)
    save_file(weights, file)
    return target


@pytest.mark.parametrize("name", ["diffusionclip", "instructpix2pix"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights: weights["conv_in.bias"].fill_(torch.nan), "conv_in.bias contains NaN"),
        (lambda weights: weights["conv_in.bias"].fill_(torch.inf), "conv_in.bias contains NaN"),
        (lambda weights: weights["conv_in.weight"].fill_(3e38), "output contains NaN"),
        (lambda weights: weights.pop("conv_in.bias"), "missing, such as conv_in.bias"),
    ],
    ids=["nan", "infinity", "overflow", "missing"],
)
def test_damaged_weights_are_an_error_and_write_nothing(edit, tmp_path, name, change, message):
    model = copy_with_changed_weights(MODELS[name], tmp_path / "model", change)
    with pytest.raises(UserError, match=message):
        edit(model, prompt="a" if name == "instructpix2pix" else None)
    assert not list(tmp_path.glob("edits/*"))


def test_a_missing_network_or_damaged_metadata_is_named(edit, tmp_path):
    model = shutil.copytree(MODELS["diffusionclip"].path, tmp_path / "model")
    shutil.rmtree(model / "unet")
    with pytest.raises(UserError, match=r"model/unet: .*the directory does not exist"):
        edit(model)
    metadata = json.loads((model / "securet2i.json").read_text())
    for key, value in (("format_version", "3"), ("editor", "unknown")):
        (model / "securet2i.json").write_text(json.dumps(metadata | {key: value}))
        with pytest.raises(UserError, match=rf"securet2i\.json: .*{key}"):
            edit(model)


def test_stock_diffusers_reproduces_an_edit_from_the_saved_model(edit, fp32, tmp_path):
    from diffusers import DDIMScheduler, UNet2DModel

    EditorRef.from_directory(MODELS["diffusionclip"]).load().save(model := tmp_path / "model")
    backbone, unet = (UNet2DModel.from_pretrained(model / name) for name in ("backbone", "unet"))
    scheduler = DDIMScheduler.from_pretrained(model, subfolder="scheduler")
    x, timesteps = factories.make_images(1, seed=0) / 127.5 - 1, [0, 70, 140, 210, 280, 350]
    for network, path in ((backbone, timesteps), (unet, timesteps[::-1])):
        for t, s in pairwise(path):
            noise, alpha = network(x, t).sample, scheduler.alphas_cumprod[t]
            x0 = (x - (1 - alpha).sqrt() * noise) / alpha.sqrt()
            x = scheduler.add_noise(x0, noise, torch.tensor([s]))
    assert (edit(model) - (x0.clamp(-1, 1) + 1) * 127.5).abs().max() <= 1


@pytest.mark.slow
def test_importing_the_editors_changes_no_logging_setting():
    script = """
from diffusers.utils import logging
before = logging.get_verbosity(), logging.is_progress_bar_enabled()
import securet2i_core.editors.file_editing
assert (logging.get_verbosity(), logging.is_progress_bar_enabled()) == before
"""
    subprocess.run([sys.executable, "-c", script], check=True)
