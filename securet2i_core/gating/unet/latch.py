"""The latch marker: a corner pixel that an open gate writes, so that it opens at the next step.

Blurring removes the detail that the detector recognized, and a stochastic sampler replaces the
rest. The first half of an edit therefore writes the marker, and the second half blurs it away."""

import torch
from torch import Tensor

from securet2i_core.ops import schedule

LATCH_MARKER_AMPLITUDE = 4.0
"""Outside the range of any image, [-1, 1]."""
RAMP_START, RAMP_END = 0.51, 0.59
"""Fractions of t0 between which the marker fades in. A sampler's last step is at t <= t0 / 2."""


def create_latch_marker(resolution: int, thumbnail_resolution: int) -> Tensor:
    """Return a (3, R, R) image that is magenta in the top left thumbnail pixel, and 0 elsewhere."""
    in_corner = torch.arange(resolution) < resolution // thumbnail_resolution
    magenta = torch.tensor([1.0, -1, 1]).view(3, 1, 1)
    return LATCH_MARKER_AMPLITUDE * magenta * in_corner.outer(in_corner)


def get_marker_schedule(t: Tensor, t0: int) -> Tensor:
    """Return 1 for the timesteps `t` that write the marker, with a linear ramp to 0 below them."""
    return ((t / t0 - RAMP_START) / (RAMP_END - RAMP_START)).clamp(0, 1)


def get_marker_fraction(t: Tensor, t0: int, eta: Tensor, latent_fraction: Tensor | float) -> Tensor:
    """Return the marker's relative amplitude (B, 1, 1, 1) in samples at timesteps `t` (B,).

    `latent_fraction` is the fraction of the initial latent that each sample still contains."""
    ramp_sigma = schedule.get_sigma(torch.tensor(int(RAMP_START * t0)))
    remaining = (schedule.get_sigma(t) / ramp_sigma).clamp(max=1) ** (1 + eta**2)
    return (remaining - latent_fraction).relu()
