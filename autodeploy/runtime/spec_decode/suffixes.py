"""Suffix drafts: what followed earlier occurrences of a sequence's last tokens, in its own text or in others'."""

from collections.abc import Hashable, Sequence

import torch

from autodeploy.core.speculative import NGramDecodingConfig, PooledSalt
from autodeploy.core.step import ScoredTree, Tree
from autodeploy.kernels import memory, native, ops, table
from autodeploy.kernels.ops.suffix import INDEX_COLUMNS

_SPARE_ROWS = 3
_LONGEST_MATCH = 64
_MAX_SALTED_POOLS = 8  # They share one more `max_pool_bytes`.
_LEAD_TOKENS = 12  # Of the prompt's end, before a prediction. With more, one lucky first token would cost many rows.


class _SuffixIndex:
    """An index of the latest `capacity` tokens that it was given."""

    def __init__(self, capacity: int) -> None:
        [table] = memory.allocate([((capacity + _SPARE_ROWS, INDEX_COLUMNS), torch.int32)])
        self.slot = native.Slot().bind(table)
        self.length = 0  # Of its sequence's tokens, those that it holds.


class SuffixDrafter:
    """Keeps an index for each running sequence, and pools for finished ones: one for no salt, and one for each
    `PooledSalt` that has lately finished a sequence.

    Its kernel calls are bound once, since going through torch's dispatcher would cost more than they do.
    """

    def __init__(self, config: NGramDecodingConfig) -> None:
        self._indexes: dict[Hashable, _SuffixIndex] = {}
        self._empty = _SuffixIndex(0)
        self._has_pools = config.is_public_pool
        self._pool_capacity = config.max_pool_bytes // (INDEX_COLUMNS * torch.int32.itemsize) - _SPARE_ROWS
        self._pools: dict[str | None, _SuffixIndex] = {}  # By salt. The last is the one most lately added to.

        self._index, self._shared, self._tokens, self._limits = (native.Slot() for _ in range(4))
        self._buffers = native.Buffers(3)
        self._outputs = [self._buffers.slot(index) for index in range(3)]
        shortest = config.min_matching_ngram_size
        longest = config.max_matching_ngram_size or max(shortest, _LONGEST_MATCH)
        self._lead = max(shortest, _LEAD_TOKENS)
        index_suffixes, draft_suffixes = (
            table.find(op, table.CPU).run for op in (ops.index_suffixes, ops.draft_suffixes)
        )
        append = index_suffixes, (self._index, self._tokens), ()
        draft = draft_suffixes, (self._index, self._shared, self._limits, shortest, longest), self._outputs
        self._append = native.Program([append])
        self._append_and_draft = native.Program([append, draft])

    def predict(self, owner: Hashable, prompt: Sequence[int], prediction: Sequence[int], max_length: int) -> None:
        """Starts `owner`'s index with a text that its answer should resemble, unless it has an index already.

        That text follows the prompt's end there, as the answer will, so the answer's first token is a long match.
        """
        if owner not in self._indexes:
            text = [*prompt[-self._lead :], *prediction, -1]
            self._indexes[owner] = index = _SuffixIndex(len(text) + max_length)
            self._add(index, text)

    def draft(
        self,
        owner: Hashable,
        tokens: Sequence[int],
        max_length: int,
        drafts: int,
        depth: int,
        *,
        alone: bool = False,
        salt: str | None = None,
    ) -> ScoredTree:
        """The likeliest tree after `owner`'s tokens. With `alone`, it is a chain that no other sequence bears on."""
        if (index := self._indexes.get(owner)) is None:
            index = self._indexes[owner] = _SuffixIndex(max_length)
        self._index.point_at(index.slot)
        self._shared.point_at((self._empty if alone else self._pools.get(salt, self._empty)).slot)
        self._tokens.hold(tokens[index.length :])
        self._limits.hold((drafts, depth, alone))
        index.length = len(tokens)
        self._append_and_draft.run(1)
        drafted, parents, probs = (slot.tolist() for slot in self._outputs)
        return ScoredTree(Tree(drafted, parents), probs)

    def finish(self, owner: Hashable, tokens: Sequence[int], salt: str | None = None) -> None:
        """Moves a finished sequence's text to its salt's pool, if that has one, for later ones to draft from."""
        self.forget(owner)
        if not (self._has_pools and isinstance(salt, PooledSalt | None)):
            return
        capacity = self._pool_capacity if salt is None else self._pool_capacity // _MAX_SALTED_POOLS
        self._pools[salt] = pool = self._pools.pop(salt, None) or _SuffixIndex(capacity)
        self._add(pool, [*tokens, -1])
        if len(salts := [pool for pool in self._pools if pool is not None]) > _MAX_SALTED_POOLS:
            del self._pools[salts[0]]

    def forget(self, owner: Hashable) -> None:
        self._indexes.pop(owner, None)

    def _add(self, index: _SuffixIndex, text: Sequence[int]) -> None:
        self._index.point_at(index.slot)
        self._tokens.hold(text)
        self._append.run(1)
