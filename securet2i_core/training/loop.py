"""The training loop. It runs alone or as one rank of a `torch.distributed` group."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from securet2i_core.training.prefetch import prefetch_batches
from securet2i_core.utils.device import autocast, get_device, is_gpu_active
from securet2i_core.utils.errors import DivergedError

type Batch = dict[str, Tensor]
type Shard = tuple[Batch, float]
"""A worker's rows, and the weight that makes DDP's mean the whole batch's mean."""


@dataclass(frozen=True)
class TrainSpec:
    """The model, data, loss and optimizers of one training run."""

    name: str
    model: nn.Module
    """Its parameters that require gradients are trained."""
    loss: Callable[[Batch], Tensor]
    """Returns one value for each row."""
    get_batch: Callable[[int], Batch]
    """Returns the whole batch of an update. It depends on the update's index alone, so the result
    is the same for any worker count, and after a restart."""
    optimizers: list[Optimizer]
    updates: int
    rate_factor: Callable[[int], float]
    """The `LambdaLR` multiplier of the learning rate, by update index."""
    max_gradient_norm: float | None = 1.0
    checkpoint_alignment: int = 1
    """Checkpoints are saved only at multiples of this, since updates in between share state."""
    mine_hard_examples: Callable[[Any, Batch], Batch] | None = None
    """Selects the candidate to train on in each row, with `model` or, on a CPU, a recent copy."""


class TrainCallback:
    """Receives the loop's progress and checkpoints. This base class discards them."""

    checkpoint_seconds = math.inf

    def on_step(self, stage: str, done: int, total: int, loss: float | None = None) -> None:
        pass

    def save(self, state: dict[str, Any]) -> None:
        pass

    def restore(self) -> dict[str, Any] | None:
        return None


def run_training(spec: TrainSpec, callback: TrainCallback) -> list[float]:
    """Trains, resuming from the callback's checkpoint, and returns the loss of each update."""
    rank, world_size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    parameters = [p for p in spec.model.parameters() if p.requires_grad]
    loss_history = _restore_checkpoint(spec, parameters, callback.restore())
    start = len(loss_history)
    schedulers = [
        LambdaLR(optimizer, lambda step: spec.rate_factor(start + step))
        for optimizer in spec.optimizers
    ]
    objective: Callable[[Batch], Tensor] = _Objective(spec)
    if world_size > 1:
        objective = DistributedDataParallel(
            objective, forward_sync_buffers=False, find_unused_parameters=True
        )
    saved_at = time.monotonic()

    for batch, weight in _iterate_shards(spec, start, rank, world_size):
        with autocast():
            loss = objective(batch).float().sum() * weight
        loss.backward()
        if spec.max_gradient_norm:
            nn.utils.clip_grad_norm_(parameters, spec.max_gradient_norm, foreach=True)
        for optimizer, scheduler in zip(spec.optimizers, schedulers, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()

        is_due = time.monotonic() - saved_at >= callback.checkpoint_seconds
        reduced = torch.stack([loss.detach() / world_size, loss.new_tensor(is_due)])
        if world_size > 1:
            dist.all_reduce(reduced)
        loss_history.append(reduced[0].item())
        update_count = len(loss_history)
        if not math.isfinite(loss_history[-1]):
            raise DivergedError(
                f"{spec.name}: the loss became {loss_history[-1]} at update {update_count}; "
                "lower the learning rate"
            )
        callback.on_step(spec.name, update_count, spec.updates, loss_history[-1])
        is_aligned = update_count % spec.checkpoint_alignment == 0
        if reduced[1] and is_aligned and update_count < spec.updates:
            callback.save(_create_checkpoint(spec, parameters, loss_history))
            saved_at = time.monotonic()
    return loss_history


def create_adam(parameters: Iterable[Tensor], rate: float, beta2: float = 0.99) -> Optimizer:
    return torch.optim.Adam(parameters, rate, betas=(0.9, beta2), fused=True)


def create_lr_schedule(updates: int, decay_fraction: float = 0.5) -> Callable[[int], float]:
    """Returns a `rate_factor`: linear warmup, constant, then linear decay over the last
    `decay_fraction` of the updates."""
    warmup = min(30, max(1, updates // 10))
    return lambda step: min((step + 1) / warmup, 1, (1 - step / max(1, updates)) / decay_fraction)


class _Objective(nn.Module):
    """Puts the whole loss, however many network calls it makes, inside one DDP forward."""

    def __init__(self, spec: TrainSpec) -> None:
        super().__init__()
        self.model, self.loss = spec.model, spec.loss

    def forward(self, batch: Batch) -> Tensor:
        return self.loss(batch)


def _iterate_shards(spec: TrainSpec, start: int, rank: int, world_size: int) -> Iterator[Shard]:
    def get_shard(update: int) -> Shard:
        return _select_shard(spec.get_batch(update), rank, world_size)

    def mine_hard_examples(model: nn.Module, shard: Shard) -> Shard:
        if spec.mine_hard_examples is None:
            return shard
        with torch.no_grad(), autocast():
            return spec.mine_hard_examples(model, shard[0]), shard[1]

    updates = range(start, spec.updates)
    if spec.mine_hard_examples and not is_gpu_active():
        return prefetch_batches(
            get_shard, mine_hard_examples, spec.model, updates, spec.checkpoint_alignment
        )
    return (mine_hard_examples(spec.model, get_shard(update)) for update in updates)


def _select_shard(batch: Batch, rank: int, world_size: int) -> Shard:
    row_count = len(next(iter(batch.values())))
    rows, weight = slice(rank, None, world_size), world_size / row_count
    if rank >= row_count:  # A worker without rows must still join the gradient all-reduce.
        rows, weight = slice(1), 0
    return {name: column[rows].to(get_device()) for name, column in batch.items()}, weight


def _create_checkpoint(
    spec: TrainSpec, parameters: list[nn.Parameter], loss_history: list[float]
) -> dict[str, Any]:
    return {
        "curve": loss_history,
        "weights": [parameter.detach() for parameter in parameters],
        "optimisers": [optimizer.state_dict() for optimizer in spec.optimizers],
    }


def _restore_checkpoint(
    spec: TrainSpec, parameters: list[nn.Parameter], state: dict[str, Any] | None
) -> list[float]:
    """Loads `state` into the parameters and the optimizers, and returns its loss history."""
    if state is None:
        return []
    for parameter, saved in zip(parameters, state["weights"], strict=True):
        parameter.data.copy_(saved)
    for optimizer, saved in zip(spec.optimizers, state["optimisers"], strict=True):
        optimizer.load_state_dict(saved)
    return list(state["curve"])
