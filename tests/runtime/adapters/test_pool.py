"""Which sequences run, and what is written to which slot, when there are more adapters than slots."""

import itertools
import random
from types import SimpleNamespace

import pytest

from autodeploy import SamplingParams
from autodeploy.core.kv_cache_spec import KVCacheSpec
from autodeploy.runtime.adapters.pool import AdapterPool
from autodeploy.runtime.cache.manager import KVCacheManager
from autodeploy.runtime.cache.pool import PagePool
from autodeploy.runtime.engine import Engine
from autodeploy.runtime.request import Request, Sequence
from autodeploy.runtime.scheduler import Scheduler
from tests.runtime.test_scheduler import step


class Queue:
    """A scheduler whose adapters are letters. A dot is the base, and "!" cannot be written."""

    def __init__(self, num_slots, pages=1000, max_batch_size=8):
        self.num_slots, self.written, self.slots = num_slots, "", {}
        cache = KVCacheManager({KVCacheSpec("target", 1, 1): PagePool(pages)}, 4, enable_prefix_caching=False)
        pool = AdapterPool(self)
        self.scheduler = Scheduler(cache, max_batch_size=max_batch_size, max_num_tokens=64, adapters=pool)
        self._clock = itertools.count(1)

    def write(self, slot, adapter):
        self.slots[slot] = adapter.digest.decode()
        if self.slots[slot] == "!":
            raise MemoryError("no room")
        self.written += self.slots[slot]

    def add(self, letters, tokens=1):
        now = next(self._clock)
        for letter in letters:
            adapter = None if letter == "." else SimpleNamespace(digest=letter.encode())
            sequence = Sequence(Request([1], SamplingParams(), 1 + tokens, {}, 0, id, adapter=adapter))
            sequence.arrived_at, sequence.letter = now, letter
            self.scheduler.waiting.append(sequence)
        return sequence

    def step(self):
        """The adapters that the step's sequences get, by what their slots hold."""
        batch = self.scheduler.schedule()
        ran = "".join("." if slot < 0 else self.slots[slot] for slot in (batch.adapter_slots if batch else ()))
        assert ran == "".join(sequence.letter for sequence in batch.sequences)
        step(self.scheduler, batch=batch)
        return ran

    def run(self):
        return list(iter(self.step, ""))


def test_adapters_and_the_base_share_a_batch():
    queue = Queue(2)
    queue.add("a.ba")
    assert (queue.run(), queue.written) == (["a.ba"], "ab")


def test_the_least_recently_used_adapter_leaves():
    queue = Queue(2)
    for letter in "abacab":
        queue.add(letter)
        queue.run()
    assert queue.written == "abcb"


def test_requests_that_came_together_are_grouped_by_adapter(caplog):
    queue = Queue(1)
    queue.add("abc.abc")
    assert (queue.run(), queue.written) == (["a.a", "bb", "cc"], "abc")
    assert caplog.text.count("max_loras is 1") == 1


def test_a_stream_of_requests_for_other_adapters_starves_nobody():
    queue = Queue(2)
    queue.add("ab", tokens=3)
    queue.step()
    queue.add("c")
    steps = []
    for _ in range(5):
        steps.append(queue.step())
        queue.add("ab.", tokens=3)
    assert steps[:2] == ["ab", "abb."], "only the slot that is to empty takes no new request"
    assert "c" in steps[2]


def test_an_adapter_that_cannot_be_written_fails_its_own_request():
    queue = Queue(1)
    queue.add("a")
    queue.run()
    broken = queue.add("!")
    [update] = Engine(None, queue.scheduler, 8).step()
    assert update.request is broken.request
    assert str(update.error) == "no room"
    queue.add("a")
    assert (queue.run(), queue.written) == (["a"], "aa")


@pytest.mark.parametrize("seed", range(20))
def test_every_request_ends_and_always_has_its_own_adapter(seed):
    rng = random.Random(seed)
    queue = Queue(rng.randint(1, 3), pages=rng.choice([3, 5, 100]), max_batch_size=rng.randint(1, 6))
    sequences = []
    for _ in range(40):
        sequences += [queue.add(rng.choice("abcde."), tokens=rng.randint(1, 10)) for _ in range(rng.randint(0, 2))]
        assert queue.step() or not queue.scheduler.waiting
    queue.run()
    assert all(sequence.finished for sequence in sequences)
