import pickle
from dataclasses import dataclass

import torch
from upath import UPath

from securet2i_core.config.schema import Config
from securet2i_core.training import job_spec
from securet2i_core.training.executor import Executor
from securet2i_core.training.job_spec import JobSpec, StoredTensors
from securet2i_core.utils import storage


@dataclass(frozen=True)
class SumSpec(JobSpec):
    name = "sum"
    config: Config
    tensors: StoredTensors

    def train(self, callback, output_directory):
        return [float(self.tensors.load()["x"].sum())]


def create_spec(directory, value=1.0, **settings):
    tensors = StoredTensors.write(UPath(directory), {"x": torch.full((100_000,), value)})
    return SumSpec(Config(**{"backbone": "a"} | settings), tensors)


def test_the_cache_key_depends_on_content_settings_and_code_but_not_on_paths(tmp_path, monkeypatch):
    key = create_spec(tmp_path / "a").compute_cache_key()
    moved = create_spec(tmp_path / "b", backbone="b", forbid="b", workers=2)
    assert moved.compute_cache_key() == key
    assert create_spec(tmp_path / "a", value=2.0).compute_cache_key() != key
    assert create_spec(tmp_path / "a", seed=1).compute_cache_key() != key
    monkeypatch.setattr(job_spec, "hash_source_code", lambda: "changed")
    assert moved.compute_cache_key() != key


def test_a_pickled_job_holds_no_tensors_and_reruns_after_an_interrupted_upload(tmp_path):
    content = pickle.dumps(create_spec(tmp_path).create_job(UPath(tmp_path)))
    job = pickle.loads(content)
    Executor().fit([job])
    assert len(content) < 20_000 and job.read_record()["curve"] == [100_000] and job.is_done
    (job.output_directory / storage.INCOMPLETE_MARKER).touch()
    assert not job.is_done
    Executor().fit([job])
    assert job.is_done
