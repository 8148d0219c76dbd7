"""The indexes in which suffix drafts are looked up: each sequence's own text, and that of finished ones."""

import numpy as np
import torch

from autodeploy.core.speculative import NGramDecodingConfig, PooledSalt
from autodeploy.kernels import memory
from autodeploy.kernels.native import HostFunction, address_of
from autodeploy.kernels.ops.suffix import INDEX_COLUMNS
from autodeploy.runtime.request import Sequence

_SPARE_ROWS = 3
_LONGEST_MATCH = 64
_MAX_SALTED_POOLS = 8  # They share one more `max_pool_bytes`.
_LEAD_TOKENS = 12  # Of the prompt's end, before a prediction. With more, one lucky first token would cost many rows.

_index_suffixes = HostFunction("index_suffixes")


def match_lengths(config: NGramDecodingConfig) -> tuple[int, int]:
    """The shortest match that counts, and the length that any longer one counts as."""
    shortest = config.min_matching_ngram_size
    return shortest, config.max_matching_ngram_size or max(shortest, _LONGEST_MATCH)


def _new_index(capacity: int) -> np.ndarray:
    """An index of the latest `capacity` tokens that it is given."""
    [table] = memory.allocate([((capacity + _SPARE_ROWS, INDEX_COLUMNS), torch.int32)])
    return table.numpy()


class SuffixIndexes:
    """Keeps an index for each running sequence, and pools for finished ones: one for no salt, and one for each
    `PooledSalt` that has lately finished a sequence.

    A sequence's row points at its index and its pool. The lookup brings the index up to date.
    """

    def __init__(self, config: NGramDecodingConfig) -> None:
        self._indexes: dict[Sequence, np.ndarray] = {}
        self._has_pools = config.is_public_pool
        self._pool_capacity = config.max_pool_bytes // (INDEX_COLUMNS * torch.int32.itemsize) - _SPARE_ROWS
        self._pools: dict[str | None, np.ndarray] = {}  # By salt. The last is the one most lately added to.
        self._lead = max(config.min_matching_ngram_size, _LEAD_TOKENS)

    def add(self, sequence: Sequence) -> None:
        """A prediction follows the prompt's end there, as the answer will, so its first token is a long match."""
        request, row = sequence.request, sequence.row
        text = [*request.prompt[-self._lead :], *request.prediction, -1] if request.prediction else []
        index = self._indexes[sequence] = _new_index(len(text) + request.max_length)
        if text:
            _index_suffixes(index, np.array(text, np.int64))
        row.index, row.index_rows, row.num_indexed = address_of(index), len(index), 0
        row.has_prediction = bool(text)
        self._point_at_pool(sequence)

    def share_text(self, sequence: Sequence) -> None:
        """Adds a finished sequence's text to its salt's pool, if that has one, for later ones to draft from."""
        salt = sequence.request.cache_salt
        if not (self._has_pools and isinstance(salt, PooledSalt | None)):
            return
        pool = self._pools.pop(salt, None)
        is_new = pool is None
        if pool is None:
            pool = _new_index(self._pool_capacity if salt is None else self._pool_capacity // _MAX_SALTED_POOLS)
        self._pools[salt] = pool
        _index_suffixes(pool, np.append(sequence.token_array, -1))
        if len(salts := [salt for salt in self._pools if salt is not None]) > _MAX_SALTED_POOLS:
            del self._pools[salts[0]]
        for running in self._indexes if is_new else ():
            self._point_at_pool(running)

    def forget(self, sequence: Sequence) -> None:
        sequence.row.index = sequence.row.pool = 0
        self._indexes.pop(sequence, None)

    def forget_pools(self) -> None:
        """No sequence may be running."""
        self._pools = {}

    def _point_at_pool(self, sequence: Sequence) -> None:
        pool = self._pools.get(sequence.request.cache_salt)
        sequence.row.pool, sequence.row.pool_rows = (0, 0) if pool is None else (address_of(pool), len(pool))
