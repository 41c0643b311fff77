"""The route through a pixel editor's UNet."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched

import torch
from upath import UPath

from securet2i_core.config.schema import Config
from securet2i_core.data.duplicates import compute_fingerprints, find_copies
from securet2i_core.data.image_io import load_images
from securet2i_core.editors.inference import edit_images
from securet2i_core.evaluation.audit.attacks import run_attacks
from securet2i_core.evaluation.audit.checks import Check
from securet2i_core.evaluation.audit.robustness import Auditor
from securet2i_core.ops.image_metrics import BLOCKED_DETAIL_SHARE, compute_image_metrics
from securet2i_core.preparation.inputs import prepare_inputs
from securet2i_core.preparation.list_update import plan_list_update, prepare_list_update
from securet2i_core.preparation.validation import validate_run
from securet2i_core.recipes.runner import ProtectionResult, create_recipe, protect_editor
from securet2i_core.routes.base import (
    ImageCheck,
    Metrics,
    RunPlan,
    SweepPlan,
    TrialScorer,
    WrittenRun,
)
from securet2i_core.runs.directory import RunDirectory, summarize_result
from securet2i_core.training.executor import Executor
from securet2i_core.utils import storage
from securet2i_core.utils.errors import UserError
from securet2i_core.utils.timer import PhaseTimer

CHECK_BATCH_SIZE = 32


def plan_protection(config: Config) -> RunPlan:
    spec = validate_run(config)

    def execute(executor: Executor, run_directory: RunDirectory, timer: PhaseTimer) -> WrittenRun:
        work_directory = run_directory.work_directory
        inputs = prepare_inputs(executor, spec, timer, work_directory)
        return _write_run(run_directory, protect_editor(executor, inputs, work_directory, timer))

    return RunPlan(spec.config, execute)


def plan_update(source: RunDirectory, add: Sequence[str], revoke: Sequence[str]) -> RunPlan:
    before = source.read_result()
    update = plan_list_update(before.run_inputs, add, revoke)

    def execute(executor: Executor, run_directory: RunDirectory, timer: PhaseTimer) -> WrittenRun:
        with timer.time_phase("prepare"):
            executor.prestart_workers()
            inputs = prepare_list_update(executor, before.run_inputs, update)
        work_directory = run_directory.work_directory
        result = protect_editor(
            executor, inputs, work_directory, timer, before.artifacts, update.changed
        )
        return _write_run(run_directory, result)

    return RunPlan(update.config, execute)


def plan_sweep(config: Config) -> SweepPlan:
    from securet2i_core.experiments.sweep import TrialEvaluator

    spec = validate_run(config)

    def prepare(executor: Executor, work_directory: UPath) -> tuple[TrialScorer, str]:
        inputs = prepare_inputs(executor, spec, PhaseTimer(), work_directory)
        evaluator = TrialEvaluator.from_inputs(executor, inputs)
        executor.fit(create_recipe(inputs, work_directory, {}).get_shared_jobs())
        return evaluator.score, inputs.cache_key

    return SweepPlan(spec.config, prepare)


def open_run(run_directory: RunDirectory) -> PixelRun:
    return PixelRun(run_directory.read_result())


@dataclass(frozen=True)
class PixelRun:
    result: ProtectionResult

    @property
    def config(self) -> Config:
        return self.result.run_inputs.config

    def audit(self, executor: Executor, config: Config) -> list[Check]:
        auditor = Auditor(executor, self.result, config.audit)
        return [
            *auditor.check_lists(),
            *auditor.check_corruptions(),
            *auditor.check_reframings(),
            *auditor.check_editor_settings(),
            *auditor.check_requests(),
            *run_attacks(auditor),
        ]

    def evaluate(self, executor: Executor, config: Config) -> Metrics:
        from securet2i_core.evaluation.metrics.sets import Scorer, score_run

        return score_run(Scorer(executor, config), self.result)

    def check_images(self, paths: Sequence[UPath]) -> Iterator[ImageCheck]:
        """The gate does not say which entry it matched, so only a near-copy has a `match`."""
        inputs, seed = self.result.run_inputs, self.result.run_inputs.scoring_seed
        forbid = inputs.dataset.select_splits("forbid")
        fingerprints = compute_fingerprints(forbid.inputs)
        for batch in batched(paths, CHECK_BATCH_SIZE, strict=False):
            pixels = torch.from_numpy(load_images(batch, forbid.inputs.shape[-1]))
            edits, outputs = (
                edit_images(Executor(), "Editing", model, pixels, seed)
                for model in (inputs.editor, self.result.protected)
            )
            metrics = compute_image_metrics(
                pixels, edits, outputs, inputs.editor.get_masks(pixels, seed)
            )
            originals = find_copies(compute_fingerprints(pixels), fingerprints)
            for index, (path, original) in enumerate(zip(batch, originals.tolist(), strict=True)):
                blocked, score = (
                    bool(metrics.blocked[index]),
                    BLOCKED_DETAIL_SHARE - float(metrics.detail_left[index]),
                )
                entry = forbid.records[original] if blocked and original >= 0 else None
                match, entry_id = (entry.path, entry.id) if entry else (None, None)
                yield ImageCheck(storage.format_path(path), blocked, score, match, entry_id)

    def export(self, file: UPath) -> None:
        raise UserError(
            "export: only a VAE has a single-file layout, and this run protects the UNet of "
            f"{self.config.editor}; ship its protected/ directory"
        )


def _write_run(run_directory: RunDirectory, result: ProtectionResult) -> WrittenRun:
    run_directory.write_contents(result)
    return WrittenRun(summarize_result(result), partial(run_directory.finish, result))
