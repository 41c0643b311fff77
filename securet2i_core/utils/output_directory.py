"""The output directory of a command: locking it, and resuming interrupted work."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

from filelock import FileLock, Timeout
from upath import UPath

from securet2i_core.utils import storage
from securet2i_core.utils.errors import UserError


class OutputDirectory:
    """A directory that one command fills. It is complete once `completion_file` exists."""

    def __init__(self, path: UPath, completion_file: str) -> None:
        self.path, self.completion_file = path, path / completion_file
        self.work_directory = path / ".work"
        """Private intermediate results, from which an interrupted command resumes."""

    def check_available(self) -> None:
        """Raise `UserError` unless the directory is missing, empty or resumable."""
        with storage.translate_storage_errors(self.path):
            is_resumable = self.work_directory.exists() and not self.completion_file.exists()
            if is_resumable or not self.path.exists():
                return
            if not self.path.is_dir() or any(self.path.iterdir()):
                raise UserError(
                    f"{self.path}: already exists and is not empty; choose another --out"
                )

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Hold the directory's lock, and delete `work_directory` if the block succeeds."""
        self.check_available()
        with storage.translate_storage_errors(self.path, "written"):
            storage.create_private_directory(self.work_directory)
            storage.write_file(self.work_directory / "claimed", "")
        with ExitStack() as stack:
            try:
                stack.enter_context(self._create_lock())
            except Timeout:
                raise UserError(f"{self.path}: another run is writing to it") from None
            yield
        storage.remove_path(self.work_directory)

    def _create_lock(self) -> AbstractContextManager:
        if not storage.is_local(self.path):
            return nullcontext()
        return FileLock((self.work_directory / "lock").path, blocking=False)
