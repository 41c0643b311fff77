"""The capacity of a cluster, and the CPUs and GPUs that each worker reserves."""

from functools import cache
from ipaddress import ip_address
from itertools import takewhile
from typing import Any

import ray
import torch

from ray_jobs import is_embedded
from ray_jobs.runtime import private_api
from securet2i_core.utils.device import allow_gpu, keep_freed_memory
from securet2i_core.utils.errors import UserError

type Resources = dict[str, float]

MAX_THREADS = 8
"""Above this, small networks run faster in more processes."""


def get_worker_resources(worker_count: int, gpu: bool | None) -> Resources:
    """Return each worker's resources, or raise `UserError` if the cluster can never supply them.

    With `gpu=None`, each worker takes a GPU if the cluster can have one that torch can use."""
    max_nodes = get_max_nodes()
    nodes = _get_live_nodes() if max_nodes is None else max_nodes
    use_gpu = _sum_resource(nodes, "GPU") > 0 and _has_usable_gpu() if gpu is None else gpu
    for resource in ("GPU", "CPU") if use_gpu else ("CPU",):
        if max_nodes is not None and worker_count > (limit := _sum_resource(nodes, resource)):
            raise UserError(
                f"workers: {worker_count} workers need a {resource} each, but the cluster can "
                f"have only {limit:g}"
            )
    if not use_gpu:
        return {"CPU": _get_max_threads(nodes, worker_count)}
    if not _has_usable_gpu():
        raise UserError("gpu: true, but torch cannot use the cluster's GPUs; set gpu=false")
    cpus_per_gpu = [node.get("CPU", 0) // node["GPU"] for node in nodes if node.get("GPU")]
    return {"CPU": max(1, min(MAX_THREADS, min(cpus_per_gpu, default=1))), "GPU": 1}


def apply_resources(resources: Resources) -> None:
    """Configure a worker process. Ray leaves a reused one with its first task's thread count."""
    torch.set_num_threads(max(1, int(resources["CPU"])))
    allow_gpu("GPU" in resources)
    keep_freed_memory()


def get_max_nodes() -> list[Resources] | None:
    """Return each node's resources at the cluster's largest size, or None if that is unknown."""
    config = {} if is_local_cluster() else _get_autoscaler_config(_get_session_key())
    if not config:
        return None if config is None else _get_live_nodes()
    nodes = []
    for name, node_type in config.get("available_node_types", {}).items():
        cluster_limit = config.get("max_workers", 2)  # Ray's default.
        node_count = min(node_type.get("max_workers", cluster_limit), cluster_limit)
        if name == config.get("head_node_type"):
            node_count = 1 + node_type.get("max_workers", 0)
        nodes += [node_type.get("resources", {})] * node_count
    # A node type need not declare its resources.
    return nodes if nodes and all("CPU" in node for node in nodes) else None


def is_local_cluster() -> bool:
    """Return whether Ray runs on this machine alone, for this command."""
    return is_embedded() and all_nodes_are_loopback()


def all_nodes_are_loopback() -> bool:
    return all(_is_loopback(node["NodeManagerAddress"]) for node in ray.nodes())


def get_gpu_count() -> int:
    """Return the count of GPUs on live nodes."""
    return int(ray.cluster_resources().get("GPU", 0))


def count_usable_gpus() -> int:
    """Return how many of this process's GPUs, from index 0, this torch build has kernels for."""
    if not torch.cuda.is_available():
        return 0
    # A ROCm build lists `gfx` names, which have no such order.
    names = [name for name in torch.cuda.get_arch_list() if name.startswith("sm_")]
    minimum = min((divmod(int(name[3:].rstrip("af")), 10) for name in names), default=(0, 0))
    capabilities = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
    return len(list(takewhile(lambda capability: capability >= minimum, capabilities)))


def _has_usable_gpu() -> bool:
    return count_usable_gpus() > 0 if is_local_cluster() else _probe_gpu_node(_get_session_key())


@cache
def _probe_gpu_node(session_key: str) -> bool:
    """Reserve one GPU, which starts a node if none is alive, and test it."""
    task = ray.remote(num_cpus=0, num_gpus=1)(count_usable_gpus)
    return bool(ray.get(task.remote()))


@cache
def _get_autoscaler_config(session_key: str) -> dict[str, Any] | None:
    return private_api.fetch_autoscaler_config()


def _get_session_key() -> str:
    """Return a value that differs for each call of `ray.init`."""
    context = ray.get_runtime_context()
    return f"{context.get_node_id()}-{context.get_job_id()}"


def _get_live_nodes() -> list[Resources]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _sum_resource(nodes: list[Resources], resource: str) -> float:
    return sum(node.get(resource, 0) for node in nodes)


def _get_max_threads(nodes: list[Resources], worker_count: int) -> int:
    """Return the largest thread count at which `worker_count` workers fit on `nodes`."""
    for thread_count in range(MAX_THREADS, 1, -1):
        if sum(node.get("CPU", 0) // thread_count for node in nodes) >= worker_count:
            return thread_count
    return 1


def _is_loopback(address: str) -> bool:
    try:
        return ip_address(address).is_loopback
    except ValueError:  # A host name.
        return address == "localhost"
