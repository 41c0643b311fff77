"""Files and directories, on a local disk or in remote storage such as `s3://`.

Paths are literal, never glob patterns. With `private=True`, a local file or directory is
accessible to its owner only; otherwise its mode follows the umask.
"""

import hashlib
import json
import os
import secrets
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from typing import Any

import platformdirs
from upath import UPath

from securet2i_core.utils.errors import UserError
from securet2i_core.utils.redaction import redact

FORMAT_VERSION = 4
"""Version of the stored JSON records. All earlier versions are readable."""
PRIVATE_FILE_MODE = 0o600
PRIVATE_DIRECTORY_MODE = 0o700
INCOMPLETE_MARKER = ".incomplete"
"""Exists in a remote directory from the start of an upload to its end."""


def is_local(path: UPath) -> bool:
    return path.protocol in ("", "file", "local")


def resolve_path(name: str) -> UPath:
    """Return the absolute path or URL for `name`. `..` is resolved as the OS resolves it."""
    if not name or "\0" in name:
        raise UserError(f"{name!r} is not a valid path")
    try:
        path = UPath(os.path.expanduser(name))
        if not is_local(path):
            # Other nodes write to remote storage, so directory listings must not be cached.
            path = UPath(name, use_listings_cache=False)
            _ = path.fs  # Imports the protocol's driver, which may be missing.
            return path
        absolute_path, real_path = os.path.abspath(path.path), os.path.realpath(path.path)
    except (ValueError, ImportError, TypeError) as error:
        raise UserError(f"{name}: {error}") from None
    return UPath(absolute_path if os.path.realpath(absolute_path) == real_path else real_path)


def get_candidate_paths(file: UPath, name: str) -> list[UPath]:
    """Resolve `name`, read from `file`, against that file's directory and the working directory."""
    path = resolve_path(name)
    if not is_local(path) or os.path.isabs(os.path.expanduser(name)) or "://" in name:
        return [path]
    return [resolve_path(str(file.parent / name)), path]


def resolve_relative_path(file: UPath, name: str) -> UPath:
    """Return the candidate path that exists, or else the last. Two different ones are an error."""
    candidates = get_candidate_paths(file, name)
    if len(candidates) == 1 or not candidates[0].exists():
        return candidates[-1]
    first, second = candidates
    if second.exists() and get_file_identity(first) != get_file_identity(second):
        raise UserError(f"{file}: {name} could be {first} or {second}; give the absolute path")
    return first


def format_path(path: UPath) -> str:
    """Return `path` as text to store or show: a URL loses its credentials."""
    return str(path) if is_local(path) else redact(str(path))


def get_file_identity(path: UPath) -> tuple[Any, ...]:
    """Return a value that is equal for all paths to one existing file, links included."""
    if is_local(path):
        status = os.stat(path.path)
        return status.st_dev, status.st_ino
    return type(path.fs), os.path.normpath(path.path)


def get_cache_directory() -> UPath:
    return resolve_path(
        os.environ.get("SECURET2I_CACHE") or platformdirs.user_cache_dir("securet2i")
    )


@cache
def get_package_version() -> str:
    return metadata.version("securet2i")


def compute_cache_key(*parts: Any) -> str:
    """Hash `parts` (content hashes and settings, never paths) with the package version."""
    text = json.dumps(
        [get_package_version(), *parts], sort_keys=True, default=lambda model: model.model_dump()
    )
    return hashlib.sha256(text.encode()).hexdigest()[:20]


@contextmanager
def translate_storage_errors(path: UPath, action: str = "read") -> Iterator[None]:
    """Turn the block's storage failures into `UserError`: "`path`: cannot be `action`"."""
    # Remote drivers have their own exception types, as for missing credentials.
    error_type = OSError if is_local(path) else Exception
    try:
        yield
    except UserError:
        raise
    except error_type as error:
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise UserError(f"{path}: cannot be {action}: {reason}") from None


def require_regular_file(path: UPath) -> None:
    """Raise `UserError` unless `path` is a regular file. Opening a FIFO would block."""
    if path.is_file():
        return
    if path.is_dir():
        raise UserError(f"{path}: expected a file, got a directory")
    if path.exists():
        raise UserError(f"{path}: not a regular file (a FIFO, socket or device)")
    if is_local(path) and path.is_symlink():
        raise UserError(f"{path}: broken symbolic link to {os.readlink(path.path)}")
    raise UserError(f"{path}: no such file")


def read_bytes(path: UPath, max_bytes: int | None = None) -> bytes:
    """Return the content of a regular file of at most `max_bytes`."""
    with translate_storage_errors(path):
        require_regular_file(path)
        if max_bytes is not None and (path.fs.size(path.path) or 0) > max_bytes:
            raise UserError(f"{path}: larger than the limit of {max_bytes // 2**20} MiB")
        return path.read_bytes()


def read_text(path: UPath, max_bytes: int) -> str:
    """Return the content of a UTF-8 file of at most `max_bytes`."""
    with suppress(UnicodeDecodeError):
        if "\0" not in (text := read_bytes(path, max_bytes).decode("utf-8-sig")):
            return text
    raise UserError(f"{path}: not UTF-8 text; save it as UTF-8")


def write_file(path: UPath, content: bytes | str, private: bool = False) -> None:
    """Write `content` atomically: readers see the old file or the new one."""
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    path.parent.mkdir(parents=True, exist_ok=True)
    if not is_local(path):
        path.write_bytes(data)
        return
    temporary_file = Path(path.parent.path, f".partial-{secrets.token_hex(8)}")
    opener = partial(os.open, mode=PRIVATE_FILE_MODE if private else 0o666)
    try:
        with open(temporary_file, "xb", opener=opener) as file:
            file.write(data)
        os.replace(temporary_file, path.path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        temporary_file.unlink(missing_ok=True)


def write_record(path: UPath, record: dict[str, Any], private: bool = False) -> None:
    """Write `record` as JSON, with the current `format_version`."""
    text = json.dumps({"format_version": FORMAT_VERSION, **record}, indent=1) + "\n"
    write_file(path, text, private)


def read_record(path: UPath, required_keys: tuple[str, ...] = ()) -> dict[str, Any]:
    """Return a JSON record without its `format_version`, or raise `UserError`."""
    try:
        record = json.loads(read_bytes(path))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}: damaged: not valid JSON ({error})") from None
    if not isinstance(record, dict):
        raise UserError(f"{path}: damaged: expected a JSON object, got {record!r:.80}")
    if "format_version" not in record:
        raise UserError(f"{path}: damaged: the key format_version is missing")
    version = record.pop("format_version")
    if type(version) is not int or version < 1:
        raise UserError(
            f"{path}: damaged: format_version must be a positive integer, got {version!r:.80}"
        )
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path}: has format version {version}, but this release reads up to "
            f"{FORMAT_VERSION}; upgrade securet2i"
        )
    if missing_keys := [key for key in required_keys if key not in record]:
        raise UserError(f"{path}: damaged: the key {missing_keys[0]} is missing")
    return record


def create_private_directory(directory: UPath) -> None:
    """Create `directory` if it is missing, and restrict it to its owner."""
    directory.mkdir(parents=True, exist_ok=True)
    if is_local(directory):
        _set_mode(Path(directory.path), PRIVATE_DIRECTORY_MODE)


@contextmanager
def atomic_directory(
    target: UPath, unless: Callable[[], bool] = lambda: False, private: bool = False
) -> Iterator[Path]:
    """Yield an empty local directory that replaces `target` when the block succeeds.

    If `unless()` is true by then, as when another process has written the same cache entry,
    `target` is left unchanged. Test for the result with `is_complete`.
    """
    with _create_staging_directory(target) as directory:
        yield directory
        if unless():
            return
        if is_local(target):
            _set_permissions(directory, private)
            if os.path.lexists(target.path):
                os.rename(target.path, directory.with_name("replaced"))
            directory.rename(target.path)
        else:
            _upload_directory(directory, target)


@contextmanager
def atomic_file(target: UPath, private: bool = False) -> Iterator[Path]:
    """Yield a local path to write to, which replaces `target` when the block succeeds."""
    with _create_staging_directory(target) as directory:
        yield (file := directory / target.name)
        if is_local(target):
            _set_permissions(directory, private)
            file.replace(target.path)
        else:
            target.fs.put_file(str(file), target.path)


def is_complete(directory: UPath) -> bool:
    """Return whether `atomic_directory` has finished writing `directory`."""
    return directory.exists() and not (directory / INCOMPLETE_MARKER).exists()


@contextmanager
def temporary_directory() -> Iterator[Path]:
    """Yield a private local directory that is deleted when the block ends."""
    with tempfile.TemporaryDirectory(prefix="securet2i-") as directory:
        yield Path(directory)


def fetch_directory(directory: UPath) -> Path:
    """Return `directory` as a local path. A remote one is downloaded once for each process."""
    if is_local(directory):
        return Path(directory.path)
    if (directory / INCOMPLETE_MARKER).exists():
        raise UserError(f"{directory}: incomplete, since its upload was interrupted or is running")
    names = _list_remote_files(directory)
    key = compute_cache_key(str(directory), [[name, directory.fs.ukey(name)] for name in names])
    local_directory = Path(_get_download_directory().name, key)
    if not local_directory.exists():
        with atomic_directory(UPath(local_directory), local_directory.exists) as staging_directory:
            for name in names:
                file = staging_directory / os.path.relpath(name, directory.path)
                file.parent.mkdir(parents=True, exist_ok=True)
                directory.fs.get_file(name, str(file))
    return local_directory


def copy_directory(source: UPath, target: UPath, private: bool = False) -> None:
    """Replace `target` with a copy of `source`."""
    with atomic_directory(target, private=private) as directory:
        shutil.copytree(
            fetch_directory(source), directory, copy_function=shutil.copyfile, dirs_exist_ok=True
        )


def remove_path(path: UPath) -> None:
    """Delete a file or a directory tree, if it exists. Symbolic links are not followed."""
    if not is_local(path):
        # `fs.rm` would expand `*`, `?` and `[` in the path.
        for name in [path.path] if path.is_file() else _list_remote_files(path):
            path.fs.rm_file(name)
    elif path.is_dir() and not path.is_symlink():
        shutil.rmtree(path.path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def _create_staging_directory(target: UPath) -> Iterator[Path]:
    """Yield an empty directory inside a private one, on `target`'s file system if it is local."""
    target.parent.mkdir(parents=True, exist_ok=True)
    parent = target.parent.path if is_local(target) else None
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=parent) as temporary_parent:
        directory = Path(temporary_parent, "staged")
        directory.mkdir()
        yield directory


def _set_permissions(directory: Path, private: bool) -> None:
    """Set the modes of a staged tree. safetensors creates its files as 0600 under any umask."""
    # Reading the umask means setting it, which races with other threads; a new directory shows it.
    reference = directory.with_name("reference")
    reference.mkdir(PRIVATE_DIRECTORY_MODE if private else 0o777)
    mode = stat.S_IMODE(reference.stat().st_mode)
    for path in [directory, *directory.rglob("*")]:
        if not path.is_symlink():
            _set_mode(path, mode if path.is_dir() else mode & 0o666)


def _set_mode(path: Path, mode: int) -> None:
    with suppress(PermissionError):  # FAT and SMB mounts have fixed modes.
        path.chmod(mode)


def _upload_directory(directory: Path, target: UPath) -> None:
    """Upload under `INCOMPLETE_MARKER`, since object stores cannot rename a directory."""
    marker = target / INCOMPLETE_MARKER
    write_file(marker, "")
    for name in _list_remote_files(target):
        if name != marker.path:
            target.fs.rm_file(name)
    files = [file for file in directory.rglob("*") if file.is_file()]
    # Top-level JSON records go last, so a reader that finds one finds every other file too.
    for file in sorted(files, key=lambda file: file.parent == directory and file.suffix == ".json"):
        target.fs.put_file(str(file), (target / file.relative_to(directory).as_posix()).path)
    remove_path(marker)


def _list_remote_files(directory: UPath) -> list[str]:
    prefix = directory.path.rstrip("/") + "/"
    names = directory.fs.find(directory.path)
    return sorted(name for name in names if name.startswith(prefix) and not name.endswith("/"))


@cache
def _get_download_directory() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="securet2i-")
