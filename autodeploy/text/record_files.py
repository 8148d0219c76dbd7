"""Reads the records of a file of JSON Lines, JSON, CSV, TSV or plain text, each with its place there."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from autodeploy.base.json_structures import RepeatedKeyError, whole_object
from autodeploy.text.table_files import is_table, read_table

MAX_FILE_BYTES = 256 * 2**20
TEXT_FIELDS = "prompt", "question", "text", "turns"
_JSON_SUFFIXES = ".json", ".jsonl", ".ndjson"
_BETWEEN_ITEMS = re.compile(r"[\s,]*")


class Record(NamedTuple):
    place: str
    content: Any  # For a line that is malformed, the error.
    is_of_table: bool = False  # Then each field is text, whatever it stands for.

    def value(self) -> Any:
        if isinstance(self.content, ValueError):
            raise self.content
        return self.content

    def prompt(self) -> str:
        prompt = record = self.value()
        if isinstance(record, dict):
            field = next((field for field in TEXT_FIELDS if field in record), None)
            prompt = record.get(field)
            if field == "turns" and isinstance(prompt, list) and prompt:
                prompt = prompt[0]
        if not isinstance(prompt, str):
            fields = ", ".join(TEXT_FIELDS)
            raise ValueError(f"{self.place}: expected a string, or an object with text under one of {fields}")
        if not prompt.strip():
            raise ValueError(f"{self.place}: the prompt is empty")
        return prompt


def _text(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(
            f"{path} is larger than the {MAX_FILE_BYTES >> 20} MiB that a prompt file may be: use a part of it"
        )
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: not valid {error.encoding.upper()}. Save the file as UTF-8") from error
    if "\0" in text:
        raise ValueError(f"{path} is not text, or is UTF-16 without a byte order mark. Save it as UTF-8")
    return text.removesuffix("\x1a")  # The end-of-file mark that some Windows tools append.


def _parsed(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}, line {first_line + error.lineno - 1}: not valid JSON ({error.msg})") from error
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"{path}, line {first_line}: the JSON is nested too deeply, or a number is too long"
        ) from error


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _json_record(place: str, text: str) -> Record:
    """Of valid JSON."""
    try:
        return Record(place, json.loads(text, object_pairs_hook=whole_object))
    except RepeatedKeyError as error:
        return Record(place, ValueError(f"{place}: {error}"))


def _items(text: str, path: Path) -> Iterator[Record]:
    """The items of a JSON document. A list of messages is one."""
    document = _parsed(text, path, 1)
    is_list = isinstance(document, list) and not (document and all(map(_is_message, document)))
    decoder = json.JSONDecoder()
    at = len(text) - len(text.lstrip()) + is_list
    line = 1
    counted = 0
    for number in range(1, 1 + (len(document) if is_list else 1)):
        at = _BETWEEN_ITEMS.match(text, at).end()  # type: ignore[union-attr]
        line += text.count("\n", counted, at)
        counted = at
        _, at = decoder.raw_decode(text, at)
        yield _json_record(f"{path}, line {line}, item {number}", text[counted:at])


def _is_message(item: Any) -> bool:
    return isinstance(item, dict) and item.keys() >= {"role", "content"} and item.keys().isdisjoint(TEXT_FIELDS)


def _json_line(text: str, path: Path, number: int) -> Record:
    try:
        _parsed(text.strip(), path, number)
    except ValueError as error:
        return Record(f"{path}, line {number}", error)
    return _json_record(f"{path}, line {number}", text.strip())


def read_records(path: Path) -> Iterator[Record]:
    """A file is a table or JSON if its name or its start says so, and otherwise one text a line."""
    text = _text(path)
    suffix = path.suffix.lower()
    if suffix not in _JSON_SUFFIXES and is_table(path, text):
        return (Record(f"{path}, line {line}", cells, is_of_table=True) for line, cells in read_table(path, text))
    # Not splitlines(), which would also break at the Unicode separators that a prompt may contain.
    # Joining two files leaves the second's byte order mark at the start of a line.
    numbered = enumerate((line.removeprefix("\ufeff") for line in re.split(r"\r\n|\r|\n", text)), 1)
    lines = [(number, line) for number, line in numbered if line.strip()]
    if not lines:
        return iter(())
    first = lines[0][1].strip()
    looks_like_json = re.match(r'\s*(\[\s*)?\{\s*"', text) or (first.startswith("[") and _is_json(text))
    if suffix not in _JSON_SUFFIXES and not looks_like_json:
        return (Record(f"{path}, line {number}", line) for number, line in lines)
    if _is_json(first):
        is_document = len(lines) == 1 and first.startswith("[")
    elif first not in ("[", "{") and len(lines) > 1 and lines[1][1].startswith(("{", "[")) and _is_json(lines[1][1]):
        is_document = _is_json(text)  # Or else it is JSON Lines with a bad first line.
    else:
        is_document = suffix == ".json" or first.startswith("[") or first == "{" or _is_json(text)
    return _items(text, path) if is_document else (_json_line(line, path, number) for number, line in lines)
