"""Everything that can be checked before a cluster starts: the config, the weights, the images."""

from dataclasses import dataclass, replace
from functools import cached_property

from upath import UPath

from securet2i_core.config.loader import validate_config
from securet2i_core.config.schema import IMAGE_LIST_KEYS, Config, merge_dicts
from securet2i_core.data.dataset import ImageDataset, load_dataset
from securet2i_core.editors.pixel import PixelEditor
from securet2i_core.editors.reference import EditorRef, get_pixel_editor_class
from securet2i_core.networks.backbone import find_unet
from securet2i_core.networks.unet_topology import find_unmet_requirement
from securet2i_core.utils import storage
from securet2i_core.utils.errors import UserError

INHERITED_KEYS = {"editor", "source", "target", "clip_model", "sampling"}
"""The config keys that a run takes from the editor that `from` names."""


@dataclass(frozen=True)
class RunSpec:
    config: Config
    """With every default filled in and every path absolute."""
    untrained: EditorRef
    editor: EditorRef | None
    """The trained editor that `from` names."""
    size: int
    """The height and width of the editor's images."""

    @cached_property
    def dataset(self) -> ImageDataset:
        return load_dataset(self.config, self.size)


def validate_run(config: Config) -> RunSpec:
    """As `resolve_config`, and also reads every image, so that a bad file fails now."""
    spec = resolve_config(config)
    _ = spec.dataset
    return spec


def resolve_config(config: Config) -> RunSpec:
    """Fills in the editor's defaults, finds and checks the weights, and selects the recipe."""
    values = config.model_dump(exclude_unset=True)
    for key in IMAGE_LIST_KEYS:
        values[key] = [str(storage.resolve_path(source)) for source in getattr(config, key)]
    editor = _find_trained_editor(config) if config.from_model else None
    if editor:
        stored = editor.metadata.model_dump(include=INHERITED_KEYS, exclude_none=True)
        values = merge_dicts(stored, values | {"from": str(editor.directory)})
    elif (backbone_path := storage.resolve_path(config.backbone or "")).exists():
        values["backbone"] = str(backbone_path)

    editor_class = get_pixel_editor_class(values.get("editor", config.editor))
    config = validate_config(Config, editor_class.apply_defaults(values))
    metadata = editor_class.create_metadata(config)
    if editor:
        backbone_directory = editor_class.get_backbone_directory(editor.directory)
        trained_metadata = metadata.replace(reference_steps=editor.metadata.reference_steps)
        editor = replace(editor, metadata=trained_metadata)
    else:
        backbone_directory = UPath(find_unet(config.backbone or ""))
    untrained = EditorRef.from_backbone(backbone_directory, metadata)
    loaded = (editor or untrained).load_pixel_editor()
    return RunSpec(_select_recipe(config, loaded), untrained, editor, loaded.size)


def _find_trained_editor(config: Config) -> EditorRef:
    editor = EditorRef.from_directory(storage.resolve_path(config.from_model or ""))
    if editor.metadata.protected or editor.metadata.rejected:
        state = "is already protected" if editor.metadata.protected else "failed verification"
        raise UserError(
            f"from: {editor.directory} {state}, and training it again would drop its list; use "
            "`update` on its run, or start from the run's editor/"
        )
    for key in {"editor", "source", "target"} & config.model_fields_set:
        if getattr(config, key) != (trained_value := getattr(editor.metadata, key)):
            raise UserError(f"{key}: {editor.directory} was trained with {trained_value!r}")
    return editor


def _select_recipe(config: Config, editor: PixelEditor) -> Config:
    """Checks that the recipe supports `editor`. A UNet that cannot hold the gate gets `whole`."""
    if not editor.get_training_timesteps():
        raise UserError(
            f"sampling.t_edit: {config.sampling.t_edit} is above t0={config.sampling.t0}, so "
            "nothing would be edited"
        )
    if config.method != "securet2i" and config.target is None:
        raise UserError(f"method: the baselines need one fixed edit, which {config.editor} lacks")
    if config.recipe != "switch" or not (requirement := find_unmet_requirement(editor.unet)):
        return config
    if config.scope == "subject":
        raise UserError(f"scope: `subject` needs a UNet with {requirement}")
    return config.replace(recipe="whole")
