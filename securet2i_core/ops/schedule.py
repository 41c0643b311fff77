"""The noise schedule and the DDIM step (Song et al., 2021). Images are floats in [-1, 1]."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

TIMESTEPS = 1000
ALPHA_BAR = torch.cumprod(1 - torch.linspace(1e-4, 0.02, TIMESTEPS, dtype=torch.float64), 0).float()

type Timestep = int | Tensor
type NoiseSampler = Callable[[], Tensor]
"""Each call returns new standard normal noise in the batch's shape."""


def get_alpha_bar(t: Timestep, like: Tensor) -> Tensor:
    """Return the cumulative alpha product at `t`, as (B or 1, 1, 1, 1) on the device of `like`."""
    index = t.to(like.device) if isinstance(t, Tensor) else t
    return _get_device_schedule(like.device)[index].view(-1, 1, 1, 1)


@cache
def _get_device_schedule(device: torch.device) -> Tensor:
    """Cache the schedule on `device`, because each host-device copy synchronizes the GPU."""
    return ALPHA_BAR.to(device)


def get_sigma(t: Tensor) -> Tensor:
    """Return the noise-to-signal ratio sqrt((1 - alpha_bar) / alpha_bar), as (B or 1, 1, 1, 1)."""
    alpha_bar = get_alpha_bar(t, t)
    return ((1 - alpha_bar) / alpha_bar).sqrt()


def add_noise(x: Tensor, t: Timestep, noise: Tensor | float) -> Tensor:
    """Return `x_t` of the forward process, for clean images `x` (B, C, H, W)."""
    alpha_bar = get_alpha_bar(t, x)
    return alpha_bar.sqrt() * x + (1 - alpha_bar).sqrt() * noise


def compute_implied_noise(x_t: Tensor, t: Timestep, x: Tensor) -> Tensor:
    """Return the noise (B, C, H, W) for which `add_noise(x, t, noise)` equals `x_t`."""
    alpha_bar = get_alpha_bar(t, x)
    return (x_t - alpha_bar.sqrt() * x) / (1 - alpha_bar).sqrt()


def predict_x0(x_t: Tensor, t: Timestep, noise: Tensor) -> Tensor:
    """Return the clean images (B, C, H, W) that `noise` implies, unclipped as in the editors."""
    alpha_bar = get_alpha_bar(t, x_t)
    return (x_t - (1 - alpha_bar).sqrt() * noise) / alpha_bar.sqrt()


def ddim_step(
    x0: Tensor, direction: Tensor, t: int, s: int, eta: float, noise: NoiseSampler
) -> Tensor:
    """Return the sample (B, C, H, W) at timestep `s` < `t`, by DDIM's equation 12."""
    if eta == 0:
        return add_noise(x0, s, direction)
    alpha_t, alpha_s = ALPHA_BAR[t], ALPHA_BAR[s]
    std = eta * ((1 - alpha_t / alpha_s) * (1 - alpha_s) / (1 - alpha_t)).sqrt()
    return alpha_s.sqrt() * x0 + (1 - alpha_s - std**2).sqrt() * direction + std * noise()


def get_timesteps(t0: int, count: int) -> list[int]:
    """Return up to `count` evenly spaced timesteps from 0 to `t0`, or [t0] if `count` is 1."""
    return sorted({t0 * i // (count - 1) for i in range(count)}) if count > 1 else [t0]
