"""The `sweep` command: Optuna proposes, ASHA stops poor trials early, and a restart resumes."""

import contextlib
import io
import sys
from typing import Any

import optuna
import pandas as pd
from ray import tune
from ray.tune.experiment import Trial
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search.optuna import OptunaSearch
from upath import UPath

from ray_jobs.runtime.executor import open_ray_executor
from ray_jobs.runtime.resources import apply_resources, get_worker_resources
from ray_jobs.runtime.worker_group import get_storage_arguments
from ray_jobs.tracking.tracker import track_run
from securet2i_core.config.schema import Config
from securet2i_core.experiments.sweep import (
    BUDGET_SHARES,
    OBJECTIVES,
    Dimension,
    Space,
    create_trial_config,
    write_results,
)
from securet2i_core.routes import get_config_route
from securet2i_core.routes.base import TrialScorer
from securet2i_core.training.executor import Executor
from securet2i_core.utils import storage
from securet2i_core.utils.errors import DivergedError, UserError
from securet2i_core.utils.output_directory import OutputDirectory

SCORES = ("budget", *OBJECTIVES, "listed_blocked")


def run_sweep(space: Space, output_directory: UPath) -> str:
    """Run or resume the sweep, and return its Pareto front as a Markdown table."""
    output = OutputDirectory(output_directory, "front.md")
    output.check_available()
    plan, work_directory = (
        get_config_route(space.config).plan_sweep(space.config),
        output.work_directory,
    )
    config, identity = plan.config, storage.compute_cache_key(plan.config, space.file)
    with (
        output.acquire_lock(),
        track_run("sweep", work_directory / "mlflow.json", identity) as parent,
    ):
        parent.log_config(config)
        with open_ray_executor(config, work_directory, parent.log_loss) as executor:
            resources = get_worker_resources(space.file.concurrent, config.gpu)
            scorer, input_key = plan.prepare(executor, work_directory)
            trainable = tune.with_parameters(
                _run_trial, base=config, scorer=scorer, resources=resources
            )
            name = f"tune-{storage.compute_cache_key(input_key, space.file)}"
            trainable = tune.with_resources(trainable, resources)
            trials = _search(space, trainable, name, work_directory, parent.run_id)
        table, plot = write_results(trials, space, config, output_directory)
        parent.log_file("front.png", plot)
        parent.log_file("front.md", table.encode())
        storage.write_file(output.completion_file, table)
    return table


def _search(
    space: Space, trainable: Any, name: str, work_directory: UPath, parent: str
) -> pd.DataFrame:
    dimensions = {
        key: _create_distribution(dimension, key in space.integer_keys)
        for key, dimension in space.file.search.items()
    }
    storage_arguments = get_storage_arguments(work_directory)
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    if tune.Tuner.can_restore(
        (work_directory / name).path, storage_arguments["storage_filesystem"]
    ):
        tuner = tune.Tuner.restore(
            (work_directory / name).path,
            trainable,
            param_space=dimensions,
            restart_errored=True,
            storage_filesystem=storage_arguments["storage_filesystem"],
        )
    else:
        seed = space.config.seed
        tuner = tune.Tuner(
            trainable,
            param_space=dimensions,
            tune_config=tune.TuneConfig(
                search_alg=OptunaSearch(metric=list(OBJECTIVES), mode=["max", "max"], seed=seed),
                scheduler=ASHAScheduler("rung", "objective_sum", "max", len(BUDGET_SHARES), 1, 2),
                num_samples=space.file.trials,
                max_concurrent_trials=space.file.concurrent,
                reuse_actors=True,
            ),
            run_config=tune.RunConfig(
                name,
                **storage_arguments,
                verbose=0,
                callbacks=[_TrialLogger(parent, work_directory, space.file.trials)],
            ),
        )
    with contextlib.redirect_stdout(io.StringIO()):
        results = list(tuner.fit())
    if failed := [result.error for result in results if result.error]:
        raise UserError(
            f"{len(failed)} trials failed; the same command retries them. First: {failed[0]}"
        )
    finished = [result for result in results if result.metrics and result.metrics.get("done")]
    if len(finished) < space.file.trials:
        raise KeyboardInterrupt  # Tune swallows the first Ctrl-C and returns what it has.
    scores = [
        {"trial": result.metrics["trial_id"]}
        | {k: result.metrics[k] for k in SCORES}
        | result.config
        for result in finished
    ]
    return pd.DataFrame(scores, dtype=object).astype(dict.fromkeys(SCORES, float))


def _run_trial(
    point: dict[str, Any], base: Config, scorer: TrialScorer, resources: dict[str, float]
) -> None:
    apply_resources(resources)
    for rung, share in enumerate(BUDGET_SHARES, start=1):
        with storage.temporary_directory() as work_directory:
            try:
                scores = scorer(
                    Executor(), create_trial_config(base, point, share), UPath(work_directory)
                )
            except DivergedError:
                scores = dict.fromkeys(SCORES[1:], 0.0)
        objective_sum = sum(scores[name] for name in OBJECTIVES)
        tune.report(scores | {"rung": rung, "budget": share, "objective_sum": objective_sum})


def _create_distribution(dimension: Dimension, is_integer: bool) -> Any:
    if not (bounds := dimension.uniform or dimension.loguniform):
        return tune.choice(dimension.choice or [])
    if is_integer:
        return (tune.randint if dimension.uniform else tune.lograndint)(
            int(bounds[0]), int(bounds[1]) + 1
        )
    return (tune.uniform if dimension.uniform else tune.loguniform)(*bounds)


class _TrialLogger(tune.Callback):
    """Gives each finished trial a nested MLflow run. Tune keeps this over a restart."""

    def __init__(self, parent: str, work_directory: UPath, total: int) -> None:
        self.parent, self.work_directory, self.total = parent, work_directory, total

    def on_trial_complete(
        self, iteration: int, trials: list[Trial], trial: Trial, **_: Any
    ) -> None:
        run_id_file = self.work_directory / f"trial-{trial.trial_id}.json"
        with track_run(f"trial {trial.trial_id}", run_id_file, parent=self.parent) as tracker:
            tracker.log_params(trial.config)
            tracker.log_scores({name: trial.last_result[name] for name in SCORES})
        finished_count = len(list(self.work_directory.glob("trial-*.json")))
        shares = ", ".join(f"{name} {trial.last_result[name]:.1%}" for name in OBJECTIVES)
        print(f"Trial {finished_count} of {self.total}: {shares}", file=sys.stderr)
