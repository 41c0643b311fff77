import threading

import pytest
import torch
from torch import nn

from securet2i_core.training.prefetch import MAX_STALENESS, prefetch_batches

ALIGNMENT = 7


def collect_batches(updates, get_batch=int):
    """Returns each batch's index, with the update count of the weights that mined it."""
    model = nn.Linear(1, 1, bias=False).requires_grad_(False)
    model.weight.fill_(updates.start)
    batches = []
    for batch in prefetch_batches(
        get_batch, lambda stale_model, n: (n, int(stale_model.weight)), model, updates, ALIGNMENT
    ):
        batches.append(batch)
        model.weight += 1
    return batches


def test_batches_are_ordered_and_mined_with_recent_weights_since_the_last_checkpoint():
    assert collect_batches(range(40)) == [
        (n, max(n - MAX_STALENESS, n - n % ALIGNMENT)) for n in range(40)
    ]


def test_resuming_from_a_checkpoint_gives_the_same_batches():
    assert collect_batches(range(2 * ALIGNMENT, 40)) == collect_batches(range(40))[2 * ALIGNMENT :]


def test_a_sampling_error_is_raised_and_leaves_no_thread_behind():
    before = threading.active_count(), torch.get_num_threads()
    with pytest.raises(ZeroDivisionError):
        collect_batches(range(40), lambda n: 1 // (n - 9))
    assert (threading.active_count(), torch.get_num_threads()) == before
