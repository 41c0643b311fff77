"""Logging, registering and downloading protected models."""

import re
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlflow import MlflowClient
from mlflow.artifacts import download_artifacts
from mlflow.entities import LoggedModelOutput
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException
from mlflow.models import Model
from upath import UPath

from ray_jobs.runtime.environment import set_environment_defaults
from ray_jobs.tracking import packaging
from ray_jobs.tracking.tracker import (
    Tracker,
    connect_client,
    find_active_run,
    flatten_metrics,
    get_tracking_uri,
    track_run,
    translate_store_errors,
)
from securet2i_core.data.dataset import SCORED_SPLITS
from securet2i_core.networks.weights import hash_directory
from securet2i_core.utils import storage
from securet2i_core.utils.errors import UserError

if TYPE_CHECKING:
    from securet2i_core.runs.directory import RunDirectory

type Record = dict[str, Any]

MODEL_URI_PREFIX = "models:/"
START_TIME_KEY = "start_time"
"""When a run's lists were fixed, in Unix milliseconds. It orders versions for promotion."""
VENDORED_TAG = "securet2i.vendored"
"""Marks a logged model whose source code has a package name of its own."""


def publish_model(tracker: Tracker, directory: UPath, name: str | None, metrics: Record) -> Record:
    """Log the model in `directory`, register it if `name` is given, and return the run's record.

    The record is the `mlflow` section of the run's metrics."""
    record = {
        "run_id": tracker.run_id,
        START_TIME_KEY: tracker.client.get_run(tracker.run_id).info.start_time,
        "model_uri": log_model(tracker, directory),
    }
    if name:
        record["registered"] = register_model(tracker.client, record, name, metrics)
    return record


def log_model(tracker: Tracker, directory: UPath) -> str:
    """Log the model in `directory` as an output of the tracker's run, and return its URI."""
    client, run_id = tracker.client, tracker.run_id
    experiment_id = client.get_run(run_id).info.experiment_id
    model = client.create_logged_model(experiment_id, "protected", run_id, {VENDORED_TAG: "true"})
    mlflow_model = Model(run_id=run_id, model_uuid=model.model_id, model_id=model.model_id)
    with storage.temporary_directory() as staging_directory:
        weights_directory = storage.fetch_directory(directory)
        model_directory = packaging.save_model(weights_directory, staging_directory, mlflow_model)
        client.log_model_artifacts(model.model_id, str(model_directory))
    client.finalize_logged_model(model.model_id, "READY")
    client.log_outputs(run_id, [LoggedModelOutput(model.model_id, step=0)])
    return MODEL_URI_PREFIX + str(model.model_id)


def register_model(client: MlflowClient, record: Record, name: str, metrics: Record) -> Record:
    """Return the `name` and `version` of the record's model, and create that version if needed.

    Its tags are the counts and the `lineage` in `metrics`, which hold no image name."""
    model_uri, run_id = record["model_uri"], record["run_id"]
    for version in search_run_versions(client, run_id):
        if (version.name, version.source) == (name, model_uri):
            return {"name": name, "version": str(version.version)}
    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    counts = flatten_metrics({split: metrics.get(split, {}) for split in SCORED_SPLITS})
    tags = {key: f"{count:.15g}" for key, count in counts.items()}
    tags |= _create_lineage_tags(client, name, metrics.get("lineage") or {})
    tags[START_TIME_KEY] = str(record[START_TIME_KEY])
    model_id = model_uri.removeprefix(MODEL_URI_PREFIX)
    with _select_store():
        version = client.create_model_version(name, model_uri, run_id, tags, model_id=model_id)
    return {"name": name, "version": str(version.version)}


def register_run(run_directory: RunDirectory, name: str) -> Record:
    """Register a finished run's model, and return its `name` and `version`.

    The model is logged again if the store lacks it, or if release 0.6.0 or earlier logged it."""
    metrics, directory = run_directory.read_metrics(), run_directory.path / "protected"
    _validate_registration(directory, name, metrics)
    client, _ = connect_client()
    record = dict(metrics["mlflow"])
    with translate_store_errors():
        run = find_active_run(client, record["run_id"])
        # A run of unknown age is from release 0.6.0 or earlier, so it ranks as the oldest.
        record.setdefault(START_TIME_KEY, run.info.start_time if run else 0)
        if run is None:
            with track_run("register") as tracker:
                tracker.log_scores({key: metrics[key] for key in metrics.keys() - {"mlflow"}})
                record |= {"run_id": tracker.run_id, "model_uri": log_model(tracker, directory)}
        elif not _is_vendored_model(client, record.get("model_uri")):
            record["model_uri"] = log_model(Tracker(client, record["run_id"]), directory)
        registered = register_model(client, record, name, metrics)
    run_directory.add_metrics({"mlflow": record | {"registered": registered}})
    return registered


def search_run_versions(client: MlflowClient, run_id: str) -> list[ModelVersion]:
    """Return the versions that come from the run, under any name, oldest first."""
    versions = client.search_model_versions(f"run_id = '{run_id}'")
    return sorted(versions, key=lambda version: (version.name, int(version.version)))


def download_model(uri: str, output_directory: Path) -> UPath:
    """Download the model at a `models:/` URI and return its weights' directory. No code runs."""
    try:
        with _select_store():
            model_directory = download_artifacts(uri, dst_path=str(output_directory))
        weights_directory = packaging.get_weights_directory(Path(model_directory))
    except Exception as error:  # Each database driver and artifact store has its own errors.
        raise UserError(f"{uri}: {error}") from None
    if weights_directory is None:
        raise UserError(f"{uri}: not a model that securet2i logged")
    return UPath(weights_directory)


def _select_store() -> AbstractContextManager[None]:
    """MLflow resolves a `models:/` URI in its global store, whichever client is used."""
    return set_environment_defaults({"MLFLOW_TRACKING_URI": get_tracking_uri()})


def _validate_registration(directory: UPath, name: str, metrics: Record) -> None:
    if not re.fullmatch(r"[\w.-]+", name):
        raise UserError(f"name: expected only letters, digits, `_`, `.` and `-`; got {name!r}")
    if metrics["unprotected"] or (directory.parent / "rejected").exists():
        raise UserError(f"{directory.parent}: ended NOT PROTECTED, so it cannot be registered")
    if hash_directory(storage.fetch_directory(directory)) != metrics["weights"]:
        raise UserError(f"{directory}: the weights are missing, or differ from those of the run")


def _is_vendored_model(client: MlflowClient, model_uri: str | None) -> bool:
    if model_uri is None:
        return False
    try:
        model = client.get_logged_model(model_uri.removeprefix(MODEL_URI_PREFIX))
    except MlflowException as error:
        if error.error_code == "RESOURCE_DOES_NOT_EXIST":
            return False
        raise
    return VENDORED_TAG in model.tags


def _create_lineage_tags(client: MlflowClient, name: str, lineage: Record) -> dict[str, str]:
    values = {key: lineage.get(key) for key in ("parent", "added", "revoked", "list_digest")}
    for version in search_run_versions(client, values["parent"]) if values["parent"] else []:
        if version.name == name:
            values["parent_version"] = version.version
    return {f"lineage.{key}": str(value) for key, value in values.items() if value is not None}
