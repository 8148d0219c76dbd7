"""Loads tokenizers, and compares a target's vocabulary with a drafter's."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers

from autodeploy.core import disk_cache
from autodeploy.core.errors import CheckpointError, summary

_SETTINGS = ("config.json", "tokenizer_config.json")
_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model", "tokenizer_config.json")


def load_tokenizer(folder: Path, *, trust_remote_code: bool) -> Any:
    """Loads the folder's tokenizer; `None` if it has none."""
    if not any((folder / name).exists() for name in _FILES):
        return None
    try:
        # Choosing the class takes a second of imports, so the choice is cached on disk.
        settings = [(folder / name).read_text("utf-8") for name in _SETTINGS if (folder / name).exists()]
        key = ["tokenizer class", str(folder), settings, trust_remote_code]
        if chosen := disk_cache.read(key):
            return getattr(transformers, chosen.decode()).from_pretrained(folder)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        if getattr(transformers, type(tokenizer).__name__, None) is type(tokenizer):
            disk_cache.write(key, type(tokenizer).__name__.encode())
        return tokenizer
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
