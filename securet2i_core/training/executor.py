"""Batch inference and training jobs, executed in this process. `ray_jobs` runs them on Ray."""

import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from upath import UPath

from securet2i_core.training.loop import Batch, TrainCallback
from securet2i_core.utils import storage
from securet2i_core.utils.device import get_inference_batch_size, is_gpu_active
from securet2i_core.utils.progress import create_progress_bar

type RowFunction = Callable[..., Tensor]
"""Takes a batch of each column as a keyword argument, and returns one result for each row."""

JOB_RECORD = "job.json"


@dataclass(frozen=True)
class Job:
    """One training stage. `output_directory` is named by a hash of its inputs, so it is a cache."""

    name: str
    output_directory: UPath
    train_function: Callable[[TrainCallback, Path], list[float]]
    """Trains, fills the given directory and returns the loss history."""

    @property
    def is_done(self) -> bool:
        directory = self.output_directory
        return storage.is_complete(directory) and (directory / JOB_RECORD).exists()

    def read_record(self) -> dict[str, Any]:
        return storage.read_record(self.output_directory / JOB_RECORD)

    def run(self, callback: TrainCallback) -> None:
        started = time.monotonic()
        is_rank_zero = not dist.is_initialized() or dist.get_rank() == 0
        with (
            storage.atomic_directory(self.output_directory, lambda: self.is_done, private=True)
            if is_rank_zero
            else tempfile.TemporaryDirectory() as directory
        ):
            loss_history = self.train_function(callback, Path(directory))
            record = {
                "name": self.name,
                "seconds": time.monotonic() - started,
                "curve": loss_history,
            }
            storage.write_record(UPath(directory, JOB_RECORD), record)
        if dist.is_initialized():
            dist.barrier()


class Executor:
    def map(self, title: str, function: RowFunction, columns: Batch, size: int) -> Tensor:
        """Applies `function` to all rows, in order, in batches sized for images of side `size`."""
        batch_size = get_inference_batch_size(size, is_gpu_active())
        with create_progress_bar(title, count_rows(columns)) as bar:
            return map_batches(function, columns, batch_size, bar.update)

    def map_items[T, R](
        self, title: str, function: Callable[[T], R], items: Sequence[T], batch_size: int = 1
    ) -> list[R]:
        """Returns `function(item)` for each item, in input order, computed without gradients.

        Unlike `map`, it allows results of different shapes. `function`, the items and the results
        must be picklable, and the items small, such as paths. A distributed executor gives each
        task `batch_size` items."""
        with create_progress_bar(title, len(items), items) as bar, torch.no_grad():
            return [function(item) for item in bar]

    def prestart_workers(self) -> None:
        """Lets an executor start its training workers before the first `fit`."""

    def close(self) -> None:
        """Frees the memory of the training workers. A later `fit` starts new ones."""

    def fit(self, jobs: Sequence[Job]) -> None:
        """Runs the jobs that are not done, in order."""
        for job in jobs:
            if not job.is_done:
                job.run(TrainCallback())


def map_batches(
    function: RowFunction, columns: Batch, batch_size: int, on_step: Callable[[int], object] = int
) -> Tensor:
    """Applies `function` to `batch_size` rows at a time, and concatenates the results."""
    results = []
    for start in range(0, count_rows(columns), batch_size):
        with torch.no_grad():
            rows = {name: column[start : start + batch_size] for name, column in columns.items()}
            results.append(function(**rows).cpu())
        on_step(len(results[-1]))
    return torch.cat(results).contiguous()


def count_rows(columns: Batch) -> int:
    return len(next(iter(columns.values())))
