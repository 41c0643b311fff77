"""The `Executor` that maps with Ray Data and trains with Ray Train."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager

import ray
from torch import Tensor
from upath import UPath

from ray_jobs import is_embedded
from ray_jobs.runtime import data
from ray_jobs.runtime.cluster import ray_session, require_shared_cache
from ray_jobs.runtime.resources import (
    count_usable_gpus,
    get_gpu_count,
    get_worker_resources,
    is_local_cluster,
)
from ray_jobs.runtime.worker import WorkerGroupConfig
from ray_jobs.runtime.worker_group import LossLogger, WorkerGroup
from securet2i_core.config.schema import ExecutionConfig
from securet2i_core.training.executor import Executor, Job, RowFunction, count_rows
from securet2i_core.training.loop import Batch
from securet2i_core.utils.device import allow_gpu, get_inference_batch_size, keep_freed_memory
from securet2i_core.utils.errors import UserError

MAX_DRIVER_PIXELS = 8 * 32**2
"""On a single node, the driver maps this many pixels in less time than a task takes to start."""
MINIMAL_RESOURCES = {"CPU": 0, "memory": 2.0**20}
"""Ray refuses an empty reservation."""


class RayExecutor(Executor):
    def __init__(
        self, config: ExecutionConfig, work_directory: UPath, log_loss: LossLogger
    ) -> None:
        require_shared_cache()
        resources = get_worker_resources(config.workers, config.gpu)
        self.group_config = WorkerGroupConfig(
            config.workers, resources, config.checkpoint_seconds, work_directory
        )
        self.log_loss, self.gpu = log_loss, "GPU" in resources
        self.task_resources = get_worker_resources(1, self.gpu)
        self.worker_group: WorkerGroup | None = None
        self.is_single_node = is_local_cluster() and get_gpu_count() * self.gpu <= 1
        """If true, no other job competes for resources, and workers persist between fits."""
        # A process cannot move to another GPU, or release all of its GPU memory.
        self.reuse_processes = self.is_single_node or not self.gpu
        self.prestart_tasks = [data.prestart_process(self.gpu)] if self.is_single_node else []
        allow_gpu(self.gpu)

    def map(self, title: str, function: RowFunction, columns: Batch, size: int) -> Tensor:
        if self.is_single_node and count_rows(columns) * size**2 <= MAX_DRIVER_PIXELS:
            return super().map(title, function, columns, size)
        ray.wait(self.prestart_tasks)  # Otherwise Ray starts a second process.
        batch_size = get_inference_batch_size(size, self.gpu)
        return data.map_rows(
            title, function, columns, batch_size, self.task_resources, self.reuse_processes
        )

    def map_items[T, R](
        self, title: str, function: Callable[[T], R], items: Sequence[T], batch_size: int = 1
    ) -> list[R]:
        ray.wait(self.prestart_tasks)
        return data.map_items(
            title, function, items, batch_size, self.task_resources, self.reuse_processes
        )

    def prestart_workers(self) -> None:
        if self.is_single_node:
            self._get_worker_group()

    def fit(self, jobs: Sequence[Job]) -> None:
        if all(job.is_done for job in jobs):
            return
        try:
            self._get_worker_group().fit(jobs, self.log_loss)
        except Exception:
            if self.group_config.worker_count > 1:  # Other ranks may still report this failure.
                self.close()
            raise
        finally:
            if not self.is_single_node:
                self.close()

    def close(self) -> None:
        if self.worker_group:
            self.worker_group.shutdown()
            self.worker_group = None

    def _get_worker_group(self) -> WorkerGroup:
        if self.worker_group is None:
            resources = MINIMAL_RESOURCES if self.is_single_node else self.group_config.resources
            self.worker_group = WorkerGroup(self.group_config, resources)
        return self.worker_group


@contextmanager
def open_short_executor(
    config: ExecutionConfig, work_directory: UPath, log_loss: LossLogger
) -> Iterator[Executor]:
    """Yield an executor for brief work. It starts no Ray, but uses a cluster that is named."""
    uses_gpu = config.gpu is not False and count_usable_gpus() > 0
    if not is_embedded() or ray.is_initialized() or (config.gpu and not uses_gpu):
        with open_ray_executor(config, work_directory, log_loss) as executor:
            yield executor
        return
    allow_gpu(uses_gpu)
    keep_freed_memory()
    try:
        yield Executor()
    finally:
        allow_gpu(True)


@contextmanager
def open_ray_executor(
    config: ExecutionConfig, work_directory: UPath, log_loss: LossLogger = lambda *_: None
) -> Iterator[RayExecutor]:
    """Yield an executor in a Ray session. Checkpoints are saved in `work_directory`."""
    try:
        with ray_session(), closing(RayExecutor(config, work_directory, log_loss)) as executor:
            yield executor
    except ray.exceptions.OutOfMemoryError:
        raise UserError(
            "Ray killed a process because its node ran out of memory; free some memory, or lower "
            "`workers` or the batch size"
        ) from None
    except ray.exceptions.WorkerCrashedError:
        raise UserError(
            f"a Ray task died in {data.MAX_TASK_RETRIES + 1} attempts; the usual cause is that "
            "the operating system killed it for using too much memory"
        ) from None
    finally:
        allow_gpu(True)
