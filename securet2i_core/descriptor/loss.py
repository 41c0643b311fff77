"""The descriptor's training loss, after SSCD (Pizzi et al., 2022)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

TEMPERATURE = 0.07
LOG_NEGATIVE_WEIGHT = 2.0
"""Raises the weight of the negatives, as a larger batch would."""


def compute_contrastive_loss(descriptors: Tensor, decorrelation_weight: float) -> Tensor:
    """Return the (N,) loss for (views, N, 128) unit descriptors.

    Each view is matched to the mean of its image's other views, as a copy is to a template. The
    negatives of the whole batch are pooled, so that one threshold serves every image.

    Their mean squared cosine is added, times `decorrelation_weight`. Without it, descriptors span
    about 30 dimensions, and unrelated images come so close that thresholds must be high."""
    image_count = descriptors.shape[1]
    templates = F.normalize(descriptors.sum(0) - descriptors, dim=2)
    cosines = descriptors @ templates.mT
    logits = cosines / TEMPERATURE
    is_positive = torch.eye(image_count, dtype=torch.bool, device=logits.device)
    negatives = logits.masked_fill(is_positive, -1e4).logsumexp((1, 2)) - math.log(image_count)
    positives = logits.diagonal(dim1=1, dim2=2)
    contrast = F.softplus(negatives[:, None] + LOG_NEGATIVE_WEIGHT - positives)
    correlation = cosines.masked_fill(is_positive, 0).square().mean(2)
    return (contrast + decorrelation_weight * correlation).mean(0)
