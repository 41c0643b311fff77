"""The descriptors of a photograph: as it is, at each size, and in altered copies."""

from dataclasses import replace

import torch
from PIL import Image
from torch import Tensor

from securet2i_core.data.image_io import to_array
from securet2i_core.descriptor.network import THUMBNAIL_FACTOR, CopyDescriptor
from securet2i_core.descriptor.views import Alterations, sample_views
from securet2i_core.ops.blur import scale_to_short_side
from securet2i_core.ops.pixels import to_float
from securet2i_core.ops.rng import BatchRng

EXACT_SIDES = (256, 512, 768, 1024)
"""The short sides at which a listed image is certain to be matched, or to be kept."""
MAX_ASPECT_RATIO = 3
COPIES_PER_BATCH = 12
MILD = Alterations(0.15, 0, 0, 0, flip=0.15, color_strength=0.2, detail_strength=0.3)
SEVERE = replace(MILD, min_severity=0.45)
"""For a crop, border or mask. The templates of the unaltered image match the milder ones."""
COPY_BATCHES = (
    *((replace(SEVERE, crop=1), scale, False) for scale in (0.75, 1, 1, 1)),
    *((replace(SEVERE, padding=1), scale, False) for scale in (0.75, 1, 1, 1)),
    *((replace(SEVERE, mask=1), scale, False) for scale in (0.75, 1, 1)),
    *((replace(MILD, color_strength=1.5), scale, False) for scale in (0.5, 0.75, 1, 1)),
    (replace(MILD, quarter_turn=1), 1, False),
    (replace(SEVERE, mask=1), 1, True),
    (replace(SEVERE, crop=1), 1, True),
)
"""Each batch's alterations, its size relative to the resolution, and whether it is stretched to a
square. A copy has one strong alteration: copies with several are too noisy to form clusters."""


def describe_image(network: CopyDescriptor, image: Image.Image, size: tuple[int, int]) -> Tensor:
    """Return the (128,) descriptor of `image` as an encoder sees it at `size` (height, width)."""
    height, width = (side // THUMBNAIL_FACTOR for side in size)
    thumbnail = _to_tensor(network, image.resize((width, height), Image.Resampling.BOX))
    return network(thumbnail)[0].cpu()


def describe_exact_views(network: CopyDescriptor, image: Image.Image, resolution: int) -> Tensor:
    """Return (6, 128) descriptors: the image at `resolution`, at `EXACT_SIDES`, and stretched to
    the square that inpainting pipelines use."""
    sizes = [_scale_size(image, side) for side in (resolution, *EXACT_SIDES)]
    image = image.resize(_scale_size(image, 1024)[::-1], Image.Resampling.BILINEAR, reducing_gap=2)
    sizes.append((resolution, resolution))
    descriptors = {size: describe_image(network, image, size) for size in set(sizes)}
    return torch.stack([descriptors[size] for size in sizes])


def describe_copies(
    network: CopyDescriptor, image: Image.Image, resolution: int, *seed: object
) -> Tensor:
    """Return (216, 128) descriptors of random altered copies of `image`, near `resolution`."""
    resolution = min(max(resolution, EXACT_SIDES[0]), EXACT_SIDES[-1])
    image = image.resize(_scale_size(image, resolution // 2)[::-1], reducing_gap=2)
    source = _to_tensor(network, image)
    sources, descriptors = source.expand(COPIES_PER_BATCH, -1, -1, -1), []
    with torch.device(source.device):
        for index, (alterations, scale, is_square) in enumerate(COPY_BATCHES):
            size = scale_to_short_side(
                source.shape[2:], round(scale * resolution / THUMBNAIL_FACTOR)
            )
            size = (min(size), min(size)) if is_square else size
            rng = BatchRng(COPIES_PER_BATCH, "copies", index, *seed)
            views = sample_views(rng, sources, size, alterations)
            descriptors.append(network(views.contiguous(memory_format=torch.channels_last), 2))
    return torch.cat(descriptors).cpu()


def _scale_size(image: Image.Image, short_side: int) -> tuple[int, int]:
    """Return a (height, width) for enrollment, in which a panorama is squeezed."""
    height, width = scale_to_short_side((image.height, image.width), short_side, THUMBNAIL_FACTOR)
    return min(height, MAX_ASPECT_RATIO * width), min(width, MAX_ASPECT_RATIO * height)


def _to_tensor(network: CopyDescriptor, image: Image.Image) -> Tensor:
    pixels = torch.from_numpy(to_array(image))[None].to(network.stem.weight.device)
    return to_float(pixels).contiguous(memory_format=torch.channels_last)
