"""The route through a latent editor's VAE encoder."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from upath import UPath

from securet2i_core.config.schema import Config
from securet2i_core.data.discovery import ListEntry
from securet2i_core.data.image_io import read_image
from securet2i_core.editors.latent import LatentMetadata
from securet2i_core.evaluation.audit.checks import Check
from securet2i_core.evaluation.audit.latent import LatentAuditor
from securet2i_core.networks.vae_backbone import VaeBackbone
from securet2i_core.networks.vae_single_file import convert_to_original_layout
from securet2i_core.networks.weights import save_tensors
from securet2i_core.preparation.latent_validation import list_latent_entries, resolve_latent_config
from securet2i_core.recipes.latent.list_update import apply_list_change, plan_list_change
from securet2i_core.recipes.latent.run import LatentRun
from securet2i_core.recipes.latent.runner import protect_encoder
from securet2i_core.routes.base import (
    ImageCheck,
    Metrics,
    RunPlan,
    SweepPlan,
    TrialScorer,
    WrittenRun,
)
from securet2i_core.runs.directory import RunDirectory
from securet2i_core.runs.latent_directory import read_run, start_run, write_run
from securet2i_core.runs.latent_migration import read_any_run
from securet2i_core.runs.latent_report import render_latent_report
from securet2i_core.training.executor import Executor
from securet2i_core.utils import storage
from securet2i_core.utils.errors import UserError
from securet2i_core.utils.timer import PhaseTimer

MAX_SHORT_UPDATE = 32
"""Added and revoked images. With more, a machine with many cores gains from several workers."""


def plan_protection(config: Config) -> RunPlan:
    entries = list_latent_entries(config)
    config, backbone = resolve_latent_config(config)
    return RunPlan(config, partial(_execute, config, backbone, partial(_store_entries, entries)))


def plan_update(source: RunDirectory, add: Sequence[str], revoke: Sequence[str]) -> RunPlan:
    before = read_any_run(source)
    change = plan_list_change(before, add, revoke)
    backbone = VaeBackbone.load(str(before.editor.directory))
    changed_count = len(set(change.records) - set(before.records))
    return RunPlan(
        change.config,
        partial(_execute, change.config, backbone, partial(apply_list_change, before, change)),
        is_short=before.artifacts is not None and changed_count <= MAX_SHORT_UPDATE,
    )


def plan_sweep(config: Config) -> SweepPlan:
    from securet2i_core.experiments.sweep.latent_trial import LatentTrialEvaluator

    if config.recipe != "switch":
        raise UserError(f"recipe: a sweep of a latent editor needs `switch`; got {config.recipe}")
    entries = list_latent_entries(config)
    config, backbone = resolve_latent_config(config)

    def prepare(executor: Executor, work_directory: UPath) -> tuple[TrialScorer, str]:
        run = start_run(work_directory, config, backbone)
        _store_entries(entries, run)
        evaluator = LatentTrialEvaluator.prepare(executor, run, work_directory)
        images = [(record.role, record.hash) for record in run.records]
        return evaluator.score, storage.compute_cache_key(run.editor.content_key, config, images)

    return SweepPlan(config, prepare)


def open_run(run_directory: RunDirectory) -> OpenLatentRun:
    return OpenLatentRun(read_run(run_directory))


@dataclass(frozen=True)
class OpenLatentRun:
    run: LatentRun

    @property
    def config(self) -> Config:
        return self.run.config

    def audit(self, executor: Executor, config: Config) -> list[Check]:
        return LatentAuditor(executor, self.run, config.audit).run_checks()

    def evaluate(self, executor: Executor, config: Config) -> Metrics:
        from securet2i_core.evaluation.metrics.latent import score_latent_run
        from securet2i_core.evaluation.metrics.sets import Scorer

        return score_latent_run(Scorer(executor, config), self.run)

    def check_images(self, paths: Sequence[UPath]) -> Iterator[ImageCheck]:
        encoder, entries = self.run.get_protected_encoder(), self.run.select("forbid")
        for path in paths:
            with torch.no_grad():
                verdict = encoder.judge(read_image(path))
            entry = (
                entries[verdict.entry] if verdict.blocked and verdict.entry is not None else None
            )
            match, entry_id = (entry.path, entry.id) if entry else (None, None)
            yield ImageCheck(
                storage.format_path(path), verdict.blocked, verdict.score, match, entry_id
            )

    def export(self, file: UPath) -> None:
        assert self.run.model
        LatentMetadata.read(self.run.model.directory).require_not_rejected(self.run.model.directory)
        with storage.atomic_file(file) as staging_file:
            save_tensors(convert_to_original_layout(self.run.model.load()), staging_file)


def _store_entries(entries: dict[str, list[ListEntry]], run: LatentRun) -> None:
    run.records = [
        record for role, files in entries.items() for record in run.store.add_entries(files, role)
    ]


def _execute(
    config: Config,
    backbone: VaeBackbone,
    add_photos: Callable[[LatentRun], None],
    executor: Executor,
    run_directory: RunDirectory,
    timer: PhaseTimer,
) -> WrittenRun:
    with timer.time_phase("prepare"):
        run = start_run(run_directory.path, config, backbone)
        add_photos(run)
    protect_encoder(executor, run, run_directory.work_directory, timer)

    def finish(metrics: Metrics) -> None:
        report = render_latent_report(run, metrics)
        storage.write_file(run_directory.path / "report.html", report, private=True)
        storage.write_record(run_directory.completion_file, metrics, private=True)

    return WrittenRun(write_run(run_directory, run), finish)
