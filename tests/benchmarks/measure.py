"""Runs a command, and prints its wall time and the peak memory of all its processes together.

python tests/benchmarks/measure.py securet2i demo
"""

import sys
import threading
import time
from contextlib import suppress
from typing import NamedTuple

import psutil

SAMPLE_SECONDS = 2
MAX_POLLING_FRACTION = 0.01
"""Of the time. Reading the memory of many large processes would otherwise slow them."""


class Measured(NamedTuple):
    seconds: float
    peak_gb: float
    exit_code: int


def get_memory_bytes(root):
    """Proportional set size, so that pages which processes share count once."""
    total = 0
    with suppress(psutil.Error):
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.Error):
                total += process.memory_full_info().pss
    return total


def measure(arguments, **options):
    started, ended, sizes = time.monotonic(), threading.Event(), [0]
    command = psutil.Popen(list(map(str, arguments)), **options)

    def poll_memory():
        while not ended.wait(SAMPLE_SECONDS):
            before = time.thread_time()
            sizes.append(get_memory_bytes(command))
            ended.wait((time.thread_time() - before) / MAX_POLLING_FRACTION)

    threading.Thread(target=poll_memory, daemon=True).start()
    command.communicate()
    ended.set()
    return Measured(time.monotonic() - started, max(sizes) / 1e9, command.returncode)


if __name__ == "__main__":
    result = measure(sys.argv[1:])
    print(f"{result.seconds:.0f} s, peak {result.peak_gb:.1f} GB")
    sys.exit(result.exit_code)
