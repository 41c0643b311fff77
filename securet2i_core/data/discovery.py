"""Expansion of image sources (files, directories and list files) into image paths."""

import os
import re
import unicodedata
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from urllib.parse import unquote

from upath import UPath

from securet2i_core.data.image_io import is_image_file
from securet2i_core.data.list_files import (
    FILE_SUFFIX_PATTERN,
    LIST_SUFFIXES,
    ListRow,
    read_list_rows,
)
from securet2i_core.utils.errors import UserError
from securet2i_core.utils.progress import print_message
from securet2i_core.utils.storage import (
    format_path,
    get_candidate_paths,
    get_file_identity,
    is_local,
    require_regular_file,
    resolve_path,
    resolve_relative_path,
    translate_storage_errors,
)

MAX_FILES = 100_000
MAX_REPORTED_NAMES = 8
METADATA_DIRECTORIES = {
    *(".git", ".hg", ".svn", ".dvc", ".ipynb_checkpoints", "__pycache__", "__macosx", "@eadir"),
    *(".appledouble", ".thumbnails", ".spotlight-v100", ".fseventsd"),
}
METADATA_FILE_PATTERN = re.compile(
    r"""
    .*\.(txt|md|rst|caption|csv|tsv|jsonl?|ya?ml|toml|ini|xml|log|md5|sha256|xmp|aae|pp3|dop)
    | readme | licen[cs]e | copying | notice | (md5|sha\d+)sums
    | (eh)?thumbs\.db | icon\r | .*:zone\.identifier | \._.* | \.[^.]+
    """,
    re.IGNORECASE | re.VERBOSE | re.DOTALL,
)
"""Files that are skipped in a directory, unless their content is an image. Any other file that
cannot be decoded is an error, since it may hold a picture that would stay unprotected."""


@dataclass(frozen=True)
class ListEntry:
    path: UPath
    id: str | None = None
    """The value in the `id` column of a CSV list."""


def list_entries(sources: Iterable[str], known_paths: Container[str] = ()) -> list[ListEntry]:
    """Return each image that `sources` name once, in a stable order.

    A source is an image, a directory (searched recursively), or a `.txt`, `.csv` or `.tsv` list
    of images and directories. The counts of skipped files and comment lines are printed.
    A path in `known_paths` is returned even if its file no longer exists.
    """
    entries: dict[UPath, ListEntry] = {}
    scanner = _SourceScanner(known_paths)
    for source in sources:
        for entry in scanner.scan_source(source):
            previous = entries.setdefault(entry.path, entry)
            if previous.id is None:
                entries[entry.path] = entry
            elif entry.id not in (None, previous.id):
                raise UserError(
                    f"{source}: {entry.path} has two ids, {previous.id!r} and {entry.id!r}"
                )
            if len(entries) > MAX_FILES:
                raise UserError(f"{source}: more than the limit of {MAX_FILES:,} files")
    scanner.report_skipped_paths()
    return list(entries.values())


def list_images(sources: Iterable[str], known_paths: Container[str] = ()) -> list[UPath]:
    """Return the paths of `list_entries`."""
    return [entry.path for entry in list_entries(sources, known_paths)]


class _SourceScanner:
    """Expands sources, scanning each directory once and recording the skipped paths."""

    def __init__(self, known_paths: Container[str]) -> None:
        self.known_paths = known_paths
        self.skipped_paths: dict[UPath, None] = {}
        self.files_by_path: dict[UPath, list[UPath]] = {}

    def scan_source(self, source: str) -> Iterator[ListEntry]:
        path = resolve_path(source)
        with translate_storage_errors(path):
            if not path.exists() and format_path(path) not in self.known_paths:
                raise UserError(f"{path}: no such file or directory{_get_hint(source, path)}")
            if _is_list_file(path):
                yield from self._scan_list(path)
            else:
                yield from map(ListEntry, self._list_files(path))

    def report_skipped_paths(self) -> None:
        if self.skipped_paths:
            names = [path.suffix or path.name for path in self.skipped_paths]
            print_message(
                f"Skipped {len(self.skipped_paths):,} metadata file(s): {_abbreviate(names)}"
            )

    def _scan_list(self, list_path: UPath) -> Iterator[ListEntry]:
        comment_lines: dict[int, None] = {}
        has_entries = False
        for row in read_list_rows(list_path):
            try:
                path = _resolve_row(list_path, row, self.known_paths)
                files = [] if path is None else self._list_files(path)
            except UserError as error:
                message = str(error).removeprefix(f"{list_path}: ")
                raise UserError(f"{list_path}, line {row.line_number}: {message}") from None
            if path is None:
                comment_lines[row.line_number] = None
            has_entries |= bool(files)
            yield from (ListEntry(file, row.id) for file in files)
        if not has_entries:
            raise UserError(f"{list_path}: holds no images")
        if comment_lines:
            print_message(
                f"{list_path}: skipped {len(comment_lines):,} comment line(s): "
                f"{_abbreviate(map(str, comment_lines))}"
            )

    def _list_files(self, path: UPath) -> list[UPath]:
        if format_path(path) in self.known_paths and not path.exists():
            return [path]
        if path not in self.files_by_path:
            files = []
            for file in self._walk(path, frozenset()):
                files.append(file)
                if len(files) > MAX_FILES:
                    raise UserError(f"{path}: more than the limit of {MAX_FILES:,} files")
            if not files:
                raise UserError(f"{path}: holds no images")
            self.files_by_path[path] = files
        return self.files_by_path[path]

    def _walk(self, path: UPath, ancestors: frozenset[tuple]) -> Iterator[UPath]:
        if not _is_directory(path):
            require_regular_file(path)
            yield path
            return
        # Symbolic links are followed, since skipping one would leave its images unprotected.
        if (identity := get_file_identity(path)) in ancestors:
            return
        with translate_storage_errors(path):
            children = sorted(path.iterdir(), key=str)
        for child in children:
            if _is_metadata(child):
                self.skipped_paths[child] = None
            else:
                yield from self._walk(child, ancestors | {identity})


def _abbreviate(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    return ", ".join(distinct[:MAX_REPORTED_NAMES]) + ", ..." * (len(distinct) > MAX_REPORTED_NAMES)


def _is_directory(path: UPath) -> bool:
    # fsspec would treat every link on an HTML page, such as a login page, as a directory entry.
    return path.protocol not in ("http", "https") and path.is_dir()


def _is_list_file(path: UPath) -> bool:
    return path.suffix.lower() in LIST_SUFFIXES and path.is_file() and not is_image_file(path)


def _is_metadata(path: UPath) -> bool:
    if path.name.lower() in METADATA_DIRECTORIES and path.is_dir():
        return True
    matches = METADATA_FILE_PATTERN.fullmatch(path.name) is not None
    return matches and path.is_file() and not is_image_file(path)


def _resolve_row(list_path: UPath, row: ListRow, known_paths: Container[str]) -> UPath | None:
    """Return the existing or known path that `row` names, or None for a comment or a title."""
    text = row.text.strip().lstrip("\ufeff")
    if row.is_preamble or text.startswith("#"):
        is_entry = _names_a_file(list_path, row.text, known_paths)
        if row.is_preamble and (is_entry or (text[:1] != "#" and FILE_SUFFIX_PATTERN.search(text))):
            raise UserError(f"{text} is above the header; move the header to the first line")
        if not is_entry:
            return None
    spellings = _get_spellings(row.text)
    for spelling in spellings:
        if (path := resolve_relative_path(list_path, spelling)).exists():
            if _is_list_file(path):
                raise UserError(f"{path} is a list; a list names only images and directories")
            return path
    for spelling in spellings:
        for path in get_candidate_paths(list_path, spelling):
            if format_path(path) in known_paths:
                return path
    path = resolve_relative_path(list_path, text or row.text)
    raise UserError(f"{text} does not exist{_get_hint(text, path)}")


def _names_a_file(list_path: UPath, text: str, known_paths: Container[str]) -> bool:
    """Test free text as a relative path, without resolving `..` or opening a URL in it."""
    paths = [
        directory / spelling.replace("://", ":")
        for directory in (list_path.parent, resolve_path("."))
        for spelling in _get_spellings(text)
    ]
    return any(path.exists() or format_path(path) in known_paths for path in paths)


def _get_spellings(text: str) -> list[str]:
    """Return `text`, then the paths that it stands for if it was pasted from another program."""
    stripped = text.strip().lstrip("\ufeff")
    is_quoted = len(stripped) > 2 and stripped[0] + stripped[-1] in ('""', "''", "\u201c\u201d")
    name = stripped[1:-1] if is_quoted else stripped
    spellings = [
        stripped if "://" in text else text,
        name,
        name.replace("\\", "/"),
        re.sub(r"\\(\W)", r"\1", name),
        unquote(name) if name.startswith("file://") else name,
        unicodedata.normalize("NFC", name),
        unicodedata.normalize("NFD", name),
    ]
    return [
        spelling
        for spelling in dict.fromkeys(spellings)
        if spelling and not (is_quoted and spelling == stripped and "://" in spelling)
    ]


def _get_hint(text: str, path: UPath) -> str:
    """Return the probable reason why `path`, written as `text`, does not exist."""
    if not is_local(path):
        return ""
    if path.is_symlink():
        return f"; it is a broken symbolic link to {os.readlink(path.path)}"
    if re.search(r"[*?]", text):
        return "; glob patterns are not expanded, so name the directory or each file"
    if "\\" in text:
        return "; it contains backslashes, so it may be a Windows path from another computer"
    if re.search(r"[,;\t]", text):
        return "; a list with several columns must be a .csv file with a `path` column"
    return ""
