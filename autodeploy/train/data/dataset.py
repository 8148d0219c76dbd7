"""Tokenizes the user's prompts and conversations. All are validated before any work begins."""

import hashlib
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from autodeploy.base.log import logger
from autodeploy.text.prompt_rows import PromptRow, chat_arguments, row_of, warn_of_unused
from autodeploy.text.prompts import PromptEncoder
from autodeploy.text.record_files import Record, read_records
from autodeploy.train.config import TrainConfig
from autodeploy.train.target.teacher import Teacher

_OPTIONS = "tools", "reasoning_effort", "chat_template_kwargs"


class Row(NamedTuple):
    """A tokenized prompt or conversation."""

    ids: np.ndarray
    answer_start: int  # Where the last answer begins. `len(ids)` if the target is to generate it.

    @property
    def is_prompt(self) -> bool:
        return self.answer_start == len(self.ids)


def _conversation(given: PromptRow, encoder: PromptEncoder) -> tuple[list[int], int]:
    messages = given.messages
    options = chat_arguments({name: value for name, value in given.options.items() if name in _OPTIONS})
    is_finished = messages[-1]["role"] == "assistant"
    ids = encoder.encode_chat(messages, add_generation_prompt=not is_finished, **options).token_ids
    if not is_finished:
        return ids, len(ids)
    if len(messages) < 2 or len(ids) < 2:
        raise ValueError("the conversation has an answer, but nothing that it answers")
    asked = encoder.encode_chat(messages[:-1], add_generation_prompt=True, **options).token_ids
    return ids, min(len(asked), len(ids) - 1)


def _row(given: PromptRow, teacher: Teacher) -> Row:
    with given.naming_its_place():
        if teacher.has_chat_template:
            ids, answer_start = _conversation(given, teacher.encoder)
        elif given.chat_fields:
            fields = " and ".join(given.chat_fields)
            raise ValueError(f"this row has {fields}, and {teacher.target.name} has no chat template: give plain text")
        else:
            ids = teacher.encoder.encode(given.prompt).token_ids
            answer_start = len(ids)
    return Row(np.array(ids, dtype=np.int32), answer_start)


def _not_for_training(given: PromptRow) -> list[str]:
    return [*given.ids, *given.sampling, *(name for name in given.options if name not in _OPTIONS)]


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
    rows = []
    read = []
    for record in tqdm(_records(config.prompts), "Reading rows", delay=2, disable=None if config.progress else True):
        try:
            given = row_of(record, prefers_conversation=True)
            rows.append(_row(given, teacher))
            read.append(given)
        except ValueError as error:
            if not config.skip_bad_rows:
                raise ValueError(f"{error}. To leave such rows out, set skip_bad_rows") from error
            logger.warning("Skipping %s", error)
    warn_of_unused(read, _not_for_training)
    if len(rows) < (1 if config.synthetic_fraction else 2):
        source = config.prompts if isinstance(config.prompts, str | os.PathLike) else "prompts"
        raise ValueError(f"{source} holds {len(rows)} usable rows, and training needs two: one is held out")
    return rows


def fingerprint(rows: Sequence[Row]) -> str:
    digest = hashlib.sha256()
    for row in rows:
        digest.update(f"{len(row.ids)} {row.answer_start}".encode() + row.ids.astype("<i4").tobytes())
    return digest.hexdigest()
