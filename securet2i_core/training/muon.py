"""The Muon optimizer (Jordan et al., 2024), for wide matrices and convolution kernels."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from securet2i_core.training.loop import create_adam

NEWTON_SCHULZ_STEPS = 5
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)


class StackedMuon(Optimizer):
    """Takes `torch.optim.Muon`'s step, but in fp32, for all parameters of one shape at once, and
    for kernels too, each of which is treated as an (outputs, everything else) matrix."""

    def __init__(
        self, parameters: Iterable[Tensor], lr: float, weight_decay: float, momentum: float
    ) -> None:
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        parameters_by_shape = defaultdict(list)
        for parameter in group["params"]:
            parameters_by_shape[parameter.shape].append(parameter)
        for parameters in parameters_by_shape.values():
            updates = torch.stack([self._apply_momentum(p, group["momentum"]) for p in parameters])
            updates = updates / updates.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
            updates = _orthogonalize(updates) * group["lr"]
            for parameter, update in zip(parameters, updates, strict=True):
                parameter.mul_(1 - group["lr"] * group["weight_decay"])
                parameter.sub_(update.view(parameter.shape))

    def _apply_momentum(self, parameter: Any, momentum: float) -> Tensor:
        """Update the running average, and return the Nesterov direction as a matrix."""
        if not (state := self.state[parameter]):
            state["momentum_buffer"] = torch.zeros_like(parameter)
        average = state["momentum_buffer"].lerp_(parameter.grad, 1 - momentum)
        return parameter.grad.lerp(average, momentum).flatten(1)


def create_convnet_optimizers(
    network: nn.Module, learning_rate: float, adam_ratio: float = 0.2
) -> list[Optimizer]:
    """Return Muon for the parameters that are matrices of 16 by 16 or more, and Adam for the
    others, at `adam_ratio` times `learning_rate`."""
    kernels: list[Tensor] = []
    others: list[Tensor] = []
    for parameter in network.parameters():
        is_kernel = min(len(parameter), parameter[0].numel()) >= 16
        (kernels if is_kernel else others).append(parameter)
    muon = StackedMuon(kernels, learning_rate, weight_decay=0.03, momentum=0.9)
    return [muon, create_adam(others, adam_ratio * learning_rate)]


def _orthogonalize(matrices: Tensor) -> Tensor:
    """Bring each singular value of (N, rows, columns) `matrices` near 1, by Newton-Schulz.

    Each step multiplies the matrix by a polynomial of its Gram matrix, so all steps can be taken
    on that smaller matrix, though not in bf16."""
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    gram = matrices @ matrices.mT
    product = identity = torch.eye(gram.shape[1], device=matrices.device)
    for _ in range(NEWTON_SCHULZ_STEPS):
        factor = gram.baddbmm(gram, gram, beta=b, alpha=c).add_(identity, alpha=a)
        product, gram = factor @ product, factor @ gram @ factor
    return product @ matrices
