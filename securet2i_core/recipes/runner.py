"""Training the protection and verifying it on pixels, until it holds or the rounds run out."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from upath import UPath

from securet2i_core.data.dataset import SCORED_SPLITS
from securet2i_core.editors import inference
from securet2i_core.editors.reference import EditorRef, get_pixel_editor_class
from securet2i_core.ops.image_metrics import ImageMetrics
from securet2i_core.preparation.inputs import RunInputs, advance_scoring_seed, shares_latents
from securet2i_core.recipes.base import Recipe
from securet2i_core.recipes.full_finetune import FullFinetuneRecipe
from securet2i_core.recipes.paper import PaperRecipe
from securet2i_core.recipes.setting_verification import verify_setting_ranges
from securet2i_core.recipes.unet_gate import UNetGateRecipe
from securet2i_core.training.executor import Executor, Job
from securet2i_core.utils.progress import print_message
from securet2i_core.utils.timer import PhaseTimer

RECIPES: dict[str, type[Recipe]] = {
    "switch": UNetGateRecipe,
    "whole": FullFinetuneRecipe,
    "paper": PaperRecipe,
}
FORBIDDEN_SPLITS = ("forbid", "forbid_held_out")
FALSE_POSITIVE_PSNR_DB = 25


def create_recipe(
    run_inputs: RunInputs, work_directory: UPath, artifacts: dict[str, UPath]
) -> Recipe:
    """Returns the configured recipe. Raises `UserError` for an editor that it cannot train."""
    get_pixel_editor_class(run_inputs.editor.metadata.editor)
    return RECIPES[run_inputs.config.recipe](run_inputs, work_directory, artifacts)


@dataclass(frozen=True)
class ProtectionResult:
    run_inputs: RunInputs
    protected: EditorRef
    outputs: Tensor
    """The protected model's edit of each dataset row."""
    jobs: list[Job]
    artifacts: dict[str, UPath]
    rounds: int

    @cached_property
    def image_metrics(self) -> ImageMetrics:
        return self.run_inputs.compute_metrics(self.outputs)

    def get_counts(self) -> dict[str, Any]:
        """Returns, for each split that has images, `n` and how many are blocked, leaked or kept."""
        counts: dict[str, Any] = {}
        for split in SCORED_SPLITS:
            if len(indices := self.run_inputs.dataset.get_split_indices(split)):
                names = ("blocked", "leaked") if split in FORBIDDEN_SPLITS else ("kept", "blocked")
                counts[split] = {"n": len(indices)} | {
                    name: int(getattr(self.image_metrics, name)[indices].sum()) for name in names
                }
        return counts

    def get_unprotected_names(self) -> list[str]:
        pairs = zip(self.run_inputs.dataset.records, self.image_metrics.blocked, strict=True)
        return [record.name for record, blocked in pairs if record.role == "forbid" and not blocked]


def protect_editor(
    executor: Executor,
    run_inputs: RunInputs,
    work_directory: UPath,
    timer: PhaseTimer,
    artifacts: dict[str, UPath] | None = None,
    changed: Tensor | None = None,
) -> ProtectionResult:
    """Trains in rounds, each of which oversamples the images that failed the previous one.

    An update passes the `artifacts` to resume from, and a mask of the `changed` dataset rows."""
    recipe = create_recipe(run_inputs, work_directory, artifacts or {})
    dataset = run_inputs.dataset
    forbid, permit = dataset.get_split_indices("forbid"), dataset.get_split_indices("permit")
    listed = torch.cat([forbid, permit])
    unlisted = dataset.get_split_indices("unseen", "forbid_held_out", "permit_held_out")
    failures = torch.zeros(len(dataset)) if changed is None else changed.float()
    outputs, jobs = torch.zeros_like(dataset.inputs), list(run_inputs.jobs)

    def edit_rows(title: str, model: EditorRef, indices: Tensor) -> None:
        latents = run_inputs.latents[indices] if shares_latents(run_inputs.config) else None
        pixels, seed = dataset.inputs[indices], run_inputs.scoring_seed
        outputs[indices] = inference.edit_images(executor, title, model, pixels, seed, latents)

    for round_count in range(1, recipe.rounds + 1):
        with timer.time_phase("protect"):
            result = recipe.train_round(executor, failures)
            jobs += result.jobs
            edit_rows("Verifying", result.protected, listed)
            metrics = run_inputs.compute_metrics(outputs)
            false_positives = permit[_find_false_positives(metrics)[permit]]
            failing = torch.cat([forbid[~metrics.blocked[forbid]], false_positives])
            if not len(failing) or round_count == recipe.rounds:
                break
            failures[failing] += 1
            print_message(
                f"Round {round_count}: {len(failing)} of {len(listed)} listed images fail; "
                "training continues"
            )
            run_inputs = advance_scoring_seed(executor, run_inputs)
    with timer.time_phase("evaluate"):
        if len(unlisted):
            edit_rows("Editing unseen images", result.protected, unlisted)
        protected = result.protected
        if metrics.blocked[forbid].all():
            protected = verify_setting_ranges(executor, run_inputs, protected, outputs)
    return ProtectionResult(run_inputs, protected, outputs, jobs, result.artifacts, round_count)


def _find_false_positives(metrics: ImageMetrics) -> Tensor:
    """Returns a mask of the images that the gate changed, as opposed to a small drift."""
    return ~metrics.kept & (metrics.blocked | (metrics.psnr_db < FALSE_POSITIVE_PSNR_DB))
