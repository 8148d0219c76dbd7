"""Admits requests to the engine, and sees each one out however its connection ends."""

import asyncio
import contextlib
import dataclasses
import functools
from collections.abc import AsyncIterator, Callable
from typing import Any, NamedTuple

from starlette.responses import Response

from autodeploy.base.allowance import until_revoked
from autodeploy.base.errors import summary
from autodeploy.base.log import logger
from autodeploy.core.adapters import LoRARequest
from autodeploy.core.outputs import RequestOutput
from autodeploy.core.sampling import SamplingParams
from autodeploy.grammar.cache import grammars_salted
from autodeploy.runtime import client as engine_client
from autodeploy.runtime.input_processor import PreparedRequest
from autodeploy.runtime.output.stream import RequestStream
from autodeploy.serve import translate
from autodeploy.serve.clients import Client, Clients
from autodeploy.serve.config import ServerConfig
from autodeploy.serve.errors import ApiError, json_response
from autodeploy.serve.fields import Json, log_ignored
from autodeploy.serve.gate import HeldBodies
from autodeploy.serve.metrics import Metrics
from autodeploy.serve.models import Models, ServedAdapter
from autodeploy.serve.pace import Pace
from autodeploy.serve.preparers import LARGE_BODY_BYTES, Preparers, Turn
from autodeploy.serve.protocol import Body, ChatBody
from autodeploy.serve.request_log import RequestLog
from autodeploy.serve.served_model import ServedModel
from autodeploy.serve.trainer.pause import Pause
from autodeploy.text.prompts import Encoded

Parse = Callable[[bytes], Body]
ParseQuestion = Callable[["Service", bytes], "Question"]

_MOST_TOKENS_OF_A_SHORT_CHAT = 128  # Parsing these costs little more than handing them to a thread.


class Question(NamedTuple):
    """A parsed request that needs the tokenizer and not the engine."""

    answer: Callable[[], Json]
    has_images: bool = False


class Started(NamedTuple):
    body: Body
    streams: list[RequestStream]  # One for each prompt.
    num_prompt_tokens: int


async def final(stream: RequestStream, body: Body) -> RequestOutput:
    """The final output. Many logprobs, or a long chat to parse, take long, so that is done beside the event loop."""
    await stream.until_finished()
    is_long_chat = isinstance(body, ChatBody) and stream.num_unread_tokens > _MOST_TOKENS_OF_A_SHORT_CHAT
    is_slow = is_long_chat or (stream.has_backlog and body.has_logprobs)
    return await asyncio.to_thread(stream.result) if is_slow else stream.result()


class Service:
    """The server's view of the engine, for use from one event loop."""

    def __init__(self, engine: engine_client.Client[Any], model: ServedModel, config: ServerConfig) -> None:
        engine.check_open()
        if config.pool_per_credential and not model.has_public_pool:
            raise ValueError("pool_per_credential needs an LLM that has suffix drafts, with is_public_pool")
        self.engine = engine
        self.config = config
        self.max_seq_len = engine.encoder.max_seq_len
        self.generation = model.generation
        self.generation.check()
        self.served = model
        model.log()
        self.models = Models(engine, model, config)
        self.token_text = self.engine.token_text
        self.metrics = Metrics(self.models.base_names[0], self.engine.metrics)
        self.metrics_text = self.metrics.text  # Replicas answer for each other.
        self.capacity = model.max_batch_size + config.max_queue
        self._admitted = 0
        self.bodies = HeldBodies(config.max_body_bytes)
        self.clients = Clients(pool_per_credential=config.pool_per_credential)
        self.preparers = Preparers(config.max_render_seconds)
        self.pace = Pace()
        self.pause = Pause()
        self._probe: RequestStream | None = None
        self._settling: set[asyncio.Task[None]] = set()
        self._try_chat_defaults()

    def _try_chat_defaults(self) -> None:
        """A default that no chat could use stops the start, and one that has no effect is named."""
        variables = self.config.default_chat_template_kwargs or {}
        has_budget = self.config.default_thinking_token_budget not in (None, -1)
        if not (variables or has_budget):
            return
        trial = {"messages": [{"role": "user", "content": "Hi"}], "chat_template_kwargs": variables}
        try:
            plan = self.counted(ChatBody.checked(trial)).plan
        except ApiError as error:
            name = "default_chat_template_kwargs" if variables else "default_thinking_token_budget"
            raise ValueError(f"{name} cannot be used: {error}") from None
        if has_budget and plan and plan.form.reasoning is None:
            logger.warning("default_thinking_token_budget has no effect, since the chat template marks no reasoning.")

    @property
    def failure(self) -> BaseException | None:
        return self.engine.failure

    def check_health(self) -> None:
        if (failure := self.failure) is not None:
            raise ApiError(503, f"The engine has failed: {summary(failure)}", code="engine_failed")

    def check_ready(self) -> None:
        """Unlike a step's fault, what this finds does not pass by itself."""
        if (refusal := self.engine.refusal) is None:
            return
        if self.engine.is_sleeping:
            raise ApiError(503, "The engine is asleep, and takes requests again after /wake_up", code="engine_asleep")
        self.check_health()
        raise ApiError(503, f"The engine needs weights: {summary(refusal)}", code="weights_missing")

    def status(self) -> str:
        """Of an engine that has not failed."""
        if self.engine.is_sleeping:
            return "sleeping"
        return "ok" if self.engine.refusal is None else "needs_weights"

    def probe(self) -> None:
        """Only a step can show that a fault has passed, and nobody sends requests to a server that is not healthy."""
        may_pass = self.failure is not None and self.engine.refusal is None
        if may_pass and (self._probe is None or self._probe.finished):
            with contextlib.suppress(RuntimeError):  # It has been shut down.
                params = SamplingParams(max_tokens=1, detokenize=False)
                self._probe = self.engine.start(Encoded(None, [0]), params, streaming=False)

    def note_failure(self, error: ApiError, log: RequestLog) -> None:
        self.metrics.count_error(error.status)
        log.fail(error)

    def check_room(self, samples: int = 1) -> None:
        if samples > self.capacity:
            raise ApiError(400, f"The request has {samples} samples, and this server holds {self.capacity}", param="n")
        if self._admitted + samples > self.capacity:
            raise ApiError(429, f"The queue is full, with {self._admitted} samples. Try again later", code="queue_full")

    async def computed(self, parse: ParseQuestion, data: bytes, client: Client) -> Response:
        """Answers what a body asks of the tokenizer. It holds one place in the queue meanwhile."""
        self.check_room()
        self._admitted += 1
        try:
            async with self.preparers.turn(client, len(data)) as turn:
                question = await turn.run(lambda: parse(self, data))
                return await turn.run(lambda: json_response(question.answer()), has_images=question.has_images)
        finally:
            self._admitted -= 1

    def counted(self, body: Body) -> Encoded:
        """A body's one prompt, even if the context could not hold it."""
        self.models.check(body.model)
        try:
            return translate.encode(body, self.engine.encoder.unlimited(), self.config, self.max_seq_len)[0]
        except ValueError as error:
            raise translate.refusal(error, body, self.max_seq_len) from None

    @contextlib.asynccontextmanager
    async def started(self, parse: Parse, data: bytes, client: Client, log: RequestLog) -> AsyncIterator[Started]:
        """Parses a body and runs it. A large one waits for its turn as bytes, which take the least memory."""
        is_large = len(data) > LARGE_BODY_BYTES
        async with contextlib.AsyncExitStack() as stack:
            async with self.preparers.turn(client, len(data)) as turn:
                body = await turn.run(lambda: parse(data)) if is_large else parse(data)
                adapter = stack.enter_context(self.models.chosen(body.model))
                running = self._running(body, adapter, client.salt(body.cache_salt), turn, log)
                started = await stack.enter_async_context(running)
            yield started

    @contextlib.asynccontextmanager
    async def _running(
        self, body: Body, adapter: ServedAdapter | None, salt: str, turn: Turn, log: RequestLog
    ) -> AsyncIterator[Started]:
        """On leaving, its streams are aborted, and keep their places until the engine lets go."""
        self.check_room(samples := translate.sample_count(body, self.config))
        self._admitted += samples
        streams = []
        try:
            if adapter and not adapter.is_read:
                await turn.step_aside(self.models.read_again(adapter))
            await self._until_open(turn)
            prepare = functools.partial(self._prepare, body, adapter.request if adapter else None, salt)
            prepared, num_prompt_tokens = await turn.run(
                prepare, has_images=body.has_images, has_grammar=body.has_grammar
            )
            await self._until_open(turn)
            self.engine.submit(
                [sequence for request in prepared for sequence in request.sequences], arrived_at=log.arrived_at
            )
            streams = [request.stream for request in prepared]
            self.pause.note(streams)
            yield Started(body, streams, num_prompt_tokens)
        except RuntimeError:
            self.check_health()
            raise
        finally:
            for stream in streams:
                if not stream.finished:
                    stream.abort()
            log.settling = asyncio.create_task(self._settle(body, streams, samples, log))
            self._settling.add(log.settling)
            log.settling.add_done_callback(self._settling.discard)

    async def _until_open(self, turn: Turn) -> None:
        if self.pause.is_on:
            await turn.step_aside(self.pause.until_over())
        self.check_ready()

    def _prepare(self, body: Body, adapter: LoRARequest | None, salt: str) -> tuple[list[PreparedRequest[Any]], int]:
        """A request for each prompt, and the number of their tokens."""
        how = {"streaming": body.stream, "running_metrics": body.wants_running_usage}
        try:
            with grammars_salted(salt):
                prompts, params = self._translated(body)
                salted = (prompt._replace(cache_salt=salt) for prompt in until_revoked(prompts))
                prepared = [self.engine.prepare(prompt, params, lora_request=adapter, **how) for prompt in salted]
                return prepared, sum(len(prompt.token_ids) for prompt in prompts)
        except ValueError as error:
            raise translate.refusal(error, body, self.max_seq_len) from None

    def _translated(self, body: Body) -> tuple[list[Encoded], SamplingParams]:
        params = translate.sampling_params(body, self.config, self.generation)
        if params.prediction is not None and not self.engine.has_suffix_drafts:
            log_ignored("field, of no use without suffix drafts (--draft auto),", "prediction")
            params = dataclasses.replace(params, prediction=None)
        prompts = translate.encode(body, self.engine.encoder, self.config, self.max_seq_len)
        lengths = [len(prompt.token_ids) for prompt in prompts]
        return prompts, translate.fitted(body, params, lengths, self.max_seq_len)

    async def _settle(self, body: Body, streams: list[RequestStream], samples: int, log: RequestLog) -> None:
        try:
            for stream in streams:
                with contextlib.suppress(Exception):  # Its caller has been told, or has gone.
                    log.add(await final(stream, body), stream.finished_at)
        finally:
            self._admitted -= samples
