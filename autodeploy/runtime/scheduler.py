"""Chooses each step's rows. It works in plain integers, and knows nothing of models or tensors."""

from collections import deque
from typing import NamedTuple

from autodeploy.core.step import Tree
from autodeploy.runtime.pages import PagePool
from autodeploy.runtime.request import Request


class Work(NamedTuple):
    """One request's rows in a step: `chunk` known tokens, then its tree once the known tokens are all in."""

    request: Request
    chunk: int
    tree: Tree

    @property
    def rows(self) -> int:
        return self.chunk + len(self.tree.tokens)


class Scheduler:
    """First come, first served. A request reserves the pages for its longest outcome, so it never runs out."""

    def __init__(self, pool: PagePool, *, max_batch_size: int, max_num_tokens: int, spare_nodes: int = 0) -> None:
        self.pool = pool
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self._max_batch_size, self._max_num_tokens, self._spare_nodes = max_batch_size, max_num_tokens, spare_nodes

    def schedule(self) -> list[Work]:
        """The next step. It is empty only when no request is left."""
        self.retire()
        batch: list[Work] = []
        budget = self._max_num_tokens
        while budget and (len(batch) < len(self.running) or self._admit()):
            work = self._plan(self.running[len(batch)], budget)
            if not work.rows:
                break
            batch.append(work)
            budget -= work.rows
        return batch

    def retire(self) -> None:
        """Frees the pages of requests that have ended."""
        for request in self.running:
            if request.finished:
                self.pool.give_back(request.pages)
                request.pages = []
        self.running = [request for request in self.running if not request.finished]

    def _admit(self) -> bool:
        while self.waiting and self.waiting[0].finished:
            self.waiting.popleft()
        if not self.waiting or len(self.running) == self._max_batch_size:
            return False
        pages = self.pool.take(self.waiting[0].max_length + self._spare_nodes)
        if pages is None:
            return False
        self.running.append(self.waiting.popleft())
        self.running[-1].start(pages)
        return True

    def _plan(self, request: Request, budget: int) -> Work:
        # A tree waits for a step with room for it, so that its size never depends on its neighbours.
        tree = request.tree.first(self._max_num_tokens)
        known = len(request.tokens) - 1 - request.cached
        if known + len(tree.tokens) <= budget:
            return Work(request, known, tree)
        return Work(request, min(known, budget), tree.first(0))
