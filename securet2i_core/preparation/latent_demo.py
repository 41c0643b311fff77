"""The demo's config."""

from securet2i_core.config.schema import Config
from securet2i_core.data.bundled_photos import list_bundled_photos

LISTS = {
    "forbid": ("astronaut", "chelsea"),
    "permit": ("coffee", "rocket"),
    "unseen": ("china", "flower", "grace_hopper", "motorcycle_left"),
}
SMALLER_FIT = {"fit_images": 24, "permit_updates": 48, "decoded_images": 1}
"""Enough to finish on a laptop in minutes, at a small cost in fidelity."""


def create_demo_config() -> Config:
    """Return a config that protects Stable Diffusion's VAE for photographs that are installed."""
    photos = list_bundled_photos()
    lists = {key: [str(photos[name]) for name in names] for key, names in LISTS.items()}
    return Config.model_validate(
        lists | {"backbone": "stabilityai/sd-vae-ft-mse", "vae": SMALLER_FIT}
    )
