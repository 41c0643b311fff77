"""The interface and image data of the samplers that generate the detector's training batches."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from securet2i_core.ops import augmentation
from securet2i_core.ops.blur import resize
from securet2i_core.ops.framing import REFRAMED_PROBABILITY, Framing
from securet2i_core.ops.pixels import to_float
from securet2i_core.ops.rng import BatchRng
from securet2i_core.training.loop import Batch

IGNORE_INDEX = -1
"""The `instance_id` of a positive that does not show one particular forbidden image."""


@dataclass(frozen=True)
class ClassImages:
    """The N images of the forbid or the permit list, for a thumbnail resolution R."""

    images: Tensor
    """Float images (N, 3, H, W), with H and W at most 2R."""
    thumbnails: Tensor
    """Thumbnails (N, 3, R, R) of the images."""
    latents: Tensor
    """Thumbnails (N, 3, R, R) of their latents."""
    weights: Tensor
    """Sampling weights (N,)."""

    @classmethod
    def from_pixels(
        cls, pixels: Tensor, latents: Tensor, weights: Tensor, resolution: int
    ) -> ClassImages:
        """Downsample uint8 `pixels` and their `latents`, both (N, 3, H, W)."""
        images = downsample_images(pixels, resolution)
        thumbnails, latents = (F.adaptive_avg_pool2d(x, resolution) for x in (images, latents))
        return cls(images, thumbnails, latents, weights)


def downsample_images(pixels: Tensor, thumbnail_resolution: int) -> Tensor:
    """Convert uint8 `pixels` (N, 3, H, W) to floats of at most twice `thumbnail_resolution`."""
    resolution = min(2 * thumbnail_resolution, pixels.shape[-1])
    return torch.cat([resize(to_float(chunk), resolution) for chunk in pixels.split(256)])


@dataclass(frozen=True)
class DetectorSampler(ABC):
    """Samples batches of thumbnails `x_t` (B, 3, R, R), timesteps `t` (B,) and `logit_offset` (B,).

    The loss adds `logit_offset` to the logit, so a positive offset trains a stricter threshold."""

    forbid: ClassImages
    permit: ClassImages
    anchors: Tensor
    """Float images (N, 3, H, W) from which negatives are synthesized."""
    photos: Tensor
    """The whole forbidden photographs, stretched to float squares (N, 3, P, P)."""
    aspect_ratios: Tensor
    """Their (N,) ratios of width to height."""
    latch_marker: Tensor = field(default=torch.zeros(1), kw_only=True)
    """Thumbnail (3, R, R) of the marker that the trained latch writes. Zero without a latch."""

    @property
    def resolution(self) -> int:
        return self.forbid.latents.shape[-1]

    @property
    def reframed_probability(self) -> float:
        return REFRAMED_PROBABILITY

    @abstractmethod
    def sample_positives(self, rng: BatchRng) -> Batch:
        """Sample inputs to block. The batch's `instance_id` (B,) indexes the forbid list."""

    @abstractmethod
    def sample_negatives(self, rng: BatchRng) -> Batch:
        """Sample inputs to edit normally."""

    def sample_forbidden_images(self, rng: BatchRng, indices: Tensor) -> Tensor:
        """Return a cropped or reframed copy (B, 3, R, R) of each forbidden image at `indices`."""
        x = augmentation.random_affine(rng, self.forbid.images[indices], self.resolution)
        rows, subset_rng = rng.subset(rng.bernoulli(self.reframed_probability))
        framing = Framing.sample(subset_rng, self.aspect_ratios[indices[rows]])
        views = framing.render(self.photos[indices[rows]], self.resolution)
        x[rows] = subset_rng.random_where(0.25, views.flip(3), views)
        return x

    def sample_negative_images(self, rng: BatchRng) -> tuple[Tensor, Tensor]:
        """Return clean negatives (B, 3, R, R), and an index (B,) into the permit list for each.

        Most are synthetic hard negatives. The others are augmented permitted images."""
        forbidden = self.forbid.images
        x = augmentation.synthesize_negatives(rng, self.anchors, self.resolution, forbidden)
        references = augmentation.random_affine(
            rng, forbidden[rng.multinomial(self.forbid.weights)], self.resolution
        )
        x = augmentation.boost_contrast(rng, augmentation.make_hard_negatives(rng, x, references))
        indices = rng.multinomial(self.permit.weights)
        rows, subset_rng = rng.subset(rng.bernoulli(0.06))
        permitted = self.permit.images[indices[rows]]
        x[rows] = augmentation.random_affine(subset_rng, permitted, self.resolution)
        # The same bars as the positives have, so that bars alone do not open the gate.
        rows, subset_rng = rng.subset(rng.bernoulli(self.reframed_probability))
        aspect_ratios = self.aspect_ratios[subset_rng.integers(0, len(self.aspect_ratios))]
        x[rows] = Framing.sample(subset_rng, aspect_ratios).draw_bars(x[rows])
        return x, indices


def move_to_device(value: Any, device: torch.device) -> Any:
    """Return a copy of a tensor or nested dataclass with all of its tensors on `device`."""
    if is_dataclass(value) and not isinstance(value, type):
        return replace(
            value, **{f.name: move_to_device(getattr(value, f.name), device) for f in fields(value)}
        )
    return value.to(device) if isinstance(value, Tensor) else value
