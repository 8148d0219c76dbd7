"""Reads the prompts in a CSV or TSV file, as spreadsheets save them."""

import contextlib
import csv
import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

PROMPT_COLUMNS = "prompt", "question", "text"
_DELIMITERS = {".csv": ",;\t", ".tsv": "\t", ".tab": "\t"}
_NO_DELIMITER = "\x1f"
_MAX_TITLE_ROWS = 10
_STATED_DELIMITER = re.compile(r'"?sep=(.)"?(\r\n|\r|\n)', re.IGNORECASE)  # Excel reads such a first line.


class _Header(NamedTuple):
    cells: list[str]
    line: int


def _header(text: str, delimiter: str) -> _Header:
    """The first row that is not blank, unless that is a title above one that names a column of prompts."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    stripped = ([cell.strip() for cell in row] for row in reader)
    top = []
    with contextlib.suppress(csv.Error):
        for cells in itertools.islice(filter(any, stripped), _MAX_TITLE_ROWS + 2):
            top.append(_Header(cells, reader.line_num))
    for row, below in itertools.pairwise(top):
        if _prompt_columns(row.cells) and len(row.cells) == len(below.cells):
            return row
        is_title = not _prompt_columns(row.cells) and len([cell for cell in row.cells if cell]) == 1
        if not is_title:
            break
    return top[0] if top else _Header([], 0)


def _prompt_columns(header: list[str]) -> list[int]:
    return [index for index, name in enumerate(header) if name.lower() in PROMPT_COLUMNS]


def is_table(path: Path, text: str) -> bool:
    """A spreadsheet's "text" file is one too, which its header shows."""
    header = _header(text[:4096], "\t").cells
    return path.suffix.lower() in _DELIMITERS or (len(header) > 1 and bool(_prompt_columns(header)))


def _rows(text: str, delimiter: str, path: Path, skipped_lines: int) -> list[tuple[int, list[str]]]:
    """The rows that are not blank, each with its first line's number."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True)
    rows = []
    line = 1 + skipped_lines
    limit = csv.field_size_limit(max(len(text), csv.field_size_limit()))
    try:
        for row in reader:
            if any(cell.strip() for cell in row):
                rows.append((line, row))
            line = reader.line_num + 1 + skipped_lines
    except csv.Error as error:
        advice = "A cell that starts with a quote must end with one, and double those inside it"
        raise ValueError(f"{path}, line {line}: the table is malformed ({error}). {advice}") from error
    finally:
        csv.field_size_limit(limit)
    return rows


def read_table(path: Path, text: str) -> Iterator[tuple[int, str | ValueError]]:
    """Each row's line number, and its prompt or what is wrong with it."""
    delimiters = _DELIMITERS.get(path.suffix.lower(), "\t")
    if stated := _STATED_DELIMITER.match(text):
        delimiters = stated[1]
        text = text[stated.end() :]
    headers = {delimiter: _header(text, delimiter) for delimiter in delimiters}
    delimiter = max(headers, key=lambda own: (bool(_prompt_columns(headers[own].cells)), len(headers[own].cells)))
    header, last_header_line = headers[delimiter]
    # In a table of one column, a comma is part of the prompt, whether or not that was quoted.
    rows = _rows(text, delimiter if len(header) > 1 else _NO_DELIMITER, path, skipped_lines=bool(stated))
    columns = _prompt_columns(header)
    is_bare_list = not columns and len(header) == 1 and len(header[0].split()) > 1
    if rows and len(columns) != 1 and not is_bare_list:
        choices = ", ".join(f"{header[index]!r:.40}" for index in (columns or range(len(header)))[:20])
        raise ValueError(
            f"{path}: the prompts could be in any of the columns {choices}. "
            f"In the first row, give exactly one column one of the names {', '.join(PROMPT_COLUMNS)}"
        )
    column = 0 if is_bare_list or not rows else columns[0]
    if not is_bare_list:
        rows = [(line, row) for line, row in rows if line > last_header_line + bool(stated)]
    for line, row in rows:
        if any(cell.strip() for cell in row[len(header) :]):
            problem = f"it has {len(row)} cells, and the header {len(header)}. Quote a cell that holds {delimiter!r}"
            yield line, ValueError(f"{path}, line {line}: {problem}")
        else:
            yield line, re.sub(r"\r\n?", "\n", "".join(row[column : column + 1]).lstrip("\ufeff").strip())
