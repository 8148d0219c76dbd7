import numpy as np

from autodeploy import SamplingParams
from autodeploy.core.kv_cache_spec import KVCacheSpec
from autodeploy.core.step import Tree
from autodeploy.runtime.cache.manager import KVCacheManager
from autodeploy.runtime.cache.pool import PagePool
from autodeploy.runtime.request import Request, Sequence
from autodeploy.runtime.scheduler import Scheduler
from autodeploy.runtime.spec_decode.drafts import fix_tree
from autodeploy.runtime.step_inputs import InputBuilder


def scheduler_with(lengths, pages=100, max_batch_size=8, max_num_tokens=16):
    kv_cache = KVCacheManager({KVCacheSpec("target", 1, 1): PagePool(pages)}, 4, enable_prefix_caching=False)
    scheduler = Scheduler(kv_cache, max_batch_size=max_batch_size, max_num_tokens=max_num_tokens)
    for length in lengths:
        scheduler.waiting.append(Sequence(Request([1] * length, SamplingParams(), length + 8, {}, 0, id)))
    return scheduler


def step(scheduler, drafts=0, batch=None):
    """Rejects every draft, and returns each sequence's rows."""
    batch = scheduler.schedule() if batch is None else batch
    for place, sequence in enumerate(batch.sequences):
        if batch.num_nodes[place]:
            sequence.extend([2])
            sequence.tree = fix_tree(sequence, Tree([2] * (drafts + 1), list(range(-1, drafts))))
            if sequence.update(has_ended=sequence.row.length == sequence.request.max_length).finish:
                scheduler.on_finished(sequence, was_aborted=False)
        scheduler.kv_cache.advance(
            sequence, batch.start[place] + batch.num_prefill[place] + (batch.num_nodes[place] > 0)
        )
    scheduler.remove_finished()
    scheduler.kv_cache.check_integrity()
    return batch.num_rows.tolist()


def started(scheduler, ahead_of=None):
    batch = scheduler.schedule(ahead_of)
    InputBuilder(8).build(batch, {})
    return batch


def test_a_long_prompt_is_chunked_around_the_decoding_requests():
    scheduler = scheduler_with([2, 2, 2, 15])
    assert [step(scheduler, 4) for _ in range(3)] == [[2, 2, 2, 10], [5, 5, 5, 1], [5, 5, 5, 1]]


def test_a_tree_waits_for_room_rather_than_shrinking():
    scheduler = scheduler_with([1, 1, 1])
    assert [step(scheduler, 6) for _ in range(2)] == [[1, 1, 1], [7, 7]]


def test_a_tree_larger_than_any_step_is_cut():
    scheduler = scheduler_with([1], max_num_tokens=3)
    assert [step(scheduler, 6) for _ in range(2)] == [[1], [3]]


def test_the_youngest_give_up_their_pages_and_resume_in_order():
    scheduler = scheduler_with([4, 16, 1], pages=7, max_num_tokens=32)
    assert [step(scheduler) for _ in range(10)] == [[4, 16, 1], *[[1, 1]] * 4, *[[1]] * 3, [21, 2], [1, 1]]
    while step(scheduler):
        pass
    assert scheduler.stats == (0, 0, 0)


def test_a_finished_request_makes_room_at_once():
    scheduler = scheduler_with([2, 3, 4], max_batch_size=2)
    assert step(scheduler) == [2, 3]
    scheduler.on_finished(scheduler.running[0], was_aborted=True)
    scheduler.remove_aborted()
    assert step(scheduler) == [1, 4]


def test_a_step_ahead_goes_on_with_a_prompt_and_puts_those_that_follow_on_last():
    scheduler = scheduler_with([3, 20, 2])
    first = started(scheduler)
    second = started(scheduler, first)
    assert first.num_rows.tolist() == [3, 13]
    assert np.stack([second.start, second.num_rows, second.source]).T.tolist() == [[13, 7, -1], [0, 2, -1], [3, 1, 0]]


def test_a_step_ahead_preempts_nobody_who_is_in_the_running_step():
    scheduler = scheduler_with([4, 4], pages=3)
    first = started(scheduler)
    assert (len(first), len(scheduler.schedule(first)), len(scheduler.running)) == (2, 0, 2)
