"""The caller's end of a request: it gathers the engine's updates into outputs, on the caller's thread."""

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from typing import Any

from autodeploy.core.outputs import CompletionOutput, Logprob, RequestMetrics, RequestOutput, TraceEntry
from autodeploy.core.sampling import SamplingParams
from autodeploy.runtime.detokenizer import Detokenizer
from autodeploy.runtime.request import Update


class OutputBuilder:
    def __init__(
        self, request_id: str, prompt: str | None, prompt_ids: list[int], params: SamplingParams, tokenizer: Any
    ) -> None:
        self.request_id, self._prompt, self._prompt_ids, self._params = request_id, prompt, prompt_ids, params
        self._tokenizer = tokenizer if params.detokenize else None
        self._detokenizer = None
        if self._tokenizer is not None:
            self._detokenizer = Detokenizer(tokenizer, prompt_ids, skip_special_tokens=params.skip_special_tokens)
        self._last = Update(RequestMetrics())
        self._text = ""
        self._token_ids: list[int] = []
        self._logprobs: list[dict[int, Logprob]] = []
        self._cumulative_logprob = 0.0
        self._trace: list[TraceEntry] = []
        self._shown_characters = self._shown_tokens = 0

    def add(self, update: Update) -> None:
        self._last = update
        self._token_ids += update.token_ids
        if self._detokenizer is not None:
            # As in vLLM, the token that stops a request is among its ids but not in its text.
            self._text += "".join(
                map(self._detokenizer.add, update.token_ids[: -1 if update.finish_reason == "stop" else None])
            )
            self._text += self._detokenizer.flush() if update.finish_reason else ""
        for token, ranking in zip(update.token_ids, update.rankings, strict=False):
            ranked = {
                best: Logprob(logprob, rank, self._spell(best)) for rank, (best, logprob) in enumerate(ranking, 1)
            }
            self._logprobs.append(ranked)
            self._cumulative_logprob += ranked[token].logprob
        if update.trace is not None:
            self._trace.append(update.trace)

    def snapshot(self) -> RequestOutput:
        with_logprobs = self._params.logprobs is not None
        completion = CompletionOutput(
            index=0,
            text=self._text,
            token_ids=list(self._token_ids),
            cumulative_logprob=self._cumulative_logprob if with_logprobs else None,
            logprobs=list(self._logprobs) if with_logprobs else None,
            finish_reason=self._last.finish_reason,
            stop_reason=self._last.stop_reason,
            text_diff=self._text[self._shown_characters :],
            token_ids_diff=self._token_ids[self._shown_tokens :],
        )
        self._shown_characters, self._shown_tokens = len(self._text), len(self._token_ids)
        return RequestOutput(
            request_id=self.request_id,
            prompt=self._prompt,
            prompt_token_ids=self._prompt_ids,
            outputs=[completion],
            finished=self._last.finish_reason is not None,
            metrics=self._last.metrics,
            trace=list(self._trace) if self._params.trace else None,
        )

    def _spell(self, token: int) -> str | None:
        return None if self._tokenizer is None else self._tokenizer.decode([token])


class Mailbox:
    """Carries updates from the engine's thread. Without `streaming`, readers wake only for the last one."""

    def __init__(self, *, streaming: bool) -> None:
        self.streaming = streaming
        self.updates: deque[Update] = deque()
        self.closed = False
        self.lock = threading.RLock()
        self._wakers: list[Callable[[], None]] = []

    def deliver(self, update: Update) -> None:
        with self.lock:
            self.updates.append(update)
            self.closed = update.finish_reason is not None
            if self.streaming or self.closed:
                for wake in self._wakers:
                    wake()

    @contextlib.contextmanager
    def waking(self, wake: Callable[[], None]) -> Iterator[None]:
        with self.lock:
            self._wakers.append(wake)
        try:
            yield
        finally:
            with self.lock:
                self._wakers.remove(wake)


class RequestStream:
    """A running request. Iterate it with `for` or `async for`, or wait for its end with `await` or `result()`.

    A streaming request yields once per target pass that gave it tokens; any other yields only its final output.
    """

    def __init__(self, builder: OutputBuilder, mailbox: Mailbox, abort: Callable[[], None]) -> None:
        self._builder, self._mailbox, self._abort = builder, mailbox, abort
        self._latest = builder.snapshot()
        self._error: BaseException | None = None
        self._reading = threading.Lock()

    @property
    def request_id(self) -> str:
        return self._builder.request_id

    @property
    def outputs(self) -> list[CompletionOutput]:
        """Those of the output that was last yielded or returned."""
        return self._latest.outputs

    @property
    def finished(self) -> bool:
        """Whether the request has ended, so that `result()` will not block."""
        return self._mailbox.closed

    def abort(self) -> None:
        """Ends the request after the running step, with the `finish_reason` "abort"."""
        self._abort()

    def result(self, timeout: float | None = None) -> RequestOutput:
        """The final output. After a `TimeoutError` the request goes on."""
        self._wait(lambda: self.finished, timeout)
        return self._read(everything=True)

    def __iter__(self) -> Iterator[RequestOutput]:
        while not self._latest.finished:
            self._wait(self._has_output, None)
            yield self._read(everything=not self._mailbox.streaming)

    async def __aiter__(self) -> AsyncIterator[RequestOutput]:
        while not self._latest.finished:
            await self._wait_async(self._has_output)
            yield self._read(everything=not self._mailbox.streaming)

    def __await__(self) -> Generator[Any, None, RequestOutput]:
        yield from self._wait_async(lambda: self.finished).__await__()
        return self._read(everything=True)

    def _has_output(self) -> bool:
        return self.finished or (self._mailbox.streaming and bool(self._mailbox.updates))

    def _wait(self, ready: Callable[[], bool], timeout: float | None) -> None:
        event = threading.Event()
        with self._mailbox.waking(lambda: event.set() if ready() else None):
            if not ready() and not event.wait(timeout):
                raise TimeoutError(f"request {self.request_id} has not finished after {timeout} s")

    async def _wait_async(self, ready: Callable[[], bool]) -> None:
        loop, event = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            if ready():
                with contextlib.suppress(RuntimeError):  # The loop was closed with this wait still pending.
                    loop.call_soon_threadsafe(event.set)

        with self._mailbox.waking(wake):
            if not ready():
                await event.wait()

    def _read(self, *, everything: bool) -> RequestOutput:
        with self._reading:
            updates = self._mailbox.updates
            count = len(updates) if everything else min(len(updates), 1)
            for update in [updates.popleft() for _ in range(count)]:
                self._builder.add(update)
                self._error = update.error
            if self._error is not None:
                raise self._error
            if count:
                self._latest = self._builder.snapshot()
            return self._latest
