"""Admits requests to the engine, and sees each one out however its connection ends."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from autodeploy.core.errors import summary
from autodeploy.core.outputs import RequestOutput
from autodeploy.core.sampling import SamplingParams
from autodeploy.core.serving import ServerConfig
from autodeploy.llm import LLM
from autodeploy.runtime.input_processor import PreparedRequest
from autodeploy.runtime.output.stream import RequestStream
from autodeploy.serve import translate
from autodeploy.serve.errors import ApiError
from autodeploy.serve.metrics import Metrics
from autodeploy.serve.protocol import Body

_PREPARERS = 4
_LARGE_BODY_BYTES = 2**16
_LARGEST_BODIES_HELD = 32


async def final(stream: RequestStream, body: Body) -> RequestOutput:
    """The final output. Many logprobs take long to put together, which is then done beside the event loop."""
    await stream.until_finished()
    return await asyncio.to_thread(stream.result) if body.has_logprobs else stream.result()


class Service:
    """The server's view of the engine, for use from one event loop."""

    def __init__(self, llm: LLM, config: ServerConfig) -> None:
        llm.engine_client.check_open()
        self._llm = llm
        self._engine = llm.engine_client
        self.config = config
        self.model = config.served_model_name or str(llm.config.model)
        self.max_seq_len = llm.config.max_seq_len or 0
        self.token_text = self._engine.token_text
        self.metrics = Metrics(self.model, self._engine.stats)
        self.metrics_text = self.metrics.text  # Replicas answer for each other.
        self.capacity = llm.config.max_batch_size + config.max_queue
        self._admitted = 0
        self._large_body_bytes = 0
        # Tokenising would stall every stream. Large bodies and grammars cost the most time and memory, so each kind
        # takes turns on a thread of its own, and other requests do not wait for them.
        self._preparers = ThreadPoolExecutor(_PREPARERS, "autodeploy-inputs")
        self._grammar_compiler = ThreadPoolExecutor(1, "autodeploy-grammars")
        self._large_preparer = ThreadPoolExecutor(1, "autodeploy-large-inputs")
        self._large_turn = asyncio.Lock()
        self._probe: RequestStream | None = None
        self._settling: set[asyncio.Task[None]] = set()

    @property
    def failure(self) -> BaseException | None:
        return self._engine.failure

    def check_health(self) -> None:
        if (failure := self.failure) is not None:
            raise ApiError(503, f"The engine has failed: {summary(failure)}", code="engine_failed")

    def probe(self) -> None:
        """Only a step can show that a fault has passed, and nobody sends requests to a server that is not healthy."""
        if self.failure is not None and (self._probe is None or self._probe.finished):
            with contextlib.suppress(RuntimeError):  # It has been shut down.
                self._probe = self._llm.generate_async([0], SamplingParams(max_tokens=1, detokenize=False))

    def check_model(self, name: str | None) -> None:
        if name not in (None, self.model):
            message = f"The model {name!r:.200} does not exist. This server has {self.model!r}"
            raise ApiError(404, message, param="model", code="model_not_found")

    def check_room(self, samples: int = 1) -> None:
        if samples > self.capacity:
            raise ApiError(400, f"The request has {samples} samples, and this server holds {self.capacity}", param="n")
        if self._admitted + samples > self.capacity:
            raise ApiError(429, f"The queue is full, with {self._admitted} samples. Try again later", code="queue_full")

    @contextlib.contextmanager
    def holding_body(self) -> Iterator[Callable[[int], None]]:
        """Counts a large body against the memory that all of them share. Yields what to tell its size as it grows."""
        held = 0

        def grow(size: int) -> None:
            nonlocal held
            if size <= _LARGE_BODY_BYTES:
                return
            if self._large_body_bytes + size - held > _LARGEST_BODIES_HELD * self.config.max_body_bytes:
                raise ApiError(429, "The server holds too many large requests. Try again later", code="queue_full")
            self._large_body_bytes += size - held
            held = size

        try:
            yield grow
        finally:
            self._large_body_bytes -= held

    @contextlib.asynccontextmanager
    async def started(self, kind: type[Body], data: bytes) -> AsyncIterator[tuple[Body, list[RequestStream]]]:
        """Parses a body and runs it. A large one waits for its turn as bytes, which take the least memory."""
        is_large = len(data) > _LARGE_BODY_BYTES
        threads = self._large_preparer if is_large else self._preparers
        async with contextlib.AsyncExitStack() as stack:
            async with self._large_turn if is_large else contextlib.nullcontext():
                loop = asyncio.get_running_loop()
                body = await loop.run_in_executor(threads, kind.parse, data) if is_large else kind.parse(data)
                streams = await stack.enter_async_context(self._running(body, threads))
            yield body, streams

    @contextlib.asynccontextmanager
    async def _running(self, body: Body, threads: ThreadPoolExecutor) -> AsyncIterator[list[RequestStream]]:
        """A stream for each prompt. On leaving, they are aborted, and keep their places until the engine lets go."""
        self.check_model(body.model)
        self.check_room(samples := translate.sample_count(body, self.config))
        self._admitted += samples
        arrival = time.perf_counter()
        streams = []
        try:
            threads = self._grammar_compiler if body.has_grammar else threads
            prepared = await asyncio.get_running_loop().run_in_executor(threads, self._prepare, body)
            self._engine.submit([sequence for request in prepared for sequence in request.sequences])
            streams = [request.stream for request in prepared]
            yield streams
        except RuntimeError:
            self.check_health()
            raise
        finally:
            for stream in streams:
                stream.abort()
            self._settling.add(task := asyncio.create_task(self._settle(body, streams, samples, arrival)))
            task.add_done_callback(self._settling.discard)

    def _prepare(self, body: Body) -> list[PreparedRequest]:
        try:
            params = translate.sampling_params(body, self.config)
            prompts = translate.encode(body, self._engine.encoder, self._llm.tokenizer, self.config)
            translate.check_sizes(body, params, [len(prompt.token_ids) for prompt in prompts], self.max_seq_len)
            return [self._engine.prepare(prompt, params, streaming=body.stream) for prompt in prompts]
        except ValueError as error:
            raise translate.refusal(error, body) from None

    async def _settle(self, body: Body, streams: list[RequestStream], samples: int, arrival: float) -> None:
        try:
            for stream in streams:
                with contextlib.suppress(Exception):  # Its caller has been told, or has gone.
                    self.metrics.count(await final(stream, body), stream.finished_at - arrival)
        finally:
            self._admitted -= samples
