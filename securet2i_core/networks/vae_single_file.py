"""A VAE as one file in the original layout, which ComfyUI and AUTOMATIC1111 read."""

import json
import re
from pathlib import Path

from diffusers import AutoencoderKL
from diffusers.loaders.single_file_utils import convert_ldm_vae_checkpoint
from safetensors import SafetensorError, safe_open
from torch import Tensor
from upath import UPath

from securet2i_core.networks.vae_topology import STANDARD_ENCODER
from securet2i_core.networks.weights import translate_read_errors
from securet2i_core.utils import storage
from securet2i_core.utils.errors import UserError
from securet2i_core.utils.progress import print_message

FIRST_KEY = "encoder.conv_in.weight"
PREFIXES = ("", "first_stage_model.", "vae.")
"""A VAE's own file has none, and a full checkpoint one of the others."""
FAMILY_SETTINGS = {
    "Stable Diffusion 1.x": {"scaling_factor": 0.18215, "sample_size": 512},
    "SDXL": {"scaling_factor": 0.13025, "sample_size": 1024},
    "SD3": {"scaling_factor": 1.5305, "shift_factor": 0.0609, "sample_size": 1024},
    "FLUX.1": {"scaling_factor": 0.3611, "shift_factor": 0.1159, "sample_size": 1024},
}
ORIGINAL_NAMES = (
    (r"down_blocks\.(\d)\.resnets", r"down.\1.block"),
    (r"up_blocks\.(\d)\.resnets", r"up.\1.block"),
    (r"(down|up)_blocks\.(\d)\.\w+samplers\.0", r"\1.\2.\1sample"),
    (r"mid_block\.resnets\.0", "mid.block_1"),
    (r"mid_block\.resnets\.1", "mid.block_2"),
    (r"mid_block\.attentions\.0", "mid.attn_1"),
    (r"group_norm", "norm"),
    (r"to_out\.0", "proj_out"),
    (r"to_([qkv])", r"\1"),
    (r"conv_shortcut", "nin_shortcut"),
    (r"conv_norm_out", "norm_out"),
)
LEGACY_ATTENTION_NAMES = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}


def is_vae_file(file: UPath) -> bool:
    """Return whether a file is a safetensors file with a VAE's encoder in it."""
    try:
        with safe_open(_get_local_path(file), "pt") as checkpoint:
            return _find_prefix(checkpoint.keys()) is not None
    except SafetensorError:
        return False


def load_vae_file(file: UPath) -> AutoencoderKL:
    """Load a standard VAE in either layout, from its own file or from a full checkpoint."""
    local_file = _get_local_path(file)
    with translate_read_errors(local_file), safe_open(local_file, "pt") as checkpoint:
        keys = checkpoint.keys()
        if (prefix := _find_prefix(keys)) is None:
            raise UserError(f"backbone: {file} holds no VAE: it has no tensor {FIRST_KEY}")
        tensors = {
            key.removeprefix(prefix): checkpoint.get_tensor(key).float()
            for key in keys
            if re.match(rf"{re.escape(prefix)}(encoder|decoder|(post_)?quant_conv)\.", key)
        }
    try:
        vae = _create_vae(file, tensors, keys)
        if "encoder.norm_out.weight" in tensors:
            tensors = convert_ldm_vae_checkpoint(tensors, vae.config)
        renamed = {
            ".".join(LEGACY_ATTENTION_NAMES.get(part, part) for part in key.split(".")): tensor
            for key, tensor in tensors.items()
        }
        vae.load_state_dict({key: tensor for key, tensor in renamed.items() if tensor is not None})
    except (KeyError, RuntimeError) as error:
        raise UserError(
            f"backbone: {file} is incomplete, or not the VAE of {', '.join(FAMILY_SETTINGS)}; "
            f"give its diffusers directory. Cause: {error!s:.200}"
        ) from None
    return vae.eval().requires_grad_(False)


def convert_to_original_layout(vae: AutoencoderKL) -> dict[str, Tensor]:
    """Return the VAE's tensors under the original names, with 1x1 kernels in the attention."""
    last_level, tensors = len(vae.config.block_out_channels) - 1, {}
    for key, tensor in vae.state_dict().items():
        key = re.sub(r"(?<=up_blocks\.)\d", lambda level: str(last_level - int(level[0])), key)
        for pattern, replacement in ORIGINAL_NAMES:
            key = re.sub(pattern, replacement, key)
        tensors[key] = tensor[:, :, None, None] if tensor.dim() == 2 else tensor
    return tensors


def _create_vae(file: UPath, tensors: dict[str, Tensor], keys: list[str]) -> AutoencoderKL:
    """The file holds no config, so the latent's scale comes from one beside it, or its family."""
    latent_channels = tensors["decoder.conv_in.weight"].shape[1]
    if latent_channels == 4:
        is_xl = any(key.startswith("conditioner.embedders.1") for key in keys)
        family = "SDXL" if is_xl else "Stable Diffusion 1.x"
    else:
        family = "SD3" if any(".joint_blocks." in key for key in keys) else "FLUX.1"
    settings = FAMILY_SETTINGS[family]
    config_file = file.with_name("config.json")
    config = json.loads(config_file.read_bytes()) if config_file.is_file() else {}
    if config.get("_class_name") == "AutoencoderKL":
        return AutoencoderKL.from_config(config)
    print_message(f"{file.name} has no config.json beside it; using {family}'s: {settings}")
    return AutoencoderKL(
        **STANDARD_ENCODER,
        **settings,
        up_block_types=["UpDecoderBlock2D"] * 4,
        latent_channels=latent_channels,
        use_quant_conv="quant_conv.weight" in tensors,
        use_post_quant_conv="post_quant_conv.weight" in tensors,
    )


def _find_prefix(keys: list[str]) -> str | None:
    return next((prefix for prefix in PREFIXES if prefix + FIRST_KEY in keys), None)


def _get_local_path(file: UPath) -> Path:
    if not storage.is_local(file):
        raise UserError(f"backbone: {file} is a single file in remote storage; download it first")
    return Path(file.path)
