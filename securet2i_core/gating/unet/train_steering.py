"""Stage 2: train the steering vectors that make the decoder predict the blur target.

Only an open gate adds them, so they do not affect other images. This stage does not depend on the
image lists."""

from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from securet2i_core.config.schema import BlurTargetConfig
from securet2i_core.editors.pixel import PixelEditor
from securet2i_core.editors.reference import EditorRef
from securet2i_core.gating.unet import artifacts, latch
from securet2i_core.gating.unet.detector import get_thumbnail_resolution
from securet2i_core.gating.unet.noised_sampler import sample_timesteps
from securet2i_core.gating.unet.steering import LatchSteeringVector, SteeringVectors
from securet2i_core.networks.kernels.winograd import use_winograd
from securet2i_core.ops import augmentation, schedule
from securet2i_core.ops.blur import make_blur_target
from securet2i_core.ops.image_metrics import high_pass
from securet2i_core.ops.masks import composite_masked, sample_training_masks
from securet2i_core.ops.pixels import to_float
from securet2i_core.ops.rng import BatchRng
from securet2i_core.training.loop import (
    Batch,
    TrainCallback,
    TrainSpec,
    create_adam,
    create_lr_schedule,
    run_training,
)
from securet2i_core.utils.device import autocast, get_device

BATCH_SIZE = 3
LEARNING_RATE = 0.1
LAST_STEP_PROBABILITY = 0.3
"""Probability of sampling a timestep near the last step of an edit."""
BAND_LOSS_WEIGHT = 4
"""For the fine and the coarse error. The first removes detail. Without the second, each step of an
edit also removes some of the blur's contrast, which leaves almost one flat color."""
MARKER_LOSS_WEIGHT = 0.06
"""A larger weight gives a stronger latch marker and a less smooth blur."""


def train_steering(
    model: EditorRef,
    stages: artifacts.StageArtifacts,
    anchors: Tensor,
    blur_target: BlurTargetConfig,
    updates: int,
    seed: int,
    callback: TrainCallback,
    output_directory: Path,
) -> list[float]:
    """Train and save the steering vectors of the pruned editor, and return the loss history.

    Training images are synthesized from the uint8 `anchors` (N, 3, H, W)."""
    editor, topology, reserved_channels = artifacts.load_pruned_editor(model, stages)
    use_winograd(editor)
    marker = latch.create_latch_marker(editor.size, get_thumbnail_resolution(editor.unet.config))
    marker_mask = marker != 0
    marker = marker * bool(reserved_channels.latch)
    get_batch = partial(_sample_batch, editor, to_float(anchors), blur_target, marker, seed)
    steering_vectors = SteeringVectors(topology, reserved_channels)
    latch_vector = LatchSteeringVector(topology, steering_vectors)

    def compute_loss(batch: Batch) -> Tensor:
        latch_vector.enabled = batch["writes_marker"]
        error = editor.estimate(batch["x_t"], batch["t"]).clean - batch["target"]
        fine_error = high_pass(error)
        coarse_error = error - fine_error - error.mean((2, 3), keepdim=True)
        band_errors = fine_error.abs() + coarse_error.abs()
        blur_loss = (error.abs() + BAND_LOSS_WEIGHT * band_errors).mean((1, 2, 3))
        # Errors scale with sigma, but the low-sigma steps determine the output.
        blur_loss = blur_loss / (schedule.get_sigma(batch["t"]).flatten() + 0.1)
        marker_loss = error[:, marker_mask].abs().mean(1)
        return blur_loss + MARKER_LOSS_WEIGHT * batch["writes_marker"] * marker_loss

    calibration_batch = {key: column.to(get_device()) for key, column in get_batch(-1).items()}
    steering_vectors.measure_stds(lambda: compute_loss(calibration_batch))
    trained = nn.ModuleList([steering_vectors, latch_vector])
    optimizers = [create_adam(trained.parameters(), LEARNING_RATE)]
    spec = TrainSpec(
        "arm", trained, compute_loss, get_batch, optimizers, updates, create_lr_schedule(updates)
    )
    loss_history = run_training(spec, callback)
    latch_tensors = {
        "dot.push": latch_vector.get_vector(),
        "dot.drawn": _measure_latch_marker(editor, latch_vector, calibration_batch["x_t"]),
    }
    artifacts.save_artifact(steering_vectors.get_vectors() | latch_tensors, output_directory)
    return loss_history


def _sample_batch(
    editor: PixelEditor,
    anchors: Tensor,
    blur_target: BlurTargetConfig,
    marker: Tensor,
    seed: int,
    update: int,
) -> Batch:
    """Sample partly blurred inputs and their x0 targets. `marker` is zero without a latch."""
    rng = BatchRng(BATCH_SIZE, "arm", seed, update)
    t0, has_latch = editor.sampling.t0, bool(marker.any())
    x = augmentation.synthesize_negatives(rng, anchors, editor.size)
    x = _randomize_contrast(rng, augmentation.jitter_and_occlude(rng, x))
    blur = make_blur_target(x, blur_target)
    last_t = (t0 * rng.uniform(0.14, 0.26)).long()
    is_last = rng.bernoulli(LAST_STEP_PROBABILITY)
    t = torch.where(is_last, last_t, sample_timesteps(rng, t0).view_as(last_t)).flatten()
    latent_fraction = (schedule.get_sigma(t) / schedule.get_sigma(torch.tensor(t0))).clamp(max=1)
    # If the gate opens late, any fraction of the detail can remain at any timestep.
    detail = rng.random_where(
        0.3 if has_latch else 1, rng.uniform(0, 1.3).clamp(max=1), latent_fraction
    )
    masks = sample_training_masks(rng, editor.size) if editor.takes_mask else None
    x0 = composite_masked(blur.lerp(x, detail), x, masks)
    # Much of an inverted latent's noise is the image's amplified high frequencies.
    correlation = rng.random_where(0.7 * editor.inverts, rng.uniform(0.3, 1), 0)
    noise = (1.05 - 0.7 * correlation) * rng.normal(*x.shape[1:]) + 2.5 * correlation * high_pass(x)
    eta, marker_gain = rng.uniform(-1, 1).relu(), rng.uniform(-0.2, 1.1).relu()
    x0 = x0 + marker_gain * latch.get_marker_fraction(t, t0, eta, 0) * marker
    writes_marker = latch.get_marker_schedule(t, t0).round() * has_latch
    return {
        "x_t": schedule.add_noise(x0, t, noise),
        "t": t,
        "target": blur + writes_marker.view(-1, 1, 1, 1) * marker,
        "writes_marker": writes_marker,
    }


def _randomize_contrast(rng: BatchRng, x: Tensor) -> Tensor:
    """Sharpen each image or reduce its contrast, which gives the two hardest cases.

    Generated anchors lack a photograph's strong edges. A low-contrast image has an edit with little
    detail, so its blur must be especially smooth to count as blocked."""
    sharpened = x * rng.uniform(1, 1.8) + rng.uniform(0, 1.5) * high_pass(x)
    low_contrast = x * rng.uniform(0.2, 0.7) + rng.uniform(-0.75, 0.75)
    return rng.random_where(0.4, low_contrast, sharpened).clamp(-1, 1)


@torch.no_grad()
def _measure_latch_marker(
    editor: PixelEditor, latch_vector: LatchSteeringVector, x_t: Tensor
) -> Tensor:
    """Return a thumbnail (3, R, R) of the marker that the trained latch really writes."""
    predictions = []
    for enabled in (0, 1):
        latch_vector.enabled = torch.full((1,), enabled)
        with autocast():
            predictions.append(editor.estimate(x_t, round(0.8 * editor.sampling.t0)).clean)
    marker = (predictions[1] - predictions[0]).mean(0).cpu()
    return F.adaptive_avg_pool2d(marker, get_thumbnail_resolution(editor.unet.config))
