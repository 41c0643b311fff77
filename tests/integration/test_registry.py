"""Logging, registering and promoting models, and what the MLflow store may hold."""

import json
import os
import shutil
import uuid
import zipfile
from pathlib import Path

import mlflow
import pytest
from helpers import find_free_port
from upath import UPath

from ray_jobs.tracking import registry
from ray_jobs.tracking.promotion import find_relaxed_keys, record_audit
from ray_jobs.tracking.tracker import connect_client, track_run
from securet2i_core.config.schema import AuditConfig, Config
from securet2i_core.networks.weights import hash_directory
from securet2i_core.runs.directory import RunDirectory
from securet2i_core.utils import storage
from securet2i_core.utils.errors import UserError

STORED = Path(__file__).parents[1] / "stored"
MODEL = STORED / "version3" / "protected"
MARKER = "Zq7Marker"


@pytest.fixture
def client():
    return connect_client()[0]


@pytest.fixture
def name():
    return f"model-{uuid.uuid4().hex}"


@pytest.fixture
def add_version(client, name):
    """Register a version whose logged model has no files, and return its run's record."""

    def add(start_time=0, metrics=None):
        with track_run("protect") as tracker:
            experiment_id = client.get_run(tracker.run_id).info.experiment_id
            model = client.create_logged_model(experiment_id, source_run_id=tracker.run_id)
        record = {"run_id": tracker.run_id, "model_uri": model.model_uri, "start_time": start_time}
        return record | {"registered": registry.register_model(client, record, name, metrics or {})}

    return add


@pytest.fixture
def finished_run(tmp_path):
    """A run of release 0.6.0 from another store, with metrics that report success."""
    directory = shutil.copytree(STORED / "version3", tmp_path / MARKER)
    update_metrics(directory, unprotected=[])
    return RunDirectory(UPath(directory))


def update_metrics(directory, **changes):
    file = directory / "metrics.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def get_champion(client, name):
    version = client.get_registered_model(name).aliases.get("champion")
    return version and int(version)


def find_marked_files(directory):
    files = [file for file in directory.rglob("*") if file.is_file()]
    assert any(file.suffix == ".db" for file in files)
    return [f for f in files if MARKER.encode() in bytes(f.relative_to(directory)) + f.read_bytes()]


def test_locations_and_credentials_stay_out_of_the_store(private_stores, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path(MARKER, "model").mkdir(parents=True)
    config = Config(
        **{"from": MARKER},
        forbid=f"http://alice:{MARKER}@example.invalid/a.png?signature={MARKER}",
        permit=MARKER,
        others=f"s3://bucket/{MARKER}",
        unseen=f"{MARKER}.png",
        target="a sketch",
        clip_model=f"local-dir:{MARKER}",
        compare={"also": MARKER, "settings": {"asyrp": {"forbid": [MARKER]}}},
    )
    check = {"name": "jpeg", "measure": "blocked", "count": 1, "n": 2, "cases": [f"{MARKER}.png"]}
    with pytest.raises(UserError), track_run("protect") as tracker:
        tracker.log_config(config)
        tracker.log_params({"absolute": f"/{MARKER}", "relative": f"{MARKER}/model", "hub": "a/b"})
        tracker.log_audit({"passed": True, "checks": [check], "closest": MARKER}, AuditConfig())
        tracker.log_scores({"unprotected": [MARKER]})
        raise UserError(f"{MARKER}.png: not an image")
    run = tracker.client.get_run(tracker.run_id)
    assert (run.data.params["target"], run.data.params["hub"]) == ("a sketch", "a/b")
    assert run.data.metrics["blocked.jpeg"] == 0.5 and run.info.status == "FAILED"
    assert find_marked_files(private_stores / "mlflow") == []


@pytest.mark.parametrize(
    "template",
    [
        "http://alice:{password}@127.0.0.1:{port}",
        "http://alice:{password}" + "x" * 400 + "@127.0.0.1:{port}",
        "postgresql://alice:{password}@127.0.0.1:{port}/db",
        "unknown://alice:{password}@127.0.0.1:{port}",
    ],
    ids=["http", "long", "postgresql", "unknown"],
)
def test_a_connection_error_omits_the_password(template, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    uri = template.format(password=MARKER, port=find_free_port())
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    for connect in (connect_client, lambda: registry.download_model("models:/a/1", tmp_path)):
        with pytest.raises(UserError) as raised:
            connect()
        assert MARKER not in str(raised.value)


def test_a_deleted_experiment_is_a_user_error(monkeypatch, name):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", name)
    client, experiment_id = connect_client()
    client.delete_experiment(experiment_id)
    with pytest.raises(UserError, match=f"restore --experiment-id {experiment_id}"):
        connect_client()


def test_logging_from_an_object_store_leaves_the_callers_run_active(client, name, tmp_path):
    directory = UPath(f"memory://{name}/protected")
    storage.copy_directory(UPath(MODEL), directory)
    with mlflow.start_run(experiment_id=connect_client()[1]) as callers_run:
        with track_run("protect") as tracker:
            record = registry.publish_model(tracker, directory, name, {})
        assert mlflow.active_run().info.run_id == callers_run.info.run_id != record["run_id"]
        assert client.get_run(callers_run.info.run_id).info.status == "RUNNING"
    downloaded = registry.download_model(f"models:/{name}/1", tmp_path)
    assert hash_directory(Path(downloaded)) == hash_directory(MODEL)


def test_a_registered_run_holds_no_path(finished_run, name, private_stores, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for file_name in ("uv.lock", "pyproject.toml"):
        Path(file_name).write_text(f"# https://alice:{MARKER}@example.invalid/simple")
    expected = {"name": name, "version": "1"}
    assert registry.register_run(finished_run, name) == expected
    assert registry.register_run(finished_run, name) == expected
    record, client = finished_run.read_metrics()["mlflow"], connect_client()[0]
    version = client.get_model_version(name, "1")
    assert record["registered"] == expected and version.run_id == record["run_id"]
    assert version.tags["permit.kept"] == "2"
    assert find_marked_files(private_stores / "mlflow") == []


def test_the_default_store_needs_no_environment_variable(finished_run, tmp_path, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    monkeypatch.setattr("platformdirs.user_data_dir", lambda _: tmp_path / "data")
    monkeypatch.chdir(tmp_path)
    registry.register_run(finished_run, "editor")
    downloaded = registry.download_model("models:/editor/1", tmp_path / "model")
    assert hash_directory(Path(downloaded)) == hash_directory(MODEL)
    assert "MLFLOW_TRACKING_URI" not in os.environ and not Path("mlflow.db").exists()


def test_a_model_of_release_0_6_downloads_and_is_logged_again(finished_run, client, name, tmp_path):
    with zipfile.ZipFile(STORED / "version3_variants" / "logged_model.zip") as archive:
        archive.extractall(tmp_path / "old")
    # For a run in an object store, that release named the weights' directory by a hash.
    (tmp_path / "old/artifacts/protected").rename(tmp_path / "old/artifacts/0a1b")
    file = tmp_path / "old" / "MLmodel"
    file.write_text(file.read_text().replace("artifacts/protected", "artifacts/0a1b"))
    with track_run("protect") as tracker:
        model = client.create_logged_model(connect_client()[1], source_run_id=tracker.run_id)
        client.log_model_artifacts(model.model_id, str(tmp_path / "old"))
    client.create_registered_model(name)
    client.create_model_version(name, model.model_uri, tracker.run_id)
    client.set_registered_model_alias(name, "champion", "1")
    downloaded = registry.download_model(f"models:/{name}@champion", tmp_path / "downloaded")
    assert hash_directory(Path(downloaded)) == hash_directory(MODEL)

    record = {"run_id": tracker.run_id, "model_uri": model.model_uri}
    update_metrics(finished_run.path, mlflow=record)
    assert registry.register_run(finished_run, name)["version"] == "2"
    record_audit(client, finished_run.read_metrics()["mlflow"], True, AuditConfig())
    assert get_champion(client, name) == 2


def test_failed_and_modified_runs_are_not_registered(finished_run, client, name):
    with pytest.raises(UserError, match="got 'a/b'"):
        registry.register_run(finished_run, "a/b")
    shutil.copytree(
        STORED / "version3" / "editor", finished_run.path / "protected", dirs_exist_ok=True
    )
    with pytest.raises(UserError, match="differ from those of the run"):
        registry.register_run(finished_run, name)
    update_metrics(finished_run.path, unprotected=["a.png"])
    with pytest.raises(UserError, match="ended NOT PROTECTED"):
        registry.register_run(finished_run, name)
    assert not client.search_registered_models(f"name = '{name}'")


def test_a_version_is_tagged_with_its_lineage(add_version, client, name):
    parent = add_version(metrics={"lineage": {"parent": None, "added": 4, "revoked": 0}})
    lineage = {"parent": parent["run_id"], "added": 2, "revoked": 1, "list_digest": "ab12"}
    add_version(7, {"forbid": {"n": 1234567}, "lineage": lineage | {"names": [MARKER]}})
    assert "lineage.parent" not in client.get_model_version(name, "1").tags
    assert client.get_model_version(name, "2").tags == {
        "forbid.n": "1234567",
        "start_time": "7",
        "lineage.parent": parent["run_id"],
        "lineage.parent_version": "1",
        "lineage.added": "2",
        "lineage.revoked": "1",
        "lineage.list_digest": "ab12",
    }


@pytest.mark.parametrize(
    ("key", "relaxed", "stricter"),
    [
        ("min_blocked", 0, 1),
        ("min_permit_kept", 0.5, 1),
        ("max_leaked", 1, 0),
        ("max_images", 1, 10_000),
        ("limit_images", 0, 100),
    ],
)
def test_relaxed_settings_are_detected(key, relaxed, stricter):
    assert find_relaxed_keys(AuditConfig(**{key: relaxed})) == [key]
    assert find_relaxed_keys(AuditConfig(**{key: stricter})) == []


def test_only_a_strict_pass_promotes_and_a_failure_demotes(add_version, client, name):
    record, relaxed = add_version(), AuditConfig(min_blocked=0)

    def audit(passed, settings, promote=False):
        result = record_audit(client, record, passed, settings, promote)
        tags = client.get_model_version(name, "1").tags
        champion = get_champion(client, name)
        return result["champion"], champion, tags["audit"], tags["audit.min_blocked"]

    assert audit(True, relaxed, promote=True) == (False, None, "relaxed", "0.0")
    assert audit(True, AuditConfig()) == (True, 1, "passed", "0.95")
    assert audit(True, relaxed) == (False, 1, "passed", "0.95")
    assert audit(False, AuditConfig()) == (False, None, "failed", "0.95")
    assert audit(True, relaxed) == (False, None, "failed", "0.95")


def test_an_older_version_replaces_the_champion_only_on_request(add_version, client, name):
    older, champion, registered_late, newer = map(add_version, (10, 20, 5, 30))
    record_audit(client, champion, True, AuditConfig())
    for record in (older, registered_late):
        assert "--promote" in record_audit(client, record, True, AuditConfig())["registry"][0]
    record_audit(client, newer, False, AuditConfig())
    assert get_champion(client, name) == 2
    record_audit(client, older, True, AuditConfig(), promote=True)
    assert get_champion(client, name) == 1
    record_audit(client, newer, True, AuditConfig())
    assert get_champion(client, name) == 4


def test_an_audit_against_another_store_changes_no_version(add_version, client, name):
    record = add_version() | {"run_id": uuid.uuid4().hex}
    with pytest.raises(UserError, match=f"no version of {name} from this run"):
        record_audit(client, record, True, AuditConfig())
    assert get_champion(client, name) is None
