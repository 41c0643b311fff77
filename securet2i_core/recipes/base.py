"""The interface of a recipe: a method of training the protection."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor
from upath import UPath

from securet2i_core.config.schema import REFERENCE_LIST_LENGTH
from securet2i_core.data.dataset import Split
from securet2i_core.editors.reference import EditorRef
from securet2i_core.ops.blur import resize
from securet2i_core.ops.pixels import to_float, to_pixels
from securet2i_core.preparation.inputs import RunInputs
from securet2i_core.training.executor import Executor, Job
from securet2i_core.training.job_spec import JobOutputs, StoredTensors

WARM_START_UPDATE_FRACTION = 0.2
FAILURE_SAMPLING_FRACTION = 0.3
"""The fraction of a list's samples that is drawn from the images that failed verification."""
LISTED_SPLITS: tuple[Split, ...] = ("forbid", "permit")


@dataclass(frozen=True)
class RoundResult:
    protected: EditorRef
    jobs: list[Job]
    artifacts: dict[str, UPath] = field(default_factory=dict)
    """The job outputs from which a later `update` resumes, by job name."""


@dataclass(frozen=True)
class RoundSettings:
    """The settings of a job that differ between rounds."""

    updates: int
    seed: tuple[int, int]
    sampling_weights: dict[str, list[float]]
    """The relative frequency of each image, for each of `LISTED_SPLITS`."""

    @property
    def content_key(self) -> str:
        return repr(self)


class Recipe(ABC):
    def __init__(
        self, run_inputs: RunInputs, work_directory: UPath, artifacts: dict[str, UPath]
    ) -> None:
        self.run_inputs, self.work_directory = run_inputs, work_directory
        self.outputs = JobOutputs.from_directories(artifacts)

    @property
    def rounds(self) -> int:
        """The maximum number of training rounds."""
        return 1

    def get_shared_jobs(self) -> list[Job]:
        """Returns the jobs that every trial of a sweep would repeat."""
        return []

    @abstractmethod
    def train_round(self, executor: Executor, failures: Tensor) -> RoundResult:
        """Trains one round. `failures` counts the failed verifications of each dataset row."""

    @cached_property
    def stored_images(self) -> StoredTensors:
        """`anchors`, and for each of `LISTED_SPLITS`: `SPLIT`, `SPLIT.latents`, `SPLIT.edits`.

        `photos` are the whole forbidden photographs as squares, with their `aspect_ratios`."""
        run_inputs, dataset = self.run_inputs, self.run_inputs.dataset
        images, derived = {"anchors": run_inputs.anchors.inputs}, {}
        for split in LISTED_SPLITS:
            indices = dataset.get_split_indices(split)
            images[split] = dataset.inputs[indices]
            derived[f"{split}.latents"] = run_inputs.latents[indices]
            derived[f"{split}.edits"] = run_inputs.edits[indices]
        photos, side = dataset.select_splits("forbid").get_photos(), 2 * dataset.inputs.shape[-1]
        images["photos"] = torch.cat([to_pixels(resize(to_float(p[None]), side)) for p in photos])
        images["aspect_ratios"] = torch.tensor([p.shape[2] / p.shape[1] for p in photos])
        return StoredTensors.write(self.work_directory, images, derived)

    def get_round_settings(self, failures: Tensor, updates: int, is_warm: bool) -> RoundSettings:
        """Scales `updates` up for a long forbid list, and down for a warm start."""
        dataset = self.run_inputs.dataset
        length = len(dataset.get_split_indices("forbid")) / REFERENCE_LIST_LENGTH
        scale = max(length, max(0.25, length) ** 0.6)
        scale *= WARM_START_UPDATE_FRACTION if is_warm else 1
        weights: dict[str, list[float]] = {
            split: _compute_sampling_weights(failures[dataset.get_split_indices(split)])
            for split in LISTED_SPLITS
        }
        # Every further round follows a failure, so it has a new seed.
        seed = self.run_inputs.config.seed, int(failures.sum())
        return RoundSettings(max(1, round(updates * scale)), seed, weights)


def _compute_sampling_weights(failures: Tensor) -> list[float]:
    uniform = (1 - FAILURE_SAMPLING_FRACTION) / len(failures)
    return (uniform + FAILURE_SAMPLING_FRACTION * (failures / failures.sum().clamp(min=1))).tolist()
