"""Drafts from the text of a request, and of those before it."""

from collections.abc import Sequence

import torch

from autodeploy.core.speculative import NGramDecodingConfig
from autodeploy.core.step import Scored, Tree
from autodeploy.kernels import memory, native, ops
from autodeploy.kernels.ops.suffix import INDEX_COLUMNS

_SPARE_ROWS = 3
_LONGEST_MATCH = 64


class SuffixIndex:
    """The latest `capacity` tokens that it was given."""

    def __init__(self, capacity: int) -> None:
        [table] = memory.allocate([((capacity + _SPARE_ROWS, INDEX_COLUMNS), torch.int32)])
        self.slot, self.length = native.Slot().bind(table), 0


class SuffixDrafter:
    """Its calls are bound once, since going through torch's dispatcher would cost more than they do."""

    def __init__(self, config: NGramDecodingConfig) -> None:
        self._nothing = SuffixIndex(0)
        pooled = config.max_pool_bytes // (INDEX_COLUMNS * torch.int32.itemsize) - _SPARE_ROWS
        self._pool = SuffixIndex(pooled) if config.is_public_pool else self._nothing
        self._own, self._shared, self._tokens, self._limits = (native.Slot() for _ in range(4))
        self._buffers = native.Buffers(3)
        self._outputs = [self._buffers.slot(index) for index in range(3)]
        shortest = config.min_matching_ngram_size
        lengths = shortest, config.max_matching_ngram_size or max(shortest, _LONGEST_MATCH)
        append = ops.index_suffixes, (self._own, self._tokens), ()
        draft = ops.draft_suffixes, (self._own, self._shared, self._limits, *lengths), self._outputs
        self._append, self._append_and_draft = native.Program([append]), native.Program([append, draft])

    def draft(
        self, index: SuffixIndex, tokens: Sequence[int], drafts: int, depth: int, *, alone: bool = False
    ) -> Scored:
        """`index` follows `tokens` as they grow. With `alone`, the tree is a chain that no other request bears on."""
        self._own.point_at(index.slot)
        self._shared.point_at((self._nothing if alone else self._pool).slot)
        self._tokens.hold(tokens[index.length :])
        self._limits.hold((drafts, depth, alone))
        index.length = len(tokens)
        self._append_and_draft.run(1)
        drafted, parents, chances = (slot.tolist() for slot in self._outputs)
        return Scored(Tree(drafted, parents), chances)

    def share(self, tokens: Sequence[int]) -> None:
        """Offers a finished request's text to later ones."""
        if self._pool is not self._nothing:
            self._own.point_at(self._pool.slot)
            self._tokens.hold([*tokens, -1])
            self._append.run(1)
