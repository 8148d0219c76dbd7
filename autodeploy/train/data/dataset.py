"""Tokenizes the user's prompts and conversations. All are validated before any work begins."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from autodeploy.core.progress import logger
from autodeploy.core.prompts import PromptEncoder
from autodeploy.core.record_files import Record, read_records
from autodeploy.train.config import TrainConfig
from autodeploy.train.target.teacher import Teacher

_SHAREGPT_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model", "function_call"), "assistant"),
    "observation": "tool",
}
_ROLES = ("system", "developer", "user", "assistant", "tool")


class Row(NamedTuple):
    """A tokenized prompt or conversation."""

    ids: np.ndarray
    answer_start: int  # Where the last answer begins. `len(ids)` if the target is to generate it.

    @property
    def is_prompt(self) -> bool:
        return self.answer_start == len(self.ids)


def _message(turn: Any, number: int) -> dict[str, Any]:
    if not isinstance(turn, Mapping):
        raise ValueError(f"message {number} must be an object with role and content, or from and value")
    message = dict(turn) if "role" in turn else {"role": turn.get("from"), "content": turn.get("value")}
    role = _SHAREGPT_ROLES.get(str(message["role"]), message["role"])
    content = message.get("content")
    if role not in _ROLES:
        raise ValueError(f"message {number} has the role {role!r:.40}, which is none of {', '.join(_ROLES)}")
    is_blank = not (content.strip() if isinstance(content, str) else content)
    if is_blank and role in ("user", "assistant") and not message.get("tool_calls"):
        raise ValueError(f"message {number} is empty")
    return message | {"role": role}


def _tools(given: Any) -> dict[str, Any]:
    """The `tools` option for the chat template. ShareGPT files hold it as a JSON string."""
    with contextlib.suppress(ValueError, RecursionError):
        given = json.loads(given) if isinstance(given, str) else given
    if given and not isinstance(given, list):
        raise ValueError("tools must be a list, or one as JSON")
    return {"tools": given} if given else {}


def _conversation(turns: Any, fields: Mapping[str, Any], encoder: PromptEncoder) -> tuple[list[int], int]:
    if not isinstance(turns, list | tuple) or not turns:
        raise ValueError("a conversation must be a list of at least one message")
    messages = [_message(turn, number) for number, turn in enumerate(turns, 1)]
    if fields.get("system") and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": fields["system"]})
    options = _tools(fields.get("tools"))
    is_finished = messages[-1]["role"] == "assistant"
    ids = encoder.encode_chat(messages, add_generation_prompt=not is_finished, **options).token_ids
    if not is_finished:
        return ids, len(ids)
    if len(messages) < 2 or len(ids) < 2:
        raise ValueError("the conversation has an answer, but nothing that it answers")
    asked = encoder.encode_chat(messages[:-1], add_generation_prompt=True, **options).token_ids
    return ids, min(len(asked), len(ids) - 1)


def _row(record: Record, teacher: Teacher, encoder: PromptEncoder) -> Row:
    value = record.value()
    fields: Mapping[str, Any] = {}
    if isinstance(value, list | tuple):
        fields = {"messages": value}
    elif isinstance(value, Mapping):
        fields = value
    key = next((key for key in ("messages", "conversations", "conversation") if key in fields), None)
    try:
        prompt = "" if key else record.prompt()
    except ValueError as error:
        raise ValueError(f"{error}. A conversation goes under messages or conversations") from error
    try:
        if teacher.has_chat_template:
            turns = fields[key] if key else [{"role": "user", "content": prompt}]
            ids, answer_start = _conversation(turns, fields, encoder)
        elif key:
            raise ValueError(f"this is a conversation, and {teacher.target.name} has no chat template: give plain text")
        else:
            ids = encoder.encode(prompt).token_ids
            answer_start = len(ids)
    except ValueError as error:
        raise ValueError(f"{record.place}: {error}") from error
    return Row(np.array(ids, dtype=np.int32), answer_start)


def _records(prompts: Any) -> Iterable[Record]:
    if isinstance(prompts, str | os.PathLike):
        return read_records(Path(prompts).expanduser())
    if isinstance(prompts, bytes | Mapping) or not isinstance(prompts, Iterable):
        raise ValueError(f"prompts must be a file's path or a list of rows; got {type(prompts).__name__}")
    return (Record(f"prompts[{index}]", item) for index, item in enumerate(prompts))


def read_rows(config: TrainConfig, teacher: Teacher) -> list[Row]:
    if config.prompts is None:
        return []
    if teacher.tokenizer is None:
        raise ValueError(f"{teacher.target.name} has no tokenizer, so it cannot read prompts")
    encoder = PromptEncoder(teacher.tokenizer, teacher.target.vocab_size, teacher.max_seq_len)
    rows = []
    for record in tqdm(_records(config.prompts), "Reading rows", delay=2, disable=None if config.progress else True):
        try:
            rows.append(_row(record, teacher, encoder))
        except ValueError as error:
            if not config.skip_bad_rows:
                raise ValueError(f"{error}. To leave such rows out, set skip_bad_rows") from error
            logger.warning("Skipping %s", error)
    if len(rows) < (1 if config.synthetic_fraction else 2):
        source = config.prompts if isinstance(config.prompts, str | os.PathLike) else "prompts"
        raise ValueError(f"{source} holds {len(rows)} usable rows, and training needs two: one is held out")
    return rows


def fingerprint(rows: Sequence[Row]) -> str:
    digest = hashlib.sha256()
    for row in rows:
        digest.update(f"{len(row.ids)} {row.answer_start}".encode() + row.ids.astype("<i4").tobytes())
    return digest.hexdigest()
