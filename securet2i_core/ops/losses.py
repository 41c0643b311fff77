"""Losses without batch reduction: each returns one value for each image."""

import torch
import torch.nn.functional as F
from torch import Tensor

from securet2i_core.utils.device import get_device


def l1_loss(a: Tensor, b: Tensor) -> Tensor:
    """Return the mean absolute error (B,) between two (B, ...) tensors."""
    return (a - b).abs().flatten(1).mean(1)


def mse_loss(a: Tensor, b: Tensor) -> Tensor:
    """Return the mean squared error (B,) between two (B, ...) tensors."""
    return (a - b).square().flatten(1).mean(1)


def directional_clip_loss(edited: Tensor, original: Tensor, text_direction: Tensor) -> Tensor:
    """Return DiffusionCLIP's loss (B,), -log((1 + cos) / 2), of unit embeddings (B, D).

    It stays finite if `edited` equals `original`, or if the change opposes `text_direction`."""
    change = edited - original
    cosine = (change / (change.norm(dim=1, keepdim=True) + 1e-7) * text_direction).sum(1)
    return -torch.log(((1 + cosine) / 2).clamp(min=1e-4))


class IdentityLoss:
    """Cosine distance (B,) between the face embeddings of aligned portraits (B, 3, R, R)."""

    def __init__(self, name: str) -> None:
        import timm  # Slow to import, and few runs need it.

        model = timm.create_model(name, pretrained=True)
        self.model = model.eval().requires_grad_(False).to(get_device())

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        return 1 - F.cosine_similarity(self._embed_face(a), self._embed_face(b))

    def _embed_face(self, x: Tensor) -> Tensor:
        # The face's bounding box in a 256-pixel CelebA-HQ portrait.
        top, bottom, left, right = (edge * x.shape[-1] // 256 for edge in (35, 223, 32, 220))
        return self.model(F.adaptive_avg_pool2d(x[:, :, top:bottom, left:right], 112)).float()
