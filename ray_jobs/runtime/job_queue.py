"""The actor that passes jobs from the driver to Ray Train's workers, and their reports back."""

import asyncio
from typing import Any, NamedTuple


class ProgressReport(NamedTuple):
    stage: str
    completed: int
    total: int
    loss: float | None
    """The mean loss since the previous report."""


class CompletionReport(NamedTuple):
    error: BaseException | None


class JobQueue:
    """Holds the current job list until it completes, so that a restarted worker receives it."""

    def __init__(self) -> None:
        self.sequence_number, self.job_list = 0, None
        self.changed = asyncio.Condition()
        self.reports: asyncio.Queue[ProgressReport | CompletionReport] = asyncio.Queue()

    async def put_jobs(self, job_list: Any) -> None:
        async with self.changed:
            self.sequence_number, self.job_list = self.sequence_number + 1, job_list
            self.changed.notify_all()

    async def get_jobs_after(self, sequence_number: int) -> tuple[int, Any]:
        """Wait for a job list newer than `sequence_number`, and return it with its number."""
        async with self.changed:
            await self.changed.wait_for(
                lambda: self.job_list is not None and self.sequence_number > sequence_number
            )
            return self.sequence_number, self.job_list

    async def put_report(self, report: ProgressReport | CompletionReport) -> None:
        if isinstance(report, CompletionReport):
            self.job_list = None
        self.reports.put_nowait(report)

    async def get_report(self) -> ProgressReport | CompletionReport:
        return await self.reports.get()
