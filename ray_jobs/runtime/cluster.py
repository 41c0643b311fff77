"""Connecting to a Ray cluster, or starting an embedded one on loopback."""

import logging
import os
import secrets
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, chdir, contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import ray
import ray.data  # Each configures its logger on import, which must precede `setLevel`.
import ray.train
from huggingface_hub.constants import HF_HOME

from ray_jobs import is_embedded
from ray_jobs.runtime import private_api
from ray_jobs.runtime.environment import set_environment_defaults
from ray_jobs.runtime.resources import all_nodes_are_loopback, count_usable_gpus, get_max_nodes
from ray_jobs.runtime.signals import preserve_sigterm_handler
from securet2i_core.utils import storage
from securet2i_core.utils.errors import UserError

MAX_SOCKET_PATH_BYTES = 103
DRIVER_ENVIRONMENT = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    # By default a task that is killed for memory is retried without limit.
    "RAY_task_oom_retries": "2",
}
EMBEDDED_ENVIRONMENT = {
    # Despite its name, this keeps Ray off the LAN address on Linux too.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    # Ray terminates idle processes beyond this count, and their imports are lost.
    "RAY_num_workers_soft_limit": str((os.cpu_count() or 1) + 4),
}
_AUTH_TOKEN = secrets.token_hex(32)
"""One token for all sessions of a process, because Ray caches it."""
_INIT_OPTIONS = {"log_to_driver": False, "logging_level": logging.ERROR}


@contextmanager
def ray_session() -> Iterator[None]:
    """Connect to `RAY_ADDRESS` or start an embedded Ray, unless Ray is already initialized."""
    if ray.is_initialized():
        yield
        return
    if sys.platform == "win32":
        raise UserError("training and auditing need Linux or macOS; on Windows, use WSL 2")
    with ExitStack() as stack:
        # A second node on the driver's machine replaces a job's working directory with a new copy,
        # so it is entered again by name on exit.
        stack.enter_context(chdir(os.getcwd()))
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module="ray")
        stack.enter_context(set_environment_defaults(DRIVER_ENVIRONMENT))
        start_ray: Callable[[], None] = _connect_to_cluster
        if is_embedded():
            directory = stack.enter_context(_create_session_directory())
            environment = {"RAY_AUTH_TOKEN": _AUTH_TOKEN, "RAY_TMPDIR": directory}
            stack.enter_context(set_environment_defaults(EMBEDDED_ENVIRONMENT | environment))
            start_ray = partial(_start_embedded_ray, Path(directory, "home"))
        stack.callback(ray.shutdown)
        with preserve_sigterm_handler():  # `ray.init` installs one that exits with status 1.
            start_ray()
        for name in ("ray", "ray.data", "ray.train", "ray.tune"):
            logging.getLogger(name).setLevel(logging.CRITICAL)
        yield


def require_shared_cache() -> None:
    """Raise `UserError` if work may run on other machines, and the cache is the local default."""
    if "SECURET2I_CACHE" in os.environ or all_nodes_are_loopback():
        return
    nodes = get_max_nodes()
    if nodes is None or len(nodes) > 1:
        raise UserError(
            "SECURET2I_CACHE: not set; expected a directory or s3:// URL that every node reaches"
        )


def _create_session_directory() -> tempfile.TemporaryDirectory[str]:
    """Return an owner-only directory for Ray's logs, with a path short enough for its sockets."""
    parent = tempfile.gettempdir()
    socket_path = os.fsencode(f"{parent}/t2i-XXXXXXXX{private_api.MAX_SOCKET_SUFFIX}")
    if len(socket_path) > MAX_SOCKET_PATH_BYTES:
        parent = "/tmp"
    return tempfile.TemporaryDirectory(prefix="t2i-", dir=parent, ignore_cleanup_errors=True)


def _connect_to_cluster() -> None:
    try:
        private_api.init_ray(**_INIT_OPTIONS)
    except (ConnectionError, ValueError, RuntimeError, ImportError) as error:
        raise UserError(f"RAY_ADDRESS: cannot join {os.environ['RAY_ADDRESS']}: {error}") from None


def _start_embedded_ray(home_directory: Path) -> None:
    _create_home_directory(home_directory)
    caches = {
        "HF_HOME": HF_HOME,
        "XDG_CACHE_HOME": str(Path.home() / ".cache"),
        "SECURET2I_CACHE": str(storage.get_cache_directory()),
    }
    private_api.reload_network_setting()
    # Ray would also count GPUs that torch cannot use.
    gpu_count = count_usable_gpus()
    with mock.patch.dict(os.environ, caches | os.environ | {"HOME": str(home_directory)}):
        private_api.init_ray(
            address="local", include_dashboard=False, num_gpus=gpu_count, **_INIT_OPTIONS
        )


def _create_home_directory(directory: Path) -> None:
    """Create a `HOME` for Ray's processes, with links to the user's dotfiles, such as `.aws`.

    Unless it holds `ray_bootstrap_config.yaml`, Ray sends requests to cloud metadata addresses."""
    directory.mkdir()
    (directory / "ray_bootstrap_config.yaml").write_text("{}\n")
    for entry in Path.home().glob(".*"):
        (directory / entry.name).symlink_to(entry)
