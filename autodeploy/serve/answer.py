"""What the response of each API must do, and the events that the Responses and Messages APIs are both built from."""

import abc
import json
import secrets
import string
from collections.abc import Sequence
from typing import ClassVar

import pydantic_core

from autodeploy.core.outputs import AnswerPart, CompletionOutput, RequestOutput, ToolCall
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


def weights_version(result: RequestOutput) -> Json:
    """The field that every API's answer has beside its own."""
    return {"weights_version": result.weights_version}


def check_not_withdrawn(part: AnswerPart, output: CompletionOutput) -> None:
    """For a call that its stream's client would take for whole once it is closed. Only an error can take it back.

    That is not needed for the last call of an answer that has reached its limit, since clients are told of that.
    """
    if part.is_whole:
        return
    last_call = next(each for each in reversed(output.parts) if each.call)
    if output.finish_reason != "length" or last_call.is_whole:
        raise ApiError(500, "the model wrote a malformed call, of which a part has been streamed; do not run it")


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
        self._verbatim_texts: dict[str, str] = {}  # By what stands for each.

    def whole(self, results: Sequence[RequestOutput]) -> str:
        [output] = results[0].outputs
        self._events(output, [part for part in output.parts if part.is_whole])
        text = json.dumps(self._final(results[0]))
        for stand_in, verbatim in self._verbatim_texts.items():
            text = text.replace(json.dumps(stand_in), verbatim)
        return text

    def chunks(self, number: int, result: RequestOutput) -> list[Json]:
        [output] = result.outputs
        return self._events(output, output.parts)

    def _verbatim(self, json_text: str) -> str:
        """What stands for a value that a whole response holds as it is written. Python cannot hold all of JSON."""
        stand_in = secrets.token_hex(16)
        self._verbatim_texts[stand_in] = json_text
        return stand_in

    def _events(self, output: CompletionOutput, all_parts: Sequence[AnswerPart]) -> list[Json]:
        # Clients refuse a blank block when it is sent back to them.
        parts = [part for part in self._shown(all_parts) if part.call or part.text.strip()]
        events = []
        for index, part in enumerate(parts[self._num_closed :], self._num_closed):
            if self._num_sent is None:
                events += self._open(index, part)
            text = part.call.arguments if part.call else part.text
            if new := text[self._num_sent or 0 :]:
                events += self._grow(index, part, new)
            self._num_sent = len(text)
            is_last = index == len(parts) - 1
            if (part.call and part.is_whole) or output.finish_reason or not is_last:
                if part.call and not self._shows_a_break(part.call):
                    check_not_withdrawn(part, output)
                is_cut = not part.is_whole if part.call else output.finish_reason == "length" and is_last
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
    def _shows_a_break(self, call: ToolCall) -> bool:
        """Whether this API's clients can tell by a call's arguments that they are unfinished."""

    @abc.abstractmethod
    def _open(self, index: int, part: AnswerPart) -> list[Json]: ...

    @abc.abstractmethod
    def _grow(self, index: int, part: AnswerPart, text: str) -> list[Json]: ...

    @abc.abstractmethod
    def _close(self, index: int, part: AnswerPart, *, is_cut: bool) -> list[Json]: ...

    @abc.abstractmethod
    def _final(self, result: RequestOutput) -> Json:
        """The response's object, once all blocks are closed."""
