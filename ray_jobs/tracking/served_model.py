"""The MLflow loader module. Each logged model holds a copy of it, inside its own core package.

A request is a list of base64 image files, or of records with `image` and optionally `prompt`,
`mask` and `seed`. MLflow's `params` supply the values that a record omits. The response is one
base64 PNG file for each image. A uint8 array as input gives a uint8 array as output."""

import base64
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from mlflow.exceptions import MlflowException
from PIL import Image
from pydantic import Field
from upath import UPath

from securet2i_core.config.loader import validate_config
from securet2i_core.config.schema import ConfigModel
from securet2i_core.data.image_io import encode_png, read_image, to_array
from securet2i_core.editors.mask_io import THRESHOLD, read_mask
from securet2i_core.editors.request import EditRequest
from securet2i_core.routes import load_image_editor
from securet2i_core.utils import storage
from securet2i_core.utils.errors import UserError


class EditOptions(ConfigModel):
    seed: int = Field(default=0, ge=-(2**63), lt=2**63)
    prompt: str = ""
    mask: str | bytes = ""


class FileRequest(EditOptions):
    image: str | bytes


class ServedEditor:
    """The object that `mlflow.pyfunc` calls. Threads may call `predict` concurrently."""

    def __init__(self, model_directory: str) -> None:
        self.editor = load_image_editor(storage.resolve_path(model_directory))

    def predict(
        self, model_input: Any, params: dict[str, Any] | None = None
    ) -> list[str] | np.ndarray:
        """Edit each image. Invalid input raises an error that MLflow returns as HTTP 400."""
        params = params or {}
        try:
            if isinstance(model_input, np.ndarray) and model_input.dtype.kind in "iuf":
                return self._edit_array(model_input, validate_config(EditOptions, params))
            records = _parse_records(model_input)
            requests = [validate_config(FileRequest, params | record) for record in records]
            return [self._edit_file(request, index) for index, request in enumerate(requests)]
        except UserError as error:
            raise MlflowException.invalid_parameter_value(str(error)) from None

    def _edit_file(self, request: FileRequest, index: int) -> str:
        image = _decode_file(request.image, f"image {index}", read_image)
        output = self._edit_image(image, request, _decode_mask(request, image))
        return base64.b64encode(encode_png(to_array(output))).decode()

    def _edit_array(self, array: np.ndarray, options: EditOptions) -> np.ndarray:
        """Map (images, height, width, 3) to the same layout. A fourth channel is the mask."""
        _validate_array(array)
        outputs = []
        for pixels in array.astype(np.uint8):
            image = Image.fromarray(pixels[..., :3])
            mask = pixels[..., 3] if pixels.shape[-1] == 4 else _decode_mask(options, image)
            outputs.append(np.asarray(self._edit_image(image, options, mask)))
        return np.stack(outputs)

    def _edit_image(
        self, image: Image.Image, options: EditOptions, mask: np.ndarray | None
    ) -> Image.Image:
        mask_batch = None if mask is None else torch.from_numpy(mask > THRESHOLD)[None, None]
        request = EditRequest(options.seed, options.prompt or None, mask_batch)
        return self.editor.edit_image(image, request)


def _load_pyfunc(model_directory: str) -> ServedEditor:
    """MLflow calls the function of this name."""
    return ServedEditor(model_directory)


def _parse_records(model_input: Any) -> list[dict[str, Any]]:
    """Return one dict for each image, from any of the forms that MLflow parses JSON or CSV into."""
    rows = _to_python(model_input)
    if isinstance(rows, dict) and any(isinstance(column, list) for column in rows.values()):
        try:
            rows = _to_python(pd.DataFrame(rows, dtype=object))
        except ValueError as error:
            raise UserError(f"inputs: {error}") from None
    rows = rows if isinstance(rows, list) else [rows]
    if not rows:
        raise UserError("inputs: expected at least one image, got none")
    return [row if isinstance(row, dict) else {"image": row} for row in rows]


def _to_python(value: Any) -> Any:
    """Convert arrays and data frames to lists, and drop the missing values of dicts."""
    if isinstance(value, pd.DataFrame):
        value = value.to_dict("records")
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_to_python(item) for item in value]
    if isinstance(value, dict):
        items = {key: _to_python(item) for key, item in value.items()}
        return {key: item for key, item in items.items() if pd.isna(item) is not True}
    return value


def _validate_array(array: np.ndarray) -> None:
    if array.ndim != 4 or array.shape[-1] not in (3, 4) or not array.size:
        raise UserError(
            f"inputs: expected shape (images, height, width, 3 or 4), got {array.shape}"
        )
    if array.dtype.kind == "f" or array.min() < 0 or array.max() > 255:
        raise UserError(
            f"inputs: expected integers from 0 to 255, got {array.dtype} values from "
            f"{array.min()} to {array.max()}"
        )


def _decode_mask(options: EditOptions, image: Image.Image) -> np.ndarray | None:
    """Return the request's mask as (height, width) uint8 at the size of `image`, if it has one."""
    if not options.mask:
        return None
    read_file = partial(read_mask, image_size=(image.height, image.width))
    return np.asarray(_decode_file(options.mask, "mask", read_file))


def _decode_file(
    content: str | bytes, field: str, read_file: Callable[[UPath], Image.Image]
) -> Image.Image:
    """Decode a file's bytes, or their base64 text or data URL. Errors name `field`."""
    if isinstance(content, str):
        try:
            text = "".join(content.rpartition(";base64,")[2].split())
            content = base64.b64decode(text, validate=True)
        except ValueError as error:
            raise UserError(f"{field}: expected an image file in base64: {error}") from None
    with storage.temporary_directory() as directory:
        file = UPath(directory, "upload")
        file.write_bytes(content)
        try:
            return read_file(file)
        except UserError as error:
            raise UserError(str(error).replace(str(file), field)) from None
