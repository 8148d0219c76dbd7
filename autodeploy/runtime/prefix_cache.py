"""Lets a request start from the pages of an earlier one with the same leading tokens."""

import array
import hashlib
from collections.abc import Hashable

from autodeploy.core.interfaces import Drafter
from autodeploy.runtime.pages import PagePool
from autodeploy.runtime.request import Request


class PrefixCache:
    """A page's key covers every token and image up to its end, and says whether it holds the drafter's entries too.

    Those may also depend on the token after the page. A request that will draft takes only pages that have them,
    unless its drafter may lag. That one fills them in when it catches up, with the bits that anyone else would write.
    """

    def __init__(self, pool: PagePool, drafter: Drafter | None, *, enabled: bool, pauses: bool) -> None:
        self._pool, self._drafter, self.enabled = pool, drafter, enabled
        self._lags = pauses and drafter is not None and drafter.reads_tokens_alone

    def may_lag(self, request: Request) -> bool:
        """Whether the drafter may sit steps out, and read their tokens later."""
        return self._lags and request.params.acceptance_rule == "exact"

    def feeding_limit(self, request: Request) -> int:
        """The length at which the drafter stops reading a request. It reads past its last draft for the cache."""
        if self._drafter is None or not request.params.speculate:
            return 0
        return min(request.job.max_length + (1 if self.enabled else -1), self._drafter.max_seq_len)

    def offer(self, request: Request) -> None:
        """Shares the pages that the request has filled, and again those that the drafter has since caught up on."""
        if not self.enabled or not request.pages:
            return
        filled = request.cached // self._pool.page_size
        drafted = min(request.draft_cached // self._pool.page_size, filled)
        for index in (*range(request.drafted_pages, drafted), *range(max(request.offered_pages, drafted), filled)):
            self._pool.offer(self._key(request, index, drafted=index < drafted), request.pages[index])
        request.offered_pages, request.drafted_pages = filled, drafted

    def reuse(self, request: Request) -> None:
        """Moves the request past the next pages of its own that are in the cache already."""
        needs_drafted = len(request.tokens) < self.feeding_limit(request) and not self.may_lag(request)
        while (index := self._next_page(request)) is not None:
            page = self._pool.share(self._key(request, index, drafted=True))
            is_drafted = page is not None
            if page is None and not needs_drafted:
                page = self._pool.share(self._key(request, index, drafted=False))
            if page is None:
                return
            self._pool.give_back(request.pages[index : index + 1])
            request.pages[index : index + 1] = [page]
            if is_drafted and request.draft_cached == request.cached:
                request.draft_cached += self._pool.page_size
            request.offered_pages, request.cached = index + 1, (index + 1) * self._pool.page_size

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
            images = [image.digest for image in request.job.images if image.positions[0] // size == len(digests)]
            digests.append(hashlib.sha256(b"".join([*digests[-1:], tokens.tobytes(), *images])).digest())
        return digests[index]
