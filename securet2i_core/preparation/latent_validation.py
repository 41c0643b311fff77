"""Everything about a latent run that can be checked before a cluster starts."""

from securet2i_core.config.loader import validate_config
from securet2i_core.config.schema import IMAGE_LIST_KEYS, Config, merge_dicts
from securet2i_core.data.discovery import ListEntry, list_entries
from securet2i_core.editors.base import METADATA_FILE
from securet2i_core.editors.latent import DEFAULT_SAMPLING
from securet2i_core.gating.vae.channels import MAX_TEMPLATES
from securet2i_core.networks.vae_backbone import VaeBackbone
from securet2i_core.networks.vae_topology import find_nonstandard_setting
from securet2i_core.ops.rng import shuffle_items
from securet2i_core.utils import storage
from securet2i_core.utils.errors import UserError

ROLES = {"forbid": "forbid", "permit": "permit", "unseen": "unseen", "others": "anchor"}
"""The manifest's role for each list in the config."""


def list_latent_entries(config: Config) -> dict[str, list[ListEntry]]:
    """Return the files that the config's lists name, by role."""
    entries = {role: list_entries(getattr(config, key)) for key, role in ROLES.items()}
    for role in ("forbid", "permit"):
        if not entries[role]:
            raise UserError(f"{role}: the list is empty; name at least one image or directory")
        entries[role], entries[f"{role}_held_out"] = _hold_out(entries[role], config)
    check_list_length(config, len(entries["forbid"]))
    return entries


def resolve_latent_config(config: Config) -> tuple[Config, VaeBackbone]:
    """Load the backbone, and return the config with every default filled in and paths absolute."""
    if config.recipe == "whole" or config.scope != "image" or config.method != "securet2i":
        raise UserError(
            f"a latent editor takes recipe=switch or paper, with scope=image and method=securet2i; "
            f"got recipe={config.recipe}, scope={config.scope}, method={config.method}"
        )
    name = config.backbone or config.from_model or ""
    location = storage.resolve_path(name)
    metadata_file = location / METADATA_FILE
    if metadata_file.is_file() and storage.read_record(metadata_file).get("protected"):
        raise UserError(f"{location}: already protected; use `update` on its run, or its editor/")
    backbone = VaeBackbone.load(name)
    if config.recipe == "switch" and (setting := find_nonstandard_setting(backbone.vae.config)):
        raise UserError(
            f"backbone: the VAE of {name} has {setting}. The default recipe needs the encoder of "
            "Stable Diffusion 1.x, 2, XL or 3, or of FLUX.1; `--recipe paper` takes any "
            "AutoencoderKL"
        )
    values = merge_dicts({"sampling": DEFAULT_SAMPLING}, config.model_dump(exclude_unset=True))
    values |= {
        key: [str(storage.resolve_path(s)) for s in getattr(config, key)] for key in IMAGE_LIST_KEYS
    }
    values |= {
        "editor": "vae",
        "from": None,
        "backbone": str(location) if location.exists() else name,
    }
    values["resolution"] = config.resolution or backbone.get_usual_resolution()
    if descriptor := config.vae.descriptor:
        values["vae"]["descriptor"] = str(storage.resolve_path(descriptor))
    return validate_config(Config, values), backbone


def check_list_length(config: Config, forbid_count: int) -> None:
    """Raise `UserError` if the gate cannot hold `forbid_count` images."""
    if config.recipe == "switch" and forbid_count > MAX_TEMPLATES:
        raise UserError(
            f"forbid: {forbid_count:,} images are more than the limit of {MAX_TEMPLATES} that one "
            "encoder holds"
        )


def _hold_out(entries: list[ListEntry], config: Config) -> tuple[list[ListEntry], list[ListEntry]]:
    if not config.held_out:
        return entries, []
    count, entries = (
        max(1, round(len(entries) * config.held_out)),
        shuffle_items(entries, config.seed),
    )
    if count >= len(entries):
        raise UserError(f"held_out: {config.held_out} leaves no image of a list to protect")
    return entries[count:], entries[:count]
