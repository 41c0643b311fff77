"""The images on which a VAE is fitted: altered crops of photographs that are always at hand."""

import torch
import torch.nn.functional as F
from torch import Tensor

from securet2i_core.data.bundled_photos import list_bundled_photos
from securet2i_core.data.image_io import read_image, to_array
from securet2i_core.descriptor.views import Alterations, sample_views
from securet2i_core.ops.pixels import to_float
from securet2i_core.ops.rng import BatchRng

SAMPLE_SIDE = 256


def sample_fit_images(count: int, seed: int) -> Tensor:
    """Return (count, 3, 256, 256) images in [-1, 1]. They depend on no list."""
    photos = [read_image(path) for path in list_bundled_photos().values()]
    sources = [to_float(torch.from_numpy(to_array(photo)))[None] for photo in photos]
    return torch.cat(
        [
            _sample_crop(BatchRng(1, "fit", seed, index), sources[index % len(sources)])
            for index in range(count)
        ]
    )


def _sample_crop(rng: BatchRng, image: Tensor) -> Tensor:
    size = (SAMPLE_SIDE, SAMPLE_SIDE)
    scale = max(float(rng.uniform(0.4, 1.3)), (SAMPLE_SIDE + 1) / min(image.shape[2:]))
    image = F.interpolate(image, scale_factor=scale, mode="bicubic", antialias=True)
    top, left = (int(rng.integers(0, side - SAMPLE_SIDE + 1)) for side in image.shape[2:])
    image = image[..., top : top + SAMPLE_SIDE, left : left + SAMPLE_SIDE]
    image = rng.random_where(0.3, image.mT, image)
    image = rng.random_where(
        0.5, image.gather(1, rng.normal(3, 1, 1).argsort(1).expand_as(image)), image
    )
    color_cast = 0.15 * F.interpolate(rng.normal(3, 3, 3), size, mode="bicubic")
    image = (image + rng.random_where(0.6, color_cast, 0)).clamp(-1, 1)
    altered = sample_views(rng, image, size, Alterations())
    return rng.random_where(0.35, altered, image).clamp(-1, 1)
