"""Process group initialization for Ray Train's workers."""

import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import ray.train
import torch.distributed as dist
from ray.train.backend import Backend
from ray.train.torch import TorchConfig


@dataclass
class MultiNodeTorchConfig(TorchConfig):
    """Uses torch's TCP rendezvous, with Gloo on the network interface that Ray uses."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _TcpRendezvous


@dataclass
class SingleNodeTorchConfig(TorchConfig):
    """Uses a file rendezvous in `directory`: torch's TCP rendezvous listens on every interface."""

    directory: str = ""

    @property
    def backend_cls(self) -> type[Backend]:
        return _FileRendezvous


class _TcpRendezvous(TorchConfig().backend_cls):  # type: ignore[misc]
    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        # Gloo would use the address of the host name, which is often a loopback address.
        worker_group.execute(_select_node_interface, "GLOO_SOCKET_IFNAME")
        super().on_start(worker_group, backend_config)


class _FileRendezvous(Backend):
    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        if len(worker_group) > 1:
            backend = "nccl" if worker_group.get_resources_per_worker().get("GPU") else "gloo"
            # A group that replaces a failed one needs a new file.
            rendezvous_uri = Path(backend_config.directory, str(time.time_ns())).as_uri()
            worker_group.execute(_init_process_group, backend, rendezvous_uri)


def _init_process_group(backend: str, rendezvous_uri: str) -> None:
    _select_node_interface(f"{backend.upper()}_SOCKET_IFNAME")
    context = ray.train.get_context()
    rank, world_size = context.get_world_rank(), context.get_world_size()
    dist.init_process_group(backend, init_method=rendezvous_uri, rank=rank, world_size=world_size)


def _select_node_interface(variable: str) -> None:
    """Set the environment `variable`, if unset, to the interface with this Ray node's address."""
    node_address = ray.util.get_node_ip_address()
    for interface, addresses in psutil.net_if_addrs().items():
        if any(address.address == node_address for address in addresses):
            os.environ.setdefault(variable, interface)
