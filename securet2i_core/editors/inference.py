"""Running an editor, its backbone or CLIP over many images, on any executor.

Unless stated otherwise, `pixels` and the returned images are uint8 (count, 3, size, size)."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from securet2i_core.editors.reference import EditorRef
from securet2i_core.editors.request import EditRequest
from securet2i_core.networks import backbone
from securet2i_core.networks.clip import load_clip
from securet2i_core.ops.pixels import to_float
from securet2i_core.training.executor import Executor, map_batches
from securet2i_core.utils.device import get_inference_batch_size, is_gpu_active

CLIP_COST = 32
"""CLIP takes about as much work as a UNet on images of this size."""


def sample_images(
    executor: Executor, model: EditorRef, seeds: range, steps: int, size: int
) -> Tensor:
    """Samples one image for each seed from the model's backbone."""
    columns = {"seeds": torch.tensor(seeds)}
    return executor.map("Sampling images", partial(_sample_batch, model, steps), columns, size)


def encode_images(executor: Executor, model: EditorRef, pixels: Tensor, seed: int) -> Tensor:
    """Returns the editor's latent for each image."""
    function = partial(_encode_batch, model, seed)
    return executor.map("Encoding", function, {"pixels": pixels}, pixels.shape[-1])


def edit_images(
    executor: Executor,
    title: str,
    model: EditorRef,
    pixels: Tensor,
    seed: int,
    latents: Tensor | None = None,
    masks: Tensor | None = None,
) -> Tensor:
    """Edits images for scoring: with the scoring prompts and without a safety checker."""
    columns = _drop_missing(pixels=pixels, latents=latents, mask=masks)
    function = partial(_edit_batch, model, EditRequest(seed, run_safety_checker=False))
    return executor.map(title, function, columns, model.editor_class.get_cost(pixels.shape[-1]))


def apply_request(model: EditorRef, pixels: Tensor, request: EditRequest) -> Tensor:
    """Edits a user's images in this process. Concurrent calls are independent."""
    masks = None if request.mask is None else request.mask.expand(len(pixels), -1, -1, -1)
    columns = _drop_missing(pixels=pixels, latents=request.latents, mask=masks)
    batch_size = get_edit_batch_size(model, pixels.shape[-1])
    return map_batches(partial(_edit_batch, model, request), columns, batch_size)


def get_edit_batch_size(model: EditorRef, size: int) -> int:
    return get_inference_batch_size(model.editor_class.get_cost(size), is_gpu_active())


def compute_trajectories(executor: Executor, model: EditorRef, latents: Tensor) -> Tensor:
    """Returns the predicted x0 at each training timestep: (count, steps, 3, size, size)."""
    function = partial(_compute_batch_trajectories, model)
    return executor.map("Computing targets", function, {"latents": latents}, latents.shape[-1])


def compute_clip_embeddings(executor: Executor, clip_model: str, pixels: Tensor) -> Tensor:
    """Returns a unit vector for each image."""
    function = partial(_embed_batch, clip_model)
    return executor.map("CLIP embeddings", function, {"pixels": pixels}, CLIP_COST)


def compute_text_scores(
    executor: Executor, clip_model: str, pixels: Tensor, texts: list[str]
) -> Tensor:
    """Returns the CLIP cosine similarity of each image and its text."""
    columns = {"pixels": pixels, "indices": torch.arange(len(texts))}
    return executor.map("CLIP scores", partial(_score_batch, clip_model, texts), columns, CLIP_COST)


def _drop_missing(**columns: Tensor | None) -> dict[str, Tensor]:
    return {name: column for name, column in columns.items() if column is not None}


def _sample_batch(model: EditorRef, steps: int, seeds: Tensor) -> Tensor:
    return backbone.sample_images(model.for_pixel_inference().backbone, seeds.tolist(), steps)


def _encode_batch(model: EditorRef, seed: int, pixels: Tensor) -> Tensor:
    return model.for_inference().compute_latents(pixels, seed)


def _edit_batch(
    model: EditorRef,
    request: EditRequest,
    pixels: Tensor,
    latents: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    return model.for_inference().edit(pixels, replace(request, latents=latents, mask=mask))


def _compute_batch_trajectories(model: EditorRef, latents: Tensor) -> Tensor:
    return model.for_pixel_inference().compute_trajectories(latents)


def _embed_batch(clip_model: str, pixels: Tensor) -> Tensor:
    return load_clip(clip_model).embed_images(to_float(pixels))


def _score_batch(clip_model: str, texts: list[str], pixels: Tensor, indices: Tensor) -> Tensor:
    text_embeddings = load_clip(clip_model).embed_prompts([texts[i] for i in indices.tolist()])
    return (_embed_batch(clip_model, pixels) * text_embeddings).sum(1)
