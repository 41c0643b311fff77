"""The commands that measure a finished run: `evaluate` and `audit`."""

from collections.abc import Sequence
from typing import Any

from ray_jobs.runtime.executor import open_ray_executor
from ray_jobs.tracking.promotion import record_audit
from ray_jobs.tracking.tracker import track_run
from securet2i_core.config.loader import apply_overrides, validate_config
from securet2i_core.config.schema import Config
from securet2i_core.networks.weights import hash_directory
from securet2i_core.routes import get_run_route
from securet2i_core.runs.directory import RunDirectory
from securet2i_core.runs.html import render_template
from securet2i_core.utils import storage
from securet2i_core.utils.errors import UserError


def evaluate_run(run_directory: RunDirectory, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Add FID, KID, IS and CLIP scores to the run's metrics, and return them."""
    run = get_run_route(run_directory.path).open_run(run_directory)
    config = _apply_allowed_overrides(run.config, overrides, ("metrics.", "clip_model=", "gpu="))
    with (
        track_run("evaluate", parent=run_directory.read_metrics()["mlflow"]["run_id"]) as tracker,
        open_ray_executor(config, run_directory.work_directory) as executor,
    ):
        result = run.evaluate(executor, config)
        tracker.log_params({key: result[key] for key in ("extractor", "clip_model")})
        tracker.log_scores(result["sets"])
    run_directory.add_metrics({"scores": result})
    return result


def audit_run(
    run_directory: RunDirectory, overrides: Sequence[str] = (), promote: bool = False
) -> dict[str, Any]:
    """Audit the run, write its audit page, and record the verdict in the registry.

    With `promote`, a version that passes becomes champion even in place of a newer one."""
    path, metrics = run_directory.path, run_directory.read_metrics(("mlflow", "weights"))
    run = get_run_route(path).open_run(run_directory)
    config = _apply_allowed_overrides(run.config, overrides, ("audit.", "gpu="))
    with track_run("audit", parent=metrics["mlflow"]["run_id"]) as tracker:
        with open_ray_executor(config, run_directory.work_directory) as executor:
            checks = run.audit(executor, config)
        passed = all(check.passed is not False for check in checks)
        result = {"passed": passed, "checks": [check.to_record() for check in checks]}
        page = render_template("audit.html", checks=checks, passed=passed)
        storage.write_file(path / "audit.html", page, private=True)
        storage.write_record(path / "audit.json", result, private=True)
        tracker.log_audit(result, config.audit)
        # The verdict is about the directory's weights, which may no longer be the registered ones.
        if (
            hash_directory(storage.fetch_directory(run_directory.model_directory))
            != metrics["weights"]
        ):
            return result | {"champion": False, "registry": []}
        return result | record_audit(
            tracker.client, metrics["mlflow"], passed, config.audit, promote
        )


def _apply_allowed_overrides(
    config: Config, overrides: Sequence[str], allowed_prefixes: tuple[str, ...]
) -> Config:
    changed = validate_config(Config, apply_overrides(config.model_dump(), overrides))
    for override in overrides:
        if not override.startswith(allowed_prefixes):
            raise UserError(
                f"{override}: fixed by the run; only {', '.join(allowed_prefixes)} can change here"
            )
    return changed.replace(workers=1)
