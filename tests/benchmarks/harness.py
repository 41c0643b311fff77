"""What the speed benchmarks of both routes share: image lists, commands, servers and the table."""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import torch
from measure import measure

sys.path.insert(0, str(Path(__file__).parents[1]))
from helpers import PROGRAM, find_free_port, ray_cluster, read_metrics, run_in_background

from ray_jobs.tracking.tracker import get_tracking_uri
from securet2i_core.data.discovery import list_images

PAPER_EPOCHS = 15
BARE_PROGRAM = [sys.executable, Path(__file__).with_name("baselines.py")]
"""Takes a preset, an output directory and overrides, and runs without Ray and MLflow."""


def time_call(function):
    started = time.monotonic()
    result = function()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.monotonic() - started, result


def print_row(work, ours, baseline=None, name="", note=""):
    """`ours` is seconds, or a whole command's measurement."""
    seconds, peak = (ours.seconds, ours.peak_gb) if isinstance(ours, tuple) else (ours, 0)
    beside = f"{name}: {baseline:.3g} s | {baseline / seconds:.2f}" if baseline else "|"
    memory = f"{peak:.1f} GB" if peak else ""
    print(f"| {work} | {seconds:.3g} s | {beside} | {memory} | {note} |", flush=True)


class Benchmark:
    """Each name in `sections` has a method `time_<name>`."""

    sections = ("startup",)

    def __init__(self, arguments, work_directory):
        self.arguments, self.work_directory = arguments, work_directory
        self.files = list(map(str, list_images(arguments.images)))
        random.Random(0).shuffle(self.files)

    def create_directory(self):
        return Path(tempfile.mkdtemp(dir=self.work_directory))

    def write_list(self, start, count):
        assert start + count <= len(self.files), f"expected {start + count} images or more"
        file = self.create_directory() / "list.txt"
        file.write_text("\n".join(self.files[start : start + count]))
        return file

    def write_lists(self, start, count, unseen_count=0):
        """Return overrides for `count` forbidden images, as many permitted, and the unseen."""
        ranges = {
            "forbid": (0, count),
            "permit": (count, count),
            "unseen": (2 * count, unseen_count),
        }
        return [f"{key}={self.write_list(start + at, n)}" for key, (at, n) in ranges.items() if n]

    def run_command(self, *words, cache=None, program=PROGRAM, environment=()):
        environment = dict(environment) | ({"SECURET2I_CACHE": str(cache)} if cache else {})
        result = measure(
            [*program, *words], env=os.environ | environment, stdout=subprocess.DEVNULL
        )
        assert result.exit_code in (0, 1), words
        return result

    @contextmanager
    def start_cluster(self, cache):
        """Yield the options that make `run_command` submit a job."""
        stores = {"SECURET2I_CACHE": str(cache), "MLFLOW_TRACKING_URI": get_tracking_uri()}
        with ray_cluster(self.create_directory(), [os.cpu_count()], **stores) as (
            submit,
            variables,
        ):
            yield {"program": [*submit, "--", *PROGRAM], "environment": variables}

    def time_request(self, run, inputs):
        """Serve the run's model, and return the seconds of the second of two equal requests."""
        port, uri = find_free_port(), read_metrics(run)["mlflow"]["model_uri"]
        serve = ["serve", "-m", uri, "--env-manager", "local", "-h", "127.0.0.1", "-p", port]
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}/invocations",
            json.dumps({"inputs": inputs}).encode(),
            {"Content-Type": "application/json"},
        )
        environment = {"MLFLOW_TRACKING_URI": get_tracking_uri(), "UVICORN_LOG_LEVEL": "warning"}
        with run_in_background(
            sys.executable, "-m", "mlflow", "models", *serve, port=port, **environment
        ):
            return [time_call(lambda: urllib.request.urlopen(request).read())[0] for _ in range(2)][
                1
            ]

    def time_startup(self):
        print_row("`--help`", self.run_command("--help"))
        words = ["inspect", self.files[0], "--size", 32, "--out", self.create_directory()]
        print_row("`inspect`, one image", self.run_command(*words))
