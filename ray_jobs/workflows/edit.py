"""The `edit` command. It imports no Ray, and imports MLflow only for a `models:/` URI."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from securet2i_core.editors.request import FileEditRequest
from securet2i_core.routes import get_model_route
from securet2i_core.utils.storage import resolve_path, temporary_directory


def edit_images(
    model: str,
    sources: Sequence[str],
    output_directory: str,
    seed: int,
    prompt: str | None,
    mask: str | None,
    sampling: dict[str, Any],
    overwrite: bool,
) -> list[str]:
    """Edit the images in `sources` with `model`, and return the PNG files written, in order."""
    with ExitStack() as stack:
        if model.startswith("models:/"):
            from ray_jobs.tracking.registry import download_model

            directory = download_model(model, stack.enter_context(temporary_directory()))
        else:
            directory = resolve_path(model)
        mask_file = None if mask is None else resolve_path(mask)
        request = FileEditRequest(
            sources, resolve_path(output_directory), seed, sampling, prompt, mask_file, overwrite
        )
        files = get_model_route(directory).edit_files(directory, request)
    return list(map(str, files))
