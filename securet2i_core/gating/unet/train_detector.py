"""Stage 3: train the detector on simulated thumbnails of the forbid and permit lists."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from securet2i_core.config.schema import Config
from securet2i_core.editors.reference import EditorRef
from securet2i_core.gating.unet import artifacts
from securet2i_core.gating.unet.detector import Detector
from securet2i_core.gating.unet.samplers import IGNORE_INDEX, DetectorSampler, move_to_device
from securet2i_core.ops.rng import BatchRng
from securet2i_core.training.loop import (
    Batch,
    TrainCallback,
    TrainSpec,
    create_adam,
    create_lr_schedule,
    run_training,
)
from securet2i_core.training.muon import StackedMuon
from securet2i_core.utils.device import get_device, is_gpu_active

POSITIVE_ROWS, NEGATIVE_ROWS = 7, 9
CANDIDATES_PER_ROW, SELECTED_PER_ROW = 12, 4
"""Each row trains on its hardest candidates. Scoring one costs a third of training on it."""
GUMBEL_SCALE = 0.5
"""Scale of the Gumbel noise added to each candidate's error logit before top-k selection.
It keeps hard-example mining from always selecting ambiguous samples."""
MINING_WARMUP_FRACTION = 0.15
"""Fraction of the updates that run without hard-example mining, in training from scratch."""
CPU_UPDATES_PER_POOL, GPU_UPDATES_PER_POOL = 4, 16
"""Updates whose batches are sampled together. On a CPU, the cache size limits it."""
CHECKPOINT_ALIGNMENT = 20
"""Updates between synchronizations of the mining model's weights, which a checkpoint requires."""
INSTANCE_LOSS_WEIGHT = 0.9
WARM_START_LR_FACTOR = 0.4


def train_detector(
    config: Config,
    model: EditorRef,
    stages: artifacts.StageArtifacts,
    sampler: DetectorSampler,
    updates: int,
    seed: tuple[int, int],
    callback: TrainCallback,
    output_directory: Path,
) -> list[float]:
    """Train and save the detector, and return the loss history.

    Training continues from the detector in `stages`, if there is one."""
    reserved_channels = artifacts.read_reserved_channels(stages)
    detector = artifacts.create_detector(model.load_pixel_editor(), reserved_channels, config.seed)
    if reserved_channels.latch:
        sampler = replace(sampler, latch_marker=artifacts.load_artifact(stages["arm"])["dot.drawn"])
    learning_rate = config.switch.learning_rate
    warmup_updates = round(MINING_WARMUP_FRACTION * updates)
    if "teach" in stages:
        detector.load_state_dict(artifacts.load_artifact(stages["teach"]))
        learning_rate, warmup_updates = learning_rate * WARM_START_LR_FACTOR, 0
    # An auxiliary head classifies instances, which makes the features more discriminative.
    negative_class = len(sampler.forbid.images)
    instance_head = nn.Linear(detector.score.in_features, negative_class, bias=False)
    nn.init.zeros_(instance_head.weight)
    trained = nn.ModuleList([detector, instance_head]).to(detector.score.weight.device)
    spec = TrainSpec(
        "teach",
        trained,
        partial(_compute_loss, config, detector, instance_head),
        _create_batch_function(move_to_device(sampler, get_device()), seed, warmup_updates),
        _create_optimizers(trained, learning_rate),
        updates,
        create_lr_schedule(updates, 0.9),
        checkpoint_alignment=CHECKPOINT_ALIGNMENT,
        mine_hard_examples=partial(_mine_hard_examples, negative_class),
    )
    loss_history = run_training(spec, callback)
    artifacts.save_artifact(detector.state_dict(), output_directory)
    return loss_history


def _create_optimizers(model: nn.Module, learning_rate: float) -> list[Optimizer]:
    parameters = dict(model.named_parameters())
    matrices = [parameters.pop(name) for name in list(parameters) if name.endswith("matrix")]
    return [
        StackedMuon(matrices, learning_rate, weight_decay=0.02, momentum=0.9),
        create_adam(parameters.values(), learning_rate / 10),
    ]


def _create_batch_function(
    sampler: DetectorSampler, seed: tuple[int, int], warmup_updates: int
) -> Callable[[int], Batch]:
    """Return a function from an update's index to its batch of (rows, candidates, ...) tensors."""
    updates_per_pool = GPU_UPDATES_PER_POOL if is_gpu_active() else CPU_UPDATES_PER_POOL

    @lru_cache(maxsize=1)
    def sample_pool(pool_index: int, candidate_count: int) -> Batch:
        per_row = updates_per_pool * candidate_count
        positive_rng = BatchRng(POSITIVE_ROWS * per_row, "forbidden", seed, pool_index)
        negative_rng = BatchRng(NEGATIVE_ROWS * per_row, "allowed", seed, pool_index)
        positives = sampler.sample_positives(positive_rng)
        negatives = sampler.sample_negatives(negative_rng)
        negatives["instance_id"] = torch.full_like(negatives["t"], len(sampler.forbid.images))
        shape = (updates_per_pool, -1, candidate_count)
        pool = {
            key: torch.cat([batch[key].unflatten(0, shape) for batch in (positives, negatives)], 1)
            for key in positives
        }
        exponential = torch.empty(pool["t"].shape).exponential_(generator=negative_rng.generator)
        return pool | {"gumbel_noise": -GUMBEL_SCALE * exponential.log()}

    def get_batch(update: int) -> Batch:
        pool_index, offset = divmod(update, updates_per_pool)
        candidate_count = CANDIDATES_PER_ROW if update >= warmup_updates else SELECTED_PER_ROW
        # A device context adds overhead to every operation, so the CPU runs without one.
        with get_device() if is_gpu_active() else nullcontext():
            pool = sample_pool(pool_index, candidate_count)
        return {key: column[offset] for key, column in pool.items()}

    return get_batch


def _score_candidates(
    detector: Detector, batch: Batch, negative_class: int
) -> tuple[Tensor, Tensor]:
    """Return the features (rows * candidates, width) and the error logits (rows, candidates)."""
    features = detector.extract_features(batch["x_t"].flatten(0, 1), batch["t"].flatten())
    logits = detector.score(features).float().view_as(batch["t"]) + batch["logit_offset"]
    return features, logits.where(batch["instance_id"] == negative_class, -logits)


def _mine_hard_examples(negative_class: int, stale_model: nn.ModuleList, batch: Batch) -> Batch:
    if batch["t"].shape[1] == SELECTED_PER_ROW:
        return batch
    detector = stale_model[0]
    assert isinstance(detector, Detector)
    _, error_logits = _score_candidates(detector, batch, negative_class)
    selected = (error_logits + batch["gumbel_noise"]).topk(SELECTED_PER_ROW).indices
    rows = torch.arange(len(selected), device=selected.device)[:, None]
    return {key: column[rows, selected] for key, column in batch.items()}


def _compute_loss(
    config: Config, detector: Detector, instance_head: nn.Linear, batch: Batch
) -> Tensor:
    """Return each row's class-weighted logistic loss plus its instance cross-entropy."""
    negative_class, instance_ids = instance_head.out_features, batch["instance_id"]
    features, error_logits = _score_candidates(detector, batch, negative_class)
    is_positive = instance_ids != negative_class
    weights = 2 * torch.where(is_positive, config.lambda_forbid, config.lambda_permit)
    instance_loss = F.cross_entropy(
        F.pad(instance_head(features), (0, 1)),
        instance_ids.flatten(),
        ignore_index=IGNORE_INDEX,
        reduction="none",
    ).view_as(instance_ids)
    return (weights * F.softplus(error_logits) + INSTANCE_LOSS_WEIGHT * instance_loss).mean(1)
