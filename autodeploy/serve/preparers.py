"""The threads that parse, render and tokenise requests beside the event loop, and the turns that requests take there.

Large bodies, huge ones, grammars, images and chats that are slow to render each have a lane, so that they wait only for
their own kind. Within a lane, clients take turns.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar
from weakref import WeakValueDictionary

from autodeploy.base.allowance import Allowance, OverAllowance
from autodeploy.serve.clients import Client
from autodeploy.serve.errors import ApiError

T = TypeVar("T")

LARGE_BODY_BYTES = 2**16
_HUGE_BODY_BYTES = 2**20
_THREADS_FOR_SMALL_BODIES = 4
_THREADS_FOR_IMAGES = 4
_SECONDS_OF_A_QUICK_RENDERING = 0.25


class _Lane:
    """A client may have `share` of the lane's `width` threads."""

    def __init__(self, name: str, width: int, render_seconds: float, *, share: int = 1) -> None:
        self.threads = ThreadPoolExecutor(width, f"autodeploy-{name}")
        self._share = share
        self._render_seconds = render_seconds
        self._places = asyncio.Semaphore(width)
        self._shares: WeakValueDictionary[Client, asyncio.Semaphore] = WeakValueDictionary()

    @contextlib.asynccontextmanager
    async def place(self, client: Client) -> AsyncIterator[None]:
        """Only a client's share of its requests queue. The rest wait behind those."""
        async with self._shares.setdefault(client, asyncio.Semaphore(self._share)), self._places:
            yield

    async def run(self, work: Callable[[], T]) -> T:
        """If this is cancelled, the work ends as soon as it can."""
        allowance = Allowance(self._render_seconds)
        try:
            return await asyncio.get_running_loop().run_in_executor(self.threads, allowance.run, work)
        finally:
            allowance.is_revoked = True


class _Lanes(NamedTuple):
    small: _Lane
    large: _Lane
    huge: _Lane
    grammars: _Lane
    images: _Lane
    slow: _Lane

    def for_size(self, num_bytes: int) -> _Lane:
        if num_bytes > _HUGE_BODY_BYTES:
            return self.huge
        return self.large if num_bytes > LARGE_BODY_BYTES else self.small


class Turn:
    """One request's way through the lanes. It holds a place in one at a time, from its first `run` on."""

    def __init__(self, lanes: _Lanes, client: Client, held: contextlib.AsyncExitStack, num_bytes: int) -> None:
        self._lanes = lanes
        self._client = client
        self._held = held
        self._usual_lane = lanes.for_size(num_bytes)
        self._lane: _Lane | None = None

    async def run(self, work: Callable[[], T], *, has_images: bool = False, has_grammar: bool = False) -> T:
        """Work that turns out to be slow to render is started again, in the lane for that."""
        first = self._lanes.images if has_images else self._lanes.grammars if has_grammar else self._usual_lane
        for lane in (first, self._lanes.slow):
            if lane is not self._lane:
                await self._held.aclose()
                await self._held.enter_async_context(lane.place(self._client))
                self._lane = lane
            with contextlib.suppress(OverAllowance):
                return await lane.run(work)
        message = "messages take the chat template more CPU time than this server's --max-render-seconds: send fewer"
        raise ApiError(400, message, param="messages")

    async def step_aside(self, until: Awaitable[None]) -> None:
        """Waits without a place in any lane."""
        await self._held.aclose()
        self._lane = None
        await until


class Preparers:
    """For use from one event loop, but for `join`."""

    def __init__(self, max_render_seconds: float) -> None:
        quick = min(_SECONDS_OF_A_QUICK_RENDERING, max_render_seconds)
        self._lanes = _Lanes(
            small=_Lane("inputs", _THREADS_FOR_SMALL_BODIES, quick, share=_THREADS_FOR_SMALL_BODIES),
            large=_Lane("large-inputs", 1, quick),
            huge=_Lane("huge-inputs", 1, quick),
            grammars=_Lane("grammars", 1, quick),
            images=_Lane("images", _THREADS_FOR_IMAGES, quick),
            slow=_Lane("slow-chats", 1, max_render_seconds),
        )
        self._open_turns: set[asyncio.Timeout] = set()
        self._has_given_up = False

    @contextlib.asynccontextmanager
    async def turn(self, client: Client, num_bytes: int) -> AsyncIterator[Turn]:
        ending = asyncio.timeout(0 if self._has_given_up else None)
        try:
            async with ending, contextlib.AsyncExitStack() as held:
                self._open_turns.add(ending)
                yield Turn(self._lanes, client, held, num_bytes)
        except TimeoutError:
            if not ending.expired():
                raise
            raise ApiError(503, "The server stopped before this request had begun", code="engine_failed") from None
        finally:
            self._open_turns.discard(ending)

    def give_up(self) -> None:
        """Ends every turn, now and later, with a 503."""
        self._has_given_up = True
        for ending in self._open_turns:
            if not ending.expired():
                ending.reschedule(0)

    def join(self) -> None:
        """Waits for the threads. One that is in native code, such as a tokenizer's, ends only after that."""
        for lane in self._lanes:
            lane.threads.shutdown(cancel_futures=True)
