"""Structured output: holds a sequence to its grammar, and gives each node of a tree the mask of its own path."""

import functools
import threading
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import numpy as np
from tokenizers import Tokenizer

from autodeploy.core.step import Tree

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# llguidance needs one end token. This one is ours, since a model may have none or several.
_END = "<|autodeploy:end|>"


class Vocabulary:
    """A tokenizer in llguidance's form, which is made when the first request needs it."""

    def __init__(self, tokenizer: Any, size: int) -> None:
        self._tokenizer = tokenizer
        self._size = size
        self._lock = threading.Lock()

    def matcher(self, grammar: str) -> tuple["LLMatcher", int]:
        """A matcher at the grammar's start, and the id of its end token."""
        from llguidance import LLMatcher

        with self._lock:
            tokenizer = self._converted
        return LLMatcher(tokenizer, grammar, log_level=0), tokenizer.eos_token

    def token_bytes(self, token: int) -> bytes:
        """A token's bytes, which may be part of a character."""
        if self._tokenizer is None:
            return b"token_id:%d" % token
        if not hasattr(self._tokenizer, "backend_tokenizer"):
            return self._tokenizer.decode([token]).encode()
        with self._lock:
            tokenizer = self._converted
        if tokenizer.is_special_token(token):
            return self._tokenizer.decode([token]).encode()
        return tokenizer.decode_bytes([token])

    @functools.cached_property
    def _converted(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        if not hasattr(self._tokenizer, "backend_tokenizer"):
            raise ValueError(
                "json_schema and regex need a tokenizer from the tokenizers library, and this LLM has none"
            )
        backend = Tokenizer.from_str(self._tokenizer.backend_tokenizer.to_str())
        backend.no_padding()
        backend.no_truncation()
        backend.add_special_tokens([_END])
        end = backend.get_vocab()[_END]
        size = max(self._size, backend.get_vocab_size(), end + 1)
        return LLTokenizer(backend.to_str(), n_vocab=size, eos_token=end)


def _set(mask: np.ndarray, token: int, allowed: bool) -> None:
    bit = np.uint32(1 << token % 32)
    mask[token // 32] = mask[token // 32] | bit if allowed else mask[token // 32] & ~bit


class Constraint:
    """A point in a grammar. `endings` are the tokens that end the request, which are allowed just after a whole match.

    Each draft gets a copy of its parent's matcher, and an accepted one's carries on. So a matcher sees the very calls
    that it would without drafts. Rolling one back is no substitute: it may then serve the mask of another path.
    """

    def __init__(self, matcher: "LLMatcher", end: int, endings: Collection[int]) -> None:
        self._matcher = matcher
        self._end = end
        self._endings = endings
        self._mask: np.ndarray | None = None
        self._drafted: dict[int, Constraint] = {}

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy(), self._end, self._endings)

    def take(self, token: int) -> bool:
        """Moves past a token. Returns whether the match is now whole, and cannot go on."""
        if token in self._drafted:
            vars(self).update(vars(self._drafted[token]))
        else:
            self._matcher.consume_token(token)
            self._mask = None
            self._drafted = {}
        self._raise_if_failed()
        return self._matcher.is_stopped()

    def pruned(self, tree: Tree, *, keep_first_forbidden: bool) -> tuple[Tree, list[np.ndarray]]:
        """The tree without the drafts that the grammar rules out, and each remaining node's mask.

        Rejection sampling must see its chain's first forbidden draft: the token drawn in its place depends on that.
        """
        masks = self.masks(tree)
        kept = sorted(masks)
        if keep_first_forbidden and len(kept) < len(tree.tokens):
            kept.append(len(kept))
        return tree.only(kept), [masks.get(node, masks[0]) for node in kept]

    def masks(self, tree: Tree) -> dict[int, np.ndarray]:
        """The tokens allowed after each node that the grammar allows, as bits. After a last token, all are."""
        masks = {0: self._allowed()}
        points = {0: self}
        self._raise_if_failed()
        if not masks[0].any():
            raise ValueError("the json_schema or regex allows no token here, or only one of the stop_token_ids")
        for node, (token, parent) in enumerate(zip(*tree, strict=True)):
            if parent not in points or not int(masks[parent][token // 32]) >> token % 32 & 1:
                continue
            masks[node] = np.full_like(masks[0], 0xFFFFFFFF)
            if token not in self._endings and not (point := points[parent]._after(token))._matcher.is_stopped():
                masks[node] = point._allowed()
                points[node] = point
        return masks

    def _after(self, token: int) -> "Constraint":
        if token not in self._drafted:
            self._drafted[token] = self.copy()
            self._drafted[token]._matcher.consume_token(token)
        return self._drafted[token]

    def _allowed(self) -> np.ndarray:
        if self._mask is None:
            self._mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint32).copy()
            _set(self._mask, self._end, False)
            is_whole = self._matcher.is_accepting()
            for token in self._endings:
                _set(self._mask, token, is_whole)
        return self._mask

    def _raise_if_failed(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error().partition("\n")[0]
            raise ValueError(f"the json_schema or regex cannot be followed: {reason:.400}")
