"""Every use of Ray's private interfaces. Review this module when upgrading Ray."""

from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import ray
from ray._private import ray_constants, utils
from ray.autoscaler._private import util as autoscaler_util
from ray.train.torch import TorchTrainer
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ruamel.yaml import YAML

HEAD_NODE_RESOURCE = "node:__internal_head__"
MAX_SOCKET_SUFFIX = "/ray/session_2000-01-01_00-00-00_000000_4194304/sockets/plasma_store"
"""The longest socket path that Ray appends to `RAY_TMPDIR` when its dashboard is off."""


def init_ray(**options: Any) -> None:
    """Call `ray.init` without recording the command line, which names listed images."""
    with mock.patch.object(utils, "get_entrypoint_name", lambda: "securet2i"):
        ray.init(**options)


def reload_network_setting() -> None:
    """Read `RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER` again: Ray reads it only on import."""
    ray_constants.ENABLE_RAY_CLUSTER = ray_constants.env_bool(
        ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR, True
    )


def parse_cluster_config(text: str) -> dict[str, Any]:
    """Return a cluster YAML file's values with Ray's defaults, validated against its schema."""
    config: dict[str, Any] = autoscaler_util.prepare_config(YAML(typ="safe").load(text))
    autoscaler_util.validate_config(config)
    return config


def fetch_autoscaler_config() -> dict[str, Any] | None:
    """Return the config of the autoscaler on the head node, or `{}` for a fixed-size cluster.

    Returns None if the autoscaler runs elsewhere, as under KubeRay. Ray publishes no cluster
    limits, so the config file is located from the command line of its monitor process."""
    head = next(node for node in ray.nodes() if HEAD_NODE_RESOURCE in node["Resources"])
    logs_option = f"--logs-dir={Path(head['RayletSocketName']).parents[1] / 'logs'}"

    # A nested function is pickled by value, so its task does not import torch.
    def read_config_file() -> str | None:
        for process in psutil.process_iter(["cmdline"]):
            arguments = process.info["cmdline"] or []
            is_monitor = any("autoscaler" in a and a.endswith("monitor.py") for a in arguments)
            if is_monitor and logs_option in arguments:
                options = dict(argument.partition("=")[::2] for argument in arguments)
                path = options.get("--autoscaling-config")
                return Path(path).expanduser().read_text() if path else ""
        return None

    on_head = {"ray.io/node-id": head["NodeID"]}
    task = ray.remote(num_cpus=0, label_selector=on_head)(read_config_file)
    try:
        text = ray.get(task.remote())
    except OSError:  # A relative path, or a file that was removed after the cluster started.
        return None
    return None if text is None else YAML(typ="safe").load(text) or {}


class EmbeddedTorchTrainer(TorchTrainer):
    """Omits the placement group cleaner: with no dashboard it only delays `fit`, by up to 12 s."""

    def _create_default_callbacks(self) -> list[Any]:
        callbacks = super()._create_default_callbacks()
        return [c for c in callbacks if not isinstance(c, PlacementGroupCleanerCallback)]
