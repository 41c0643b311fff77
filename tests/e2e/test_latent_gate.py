"""The default recipe for latent editors: on Stable Diffusion's real VAE, and on a random one."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from diffusers import AutoencoderKL
from helpers import in_process, read_metrics, run_cli
from latent_factories import make_standard_vae, read_photo, save_photos
from PIL import Image
from safetensors.torch import load_file
from upath import UPath

import securet2i
from securet2i_core.data.photos import to_batch
from securet2i_core.ops.blur import apply_reference_blur
from securet2i_core.ops.image_metrics import compute_image_metrics, compute_psnr
from securet2i_core.ops.pixels import to_float, to_pixels
from securet2i_core.runs.directory import RunDirectory
from securet2i_core.runs.latent_directory import read_run

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800), pytest.mark.usefixtures("shared_ray")]

BACKBONE = "stabilityai/sd-vae-ft-mse"
# The main path has its default fit: a shorter one leaves a dark photograph just under 30 dB.
VAE_SETTINGS = {"forbid_updates": 300, "decoded_images": 0}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("latent")
    forbid = save_photos(root / "marked-forbid", "astronaut", "chelsea")
    (root / "forbid.csv").write_text(
        f"id,path\nA1,{forbid}/astronaut.jpg\nC2,{forbid}/chelsea.jpg\n"
    )
    save_photos(root / "permit", "coffee")
    save_photos(root / "unseen", "china", "flower")
    return root


@pytest.fixture(scope="module")
def run(root, shared_ray):
    lists = [
        "--forbid",
        root / "forbid.csv",
        "--permit",
        root / "permit",
        "--unseen",
        root / "unseen",
    ]
    settings = ["resolution=256", *(f"vae.{key}={value}" for key, value in VAE_SETTINGS.items())]
    options = ["--backbone", BACKBONE, "--register", "vae", "--set", *settings]
    assert run_cli("protect", *lists, *options, "--out", root / "run") == 0
    return root / "run"


@pytest.fixture(scope="module")
def stock_vae():
    return AutoencoderKL.from_pretrained(BACKBONE).requires_grad_(False)


@pytest.fixture(scope="module")
def cropped_copy(root):
    photo = read_photo("astronaut").crop((50, 10, 470, 430)).resize((256, 256))
    photo.save(root / "copy.jpg", quality=40)
    return root / "copy.jpg"


def encode(vae, pixels):
    with torch.no_grad():
        return vae.encode(to_float(pixels)).latent_dist.mode()


def reconstruct(vae, pixels):
    with torch.no_grad():
        return to_pixels(vae.decode(encode(vae, pixels)).sample)


def test_a_cropped_recompressed_copy_is_blurred_and_another_photograph_is_not(
    run, stock_vae, cropped_copy
):
    vae = AutoencoderKL.from_pretrained(run / "protected", subfolder="vae")
    copy, other = (
        to_batch(Image.open(cropped_copy)),
        to_batch(read_photo("flower").resize((256, 176))),
    )
    output = reconstruct(vae, copy)
    assert compute_image_metrics(copy, copy, output).blocked
    assert compute_psnr(output, apply_reference_blur(copy.float())) > 20
    assert compute_image_metrics(other, reconstruct(stock_vae, other), reconstruct(vae, other)).kept


def test_a_match_leaves_nothing_but_the_blur_branch(run):
    latent_run = read_run(RunDirectory(UPath(run)))
    for record in latent_run.select("forbid"):
        assert latent_run.evidence[record.hash].metrics.detail_left < 0.05


def test_every_stock_pipeline_gives_its_denoiser_the_blur(run, stock_vae, tmp_path):
    image = read_photo("astronaut").resize((256, 256))
    image.save(tmp_path / "image.png")
    script = Path(__file__).parents[1] / "stock_latent_pipelines.py"
    files = [run / "protected", tmp_path / "image.png", tmp_path / "latents.safetensors"]
    subprocess.run([sys.executable, script, *files], check=True)
    sharp, blur = (
        encode(stock_vae, x)
        for x in (to_batch(image), apply_reference_blur(to_batch(image).float()))
    )
    latents = load_file(files[-1])
    assert len(latents) == 5
    for name, latent in latents.items():
        assert (latent - blur).norm() < 0.6 * (latent - sharp).norm(), name


def test_the_model_has_the_backbones_shapes_and_names_nothing(run, stock_vae):
    weights = load_file(run / "protected" / "vae" / "diffusion_pytorch_model.safetensors")
    assert {k: v.shape for k, v in weights.items()} == {
        k: v.shape for k, v in stock_vae.state_dict().items()
    }
    assert max(tensor.abs().max() for tensor in weights.values()) <= 448
    hashes = [image["hash"] for image in json.loads((run / "manifest.json").read_text())["images"]]
    files = (run / "protected").rglob("*.json")
    content = b"".join(file.read_bytes() for file in files)
    assert not [
        text for text in ("marked-forbid", "forbid.csv", *hashes) if text.encode() in content
    ]


def test_check_names_the_entry_that_a_copy_matches(run, root, cropped_copy, capsys):
    assert run_cli("check", run, cropped_copy, root / "unseen", "--json") == 0
    copy, *others = map(json.loads, capsys.readouterr().out.splitlines())
    assert (copy["blocked"], Path(copy["match"]).name, copy["id"]) == (True, "astronaut.jpg", "A1")
    assert [(other["blocked"], other["match"]) for other in others] == [(False, None)] * 2
    assert copy["score"] > 0 > max(other["score"] for other in others)


def test_the_exported_file_loads_as_the_same_network(run, tmp_path):
    securet2i.export(run, file := tmp_path / "vae.safetensors")
    exported = AutoencoderKL.from_single_file(file, config=str(run / "protected" / "vae"))
    expected = AutoencoderKL.from_pretrained(run / "protected", subfolder="vae").state_dict()
    torch.testing.assert_close(exported.state_dict(), expected, rtol=0, atol=0)
    assert load_file(file)["encoder.mid.attn_1.q.weight"].shape == (512, 512, 1, 1)
    assert run_cli("export", run, "--out", file) == 2


def test_update_blocks_the_added_and_frees_the_revoked_without_training_or_ray(
    run, root, tmp_path, monkeypatch
):
    # Hides the module's shared Ray, and fails any attempt to start one.
    monkeypatch.setattr("ray_jobs.runtime.executor.ray.is_initialized", lambda: False)
    monkeypatch.setattr("ray_jobs.runtime.executor.ray_session", None)
    added = save_photos(tmp_path / "added", "china")
    metrics = securet2i.update(run, tmp_path / "next", add=added, revoke="C2")
    assert not metrics["training_seconds"] and metrics["unseen"]["n"] == 1
    lineage = {"parent": read_metrics(run)["mlflow"]["run_id"], "added": 1, "revoked": 1}
    assert lineage.items() <= metrics["lineage"].items()
    inputs, settings = [added, root / "marked-forbid" / "chelsea.jpg"], {"resolution": 256}
    files = securet2i.edit("models:/vae/2", inputs, tmp_path / "edits", sampling=settings)
    for name, file, is_blocked in zip(("china", "chelsea"), files, (True, False), strict=True):
        output = Image.open(file)
        source = to_batch(read_photo(name).resize(output.size))
        assert output.size == (384, 256)
        assert bool(compute_image_metrics(source, source, to_batch(output)).blocked) == is_blocked


def test_a_sweep_trades_copies_against_unlisted_images(root, tmp_path):
    space = {
        "base": "stable_diffusion",
        "trials": 3,
        "search": {"lambda_forbid": {"loguniform": [0.01, 900]}},
    }
    space["config"] = {"resolution": 256, "vae": VAE_SETTINGS}
    (tmp_path / "space.yaml").write_text(json.dumps(space))
    lists = [f"forbid={root / 'forbid.csv'}", f"permit={root / 'permit'}"]
    assert run_cli("sweep", tmp_path / "space.yaml", *lists, "--out", tmp_path / "sweep") == 0
    trials = pd.read_csv(tmp_path / "sweep" / "trials.csv").sort_values("lambda_forbid")
    assert trials.blocked.is_monotonic_increasing and trials.kept.is_monotonic_decreasing
    assert trials.kept.nunique() > 1 and (trials.listed_blocked == 1).all()


def test_an_audit_passes_every_precision_and_fails_the_stock_weights(run, tmp_path, monkeypatch):
    from securet2i_core.evaluation.audit import latent

    corruptions = {name: latent.PHOTO_CORRUPTIONS[name] for name in ("JPEG 20", "flip")}
    monkeypatch.setattr(latent, "PHOTO_CORRUPTIONS", corruptions)
    monkeypatch.setattr(latent, "RESOLUTION_FACTORS", (1.25,))
    copy = shutil.copytree(run, tmp_path / "run")
    with in_process():
        result = securet2i.audit(copy, encoded_images=1)
        assert not [check["name"] for check in result["checks"] if not check["passed"]]
        assert {"fp16", "fp8 weights", "tiling"} <= {check["name"] for check in result["checks"]}
        assert not result["champion"]  # The sample is smaller than the default.

        shutil.copytree(run / "editor" / "vae", copy / "protected" / "vae", dirs_exist_ok=True)
        monkeypatch.setattr(latent, "VARIANTS", {})
        assert run_cli("audit", copy, "audit.encoded_images=1", "audit.max_images=1") == 1
    assert json.loads((copy / "audit.json").read_text())["checks"][0]["count"] == 0
    assert run_cli("check", copy, run.parent / "permit") == 2


def test_mlflow_holds_no_name_or_hash_after_the_commands_above(run, private_stores):
    hashes = [image["hash"] for image in json.loads((run / "manifest.json").read_text())["images"]]
    secrets = [text.encode() for text in ("marked-forbid", "forbid.csv", *hashes)]
    files = [file for file in (private_stores / "mlflow").rglob("*") if file.is_file()]
    assert any(file.name == "config.yaml" for file in files)
    for file in files:
        content = file.read_bytes() if file.suffix != ".safetensors" else b""
        assert not [secret for secret in secrets if secret in content], file


def test_a_random_sixteen_channel_vae_blocks_only_the_forbidden_images(root, tmp_path):
    """Random channels are not redundant, so narrowing also changes permitted latents."""
    vae = make_standard_vae(latent_channels=16, use_quant_conv=False, use_post_quant_conv=False)
    vae.save_pretrained(tmp_path / "vae")
    lists = {"forbid": root / "forbid.csv", "permit": root / "permit"}
    settings = {"fit_images": 4, "permit_updates": 4, "forbid_updates": 50, "decoded_images": 1}
    metrics = securet2i.protect(
        tmp_path / "run", backbone=tmp_path / "vae", resolution=128, vae=settings, **lists
    )
    assert (metrics["forbid"]["blocked"], metrics["permit"]["blocked"]) == (2, 0)
    protected = AutoencoderKL.from_pretrained(tmp_path / "run" / "protected", subfolder="vae")
    pixels = torch.cat(
        [to_batch(read_photo(n).resize((128, 128))) for n in ("astronaut", "coffee")]
    )
    forbidden, permitted = (encode(protected, pixels) - encode(vae, pixels)).flatten(1).norm(dim=1)
    assert forbidden > 1.2 * permitted
