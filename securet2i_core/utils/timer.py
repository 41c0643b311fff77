"""Wall time, by phase."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class PhaseTimer:
    def __init__(self) -> None:
        self.start_time = time.monotonic()
        self.phases = dict.fromkeys(("prepare", "editor", "protect", "evaluate"), 0.0)

    @contextmanager
    def time_phase(self, phase: str) -> Iterator[None]:
        start_time = time.monotonic()
        yield
        self.phases[phase] += time.monotonic() - start_time

    def get_seconds(self) -> dict[str, float]:
        """Return the seconds of each phase, and a `total` that includes the time outside them."""
        seconds = self.phases | {"total": time.monotonic() - self.start_time}
        return {phase: round(value, 1) for phase, value in seconds.items()}
