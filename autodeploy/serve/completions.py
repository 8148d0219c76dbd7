"""Formats engine outputs as the responses of OpenAI's completions and chat, whole or as the chunks of a stream."""

import dataclasses
import json
import time
import uuid
from collections.abc import Iterable, Sequence
from typing import Any

from autodeploy.core.outputs import LOWEST_LOGPROB, AnswerPart, CompletionOutput, Logprob, RequestOutput
from autodeploy.serve.agents import custom_tools
from autodeploy.serve.answer import Answer, call_id, check_not_withdrawn, compact_json, weights_version
from autodeploy.serve.errors import ApiError
from autodeploy.serve.fields import Json
from autodeploy.serve.offsets import TextOffsets, echo_offsets
from autodeploy.serve.protocol import Body, ChatBody
from autodeploy.text.token_text import TokenText

Ranked = dict[int, Logprob]


def finite(entry: Logprob) -> float:
    return entry.logprob if entry.logprob > LOWEST_LOGPROB else LOWEST_LOGPROB


def id_as_token(token: int) -> str:
    return f"token_id:{token}"


def _best(ranked: Ranked, count: int) -> list[tuple[int, Logprob]]:
    return [(token, entry) for token, entry in ranked.items() if entry.rank <= count]


def usage(results: Sequence[RequestOutput]) -> Json:
    prompt = sum(len(result.prompt_token_ids) for result in results)
    completion = sum(len(output.token_ids) for result in results for output in result.outputs)
    drafted, accepted, cached = (
        sum(getattr(result.metrics, name) for result in results) for name in ("drafted", "accepted", "cached_tokens")
    )
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
        "completion_tokens_details": {
            "accepted_prediction_tokens": accepted,
            "rejected_prediction_tokens": drafted - accepted,
        },
    }


class CompletionAnswer(Answer):
    """The response to one completion request.

    Choices are numbered through the samples of one prompt after another.
    """

    PREFIX = "cmpl"
    WHOLE = "text_completion"
    CHUNK = "text_completion"

    def __init__(self, body: Body, model: str, token_text: TokenText) -> None:
        super().__init__(body, model, token_text)
        self._head = self._identity()
        self._wants_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._wants_running_usage = body.wants_running_usage
        self._echoes = getattr(body, "echo", False)
        self._shown: dict[int, tuple[int, int]] = {}  # The characters and the tokens of each choice.
        self._ended: set[int] = set()
        self._offsets: dict[int, TextOffsets] = {}

    def whole(self, results: Sequence[RequestOutput]) -> str:
        """The non-streaming response as JSON. It is encoded a choice at a time, since the encoder holds the GIL."""
        choices = (json.dumps(choice) for numbered in enumerate(results) for choice in self._choices(*numbered))
        fields = {"object": self.WHOLE, "usage": usage(list(map(self._asked_for, results)))}
        rest = json.dumps(self._head | fields | weights_version(results[0]) | self._prompt_fields(results[0]))
        return f'{rest[:-1]}, "choices": [{", ".join(choices)}]}}'

    def chunks(self, number: int, result: RequestOutput) -> list[Json]:
        """The stream chunks for what is new in the output of prompt `number`."""
        self._head |= weights_version(result)
        is_first = not self._shown
        chunks = list(map(self._chunk, self._choices(number, result)))
        if chunks:
            chunks[0] |= self._prompt_fields(result, is_first=is_first)
        if self._wants_running_usage:
            so_far = usage([self._asked_for(result)])
            for chunk in chunks:
                chunk["usage"] = so_far
        return chunks

    def closing(self, results: Sequence[RequestOutput]) -> list[Json]:
        return [self._chunk() | {"usage": usage(list(map(self._asked_for, results)))}] if self._wants_usage else []

    def failing(self, error: ApiError) -> list[Json]:
        return [error.body()]

    def framed(self, events: Sequence[Json], *, is_last: bool = False) -> str:
        lines = "".join([f"data: {compact_json(event)}\n\n" for event in events])
        return lines + "data: [DONE]\n\n" * is_last

    def keep_alive(self) -> str:
        return ": waiting\n\n"

    def _identity(self) -> Json:
        return {"id": f"{self.PREFIX}-{uuid.uuid4().hex}", "created": int(time.time()), "model": self._model}

    def _prompt_fields(self, result: RequestOutput, *, is_first: bool = True) -> Json:
        """What a route with one prompt says of it beside the choices, as in vLLM."""
        return {}

    def _chunk(self, *choices: Json) -> Json:
        chunk: Json = {**self._head, "object": self.CHUNK, "choices": choices}
        if self._wants_usage:
            chunk["usage"] = None
        return chunk

    def _asked_for(self, result: RequestOutput) -> RequestOutput:
        """The result without its token if `max_tokens` is 0: the engine always generates at least one."""
        if self._body.max_tokens != 0:
            return result
        blank: Json = {"text": "", "token_ids": [], "finish_reason": "length", "stop_reason": None}
        outputs = [dataclasses.replace(output, **blank) if output.token_ids else output for output in result.outputs]
        return dataclasses.replace(result, outputs=outputs)

    def _has_call(self, output: CompletionOutput) -> bool:
        return False

    def _choices(self, number: int, result: RequestOutput) -> list[Json]:
        if self._echoes and result.outputs[0].logprobs == []:
            return []  # The prompt's logprobs come with the first sample, which need not be the first to arrive.
        choices = []
        for index, output in enumerate(self._asked_for(result).outputs, number * len(result.outputs)):
            is_first = index not in self._shown
            characters, tokens = self._shown.get(index, (0, 0))
            if index in self._ended or not (len(output.token_ids) > tokens or output.finish_reason):
                continue
            self._shown[index] = len(output.text), len(output.token_ids)
            if output.finish_reason:
                self._ended.add(index)
            choice = {"index": index, **self._content(index, result, output, characters, tokens, is_first=is_first)}
            has_called = output.finish_reason == "stop" and self._has_call(output)
            choice["finish_reason"] = "tool_calls" if has_called else output.finish_reason
            choice["stop_reason"] = output.stop_reason
            if self._body.return_token_ids:
                choice["token_ids"] = output.token_ids[tokens:]
                if is_first:
                    choice["prompt_token_ids"] = result.prompt_token_ids
            choices.append(choice)
        if result.finished and choices:
            choices[-1 if self._body.stream else 0] |= self._extras(result)
        return choices

    def _extras(self, result: RequestOutput) -> Json:
        """The fields that are sent once for each prompt."""
        extras: Json = {} if result.acceptance_rule == "exact" else {"acceptance_rule": result.acceptance_rule}
        if result.trace is not None:
            extras["trace"] = list(map(dataclasses.asdict, result.trace))
        if self._body.prompt_logprobs is not None:
            extras["prompt_logprobs"] = [
                ranked and {token: vars(entry) | {"logprob": finite(entry)} for token, entry in ranked.items()}
                for ranked in result.prompt_logprobs or ()
            ]
        return extras

    def _content(
        self,
        index: int,
        result: RequestOutput,
        output: CompletionOutput,
        characters: int,
        tokens: int,
        *,
        is_first: bool,
    ) -> Json:
        """What a choice has gained after its first `characters` and `tokens`."""
        prompt_ids = result.prompt_token_ids
        echo = (result.prompt or self._token_text.decode(prompt_ids)) if self._echoes and is_first else ""
        text = echo + output.text[characters:]
        if output.logprobs is None:
            return {"text": text, "logprobs": None}
        if is_first:
            skips = self._body.skip_special_tokens is not False
            self._offsets[index] = TextOffsets(self._token_text, prompt_ids, len(echo), skip_special_tokens=skips)
        ranks = ranks_from(tokens, output)
        offsets = [self._offsets[index].add(token) for token, _ in ranks]
        if self._echoes and is_first:
            ranks = [*zip(prompt_ids, result.prompt_logprobs or (), strict=False), *ranks]
            offsets = echo_offsets(self._token_text, prompt_ids, echo) + offsets
        return {"text": text, "logprobs": self._table(ranks) | {"text_offset": offsets}}

    def _table(self, ranks: Iterable[tuple[int, Ranked | None]]) -> Json:
        table: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": []}
        for token, ranked in ranks:
            table["tokens"].append(self._name(token))
            table["token_logprobs"].append(ranked and finite(ranked[token]))
            best: Json = {}
            for candidate, entry in (ranked or {}).items():  # Of two that are spelled alike, the likelier comes first.
                best.setdefault(self._name(candidate), finite(entry))
            table["top_logprobs"].append(best or None)
        return table

    def _name(self, token: int) -> str:
        """A token's text as OpenAI writes it, including for a token that is only part of a UTF-8 character."""
        if self._body.return_tokens_as_token_ids:
            return id_as_token(token)
        try:
            return self._token_text.bytes_of(token).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self._token_text.bytes_of(token))


def ranks_from(start: int, output: CompletionOutput) -> list[tuple[int, Any]]:
    return list(zip(output.token_ids[start:], (output.logprobs or [])[start:], strict=False))


class ChatAnswer(CompletionAnswer):
    """The response to one chat completion request."""

    PREFIX = "chatcmpl"
    WHOLE = "chat.completion"
    CHUNK = "chat.completion.chunk"

    def __init__(self, body: Body, model: str, token_text: TokenText) -> None:
        super().__init__(body, model, token_text)
        assert isinstance(body, ChatBody)
        self._includes_reasoning = body.include_reasoning
        self._num_top_logprobs = body.top_logprobs or 0
        self._custom_names = custom_tools.custom_names(body.tools)
        self._sent: dict[int, tuple[int, int]] = {}  # The lengths of the reasoning and the content.
        self._sent_of_calls: dict[tuple[int, int], int] = {}  # The length of each choice's calls' arguments.

    def opening(self, num_prompt_tokens: int) -> list[Json]:
        first = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [self._chunk({"index": index, **first}) for index in range(self._body.n)]

    def _prompt_fields(self, result: RequestOutput, *, is_first: bool = True) -> Json:
        return {"prompt_token_ids": result.prompt_token_ids} if is_first and self._body.return_token_ids else {}

    def _content(
        self,
        index: int,
        result: RequestOutput,
        output: CompletionOutput,
        characters: int,
        tokens: int,
        *,
        is_first: bool,
    ) -> Json:
        logprobs = None if output.logprobs is None else self._logprobs(ranks_from(tokens, output))
        new = self._new_parts(index, output)
        if self._body.stream:
            return {"delta": new, "logprobs": logprobs}
        content = new["content"] or (None if "tool_calls" in new else "")
        return {"message": {"role": "assistant", **new, "content": content, "refusal": None}, "logprobs": logprobs}

    def _logprobs(self, ranks: list[tuple[int, Ranked]]) -> Json:
        count = self._num_top_logprobs
        entries = [
            self._entry(token, ranked[token]) | {"top_logprobs": [self._entry(*pair) for pair in _best(ranked, count)]}
            for token, ranked in ranks
        ]
        return {"content": entries, "refusal": None}

    def _has_call(self, output: CompletionOutput) -> bool:
        parts = custom_tools.with_bare_inputs(output.parts, self._custom_names)
        return any(part.call and part.is_whole for part in parts)

    def _new_parts(self, index: int, output: CompletionOutput) -> Json:
        parts = custom_tools.with_bare_inputs(output.parts, self._custom_names)
        reasoning, content = output.reasoning_content or "", output.content or ""
        if self._custom_names:  # A malformed call of one has become content.
            content = "".join(part.text for part in parts if part.kind == "content")
        if self._body.stream and output.finish_reason:
            for part in parts:
                if part.call and part.call.name in self._custom_names:  # Bare text does not show where it breaks off.
                    check_not_withdrawn(part, output)
        sent_reasoning, sent_content = self._sent.get(index, (0, 0))
        self._sent[index] = len(reasoning), len(content)
        new: Json = {"content": content[sent_content:]}
        if calls := self._new_calls(index, parts):
            new["tool_calls"] = calls
        if len(reasoning) > sent_reasoning and self._includes_reasoning:
            new["reasoning_content"] = new["reasoning"] = reasoning[sent_reasoning:]  # vLLM's clients read the second.
        return new

    def _new_calls(self, index: int, parts: Sequence[AnswerPart]) -> list[Json]:
        """A stream has a call's id and name once, and a long call's arguments as they come."""
        entries = []
        for at, call in enumerate(part.call for part in parts if part.call and (part.is_whole or self._body.stream)):
            kind, field = ("custom", "input") if call.name in self._custom_names else ("function", "arguments")
            place: Json = {"index": at} if self._body.stream else {}
            if (sent := self._sent_of_calls.get((index, at))) is None:
                entries.append(
                    {"id": call_id(), "type": kind, kind: {"name": call.name, field: call.arguments}} | place
                )
            elif len(call.arguments) > sent:
                entries.append({kind: {field: call.arguments[sent:]}} | place)
            self._sent_of_calls[index, at] = len(call.arguments)
        return entries

    def _entry(self, token: int, entry: Logprob) -> Json:
        return {"token": self._name(token), "logprob": finite(entry), "bytes": list(self._token_text.bytes_of(token))}
