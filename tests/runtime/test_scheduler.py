from autodeploy import SamplingParams
from autodeploy.core.step import Tree
from autodeploy.runtime.pages import PagePool
from autodeploy.runtime.request import Job, Request, Verified
from autodeploy.runtime.scheduler import Scheduler


def scheduler_with(lengths, pages=100, max_batch_size=8, max_num_tokens=16):
    scheduler = Scheduler(PagePool(pages, 4), max_batch_size=max_batch_size, max_num_tokens=max_num_tokens)
    for length in lengths:
        scheduler.waiting.append(Request(Job([1] * length, SamplingParams(), length + 8, {}, 0, id)))
    return scheduler


def step(scheduler, drafts=0):
    """Rejects every draft, and returns each request's rows."""
    batch = scheduler.schedule()
    for request, chunk, tree, _ in batch:
        request.cached += chunk
        if tree.tokens:
            request.advance(tree, Verified([0], [2], [], []))
            request.tree = Tree([2] * (drafts + 1), list(range(-1, drafts)))
    return [work.rows for work in batch]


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
    assert (scheduler.pool.free, list(scheduler.waiting)) == (7, [])


def test_a_finished_request_makes_room_at_once():
    scheduler = scheduler_with([2, 3, 4], max_batch_size=2)
    assert step(scheduler) == [2, 3]
    scheduler.running[0].end()
    assert step(scheduler) == [1, 4]


def test_the_lowest_pages_are_reused_first():
    pool = PagePool(10, 4)
    first, second = pool.take(8), pool.take(9)
    pool.give_back(first)
    assert (second, pool.take(12), pool.take(17), pool.free) == ([2, 3, 4], [0, 1, 5], None, 4)
