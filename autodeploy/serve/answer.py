"""What the response of each API must do, and the events that the Responses and Messages APIs are both built from."""

import abc
import json
import secrets
import string
from collections.abc import Sequence
from typing import ClassVar

import pydantic_core

from autodeploy.core.outputs import AnswerPart, RequestOutput
from autodeploy.serve.errors import ApiError
from autodeploy.serve.fields import Json
from autodeploy.serve.protocol import Body
from autodeploy.text.token_text import TokenText


def call_id() -> str:
    """Nine letters and digits, since Mistral's templates take no other kind."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


def compact_json(event: Json) -> str:
    """In ASCII, since some clients break a stream's lines at Unicode's line separators too."""
    try:
        return pydantic_core.to_json(event, ensure_ascii=True).decode()
    except pydantic_core.PydanticSerializationError:  # Only the slower encoder can write a lone surrogate.
        return json.dumps(event, separators=(",", ":"))


class Answer(abc.ABC):
    """The response to one request. A stream is its `opening`, `chunks` for each output, and `closing` or `failing`."""

    STREAMS_OVERFLOW: ClassVar[bool] = False  # Whether a prompt that is too long is reported as an event.

    def __init__(self, body: Body, model: str, token_text: TokenText) -> None:
        self._body = body
        self._model = model
        self._token_text = token_text

    @abc.abstractmethod
    def whole(self, results: Sequence[RequestOutput]) -> str:
        """The response without a stream, as JSON."""

    def opening(self, num_prompt_tokens: int) -> list[Json]:
        return []

    @abc.abstractmethod
    def chunks(self, number: int, result: RequestOutput) -> list[Json]:
        """The events for what is new in the output of prompt `number`."""

    @abc.abstractmethod
    def closing(self, results: Sequence[RequestOutput]) -> list[Json]: ...

    @abc.abstractmethod
    def failing(self, error: ApiError) -> list[Json]: ...

    @abc.abstractmethod
    def framed(self, events: Sequence[Json], *, is_last: bool = False) -> str:
        """As server-sent events."""

    @abc.abstractmethod
    def keep_alive(self) -> str:
        """What to send while there is nothing to say."""


class BlockAnswer(Answer):
    """An answer as a list of blocks, each of which opens, grows and closes before the next. It has one sample.

    A whole response is built by the same events as a stream, so the two cannot differ.
    """

    def __init__(self, body: Body, model: str, token_text: TokenText) -> None:
        super().__init__(body, model, token_text)
        self._num_closed = 0
        self._num_sent: int | None = None  # The characters of the open block, if there is one.

    def whole(self, results: Sequence[RequestOutput]) -> str:
        self.chunks(0, results[0])
        return json.dumps(self._final(results[0]))

    def chunks(self, number: int, result: RequestOutput) -> list[Json]:
        [output] = result.outputs
        # Clients refuse a blank block when it is sent back to them.
        parts = [part for part in self._shown(output.parts) if part.call or part.text.strip()]
        events = []
        for index, part in enumerate(parts[self._num_closed :], self._num_closed):
            if self._num_sent is None:
                events += self._open(index, part)
            text = part.call.arguments if part.call else part.text
            if new := text[self._num_sent or 0 :]:
                events += self._grow(index, part, new)
            self._num_sent = len(text)
            if part.call or result.finished or index < len(parts) - 1:
                is_cut = output.finish_reason == "length" and index == len(parts) - 1 and not part.call
                events += self._close(index, part, is_cut=is_cut)
                self._num_closed += 1
                self._num_sent = None
        return events

    def framed(self, events: Sequence[Json], *, is_last: bool = False) -> str:
        return "".join([f"event: {event['type']}\ndata: {compact_json(event)}\n\n" for event in events])

    @abc.abstractmethod
    def _shown(self, parts: Sequence[AnswerPart]) -> Sequence[AnswerPart]:
        """The parts as this API shows them."""

    @abc.abstractmethod
    def _open(self, index: int, part: AnswerPart) -> list[Json]: ...

    @abc.abstractmethod
    def _grow(self, index: int, part: AnswerPart, text: str) -> list[Json]: ...

    @abc.abstractmethod
    def _close(self, index: int, part: AnswerPart, *, is_cut: bool) -> list[Json]: ...

    @abc.abstractmethod
    def _final(self, result: RequestOutput) -> Json:
        """The response's object, once all blocks are closed."""
