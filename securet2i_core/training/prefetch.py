"""Sampling and mining batches on background threads, for a network too small to parallelize."""

import copy
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import torch
from torch import nn

PREFETCH_DEPTH = 16
MAX_STALENESS = 2
"""The number of updates by which the weights that mine a batch may lag."""


def prefetch_batches[B](
    get_batch: Callable[[int], B],
    mine_hard_examples: Callable[[nn.Module, B], B],
    model: nn.Module,
    updates: range,
    checkpoint_alignment: int,
) -> Iterator[B]:
    """Yields the mined batch of each update. The caller updates `model` between batches.

    No batch is mined with weights from before the last multiple of `checkpoint_alignment`, so
    resuming from a checkpoint gives the same batches."""
    stale_models = [copy.deepcopy(model).requires_grad_(False) for _ in range(MAX_STALENESS + 1)]
    sampled: dict[int, Future[B]] = {}
    mined: dict[int, Future[B]] = {}

    def mine_when_sampled(stale_model: nn.Module, batch: Future[B]) -> B:
        return mine_hard_examples(stale_model, batch.result())

    with _start_thread() as sampling_thread, _start_thread() as mining_thread:
        for update in updates:
            stale_model = stale_models[update % len(stale_models)]
            for stale, current in zip(stale_model.parameters(), model.parameters(), strict=True):
                stale.copy_(current.detach())
            for index in range(update, updates.stop)[:PREFETCH_DEPTH]:
                if index not in sampled:
                    sampled[index] = sampling_thread.submit(get_batch, index)
                can_mine = (
                    index <= update + MAX_STALENESS
                    and index // checkpoint_alignment == update // checkpoint_alignment
                )
                if can_mine and index not in mined:
                    mined[index] = mining_thread.submit(
                        mine_when_sampled, stale_model, sampled[index]
                    )
            del sampled[update]
            yield mined.pop(update).result()


@contextmanager
def _start_thread() -> Iterator[ThreadPoolExecutor]:
    """Yields a one-thread pool, and lowers the caller's torch thread count by one meanwhile."""
    thread_count = torch.get_num_threads()
    with ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(1,)) as pool:
        torch.set_num_threads(max(1, thread_count - 1))
        try:
            yield pool
        finally:
            torch.set_num_threads(thread_count)
