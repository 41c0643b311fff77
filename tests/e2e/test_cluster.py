"""Jobs on clusters started with `ray start`, in network namespaces that have no route out."""

import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress

import pytest
import torch
from helpers import PATH, read_images, read_metrics, run_cli, wait_until
from mlflow import MlflowClient

from securet2i_core.config.loader import to_yaml

pytestmark = [pytest.mark.slow, pytest.mark.cluster, pytest.mark.timeout(1800)]

HEAD_ADDRESS, WORKER_ADDRESS = "10.213.0.1", "10.213.0.2"
START_NODE = ["ray", "start", "--block", "--disable-usage-stats", "--object-store-memory=200000000"]
START_HEAD = [*START_NODE, "--head", "--port=6379", "--dashboard-host=127.0.0.1"]
FAKE_HEAD_NODE_ID = "f" * 51 + "0" * 5
"""The id that Ray's fake node provider expects."""


class Namespace:
    """A network namespace with only a loopback interface, and the processes that run in it."""

    def __init__(self, environment):
        self.name, self.environment = f"securet2i-{secrets.token_hex(4)}", environment
        self.servers = []
        if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", self.name]).returncode:
            pytest.skip("needs iproute2, and permission to create a network namespace")
        self.run("ip", "link", "set", "lo", "up")

    def run(self, *command, check=True):
        arguments = self._wrap_command(command)
        return subprocess.run(arguments, env=self.environment, check=check)

    def start_server(self, *command):
        self.servers.append(subprocess.Popen(self._wrap_command(command), env=self.environment))

    def wait_for_port(self, port):
        def is_listening():
            assert all(server.poll() is None for server in self.servers)
            return subprocess.check_output(self._wrap_command(["ss", "-Hltn", f"sport = {port}"]))

        wait_until(is_listening)

    def close(self):
        while pids := subprocess.check_output(["ip", "netns", "pids", self.name]).split():
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)
        for server in self.servers:
            server.wait()
        subprocess.run(["ip", "netns", "delete", self.name], check=True)

    def _wrap_command(self, command):
        return ["ip", "netns", "exec", self.name, *map(str, command)]


@pytest.fixture
def environment(tmp_path):
    # Without this file in HOME, Ray sends requests to cloud metadata addresses.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    with tempfile.TemporaryDirectory(dir="/tmp") as ray_directory:
        yield os.environ | {
            "HOME": str(tmp_path),
            "PATH": PATH,
            "AWS_EC2_METADATA_DISABLED": "true",
            "HF_HUB_OFFLINE": "1",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_TMPDIR": ray_directory,
        }


@pytest.fixture
def create_namespace(environment):
    with ExitStack() as stack:

        def create():
            namespace = Namespace(environment)
            stack.callback(namespace.close)
            return namespace

        yield create


def submit_run(head, config, job_directory, output_directory):
    job_directory.mkdir()
    (job_directory / "job.yaml").write_text(to_yaml(config))
    head.wait_for_port(8265)
    head.wait_for_port(52365)  # The agent that runs jobs.
    submit = ["ray", "job", "submit", "--address", "http://127.0.0.1:8265"]
    entrypoint = ["python", "-m", "ray_jobs", "run", "job.yaml", "--out", output_directory]
    head.run(*submit, "--working-dir", job_directory, "--", *entrypoint)


def start_autoscaled_head(head, tmp_path):
    """Start a head with no CPU, whose autoscaler can add two local nodes with one CPU each."""
    autoscaler_config = {
        "cluster_name": "test",
        "max_workers": 2,
        "idle_timeout_minutes": 5,
        "file_mounts": {},
        "cluster_synced_files": [],
        "provider": {
            # The type `fake_multinode` needs a defaults file that Ray's wheel omits.
            "type": "external",
            "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
        },
        "head_node_type": "ray.head.default",
        "available_node_types": {
            "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
            "worker": {
                "resources": {"CPU": 1, "object_store_memory": 200_000_000},
                "node_config": {},
                "min_workers": 0,
                "max_workers": 2,
            },
        },
    }
    for key in ("setup", "head_setup", "worker_setup", "initialization", "worker_start_ray"):
        autoscaler_config[f"{key}_commands"] = []
    (tmp_path / "cluster.json").write_text(json.dumps(autoscaler_config))
    head.environment |= {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_FAKE_CLUSTER": "1",
        # As `ray up` does.
        "RAY_enable_autoscaler_v2": "1",
        "RAY_CLOUD_INSTANCE_ID": FAKE_HEAD_NODE_ID,
        "RAY_NODE_TYPE_NAME": "ray.head.default",
    }
    head.start_server(*START_HEAD, "--num-cpus=0", f"--autoscaling-config={tmp_path}/cluster.json")


@pytest.mark.parametrize("is_autoscaled", [True, False], ids=["autoscaled", "fixed"])
def test_more_workers_than_the_cluster_can_have_are_refused(
    environment, create_namespace, tmp_path, capfd, is_autoscaled
):
    environment |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    head = create_namespace()
    if is_autoscaled:
        start_autoscaled_head(head, tmp_path)
    else:
        head.start_server(*START_HEAD, "--num-cpus=2")
    head.wait_for_port(52365)
    code = """
from ray_jobs.runtime import cluster, resources
with cluster.ray_session():
    resources.get_worker_resources(3, gpu=None)
"""
    head.run("env", "RAY_ADDRESS=127.0.0.1:6379", sys.executable, "-c", code, check=False)
    assert "but the cluster can have only 2" in capfd.readouterr().err


def test_a_job_scales_up_a_cluster_with_no_cpu(workspace, environment, create_namespace, tmp_path):
    head = create_namespace()
    start_autoscaled_head(head, tmp_path)
    config = workspace.config(workers=2, register="autoscaled")
    submit_run(head, config, tmp_path / "job", tmp_path / "run")
    version = MlflowClient(environment["MLFLOW_TRACKING_URI"]).get_model_version("autoscaled", "1")
    assert version.run_id == read_metrics(tmp_path / "run")["mlflow"]["run_id"]
    assert version.tags["forbid.blocked"] == version.tags["forbid.n"]


def test_two_hosts_train_a_champion_with_mlflow_and_s3(
    workspace, environment, create_namespace, tmp_path
):
    environment |= {
        "AWS_ENDPOINT_URL": f"http://{HEAD_ADDRESS}:9000",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "MLFLOW_TRACKING_URI": f"http://{HEAD_ADDRESS}:5000",
        "SECURET2I_CACHE": "s3://bucket/cache",
    }
    head, worker = create_namespace(), create_namespace()
    head.run("ip", "link", "add", "eth0", "type", "veth", "peer", "eth0", "netns", worker.name)
    for namespace, address in ((head, HEAD_ADDRESS), (worker, WORKER_ADDRESS)):
        namespace.run("ip", "address", "add", f"{address}/24", "dev", "eth0")
        namespace.run("ip", "link", "set", "eth0", "up")

    head.start_server("moto_server", "-H", HEAD_ADDRESS, "-p", 9000)
    store = [f"--backend-store-uri=sqlite:///{tmp_path}/server.db"]
    store += [f"--artifacts-destination={tmp_path}/artifacts"]
    head.start_server("mlflow", "server", f"--host={HEAD_ADDRESS}", "--workers=1", *store)
    head.start_server(*START_HEAD, "--num-cpus=1", f"--node-ip-address={HEAD_ADDRESS}")
    for port in (9000, 5000, 52365):
        head.wait_for_port(port)
    # The worker has a Ray directory of its own, as another machine would.
    mount = ["sh", "-c", 'mount -t tmpfs tmpfs "$RAY_TMPDIR" && exec "$@"', "sh"]
    addresses = [f"--address={HEAD_ADDRESS}:6379", f"--node-ip-address={WORKER_ADDRESS}"]
    worker.start_server(*mount, *START_NODE, "--num-cpus=1", *addresses)
    worker.wait_for_port(52365)

    def run_python(code):
        head.run(sys.executable, "-c", f"import s3fs; s3 = s3fs.S3FileSystem(); {code}")

    run_python(f"s3.mkdir('bucket'); s3.put('{workspace.forbid}/', 'bucket/forbid/', True)")
    config = workspace.config(forbid="s3://bucket/forbid", workers=2, register="editor")
    submit_run(head, config, tmp_path / "job", "s3://bucket/run")

    # This model is too small to pass a default audit, so the alias is set directly.
    set_alias = "mlflow.MlflowClient().set_registered_model_alias('editor', 'champion', '1')"
    run_python(f"s3.get('bucket/run/', '{tmp_path}/run/', True); import mlflow; {set_alias}")
    metrics = read_metrics(tmp_path / "run")
    assert metrics["forbid"]["blocked"] == metrics["forbid"]["n"]
    assert not (tmp_path / "run" / ".work").exists()

    edit = ["edit", "models:/editor@champion", workspace.forbid, "--out", tmp_path / "actual"]
    worker.run(sys.executable, "-m", "ray_jobs", *edit)
    model = tmp_path / "run" / "protected"
    assert run_cli("edit", model, workspace.forbid, "--out", tmp_path / "expected") == 0
    assert torch.equal(read_images(tmp_path / "actual"), read_images(tmp_path / "expected"))
