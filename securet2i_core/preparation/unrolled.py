"""Training an editor through its own sampler, for editor training and for the `paper` recipe."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from securet2i_core.config.schema import OptimizerConfig
from securet2i_core.editors.pixel import PixelEditor
from securet2i_core.ops import schedule
from securet2i_core.ops.pixels import to_float
from securet2i_core.ops.rng import create_generator
from securet2i_core.training.loop import Batch, TrainSpec, create_adam, create_lr_schedule

type OutputLoss = Callable[[Tensor, Batch], Tensor]
"""Maps predicted x0, and a batch with `x`, `row`, `step` and `update`, to a loss for each row."""

MAX_RATE_GROWTH = 40
"""Bounds the learning rate relative to its start. The paper's 15 epochs at 1.3 reach 39.4."""


@dataclass(frozen=True)
class Examples:
    pixels: Tensor
    latents: Tensor


def create_unrolled_spec(
    name: str,
    editor: PixelEditor,
    examples: Examples,
    group_sizes: list[int],
    settings: OptimizerConfig,
    loss: OutputLoss,
    seed: int,
    use_warmup_and_decay: bool = False,
) -> TrainSpec:
    """Returns a spec whose epochs take `examples` in order.

    `group_sizes` splits them into consecutive groups that never share a batch."""
    editor = editor.with_training_steps()
    module = editor.get_trainable_module().requires_grad_(True)
    if settings.recompute:
        editor.unet.enable_gradient_checkpointing()
    timesteps = editor.get_training_timesteps()
    groups = torch.arange(len(examples.pixels)).split(group_sizes)
    batches = [batch for group in groups for batch in group.split(settings.batch)]
    updates_per_batch = len(timesteps) if settings.unroll == "stepwise" else 1
    epoch_length = len(batches) * updates_per_batch
    updates = settings.epochs * epoch_length
    sampler_state: dict[str, Tensor] = {}

    def get_batch(update: int) -> Batch:
        rows = batches[update % epoch_length // updates_per_batch]
        step_index = update % updates_per_batch if updates_per_batch > 1 else len(timesteps) - 1
        steps = torch.full_like(rows, step_index)
        if settings.unroll == "single":
            # Steps at low noise levels can hardly change the image, so they are not sampled.
            step_count = sum(t >= 0.4 * timesteps[0] for t in timesteps)
            generator = create_generator(name, seed, update)
            steps = torch.randint(step_count, rows.shape, generator=generator)
        return {
            "row": rows,
            "step": steps,
            "update": torch.full_like(rows, update),
            "latent": examples.latents[rows],
            "x": to_float(examples.pixels[rows]),
        }

    def run_all_steps(batch: Batch) -> Tensor:
        *_, clean = editor.iterate_denoising(batch["latent"], timesteps)
        return clean

    def run_next_step(batch: Batch) -> Tensor:
        step = int(batch["step"][0])
        x_t = sampler_state["x_t"] if step else batch["latent"]
        clean, direction = editor.estimate(x_t, timesteps[step])
        if step + 1 < updates_per_batch:
            next_x = schedule.add_noise(clean, timesteps[step + 1], direction)
            sampler_state["x_t"] = next_x.detach()
        return clean

    def run_random_step(batch: Batch) -> Tensor:
        t = torch.tensor(timesteps)[batch["step"].cpu()]
        noise = schedule.compute_implied_noise(batch["latent"], timesteps[0], batch["x"])
        return editor.estimate(schedule.add_noise(batch["x"], t, noise), t).clean

    def get_rate_factor(update: int) -> float:
        growth = compute_rate_growth(settings, update // epoch_length)
        return growth * (create_lr_schedule(updates)(update) if use_warmup_and_decay else 1)

    predictors = {"chain": run_all_steps, "stepwise": run_next_step, "single": run_random_step}
    return TrainSpec(
        name=name,
        model=module,
        loss=lambda batch: loss(predictors[settings.unroll](batch), batch),
        get_batch=get_batch,
        optimizers=[_create_optimizer(module, settings)],
        updates=updates,
        rate_factor=get_rate_factor,
        max_gradient_norm=1.0 if use_warmup_and_decay else None,
        checkpoint_alignment=updates_per_batch,
    )


def compute_rate_growth(settings: OptimizerConfig, epoch: int) -> float:
    """Returns the learning rate's multiplier in `epoch`, at most `MAX_RATE_GROWTH`."""
    log_growth = epoch // settings.growth_epochs * math.log(settings.growth)
    return math.exp(min(log_growth, math.log(MAX_RATE_GROWTH)))


def _create_optimizer(module: torch.nn.Module, settings: OptimizerConfig) -> torch.optim.Optimizer:
    if settings.optimiser == "sgd":
        return torch.optim.SGD(module.parameters(), settings.learning_rate, fused=True)
    return create_adam(module.parameters(), settings.learning_rate, beta2=0.999)
