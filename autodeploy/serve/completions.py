"""Formats engine outputs as the responses of OpenAI's completions and chat, whole or as the chunks of a stream."""

import dataclasses
import json
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from autodeploy.core.outputs import CompletionOutput, Logprob, RequestOutput
from autodeploy.serve.answer import Answer, call_id
from autodeploy.serve.errors import ApiError
from autodeploy.serve.fields import Json
from autodeploy.serve.offsets import TextOffsets, echo_offsets
from autodeploy.serve.protocol import Body, ChatBody, CompletionBody
from autodeploy.text.token_text import TokenText

Ranked = dict[int, Logprob]
_IMPOSSIBLE = -9999.0  # JSON has no infinity.


def _finite(entry: Logprob) -> float:
    return entry.logprob if entry.logprob > _IMPOSSIBLE else _IMPOSSIBLE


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
        self._head = {"id": f"{self.PREFIX}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._wants_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._wants_running_usage = bool(body.stream_options and body.stream_options.continuous_usage_stats)
        self._shown: dict[int, tuple[int, int]] = {}
        self._ended: set[int] = set()
        self._offsets: dict[int, TextOffsets] = {}

    def whole(self, results: Sequence[RequestOutput]) -> str:
        """The non-streaming response as JSON. It is encoded a choice at a time, since the encoder holds the GIL."""
        choices = (json.dumps(choice) for numbered in enumerate(results) for choice in self._choices(*numbered))
        rest = json.dumps(self._head | {"object": self.WHOLE, "usage": usage(list(map(self._asked_for, results)))})
        return f'{rest[:-1]}, "choices": [{", ".join(choices)}]}}'

    def chunks(self, number: int, result: RequestOutput) -> list[Json]:
        """The stream chunks for what is new in the output of prompt `number`."""
        so_far = {"usage": usage([self._asked_for(result)])} if self._wants_running_usage else {}
        return [self._chunk(choice) | so_far for choice in self._choices(number, result)]

    def closing(self, results: Sequence[RequestOutput]) -> list[Json]:
        return [self._chunk() | {"usage": usage(list(map(self._asked_for, results)))}] if self._wants_usage else []

    def failing(self, error: ApiError) -> list[Json]:
        return [error.body()]

    def framed(self, events: Sequence[Json], *, is_last: bool = False) -> str:
        lines = "".join(f"data: {json.dumps(event, separators=(',', ':'))}\n\n" for event in events)
        return lines + "data: [DONE]\n\n" * is_last

    def keep_alive(self) -> str:
        return ": waiting\n\n"

    def _chunk(self, *choices: Json) -> Json:
        return self._head | {"object": self.CHUNK, "choices": choices} | ({"usage": None} if self._wants_usage else {})

    def _asked_for(self, result: RequestOutput) -> RequestOutput:
        """The result without its token if `max_tokens` is 0: the engine always generates at least one."""
        if self._body.max_tokens != 0:
            return result
        blank: Json = {"text": "", "token_ids": [], "finish_reason": "length", "stop_reason": None}
        outputs = [dataclasses.replace(output, **blank) if output.token_ids else output for output in result.outputs]
        return dataclasses.replace(result, outputs=outputs)

    def _choices(self, number: int, result: RequestOutput) -> Iterator[Json]:
        if getattr(self._body, "echo", False) and result.outputs[0].logprobs == []:
            return  # The prompt's logprobs come with the first sample, which need not be the first to arrive.
        for index, output in enumerate(self._asked_for(result).outputs, number * len(result.outputs)):
            is_first = index not in self._shown
            characters, tokens = self._shown.get(index, (0, 0))
            if index in self._ended or not (len(output.token_ids) > tokens or output.finish_reason):
                continue
            self._shown[index] = len(output.text), len(output.token_ids)
            if output.finish_reason:
                self._ended.add(index)
            output = dataclasses.replace(
                output, text_diff=output.text[characters:], token_ids_diff=output.token_ids[tokens:]
            )
            choice = {"index": index, **self._content(index, result, output, is_first=is_first)}
            has_called = output.finish_reason == "stop" and bool(output.tool_calls)
            choice["finish_reason"] = "tool_calls" if has_called else output.finish_reason
            choice["stop_reason"] = output.stop_reason
            if self._body.return_token_ids:
                choice["token_ids"] = output.token_ids_diff
                if is_first:
                    choice["prompt_token_ids"] = result.prompt_token_ids
            yield choice | self._extras(result, output)

    def _extras(self, result: RequestOutput, output: CompletionOutput) -> Json:
        """The per-prompt fields. They are sent once, with the last chunk of the prompt's last sample to end."""
        if not (result.finished and (self._body.stream or output.index == 0)):
            return {}
        extras: Json = {} if result.acceptance_rule == "exact" else {"acceptance_rule": result.acceptance_rule}
        if result.trace is not None:
            extras["trace"] = list(map(dataclasses.asdict, result.trace))
        if self._body.prompt_logprobs is not None:
            extras["prompt_logprobs"] = [
                ranked and {token: vars(entry) | {"logprob": _finite(entry)} for token, entry in ranked.items()}
                for ranked in result.prompt_logprobs or ()
            ]
        return extras

    def _content(self, index: int, result: RequestOutput, output: CompletionOutput, *, is_first: bool) -> Json:
        assert isinstance(self._body, CompletionBody)
        prompt_ids = result.prompt_token_ids
        echo = (result.prompt or self._token_text.decode(prompt_ids)) if self._body.echo and is_first else ""
        if output.logprobs is None:
            return {"text": echo + output.text_diff, "logprobs": None}
        if is_first:
            skips = self._body.skip_special_tokens is not False
            self._offsets[index] = TextOffsets(self._token_text, prompt_ids, len(echo), skip_special_tokens=skips)
        ranks = _new_ranks(output)
        offsets = [self._offsets[index].add(token) for token, _ in ranks]
        if self._body.echo and is_first:
            ranks = [*zip(prompt_ids, result.prompt_logprobs or (), strict=False), *ranks]
            offsets = echo_offsets(self._token_text, prompt_ids, echo) + offsets
        return {"text": echo + output.text_diff, "logprobs": self._table(ranks) | {"text_offset": offsets}}

    def _table(self, ranks: Iterable[tuple[int, Ranked | None]]) -> Json:
        table: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": []}
        for token, ranked in ranks:
            table["tokens"].append(self._name(token))
            table["token_logprobs"].append(ranked and _finite(ranked[token]))
            best: Json = {}
            for candidate, entry in (ranked or {}).items():  # Of two that are spelled alike, the likelier comes first.
                best.setdefault(self._name(candidate), _finite(entry))
            table["top_logprobs"].append(best or None)
        return table

    def _name(self, token: int) -> str:
        """A token's text as OpenAI writes it, including for a token that is only part of a UTF-8 character."""
        try:
            return self._token_text.bytes_of(token).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self._token_text.bytes_of(token))


def _new_ranks(output: CompletionOutput) -> list[tuple[int, Any]]:
    start = len(output.token_ids) - len(output.token_ids_diff)
    return list(zip(output.token_ids_diff, (output.logprobs or [])[start:], strict=False))


class ChatAnswer(CompletionAnswer):
    """The response to one chat completion request."""

    PREFIX = "chatcmpl"
    WHOLE = "chat.completion"
    CHUNK = "chat.completion.chunk"

    def __init__(self, body: Body, model: str, token_text: TokenText) -> None:
        super().__init__(body, model, token_text)
        self._sent: dict[int, tuple[int, int, int]] = {}  # The lengths of the reasoning, the content and the calls.

    def opening(self, num_prompt_tokens: int) -> list[Json]:
        first = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [self._chunk({"index": index, **first}) for index in range(self._body.n)]

    def _content(self, index: int, result: RequestOutput, output: CompletionOutput, *, is_first: bool) -> Json:
        assert isinstance(self._body, ChatBody)
        count = self._body.top_logprobs or 0
        entries = [
            self._entry(token, ranked[token]) | {"top_logprobs": [self._entry(*pair) for pair in _best(ranked, count)]}
            for token, ranked in _new_ranks(output)
        ]
        logprobs = {"logprobs": None if output.logprobs is None else {"content": entries, "refusal": None}}
        new = self._new_parts(index, output)
        if (reasoning := new.pop("reasoning_content", None)) and self._body.include_reasoning:
            new |= {"reasoning_content": reasoning, "reasoning": reasoning}  # vLLM's clients read the second.
        if self._body.stream:
            return {"delta": new} | logprobs
        content = new["content"] or (None if output.tool_calls else "")
        return {"message": {"role": "assistant", **new, "content": content, "refusal": None}} | logprobs

    def _new_parts(self, index: int, output: CompletionOutput) -> Json:
        """A call is sent once it is whole, since only then is it known to be good."""
        reasoning, content = output.reasoning_content or "", output.content or ""
        sent_reasoning, sent_content, sent_calls = self._sent.get(index, (0, 0, 0))
        self._sent[index] = len(reasoning), len(content), len(output.tool_calls)
        calls = [
            {"id": call_id(), "type": "function", "function": vars(call)} | ({"index": at} if self._body.stream else {})
            for at, call in enumerate(output.tool_calls[sent_calls:], sent_calls)
        ]
        optional = {"reasoning_content": reasoning[sent_reasoning:], "tool_calls": calls}
        return {"content": content[sent_content:]} | {name: value for name, value in optional.items() if value}

    def _entry(self, token: int, entry: Logprob) -> Json:
        return {"token": self._name(token), "logprob": _finite(entry), "bytes": list(self._token_text.bytes_of(token))}
