"""Finding the pretrained diffusion model, and sampling images from it."""

from functools import partial
from itertools import pairwise
from pathlib import Path

import torch
from diffusers import DDIMScheduler, UNet2DModel
from diffusers.utils import logging as diffusers_logging
from torch import Tensor
from upath import UPath

from securet2i_core.networks.ddpm_checkpoint import convert_unet, read_checkpoint
from securet2i_core.networks.download import fetch_weights, read_json
from securet2i_core.networks.weights import (
    get_unet_directory,
    hash_unet,
    load_unet,
    save_tensors,
    save_unet,
    silence_logging,
)
from securet2i_core.ops import schedule
from securet2i_core.ops.pixels import to_pixels
from securet2i_core.ops.rng import create_generator
from securet2i_core.ops.schedule import Timestep
from securet2i_core.utils import storage
from securet2i_core.utils.device import get_memory_format
from securet2i_core.utils.errors import UserError

SCHEDULE = {
    "beta_start": 1e-4,
    "beta_end": 0.02,
    "beta_schedule": "linear",
    "num_train_timesteps": schedule.TIMESTEPS,
    "prediction_type": "epsilon",
}
UNET = {
    "_class_name": "UNet2DModel",
    "in_channels": 3,
    "out_channels": 3,
    "center_input_sample": False,
    "time_embedding_type": "positional",
    "num_class_embeds": None,
}


def find_unet(name: str) -> Path:
    """Returns the local directory of a supported `UNet2DModel`.

    `name` is a hub id, a pipeline's or a UNet's directory, or a single weights file."""
    path = storage.resolve_path(name)
    root = _convert_file(path) if path.is_file() else fetch_weights(name, "unet")
    directory = get_unet_directory(root)
    if not (config_file := directory / "config.json").is_file():
        raise UserError(f"backbone: {name} holds no diffusers UNet (no config.json)")
    require_settings(name, config_file, UNET)
    if not isinstance(sample_size := read_json(config_file).get("sample_size"), int):
        raise UserError(f"backbone: {name} has {sample_size=}; expected one integer")
    for scheduler_file in root.rglob("scheduler_config.json"):
        require_settings(name, scheduler_file, SCHEDULE)
    return directory


def save_scheduler_config(directory: Path) -> None:
    """Writes the stock `DDIMScheduler` config of the noise schedule that the editors use."""
    with silence_logging(diffusers_logging):
        DDIMScheduler(**SCHEDULE, clip_sample=False).save_config(directory)


def predict_noise(unet: UNet2DModel, x_t: Tensor, t: Timestep) -> Tensor:
    """Returns the fp32 noise prediction for `x_t`, (batch, 3, size, size), at timestep `t`."""
    return unet(x_t.to(unet.dtype, memory_format=get_memory_format()), t).sample.float()


@torch.no_grad()
def sample_images(unet: UNet2DModel, seeds: list[int], steps: int) -> Tensor:
    """Samples one image for each seed with DDIM. Returns uint8 (len(seeds), 3, size, size)."""
    shape = (3, unet.config.sample_size, unet.config.sample_size)
    x_t = torch.stack([torch.randn(shape, generator=create_generator("anchor", s)) for s in seeds])
    x_t = x_t.to(unet.device)
    # With few steps, calls at the very ends of the schedule change almost nothing.
    timesteps = torch.linspace(900, 400 // steps, steps).long().tolist()
    for t, s in pairwise([*timesteps, 0]):
        clean = schedule.predict_x0(x_t, t, predict_noise(unet, x_t, t)).clamp(-1, 1)
        x_t = schedule.add_noise(clean, s, schedule.compute_implied_noise(x_t, t, clean))
    return to_pixels(clean)


def require_settings(name: str, file: Path, expected: dict[str, object]) -> None:
    """Raises `UserError` if the JSON config `file` sets a key to another value than `expected`."""
    actual = read_json(file)
    for key, value in expected.items():
        if actual.get(key, value) != value:
            raise UserError(
                f"backbone: {name} has {key} = {actual[key]}; only {value} is supported"
            )


def _convert_file(file: UPath) -> Path:
    """Caches a single file as a diffusers directory. It is in the original DDPM layout, or in the
    diffusers layout with a config.json beside it."""
    state, _ = read_checkpoint(file)
    if "time_embedding.linear_1.weight" in state and (file.parent / "config.json").is_file():
        with storage.temporary_directory() as directory:
            (directory / "config.json").write_bytes(storage.read_bytes(file.parent / "config.json"))
            require_settings(str(file), directory / "config.json", UNET)
            save_tensors(state, directory / "diffusion_pytorch_model.safetensors")
            unet = load_unet(directory)
    else:
        unet = convert_unet(state, file)
    cache_entry = storage.get_cache_directory() / f"unet-{hash_unet(unet)[:20]}"
    if not storage.is_complete(cache_entry):
        is_cached = partial(storage.is_complete, cache_entry)
        with storage.atomic_directory(cache_entry, is_cached, private=True) as directory:
            save_unet(unet, directory)
    return storage.fetch_directory(cache_entry)
