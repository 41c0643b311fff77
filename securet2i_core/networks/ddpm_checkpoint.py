"""Single-file UNet checkpoints in the layout of the original DDPM code."""

import pickle
import re

import torch
from diffusers import UNet2DModel
from safetensors import SafetensorError
from safetensors.torch import load as load_safetensors
from torch import Tensor, nn
from upath import UPath

from securet2i_core.networks.weights import require_finite
from securet2i_core.utils import storage
from securet2i_core.utils.errors import UserError

type StateDict = dict[str, Tensor]

ATTENTION_RESOLUTION = 16
"""The original models apply attention at this resolution, which determines their image size."""
RENAMES = [
    (r"^temb\.dense\.0", "time_embedding.linear_1"),
    (r"^temb\.dense\.1", "time_embedding.linear_2"),
    (r"^norm_out", "conv_norm_out"),
    (r"^mid\.block_1", "mid_block.resnets.0"),
    (r"^mid\.block_2", "mid_block.resnets.1"),
    (r"^mid\.attn_1", "mid_block.attentions.0"),
    (r"^(down|up)\.", r"\1_blocks."),
    (r"\.block\.", ".resnets."),
    (r"\.attn\.", ".attentions."),
    (r"\.(down|up)sample\.", r".\1samplers.0."),
    (r"\.temb_proj\.", ".time_emb_proj."),
    (r"\.nin_shortcut\.", ".conv_shortcut."),
    (r"\.norm\.", ".group_norm."),
    (r"\.([qkv])\.", r".to_\1."),
    (r"\.proj_out\.", ".to_out.0."),
]


def read_checkpoint(file: UPath) -> tuple[StateDict, StateDict]:
    """Returns the state dicts of the UNet and of Asyrp's block. Either may be empty."""
    content = _deserialize(file)
    if isinstance(content, dict) and isinstance(content.get("0"), dict):
        content = {f"layer_0.{key}": value for key, value in content["0"].items()}
    if not isinstance(content, dict) or not all(map(torch.is_tensor, content.values())):
        raise UserError(f"{file}: expected a dictionary of tensors")
    require_finite(content, file)
    unet_state: StateDict = {}
    addon_state: StateDict = {}
    for key, tensor in content.items():
        name = str(key).removeprefix("module.")
        state = addon_state if name.startswith(("layer_0.", "0.")) else unet_state
        state[name.removeprefix("layer_0.").removeprefix("0.")] = tensor
    return unet_state, addon_state


def convert_unet(original: StateDict, file: UPath) -> UNet2DModel:
    """Builds the diffusers UNet with the weights of `original`, which was read from `file`."""

    def find_indices(pattern: str) -> set[int]:
        return {int(match[1]) for key in original if (match := re.match(pattern, key))}

    levels = sorted(find_indices(r"down\.(\d+)\.block\.0\.conv1\.weight"))
    attention_levels = find_indices(r"down\.(\d+)\.attn")
    if not levels or not attention_levels:
        raise UserError(
            f"{file}: not in the original DDPM layout. ADM's is not supported; for a diffusers "
            "UNet, give the directory that holds its config.json as --backbone"
        )
    widths = [len(original[f"down.{level}.block.0.conv1.weight"]) for level in levels]
    if any(width % 32 for width in widths):
        raise UserError(f"{file}: expected channel counts that are multiples of 32; got {widths}")
    unet = UNet2DModel(
        sample_size=ATTENTION_RESOLUTION << min(attention_levels),
        block_out_channels=widths,
        layers_per_block=len(find_indices(r"down\.0\.block\.(\d+)\.")),
        down_block_types=["Attn" * (i in attention_levels) + "DownBlock2D" for i in levels],
        up_block_types=["Attn" * (i in attention_levels) + "UpBlock2D" for i in reversed(levels)],
        attention_head_dim=None,
        norm_eps=1e-6,
        downsample_padding=0,
        flip_sin_to_cos=False,
        freq_shift=1,
    )
    renamed = {}
    for key, tensor in original.items():
        key = re.sub(r"^up\.(\d+)", lambda match: f"up.{levels[-1] - int(match[1])}", key)
        for pattern, replacement in RENAMES:
            key = re.sub(pattern, replacement, key)
        renamed[key] = tensor.flatten(1) if ".to_" in key and tensor.dim() == 4 else tensor
    load_state_dict(unet, renamed, f"{file}: not in the original DDPM layout")
    return unet


def load_state_dict(module: nn.Module, state: StateDict, error_prefix: str) -> None:
    """Loads `state` strictly. A mismatch is a `UserError` that starts with `error_prefix`."""
    try:
        module.load_state_dict(state)
    except RuntimeError as error:
        raise UserError(f"{error_prefix}: {str(error).splitlines()[1].strip():.200}") from None


def _deserialize(file: UPath) -> object:
    storage.require_regular_file(file)
    try:
        with file.open("rb") as stream:
            # A safetensors file starts with the 8-byte length of its JSON header.
            is_safetensors = stream.read(9)[8:] == b"{"
            stream.seek(0)
            if is_safetensors:
                return load_safetensors(stream.read())
            return torch.load(stream, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise UserError(
            f"{file}: not a checkpoint of plain tensors; pickled code is never run"
        ) from None
    except (RuntimeError, EOFError, LookupError, ValueError, SafetensorError) as error:
        raise UserError(f"{file}: damaged, or not a checkpoint: {error}") from None
