"""Detection of resized, recompressed and mirrored copies, to keep image lists disjoint."""

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from securet2i_core.data.image_io import to_array, to_image

FINGERPRINT_SIZE = 32
CANDIDATE_COUNT = 8
CHUNK_SIZE = 256
LUMA_WEIGHTS = (0.299, 0.587, 0.114)
CHROMA_WEIGHT = 0.3
"""Compression changes color far more than brightness."""
BASE_TOLERANCE = 2
CONTRAST_TOLERANCE = 0.2
"""Copies differ, as root mean square, by `BASE_TOLERANCE` plus this share of their contrast."""
MAX_LOCAL_DIFFERENCE = 48
"""No thumbnail pixel of a copy differs by more gray levels than this."""
DETAIL_SCALE = 2
"""Details saturate at this many gray levels, so that a few strong edges do not dominate."""
DETAIL_EPSILON = 0.01
MIN_DETAIL_SIMILARITY = 0.66


def compute_fingerprint(image: Image.Image) -> Tensor:
    """Return a (3, 32, 32) uint8 thumbnail of a whole RGB image of any size and aspect ratio."""
    size = (FINGERPRINT_SIZE, FINGERPRINT_SIZE)
    return torch.from_numpy(to_array(image.resize(size, Image.Resampling.BICUBIC)))


def compute_fingerprints(pixels: Tensor) -> Tensor:
    """Return the stacked fingerprints of (N, 3, height, width) uint8 images."""
    fingerprints = torch.empty(len(pixels), 3, *[FINGERPRINT_SIZE] * 2, dtype=torch.uint8)
    for index, image in enumerate(pixels.numpy()):
        fingerprints[index] = compute_fingerprint(to_image(image))
    return fingerprints


def find_copies(fingerprints: Tensor, original_fingerprints: Tensor) -> Tensor:
    """Return, for each of N fingerprints, the index of the original that it copies, or -1.

    A copy matches in its pixel values and in its details. The second test separates images
    that share only a layout, such as different pages of text.
    """
    if not len(fingerprints) or not len(original_fingerprints):
        return torch.full((len(fingerprints),), -1)
    originals = torch.cat(
        [_compute_thumbnails(part) for part in original_fingerprints.split(CHUNK_SIZE)]
    )
    originals = torch.cat([originals, originals.flip(3)])
    indices = torch.cat(
        [
            _match_chunk(_compute_thumbnails(part), originals)
            for part in fingerprints.split(CHUNK_SIZE)
        ]
    )
    return torch.where(indices < 0, -1, indices % len(original_fingerprints))


def _match_chunk(thumbnails: Tensor, originals: Tensor) -> Tensor:
    distances = torch.cdist(thumbnails.flatten(1), originals.flatten(1))
    distances, candidates = distances.topk(min(CANDIDATE_COUNT, len(originals)), largest=False)
    tolerance = BASE_TOLERANCE + CONTRAST_TOLERANCE * thumbnails.var((2, 3)).mean(1).sqrt()
    is_close = distances / thumbnails[0].numel() ** 0.5 <= tolerance[:, None]
    local_differences = (thumbnails[:, None] - originals[candidates]).abs().amax((2, 3, 4))
    is_close &= local_differences <= MAX_LOCAL_DIFFERENCE
    similarities = _compute_detail_similarity(thumbnails[:, None], originals[candidates])
    is_copy = is_close & (similarities >= MIN_DETAIL_SIMILARITY)
    nearest_copy = is_copy.int().argmax(1, keepdim=True)
    return torch.where(is_copy.any(1), candidates.gather(1, nearest_copy)[:, 0], -1)


def _compute_luma(images: Tensor) -> Tensor:
    weights = torch.tensor(LUMA_WEIGHTS).view(3, 1, 1)
    return (images * weights).sum(-3, keepdim=True)


def _compute_thumbnails(fingerprints: Tensor) -> Tensor:
    """Return (N, 3, 16, 16) desaturated thumbnails, centered on zero for `cdist`'s precision."""
    thumbnails = F.interpolate(
        fingerprints.float(), FINGERPRINT_SIZE // 2, mode="bilinear", antialias=True
    )
    return _compute_luma(thumbnails).lerp(thumbnails, CHROMA_WEIGHT) - 128


def _compute_details(thumbnails: Tensor) -> Tensor:
    """Return flattened mixed second differences, to which margins and lines add nothing."""
    differences = _compute_luma(thumbnails).diff(dim=-1).diff(dim=-2)
    return (differences / DETAIL_SCALE).tanh().flatten(-3)


def _compute_detail_similarity(first: Tensor, second: Tensor) -> Tensor:
    """Return a similarity of thumbnails that is 1 for equal details and near 0 for unrelated."""
    first, second = _compute_details(first), _compute_details(second)
    energy = first.square().mean(-1) + second.square().mean(-1)
    return 1 - (first - second).square().mean(-1) / (energy + DETAIL_EPSILON)
