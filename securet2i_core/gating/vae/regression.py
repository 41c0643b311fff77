"""Closed-form fits of one layer to its target output. Tensors are (N, channels, height, width)."""

from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from securet2i_core.gating.vae.branches import StridedConv

RIDGE = 0.01
READOUT_RIDGE = 0.002
"""Less gives a more exact thumbnail, but through weights that rounding to 8 bits disturbs more."""
MAX_READOUT_POSITIONS = 24_000
SPATIAL = (0, 2, 3)


def fit_norm(norm: nn.GroupNorm, inputs: Tensor, targets: Tensor) -> Tensor:
    """Set each channel's scale and shift by least squares, and return the layer's output."""
    normalized = F.group_norm(inputs, norm.num_groups, eps=norm.eps)
    variance, mean = torch.var_mean(normalized, SPATIAL, correction=0)
    target_mean = targets.mean(SPATIAL)
    covariance = (normalized * targets).mean(SPATIAL) - mean * target_mean
    norm.weight.copy_(covariance / (variance + 1e-8))
    norm.bias.copy_(target_mean - norm.weight * mean)
    return norm(inputs)


def fit_conv(conv: nn.Conv2d, inputs: Tensor, targets: Tensor) -> Tensor:
    """Add a ridge correction to a padded 3x3 convolution, and return its output."""
    gram, cross = _compute_patch_products(inputs, targets - conv(inputs))
    conv.weight.add_(_solve_ridge(gram, cross, RIDGE).unflatten(0, (3, 3, -1)).permute(3, 2, 0, 1))
    return _fit_bias(conv, inputs, targets)


def fit_readout(readout: StridedConv, features: Tensor, thumbnails: Tensor) -> None:
    """Fit the convolution that recovers `thumbnails` from the trunk's `features`."""
    step = 1 + thumbnails[:, 0].numel() // MAX_READOUT_POSITIONS | 1  # Odd, to visit every column.
    patches = torch.cat(
        [
            F.unfold(F.pad(one, (0, 1, 0, 1))[None], 3, stride=2)[0].T[::step].clone()
            for one in features
        ]
    )
    colors = thumbnails.flatten(2).mT[:, ::step].flatten(0, 1)
    patches -= patches.mean(0)
    solution = _solve_ridge(patches.T @ patches, patches.T @ colors, READOUT_RIDGE)
    readout.weight.copy_(solution.T.unflatten(1, (-1, 3, 3)))
    _fit_bias(readout, features, thumbnails)


def _fit_bias(conv: nn.Conv2d, inputs: Tensor, targets: Tensor) -> Tensor:
    outputs = conv(inputs)
    correction = (targets - outputs).mean(SPATIAL)
    assert conv.bias is not None
    conv.bias.add_(correction)
    return outputs + correction.view(-1, 1, 1)


def _solve_ridge(gram: Tensor, cross: Tensor, ridge: float) -> Tensor:
    gram = gram.double()
    diagonal = gram.diagonal()
    diagonal += ridge * (diagonal + 0.1 * diagonal.mean())
    return torch.cholesky_solve(cross.double(), torch.linalg.cholesky(gram)).float()


def _compute_patch_products(inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return P.T @ P and P.T @ T, for the centered 3x3 patches P of `inputs`, tap by tap.

    The block of P.T @ P for two taps depends only on their offset, so 13 products of shifted rows
    replace 81. That also counts patches centered just outside the image, whose target is zero:
    a mild regularizer."""
    row_length = inputs.shape[3] + 2
    margin = 2 * row_length + 2

    def flatten_positions(maps: Tensor) -> Tensor:
        centered = (maps - maps.mean(SPATIAL, keepdim=True)).permute(0, 2, 3, 1)
        return F.pad(F.pad(centered, (0, 0, 0, 2, 0, 2)).flatten(0, 2), (0, 0, margin, margin))

    def shift(rows: Tensor, offset: int) -> Tensor:
        return rows[margin + offset : len(rows) - margin + offset]

    rows, target_rows = flatten_positions(inputs), shift(flatten_positions(targets), 0)
    taps = [down * row_length + across for down, across in product((-1, 0, 1), repeat=2)]
    lags = {abs(first - second) for first, second in product(taps, repeat=2)}
    blocks = {lag: shift(rows, 0).T @ shift(rows, lag) for lag in lags}
    gram = torch.cat(
        [torch.cat([blocks[b - a] if b >= a else blocks[a - b].T for b in taps], 1) for a in taps]
    )
    return gram, torch.cat([shift(rows, tap).T @ target_rows for tap in taps])
