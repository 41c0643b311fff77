"""Running the command line and background processes, and reading their outputs."""

import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import numpy as np
import requests
import torch
from huggingface_hub.constants import HF_HOME
from PIL import Image
from safetensors.torch import load_file

from ray_jobs.cli.parser import main
from ray_jobs.runtime.executor import RayExecutor
from securet2i_core.training.executor import Executor

PROGRAM = [sys.executable, "-m", "ray_jobs"]
TOOLS = Path(sys.executable).parent
PATH = f"{TOOLS}{os.pathsep}{os.environ['PATH']}"
"""Servers look for their tools on it, and the environment may not be activated."""


def run_cli(*arguments):
    return main([str(word) for word in arguments])


@contextmanager
def in_process():
    """For tests of many small steps, where starting Ray's workers would be most of the time."""
    with mock.patch.multiple(
        RayExecutor,
        fit=Executor.fit,
        map=Executor.map,
        map_items=Executor.map_items,
        prestart_workers=Executor.prestart_workers,
    ):
        yield


def read_metrics(run):
    return json.loads((run / "metrics.json").read_text())


def load_unet_weights(model):
    return load_file(model / "unet" / "diffusion_pytorch_model.safetensors")


def read_images(directory):
    images = [np.asarray(Image.open(file).convert("RGB")) for file in sorted(directory.iterdir())]
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)
    return result


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def run_in_background(*arguments, port=None, **environment):
    """Yields a running process, and terminates its process group on exit."""
    process = subprocess.Popen(
        list(map(str, arguments)),
        env=os.environ | {"PATH": PATH} | environment,
        start_new_session=True,
    )
    try:
        if port:
            wait_until(lambda: is_listening(port) or process.poll() is not None)
            assert process.poll() is None
        yield process
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(10)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextmanager
def ray_cluster(home, cpus, **environment):
    """Starts one node for each of `cpus`. Yields the job submission command and its environment."""
    port, token = find_free_port(), secrets.token_hex(16)
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    environment |= {"HOME": str(home), "HF_HOME": HF_HOME, "PATH": PATH}
    environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}
    address, script = f"http://127.0.0.1:{port}", Path(__file__).with_name("nodes.py")

    def count_nodes():
        headers = {"Authorization": f"Bearer {token}"}
        reply = requests.get(f"{address}/api/v0/nodes", headers=headers, timeout=30)
        return reply.json()["data"]["result"]["total"] if reply.ok else 0

    with run_in_background(sys.executable, script, port, *cpus, port=port, **environment):
        wait_until(lambda: count_nodes() == len(cpus), seconds=60)
        yield [TOOLS / "ray", "job", "submit", "--address", address], environment
