"""Parallel maps over rows and items, with Ray Data."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
import ray.data
import torch
from ray import cloudpickle
from torch import Tensor

from ray_jobs.runtime.resources import Resources, apply_resources, get_gpu_count
from securet2i_core.training.executor import RowFunction, count_rows, map_batches
from securet2i_core.training.loop import Batch
from securet2i_core.utils.errors import UserError
from securet2i_core.utils.gc_control import pause_gc
from securet2i_core.utils.progress import create_progress_bar

type Block = dict[str, np.ndarray]

BATCHES_PER_TASK = 2
MAX_BATCHES_PER_PROCESS = 256
MAX_TASK_RETRIES = 3
RUNTIME_ENVIRONMENT = {"env_vars": {"SECURET2I_ROLE": "map"}}
"""Ray reuses a process only within one environment, so no actor takes one with loaded models."""


def map_rows(
    title: str,
    function: RowFunction,
    columns: Batch,
    batch_size: int,
    resources: Resources,
    reuse_processes: bool,
) -> Tensor:
    """Apply `function` to batches of `columns`, and return its (rows, ...) results in order."""
    row_count = count_rows(columns)
    arrays = {name: column.numpy() for name, column in columns.items()}
    rows = [{name: array[index] for name, array in arrays.items()} for index in range(row_count)]
    transform, result = partial(_transform_rows, function, batch_size), None
    for indices, block in _run_tasks(
        title, transform, rows, batch_size, BATCHES_PER_TASK, resources, reuse_processes
    ):
        values = torch.tensor(block)
        result = values.new_empty(row_count, *values.shape[1:]) if result is None else result
        result[torch.tensor(indices)] = values
    assert result is not None
    return result


def map_items[T, R](
    title: str,
    function: Callable[[T], R],
    items: Sequence[T],
    batch_size: int,
    resources: Resources,
    reuse_processes: bool,
) -> list[R]:
    """Apply `function` to each item, and return the results in input order.

    Items and results are pickled, because Ray Data would convert them to Arrow types."""
    if batch_size < 1:
        raise ValueError(f"expected batch_size >= 1, got {batch_size}")
    if not items:
        return []
    rows = [{"item": cloudpickle.dumps(item)} for item in items]
    transform = partial(_transform_items, function)
    results: dict[int, R] = {}
    for indices, block in _run_tasks(
        title, transform, rows, batch_size, 1, resources, reuse_processes
    ):
        results.update(zip(indices.tolist(), map(cloudpickle.loads, block), strict=True))
    return [results[index] for index in range(len(items))]


def prestart_process(gpu: bool) -> ray.ObjectRef[None]:
    """Start a process for map tasks, and import the model code in it."""
    task = ray.remote(num_cpus=0, num_gpus=int(gpu), max_calls=0, runtime_env=RUNTIME_ENVIRONMENT)
    return task(_import_models).remote()


def _import_models() -> None:
    with pause_gc():
        import_module("securet2i_core.editors.inference")


def _run_tasks(
    title: str,
    transform: Callable[[Block], np.ndarray],
    rows: list[dict[str, Any]],
    batch_size: int,
    batches_per_task: int,
    resources: Resources,
    reuse_processes: bool,
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the row indices and the results of each block, in completion order.

    Runs tasks, not actors. With `reuse_processes`, their processes keep their models loaded."""
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    context.raise_original_map_exception = True
    if not reuse_processes:  # Each task starts a process, so each GPU gets one long task.
        batches_per_gpu = math.ceil(len(rows) / batch_size / max(1, get_gpu_count()))
        batches_per_task = min(MAX_BATCHES_PER_PROCESS, batches_per_gpu)
    block_size = batch_size * batches_per_task

    # Ray Data logs the representation of a `partial`, whose arguments may name listed images.
    def transform_block(block: Block) -> Block:
        return _transform_block(transform, resources, block)

    dataset = ray.data.from_items(
        [{"row": index} | row for index, row in enumerate(rows)],
        override_num_blocks=math.ceil(len(rows) / block_size),
    ).map_batches(
        transform_block,
        batch_size=block_size if "GPU" in resources else None,
        num_cpus=resources["CPU"],
        num_gpus=resources.get("GPU"),
        max_calls=0 if reuse_processes else 1,
        max_retries=MAX_TASK_RETRIES,
        runtime_env=RUNTIME_ENVIRONMENT,
    )
    with create_progress_bar(title, len(rows)) as progress_bar:
        for block in dataset.iter_batches(batch_size=None, prefetch_batches=0):
            if "error" in block:
                raise cloudpickle.loads(next(filter(None, block["error"])))
            yield block["row"], block["value"]
            progress_bar.update(len(block["row"]))


def _transform_block(
    transform: Callable[[Block], np.ndarray], resources: Resources, block: Block
) -> Block:
    apply_resources(resources)
    columns = {name: array for name, array in block.items() if name != "row"}
    try:
        return {"row": block["row"], "value": transform(columns)}
    except (UserError, OSError) as error:
        # Returned as data: Ray logs the text of a raised error, which may name a listed image.
        return {"error": np.array([cloudpickle.dumps(error)], dtype=object)}


def _transform_rows(function: RowFunction, batch_size: int, block: Block) -> np.ndarray:
    columns = {name: torch.tensor(array) for name, array in block.items()}
    return map_batches(function, columns, batch_size).numpy()


def _transform_items(function: Callable[[Any], Any], block: Block) -> np.ndarray:
    with torch.no_grad():
        results = [cloudpickle.dumps(function(cloudpickle.loads(item))) for item in block["item"]]
    return np.array(results, dtype=object)
