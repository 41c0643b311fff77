import os

os.environ.setdefault("CUDA_VISIBLE_DEVICES", "")  # Most references are computed on the CPU.

import factories
import pytest
import torch

import ray_jobs
from ray_jobs.runtime.cluster import ray_session
from securet2i_core.config.schema import SamplingConfig
from securet2i_core.editors import EDITORS, reference
from securet2i_core.editors.base import EditorMetadata
from securet2i_core.networks import clip
from securet2i_core.utils import device


@pytest.fixture(scope="session", autouse=True)
def private_stores(tmp_path_factory):
    """Tests never touch the user's cache, MLflow store or cluster."""
    root = tmp_path_factory.mktemp("stores")
    os.environ["SECURET2I_CACHE"] = str(root / "cache")
    os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{root}/mlflow/mlflow.db"
    assert ray_jobs.is_embedded(), "unset RAY_ADDRESS to run the tests"
    return root


@pytest.fixture(scope="module")
def shared_ray():
    """One real Ray for all the commands of a module."""
    with ray_session():
        yield


@pytest.fixture(scope="session")
def workspace(tmp_path_factory):
    return factories.Workspace(tmp_path_factory.mktemp("workspace"))


@pytest.fixture
def fp32(monkeypatch):
    monkeypatch.setenv("SECURET2I_PRECISION", "fp32")
    clear_precision_caches()
    yield
    clear_precision_caches()


def clear_precision_caches():
    device.get_compute_dtype.cache_clear()
    clip.load_clip.cache_clear()
    reference._inference_cache.clear()


@pytest.fixture
def make_editor(fp32):
    def make(name="diffusionclip", unet=None, **sampling):
        torch.manual_seed(0)
        metadata = EditorMetadata(
            editor=name, source="a", target="b", sampling=SamplingConfig(**sampling)
        )
        return (
            EDITORS[name]
            .from_unet(metadata, unet or factories.make_random_unet())
            .freeze_on_device()
        )

    return make
