"""Admits requests to the engine, and sees each one out however its connection ends."""

import asyncio
import contextlib
import functools
import time
from collections.abc import AsyncIterator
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
        self.token_bytes = functools.lru_cache(2**16)(self._engine.token_bytes)
        self.metrics = Metrics(self.model, self._engine.stats)
        self.metrics_text = self.metrics.text  # Replicas answer for each other.
        self.capacity = llm.config.max_batch_size + config.max_queue
        self._admitted = 0
        # Tokenising would stall every stream. A grammar can take seconds and a gigabyte, so those go one at a time.
        self._preparers = ThreadPoolExecutor(_PREPARERS, "autodeploy-inputs")
        self._grammar_compiler = ThreadPoolExecutor(1, "autodeploy-grammars")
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

    @contextlib.asynccontextmanager
    async def running(self, body: Body) -> AsyncIterator[list[RequestStream]]:
        """A stream for each prompt. On leaving, they are aborted, and keep their places until the engine lets go."""
        self.check_model(body.model)
        self.check_room(samples := translate.sample_count(body, self.config))
        self._admitted += samples
        arrival = time.perf_counter()
        streams = []
        try:
            threads = self._grammar_compiler if body.has_grammar else self._preparers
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
            if params.logprobs is not None or getattr(body, "echo", False):
                self.token_bytes(0)  # The first call is slow.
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
