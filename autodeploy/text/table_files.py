"""Reads the rows of a CSV or TSV file, as spreadsheets save them."""

import contextlib
import csv
import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from autodeploy.base.log import logger

PROMPT_COLUMNS = "prompt", "question", "text"
_DELIMITERS = {".csv": ",;\t", ".tsv": "\t", ".tab": "\t"}
_NO_DELIMITER = "\0"
_LINE_END = re.compile(r"\r\n|\r|\n")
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


def _is_filled(cell: str) -> bool:
    return bool(cell.strip())


def _field_names(header: list[str]) -> list[str]:
    """A column without a name, or with an earlier one's, is called by its number too."""
    names: dict[str, None] = {}
    for number, name in enumerate(("_".join(cell.lower().split()) for cell in header), 1):
        names[name if name and name not in names else f"{name} (column {number})".strip()] = None
    return list(names)


def _rows(text: str, delimiter: str, path: Path, skipped_lines: int, *, is_spaced: bool) -> list[tuple[int, list[str]]]:
    """The rows that are not blank, each with its first line's number."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    rows = []
    line = 1 + skipped_lines
    limit = csv.field_size_limit(max(len(text), csv.field_size_limit()))
    try:
        for row in reader:
            if any(map(_is_filled, row)):
                rows.append((line, row))
            line = reader.line_num + 1 + skipped_lines
    except csv.Error as error:
        advice = "A cell that starts with a quote must end with one, and double those inside it"
        raise ValueError(f"{path}, line {line}: the table is malformed ({error}). {advice}") from error
    finally:
        csv.field_size_limit(limit)
    return rows


def read_table(path: Path, text: str) -> Iterator[tuple[int, dict[str, str] | ValueError]]:
    """Each row's line number, and what is wrong with it, or else its prompt and its other cells that are filled."""
    delimiters = _DELIMITERS.get(path.suffix.lower(), "\t")
    if stated := _STATED_DELIMITER.match(text):
        delimiters = stated[1]
        text = text[stated.end() :]
    headers = {delimiter: _header(text, delimiter) for delimiter in delimiters}
    delimiter = max(headers, key=lambda mark: (bool(_prompt_columns(headers[mark].cells)), len(headers[mark].cells)))
    header, last_header_line = headers[delimiter]
    lines = _LINE_END.split(text, last_header_line)
    # Spaces after a delimiter belong to the cell, unless the header has them too, or they stand before a quoted cell.
    has_spaced_quote = re.search(f'{re.escape(delimiter)} +"[^"]', text) is not None
    is_spaced = len(header) > 1 and (f"{delimiter} " in lines[last_header_line - 1] or has_spaced_quote)
    # In a table of one column, a comma is part of the prompt, whether or not that was quoted.
    rows = _rows(text, delimiter if len(header) > 1 else _NO_DELIMITER, path, bool(stated), is_spaced=is_spaced)
    columns = _prompt_columns(header)
    is_bare_list = not columns and len(header) == 1 and len(header[0].split()) > 1
    if rows and len(columns) != 1 and not is_bare_list:
        choices = ", ".join(f"{header[index]!r:.40}" for index in (columns or range(len(header)))[:20])
        raise ValueError(
            f"{path}: the prompts could be in any of the columns {choices}. "
            f"In the first row, give exactly one column one of the names {', '.join(PROMPT_COLUMNS)}"
        )
    if not rows:
        return
    names = ["prompt"] if is_bare_list else _field_names(header)
    prompt_name = names[0 if is_bare_list else columns[0]]
    if not is_bare_list:
        *titles, _ = (row for row in rows if row[0] <= last_header_line + bool(stated))
        rows = rows[len(titles) + 1 :]
        for line, row in titles:
            logger.warning("%s, line %d: %.80a is above the header, and is skipped.", path, line, "".join(row))
    line_end = found[0] if (found := _LINE_END.search(text)) else "\n"
    for line, row in rows:
        if any(map(_is_filled, row[len(header) :])):
            problem = f"it has {len(row)} cells, and the header {len(header)}. Quote a cell that holds {delimiter!r}"
            yield line, ValueError(f"{path}, line {line}: {problem}")
        else:
            cells = [row[0].removeprefix("\ufeff"), *row[1:]]  # Joining two files leaves a byte order mark there.
            named = zip(names, (cell.replace(line_end, "\n") for cell in cells), strict=False)
            yield line, {prompt_name: ""} | {name: cell for name, cell in named if _is_filled(cell)}
