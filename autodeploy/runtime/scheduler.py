"""Chooses each step's rows. It works in plain integers, and knows nothing of models or tensors."""

import dataclasses
import math
from collections import deque
from typing import NamedTuple

from autodeploy.core.interfaces import Drafter
from autodeploy.core.step import Tree
from autodeploy.runtime.pages import PagePool
from autodeploy.runtime.prefix_cache import PrefixCache
from autodeploy.runtime.request import Request


class DraftOrder(NamedTuple):
    """What the drafter does for a request in a step. By default, nothing."""

    feeding_limit: int = 0  # It reads the step's tokens if the request stays shorter than this,
    backlog: int = 0  # after this many that it missed.
    depth: int = 0
    min_score: float = -math.inf
    is_chain: bool = False
    reads_root: bool = False  # A head cannot read a new root, whose state the target has yet to compute.


class Work(NamedTuple):
    """One request's rows in a step: `chunk` known tokens, then its tree once the known tokens are all in."""

    request: Request
    chunk: int
    tree: Tree
    order: DraftOrder = DraftOrder()

    @property
    def rows(self) -> int:
        return self.chunk + len(self.tree.tokens)


class Scheduler:
    """First come, first served. Requests get pages as they grow, and when none is left the youngest gives up its own.

    It then waits at the head of the queue, and resumes by running its tokens again, or from the prefix cache. The
    oldest is never preempted, and the pool holds any one request, so every request ends.
    """

    def __init__(
        self,
        pool: PagePool,
        drafter: Drafter | None = None,
        *,
        max_batch_size: int,
        max_num_tokens: int,
        reuse_prefixes: bool = False,
        drafter_pauses: bool = False,
        headroom: int = 0,
    ) -> None:
        self.pool, self.prefixes = pool, PrefixCache(pool, drafter, enabled=reuse_prefixes, pauses=drafter_pauses)
        self.demand = 0  # The requests that run, and those that wait only for their turn to prefill.
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self._max_batch_size, self.max_num_tokens = max_batch_size, max_num_tokens
        self._headroom = headroom  # Entries that let the GPU start a request's next step before it is scheduled.
        self._spare_nodes, self._reach = (drafter.spare_nodes, drafter.reach) if drafter else (0, 0)

    def schedule(self) -> list[Work]:
        """The next step. It is empty only when no request is left."""
        self._retire()
        batch: list[Work] = []
        begun: set[bytes] = set()
        budget, index = self.max_num_tokens, 0
        while budget and (index < len(self.running) or self._admit()):
            request, index = self.running[index], index + 1
            if request.cached < len(request.tokens) - 1:
                self._offer_all()
                self.prefixes.reuse(request)
                if self.prefixes.wanted(request) in begun:  # It is cheaper to share that page in the next step.
                    continue
            work = self._plan(request, budget)
            if not work.rows or not self._grow(request):
                break
            request.start()
            batch.append(work)
            begun.update(self.prefixes.begun(request, work.chunk) if work.chunk else ())
            budget -= work.rows
        for work in batch if self._headroom else ():
            self.make_room(work.request, len(work.tree.tokens) + self._headroom)
        self.demand = min(len(self.running) + (0 if budget else len(self.waiting)), self._max_batch_size)
        return batch

    def make_room(self, request: Request, nodes: int, reach: int | None = None) -> bool:
        """Tries for the pages of a larger tree, or of a drafter that reaches further, at nobody's expense."""
        return self._hold(request, len(request.tokens) - 1 + nodes + (self._reach if reach is None else reach))

    def prepare(self, batch: list[Work]) -> None:
        """Does what it can of the next `schedule` while `batch` is running: hashing, lookups and admission."""
        self._offer_all()
        rows = sum(len(request.tokens) - request.cached for request in self.running) - sum(w.chunk for w in batch)
        while rows < self.max_num_tokens and self._admit():
            rows += len(self.running[-1].tokens) - self.running[-1].cached

    def _offer_all(self) -> None:
        for request in self.running:
            self.prefixes.offer(request)

    def _retire(self) -> None:
        for request in self.running:
            if request.finished:
                self._release(request)
        self.running = [request for request in self.running if not request.finished]

    def _release(self, request: Request) -> None:
        self.prefixes.offer(request)
        self.pool.give_back(request.pages)
        request.forget_cache()

    def _admit(self) -> bool:
        while self.waiting and self.waiting[0].finished:
            self.waiting.popleft()
        if not self.waiting or len(self.running) == self._max_batch_size:
            return False
        self.prefixes.reuse(self.waiting[0])
        if not self._take_pages(self.waiting[0]):
            self._release(self.waiting[0])
            return False
        self.running.append(self.waiting.popleft())
        return True

    def _take_pages(self, request: Request) -> bool:
        """Tries for the pages that its tokens, its tree and the drafting of its next tree need."""
        entries = len(request.tokens) - 1 + len(request.tree.tokens) + self._reach
        return self._hold(request, min(entries, request.job.max_length + self._spare_nodes))

    def _hold(self, request: Request, entries: int) -> bool:
        missing = entries - len(request.pages) * self.pool.page_size
        pages = self.pool.take(missing) if missing > 0 else []
        request.pages += pages or []
        return pages is not None

    def _grow(self, request: Request) -> bool:
        """Preempts younger requests until this one has its pages. Returns False if it had to go itself."""
        while not self._take_pages(request):
            youngest = self.running.pop()
            if youngest.cached:
                youngest.metrics = dataclasses.replace(youngest.metrics, preemptions=youngest.metrics.preemptions + 1)
            self._release(youngest)
            self.waiting.appendleft(youngest)
            if youngest is request:
                return False
        return True

    def _plan(self, request: Request, budget: int) -> Work:
        # A tree waits for a step with room for it, so that its size never depends on its neighbours.
        tree = request.tree.first(self.max_num_tokens)
        known = len(request.tokens) - 1 - request.cached
        if known + len(tree.tokens) <= budget:
            return Work(request, known, tree)
        return Work(request, min(known, budget), tree.first(0))
