"""A group of Ray Train workers that runs successive job lists."""

import tempfile
import threading
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import ray
import ray.train
from pyarrow.fs import FSSpecHandler, PyFileSystem
from ray.train.torch import TorchTrainer
from upath import UPath

from ray_jobs.runtime.job_queue import CompletionReport, JobQueue, ProgressReport
from ray_jobs.runtime.private_api import EmbeddedTorchTrainer
from ray_jobs.runtime.rendezvous import MultiNodeTorchConfig, SingleNodeTorchConfig
from ray_jobs.runtime.resources import Resources, all_nodes_are_loopback, is_local_cluster
from ray_jobs.runtime.worker import WorkerGroupConfig, process_jobs
from securet2i_core.training.executor import Job
from securet2i_core.utils import storage
from securet2i_core.utils.errors import UserError
from securet2i_core.utils.progress import create_progress_bar

MAX_WORKER_FAILURES = 3
SHUTDOWN_TIMEOUT_SECONDS = 30

type LossLogger = Callable[[str, int, int, float], None]
"""Takes the stage name, the update number, the update count, and the mean loss since last call."""


class WorkerGroup:
    """Starts its workers on construction. Each holds `reserved_resources` until `shutdown`."""

    def __init__(self, group_config: WorkerGroupConfig, reserved_resources: Resources) -> None:
        self.group_config, self.reserved_resources = group_config, reserved_resources
        driver_node = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        self.job_queue: Any = ray.remote(num_cpus=0, label_selector=driver_node)(JobQueue).remote()
        self.thread = threading.Thread(target=self._run_trainer, daemon=True)
        self.thread.start()

    def fit(self, jobs: Sequence[Job], log_loss: LossLogger) -> None:
        """Run `jobs` in order on all workers, and raise the first error that any rank reports."""
        # Ray does not resolve a reference inside a list, so the queue never unpickles the jobs.
        self.job_queue.put_jobs.remote([ray.put(list(jobs))])
        progress_bar, stage = None, None
        while isinstance(report := ray.get(self.job_queue.get_report.remote()), ProgressReport):
            if progress_bar is None or report.stage != stage:
                stage = report.stage
                progress_bar = create_progress_bar(f"Training: {stage}", report.total)
            progress_bar.update(report.completed - progress_bar.n)
            if report.completed == report.total:
                progress_bar.close()
            if report.loss is not None:
                log_loss(report.stage, report.completed, report.total, report.loss)
        if report.error is not None:
            raise report.error

    def shutdown(self) -> None:
        ray.kill(self.job_queue)
        self.thread.join(SHUTDOWN_TIMEOUT_SECONDS)

    def _run_trainer(self) -> None:
        try:
            with tempfile.TemporaryDirectory() as rendezvous_directory:
                self._create_trainer(rendezvous_directory).fit()
        except Exception as error:
            if isinstance(error, ray.train.TrainingFailedError):
                cause = str(error).strip().splitlines()[-1]
                error = UserError(f"training failed after {MAX_WORKER_FAILURES} restarts: {cause}")
            with suppress(ray.exceptions.RayError):  # The driver may have killed the queue.
                ray.get(self.job_queue.put_report.remote(CompletionReport(error)))

    def _create_trainer(self, rendezvous_directory: str) -> TorchTrainer:
        group_config, job_queue = self.group_config, self.job_queue
        return (EmbeddedTorchTrainer if is_local_cluster() else TorchTrainer)(
            lambda: process_jobs(group_config, job_queue),
            torch_config=SingleNodeTorchConfig(directory=rendezvous_directory)
            if all_nodes_are_loopback()
            else MultiNodeTorchConfig(),
            scaling_config=ray.train.ScalingConfig(
                num_workers=group_config.worker_count,
                resources_per_worker=self.reserved_resources,
                use_gpu="GPU" in self.reserved_resources,
            ),
            run_config=ray.train.RunConfig(
                name=f"train-{uuid.uuid4().hex}",
                **get_storage_arguments(group_config.work_directory),
                failure_config=ray.train.FailureConfig(max_failures=MAX_WORKER_FAILURES),
            ),
        )


def get_storage_arguments(directory: UPath) -> dict[str, Any]:
    """Return the `RunConfig` arguments that reach `directory` with its own fsspec credentials."""
    filesystem = None if storage.is_local(directory) else PyFileSystem(FSSpecHandler(directory.fs))
    return {"storage_path": directory.path, "storage_filesystem": filesystem}
