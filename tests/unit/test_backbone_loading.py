"""Finding, downloading and loading a backbone in each supported format."""

import json
import os
import shutil
from fnmatch import fnmatch

import factories
import pytest
import torch
from safetensors.torch import save_file

from securet2i_core.networks import download
from securet2i_core.networks.backbone import find_unet
from securet2i_core.networks.weights import hash_directory, load_unet
from securet2i_core.utils.errors import UserError

STEM = "diffusion_pytorch_model"


def save_backbone(directory, file_name):
    unet = factories.make_random_unet().half()
    unet.save_config(directory)
    save = save_file if file_name.endswith(".safetensors") else torch.save
    save(unet.state_dict(), directory / file_name)
    return unet.float()


@pytest.fixture
def fake_hub(tmp_path, monkeypatch):
    """Returns a repository directory and the snapshot directory that downloads are copied to."""
    repository, snapshot = tmp_path / "repository", tmp_path / "snapshot"

    def snapshot_download(name, allow_patterns, tqdm_class):
        for file in repository.rglob("*.*"):
            path = file.relative_to(repository)
            if any(fnmatch(str(path), pattern) for pattern in allow_patterns):
                (snapshot / path).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(file, snapshot / path)
        return str(snapshot)

    monkeypatch.setattr(download, "snapshot_download", snapshot_download)
    return repository, snapshot


@pytest.mark.parametrize("suffix", ["safetensors", "fp16.safetensors", "bin", "fp16.bin"])
def test_each_weight_format_is_downloaded_and_loaded_in_fp32(fake_hub, suffix):
    expected = save_backbone(fake_hub[0], f"{STEM}.{suffix}")
    unet = load_unet(find_unet("owner/model"))
    torch.testing.assert_close(unet.state_dict(), expected.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("component", "expected"),
    [
        ("vae", {f"vae/{STEM}.fp16.safetensors"}),
        (
            None,
            {f"vae/{STEM}.fp16.safetensors", f"unet/{STEM}.safetensors", "tokenizer/merges.txt"},
        ),
    ],
)
def test_only_one_format_of_the_required_components_is_downloaded(fake_hub, component, expected):
    repository, snapshot = fake_hub
    names = [f"unet/{STEM}.{suffix}" for suffix in ("safetensors", "bin", "non_ema.safetensors")]
    names += [f"vae/{STEM}.fp16.safetensors", f"vae/{STEM}.bin", f"unused/{STEM}.safetensors"]
    names += [f"{name}/config.json" for name in ("unet", "vae", "unused")]
    names += ["tokenizer/tokenizer_config.json", "tokenizer/merges.txt", "model.safetensors"]
    for name in names:
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        (repository / name).write_text("{}")
    index = dict.fromkeys(["_class_name", "unet", "vae", "tokenizer"])
    (repository / "model_index.json").write_text(json.dumps(index))
    download.fetch_weights("owner/model", component)
    files = [file for file in snapshot.rglob("*.*") if file.suffix != ".json"]
    assert {str(file.relative_to(snapshot)) for file in files} == expected


def test_pickled_code_in_a_bin_file_never_runs(tmp_path):
    class CreatesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    save_backbone(tmp_path, f"{STEM}.bin")
    before = hash_directory(tmp_path)
    torch.save({"weight": CreatesDirectory()}, tmp_path / f"{STEM}.bin")
    with pytest.raises(UserError, match="damaged weights"):
        load_unet(tmp_path)
    assert not (tmp_path / "executed").exists() and hash_directory(tmp_path) != before


def test_a_single_file_beside_its_config_is_a_backbone(tmp_path):
    expected = save_backbone(tmp_path, "x.safetensors")
    unet = load_unet(find_unet(str(tmp_path / "x.safetensors")))
    assert torch.equal(unet.conv_in.weight, expected.conv_in.weight)
    (tmp_path / "config.json").unlink()
    with pytest.raises(UserError, match=r"x\.safetensors: .*config\.json"):
        find_unet(str(tmp_path / "x.safetensors"))


def test_a_missing_file_or_damaged_config_is_named_without_asking_the_hub(fake_hub, tmp_path):
    with pytest.raises(UserError, match=r"x\.safetensors: no such file"):
        find_unet("x.safetensors")
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(UserError, match=r"config\.json: damaged"):
        find_unet(str(tmp_path))
