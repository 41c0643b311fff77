"""Trains the test workspace's small DDPM UNet on `factories.make_images`, and stores it.

Usage: python tests/stored/make_backbone.py"""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F

sys.path.insert(0, str(Path(__file__).parents[1]))
from factories import STORED_DIRECTORY, make_images, make_random_unet

from securet2i_core.networks.weights import save_unet
from securet2i_core.ops import schedule
from securet2i_core.ops.blur import apply_reference_blur
from securet2i_core.ops.pixels import to_float


def train_unet():
    """The gate's steering vectors rely on a backbone that can blur as well as denoise. This one is
    too small to learn that unaided, so half of each batch has a bias that selects a blur target."""
    torch.manual_seed(0)
    unet, images, updates = make_random_unet(), to_float(make_images(512, seed=99)), 400
    is_blurred, bias = torch.arange(16).view(-1, 1, 1, 1) < 8, torch.randn(32, 1, 1)
    hooks = [
        b.resnets[0].register_forward_hook(lambda *call: call[2] + is_blurred * bias)
        for b in unet.up_blocks[1:]
    ]
    optimizer = torch.optim.Adam(unet.parameters(), fused=True)
    for update in range(updates):
        optimizer.param_groups[0]["lr"] = 4e-3 * min((update + 1) / 10, 1 - update / updates)
        x, t = images[torch.randint(512, (16,))], torch.randint(20, 600, (16,))
        x_t = schedule.add_noise(x, t, torch.randn_like(x))
        noise = schedule.compute_implied_noise(
            x_t, t, torch.where(is_blurred, apply_reference_blur(x), x)
        )
        F.smooth_l1_loss(unet(x_t, t).sample, noise).backward()
        optimizer.step()
        optimizer.zero_grad()
    for hook in hooks:
        hook.remove()
    return unet


if __name__ == "__main__":
    save_unet(train_unet(), STORED_DIRECTORY / "backbone")
