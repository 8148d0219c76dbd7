"""Loads tokenizers, and compares a target's vocabulary with a drafter's."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers

from autodeploy.base import disk_cache
from autodeploy.base.errors import CheckpointError, summary
from autodeploy.base.opened_files import OpenedFiles
from autodeploy.factories.checkpoint import hub
from autodeploy.factories.checkpoint.model_files import TOKENIZER_FILES, describing_files


def has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in TOKENIZER_FILES)


def _class_key(folder: Path, trust_remote_code: bool) -> list[Any]:
    files = describing_files(folder, code=trust_remote_code)
    return ["tokenizer class", str(folder), disk_cache.file_identities(files), trust_remote_code]


def load_tokenizer(folder: Path, name: str, *, trust_remote_code: bool) -> Any:
    """Loads the tokenizer in `folder`, which the user called `name`; `None` if there is none."""
    with disk_cache.deferred_writes(), OpenedFiles(describing_files(folder, code=trust_remote_code)).reading():
        return _load(folder, name, trust_remote_code) if has_tokenizer(folder) else None


def _load(folder: Path, name: str, trust_remote_code: bool) -> Any:
    try:
        # Choosing the class takes a second of imports, and calls to the Hub, so the choice is cached on disk.
        if not (chosen := disk_cache.read(_class_key(folder, trust_remote_code))):
            auto = hub.from_pretrained(transformers.AutoTokenizer, folder, name, trust_remote_code=trust_remote_code)
            if getattr(transformers, type(auto).__name__, None) is not type(auto):
                return auto
            chosen = type(auto).__name__.encode()
            disk_cache.write(_class_key(folder, trust_remote_code), chosen)
        # By a Hub id, transformers would miss the additional chat templates in an offline cache.
        return getattr(transformers, chosen.decode()).from_pretrained(folder)
    except Exception as error:
        raise CheckpointError(f"the tokenizer in {folder} cannot be loaded: {summary(error)}") from error


def first_difference(target: Mapping[str, int], drafter: Mapping[str, int]) -> str | None:
    """Describes the lowest id that two vocabularies give to different tokens. Ids that only one has are ignored."""

    def spelled(token: str) -> str:
        return token.replace(" ", "\N{LOWER ONE EIGHTH BLOCK}")  # GGUF spells some of SentencePiece's spaces out.

    draft_tokens = {index: token for token, index in drafter.items()}
    differing = [
        (index, token)
        for token, index in target.items()
        if (other := draft_tokens.get(index, token)) != token and spelled(other) != spelled(token)
    ]
    if not differing:
        return None
    index, token = min(differing)
    draft_token = draft_tokens[index]
    return f"id {index} is {token!r} to the target and {draft_token!r} to the drafter ({len(differing)} ids differ)"
