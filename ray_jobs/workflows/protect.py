"""The commands that make a run directory: `protect`, `run`, `demo` and `update`."""

from collections.abc import Callable, Sequence

from ray_jobs.runtime.executor import open_ray_executor, open_short_executor
from ray_jobs.tracking import registry
from ray_jobs.tracking.tracker import track_run
from securet2i_core.config.schema import Config
from securet2i_core.routes import get_config_route, get_update_route
from securet2i_core.routes.base import Metrics, RunPlan
from securet2i_core.runs.directory import PROTECTED_DIRECTORY, RunDirectory
from securet2i_core.runs.lineage import record_lineage
from securet2i_core.utils import storage
from securet2i_core.utils.timer import PhaseTimer


def run_protection(config: Config, run_directory: RunDirectory) -> Metrics:
    """Protect the config's editor, write the run, and return its metrics."""
    return _execute_plan(lambda: get_config_route(config).plan_protection(config), run_directory)


def update_run(
    source: RunDirectory, add: Sequence[str], revoke: Sequence[str], run_directory: RunDirectory
) -> Metrics:
    """Write a run like `source` with a changed forbid list, and return its metrics."""
    route = get_update_route(source.path)
    return _execute_plan(lambda: route.plan_update(source, add, revoke), run_directory, source)


def _execute_plan(
    create_plan: Callable[[], RunPlan],
    run_directory: RunDirectory,
    parent: RunDirectory | None = None,
) -> Metrics:
    timer, work_directory = PhaseTimer(), run_directory.work_directory
    run_directory.check_available()
    with timer.time_phase("prepare"):
        plan = create_plan()
    config, name = plan.config, "update" if parent else "protect"
    with (
        run_directory.acquire_lock(),
        track_run(
            name, work_directory / "mlflow.json", storage.compute_cache_key(config)
        ) as tracker,
    ):
        run_directory.write_config(config)
        tracker.log_config(config)
        open_executor = open_short_executor if plan.is_short else open_ray_executor
        with open_executor(config, work_directory, tracker.log_loss) as executor:
            run = plan.execute(executor, run_directory, timer)
        metrics = run.metrics | {"lineage": record_lineage(run_directory, parent)}
        model_directory, record = run_directory.model_directory, {"run_id": tracker.run_id}
        if model_directory.name == PROTECTED_DIRECTORY:
            record = registry.publish_model(tracker, model_directory, config.register_as, metrics)
        else:
            tracker.status = "FAILED"  # Such a model still edits, so it stays out of the store.
        metrics |= {"seconds": timer.get_seconds(), "mlflow": record}
        tracker.log_scores(metrics)
        run.finish(metrics)
    return metrics
