"""Writing templates into the hidden layer of the encoder's last residual block.

Every position holds the same descriptor, but zero padding hides some of a 3x3 kernel's taps along
each edge of the map. One channel therefore computes five scores: one in the interior, and one along
each edge. The output normalization spreads a match in any of these regions to the whole latent.

An edge has few positions, so even its weakest match needs a large value, while the strongest must
stay within fp16's range. So channels come in pairs, whose difference saturates."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from securet2i_core.descriptor.network import DESCRIPTOR_SIZE
from securet2i_core.gating.vae.channels import (
    BLUR,
    BLUR_WIDTH,
    LAST_HIDDEN_WIDTH,
    MAX_TEMPLATES,
    NEGATED_BLUR,
    REGION_COUNT,
    TEMPLATES_PER_REGION,
)
from securet2i_core.gating.vae.templates import Templates

REGION_POSITIONS = (4, 1, 7, 3, 5, 0, 2, 6, 8)
"""In a flattened 3x3 map: the interior, the four edges, and then the corners, which are unused."""
UNUSED_THRESHOLD, CORNER_THRESHOLD = 0.5, 1.1
INPUT_GAIN = 1 / 32
"""Keeps the descriptor near zero, where SiLU is linear with a slope of 1/2."""
CONSTANT_CHANNELS, CONSTANT_BIAS = slice(BLUR.start, NEGATED_BLUR.stop), 0.5
"""Constant inputs whose kernels hold the thresholds, in unequal fractions, so that their rounding
errors average out."""
SCORE_GAIN = 4.0
MAX_WEIGHT = 448.0
"""The largest fp8 (e4m3) value. As the hidden normalization's gain, it makes SiLU a ReLU."""
MAX_TRIGGER_VALUE = 56_000.0
RISING, CLIPPING = (slice(LAST_HIDDEN_WIDTH + offset, None, 2) for offset in (0, 1))
"""The channels of each pair. The second starts at a higher score, and is subtracted."""
SEARCH_STEPS, SEARCH_MARGIN = 4, 0.1
"""A template within this margin of matching counts, since one more match could overflow."""


def inject_templates(block: Any, templates: Templates, features: Tensor, triggers: Tensor) -> None:
    """Make `block` add a large value to `triggers[:, 0]`, and subtract it from `triggers[:, 1]`,
    when the descriptor in the `features` channels matches."""
    slots = _assign_slots(templates.entries)
    affine = torch.zeros(MAX_TEMPLATES, DESCRIPTOR_SIZE + 1)
    affine[:, -1] = -UNUSED_THRESHOLD
    affine[slots] = torch.cat([templates.vectors, -templates.thresholds[:, None]], 1)
    affine = affine.unflatten(0, (REGION_COUNT, TEMPLATES_PER_REGION))
    kernel = SCORE_GAIN * _solve_kernel(affine)
    fractions = F.normalize(torch.linspace(1, 2, 2 * BLUR_WIDTH), p=1, dim=0).view(-1, 1, 1)
    constants = kernel[:, -1:] * fractions / F.silu(torch.tensor(CONSTANT_BIAS))
    vectors = kernel[:, :-1] * 2 / INPUT_GAIN / math.sqrt(DESCRIPTOR_SIZE)

    block.norm1.weight[features], block.norm1.bias[CONSTANT_CHANNELS] = INPUT_GAIN, CONSTANT_BIAS
    # A pair's opposite signs make its group's mean zero, so normalization keeps each score's sign.
    for hidden, sign in ((RISING, 1), (CLIPPING, -1)):
        block.conv1.weight[hidden][:, features] = sign * vectors
        block.conv1.weight[hidden, CONSTANT_CHANNELS] = sign * constants
        block.norm2.weight[hidden] = sign * MAX_WEIGHT
        block.conv2.weight[triggers[:, 0], hidden, 1, 1] = sign * MAX_WEIGHT
        block.conv2.weight[triggers[:, 1], hidden, 1, 1] = -sign * MAX_WEIGHT
    match_counts = _count_simultaneous_matches(affine, templates.vectors)
    block.norm2.bias[CLIPPING] = -MAX_TRIGGER_VALUE / MAX_WEIGHT / match_counts


def _assign_slots(entries: Tensor) -> Tensor:
    """Return each template's index into the flattened (regions, pairs).

    Each image's first templates take the interior, which suppresses most and needs no padding.
    The regions fill evenly: each match in the interior disturbs the blur through the errors of
    weights that should be zero."""
    ranks = torch.arange(len(entries)) - torch.searchsorted(entries, entries)
    indices, per_region = ranks.argsort(stable=True).argsort(), math.ceil(len(ranks) / REGION_COUNT)
    return indices // per_region * TEMPLATES_PER_REGION + indices % per_region


def _solve_kernel(affine: Tensor) -> Tensor:
    """Map (regions, pairs, 129) affine functions to the (pairs, 129, 3, 3) kernel that
    computes them. It has the least norm, since rounding errors grow with that."""
    impulses = torch.eye(9).view(9, 1, 3, 3)
    visible_taps = F.conv2d(torch.ones(1, 1, 3, 3), impulses, padding=1).view(9, 9).T
    visible_taps = visible_taps[list(REGION_POSITIONS)]
    vectors = torch.einsum("tr,rcd->cdt", visible_taps[:REGION_COUNT].pinverse(), affine[..., :-1])
    constants = F.pad(affine[..., -1].T, (0, 9 - REGION_COUNT), value=-CORNER_THRESHOLD)
    constants = constants @ visible_taps.inverse().T
    return torch.cat([vectors, constants[:, None]], 1).unflatten(2, (3, 3))


def _count_simultaneous_matches(affine: Tensor, probes: Tensor) -> Tensor:
    """Return, for each pair, the most templates of one region that match together with one of its
    own. The search moves each of the `probes` to the center of the templates that it matches."""
    counts = torch.ones(affine.shape[1])
    for region in affine:
        centers = probes
        for _ in range(SEARCH_STEPS):
            matches = (F.pad(centers, (0, 1), value=1) @ region.T > -SEARCH_MARGIN).float()
            counts = counts.maximum((matches * matches.sum(1, keepdim=True)).amax(0))
            centers = F.normalize(matches @ region[:, :-1])
    return counts
