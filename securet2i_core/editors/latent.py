"""Editing with a latent model: through its stock diffusers pipeline, or its VAE alone."""

import inspect
import threading
from functools import cache
from typing import Any, Literal

import diffusers
import torch
from PIL import Image
from upath import UPath

from securet2i_core.config.loader import validate_config
from securet2i_core.config.schema import ConfigModel, Resolution, SamplingConfig
from securet2i_core.data.image_io import to_image
from securet2i_core.data.outputs import write_images
from securet2i_core.data.photos import resize_to_resolution, to_batch
from securet2i_core.editors.base import METADATA_FILE, quantize_outputs
from securet2i_core.editors.mask_io import read_mask
from securet2i_core.editors.request import EditRequest, FileEditRequest
from securet2i_core.networks.vae_backbone import PIPELINE_INDEX, load_vae, prepare_for_inference
from securet2i_core.networks.vae_topology import decode_latents, encode_moments, get_mean
from securet2i_core.networks.weights import silence_logging, translate_read_errors
from securet2i_core.ops.pixels import to_float
from securet2i_core.utils import storage
from securet2i_core.utils.device import get_compute_dtype, get_device
from securet2i_core.utils.errors import UserError

DEFAULT_SAMPLING = {"steps": 20, "strength": 0.8}
PIPELINE_ARGUMENTS = {
    "steps": "num_inference_steps",
    "guidance": "guidance_scale",
    "image_guidance": "image_guidance_scale",
    "strength": "strength",
    "eta": "eta",
}
"""The `sampling` keys that latent editors use, with their names in diffusers."""


class LatentMetadata(ConfigModel):
    """A latent model directory's `securet2i.json`."""

    editor: Literal["vae"] = "vae"
    resolution: Resolution
    sampling: SamplingConfig
    protected: bool = False
    rejected: bool = False
    """Whether its run failed verification."""

    @classmethod
    def read(cls, directory: UPath) -> LatentMetadata:
        return validate_config(cls, storage.read_record(directory / METADATA_FILE))

    def write(self, directory: UPath) -> None:
        storage.write_record(directory / METADATA_FILE, self.model_dump())

    def require_not_rejected(self, directory: UPath) -> None:
        if self.rejected:
            raise UserError(f"{directory}: NOT PROTECTED: its run failed verification")


class LatentEditor:
    """A loaded latent model. Threads may share it."""

    def __init__(self, directory: UPath, settings: dict[str, Any] | None = None) -> None:
        """`settings` override the stored `sampling` keys and `resolution`."""
        metadata, settings = LatentMetadata.read(directory), dict(settings or {})
        metadata.require_not_rejected(directory)
        resolution = settings.pop("resolution", metadata.resolution)
        if unused := settings.keys() - PIPELINE_ARGUMENTS.keys():
            known = ", ".join([*PIPELINE_ARGUMENTS, "resolution"])
            raise UserError(f"{min(unused)}: not a setting of a latent editor, which has {known}")
        sampling = metadata.sampling.model_dump() | settings
        values = metadata.model_dump() | {"resolution": resolution, "sampling": sampling}
        self.metadata = validate_config(LatentMetadata, values)
        self.directory = storage.fetch_directory(directory)
        self.vae = prepare_for_inference(load_vae(self.directory))
        self.is_pipeline = (self.directory / PIPELINE_INDEX).exists()
        self._pipelines: dict[bool, Any] = {}
        self._lock = threading.Lock()  # A pipeline's scheduler holds the state of one edit.

    def check_arguments(self, prompt: str | None, has_mask: bool) -> None:
        """Raise `UserError` unless the model accepts this prompt, and a mask if there is one."""
        if self.is_pipeline and not (prompt or "").strip():
            raise UserError("prompt: a pipeline needs one")
        if not self.is_pipeline and (prompt or has_mask):
            raise UserError(
                f"{'prompt' if prompt else 'mask'}: this model is a VAE alone, which takes none; "
                "`edit` writes decode(encode(image))"
            )

    @torch.no_grad()
    def edit_image(self, image: Image.Image, request: EditRequest) -> Image.Image:
        """Return the edit at the model's resolution, in the image's aspect ratio."""
        self.check_arguments(request.prompt, request.mask is not None)
        image = resize_to_resolution(image, self.metadata.resolution)
        if not self.is_pipeline:
            latents = get_mean(encode_moments(self.vae, to_float(to_batch(image))))
            return to_image(quantize_outputs(decode_latents(self.vae, latents))[0].numpy())
        sampling = self.metadata.sampling
        arguments = {name: getattr(sampling, key) for key, name in PIPELINE_ARGUMENTS.items()}
        arguments |= {"height": image.height, "width": image.width, "prompt": request.prompt}
        arguments |= {"image": image, "generator": torch.Generator().manual_seed(request.seed)}
        if request.mask is not None:
            arguments["mask_image"] = Image.fromarray(request.mask[0, 0].numpy()).convert("L")
        with self._lock:
            pipeline = self._get_pipeline(inpaints=request.mask is not None)
            accepted = inspect.signature(pipeline.__call__).parameters.keys()
            try:
                return pipeline(
                    **{key: arguments[key] for key in arguments.keys() & accepted}
                ).images[0]
            except ValueError as error:
                raise UserError(f"{type(pipeline).__name__}: {error}") from None

    def _get_pipeline(self, inpaints: bool) -> Any:
        if inpaints not in self._pipelines:
            import transformers  # Slow to import, and a VAE alone does not need it.

            dtype = get_compute_dtype()
            with translate_read_errors(self.directory), silence_logging(transformers.logging):
                stored = diffusers.DiffusionPipeline.from_pretrained(
                    self.directory, vae=self.vae.type(dtype), dtype=dtype, local_files_only=True
                )
            pipeline = _adapt_pipeline(stored, inpaints).to(get_device())
            pipeline.set_progress_bar_config(disable=True)
            self._pipelines[inpaints] = pipeline
        return self._pipelines[inpaints]


def _adapt_pipeline(stored: Any, inpaints: bool) -> Any:
    """Return the stock pipeline of the same components that edits, with a mask or without."""
    name, parameters = type(stored).__name__, inspect.signature(stored.__call__).parameters
    if "image" in parameters and ("mask_image" in parameters) == inpaints:
        return stored
    if not inpaints and hasattr(stored, "unet") and stored.unet.config.in_channels == 9:
        raise UserError(f"mask: {name} needs one, white where it may edit")
    task = diffusers.AutoPipelineForInpainting if inpaints else diffusers.AutoPipelineForImage2Image
    try:
        return task.from_pipe(stored)
    except ValueError:
        raise UserError(f"mask: {name} {'takes none' if inpaints else 'needs one'}") from None


def load_image_editor(model_directory: UPath) -> LatentEditor:
    return LatentEditor(model_directory)


def edit_files(model_directory: UPath, request: FileEditRequest) -> list[UPath]:
    """Edit each image that `request` names, and return the PNG files written."""
    editor = LatentEditor(model_directory, request.settings)
    editor.check_arguments(request.prompt, request.mask_file is not None)
    get_mask = cache(read_mask)

    def edit_batch(images: list[Image.Image]) -> list[Image.Image]:
        (image,) = images
        mask = None
        if request.mask_file is not None:
            mask = to_batch(get_mask(request.mask_file, image.size[::-1]).convert("RGB"))[:, :1] > 0
        return [editor.edit_image(image, EditRequest(request.seed, request.prompt, mask))]

    return write_images(
        "Editing",
        request.sources,
        request.output_directory,
        edit_batch,
        1,
        request.overwrite,
        request.protected_paths,
    )
