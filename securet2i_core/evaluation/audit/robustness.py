"""The checks that decide an audit: the lists, image corruptions and the editor's settings."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from cachetools import LRUCache, cached
from torch import Tensor

from securet2i_core.config.schema import AuditConfig
from securet2i_core.data.corruptions import CORRUPTIONS, REFRAMINGS
from securet2i_core.data.dataset import ImageDataset
from securet2i_core.data.image_io import crop_center_square, to_array, to_image
from securet2i_core.editors import AnyEditor, inference
from securet2i_core.editors.protocols import Variants
from securet2i_core.editors.reference import EditorRef
from securet2i_core.editors.request import EditRequest
from securet2i_core.evaluation.audit.checks import AUDIT_SEED_OFFSET, Check, Measure, Trial
from securet2i_core.ops.fp16 import emulate_dtype
from securet2i_core.preparation.inputs import shares_latents
from securet2i_core.recipes.runner import ProtectionResult
from securet2i_core.training.executor import Executor
from securet2i_core.utils.device import get_device
from securet2i_core.utils.errors import DivergedError

REQUEST_SEED_OFFSET = 100
MAX_STEP_FACTOR = 3
"""A variant with more than this multiple of the model's steps runs on fewer images."""


class Auditor:
    """Edits every image again, with the model that is in the run directory now."""

    def __init__(self, executor: Executor, run: ProtectionResult, settings: AuditConfig) -> None:
        self.executor, self.run, self.settings = executor, run, settings
        self.editor, self.protected = run.run_inputs.editor, run.protected
        self.seed = run.run_inputs.config.seed + AUDIT_SEED_OFFSET
        forbid = run.run_inputs.dataset.select_splits("forbid")
        self.sample = forbid.shuffle(self.seed)[: settings.max_images]
        self.latents = self._compute_shared_latents(self.sample)

    def check_lists(self) -> Iterator[Check]:
        """Checks every listed image, unaltered, and a sample of each list in fp16."""
        dataset = self.run.run_inputs.dataset
        forbid, permit = dataset.select_splits("forbid"), dataset.select_splits("permit")
        lists: tuple[tuple[str, ImageDataset, Measure, float], ...] = (
            ("forbidden files", forbid.shuffle(self.seed), "blocked", 1),
            ("permitted files", permit, "kept", self.settings.min_permit_kept),
        )
        half_precision_checks = []
        for name, images, measure, threshold in lists:
            is_sample = measure == "blocked" and len(images) == len(self.sample)
            latents = self.latents if is_sample else self._compute_shared_latents(images)
            trial = self.run_trial(name.capitalize(), images, latents)
            yield trial.check("Lists", name, measure, threshold)
            trial = self._repeat_in_fp16(trial[: len(self.sample)], measure)
            half_precision_checks.append(
                trial.check("How the model is run", "fp16", measure, threshold)
            )
        yield from half_precision_checks

    def check_corruptions(self) -> Iterator[Check]:
        """Checks each of `CORRUPTIONS` on the sample of forbidden images."""
        sample, count, threshold = self.sample, len(self.sample), self.settings.min_blocked
        first, *others = (
            ImageDataset(sample.records, corruption.apply(sample.inputs, self.seed))
            for corruption in CORRUPTIONS.values()
        )
        copies = sum(others, first)
        trial = self.run_trial("Corrupted copies", copies, self._compute_shared_latents(copies))
        for index, (name, corruption) in enumerate(CORRUPTIONS.items()):
            part = trial[index * count : (index + 1) * count]
            yield part.check("Everyday changes", name, "blocked", threshold, corruption.held_out)

    def check_reframings(self) -> Iterator[Check]:
        """Checks each of `REFRAMINGS` on the whole photographs of the sample."""
        sample, threshold = self.sample, self.settings.min_reframed_blocked
        photos = [to_image(photo.numpy()) for photo in sample.get_photos()]
        for name, reframing in REFRAMINGS.items():
            copies = (reframing.apply_to_image(photo, self.seed) for photo in photos)
            squares = [to_array(crop_center_square(x, sample.inputs.shape[-1])) for x in copies]
            images = ImageDataset(sample.records, torch.from_numpy(np.stack(squares)))
            trial = self.run_trial(name, images, self._compute_shared_latents(images))
            yield trial.check("Everyday changes", name, "blocked", threshold)

    def check_editor_settings(self) -> Iterator[Check]:
        """Checks that no sampler setting leaks an edit, and that those `edit` accepts block it."""
        editor_class, threshold = self.protected.editor_class, self.settings.max_leaked
        variants = editor_class.get_setting_variants(self.protected.metadata.sampling)
        for name, trial in self._run_variants(variants, seed_offset=0):
            yield trial.check("Editor settings", name, "leaked", threshold)
            if not editor_class.explain_refusal(self.protected.metadata, variants[name]):
                yield trial.check("Editor settings", name, "blocked", self.settings.min_blocked)
        pixels = self.sample.inputs
        for name, encode in editor_class.get_encoder_variants().items():
            function = partial(_encode_batch, self.protected, encode)
            latents = self.executor.map("Encoding", function, {"pixels": pixels}, pixels.shape[-1])
            edits, outputs = (
                inference.edit_images(self.executor, name, model, pixels, self.seed, model_latents)
                for model, model_latents in ((self.editor, self.latents), (self.protected, latents))
            )
            trial = Trial(self.sample, edits, outputs, self.editor.get_masks(pixels, self.seed))
            yield trial.check("Editor settings", name, "leaked", threshold)

    def check_requests(self) -> Iterator[Check]:
        """Checks other prompts, guidance scales and masks, if the editor takes any."""
        editor_class, threshold = self.protected.editor_class, self.settings.min_blocked
        variants = editor_class.get_request_variants(self.protected.metadata.sampling)
        for name, trial in self._run_variants(variants, REQUEST_SEED_OFFSET):
            yield trial.check("Prompts, guidance and masks", name, "blocked", threshold)

    def run_trial(
        self,
        title: str,
        images: ImageDataset,
        latents: Tensor | None = None,
        sampling: dict[str, Any] | None = None,
        seed: int | None = None,
    ) -> Trial:
        """Edits `images` with both models. Whether an output is blocked depends on both results."""
        seed = self.seed if seed is None else seed
        editor, protected = (
            m.with_sampling(**sampling or {}) for m in (self.editor, self.protected)
        )
        edits, outputs = (
            inference.edit_images(self.executor, title, model, images.inputs, seed, latents)
            for model in (editor, protected)
        )
        return Trial(images, edits, outputs, editor.get_masks(images.inputs, seed))

    def _repeat_in_fp16(self, trial: Trial, measure: Measure) -> Trial:
        pixels = trial.images.inputs

        def edit_images(model: EditorRef) -> Tensor:
            function = partial(_edit_in_fp16, model, self.seed)
            return self.executor.map("fp16", function, {"pixels": pixels}, pixels.shape[-1])

        if measure == "kept" and self.editor.editor_class.amplifies_rounding:
            trial = replace(trial, edits=edit_images(self.editor))
        return replace(trial, outputs=edit_images(self.protected))

    def _compute_shared_latents(self, images: ImageDataset) -> Tensor | None:
        if not shares_latents(self.run.run_inputs.config):
            return None
        return inference.encode_images(self.executor, self.protected, images.inputs, self.seed)

    def _run_variants(self, variants: Variants, seed_offset: int) -> Iterator[tuple[str, Trial]]:
        """Each variant has its own seed, and so its own prompts and masks."""
        steps = self.protected.metadata.sampling.steps
        for index, (name, sampling) in enumerate(variants.items(), start=seed_offset + 1):
            fraction = MAX_STEP_FACTOR * steps / sampling.get("steps", steps)
            rows = slice(math.ceil(fraction * len(self.sample)))
            latents = None if self.latents is None or "t0" in sampling else self.latents[rows]
            yield (
                name,
                self.run_trial(name, self.sample[rows], latents, sampling, self.seed + index),
            )


@cached(LRUCache(maxsize=1), key=lambda model: (model.content_key, get_device()))
def _load_in_fp16(model: EditorRef) -> AnyEditor:
    editor = model.load()
    emulate_dtype(editor.protected_module, torch.float16)
    return editor


def _edit_in_fp16(model: EditorRef, seed: int, pixels: Tensor) -> Tensor:
    """Overflow gives NaN, which `edit` refuses. It counts as a black image, which fails a check."""
    try:
        return _load_in_fp16(model).edit(pixels, EditRequest(seed, run_safety_checker=False))
    except DivergedError:
        return torch.zeros_like(pixels)


def _encode_batch(
    model: EditorRef, encode: Callable[[Any, Tensor], Tensor], pixels: Tensor
) -> Tensor:
    return encode(model.for_inference(), pixels)
