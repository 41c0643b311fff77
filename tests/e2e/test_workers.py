"""Ray Train workers: data parallelism, reuse, and recovery from SIGKILL."""

import io
import os
from contextlib import suppress

import psutil
import pytest
import torch
from helpers import PROGRAM, load_unet_weights, read_metrics, run_cli, run_in_background, wait_until
from upath import UPath

from ray_jobs.runtime.cluster import ray_session
from ray_jobs.runtime.executor import open_ray_executor
from ray_jobs.tracking.tracker import connect_client
from securet2i_core.training.executor import Job
from securet2i_core.utils.errors import UserError

pytestmark = pytest.mark.slow


def read_checkpoint_step(run_directory):
    """Return the count of updates in the detector's checkpoint, or 0 if there is none."""
    files = list(run_directory.glob(".work/teach-*.checkpoint"))
    return len(torch.load(io.BytesIO(files[0].read_bytes()))["curve"]) if files else 0


def find_train_workers(driver):
    workers = []
    for process in psutil.Process(driver.pid).children(recursive=True):
        with suppress(psutil.Error):
            if "RayTrainWorker" in " ".join(process.cmdline()):
                workers.append(process)
    return workers


def test_two_workers_give_the_same_update_as_one(workspace, fp32, tmp_path):
    # Batches of 3 and 1 give the workers unequal shards, and then one an empty shard.
    recipe = ["recipe=paper", "paper.optimiser=sgd", "paper.learning_rate=1e-3", "paper.batch=3"]
    with ray_session():
        for worker_count in (1, 2):
            options = [f"workers={worker_count}", "--out", tmp_path / str(worker_count)]
            assert run_cli("run", workspace.config_file, *recipe, *options) == 1
    initial, one_worker, two_workers = (
        torch.cat([weight.flatten() for weight in load_unet_weights(tmp_path / name).values()])
        for name in ("1/editor", "1/rejected", "2/rejected")
    )
    assert (two_workers - one_worker).norm() < 0.005 * (one_worker - initial).norm()


def test_killing_a_worker_and_then_the_driver_does_not_change_the_weights(workspace, tmp_path):
    arguments = ["run", workspace.config_file, "checkpoint_seconds=0.5"]
    arguments.append("switch.teach_updates=1600")
    run_directory = tmp_path / "killed"
    command = [*arguments, "--out", run_directory]
    assert run_cli(*arguments, "--out", tmp_path / "uninterrupted") == 0

    with run_in_background(*PROGRAM, *command) as driver:
        wait_until(lambda: read_checkpoint_step(run_directory) > 80)
        (worker,) = find_train_workers(driver)
        worker.kill()
        killed_step = read_checkpoint_step(run_directory)
        wait_until(lambda: read_checkpoint_step(run_directory) > killed_step + 80)
        assert find_train_workers(driver) != [worker]
        # The workers are killed too, or they might finish the stage before they detect it.
        for process in [driver, *psutil.Process(driver.pid).children(recursive=True)]:
            with suppress(psutil.Error):
                process.kill()
    assert not any((run_directory / name).exists() for name in ("metrics.json", "protected"))

    client, experiment_id = connect_client()
    (open_run,) = client.search_runs([experiment_id], "attributes.status = 'RUNNING'")
    run_id = open_run.info.run_id
    logged_count = len(client.get_metric_history(run_id, "loss.teach"))
    assert run_cli(*command) == 0
    assert read_metrics(run_directory)["mlflow"]["run_id"] == run_id
    assert client.get_run(run_id).info.status == "FINISHED"
    history = sorted(client.get_metric_history(run_id, "loss.teach"), key=lambda m: m.timestamp)
    assert history[logged_count].step > 80, "training restarted from step 0"
    expected, actual = (
        load_unet_weights(tmp_path / name / "protected") for name in ("uninterrupted", "killed")
    )
    assert all(torch.equal(expected[name], actual[name]) for name in expected)


def test_one_worker_runs_successive_fits_and_propagates_a_user_error(workspace, tmp_path):
    def create_job(name):
        return Job(name, UPath(tmp_path, name), lambda *_: [os.getpid()])

    def raise_user_error(*_):
        raise UserError("invalid input")

    with open_ray_executor(workspace.config(), UPath(tmp_path, "work")) as executor:
        executor.fit([create_job("first")])
        with pytest.raises(UserError, match="invalid input"):
            executor.fit([Job("invalid", UPath(tmp_path, "invalid"), raise_user_error)])
        executor.fit([create_job("first"), create_job("second")])
        (pid,), (second_pid,) = (
            create_job(name).read_record()["curve"] for name in ("first", "second")
        )
        assert pid == second_pid != os.getpid()
        executor.close()
        wait_until(lambda: not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie")
