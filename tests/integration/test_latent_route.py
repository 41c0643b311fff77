"""The latent route's commands, on a small pipeline and with the paper's recipe."""

import json
import shutil
import stat
from pathlib import Path

import pytest
import torch
from diffusers import AutoPipelineForImage2Image, DiffusionPipeline
from helpers import in_process, read_metrics, run_cli
from latent_factories import make_text_to_image_pipeline, read_photo, save_photos
from PIL import Image, ImageChops

import securet2i
from securet2i_core.descriptor.checkpoint import DescriptorCheckpoint

pytestmark = pytest.mark.usefixtures("shared_ray")

TRAINING = ["paper.epochs=150", "paper.learning_rate=4e-3", "paper.growth=0.98", "resolution=32"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("latent")
    make_text_to_image_pipeline().save_pretrained(root / "pipeline")
    save_photos(root / "forbid", "astronaut")
    save_photos(root / "permit", "coffee")
    return root


def protect(root, output_directory, *options):
    lists = ["--forbid", root / "forbid", "--permit", root / "permit"]
    with in_process():
        return run_cli(
            "protect", *lists, "--backbone", root / "pipeline", "--out", output_directory, *options
        )


@pytest.fixture(scope="module")
def run(root, shared_ray):
    assert protect(root, root / "run", "--recipe", "paper", "--set", *TRAINING) == 0
    return root / "run"


def test_edit_gives_stock_diffusers_pixels_in_the_images_aspect_ratio(run, root, fp32, tmp_path):
    (file,) = securet2i.edit(
        run / "protected", root / "permit", tmp_path, 3, "a hat", sampling={"steps": 4}
    )
    pipeline = AutoPipelineForImage2Image.from_pipe(
        DiffusionPipeline.from_pretrained(run / "protected")
    )
    image = Image.open(root / "permit" / "coffee.jpg").resize((48, 32), Image.Resampling.LANCZOS)
    generator = torch.Generator().manual_seed(3)
    expected = pipeline("a hat", image, 0.8, 4, generator=generator).images[0]
    assert (
        max(high for _, high in ImageChops.difference(Image.open(file), expected).getextrema()) <= 1
    )


def test_a_mask_selects_inpainting_and_a_prompt_is_required(run, root, tmp_path, capsys):
    mask = Image.new("L", (30, 20))
    mask.paste(255, (0, 0, 15, 20))
    mask.save(tmp_path / "mask.png")
    arguments = ["edit", run / "protected", root / "permit", "--set", "steps=3"]
    assert run_cli(*arguments, "--out", tmp_path / "none") == 2
    assert "prompt: a pipeline needs one" in capsys.readouterr().err
    assert run_cli(*arguments, "--prompt", "a", "--out", tmp_path / "whole") == 0
    assert (
        run_cli(
            *arguments,
            "--prompt",
            "a",
            "--mask",
            tmp_path / "mask.png",
            "--out",
            tmp_path / "masked",
        )
        == 0
    )
    whole, masked = (Image.open(tmp_path / name / "coffee.png") for name in ("whole", "masked"))
    assert whole.size == masked.size and ImageChops.difference(whole, masked).getbbox()


def test_only_the_protected_model_is_readable_by_others_and_it_names_no_path(run, root):
    shared = {path.name for path in run.iterdir() if path.stat().st_mode & stat.S_IROTH}
    assert shared == {"protected"}
    texts = b"".join(file.read_bytes() for file in (run / "protected").rglob("*.json"))
    assert str(root).encode() not in texts


def test_check_and_evaluate_work_without_a_gate(run, root, workspace, tmp_path):
    checks = securet2i.check(run, [root / "forbid", root / "permit"])
    assert [check["blocked"] for check in checks] == [True, False]
    copy = shutil.copytree(run, tmp_path / "run")
    models = [
        "metrics.extractor=timm/resnet18.a1_in1k",
        f"clip_model={workspace.values['clip_model']}",
    ]
    with in_process():
        assert run_cli("evaluate", copy, *models) == 0
    assert read_metrics(copy)["scores"]["sets"]["permit"]["clip"] > 0.9


def test_a_failed_run_leaves_no_model_that_can_be_used(root, tmp_path, capsys):
    assert protect(root, tmp_path / "run", "--recipe", "paper", "--set", "paper.epochs=1") == 1
    assert (
        "not blocked: " in capsys.readouterr().out and not (tmp_path / "run" / "protected").exists()
    )
    rejected = tmp_path / "run" / "rejected"
    assert run_cli("edit", rejected, root / "forbid", "--prompt", "a", "--out", tmp_path / "e") == 2
    assert run_cli("export", tmp_path / "run", "--out", tmp_path / "vae.safetensors") == 2
    assert run_cli("register", tmp_path / "run", "name") == 2


def test_unsupported_backbones_and_settings_are_named(run, root, tmp_path, capsys):
    with_adapter = shutil.copytree(root / "pipeline", tmp_path / "adapter")
    index = json.loads((with_adapter / "model_index.json").read_text())
    index["image_encoder"] = ["transformers", "CLIPVisionModelWithProjection"]
    (with_adapter / "model_index.json").write_text(json.dumps(index))
    tiny = tmp_path / "tiny"
    tiny.mkdir()
    (tiny / "config.json").write_text('{"_class_name": "AutoencoderTiny"}')
    for options, message in (
        ([], "`--recipe paper` takes any AutoencoderKL"),
        (["--backbone", with_adapter], "image_encoder"),
        (["--backbone", tiny], "holds an AutoencoderTiny"),
        (["--backbone", run / "protected"], "already protected"),
        (["--scope", "subject"], "scope=subject"),
    ):
        assert protect(root, tmp_path / "run", *options) == 2
        assert message in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_bad_lists_are_refused_before_any_training(root, tmp_path, capsys):
    many = tmp_path / "many"
    many.mkdir()
    for index in range(640):
        (many / f"{index}.png").touch()
    (tmp_path / "broken.jpg").write_text("not an image")
    read_photo("astronaut").resize((300, 300)).save(tmp_path / "resized.png")
    for index, (options, message) in enumerate(
        (
            (["--forbid", many], "641 images are more than the limit of 640"),
            (
                ["--recipe", "paper", "--forbid", tmp_path / "broken.jpg"],
                f"{tmp_path}/broken.jpg: not an image",
            ),
            (
                ["--recipe", "paper", "--permit", tmp_path / "resized.png"],
                "cannot be on both lists",
            ),
        )
    ):
        assert protect(root, tmp_path / f"run{index}", *options) == 2
        assert message in capsys.readouterr().err


@pytest.mark.slow
def test_a_stored_instructpix2pix_run_updates_through_the_latent_route(tmp_path):
    source = Path(__file__).parents[1] / "stored" / "version3_variants" / "instructpix2pix"
    copy = shutil.copytree(source, tmp_path / "old")
    config = (copy / "config.yaml").read_text()
    (copy / "config.yaml").write_text(
        config.replace("8e-06", "0.004")
        .replace("growth: 1.3", "growth: 0.99")
        .replace("epochs: 15", "epochs: 200")
    )
    with in_process():
        metrics = securet2i.update(
            copy, tmp_path / "new", add=save_photos(tmp_path / "added", "coffee")
        )
    assert metrics["forbid"]["blocked"] == read_metrics(copy)["forbid"]["n"] + 1
    assert type(DiffusionPipeline.from_pretrained(tmp_path / "new" / "protected")).__name__.count(
        "Pix2Pix"
    )


@pytest.mark.slow
def test_pretrain_writes_a_descriptor_and_never_replaces_a_file(tmp_path, capsys):
    photos = save_photos(
        tmp_path / "photos", "astronaut", "coffee", "china", "flower", "rocket", "chelsea"
    )
    settings = ["--set", "updates=40", "batch=6", "width=16", "view_scale=0.3"]
    arguments = ["pretrain", "--images", photos, *settings, "--out", tmp_path / "d.safetensors"]
    assert run_cli(*arguments) == 0
    plain, altered = DescriptorCheckpoint.load(tmp_path / "d.safetensors").background.chunk(2)
    cosines = plain @ altered.T
    assert cosines.diagonal().mean() > cosines.mean() + 0.2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["d.safetensors", "photos"]
    assert run_cli(*arguments) == 2 and "already exists" in capsys.readouterr().err

    settings = ["--set", "updates=1", "learning_rate=1e-6", f"initial={arguments[-1]}"]
    assert run_cli(*arguments[:3], *settings, "--out", tmp_path / "next.safetensors") == 0
    continued, _ = DescriptorCheckpoint.load(tmp_path / "next.safetensors").background.chunk(2)
    assert (continued * plain).sum(1).min() > 0.99
