"""Batched conversion of image files at a fixed square size."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from PIL import Image
from upath import UPath

from securet2i_core.data.image_io import crop_center_square, to_array, to_image
from securet2i_core.data.outputs import write_images


def convert_files(
    title: str,
    sources: Sequence[str],
    output_directory: UPath,
    size: int,
    batch_size: int = 64,
    convert: Callable[[np.ndarray], np.ndarray] = np.asarray,
    overwrite: bool = False,
    protected_paths: Sequence[UPath] = (),
) -> list[UPath]:
    """Run `write_images` on center squares. `convert` maps (N, 3, size, size) uint8 arrays."""

    def convert_batch(images: list[Image.Image]) -> list[Image.Image]:
        return [to_image(pixels) for pixels in convert(np.stack(list(map(to_array, images))))]

    crop = partial(crop_center_square, size=size)
    return write_images(
        title,
        sources,
        output_directory,
        convert_batch,
        batch_size,
        overwrite,
        protected_paths,
        crop,
    )
