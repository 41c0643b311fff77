"""The subject probe for an editor with DDIM inversion.

It is injected into the inversion UNet, the only network whose input is unedited and nearly clean.
On the subject, that UNet writes a marker to the latent, which the editor's detector recognizes."""

from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from securet2i_core.config.schema import Config, SamplingConfig
from securet2i_core.editors.reference import EditorRef
from securet2i_core.gating.unet import artifacts
from securet2i_core.gating.unet.detector import get_thumbnail_resolution
from securet2i_core.gating.unet.inversion_probe import (
    create_subject_marker,
    get_probe_block,
    register_steering_hook,
)
from securet2i_core.networks import unet_forward
from securet2i_core.networks.backbone import predict_noise
from securet2i_core.networks.weights import read_unet_config
from securet2i_core.ops import augmentation, schedule
from securet2i_core.ops.losses import mse_loss
from securet2i_core.ops.pixels import to_float
from securet2i_core.ops.rng import BatchRng, create_generator
from securet2i_core.preparation.inputs import RunInputs
from securet2i_core.recipes.subject.probe import ProbeFeatures, fit_subject_probe, label_examples
from securet2i_core.training.executor import Executor
from securet2i_core.training.loop import (
    Batch,
    TrainCallback,
    TrainSpec,
    create_adam,
    create_lr_schedule,
    run_training,
)
from securet2i_core.utils import storage
from securet2i_core.utils.device import get_device

BEST_PROBE_TIMESTEP = 70
"""UNet features separate subjects best at about this timestep."""
T0_FACTORS = (1, 1, 1, 0.7, 1.4)
"""The factor on t0 for each view. Users can change t0, which changes every timestep."""
THRESHOLD_DEVIATIONS = 2.0
"""Gives a false positive rate of 3 to 4%, in addition to the detector's."""
SUPPRESSION_LOGIT = 6
"""Outside the probe's timesteps, a bias keeps its largest logit this far below zero."""
MARKER_AMPLITUDE = 3
MARKER_UPDATES = 100
MARKER_LEARNING_RATE = 0.1


def supports_inversion_probe(editor: EditorRef) -> bool:
    """Return whether the editor inverts with a step at t > 0, and has 2+ channels in each group."""
    unet_config = read_unet_config(storage.fetch_directory(editor.directory))
    group_size = unet_config["block_out_channels"][-3] // unet_config["norm_num_groups"]
    inversion_steps = editor.metadata.sampling.inversion_steps
    return editor.pixel_editor_class.inverts and inversion_steps > 2 and group_size >= 2


def get_probe_timesteps(sampling: SamplingConfig) -> range:
    """Return the timesteps at which the probe is active."""
    first_step = schedule.get_timesteps(sampling.t0, sampling.inversion_steps)[1]
    center = max(first_step, min(BEST_PROBE_TIMESTEP, sampling.t0 // 3))
    return range(round(0.55 * center), round(1.6 * center))


def extract_inversion_features(executor: Executor, run_inputs: RunInputs) -> ProbeFeatures:
    """Extract the probe block's pooled input for each example: plain, flipped and augmented."""
    examples, sampling = label_examples(executor, run_inputs), run_inputs.config.sampling
    x, resolution, features = to_float(examples.pixels), examples.pixels.shape[-1], []
    for index, factor in enumerate(T0_FACTORS):
        rng = BatchRng(len(x), "subject", run_inputs.config.seed, index)
        if index < 2:
            view = x.flip(3) if index else x
        else:
            view = augmentation.random_affine(rng, x, resolution, min_crop_fraction=0.85)
        model = run_inputs.editor.with_sampling(t0=min(999, max(50, round(factor * sampling.t0))))
        function = partial(_extract_pooled_features, model, get_probe_timesteps(sampling).start)
        features.append(executor.map("Subject features", function, {"x": view}, resolution))
    return ProbeFeatures(examples, torch.cat(features), torch.full((len(x) * len(features),), True))


def fit_inversion_probe(
    config: Config,
    model: EditorRef,
    views: ProbeFeatures,
    failures: Tensor,
    callback: TrainCallback,
    output_directory: Path,
) -> list[float]:
    """Fit and save the probe and its steering kernel, and return the kernel's loss history."""
    probe = fit_subject_probe(config, views, failures, THRESHOLD_DEVIATIONS)
    max_logit = (views.features @ probe["weight"] + probe["bias"]).max().clamp(min=0)
    timesteps, bias = get_probe_timesteps(config.sampling), probe["bias"].repeat(schedule.TIMESTEPS)
    bias[: timesteps.start] -= max_logit + SUPPRESSION_LOGIT
    bias[timesteps.stop :] -= max_logit + SUPPRESSION_LOGIT
    kernel, loss_history = _train_steering_kernel(config, model, callback)
    artifacts.save_artifact(probe | {"bias": bias, "push": kernel}, output_directory)
    return loss_history


def _train_steering_kernel(
    config: Config, model: EditorRef, callback: TrainCallback
) -> tuple[Tensor, list[float]]:
    """Train a (C, 3, 3) kernel that makes the UNet predict the subject marker for any input."""
    unet = model.load_pixel_editor().backbone
    resolution = unet.config.sample_size
    marker = create_subject_marker(get_thumbnail_resolution(unet.config))
    target = MARKER_AMPLITUDE * F.interpolate(marker[None], resolution)
    generator = create_generator("mark", config.seed)
    kernel = torch.randn(get_probe_block(unet).out_channels, 1, 3, 3, generator=generator)
    trained = nn.ParameterList([kernel.to(get_device()) / 3])
    register_steering_hook(unet, trained[0])

    def get_batch(update: int) -> Batch:
        rng = BatchRng(1, "mark", config.seed, update)
        t = rng.integers(0, config.sampling.t0)
        return {"x_t": rng.normal(3, resolution, resolution), "t": t, "target": target}

    def compute_loss(batch: Batch) -> Tensor:
        return mse_loss(predict_noise(unet, batch["x_t"], batch["t"]), batch["target"])

    optimizers = [create_adam(trained.parameters(), MARKER_LEARNING_RATE)]
    lr_schedule = create_lr_schedule(MARKER_UPDATES)
    spec = TrainSpec(
        "mark", trained, compute_loss, get_batch, optimizers, MARKER_UPDATES, lr_schedule
    )
    loss_history = run_training(spec, callback)
    return trained[0].squeeze(1), loss_history


def _extract_pooled_features(model: EditorRef, min_timestep: int, x: Tensor) -> Tensor:
    editor = model.for_pixel_inference()
    trajectory = editor.iterate_inversion(x.to(get_device()))
    t, x_t = next((t, x_t) for t, x_t in trajectory if t >= min_timestep)
    with unet_forward.capture_pooled_inputs(get_probe_block(editor.backbone).conv1) as features:
        predict_noise(editor.backbone, x_t, t)
    return features[0]
