"""Ray nodes on loopback, until terminated: python tests/nodes.py DASHBOARD_PORT CPUS...

`ray start` refuses to add a second node unless Ray may leave loopback; this does not need to."""

import os
import signal
import sys

import ray_jobs  # noqa: F401  It disables Ray's telemetry.

if __name__ == "__main__":
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Keeps Ray on loopback.
    from ray.cluster_utils import Cluster

    port, head_cpus, *worker_cpus = map(int, sys.argv[1:])
    cluster = Cluster()
    cluster.add_node(
        num_cpus=head_cpus, include_dashboard=True, dashboard_host="127.0.0.1", dashboard_port=port
    )
    for cpus in worker_cpus:
        cluster.add_node(num_cpus=cpus, dashboard_agent_listen_port=0)
    print("The nodes are up.", flush=True)
    signal.pause()
