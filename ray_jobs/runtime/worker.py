"""The Ray Train worker: runs jobs from the queue, saves checkpoints and reports progress."""

import errno
import io
import time
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import ray
import ray.train
import torch
import torch.distributed as dist
from ray.actor import ActorHandle
from ray.train.torch import get_device
from upath import UPath

from ray_jobs.runtime.job_queue import CompletionReport, ProgressReport
from ray_jobs.runtime.resources import Resources, apply_resources
from securet2i_core.networks.clip import load_clip
from securet2i_core.training.executor import Job
from securet2i_core.training.loop import TrainCallback
from securet2i_core.utils import storage
from securet2i_core.utils.device import release_memory
from securet2i_core.utils.errors import UserError
from securet2i_core.utils.gc_control import pause_gc

REPORT_INTERVAL_SECONDS = 1
DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@dataclass(frozen=True)
class WorkerGroupConfig:
    worker_count: int
    resources: Resources
    checkpoint_seconds: float
    work_directory: UPath


def process_jobs(group_config: WorkerGroupConfig, job_queue: ActorHandle) -> None:
    """Run each job list from `job_queue`, until the driver kills that actor."""
    apply_resources(group_config.resources)
    if get_device().type == "cuda":  # A single-node worker reserves no GPU, and uses the only one.
        torch.cuda.set_device(get_device())
    with pause_gc():
        import_module("securet2i_core.recipes.runner")
    sequence_number = 0
    with suppress(ray.exceptions.RayActorError):
        while True:
            sequence_number, (jobs,) = ray.get(job_queue.get_jobs_after.remote(sequence_number))
            error = _run_jobs(ray.get(jobs), group_config, job_queue)
            if error or _is_rank_zero():
                ray.get(job_queue.put_report.remote(CompletionReport(error)))
            if error and group_config.worker_count > 1:
                # Makes Ray Train stop the other ranks, which may be blocked in a collective. The
                # error's text stays out of Ray's logs, because it may name a listed image.
                raise RuntimeError(f"a job raised {type(error).__name__}")
            load_clip.cache_clear()
            release_memory()


def _run_jobs(
    jobs: list[Job], group_config: WorkerGroupConfig, job_queue: ActorHandle
) -> Exception | None:
    """Run the unfinished jobs. Return an error that a restart cannot fix, and raise any other."""
    # Ranks start at different times, and deadlock unless they agree on which jobs remain.
    done_flags = [job.is_done for job in jobs]
    if dist.is_initialized():
        dist.broadcast_object_list(done_flags)
    try:
        for job, is_done in zip(jobs, done_flags, strict=True):
            if not is_done:
                job.run(_WorkerCallback(job, group_config, job_queue))
    except UserError as error:
        return error
    except OSError as error:
        if error.errno in DISK_FULL_ERRNOS:
            return error
        raise
    return None


def _is_rank_zero() -> bool:
    return bool(ray.train.get_context().get_world_rank() == 0)


class _WorkerCallback(TrainCallback):
    def __init__(self, job: Job, group_config: WorkerGroupConfig, job_queue: ActorHandle) -> None:
        checkpoint_name = f"{job.output_directory.name}.checkpoint"
        self.checkpoint_file = group_config.work_directory / checkpoint_name
        self.checkpoint_seconds = group_config.checkpoint_seconds
        self.job_queue = job_queue
        self.is_rank_zero = _is_rank_zero()
        self.reported_at = 0.0
        self.losses: list[float] = []

    def on_step(self, stage: str, completed: int, total: int, loss: float | None = None) -> None:
        if not self.is_rank_zero:
            return
        self.losses += [] if loss is None else [loss]
        if completed == total or time.monotonic() - self.reported_at > REPORT_INTERVAL_SECONDS:
            mean_loss = sum(self.losses) / len(self.losses) if self.losses else None
            report = ProgressReport(stage, completed, total, mean_loss)
            ray.get(self.job_queue.put_report.remote(report))
            self.reported_at, self.losses = time.monotonic(), []

    # After the driver is killed, Ray Train's own checkpoint list can name a deleted checkpoint.
    # A single file that is replaced atomically has no such state.
    def save(self, state: dict[str, Any]) -> None:
        if self.is_rank_zero:
            torch.save(state, buffer := io.BytesIO())
            storage.write_file(self.checkpoint_file, buffer.getvalue(), private=True)

    def restore(self) -> dict[str, Any] | None:
        if not self.checkpoint_file.exists():
            return None
        with self.checkpoint_file.open("rb") as file:
            return dict(torch.load(file, map_location="cpu", weights_only=True))
