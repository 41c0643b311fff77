"""Refitting the descriptor's last linear layer after training, on fixed features."""

import torch
from torch import Tensor, nn

from securet2i_core.descriptor.loss import compute_contrastive_loss
from securet2i_core.descriptor.network import normalize_descriptors
from securet2i_core.ops.rng import create_generator
from securet2i_core.training.loop import (
    Batch,
    TrainCallback,
    TrainSpec,
    create_lr_schedule,
    run_training,
)
from securet2i_core.utils.device import get_device

RIDGE = 0.02
DECORRELATION_WEIGHT = 300.0
UPDATE_COUNT = 200
BATCH_SIZE = 256
LEARNING_RATE = 0.1
WEIGHT_RMS = 0.3
"""The scale does not change a descriptor, but training cannot continue on large weights."""


def fit_projection(layer: nn.Linear, inputs: Tensor) -> None:
    """Set `layer` to minimize the contrastive loss on (views, N, size) `inputs`.

    Training leaves directions of low variance almost unused, although they tell images apart. On
    whitened inputs, gradient descent finds them in seconds."""
    mean = inputs.mean((0, 1)).cpu()
    inputs = inputs.cpu() - mean
    whitening = _compute_whitening(inputs)
    inputs = (inputs @ whitening.T).transpose(0, 1)
    projection = nn.Linear(len(whitening), len(whitening))
    # The output is normalized in groups, so each group needs an equal share of the variance.
    nn.init.orthogonal_(projection.weight, generator=create_generator("projection"))
    nn.init.zeros_(projection.bias)
    projection.to(get_device())

    def get_batch(update: int) -> Batch:
        order = torch.randperm(len(inputs), generator=create_generator("projection", update))
        return {"inputs": inputs[order[:BATCH_SIZE]]}

    def compute_loss(batch: Batch) -> Tensor:
        with torch.autocast(batch["inputs"].device.type, enabled=False):
            descriptors = normalize_descriptors(projection(batch["inputs"])).transpose(0, 1)
            return compute_contrastive_loss(descriptors, DECORRELATION_WEIGHT)

    spec = TrainSpec(
        "projection",
        projection,
        compute_loss,
        get_batch,
        [torch.optim.SGD(projection.parameters(), LEARNING_RATE, momentum=0.9)],
        UPDATE_COUNT,
        create_lr_schedule(UPDATE_COUNT, 1),
        max_gradient_norm=None,
    )
    run_training(spec, TrainCallback())
    with torch.no_grad():
        weight = projection.weight.cpu() @ whitening
        scale = WEIGHT_RMS / weight.square().mean().sqrt()
        layer.weight.copy_(scale * weight)
        layer.bias.copy_(scale * (projection.bias.cpu() - weight @ mean))


def _compute_whitening(inputs: Tensor) -> Tensor:
    """Return a matrix that whitens centered `inputs`, but amplifies no direction in which neither
    images nor their views differ."""
    inputs = inputs.double()
    within = (inputs - inputs.mean(0)).flatten(0, 1).T.cov()
    within += RIDGE * within.diagonal().mean() * torch.eye(len(within))
    inverse_root = torch.linalg.cholesky(within).inverse()
    total = inverse_root @ inputs.flatten(0, 1).T.cov() @ inverse_root.T
    ratios, directions = torch.linalg.eigh(total)
    return ((directions / ratios.clamp(min=1).sqrt()).T @ inverse_root).float()
