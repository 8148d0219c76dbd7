"""Which states the cache manager keeps. No model runs here."""

import pytest

from autodeploy import SamplingParams
from autodeploy.core.kv_cache_spec import KVCacheSpec, StateSpec
from autodeploy.runtime.batch import Batch
from autodeploy.runtime.cache.manager import KVCacheManager
from autodeploy.runtime.cache.pool import PagePool
from autodeploy.runtime.cache.state_group import StateBudget
from autodeploy.runtime.request import Request, Sequence
from autodeploy.runtime.row import Model

STATE, FULL, PAGE = StateSpec("target", 100), KVCacheSpec("target", 1, 1), 16


def manager_of(checkpoints=16, pages=2000):
    budget = StateBudget(2, checkpoints)
    pools = {FULL: PagePool(pages), STATE: PagePool(sum(budget), max_idle=checkpoints)}
    return KVCacheManager(pools, PAGE, enable_prefix_caching=True, state_budget=budget)


def started(manager, prompt):
    sequence = Sequence(Request(list(prompt), SamplingParams(), 10**6, {}, 0, lambda _: None))
    sequence.start()
    manager.add(sequence)
    manager.reuse_prefix(sequence, len(prompt) - 1, [Model.TARGET])
    return sequence


def run(manager, prompt, answer=0):
    """Prefills in chunks, and decodes. Returns how many tokens were reused."""
    sequence = started(manager, prompt)
    reused = manager.num_cached(sequence)
    for end in [*range(reused + 500, len(prompt), 500), *range(len(prompt), len(prompt) + answer + 1)]:
        assert manager.allocate(sequence, end)
        sequence.extend([end] * (end == sequence.row.length))
        manager.advance(sequence, end)
        manager.check_integrity()
    manager.free(sequence)
    return reused


def hit(manager, prompt):
    sequence = started(manager, prompt)
    reused = manager.num_cached(sequence)
    manager.free(sequence)
    return reused


def test_a_prompt_leaves_checkpoints_near_its_end_and_a_few_before():
    manager = manager_of()
    run(manager, range(5000))
    found = {hit(manager, [*range(length), -1]) for length in range(1, 5000, 7)}
    assert found == {0, 2048, 4096, 4960, 4976, 4992}


def test_a_long_answer_leaves_its_last_two_and_spares_the_prompts():
    manager = manager_of(checkpoints=5)
    run(manager, range(40), answer=200)
    assert {hit(manager, [*range(length), -1]) for length in range(1, 241)} == {0, 16, 32, 224, 240}


def test_a_shared_prefix_hits_from_its_third_use():
    manager = manager_of()
    assert [run(manager, [*range(100), *[-user] * 100]) for user in (1, 2, 3)] == [0, 0, 96]


def test_a_hit_needs_the_pages_as_well_as_the_checkpoint():
    manager = manager_of(pages=8)
    run(manager, range(100))
    assert hit(manager, range(100)) == 96
    run(manager, range(500, 564))  # It evicts the first prompt's last three pages.
    assert hit(manager, range(100)) == 64


@pytest.mark.parametrize(("checkpoints", "reused"), [(0, 0), (1, 80)])
def test_checkpoints_keep_to_their_budget(checkpoints, reused):
    manager = manager_of(checkpoints)
    assert [run(manager, range(100)) for _ in range(2)] == [0, reused]


def test_a_checkpoint_is_read_once_and_never_written():
    manager = manager_of()
    run(manager, range(100))
    sequences = [started(manager, range(100)) for _ in range(2)]
    tables = []
    for end in (98, 99):
        assert all(manager.allocate(sequence, end) for sequence in sequences)
        tables.append(manager.page_tables(Batch.open(sequences))[STATE.name].tolist())
        for sequence in sequences:
            manager.advance(sequence, end)
        manager.check_integrity()
    [checkpoint, first], [_, second] = tables[0]
    assert len({checkpoint, first, second}) == 3
    assert tables == [[[checkpoint, first], [checkpoint, second]], [[first, first], [second, second]]]


@pytest.mark.parametrize(("reach", "num_checkpoints"), [(15, 1), (16, 0)])
def test_no_checkpoint_is_planned_that_a_running_step_may_pass(reach, num_checkpoints):
    manager = manager_of()
    sequence = started(manager, range(14))
    sequence.row.reach = reach
    assert manager.allocate(sequence, 20)
    assert len(manager.page_tables(Batch.open([sequence]))[STATE.name][0]) == 2 + num_checkpoints
