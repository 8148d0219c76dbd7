"""Gathers a request's updates into the outputs that its caller sees."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from autodeploy.core.adapters import LoRARequest
from autodeploy.core.outputs import (
    AnswerPart,
    CompletionOutput,
    Logprob,
    RequestMetrics,
    RequestOutput,
    TraceEntry,
    add_counts,
)
from autodeploy.core.sampling import SamplingParams
from autodeploy.runtime.output.answer_reader import AnswerReader
from autodeploy.runtime.output.stop_checker import Finish
from autodeploy.runtime.request import SequenceUpdate, TopLogprobs
from autodeploy.text.prompts import Encoded
from autodeploy.text.token_text import TokenText


class _Completion:
    """All that one sequence has generated so far."""

    def __init__(self, index: int, reader: AnswerReader | None, *, is_chat: bool) -> None:
        self.metrics = RequestMetrics()
        self.trace: list[TraceEntry] = []
        self._index = index
        self._reader = reader
        self._is_chat = is_chat
        self._finish: Finish | None = None
        self._text = ""
        self._token_ids: list[int] = []
        self._logprobs: list[dict[int, Logprob]] = []
        self._cumulative_logprob = 0.0
        self._shown_characters = 0
        self._shown_tokens = 0

    def add(self, update: SequenceUpdate) -> None:
        self.metrics = update.metrics or self.metrics
        self._finish = update.finish
        self._text += update.text
        self._token_ids += update.token_ids
        if update.trace:
            self.trace.append(update.trace)
        if self._reader:
            self._reader.add(update.token_ids, self._text, update.finish)

    def add_logprobs(self, tokens: list[int], logprobs: list[dict[int, Logprob]]) -> None:
        self._logprobs += logprobs
        for token, ranked in zip(tokens, logprobs, strict=False):
            self._cumulative_logprob += ranked[token].logprob

    def _chat_fields(self) -> dict[str, Any]:
        if not self._is_chat:
            return {}
        if not self._reader:
            return {"content": self._text, "parts": (AnswerPart("content", self._text),) if self._text else ()}
        parts = self._reader.parts
        return {
            "content": "".join(part.text for part in parts if part.kind == "content"),
            "reasoning_content": "".join(part.text for part in parts if part.kind == "reasoning") or None,
            "tool_calls": [part.call for part in parts if part.call and part.is_whole],
            "parts": parts,
        }

    def snapshot(self, *, with_logprobs: bool, shares_lists: bool) -> CompletionOutput:
        logprobs = self._logprobs if shares_lists else list(self._logprobs)
        completion = CompletionOutput(
            index=self._index,
            text=self._text,
            token_ids=self._token_ids if shares_lists else list(self._token_ids),
            cumulative_logprob=self._cumulative_logprob if with_logprobs else None,
            logprobs=logprobs if with_logprobs else None,
            finish_reason=self._finish.finish_reason if self._finish else None,
            stop_reason=self._finish.stop_reason if self._finish else None,
            text_diff=self._text[self._shown_characters :],
            token_ids_diff=self._token_ids[self._shown_tokens :],
            **self._chat_fields(),
        )
        self._shown_characters = len(self._text)
        self._shown_tokens = len(self._token_ids)
        return completion


def _updated(total: RequestMetrics, old: RequestMetrics, new: RequestMetrics, *, is_first: bool) -> RequestMetrics:
    """A request's metrics after one sequence's have changed.

    Counts add up, times are the longest, and the cached tokens are the first sequence's.
    """
    changed: dict[str, Any] = {"cached_tokens": new.cached_tokens if is_first else total.cached_tokens}
    for name in ("prefill_seconds", "decode_seconds"):
        changed[name] = max(getattr(total, name), getattr(new, name))
    for name in ("drafted_per_position", "accepted_per_position"):
        changed[name] = add_counts(getattr(total, name), getattr(new, name), [-count for count in getattr(old, name)])
    for name in (field.name for field in dataclasses.fields(total) if field.name not in changed):
        changed[name] = getattr(total, name) - getattr(old, name) + getattr(new, name)
    return RequestMetrics(**changed)


class OutputBuilder:
    """Makes `RequestOutput`s, on the thread of whoever reads the request. `token_text` spells the tokens of logprobs.

    A snapshot looks only at the completions that have changed, so a stream's cost grows linearly with `n`.
    """

    def __init__(
        self,
        request_id: str,
        prompt: Encoded,
        params: SamplingParams,
        token_text: TokenText | None,
        readers: Sequence[AnswerReader] = (),
        lora_request: LoRARequest | None = None,
    ) -> None:
        self.request_id = request_id
        self._lora_request = lora_request
        self._weights_version = 0
        self._prompt = prompt.text
        self._prompt_ids = list(prompt.token_ids)
        self._params = params
        self._acceptance_rule = params.acceptance_rule
        self._token_text = token_text
        self._completions = [
            _Completion(index, readers[index] if readers else None, is_chat=prompt.plan is not None)
            for index in range(params.n)
        ]
        self._outputs: list[Any] = [None] * params.n
        self._stale = set(range(params.n))  # The outputs that are out of date, or whose diffs have been shown.
        self._unfinished = set(range(params.n))
        self._metrics = RequestMetrics()
        self._prompt_logprobs: list[dict[int, Logprob] | None] | None = None

    def add(self, update: SequenceUpdate) -> None:
        completion = self._completions[update.index]
        if update.metrics and self._params.n == 1:
            self._metrics = update.metrics
        elif update.metrics:
            self._metrics = _updated(self._metrics, completion.metrics, update.metrics, is_first=update.index == 0)
        completion.add(update)
        self._weights_version = update.weights_version
        if update.logprobs:
            completion.add_logprobs(update.token_ids, list(map(self._with_text, update.logprobs)))
        self._stale.add(update.index)
        if update.finish:
            self._unfinished.discard(update.index)
        if update.prompt_logprobs is not None and self._params.prompt_logprobs is not None:
            self._prompt_logprobs = [None, *map(self._with_text, update.prompt_logprobs)]

    def snapshot(self, *, shares_lists: bool = False) -> RequestOutput:
        outputs = self._outputs
        with_logprobs = self._params.logprobs is not None
        stale, self._stale = self._stale, set()
        for index in stale:
            outputs[index] = self._completions[index].snapshot(with_logprobs=with_logprobs, shares_lists=shares_lists)
            if outputs[index].token_ids_diff or outputs[index].text_diff:
                self._stale.add(index)
        trace = None
        if self._params.trace:
            trace = [entry for completion in self._completions for entry in completion.trace]
        return RequestOutput(
            request_id=self.request_id,
            prompt=self._prompt,
            prompt_token_ids=self._prompt_ids,
            outputs=list(outputs),
            finished=not self._unfinished,
            metrics=self._metrics,
            trace=trace,
            prompt_logprobs=self._prompt_logprobs,
            acceptance_rule=self._acceptance_rule,
            weights_version=self._weights_version,
            lora_request=self._lora_request,
        )

    def _with_text(self, logprobs: TopLogprobs) -> dict[int, Logprob]:
        spelling = self._token_text
        return {
            token: Logprob(*entry, spelling.text_of(token) if spelling else None) for token, entry in logprobs.items()
        }
