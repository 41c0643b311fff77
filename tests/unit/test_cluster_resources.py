"""Worker sizing, the cache check and cluster.yaml, without a running Ray."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import ray
import torch

from ray_jobs.runtime import resources
from ray_jobs.runtime.cluster import ray_session, require_shared_cache
from ray_jobs.runtime.private_api import parse_cluster_config
from ray_jobs.runtime.resources import count_usable_gpus, get_worker_resources
from securet2i_core.utils.errors import UserError

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def cluster_config():
    return parse_cluster_config((ROOT / "cluster.yaml").read_text())


@pytest.fixture
def mock_cluster(monkeypatch):
    def configure(autoscaler_config, nodes=({},), address="10.0.0.1", has_usable_gpu=True):
        live = [{"Alive": True, "NodeManagerAddress": address, "Resources": n} for n in nodes]
        monkeypatch.setenv("RAY_ADDRESS", "auto")
        monkeypatch.setattr(ray, "nodes", lambda: live)
        monkeypatch.setattr(resources, "_get_session_key", lambda: "")
        monkeypatch.setattr(resources, "_get_autoscaler_config", lambda _: autoscaler_config)
        monkeypatch.setattr(resources, "_probe_gpu_node", lambda _: has_usable_gpu)

    return configure


def test_the_cluster_file_is_private_and_complete(cluster_config):
    config = cluster_config
    assert config["auth_mode"] == "token" and config["provider"]["use_internal_ips"]
    assert "0.0.0.0" not in str(config) and "latest" not in str(config["docker"])
    ray_version = config["docker"]["head_image"].split(":")[1].split("-")[0]
    assert f"ray=={ray_version}" in (ROOT / "requirements.lock").read_text()
    for node_type in config["available_node_types"].values():
        assert {"ImageId", "IamInstanceProfile"} <= node_type["node_config"].keys()


def test_an_autoscaled_cluster_is_sized_by_its_node_types(mock_cluster, cluster_config):
    mock_cluster(cluster_config)
    assert get_worker_resources(8, gpu=None) == {"CPU": 8, "GPU": 1}
    assert get_worker_resources(16, gpu=False) == {"CPU": 4}
    with pytest.raises(UserError, match=r"9 workers need a GPU each.* only 8"):
        get_worker_resources(9, gpu=None)


def test_a_fixed_cluster_is_sized_by_its_live_nodes(mock_cluster):
    mock_cluster({}, [{"CPU": 4}, {"CPU": 2}])
    assert get_worker_resources(3, gpu=None) == {"CPU": 2}
    with pytest.raises(UserError, match="only 6"):
        get_worker_resources(7, gpu=None)


def test_no_request_is_refused_if_the_limit_is_unknown(mock_cluster):
    mock_cluster(None)
    assert get_worker_resources(100, gpu=True) == {"CPU": 1, "GPU": 1}


def test_a_gpu_that_torch_cannot_use_is_not_reserved(mock_cluster):
    mock_cluster({}, [{"CPU": 2, "GPU": 1}], has_usable_gpu=False)
    assert get_worker_resources(2, gpu=None) == {"CPU": 1}
    with pytest.raises(UserError, match="set gpu=false"):
        get_worker_resources(1, gpu=True)


@pytest.mark.parametrize(
    ("architectures", "capabilities", "expected"),
    [
        (["sm_75", "sm_90a", "sm_120", "compute_120"], [(8, 9), (7, 5)], 2),
        (["sm_75", "sm_120"], [(8, 6), (6, 1)], 1),
        (["sm_75"], [(7, 0)], 0),
        (["gfx90a"], [(9, 0)], 1),
    ],
)
def test_gpus_older_than_the_torch_build_are_not_counted(
    monkeypatch, architectures, capabilities, expected
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: architectures)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
    monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)
    assert count_usable_gpus() == expected


@pytest.mark.parametrize("address", ["10.0.0.1", "head.cluster.internal"])
def test_a_cluster_that_can_grow_needs_a_shared_cache(
    mock_cluster, cluster_config, monkeypatch, address
):
    monkeypatch.delenv("SECURET2I_CACHE")
    mock_cluster({}, address=address)
    require_shared_cache()
    mock_cluster(cluster_config, address=address)
    with pytest.raises(UserError, match="SECURET2I_CACHE"):
        require_shared_cache()


def test_windows_is_refused(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(UserError, match="use WSL"), ray_session():
        pass


def test_importing_the_package_does_not_confine_a_worker_to_loopback():
    code = "import os, ray_jobs; print(*os.environ)"
    environment = {"PATH": os.environ["PATH"]}
    names = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert "MLFLOW_DISABLE_TELEMETRY" in names
    assert not re.search("IFNAME|OSX_CLUSTER", names)


def test_one_module_imports_rays_private_interfaces():
    pattern = re.compile(r"^\s*(from|import) ray\b[\w.]*\._", re.MULTILINE)
    files = [file for file in (ROOT / "ray_jobs").rglob("*.py") if pattern.search(file.read_text())]
    assert [file.name for file in files] == ["private_api.py"]
