"""Choosing which of the stock level's channels the narrowed main path keeps."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from securet2i_core.descriptor.network import GROUP_SIZE
from securet2i_core.networks.vae_topology import LEVEL_WIDTH, LastLevel, get_mean
from securet2i_core.ops.rng import create_generator

MIGRATION_LOSS = 0.02
"""The fraction of a channel's importance that is lost when another group normalizes it."""
STATISTICS_LOSS = 0.3
"""Scales the error that replacing a channel causes in its group's standard deviation."""


@dataclass(frozen=True)
class ChannelCosts:
    """Estimates of the latent's squared error, for each of one normalization's 512 inputs."""

    importance: Tensor
    """If the channel is replaced by its mean."""
    removal: Tensor
    """If it is replaced by its best linear prediction from the other channels."""
    statistics: Tensor
    """From the change in its group's statistics, if another channel takes its index."""
    mean: Tensor
    std: Tensor


@dataclass(frozen=True)
class ChannelSelection:
    """Channel i of the narrowed layer is `scale[i] * stock[source[i]] + shift[i]`."""

    source: Tensor
    scale: Tensor
    shift: Tensor

    def apply(self, maps: Tensor) -> Tensor:
        """Select from (N, 512, h, w) activations."""
        return maps[:, self.source] * self.scale.view(-1, 1, 1) + self.shift.view(-1, 1, 1)

    def truncate(self, width: int) -> ChannelSelection:
        return ChannelSelection(self.source[:width], self.scale[:width], self.shift[:width])


def measure_costs(level: LastLevel, features: Tensor) -> dict[nn.Module, ChannelCosts]:
    """Return the costs for each normalization of the residual blocks and for the output's."""
    norms = [norm for resnet in level.resnets for norm in (resnet.norm1, resnet.norm2)]
    convs = [conv for resnet in level.resnets for conv in (resnet.conv1, resnet.conv2)]
    pairs = list(zip([*norms, level.norm_out], [*convs, level.conv_out], strict=True))
    inputs: dict[nn.Module, Tensor] = {}
    with ExitStack() as hooks, torch.enable_grad():
        for layer in (layer for pair in pairs for layer in pair):
            hook = layer.register_forward_pre_hook(lambda m, args: inputs.update({m: args[0]}))
            hooks.enter_context(hook)
        latents = get_mean(level(features.clone().requires_grad_()))
        probe = torch.randn(latents.shape, generator=create_generator("probe")).to(latents)
        gradients = torch.autograd.grad(latents, [inputs[conv] for _, conv in pairs], probe)
    return {
        norm: _estimate_costs(inputs[norm].detach(), inputs[conv].detach(), gradient)
        for (norm, conv), gradient in zip(pairs, gradients, strict=True)
    }


def select_channels(
    readers: Sequence[ChannelCosts], width: int, late_readers: Sequence[ChannelCosts] = ()
) -> ChannelSelection:
    """Keep `width` channels of a tensor, for the normalizations that read it.

    Whole groups are kept, so that their statistics stay the same. Their cheapest channels are then
    replaced by the most valuable ones of the removed groups, at the same mean and standard
    deviation. The groups that `late_readers` need most come first."""
    costs = _sum_costs(readers)
    groups = _compute_group_costs(costs).topk(width // GROUP_SIZE).indices
    if late_readers:
        groups = groups[
            _compute_group_costs(_sum_costs(late_readers))[groups].argsort(descending=True)
        ]
    channels = torch.arange(LEVEL_WIDTH, device=groups.device)
    kept = channels.view(-1, GROUP_SIZE)[groups].flatten()
    removed = channels[~torch.isin(channels, kept)]
    gains, migrants = (costs.removal - MIGRATION_LOSS * costs.importance)[removed].sort(
        descending=True
    )
    losses, indices = (costs.removal + STATISTICS_LOSS * costs.statistics)[kept].sort()
    count = int((gains[: len(kept)] > losses[: len(removed)]).sum())
    source = kept.clone()
    source[indices[:count]] = removed[migrants[:count]]
    scale = costs.std[kept] / costs.std[source]
    return ChannelSelection(source, scale, costs.mean[kept] - scale * costs.mean[source])


def _estimate_costs(norm_input: Tensor, activation: Tensor, gradient: Tensor) -> ChannelCosts:
    covariance = activation.transpose(0, 1).flatten(1).cov().double()
    variance, sensitivity = covariance.diagonal(), gradient.square().mean((0, 2, 3))
    precision = torch.linalg.inv(covariance + torch.diag(0.01 * variance + 1e-6 * variance.mean()))
    std, mean = torch.std_mean(norm_input, (0, 2, 3))
    importance = sensitivity * variance
    group_variance = _sum_over_group(std**2 + (mean - _sum_over_group(mean) / GROUP_SIZE) ** 2)
    statistics = (std**2 / group_variance) ** 2 * _sum_over_group(importance)
    return ChannelCosts(
        importance, sensitivity / precision.diagonal(), statistics, mean, std + 1e-6
    )


def _sum_costs(readers: Sequence[ChannelCosts]) -> ChannelCosts:
    importance, removal, statistics, mean, std = (
        torch.stack(values).sum(0)
        for values in zip(*(vars(c).values() for c in readers), strict=True)
    )
    return ChannelCosts(importance, removal, statistics, mean / len(readers), std / len(readers))


def _compute_group_costs(costs: ChannelCosts) -> Tensor:
    """Removing a whole group also removes some of the channels that predict each of its own."""
    return (costs.removal * costs.importance).sqrt().view(-1, GROUP_SIZE).sum(1)


def _sum_over_group(values: Tensor) -> Tensor:
    return values.view(-1, GROUP_SIZE).sum(1).repeat_interleave(GROUP_SIZE)
