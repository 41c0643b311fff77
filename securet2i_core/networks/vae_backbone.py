"""Finding, loading and saving an `AutoencoderKL`: alone, in a pipeline, or in a single file."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from diffusers import AutoencoderKL
from diffusers.utils import logging as diffusers_logging
from huggingface_hub import hf_hub_download
from upath import UPath

from securet2i_core.networks.download import fetch_weights, read_json
from securet2i_core.networks.kernels.banded_resnet import use_banded_resnets
from securet2i_core.networks.kernels.winograd import use_winograd
from securet2i_core.networks.vae_single_file import is_vae_file, load_vae_file
from securet2i_core.networks.weights import (
    hash_directory,
    load_model,
    require_finite,
    save_tensors,
    silence_logging,
)
from securet2i_core.utils import storage
from securet2i_core.utils.device import get_device, get_memory_format
from securet2i_core.utils.errors import UserError

PIPELINE_INDEX = "model_index.json"
VAE_DIRECTORY = "vae"
SUPPORTED = (
    "supported are a diffusers AutoencoderKL, a pipeline that has one, and the UNet2DModel of a "
    "pixel editor"
)
COMPONENTS_BEHIND_THE_ENCODER = (
    *("vae", "unet", "transformer", "scheduler", "safety_checker", "feature_extractor"),
    *(
        f"{name}{suffix}"
        for name in ("text_encoder", "tokenizer")
        for suffix in ("", "_2", "_3", "_4")
    ),
)
"""A pipeline with any other component, such as a ControlNet, may read the image's pixels."""
VISION_LANGUAGE_MARKERS = ("VL", "Llava", "Mistral3", "Vision")


@dataclass(frozen=True)
class VaeBackbone:
    """A VAE on the CPU, and the local pipeline directory that it came from, if any."""

    vae: AutoencoderKL
    pipeline_directory: Path | None

    @classmethod
    def load(cls, name: str) -> VaeBackbone:
        """Load a hub id, a directory or a `.safetensors` file, downloading only what it needs."""
        path = storage.resolve_path(name)
        if path.is_file():
            return cls(_check_vae(name, load_vae_file(path)), None)
        if index := _read_json(name, PIPELINE_INDEX):
            _check_pipeline(name, index)
        directory = fetch_weights(name)
        return cls(_check_vae(name, load_vae(directory)), directory if index else None)

    def get_usual_resolution(self) -> int:
        """Return the short side, in pixels, that the backbone was trained for."""
        config = self.vae.config
        factor = 2 ** (len(config.block_out_channels) - 1)
        if self.pipeline_directory and (self.pipeline_directory / "unet").is_dir():
            unet_config = _read_json(str(self.pipeline_directory), "unet/config.json")
            if isinstance(side := unet_config.get("sample_size"), int):
                return side * factor
        # Stable Diffusion's own VAE states the size of its training crops, 256.
        return max(config.sample_size, 512) if factor == 8 else int(config.sample_size)


@dataclass(frozen=True)
class StoredVae:
    """A model directory that every worker can read, identified by the content of its VAE."""

    directory: UPath
    content_key: str

    @classmethod
    def from_directory(cls, directory: UPath) -> StoredVae:
        return cls(directory, hash_directory(storage.fetch_directory(directory / VAE_DIRECTORY)))

    def load(self) -> AutoencoderKL:
        """Return a new instance, on the CPU."""
        return load_vae(storage.fetch_directory(self.directory / VAE_DIRECTORY))


def is_vae_backbone(name: str) -> bool:
    """Return whether `name` holds an autoencoder of any class. Reads only configs and headers."""
    path = storage.resolve_path(name)
    if path.is_file():
        return is_vae_file(path)
    return "vae" in _read_json(name, PIPELINE_INDEX) or any(
        "Autoencoder" in str(_read_json(name, file).get("_class_name"))
        for file in ("config.json", f"{VAE_DIRECTORY}/config.json")
    )


def load_vae(directory: Path) -> AutoencoderKL:
    """Load onto the CPU, in fp32, from a directory with the VAE in it or in `vae/`."""
    if (directory / VAE_DIRECTORY).is_dir():
        directory /= VAE_DIRECTORY
    class_name = _read_json(str(directory), "config.json").get("_class_name", "AutoencoderKL")
    if class_name != "AutoencoderKL":
        raise UserError(f"backbone: {directory} holds an {class_name}; {SUPPORTED}")
    return load_model(AutoencoderKL, directory).eval().requires_grad_(False)


def prepare_for_inference(vae: AutoencoderKL, runs_hooks: bool = False) -> AutoencoderKL:
    """Move `vae` in place to the compute device, with the fastest kernels and memory format.

    Its weights must not change once it has run. With `runs_hooks`, every layer's forward hooks
    still run, which is slower."""
    use_winograd(vae.to(get_device(), memory_format=get_memory_format()))
    if not runs_hooks:
        for levels in (vae.encoder.down_blocks[:-1], vae.decoder.up_blocks[1:]):
            use_banded_resnets(levels)
    return vae


def save_vae(vae: AutoencoderKL, model_directory: Path) -> None:
    """Write `vae/` in `model_directory`, without the path that it was loaded from."""
    vae.register_to_config(_name_or_path="")
    with silence_logging(diffusers_logging):
        vae.save_config(model_directory / VAE_DIRECTORY)
    file = model_directory / VAE_DIRECTORY / "diffusion_pytorch_model.safetensors"
    save_tensors(vae.state_dict(), file)


def copy_other_components(source: Path, target: Path) -> None:
    """Copy a pipeline's index and every component but the VAE, so no stock VAE comes along.

    Of weights that are stored several times, one copy is taken, under the default name."""
    index = _read_json(str(source), PIPELINE_INDEX) | {"_name_or_path": ""}
    (target / PIPELINE_INDEX).write_text(json.dumps(index, indent=2))
    for name in _list_components(index).keys() - {VAE_DIRECTORY}:
        (target / name).mkdir()
        files = [file for file in (source / name).iterdir() if file.is_file()]
        for file in sorted(files, key=lambda f: (f.suffix == ".bin", ".fp16." in f.name)):
            copy = target / name / file.name.replace(".fp16.", ".")
            is_redundant = file.suffix == ".bin" and any(copy.parent.glob("*.safetensors"))
            if file.name == "config.json":
                config = json.loads(file.read_bytes())
                config.pop("_name_or_path", None)
                copy.write_text(json.dumps(config, indent=2))
            elif not (is_redundant or copy.exists()):
                shutil.copyfile(file, copy)


def _read_json(name: str, file: str) -> dict[str, Any]:
    """Return a config of a directory or a hub repository, or an empty dict if it has none."""
    path = storage.resolve_path(name)
    if path.exists() or name.startswith(("/", ".", "~")):
        has_file = path.is_dir() and (path / file).is_file()
        return read_json(storage.fetch_directory(path) / file) if has_file else {}
    try:
        local_file = hf_hub_download(name, file)
    except Exception:  # Whatever the cause, `fetch_weights` reports it if it matters.
        return {}
    return read_json(Path(local_file))


def _list_components(index: dict[str, Any]) -> dict[str, str]:
    """Return the class name of each component that a pipeline has."""
    return {key: value[1] for key, value in index.items() if isinstance(value, list) and value[1]}


def _check_pipeline(name: str, index: dict[str, Any]) -> None:
    for component, class_name in _list_components(index).items():
        sees_images = any(marker in class_name for marker in VISION_LANGUAGE_MARKERS)
        if sees_images or component not in COMPONENTS_BEHIND_THE_ENCODER:
            raise UserError(
                f"backbone: {name} has the component {component} ({class_name}), which can pass an "
                "image to the denoiser without the VAE's encoder, so it cannot be protected. "
                "Remove the component, or protect the VAE alone for pipelines without it"
            )


def _check_vae(name: str, vae: AutoencoderKL) -> AutoencoderKL:
    require_finite(vae.state_dict(), name)
    if not all(layer.to_q.weight.any() for layer in vae.encoder.mid_block.attentions if layer):
        raise UserError(
            f"backbone: {name} is already protected, and protecting it again would drop its list; "
            "use `update` on its run, or start from the run's editor/"
        )
    return vae
