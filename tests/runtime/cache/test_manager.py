"""Pools, page tables and sizes, in plain integers."""

import pytest

from autodeploy import KvCacheConfig, SamplingParams
from autodeploy.core.config import EngineConfig
from autodeploy.core.kv_cache_spec import KVCacheSpec
from autodeploy.kernels.attention_spec import Lookback
from autodeploy.runtime.batch import Batch
from autodeploy.runtime.cache.manager import KVCacheManager
from autodeploy.runtime.cache.pool import PagePool
from autodeploy.runtime.cache.sizing import CacheSizer, RankMemory
from autodeploy.runtime.request import Request, Sequence
from autodeploy.runtime.row import Model
from tests.models import bytes_held

FULL = KVCacheSpec("target", 1, 100)
WINDOW = KVCacheSpec("target", 5, 500, Lookback(window=6))
CHUNK = KVCacheSpec("target", 1, 100, Lookback(chunk=8))


def manager_of(pages, caching=True):
    return KVCacheManager({spec: PagePool(count) for spec, count in pages.items()}, 4, enable_prefix_caching=caching)


def started(manager, tokens):
    sequence = Sequence(Request(list(tokens), SamplingParams(), 999, {}, 0, id))
    sequence.start()
    manager.add(sequence)
    manager.reuse_prefix(sequence, len(sequence.tokens) - 1, [Model.TARGET])
    manager.check_integrity()
    return sequence


def prefilled(manager, tokens):
    sequence = started(manager, tokens)
    for end in range(manager.num_cached(sequence) + 1, len(sequence.tokens) + 1):
        assert manager.allocate(sequence, end)
        manager.advance(sequence, end)
        manager.check_integrity()
    return sequence


def hit(manager, tokens):
    sequence = started(manager, tokens)
    length = manager.num_cached(sequence)
    manager.free(sequence)
    return length


def test_the_lowest_pages_are_reused_first():
    pool = PagePool(10)
    first, second = pool.allocate(2), pool.allocate(3)
    pool.free(first)
    assert (second, pool.allocate(3), pool.num_free) == ([2, 3, 4], [0, 1, 5], 4)


def test_idle_pages_go_oldest_and_deepest_first_and_held_ones_never():
    manager = manager_of({FULL: 5})
    for first in (0, 100):
        manager.free(prefilled(manager, range(first, first + 8)))
    held = started(manager, range(100, 105))
    prefilled(manager, range(200, 208))
    assert (hit(manager, range(9)), hit(manager, range(100, 109))) == (4, 8)
    prefilled(manager, range(300, 308))
    assert (hit(manager, range(9)), hit(manager, range(100, 109)), manager.num_cached(held)) == (0, 4, 4)


def test_idle_pages_beyond_the_limit_are_overwritten_before_new_memory_is_touched():
    pool = PagePool(100, max_idle=3)
    for key in range(20):
        [page] = pool.allocate(1)
        pool.cache_page(key, page)
        pool.free([page])
        assert page <= 3


def test_each_group_keeps_what_its_layers_can_still_see():
    manager = manager_of({FULL: 9, WINDOW: 3, CHUNK: 2}, caching=False)
    tables = manager.page_tables(Batch.open([prefilled(manager, range(21))]))
    held = {name: [page >= 0 for page in table] for name, [table] in tables.items()}
    assert held == {
        "target_full_pages": [True] * 6,
        "target_window6_pages": [False] * 4 + [True] * 2,
        "target_chunk8_pages": [False] * 4 + [True] * 2,
    }
    assert bytes_held(manager) == 4 * (6 * 100 + 2 * 500 + 2 * 100)


def test_allocation_is_all_or_nothing():
    manager = manager_of({FULL: 9, WINDOW: 2})
    assert not manager.allocate(started(manager, range(12)), 12)
    assert bytes_held(manager) == 0


def test_a_hit_needs_only_the_pages_within_the_window():
    manager = manager_of({FULL: 20, WINDOW: 4})
    manager.free(prefilled(manager, range(40)))
    # The window's pool has kept tokens 24 to 39 alone, and the next token sees 5 before it.
    assert [hit(manager, range(length + 1)) for length in (40, 36, 32, 28, 8)] == [40, 36, 32, 0, 0]
    assert hit(manager, [*range(37), 99, 99, 99, 99]) == 36
    assert hit(manager, [99, *range(1, 41)]) == 0


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda group, table: group.pool.allocate(1), "reference counts"),
        (lambda group, table: group.pool._idle.popitem(), "lost"),
        (lambda group, table: table.__setitem__(0, 3), "behind the window"),
        (lambda group, table: table.__setitem__(-2, -1), "still visible"),
        (lambda group, table: group.pool.cache_page("early", table[-1]), "would be written"),
    ],
)
def test_the_self_check_sees_damage(damage, message):
    manager = manager_of({WINDOW: 9})
    sequence, [group] = prefilled(manager, range(18)), manager.groups
    damage(group, group.page_table(sequence))
    with pytest.raises(AssertionError, match=message):
        manager.check_integrity()


def sized(specs, free_bytes, length=10_000):
    cache = KvCacheConfig(free_gpu_memory_fraction=1, tokens_per_block=4, enable_block_reuse=False)
    sizer = CacheSizer(EngineConfig("model", kv_cache_config=cache, max_batch_size=8, max_num_tokens=16), length, 0)
    pools = sizer.pools([RankMemory(specs, free) for free in free_bytes])
    return [pool.num_pages for pool in pools.values()], sizer.max_slots(pools)


def test_memory_goes_to_the_layers_that_keep_every_token():
    windows = 8 * 3 + 4  # Three pages for each of the batch, and a step's.
    assert sized([FULL, WINDOW], [10**12]) == ([8 * 2500, windows], 10_000)
    assert sized([FULL, WINDOW], [10**12, 400 * 3000 + 2000 * windows]) == ([3000, windows], 10_000)
    assert sized([FULL, WINDOW], [400 * 2500 + 2000 * 10]) == ([2500, 2 * 3 + 4], 10_000)
    assert sized([FULL, WINDOW], [400 * 100 + 2000 * 7]) == ([100, 7], 400)
    assert sized([WINDOW], [10**12], length=10**6) == ([windows], 10**6)
