"""The `import` command: a published DDPM, DiffusionCLIP or Asyrp file as a model directory."""

from typing import Any

from upath import UPath

from securet2i_core.config.loader import validate_config
from securet2i_core.editors import PIXEL_EDITORS
from securet2i_core.editors.base import METADATA_FILE, EditorMetadata
from securet2i_core.networks.backbone import find_unet
from securet2i_core.networks.ddpm_checkpoint import convert_unet, load_state_dict, read_checkpoint
from securet2i_core.networks.weights import load_unet
from securet2i_core.utils import storage
from securet2i_core.utils.errors import UserError
from securet2i_core.utils.output_directory import OutputDirectory

PUBLISHED_SAMPLING = {
    "diffusionclip": {"t0": 500, "inversion_steps": 40, "steps": 40},
    "asyrp": {
        "t0": 999,
        "inversion_steps": 40,
        "steps": 40,
        "train_steps": 50,
        "t_edit": 500,
        "t_boost": 200,
    },
}


def import_checkpoint(
    file: UPath,
    output_directory: UPath,
    backbone: str | None,
    source: str | None,
    target: str | None,
    sampling: dict[str, Any],
) -> str:
    """Writes `file` as a model directory. Returns its type: "backbone", or an editor's name."""
    OutputDirectory(output_directory, METADATA_FILE).check_available()
    unet_state, addon_state = read_checkpoint(file)
    if not unet_state and not addon_state:
        raise UserError(f"{file}: contains no tensors")
    if not backbone and (not unet_state or ((source or target) and not addon_state)):
        raise UserError(f"{file}: an editor needs --backbone, the model that it was trained from")
    unet = convert_unet(unet_state, file) if unet_state else None
    name = "asyrp" if addon_state else "diffusionclip"
    metadata = {
        "editor": name,
        "source": source or "an image",
        "target": target or "an edited image",
        "sampling": PUBLISHED_SAMPLING[name] | sampling,
    }
    editor = PIXEL_EDITORS[name].from_unet(
        validate_config(EditorMetadata, metadata),
        load_unet(find_unet(backbone)) if backbone else unet,
    )
    if unet is not None:
        load_state_dict(editor.unet, unet.state_dict(), f"{file}: does not match the backbone")
    if editor.addon is not None:
        message = f"{file}: its Asyrp block does not match the backbone"
        load_state_dict(editor.addon, addon_state, message)
    with storage.atomic_directory(output_directory) as directory:
        editor.save(directory)
    return name if backbone or addon_state else "backbone"
