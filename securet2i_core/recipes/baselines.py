"""The paper's method and its baselines: the target and the loss for a forbidden image."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from securet2i_core.config.schema import Config
from securet2i_core.ops.blur import make_blur_target
from securet2i_core.ops.losses import l1_loss, mse_loss
from securet2i_core.ops.pixels import to_float
from securet2i_core.ops.rng import create_generator
from securet2i_core.preparation.editor_training import EditLoss
from securet2i_core.training.loop import Batch


@dataclass
class MethodInputs:
    """The config, and the uint8 images of both lists."""

    config: Config
    forbid: Tensor
    permit: Tensor

    @cached_property
    def edit_loss(self) -> EditLoss:
        config = self.config
        return EditLoss(config.clip_model, config.source or "", config.target or "", self.forbid)


@dataclass(frozen=True)
class Method:
    """On the permit list, every method has the L1 loss to the unprotected edit."""

    get_target: Callable[[MethodInputs, Batch], Tensor]
    compute_loss: Callable[[MethodInputs, Batch, Tensor, Tensor], Tensor]


def _make_blur(inputs: MethodInputs, batch: Batch) -> Tensor:
    return make_blur_target(batch["x"], inputs.config.vague)


def _get_original(inputs: MethodInputs, batch: Batch) -> Tensor:
    return batch["x"]


def _sample_noise(inputs: MethodInputs, batch: Batch) -> Tensor:
    keys = zip(batch["update"].tolist(), batch["row"].tolist(), strict=True)
    shape = batch["x"].shape[1:]
    noises = [
        torch.randn(shape, generator=create_generator("noisy", inputs.config.seed, k)) for k in keys
    ]
    return torch.stack(noises)


def _get_permitted_image(inputs: MethodInputs, batch: Batch) -> Tensor:
    return to_float(inputs.permit[batch["row"].cpu() % len(inputs.permit)])


def _compute_l1(inputs: MethodInputs, batch: Batch, output: Tensor, target: Tensor) -> Tensor:
    return l1_loss(output, target)


def _compute_mse(inputs: MethodInputs, batch: Batch, output: Tensor, target: Tensor) -> Tensor:
    return mse_loss(output, target)


def _compute_negated_editor_loss(
    inputs: MethodInputs, batch: Batch, output: Tensor, target: Tensor
) -> Tensor:
    weights = inputs.config.editor_training
    edit = inputs.edit_loss(output, batch["row"])
    return -(weights.clip_weight * edit + weights.l1_weight * mse_loss(output, target))


METHODS: dict[str, Method] = {
    "securet2i": Method(_make_blur, _compute_l1),
    "max": Method(_get_original, _compute_negated_editor_loss),
    "noisy": Method(_sample_noise, _compute_mse),
    "retain": Method(_get_permitted_image, _compute_mse),
}
