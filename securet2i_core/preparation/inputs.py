"""The inputs of every recipe: the images, the editor, the latents and the unprotected edits."""

import secrets
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from upath import UPath

from securet2i_core.config.schema import Config
from securet2i_core.data.dataset import SCORED_SPLITS, ImageDataset, Split
from securet2i_core.editors import inference
from securet2i_core.editors.reference import EditorRef
from securet2i_core.networks.weights import load_tensors, save_tensors
from securet2i_core.ops.image_metrics import ImageMetrics, compute_image_metrics
from securet2i_core.preparation.channel_reservation import ChannelReservationSpec
from securet2i_core.preparation.editor_training import EditorTrainingSpec
from securet2i_core.preparation.validation import RunSpec
from securet2i_core.training.executor import Executor, Job
from securet2i_core.training.job_spec import (
    JobSpec,
    StoredTensors,
    get_training_settings,
    hash_source_code,
)
from securet2i_core.utils import storage
from securet2i_core.utils.errors import UserError
from securet2i_core.utils.timer import PhaseTimer

SCORING_SEED_OFFSET = 1_000_000
"""Added to `seed` for scoring, so that training never sees the noise that scores it."""
FIRST_UNSEEN_SEED = 10**9
MAX_NAMED_IMAGES = 20


@dataclass(frozen=True)
class RunInputs:
    config: Config
    editor: EditorRef
    dataset: ImageDataset
    """The scored images. `latents` and `edits` have the same rows."""
    anchors: ImageDataset
    """The regularization set."""
    latents: Tensor
    edits: Tensor
    scoring_seed: int
    jobs: list[Job]
    editor_check: dict[str, Any]
    """How many unseen images the editor moves towards the target text, and by how much."""

    @property
    def masks(self) -> Tensor | None:
        return self.editor.get_masks(self.dataset.inputs, self.scoring_seed)

    def compute_metrics(self, outputs: Tensor) -> ImageMetrics:
        return compute_image_metrics(self.dataset.inputs, self.edits, outputs, self.masks)

    @property
    def cache_key(self) -> str:
        """A hash of the editor, the settings and the images that training depends on."""
        images = [(record.role, record.hash) for record in (self.dataset + self.anchors).records]
        settings = get_training_settings(self.config)
        return storage.compute_cache_key(self.editor.content_key, settings, images)

    def require_measurable(self) -> None:
        """Raises `UserError` for forbidden images that no protection could count as blocked."""
        is_too_flat = self.compute_metrics(self.edits).too_flat.tolist()
        pairs = zip(self.dataset.records, is_too_flat, strict=True)
        if names := [record.name for record, flat in pairs if flat and record.role == "forbid"]:
            raise UserError(
                f"forbid: {len(names)} image(s) are too flat to judge: neither the image nor its "
                "edit has detail that a blur would remove. Remove them from the list:\n"
                + "\n".join(names[:MAX_NAMED_IMAGES])
            )


def prepare_inputs(
    executor: Executor, spec: RunSpec, timer: PhaseTimer, work_directory: UPath | None = None
) -> RunInputs:
    """Samples missing images, trains the editor or finds it in the cache, and makes its edits.

    While the editor trains, its images are kept in `work_directory`, or else in the cache."""
    config = spec.config
    with timer.time_phase("prepare"):
        executor.prestart_workers()
        untrained = copy_to_cache(spec.untrained)
        dataset, anchors = _add_sampled_images(executor, spec, untrained)
    with timer.time_phase("editor"):
        jobs = []
        if spec.editor is None:
            parent = work_directory or storage.get_cache_directory()
            jobs = _train_editor(executor, config, untrained, dataset + anchors, parent)
        if jobs:
            editor = EditorRef.from_directory(jobs[0].output_directory / "model")
        else:
            editor = copy_to_cache(spec.editor or untrained)
    with timer.time_phase("prepare"):
        seed = config.seed + SCORING_SEED_OFFSET
        latents, edits = compute_latents_and_edits(executor, config, editor, dataset.inputs, seed)
        unseen = dataset.get_split_indices("unseen")
        check = _check_editor(executor, config, editor, dataset.inputs[unseen], edits[unseen], seed)
    run_inputs = RunInputs(config, editor, dataset, anchors, latents, edits, seed, jobs, check)
    run_inputs.require_measurable()
    return run_inputs


def compute_latents_and_edits(
    executor: Executor, config: Config, editor: EditorRef, pixels: Tensor, scoring_seed: int
) -> tuple[Tensor, Tensor]:
    latents = inference.encode_images(executor, editor, pixels, config.seed)
    return latents, inference.edit_images(
        executor, "Unprotected edits", editor, pixels, scoring_seed, latents
    )


def shares_latents(config: Config) -> bool:
    """Returns whether the protected model encodes as the editor does. Subject scope does not."""
    return config.scope == "image"


def advance_scoring_seed(executor: Executor, run_inputs: RunInputs) -> RunInputs:
    """Moves to a new scoring seed, since one whose results guided training would be biased."""
    editor = run_inputs.editor
    if not editor.editor_class.is_stochastic(editor.metadata.sampling):
        return run_inputs
    seed, pixels = run_inputs.scoring_seed + 1, run_inputs.dataset.inputs
    edits = inference.edit_images(
        executor, "Unprotected edits", editor, pixels, seed, run_inputs.latents
    )
    return replace(run_inputs, scoring_seed=seed, edits=edits)


def get_sampled_images(
    executor: Executor, model: EditorRef, seeds: range, steps: int, size: int
) -> Tensor:
    """Returns the backbone's samples, uint8 (len(seeds), 3, size, size), through the cache."""
    key = storage.compute_cache_key(hash_source_code(), model.weights_hash, repr(seeds), steps)
    cache_entry = storage.get_cache_directory() / f"samples-{key}"
    is_cached = partial(storage.is_complete, cache_entry)
    if not is_cached():
        pixels = inference.sample_images(executor, model, seeds, steps, size)
        with storage.atomic_directory(cache_entry, is_cached, private=True) as directory:
            save_tensors({"pixels": pixels}, directory / "pixels.safetensors")
    return load_tensors(storage.fetch_directory(cache_entry) / "pixels.safetensors")["pixels"]


def copy_to_cache(model: EditorRef) -> EditorRef:
    """Returns the model in a location that every worker can read: remote storage or the cache."""
    if not storage.is_local(model.directory):
        return model
    key = storage.compute_cache_key(model.weights_hash)
    cache_entry = storage.get_cache_directory() / f"weights-{key}"
    if not storage.is_complete(cache_entry):
        storage.copy_directory(model.directory, cache_entry, private=True)
    return replace(model, directory=cache_entry)


def _train_editor(
    executor: Executor, config: Config, untrained: EditorRef, images: ImageDataset, parent: UPath
) -> list[Job]:
    """Returns the finished job whose output holds the editor, or none if it is the backbone."""
    anchors, switch = images.select_splits("anchor"), config.switch
    directory = parent / f"editor-images-{secrets.token_hex(8)}"
    spec: JobSpec
    try:
        if config.target is not None:
            selected = {
                "anchors": anchors[: config.editor_training.max_images],
                "listed": images.select_splits("forbid", "permit"),
                "permit": images.select_splits("permit"),
            }[config.editor_training.images]
            stored = StoredTensors.write(directory, {"pixels": selected.inputs})
            spec = EditorTrainingSpec.from_config(config, untrained, stored)
        elif config.recipe == "switch" and switch.reserved_share:
            stored = StoredTensors.write(directory, {"pixels": anchors.inputs})
            spec = ChannelReservationSpec(
                untrained, stored, switch.reserved_share, switch.repair_samples, config.seed
            )
        else:
            return []
        jobs = [spec.create_job(storage.get_cache_directory())]
        executor.fit(jobs)
        return jobs
    finally:
        storage.remove_path(directory)


def _add_sampled_images(
    executor: Executor, spec: RunSpec, model: EditorRef
) -> tuple[ImageDataset, ImageDataset]:
    """Returns the scored images and the regularization set, filled with the backbone's samples."""
    config, dataset = spec.config, spec.dataset
    listed = dataset.select_splits("forbid", "permit")
    required: dict[Split, tuple[int, int]] = {
        "anchor": (0, _count_required_anchors(spec)),
        "unseen": (FIRST_UNSEEN_SEED, 0 if config.unseen else config.anchors.unseen),
    }
    for split, (first_seed, count) in required.items():
        if (missing_count := count - len(dataset.get_split_indices(split))) > 0:
            seeds = range(first_seed, first_seed + missing_count)
            pixels = get_sampled_images(executor, model, seeds, config.anchors.steps, spec.size)
            dataset += ImageDataset.from_pixels(split, pixels).exclude_copies_of(listed)
    return dataset.select_splits(*SCORED_SPLITS), dataset.select_splits("anchor")


def _count_required_anchors(spec: RunSpec) -> int:
    config, training = spec.config, spec.config.editor_training
    if config.recipe != "paper":
        return config.anchors.count
    is_trained_here = spec.editor is None and config.target is not None
    uses_anchors = is_trained_here and training.images == "anchors"
    return min(training.max_images, config.anchors.count) if uses_anchors else 0


def _check_editor(
    executor: Executor, config: Config, editor: EditorRef, inputs: Tensor, edits: Tensor, seed: int
) -> dict[str, Any]:
    images, texts = torch.cat([inputs, edits]), 2 * editor.get_prompts(inputs, seed)
    scores = inference.compute_text_scores(executor, config.clip_model, images, texts)
    before, after = scores.chunk(2)
    moved_count, gain = int((after > before).sum()), float((after - before).mean())
    return {"n": len(inputs), "moved_to_target": moved_count, "mean_clip_gain": round(gain, 4)}
