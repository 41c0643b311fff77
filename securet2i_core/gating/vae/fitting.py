"""The two jobs that fit a VAE, one for each of the paper's losses. Neither depends on a list."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from securet2i_core.config.schema import BlurTargetConfig
from securet2i_core.descriptor.network import compute_thumbnails
from securet2i_core.gating.vae.branches import BlurBranch, MainPath
from securet2i_core.gating.vae.channels import MainWidths
from securet2i_core.gating.vae.pruning import prune_level
from securet2i_core.gating.vae.regression import fit_readout
from securet2i_core.gating.vae.samples import sample_fit_images
from securet2i_core.networks.vae_backbone import StoredVae, prepare_for_inference
from securet2i_core.networks.vae_topology import LastLevel, encode_moments, run_trunk
from securet2i_core.networks.weights import save_tensors
from securet2i_core.ops.blur import make_blur_target
from securet2i_core.ops.rng import create_generator, seed_initialization
from securet2i_core.training.job_spec import JobSpec
from securet2i_core.training.loop import (
    Batch,
    TrainCallback,
    TrainSpec,
    create_lr_schedule,
    run_training,
)
from securet2i_core.training.muon import create_convnet_optimizers
from securet2i_core.utils.device import get_device, get_memory_format

WEIGHTS_FILE = "weights.safetensors"
LOG_VARIANCE_WEIGHT = 0.02
RELATIVE_LEARNING_RATE = 0.002
"""Adam's peak step in the main path, as a fraction of each tensor's root mean square."""
BLUR_BATCH_SIZE = 6


def compute_moment_loss(moments: Tensor, targets: Tensor) -> Tensor:
    """Return the (N,) L1 distance of the means, plus a little of the log variances'."""
    mean_error, log_variance_error = (moments.float() - targets).abs().chunk(2, 1)
    return (mean_error + LOG_VARIANCE_WEIGHT * log_variance_error).mean((1, 2, 3))


@dataclass(frozen=True)
class MainPathFit(JobSpec):
    """The permit loss: a narrowed last level learns the stock encoder's latent."""

    name = "main_path"
    vae: StoredVae
    descriptor_width: int
    image_count: int
    updates: int

    def train(self, callback: TrainCallback, output_directory: Path) -> list[float]:
        vae = prepare_for_inference(self.vae.load())
        level, images = LastLevel(vae), sample_fit_images(self.image_count, seed=0)
        with seed_initialization(0):
            main = MainPath(
                MainWidths.beside(self.descriptor_width), 2 * vae.config.latent_channels
            )
        main.to(get_device(), memory_format=get_memory_format())  # type: ignore[call-overload]
        with torch.no_grad():
            features = _map_samples(
                "encoding samples", lambda x: run_trunk(vae, x), images, callback
            )
            fit_readout(main.readout, features, compute_thumbnails(images).to(features))
            targets = prune_level(level, main, features)
            streams = main.run_early_blocks(features)
        del features

        def compute_loss(batch: Batch) -> Tensor:
            moments = level.quant_conv(main.run_late_blocks(streams[batch["index"]]))
            return compute_moment_loss(moments, targets[batch["index"]])

        late = nn.ModuleList([main.resnets[2:], main.head])
        groups = [
            {"params": [p], "lr": RELATIVE_LEARNING_RATE * float(p.detach().square().mean().sqrt())}
            for p in late.parameters()
        ]
        optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), fused=True)
        spec = _create_spec(
            "permit loss", late, compute_loss, [optimizer], self.updates, len(images), 1
        )
        loss_history = run_training(spec, callback)
        save_tensors(main.state_dict(), output_directory / WEIGHTS_FILE)
        return loss_history


@dataclass(frozen=True)
class BlurBranchFit(JobSpec):
    """The forbid loss: a small branch learns the stock encoder's latent of the blur."""

    name = "blur_branch"
    vae: StoredVae
    blur: BlurTargetConfig
    """For the samples' size."""
    image_count: int
    updates: int
    learning_rate: float

    def train(self, callback: TrainCallback, output_directory: Path) -> list[float]:
        vae = prepare_for_inference(self.vae.load())
        quant_conv, images = LastLevel(vae).quant_conv, sample_fit_images(self.image_count, seed=1)
        blurs = make_blur_target(images, self.blur)
        with torch.no_grad():
            targets = _map_samples(
                "encoding blurs", lambda x: encode_moments(vae, x), blurs, callback
            )
        thumbnails = compute_thumbnails(images).to(targets)
        with seed_initialization(0):
            branch = BlurBranch(targets.shape[1]).to(targets.device)
        branch.conv.bias = nn.Parameter(_compute_mean_output(quant_conv, targets))

        def compute_loss(batch: Batch) -> Tensor:
            moments = quant_conv(branch(thumbnails[batch["index"]]))
            return compute_moment_loss(moments, targets[batch["index"]])

        optimizers = create_convnet_optimizers(branch, self.learning_rate, adam_ratio=1.5)
        spec = _create_spec(
            "forbid loss",
            branch,
            compute_loss,
            optimizers,
            self.updates,
            len(images),
            BLUR_BATCH_SIZE,
        )
        loss_history = run_training(spec, callback)
        save_tensors(branch.state_dict(), output_directory / WEIGHTS_FILE)
        return loss_history


def _map_samples(
    title: str, function: Callable[[Tensor], Tensor], images: Tensor, callback: TrainCallback
) -> Tensor:
    results = []
    for image in images.split(1):
        results.append(function(image))
        callback.on_step(title, len(results), len(images))
    return torch.cat(results)


def _compute_mean_output(quant_conv: nn.Module, moments: Tensor) -> Tensor:
    """Return the constant input for which `quant_conv` gives the mean of `moments`."""
    mean = moments.mean((0, 2, 3))
    if not isinstance(quant_conv, nn.Conv2d):
        return mean
    assert quant_conv.bias is not None
    return torch.linalg.solve(quant_conv.weight[:, :, 0, 0], mean - quant_conv.bias)


def _create_spec(
    name: str,
    model: nn.Module,
    compute_loss: Callable[[Batch], Tensor],
    optimizers: list[Optimizer],
    updates: int,
    image_count: int,
    batch_size: int,
) -> TrainSpec:
    def get_batch(update: int) -> Batch:
        epoch, step = divmod(update, max(1, image_count // batch_size))
        order = torch.randperm(image_count, generator=create_generator(name, epoch))
        return {"index": order.split(batch_size)[step]}

    schedule = create_lr_schedule(max(1, updates), 0.9)
    return TrainSpec(name, model, compute_loss, get_batch, optimizers, updates, schedule)
