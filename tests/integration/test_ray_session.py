"""The embedded Ray session: its environment, its logs, and failures of its processes."""

import os
import signal
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest
import ray
import torch.distributed as dist
from upath import UPath

from ray_jobs.runtime.cluster import ray_session
from ray_jobs.runtime.executor import open_ray_executor
from securet2i_core.config.schema import ExecutionConfig
from securet2i_core.training.executor import Job
from securet2i_core.utils.errors import UserError

MARKER = "Zq7Marker"
PREAMBLE = """
import os, signal, sys, threading, time
from functools import partial
import ray_jobs, ray
from upath import UPath
from ray_jobs.runtime.executor import open_ray_executor
from ray_jobs.runtime.signals import interrupt_on_sigterm
from securet2i_core.config.schema import ExecutionConfig
from securet2i_core.training.executor import Job
from securet2i_core.utils.errors import UserError
work_directory = UPath(sys.argv[1])
"""


def run_driver(code, *arguments, **environment):
    """Run `code` in a new process, and return its standard output."""
    command = [sys.executable, "-c", PREAMBLE + textwrap.dedent(code), *map(str, arguments)]
    return subprocess.check_output(command, env=os.environ | environment, text=True, timeout=300)


def test_a_long_tmpdir_works_and_tasks_see_the_users_dotfiles(tmp_path, monkeypatch):
    token_file = tmp_path / "home" / ".aws" / "sso" / "cache" / "token.json"
    token_file.parent.mkdir(parents=True)
    token_file.write_text("example")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (long_directory := tmp_path / ("x" * 56)).mkdir()
    monkeypatch.setenv("TMPDIR", str(long_directory))
    monkeypatch.setattr(tempfile, "tempdir", None)
    monkeypatch.delenv("RAY_TMPDIR", raising=False)
    names_before, handler_before = set(os.environ), signal.getsignal(signal.SIGTERM)
    with ray_session():
        task = ray.remote(lambda: Path("~/.aws/sso/cache/token.json").expanduser().read_text())
        assert ray.get(task.remote()) == "example"
        assert signal.getsignal(signal.SIGTERM) == handler_before
        session_directory = Path(os.environ["RAY_TMPDIR"])
        assert session_directory.stat().st_mode & 0o777 == 0o700
    assert token_file.exists() and not session_directory.exists()
    assert set(os.environ) == names_before


def test_a_connection_error_omits_the_password(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", f"unknown://alice:{MARKER}@127.0.0.1:1")
    with pytest.raises(UserError, match="RAY_ADDRESS: cannot join") as raised, ray_session():
        pass
    assert MARKER not in str(raised.value)


@pytest.mark.slow
def test_an_error_on_rank_one_reaches_the_driver(tmp_path):
    def train(*_):
        if dist.get_rank() == 1:
            raise UserError("invalid input on rank 1")
        dist.barrier()

    with open_ray_executor(ExecutionConfig(workers=2), UPath(tmp_path)) as executor:
        with pytest.raises(UserError, match="invalid input on rank 1"):
            executor.fit([Job("job", UPath(tmp_path, "job"), train)])
        assert executor.worker_group is None


@pytest.mark.slow
def test_rays_logs_hold_no_listed_name_and_sigterm_interrupts(tmp_path):
    code = """
    def fail(path, *_):
        raise UserError(f"{path}: not an image")

    name = sys.argv[2]
    job = Job("job", work_directory / "job", partial(fail, name))
    with (
        interrupt_on_sigterm() as terminated,
        open_ray_executor(ExecutionConfig(), work_directory) as executor,
    ):
        for call in (
            lambda: executor.map_items("Reading", partial(fail, name), [name]),
            lambda: executor.fit([job]),
        ):
            try:
                call()
            except UserError as error:
                print(error)
        threading.Timer(1, os.kill, (os.getpid(), signal.SIGTERM)).start()
        try:
            ray.get(ray.remote(lambda: time.sleep(600)).remote())
        except KeyboardInterrupt:
            print(terminated.is_set())
    """
    with tempfile.TemporaryDirectory(dir="/tmp") as log_directory:
        output = run_driver(code, tmp_path, MARKER, RAY_TMPDIR=log_directory)
        files = [file for file in Path(log_directory).rglob("*") if file.is_file()]
        assert any(file.name == "raylet.out" for file in files)
        assert [file.name for file in files if MARKER.encode() in file.read_bytes()] == []
    assert output.splitlines() == [f"{MARKER}: not an image"] * 2 + ["True"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("statement", "environment"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", {}),
        ("time.sleep(600)", {"RAY_memory_usage_threshold": "0.001"}),
    ],
    ids=["operating system", "memory monitor"],
)
def test_a_task_that_is_killed_for_memory_is_a_user_error(tmp_path, statement, environment):
    code = f"""
    try:
        with open_ray_executor(ExecutionConfig(), work_directory) as executor:
            executor.map_items("Reading", lambda _: {statement}, [0])
    except UserError as error:
        print(error)
    """
    assert "memory" in run_driver(code, tmp_path, **environment)
