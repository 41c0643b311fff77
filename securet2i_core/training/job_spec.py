"""Picklable descriptions of training jobs, from which their cache keys are derived."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, Protocol, runtime_checkable

from torch import Tensor
from upath import UPath

from securet2i_core.config.schema import IMAGE_LIST_KEYS, Config
from securet2i_core.networks.weights import hash_directory, load_tensors, save_tensors
from securet2i_core.training.executor import Job
from securet2i_core.training.loop import TrainCallback
from securet2i_core.utils import storage

TENSORS_FILE = "tensors.safetensors"
NON_TRAINING_KEYS = {
    *(*IMAGE_LIST_KEYS, "backbone", "from_model"),
    *("workers", "gpu", "checkpoint_seconds", "register_as", "audit", "metrics", "compare"),
}
"""Config keys that are paths, or that do not affect the trained weights."""


@runtime_checkable
class ContentAddressed(Protocol):
    """A reference to stored data that a cache key identifies by content, not by path."""

    @property
    def content_key(self) -> str: ...


@dataclass(frozen=True)
class StoredTensors:
    """Named tensors in a private directory that every worker can read."""

    directory: UPath
    content_key: str

    @classmethod
    def write(
        cls, parent: UPath, tensors: Mapping[str, Tensor], derived: Mapping[str, Tensor] = {}
    ) -> StoredTensors:
        """Stores both mappings. `derived` is left out of the key: it is for network outputs that
        the spec's other fields determine, and whose rounding may differ after a restart."""
        everything = {**tensors, **derived}
        directory = parent / f"tensors-{_hash_tensors(everything)}"
        if not storage.is_complete(directory):
            with storage.atomic_directory(directory, private=True) as staging_directory:
                save_tensors(everything, staging_directory / TENSORS_FILE)
        return cls(directory, _hash_tensors(tensors))

    def load(self) -> dict[str, Tensor]:
        return load_tensors(storage.fetch_directory(self.directory) / TENSORS_FILE)


@dataclass(frozen=True)
class JobOutputs:
    """The output directories of earlier jobs, by job name. They need not be written yet."""

    directories: dict[str, UPath]
    content_key: str

    @classmethod
    def from_directories(cls, directories: Mapping[str, UPath]) -> JobOutputs:
        """Refers to finished outputs, such as a stored run's, by the hash of their weights."""
        hashes = {
            name: hash_directory(storage.fetch_directory(directory))
            for name, directory in directories.items()
        }
        return cls(dict(directories), storage.compute_cache_key(hashes))

    def with_job(self, job: Job) -> JobOutputs:
        """Adds a job that `JobSpec.create_job` made, whose directory name is its cache key."""
        key = storage.compute_cache_key(self.content_key, job.output_directory.name)
        return JobOutputs(self.directories | {job.name: job.output_directory}, key)

    def without(self, *names: str) -> JobOutputs:
        directories = {key: path for key, path in self.directories.items() if key not in names}
        return JobOutputs(directories, storage.compute_cache_key(self.content_key, names))


@dataclass(frozen=True)
class JobSpec(ABC):
    """The inputs of a job. Each field is a setting, a config or a `ContentAddressed` reference."""

    name: ClassVar[str]

    @abstractmethod
    def train(self, callback: TrainCallback, output_directory: Path) -> list[float]:
        """Trains, fills `output_directory` and returns the loss history."""

    def compute_cache_key(self) -> str:
        values = {field.name: _get_key_part(getattr(self, field.name)) for field in fields(self)}
        return storage.compute_cache_key(hash_source_code(), type(self).__name__, values)

    def create_job(self, parent: UPath) -> Job:
        """Returns the job, whose output directory in `parent` is named by the cache key."""
        return Job(self.name, parent / f"{self.name}-{self.compute_cache_key()}", self.train)


def get_training_settings(config: Config) -> dict[str, Any]:
    return config.model_dump(exclude=NON_TRAINING_KEYS)


@cache
def hash_source_code() -> str:
    """Returns a hash of this package's source, so that changed code reuses no cached result."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _get_key_part(value: object) -> object:
    if isinstance(value, ContentAddressed):
        return value.content_key
    return get_training_settings(value) if isinstance(value, Config) else value


def _hash_tensors(tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(repr((name, tensor.dtype, tensor.shape)).encode())
        digest.update(tensor.cpu().contiguous().numpy().data)
    return digest.hexdigest()[:20]
