"""A full disk or an unreachable service gives one error message, and loses no data."""

import resource
import subprocess
from contextlib import contextmanager

import numpy as np
import pytest
from helpers import PROGRAM, find_free_port, run_cli
from mlflow import MlflowClient
from PIL import Image
from upath import UPath

from ray_jobs.tracking.tracker import track_run
from securet2i_core.data.dataset import ImageDataset
from securet2i_core.networks.clip import load_clip
from securet2i_core.utils.errors import UserError
from securet2i_core.utils.storage import atomic_directory, write_file


@contextmanager
def limit_file_size(size):
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))


def test_a_full_disk_leaves_the_old_file_and_no_partial_model(make_editor, tmp_path):
    editor, file = make_editor(), UPath(tmp_path, "metrics.json")
    write_file(file, "old")
    with limit_file_size(10_000):
        with pytest.raises(OSError, match=r"metrics\.json"):
            write_file(file, "new" * 10_000)
        model = atomic_directory(UPath(tmp_path, "model"))
        with pytest.raises(UserError, match="cannot be written"), model as directory:
            editor.save(directory)
    assert [path.name for path in tmp_path.iterdir()] == ["metrics.json"]
    assert file.read_text() == "old"


@pytest.mark.slow
def test_an_unreachable_hub_is_named_before_anything_is_written(workspace, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{find_free_port()}")
    arguments = ["run", workspace.config_file, "backbone=someone/model", "--out", tmp_path / "run"]
    process = subprocess.run([*PROGRAM, *map(str, arguments)], capture_output=True, text=True)
    assert process.returncode == 2 and not (tmp_path / "run").exists()
    assert process.stderr.count("\n") == 1 and "someone/model" in process.stderr


@pytest.fixture
def unreachable_uri(monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    return f"http://127.0.0.1:{find_free_port()}"


def test_an_unreachable_mlflow_server_stops_a_run_before_training(
    workspace, unreachable_uri, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", unreachable_uri)
    assert run_cli("run", workspace.config_file, "--out", tmp_path / "run") == 2
    assert f"cannot use {unreachable_uri}" in capsys.readouterr().err


def test_an_mlflow_server_that_goes_down_does_not_stop_training(unreachable_uri):
    trained = False
    with pytest.raises(UserError, match="MLFLOW_TRACKING_URI"), track_run("run") as tracker:
        tracker.client = MlflowClient(unreachable_uri)
        tracker.log_loss("teach", 1, 2, 0.5)
        trained = True
        tracker.log_scores({"blocked": 1})
    assert trained


def test_a_clip_model_that_cannot_load_is_named():
    with pytest.raises(UserError, match="clip_model: cannot load local-dir:/nowhere"):
        load_clip("local-dir:/nowhere")


def test_a_fixed_edit_needs_its_texts(workspace, tmp_path, capsys):
    assert run_cli("run", workspace.config_file, "target=null", "--out", tmp_path / "run") == 2
    assert "`target` is missing" in capsys.readouterr().err


def test_images_of_unequal_sizes_and_modes_share_a_list(tmp_path):
    for index, shape in enumerate([(40, 30, 3), (9, 200), (64, 64, 4)]):
        Image.fromarray(np.full(shape, 200, np.uint8)).save(tmp_path / f"{index}.png")
    assert ImageDataset.from_sources("forbid", [str(tmp_path)], 16).inputs.shape == (3, 3, 16, 16)
