"""Reads prompts from JSON Lines, JSON or plain text."""

import codecs
import json
import re
from pathlib import Path
from typing import Any

MAX_FILE_BYTES = 256 * 2**20
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_FIELDS = ("prompt", "question", "text", "turns")


class FilePrompt(str):
    """A prompt that knows its `place`, for errors that come later."""

    place: str

    @classmethod
    def at(cls, text: str, place: str) -> str:
        prompt = cls(text)
        prompt.place = place
        return prompt


def _text(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"{path} is larger than the {MAX_FILE_BYTES >> 20} MiB that a prompt file may be: split it")
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS.items() if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: not valid {error.encoding.upper()}. Save the file as UTF-8") from error
    if "\0" in text:
        raise ValueError(f"{path} is not text, or is UTF-16 without a byte order mark. Save it as UTF-8")
    return text.removesuffix("\x1a")  # The end-of-file mark that some Windows tools append.


def _prompt(record: Any, place: str) -> str:
    prompt = record
    if isinstance(record, dict):
        field = next((field for field in _FIELDS if field in record), None)
        prompt = record.get(field)
        if field == "turns" and isinstance(prompt, list) and prompt:
            prompt = prompt[0]
    if not isinstance(prompt, str):
        raise ValueError(f"{place}: expected a string, or an object with text under one of {', '.join(_FIELDS)}")
    if not prompt.strip():
        raise ValueError(f"{place}: the prompt is empty")
    return FilePrompt.at(prompt, place)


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


def read_prompts(path: Path) -> list[str]:
    """A file is JSON if its name says so or it starts like an object or is a list, and otherwise one prompt a line."""
    text = _text(path)
    # Not splitlines(), which would also break at the Unicode separators that a prompt may contain.
    # Joining two files leaves the second's byte order mark at the start of a line.
    numbered = enumerate((line.lstrip("\ufeff").rstrip() for line in re.split(r"\r\n|\r|\n", text)), 1)
    lines, suffix = [(number, line) for number, line in numbered if line], path.suffix.lower()
    first = lines[0][1].lstrip() if lines else ""
    looks_like_json = re.match(r'\s*(\[\s*)?\{\s*"', text) or (first.startswith("[") and _is_json(text))
    is_broken_document = suffix == ".json" and not _is_json(first)
    if not lines:
        prompts = []
    elif suffix not in (".json", ".jsonl", ".ndjson") and not looks_like_json:
        prompts = [FilePrompt.at(line, f"{path}, line {number}") for number, line in lines]
    elif first.startswith("[") or first == "{" or is_broken_document or (len(lines) > 1 and _is_json(text)):
        document = _parsed(text, path, 1)
        records = document if isinstance(document, list) else [document]
        prompts = [_prompt(record, f"{path}, item {number}") for number, record in enumerate(records, 1)]
    else:
        prompts = [_prompt(_parsed(line.lstrip(), path, number), f"{path}, line {number}") for number, line in lines]
    if not prompts:
        raise ValueError(f"{path} holds no prompts")
    return prompts
