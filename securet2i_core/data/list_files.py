"""Parsers for list files: plain text with one path a line, or CSV with a header."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass

from upath import UPath

from securet2i_core.utils.errors import UserError
from securet2i_core.utils.storage import read_text

MAX_LIST_BYTES = 50 * 2**20
TABLE_SUFFIXES = (".csv", ".tsv")
LIST_SUFFIXES = (".txt", *TABLE_SUFFIXES)
DELIMITERS = ",;\t|"
PATH_COLUMN_PATTERN = re.compile(r"(image|img|photo|file)(path|name|file|filename)?|url")
"""Names accepted for the path column of a table that has none called `path`."""
FILE_SUFFIX_PATTERN = re.compile(r"\.(jpe?g|png|gif|bmp|webp|avif|hei[cf]|tiff?)\b", re.IGNORECASE)
MAX_PREAMBLE_LINES = 20


@dataclass(frozen=True)
class ListRow:
    line_number: int
    text: str
    """The path as written, or a comment."""
    id: str | None = None
    is_preamble: bool = False
    """Whether `text` is a cell above a table's header, such as a title."""


@dataclass(frozen=True)
class _Header:
    line_number: int
    delimiter: str
    columns: list[str]
    has_padding: bool = False
    """Whether spaces follow the delimiters."""


def read_list_rows(path: UPath) -> Iterator[ListRow]:
    """Yield the rows of a list file that are not blank."""
    # `str.splitlines` would also split at characters that are valid in file names.
    lines = io.StringIO(read_text(path, MAX_LIST_BYTES), newline=None).readlines()
    if path.suffix.lower() in TABLE_SUFFIXES:
        return _parse_table(path, lines)
    return (
        ListRow(line_number, line.removesuffix("\n"))
        for line_number, line in enumerate(lines, start=1)
        if line.strip()
    )


def _parse_table(path: UPath, lines: list[str]) -> Iterator[ListRow]:
    header = _find_header(lines) or _Header(0, "\t" if path.suffix == ".tsv" else ",", ["path"])
    path_index = _get_path_index(path, header)
    id_index = header.columns.index("id") if "id" in header.columns else None
    for line_number, cells in _read_cells(path, lines, header):
        if line_number < header.line_number:
            yield from (
                ListRow(line_number, cell, is_preamble=True) for cell in cells if cell.strip()
            )
            continue
        cells += [""] * (len(header.columns) - len(cells))
        if list(map(_normalize_column, cells)) == header.columns:
            continue
        location = f"{path}, line {line_number}"
        if cells[0].lstrip().startswith("#") and not cells[path_index].strip():
            yield ListRow(line_number, cells[0])
        elif any(cell.strip() for cell in cells[len(header.columns) :]):
            raise UserError(
                f"{location}: more cells than the header has columns; the first line must name "
                "the columns, such as `path,id`, and a cell with a delimiter must be quoted"
            )
        elif not cells[path_index].strip():
            raise UserError(f"{location}: the `{header.columns[path_index]}` cell is empty")
        else:
            entry_id = None if id_index is None else cells[id_index].strip() or None
            yield ListRow(line_number, cells[path_index], entry_id)


def _read_cells(path: UPath, lines: list[str], header: _Header) -> Iterator[tuple[int, list[str]]]:
    # Without `strict`, an unclosed quote would silently absorb all later rows.
    stripped_lines = (line.rstrip(" \n") + "\n" for line in lines)
    reader = csv.reader(
        stripped_lines, delimiter=header.delimiter, skipinitialspace=header.has_padding, strict=True
    )
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield reader.line_num, cells
    except csv.Error as error:
        raise UserError(f"{path}, line {reader.line_num}: not valid CSV: {error}") from None


def _find_header(lines: list[str]) -> _Header | None:
    """Return the first line that, split at one of `DELIMITERS`, names a path column."""
    for line_number, line in enumerate(lines[:MAX_PREAMBLE_LINES], start=1):
        for delimiter in sorted(DELIMITERS, key=line.count, reverse=True):
            columns = [_normalize_column(cell) for cell in line.split(delimiter)]
            if _find_path_columns(columns) and not FILE_SUFFIX_PATTERN.search(line):
                return _Header(line_number, delimiter, columns, f"{delimiter} " in line)
    return None


def _normalize_column(cell: str) -> str:
    return re.sub(r"""[\s_"'\ufeff-]""", "", cell).lower()


def _find_path_columns(columns: list[str]) -> list[int]:
    return [index for index, name in enumerate(columns) if name == "path"] or [
        index for index, name in enumerate(columns) if PATH_COLUMN_PATTERN.fullmatch(name)
    ]


def _get_path_index(path: UPath, header: _Header) -> int:
    indices = _find_path_columns(header.columns)
    if len(indices) > 1 or header.columns.count("id") > 1:
        raise UserError(
            f"{path}, line {header.line_number}: expected one `path` column and at most one "
            f"`id` column, got {', '.join(header.columns)}"
        )
    return indices[0]
