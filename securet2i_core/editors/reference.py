"""Picklable references to stored editors: diffusers weights and one JSON file."""

import threading
from dataclasses import dataclass, replace

from cachetools import LRUCache
from torch import Tensor
from upath import UPath

from securet2i_core.config.loader import validate_config
from securet2i_core.config.schema import SamplingConfig
from securet2i_core.editors import EDITORS, PIXEL_EDITORS, AnyEditor
from securet2i_core.editors.base import METADATA_FILE, EditorMetadata
from securet2i_core.editors.pixel import PixelEditor
from securet2i_core.editors.request import EditRequest
from securet2i_core.networks.weights import hash_directory, hash_unet, load_unet
from securet2i_core.utils import storage
from securet2i_core.utils.device import get_compute_dtype, get_device
from securet2i_core.utils.errors import UserError

_inference_cache: LRUCache[tuple[object, ...], AnyEditor] = LRUCache(maxsize=2)
_inference_cache_lock = threading.Lock()


@dataclass(frozen=True)
class EditorRef:
    """Identifies an editor and its settings, so that any worker can load it."""

    directory: UPath
    """A model directory or, for an editor that has not been trained, its backbone's."""
    metadata: EditorMetadata
    weights_hash: str

    @classmethod
    def from_directory(cls, directory: UPath) -> EditorRef:
        metadata = read_metadata(directory)
        return cls(directory, metadata, hash_directory(storage.fetch_directory(directory)))

    @classmethod
    def from_backbone(cls, directory: UPath, metadata: EditorMetadata) -> EditorRef:
        return cls(directory, metadata, hash_unet(load_unet(storage.fetch_directory(directory))))

    @property
    def content_key(self) -> str:
        return storage.compute_cache_key(self.weights_hash, self.metadata)

    @property
    def editor_class(self) -> type[AnyEditor]:
        return EDITORS[self.metadata.editor]

    @property
    def pixel_editor_class(self) -> type[PixelEditor]:
        return get_pixel_editor_class(self.metadata.editor)

    def get_untrained(self) -> EditorRef:
        """Returns the same editor before it learned its edit."""
        directory = self.pixel_editor_class.get_backbone_directory(self.directory)
        return EditorRef.from_backbone(directory, self.metadata)

    def with_sampling(self, **changes: object) -> EditorRef:
        return replace(self, metadata=self.metadata.replace(sampling=changes))

    def with_user_sampling(self, changes: dict[str, object]) -> EditorRef:
        """As `with_sampling`, but refuses a setting that could bypass a model's protection."""
        stored = self.metadata.sampling.model_dump()
        requested = validate_config(SamplingConfig, stored | changes).model_dump()
        refusal = self.editor_class.explain_refusal(self.metadata, requested)
        if refusal and self.metadata.protected:
            raise UserError(refusal)
        return self.with_sampling(**requested)

    def get_prompts(self, pixels: Tensor, seed: int) -> list[str]:
        """Returns the target text of each image's scoring edit."""
        return self.editor_class.get_prompts(self.metadata, pixels, EditRequest(seed))

    def get_masks(self, pixels: Tensor, seed: int) -> Tensor | None:
        """Returns the mask of each image's scoring edit, or None if it covers the whole image."""
        return self.editor_class.get_masks(self.metadata, pixels, EditRequest(seed))

    def load(self) -> AnyEditor:
        """Returns a new instance, frozen and on the current device."""
        directory = storage.fetch_directory(self.directory)
        if (directory / METADATA_FILE).exists():
            return self.editor_class.load(self.metadata, directory)
        editor = self.pixel_editor_class.from_unet(self.metadata, load_unet(directory))
        return editor.freeze_on_device()

    def for_inference(self) -> AnyEditor:
        """Returns an editor whose weights are shared within the process and must not be changed."""
        key = (self.weights_hash, self.metadata.editor, get_device(), get_compute_dtype())
        with _inference_cache_lock:
            if key not in _inference_cache:
                _inference_cache[key] = self.load().for_inference()
            return _inference_cache[key].with_metadata(self.metadata)

    def load_pixel_editor(self) -> PixelEditor:
        return self._require_pixel_editor(self.load())

    def for_pixel_inference(self) -> PixelEditor:
        return self._require_pixel_editor(self.for_inference())

    def _require_pixel_editor(self, editor: AnyEditor) -> PixelEditor:
        assert isinstance(editor, self.pixel_editor_class)
        return editor


def get_pixel_editor_class(name: str) -> type[PixelEditor]:
    """Returns the class of an editor that the recipes can train, or raises `UserError`."""
    if name not in PIXEL_EDITORS:
        raise UserError(
            f"editor: {name} does not work on pixels; this needs one of {', '.join(PIXEL_EDITORS)}"
        )
    return PIXEL_EDITORS[name]


def read_metadata(directory: UPath) -> EditorMetadata:
    if not (file := directory / METADATA_FILE).is_file():
        raise UserError(f"{directory}: {_explain_missing_metadata(directory)}")
    record = storage.read_record(file)
    try:
        metadata = validate_config(EditorMetadata, record)
    except UserError as error:
        raise UserError(f"{file}: {error}") from None
    # Before format 4, Asyrp's shift had unit scale at the stored step count.
    return metadata.replace(reference_steps=metadata.reference_steps or metadata.sampling.steps)


def require_not_rejected(model: EditorRef) -> None:
    if model.metadata.rejected:
        raise UserError(
            f"{model.directory}: this model failed verification, so it does not block every "
            "forbidden image; run `protect` with a larger budget, or use the run's editor/ for "
            "unprotected edits"
        )


def _explain_missing_metadata(directory: UPath) -> str:
    if any((run / "rejected").is_dir() for run in (directory, directory.parent)):
        return "no protected model, because the run ended NOT PROTECTED"
    hint = f"; did you mean {directory / 'protected'}?" * (directory / "protected").is_dir()
    return f"not a model directory (it has no {METADATA_FILE}){hint}"
