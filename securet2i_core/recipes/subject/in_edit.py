"""The subject probe for an editor without inversion. It reads the lowest-resolution blocks.

The probe is active in the first steps of an edit, before the edit has changed the subject. In the
later steps the image is already blurred, which keeps the detector positive."""

from functools import partial
from pathlib import Path

import torch
from cachetools import LRUCache, cached
from torch import Tensor
from upath import UPath

from securet2i_core.config.schema import Config
from securet2i_core.editors.pixel import PixelEditor
from securet2i_core.editors.reference import EditorRef
from securet2i_core.gating.unet import artifacts
from securet2i_core.networks import unet_forward
from securet2i_core.networks.unet_topology import UNetTopology
from securet2i_core.ops import augmentation, schedule
from securet2i_core.ops.blur import apply_reference_blur
from securet2i_core.ops.pixels import to_float
from securet2i_core.ops.rng import BatchRng
from securet2i_core.preparation.inputs import RunInputs
from securet2i_core.recipes.subject.probe import (
    ProbeExamples,
    ProbeFeatures,
    fit_subject_probe,
    label_examples,
)
from securet2i_core.training.executor import Executor
from securet2i_core.training.loop import TrainCallback
from securet2i_core.utils.device import autocast, get_device

VIEW_COUNT = 12
THRESHOLD_DEVIATIONS = 2.05
"""Gives a false positive rate of 2% in each step. An edit has several steps."""


def extract_edit_features(
    executor: Executor, run_inputs: RunInputs, pruning_directory: UPath
) -> ProbeFeatures:
    """Extract the pruned editor's pooled features for `VIEW_COUNT` views of each example."""
    config, examples, views = run_inputs.config, label_examples(executor, run_inputs), []
    for index in range(VIEW_COUNT):
        rng = BatchRng(len(examples.pixels), "subject", config.seed, index)
        views.append(_sample_view(rng, examples, config.sampling.t0, is_early=index % 4 > 0))
    x_t, t, is_early = (torch.cat(column) for column in zip(*views, strict=True))
    function = partial(_extract_pooled_features, run_inputs.editor, pruning_directory)
    features = executor.map("Subject features", function, {"x_t": x_t, "t": t}, x_t.shape[-1])
    return ProbeFeatures(examples, features, is_early)


def fit_edit_probe(
    config: Config,
    views: ProbeFeatures,
    failures: Tensor,
    callback: TrainCallback,
    output_directory: Path,
) -> list[float]:
    """Fit and save the probe. The loss history is empty, because the fit has no training loop."""
    probe = fit_subject_probe(config, views, failures, THRESHOLD_DEVIATIONS)
    artifacts.save_artifact(probe, output_directory)
    return []


def _sample_view(
    rng: BatchRng, examples: ProbeExamples, t0: int, is_early: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Return `x_t` (N, 3, H, W), `t` (N,) and `is_early` (N,) at a random step of each edit."""
    x = to_float(examples.pixels)
    x = augmentation.random_affine(rng, x, x.shape[-1], min_crop_fraction=0.85)
    t_fraction = rng.uniform(0.55, 1.2).clamp(max=1) if is_early else rng.uniform(0.05, 0.45)
    t = (t_fraction.flatten() * t0).long()
    is_gated = examples.shows_subject.view(-1, 1, 1, 1) & is_early
    x = apply_reference_blur(x).lerp(x, torch.where(is_gated, t_fraction**1.3, 1))
    x = x.lerp(x.mean(1, keepdim=True), (1 - t_fraction) * rng.uniform(0, 1))
    return schedule.add_noise(x, t, rng.normal(*x.shape[1:])), t, torch.full((len(t),), is_early)


@cached(LRUCache(maxsize=1), key=lambda model, directory: (model.weights_hash, directory))
def _load_cached_editor(model: EditorRef, directory: UPath) -> tuple[PixelEditor, UNetTopology]:
    editor, topology, _ = artifacts.load_pruned_editor(model, {"repair": directory})
    return editor, topology


def _extract_pooled_features(
    model: EditorRef, pruning_directory: UPath, x_t: Tensor, t: Tensor
) -> Tensor:
    editor, topology = _load_cached_editor(model, pruning_directory)
    head = topology.head
    with unet_forward.capture_pooled_inputs(head, head.conv2) as features, autocast():
        time_embedding = unet_forward.embed_time(editor.unet, t, len(t))
        h, _ = unet_forward.run_encoder(editor.unet, x_t.to(get_device()), time_embedding)
        editor.run_lowest_blocks(h, time_embedding, t)
    return torch.cat(features, 1)[: len(t)]
