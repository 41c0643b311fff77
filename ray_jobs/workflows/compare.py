"""The `compare` command: a nested MLflow run for each row. Finished rows survive a restart."""

from dataclasses import replace

from upath import UPath

from ray_jobs.runtime.executor import RayExecutor, open_ray_executor
from ray_jobs.tracking.tracker import Tracker, track_run
from securet2i_core.evaluation.metrics.sets import Scorer
from securet2i_core.experiments.compare.output import write_comparison
from securet2i_core.experiments.compare.plan import Study
from securet2i_core.experiments.compare.rows import RECORD_FILE, Row
from securet2i_core.preparation.inputs import prepare_inputs
from securet2i_core.recipes.runner import ProtectionResult, protect_editor
from securet2i_core.utils import storage
from securet2i_core.utils.output_directory import OutputDirectory
from securet2i_core.utils.timer import PhaseTimer

SUMMARY_FILE = "tables.md"


def run_comparison(studies: list[Study], output_directory: UPath) -> None:
    output, config = OutputDirectory(output_directory, SUMMARY_FILE), studies[0].run_spec.config
    identity = storage.compute_cache_key([study.run_spec.config for study in studies])
    with (
        output.acquire_lock(),
        track_run("compare", output.work_directory / "mlflow.json", identity) as parent,
    ):
        parent.log_config(config)
        with open_ray_executor(config, output.work_directory) as executor:
            scorer = Scorer(executor, config)
            scorer.features(studies[0].run_spec.dataset.inputs[:1])  # A bad extractor fails first.
            rows = [
                row
                for study in studies
                for row in _run_study(study, executor, scorer, output.work_directory, parent)
            ]
        summary = write_comparison(rows, output_directory, config.seed)
        storage.write_file(output.completion_file, summary)


def _run_study(
    study: Study, executor: RayExecutor, scorer: Scorer, work_directory: UPath, parent: Tracker
) -> list[Row]:
    spec, run_inputs, rows = study.run_spec, None, []
    config, images = spec.config, [record.hash for record in spec.dataset.records]
    key = storage.compute_cache_key(config, (spec.editor or spec.untrained).weights_hash, images)
    for method, changes in study.rows.items():
        row_directory = work_directory / f"row-{storage.compute_cache_key(key, method)}"
        if not (row_directory / RECORD_FILE).exists():
            prompt = f"{config.source} to {config.target}"
            labels = {
                "dataset": study.dataset,
                "editor": config.editor,
                "prompt": prompt,
                "method": method,
            }
            with track_run(
                f"{config.editor}: {method}",
                work_directory / f"{row_directory.name}.json",
                parent=parent.run_id,
            ) as tracker:
                executor.log_loss = tracker.log_loss
                run_inputs = run_inputs or prepare_inputs(
                    executor, spec, PhaseTimer(), work_directory
                )
                variant = replace(run_inputs, config=config.replace(**changes or {}))
                if changes is None:
                    result = ProtectionResult(
                        run_inputs, run_inputs.editor, run_inputs.edits, [], {}, rounds=0
                    )
                else:
                    result = protect_editor(
                        executor, variant, work_directory / "training", PhaseTimer()
                    )
                row = Row.score(labels, result, scorer)
                tracker.log_config(variant.config)
                tracker.log_params(
                    {f"row.{name}": labels[name] for name in ("editor", "prompt", "method")}
                )
                tracker.log_scores(row.scores)
                row.save(row_directory)
            storage.remove_path(work_directory / "training")
        rows.append(Row.load(row_directory))
    return rows
