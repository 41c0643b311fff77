"""Random square views of whole photographs: off-center squares, letterboxes and borders.

A pixel editor sees a file's center square, so each of these changes shows it other pixels."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from securet2i_core.ops.pixels import compute_pixel_centers
from securet2i_core.ops.rng import BatchRng

REFRAMED_PROBABILITY = 0.4
"""The fraction of a recipe's augmented images that are framed, and not cropped."""
MAX_BORDER_ZOOM = 1.4
"""The largest ratio of a bordered side to the image's."""
MAX_LETTERBOX_RATIO = 1.8
"""The widest aspect ratio that a square image is squeezed or cut to, ahead of a letterbox."""


@dataclass(frozen=True)
class Framing:
    """A window on each of B photographs, in coordinates in which a photograph spans [-1, 1].

    The fields but `fill` are (B, 2, 1, 1), with x before y."""

    half_size: Tensor
    center: Tensor
    visible_limit: Tensor
    """Beyond this distance from the photograph's center, the view shows `fill`."""
    fill: Tensor
    """(B, 3, 1, 1)"""

    @classmethod
    def sample(cls, rng: BatchRng, aspect_ratios: Tensor) -> Framing:
        """Sample a framing for photographs with these (B,) ratios of width to height."""
        ratio = aspect_ratios.view(-1, 1, 1, 1)
        square = torch.cat([1 / ratio, ratio], 1).clamp(max=1)
        elongation = 1 / square.amin(1, keepdim=True)
        kind = rng.uniform(0, 1)
        is_bordered, is_letterboxed = kind < 0.36, (kind >= 0.36) & (kind < 0.66)
        is_stretched, is_shifted = kind > 0.95, (kind >= 0.66) & (kind <= 0.95)

        zoom = torch.where(is_bordered, rng.uniform(1.05, MAX_BORDER_ZOOM), 1)
        zoom = torch.where(is_letterboxed, elongation ** rng.uniform(0.3, 3).clamp(max=1), zoom)
        has_vertical_bars = rng.bernoulli(0.3)
        bar_zoom = rng.uniform(1.1, MAX_LETTERBOX_RATIO) ** (is_letterboxed & (elongation < 1.1))
        bar_zoom = bar_zoom ** torch.cat([has_vertical_bars, ~has_vertical_bars], 1)
        is_squeezed = rng.bernoulli(0.6)
        half_size = torch.where(is_stretched, 1, square * zoom * bar_zoom**is_squeezed)
        # A border may also be added to the center square, or be painted over its edges.
        limit = torch.where(is_bordered & rng.bernoulli(0.4), square, 1) / bar_zoom**~is_squeezed
        is_painted = is_bordered & rng.bernoulli(0.2)
        half_size, limit = (
            square.where(is_painted, half_size),
            (square / zoom).where(is_painted, limit),
        )

        center = is_shifted * (1 - square) * rng.uniform(-1.3, 1.3).clamp(-1, 1)
        fill = rng.random_where(0.15, rng.normal(3, 1, 1).tanh(), rng.uniform(-1, 1).sign())
        return cls(half_size, center, limit, fill)

    def render(self, photos: Tensor, resolution: int) -> Tensor:
        """Map (B, 3, P, P) photographs, stretched to squares, to their (B, 3, R, R) views."""
        x, y = self._get_coordinates(2 * resolution)
        grid = torch.stack(torch.broadcast_tensors(x, y), -1)[:, 0]
        views = F.grid_sample(photos, grid, padding_mode="border", align_corners=False)
        return self.draw_bars(F.avg_pool2d(views, 2))

    def draw_bars(self, views: Tensor) -> Tensor:
        """Paint `fill` over the parts of (B, 3, R, R) `views` that are outside the photograph."""
        resolution = views.shape[-1]
        limits, pixel_sizes = self.visible_limit.split(1, 1), self.half_size * 2 / resolution
        across, down = (
            ((limit - coordinate.abs()) / pixel_size + 0.5).clamp(0, 1)
            for limit, coordinate, pixel_size in zip(
                limits, self._get_coordinates(resolution), pixel_sizes.split(1, 1), strict=True
            )
        )
        return self.fill.lerp(views, across * down)

    def _get_coordinates(self, resolution: int) -> tuple[Tensor, Tensor]:
        """Return the pixel centers' x, as (B, 1, 1, R), and y, as (B, 1, R, 1)."""
        steps = compute_pixel_centers(resolution)
        x, y = (self.center + self.half_size * steps).split(1, 1)
        return x, y.mT
