"""Lets a request start from the pages of an earlier one with the same leading tokens."""

import array
import hashlib
from collections.abc import Hashable

from autodeploy.core.interfaces import Drafter
from autodeploy.runtime.pages import PagePool
from autodeploy.runtime.request import Request


class PrefixCache:
    """A page's key covers every token up to its end, and says whether the page holds the drafter's entries too.

    Those may also depend on the token after the page. A request that will draft takes only pages that have them.
    """

    def __init__(self, pool: PagePool, drafter: Drafter | None, *, enabled: bool) -> None:
        self._pool, self._drafter, self.enabled = pool, drafter, enabled

    def feeding_limit(self, request: Request) -> int:
        """The length at which the drafter stops reading a request. It reads past its last draft for the cache."""
        if self._drafter is None or not request.params.speculate:
            return 0
        return min(request.job.max_length + (1 if self.enabled else -1), self._drafter.max_seq_len)

    def offer(self, request: Request) -> None:
        """Shares the pages that the request has filled."""
        size = self._pool.page_size
        while self.enabled and request.offered_pages < (request.cached // size if request.pages else 0):
            index = request.offered_pages
            key = self._key(request, index, drafted=(index + 1) * size <= request.draft_cached)
            self._pool.offer(key, request.pages[index])
            request.offered_pages += 1

    def reuse(self, request: Request) -> None:
        """Moves the request past the next pages of its own that are in the cache already."""
        drafts = len(request.tokens) < self.feeding_limit(request)
        while (index := self._next_page(request)) is not None:
            page = self._pool.share(self._key(request, index, drafted=True))
            if page is None and not drafts:
                page = self._pool.share(self._key(request, index, drafted=False))
            if page is None:
                return
            self._pool.give_back(request.pages[index : index + 1])
            request.pages[index : index + 1] = [page]
            request.offered_pages, request.cached = index + 1, (index + 1) * self._pool.page_size
            request.draft_cached = request.cached if drafts else 0

    def wanted(self, request: Request) -> bytes | None:
        """The digest of the page that the request would reuse next, were it there."""
        index = self._next_page(request)
        return None if index is None else self._digest(request, index)

    def begun(self, request: Request, chunk: int) -> list[bytes]:
        """The digests of the whole pages that a chunk of the request writes to."""
        size = self._pool.page_size
        end = min(-(-(request.cached + chunk) // size), (len(request.tokens) - 1) // size)
        return [self._digest(request, index) for index in range(request.cached // size, end) if self.enabled]

    def _next_page(self, request: Request) -> int | None:
        """Rows that need logits must be run: the last token, and the prompt if its logprobs are wanted."""
        if request.job.record:  # The cache does not hold states.
            return None
        index, filled = divmod(request.cached, self._pool.page_size)
        end = request.unranked_prompt.start if request.unranked_prompt else len(request.tokens) - 1
        return index if self.enabled and not filled and request.cached + self._pool.page_size <= end else None

    def _key(self, request: Request, index: int, *, drafted: bool) -> Hashable:
        if not drafted or self._drafter is None:
            return self._digest(request, index)
        end = (index + 1) * self._pool.page_size
        return self._digest(request, index), *request.tokens[end : end + self._drafter.lookahead]

    def _digest(self, request: Request, index: int) -> bytes:
        digests, size = request.digests, self._pool.page_size
        while len(digests) <= index:
            tokens = array.array("q", request.tokens[len(digests) * size : (len(digests) + 1) * size])
            digests.append(hashlib.sha256(b"".join(digests[-1:]) + tokens.tobytes()).digest())
        return digests[index]
