"""Editing a user's images, of any size, with a model directory."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from upath import UPath

from securet2i_core.data.image_io import crop_center_square, to_array, to_image
from securet2i_core.data.outputs import write_images
from securet2i_core.editors import inference
from securet2i_core.editors.mask_io import THRESHOLD, read_mask
from securet2i_core.editors.reference import EditorRef, require_not_rejected
from securet2i_core.editors.request import EditRequest, FileEditRequest
from securet2i_core.utils import storage
from securet2i_core.utils.errors import UserError
from securet2i_core.utils.progress import print_message

ORIGINAL_SIZE_KEY = "original_size"


@dataclass(frozen=True)
class CenterCropEditor:
    """Edits the center square of an image at the model's size. Threads may share an instance."""

    model: EditorRef
    size: int

    def edit_image(self, image: Image.Image, request: EditRequest) -> Image.Image:
        """Edits an RGB image. `request.mask` is boolean (1, 1, height, width), at its size."""
        self.check_arguments(request.prompt, request.mask is not None)
        if request.mask is not None:
            mask = Image.fromarray(request.mask[0, 0].numpy()).convert("L")
            request = replace(request, mask=self.crop_mask(mask, "mask")[None])
        return self.edit_squares([self.crop_image(image)], request)[0]

    def check_arguments(self, prompt: str | None, has_mask: bool) -> None:
        self.model.editor_class.check_arguments(self.model.metadata.editor, prompt, has_mask)

    def crop_image(self, image: Image.Image) -> Image.Image:
        """Returns the center square, with the image's (height, width) in its `info`."""
        square = crop_center_square(image, self.size)
        square.info = {ORIGINAL_SIZE_KEY: (image.height, image.width)}
        return square

    def crop_mask(self, mask: Image.Image, name: str) -> Tensor:
        """Returns a mode "L" mask, cropped and resized as its image is: boolean (1, size, size)."""
        square = np.array(crop_center_square(mask, self.size)) > THRESHOLD
        if not square.any():
            raise UserError(
                f"{name}: nothing in the mask's center square is white at {self.size} pixels"
            )
        return torch.from_numpy(square)[None]

    def edit_squares(self, squares: list[Image.Image], request: EditRequest) -> list[Image.Image]:
        pixels = torch.from_numpy(np.stack([to_array(square) for square in squares]))
        outputs = inference.apply_request(self.model, pixels, request)
        return [to_image(output) for output in outputs.numpy()]


def load_image_editor(
    model_directory: UPath, settings: dict[str, Any] | None = None
) -> CenterCropEditor:
    """Loads a model, with `settings` overriding its `SamplingConfig`.

    Raises `UserError` for a model that failed verification, and for settings that its protection
    does not cover."""
    model = EditorRef.from_directory(model_directory)
    require_not_rejected(model)
    _warn_if_run_failed(model)
    model = model.with_user_sampling(settings or {})
    return CenterCropEditor(model, model.for_inference().size)


def edit_files(model_directory: UPath, request: FileEditRequest) -> list[UPath]:
    """Edit each image that `request` names, and return the PNG files written."""
    editor = load_image_editor(model_directory, request.settings)
    editor.check_arguments(request.prompt, request.mask_file is not None)

    @cache
    def get_mask(file: UPath, image_size: tuple[int, int]) -> Tensor:
        return editor.crop_mask(read_mask(file, image_size), str(file))

    def edit_batch(squares: list[Image.Image]) -> list[Image.Image]:
        masks = None
        if request.mask_file is not None:
            masks = torch.stack(
                [get_mask(request.mask_file, s.info[ORIGINAL_SIZE_KEY]) for s in squares]
            )
        return editor.edit_squares(squares, EditRequest(request.seed, request.prompt, masks))

    return write_images(
        "Editing",
        request.sources,
        request.output_directory,
        edit_batch,
        batch_size=inference.get_edit_batch_size(editor.model, editor.size),
        overwrite=request.overwrite,
        protected_paths=request.protected_paths,
        preprocess=editor.crop_image,
    )


def _warn_if_run_failed(model: EditorRef) -> None:
    """Formats 1 to 3 store a model that failed verification in `protected/`, without a mark."""
    if model.directory.name != "protected":
        return
    try:
        metrics = storage.read_record(model.directory.parent / "metrics.json")
    except UserError:  # The model was moved, or belongs to another user.
        return
    if metrics.get("weights") == model.weights_hash and (names := metrics.get("unprotected")):
        print_message(
            f"{model.directory}: NOT PROTECTED. Its run left {len(names)} forbidden image(s) "
            "unblocked; do not ship this model."
        )
