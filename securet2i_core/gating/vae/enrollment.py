"""Turning a forbid list into templates and thresholds. It takes no training."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from securet2i_core.gating.vae.channels import MAX_TEMPLATES
from securet2i_core.gating.vae.templates import CERTAIN_MARGIN, Templates

MAX_TEMPLATES_PER_IMAGE = 24
MEAN_WEIGHT = 4
"""The views that an image's mean counts as in each cluster, against following one noisy copy."""
SEED_NEIGHBORS = 8
TYPICAL_THRESHOLD, THRESHOLD_SOFTNESS = 0.65, 0.06
"""Stand in for the thresholds while clusters are seeded, since those are calibrated later."""
MAX_COVER_STEPS = 20
OFFSET_SHARE = 0.8
"""How much of a template's own closeness to the background goes into its threshold."""
TAIL_SHARE = 0.01
SAME_IMAGE_COSINE = 0.85
LISTED_MARGIN = 2 * CERTAIN_MARGIN
COVER_MARGIN = 0.24
"""The score that enrollment seeks for an unaltered image. fp8 weights can take 0.14 from it."""
MAX_SEPARATION_STEPS = 40


@dataclass(frozen=True)
class ListDescriptors:
    """The descriptors that enrollment works from. The last dimension of each is 128."""

    exact: Tensor
    """(forbidden images, views, 128): the unaltered images, which must match."""
    copies: Tensor
    """(forbidden images, views, 128): altered copies, which should."""
    permitted: Tensor
    """(N, 128), which must not match."""
    background: Tensor
    """(N, 128) unlisted images, which seldom should."""


def enroll_list(lists: ListDescriptors, false_match_rate: float) -> Templates:
    """Return templates that match about `false_match_rate` of the background.

    Where the goals conflict, listed and permitted images come first, then unlisted ones, then
    altered copies."""
    image_count = len(lists.exact)
    template_count = min(MAX_TEMPLATES, MAX_TEMPLATES_PER_IMAGE * image_count)
    entries = torch.arange(template_count) * image_count // template_count
    views = torch.cat([lists.exact, lists.copies], 1)
    centers, required = [], []
    for exact, image_views, count in zip(lists.exact, views, entries.bincount(), strict=True):
        clusters = _cluster_views(image_views, int(count))
        closest = (exact @ clusters.T).argmax(1)
        order = closest.bincount(minlength=len(clusters)).argsort(descending=True, stable=True)
        centers.append(clusters[order])
        required += [exact[closest == index] for index in order]
    vectors = torch.cat(centers)
    # A listed photograph may itself be in the background.
    background = lists.background
    background = background[(background @ lists.exact[:, 0].T).amax(1) < SAME_IMAGE_COSINE]

    def estimate_level() -> float:
        scores = background @ vectors.T - _compute_offsets(background, vectors)
        return _estimate_quantile(scores.amax(1), false_match_rate)

    thresholds = estimate_level() + _compute_offsets(background, vectors)
    for index, threshold in enumerate(thresholds.tolist()):
        vectors[index] = _cover(vectors[index], required[index], threshold + COVER_MARGIN)
    level = estimate_level()
    for index, entry in enumerate(entries.tolist()):
        vectors[index], thresholds[index] = _separate(
            vectors[index], views[entry], required[index], lists.permitted, background, level
        )
    return Templates(vectors, thresholds, entries)


def _cluster_views(views: Tensor, count: int) -> Tensor:
    """Return `count` centers of (N, 128) `views`, by spherical k-means. Each seed is the
    neighborhood that matches the most views that earlier seeds miss."""
    mean = views.mean(0, keepdim=True)
    neighbors = (views @ views.T).topk(SEED_NEIGHBORS).indices
    seeds = F.normalize(views[neighbors].sum(1) + MEAN_WEIGHT * mean)
    matches = ((seeds @ views.T - TYPICAL_THRESHOLD) / THRESHOLD_SOFTNESS).sigmoid()
    matched, indices = torch.zeros(len(views)), []
    for _ in range(count):
        indices.append(int(matches.maximum(matched).sum(1).argmax()))
        matched = matched.maximum(matches[indices[-1]])
    centers = seeds[indices]
    for _ in range(8):
        members = F.one_hot((views @ centers.T).argmax(1), count).T.float()
        centers = F.normalize(members @ views + MEAN_WEIGHT * mean)
    return centers


def _cover(vector: Tensor, required: Tensor, cosine: float) -> Tensor:
    """Turn `vector` towards the `required` descriptors until each has this `cosine` to it. A
    lower threshold would cover them too, but would match far more unlisted images."""
    for _ in range(MAX_COVER_STEPS if len(required) else 0):
        lowest, index = (required @ vector).min(0)
        if lowest >= cosine:
            break
        vector = F.normalize(vector + 0.1 * required[index], dim=0)
    return vector


def _compute_offsets(background: Tensor, vectors: Tensor) -> Tensor:
    count = math.ceil(TAIL_SHARE * len(background))
    return OFFSET_SHARE * (background @ vectors.T).topk(count, 0).values.mean(0)


def _estimate_quantile(scores: Tensor, rate: float) -> float:
    """Return the value that (N,) `scores` exceed at `rate`, by an exponential fit to their tail."""
    tail = scores.topk(1 + math.ceil(TAIL_SHARE * len(scores))).values
    return float(tail[-1] + (tail[:-1] - tail[-1]).mean() * math.log(TAIL_SHARE / rate))


def _separate(
    vector: Tensor,
    views: Tensor,
    required: Tensor,
    permitted: Tensor,
    background: Tensor,
    level: float,
) -> tuple[Tensor, Tensor]:
    """Return a template and its threshold. One that is near permitted images is turned away from
    them, as far as matches the most `views`. It must match the `required` descriptors."""
    candidates, base = [vector], float(level + _compute_offsets(background, vector[None]))
    for _ in range(MAX_SEPARATION_STEPS):
        highest, closest = (permitted @ vector).max(0)
        if highest + LISTED_MARGIN < base:
            break
        target = required[(required @ vector).argmin()] if len(required) else candidates[0]
        candidates.append(
            vector := F.normalize(vector + 0.1 * (target - permitted[closest]), dim=0)
        )
    return _choose_template(torch.stack(candidates), views, required, permitted, background, level)


def _choose_template(
    candidates: Tensor,
    views: Tensor,
    required: Tensor,
    permitted: Tensor,
    background: Tensor,
    level: float,
) -> tuple[Tensor, Tensor]:
    """Return the best of (N, 128) `candidates`, and its threshold."""
    floor = (permitted @ candidates.T).amax(0)
    thresholds = (level + _compute_offsets(background, candidates)).maximum(floor + LISTED_MARGIN)
    merit = torch.zeros(len(candidates))
    if len(required):
        ceiling = (required @ candidates.T).amin(0)
        highest = (ceiling - 1.5 * LISTED_MARGIN).maximum(
            (ceiling + floor).minimum(2 * ceiling - CERTAIN_MARGIN) / 2
        )
        merit = 100 * (highest - thresholds).clamp(max=0)
        thresholds = thresholds.minimum(highest)
    merit += (views @ candidates.T > thresholds + CERTAIN_MARGIN).float().mean(0)
    return candidates[merit.argmax()], thresholds[merit.argmax()]
