"""Pairs the tokens of two tokenizers by the bytes that they stand for."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from autodeploy.text.token_text import TokenText


class SharedTokens(NamedTuple):
    draft_ids: torch.Tensor  # What the drafter is fed for each of the target's ids.
    target_ids: torch.Tensor  # The target's id for each of the drafter's, or -1. None occurs twice.


class _Token(NamedTuple):
    """A special token never equals the ordinary one that has its text."""

    spelling: bytes
    is_special: bool = False


def _tokens(text: TokenText, vocab_size: int) -> list[_Token]:
    """An id that only pads the embedding has no spelling."""
    return [_Token(text.bytes_of(index), index in text.special_ids) for index in range(vocab_size)]


def _ids(text: TokenText, tokens: list[_Token]) -> dict[_Token, int]:
    """Of the ids that spell the same, the one that the tokenizer would write: the first that is no fallback byte."""
    ids: dict[_Token, int] = {}
    for index in sorted(range(len(tokens)), key=text.is_fallback_byte):
        if tokens[index].spelling:
            ids.setdefault(tokens[index], index)
    return ids


def _stand_in(token: _Token, ids: Mapping[_Token, int]) -> int:
    """The drafter's longest token that ends as this one does, since what follows depends most on that end.

    A special token becomes a line break. The drafter's EOS would tell it to forget all that came before.
    """
    spelling = b"" if token.is_special else token.spelling
    endings = [*(spelling[start:] for start in range(len(spelling))), b"\n", b" "]
    return next((ids[ending] for ending in map(_Token, endings) if ending in ids), 0)


def share_tokens(target: Any, target_size: int, drafter: Any, draft_size: int) -> SharedTokens:
    """Takes each side's tokenizer, and the number of ids that its model has."""
    target_text, draft_text = TokenText(target), TokenText(drafter)
    target_tokens = _tokens(target_text, target_size)
    in_drafter = _ids(draft_text, _tokens(draft_text, draft_size))
    draft_ids = [in_drafter[token] if token in in_drafter else _stand_in(token, in_drafter) for token in target_tokens]
    # Some tokenizers call the start of every turn their BOS. Only one that opens each text is fed as the drafter's.
    bos, draft_bos = target.bos_token_id, drafter.bos_token_id
    if target.encode("a")[:1] == [bos] and bos < target_size and draft_bos is not None and draft_bos < draft_size:
        draft_ids[bos] = draft_bos

    target_ids = [-1] * draft_size
    for token, index in _ids(target_text, target_tokens).items():
        if token in in_drafter:
            target_ids[in_drafter[token]] = index
    return SharedTokens(torch.tensor(draft_ids), torch.tensor(target_ids))
