"""Scaled dot-product attention, with the faster kernel for the device and the token count."""

import torch.nn.functional as F
from torch import Tensor

MAX_EXPLICIT_TOKENS = 256
"""On a CPU, two matrix products beat the fused kernel on feature maps of up to 16x16."""


def compute_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Return `softmax(scale * query @ key.mT) @ value`. All are (B, heads, tokens, head_dim)."""
    if query.is_cpu and key.shape[2] <= MAX_EXPLICIT_TOKENS:
        return ((query * scale) @ key.mT).softmax(-1) @ value
    return F.scaled_dot_product_attention(query, key, value, scale=scale)
