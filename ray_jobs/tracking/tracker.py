"""MLflow runs. Only the driver writes to them, and it leaves MLflow's global state unchanged."""

import io
import json
import os
import re
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import platformdirs
from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run
from mlflow.exceptions import MlflowException
from ruamel.yaml import YAML
from upath import UPath

from ray_jobs.tracking.privacy import redact_locations, select_public_fields
from securet2i_core.config.loader import flatten_dict
from securet2i_core.config.schema import IMAGE_LIST_KEYS, AuditConfig, Config
from securet2i_core.utils import storage
from securet2i_core.utils.errors import UserError
from securet2i_core.utils.redaction import redact

SQLITE_URI_PREFIX = "sqlite:///"
RETRY_DELAY_SECONDS = 120
EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}
"""Selects the UI's view for training runs."""


class Tracker:
    """Writes to one run. Paths, URLs and credentials in parameters are redacted."""

    def __init__(self, client: MlflowClient, run_id: str) -> None:
        self.client, self.run_id = client, run_id
        self.status = "FINISHED"
        self._step_offsets: Counter[str] = Counter()
        self._retry_at = 0.0

    def log_config(self, config: Config) -> None:
        values = config.model_dump(mode="json", exclude=set(IMAGE_LIST_KEYS))
        self.log_params(flatten_dict(values))
        YAML().dump(redact_locations(values), stream := io.StringIO())
        self.client.log_text(self.run_id, stream.getvalue(), "config.yaml")

    def log_params(self, values: dict[str, Any]) -> None:
        params = [Param(key, str(value)) for key, value in redact_locations(values).items()]
        self.client.log_batch(self.run_id, params=params)

    def log_loss(self, stage: str, update: int, update_count: int, loss: float) -> None:
        """Log one point of `loss.STAGE`. A stage that runs again continues its step numbers."""
        step = self._step_offsets[stage] + update
        # An unreachable store must not stop training. The next other write raises the error.
        if time.monotonic() >= self._retry_at:
            try:
                self.client.log_metric(self.run_id, f"loss.{stage}", loss, step=step)
            except MlflowException:
                self._retry_at = time.monotonic() + RETRY_DELAY_SECONDS
        if update == update_count:
            self._step_offsets[stage] = step

    def log_scores(self, scores: dict[str, Any]) -> None:
        timestamp = int(time.time() * 1000)
        metrics = [Metric(*item, timestamp, 0) for item in flatten_metrics(scores).items()]
        self.client.log_batch(self.run_id, metrics)

    def log_audit(self, audit: dict[str, Any], settings: AuditConfig) -> None:
        """Log an audit's settings, each check's share, and its counts as `audit.json`."""
        audit = select_public_fields(audit)
        shares = {
            f"{check['measure']}.{check['name']}": check["count"] / check["n"]
            for check in audit["checks"]
            if check["n"]
        }
        self.log_params(settings.model_dump())
        self.log_scores(shares | {"passed": audit["passed"]})
        self.client.log_dict(self.run_id, audit, "audit.json")

    def log_file(self, name: str, content: bytes) -> None:
        """Log `content` unchanged. It must hold no listed image, name or path."""
        with storage.temporary_directory() as directory:
            (directory / name).write_bytes(content)
            self.client.log_artifact(self.run_id, str(directory / name))


@contextmanager
def track_run(
    name: str, run_id_file: UPath | None = None, identity: str = "", parent: str | None = None
) -> Iterator[Tracker]:
    """Yield a tracker for a run, nested under the run `parent`, and end the run on exit.

    `run_id_file` stores the run's id, so that a command with the same `identity` resumes it."""
    client, experiment_id = connect_client()
    stored = json.loads(run_id_file.read_bytes()) if run_id_file and run_id_file.exists() else {}
    with translate_store_errors():
        interrupted_run = find_active_run(client, stored.get("run"))
        if interrupted_run and stored["identity"] == identity:
            run_id = stored["run"]
            client.update_run(run_id, status="RUNNING")
        else:
            if interrupted_run:
                client.set_terminated(stored["run"], "KILLED")
            tags = {"mlflow.parentRunId": parent} if find_active_run(client, parent) else {}
            run_id = client.create_run(experiment_id, run_name=name, tags=tags).info.run_id
        tracker = Tracker(client, run_id)
        try:
            if run_id_file:
                storage.write_file(run_id_file, json.dumps({"run": run_id, "identity": identity}))
            yield tracker
        except BaseException as error:
            tracker.status = "FAILED" if isinstance(error, Exception) else "KILLED"
            raise
        finally:
            client.set_terminated(run_id, tracker.status)


def get_tracking_uri() -> str:
    default = SQLITE_URI_PREFIX + str(Path(platformdirs.user_data_dir("securet2i"), "mlflow.db"))
    return os.environ.get("MLFLOW_TRACKING_URI") or default


def get_runs_page_url(port: int, experiment_id: str) -> str:
    """Return the URL of an experiment's table of runs. The UI's root page shows traces."""
    page = f"experiments/{experiment_id}/runs?workflowType=machine_learning"
    return f"http://127.0.0.1:{port}/#/{page}"


def connect_client() -> tuple[MlflowClient, str]:
    """Return a client and the experiment's id. Creates the experiment and a local store."""
    uri = get_tracking_uri()
    # A bad URI raises MLflow's errors, a database driver's, or `ImportError` for a missing driver.
    with translate_store_errors(Exception):
        if not uri.startswith(SQLITE_URI_PREFIX):
            return _open_experiment(uri, artifact_location=None)
        database = Path(uri.removeprefix(SQLITE_URI_PREFIX)).absolute()
        database.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{database}.lock"):  # Concurrent creation of the tables fails.
            return _open_experiment(uri, (database.parent / "mlflow-artifacts").as_uri())


@contextmanager
def translate_store_errors(error_type: type[Exception] = MlflowException) -> Iterator[None]:
    """Raise `error_type` as a `UserError` that names the store, without its credentials."""
    try:
        yield
    except UserError:
        raise
    except error_type as error:
        # Redaction precedes truncation, which could cut off the `@` that marks a password.
        uri, cause = redact(get_tracking_uri()), redact(str(error))
        raise UserError(f"MLFLOW_TRACKING_URI: cannot use {uri}: {cause:.300}") from None


def find_active_run(client: MlflowClient, run_id: str | None) -> Run | None:
    """Return the run, or None if it was deleted or belongs to another store."""
    if not run_id:
        return None
    try:
        run = client.get_run(run_id)
    except MlflowException as error:
        if error.error_code == "RESOURCE_DOES_NOT_EXIST":
            return None
        raise
    return run if run.info.lifecycle_stage == "active" else None


def flatten_metrics(scores: dict[str, Any]) -> dict[str, float]:
    """Return the numbers in nested `scores`, under dotted names that MLflow accepts."""
    return {
        re.sub(r"[^\w.]+", "_", name): float(value)
        for name, value in flatten_dict(scores).items()
        if isinstance(value, int | float)
    }


def _open_experiment(uri: str, artifact_location: str | None) -> tuple[MlflowClient, str]:
    client, name = MlflowClient(uri), os.environ.get("MLFLOW_EXPERIMENT_NAME") or "securet2i"
    experiment = client.get_experiment_by_name(name)
    if experiment is None:
        return client, client.create_experiment(name, artifact_location, EXPERIMENT_TAGS)
    if experiment.lifecycle_stage != "active":
        raise UserError(
            f"MLFLOW_EXPERIMENT_NAME: the experiment {name!r} is deleted; set another name, or run "
            f"`mlflow experiments restore --experiment-id {experiment.experiment_id}` with "
            f"MLFLOW_TRACKING_URI={uri}"
        )
    return client, experiment.experiment_id
