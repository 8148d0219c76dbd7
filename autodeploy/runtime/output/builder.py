"""Gathers a request's updates into the outputs that its caller sees."""

import dataclasses
from typing import Any

from autodeploy.core.outputs import CompletionOutput, Logprob, RequestMetrics, RequestOutput, TraceEntry, add_counts
from autodeploy.core.sampling import SamplingParams
from autodeploy.runtime.output.stop_checker import Finish
from autodeploy.runtime.request import SequenceUpdate, TopLogprobs


class _Completion:
    """All that one sequence has generated so far."""

    def __init__(self, index: int) -> None:
        self.metrics = RequestMetrics()
        self.trace: list[TraceEntry] = []
        self._index = index
        self._finish: Finish | None = None
        self._text = ""
        self._token_ids: list[int] = []
        self._logprobs: list[dict[int, Logprob]] = []
        self._cumulative_logprob = 0.0
        self._shown_characters = 0
        self._shown_tokens = 0
        self._unchanged: CompletionOutput | None = None  # A snapshot with nothing new, while that holds.

    def add(self, update: SequenceUpdate, logprobs: list[dict[int, Logprob]]) -> None:
        self.metrics = update.metrics
        self._finish = update.finish
        self._unchanged = None
        self._text += update.text
        self._token_ids += update.token_ids
        self._logprobs += logprobs
        for token, ranked in zip(update.token_ids, logprobs, strict=False):
            self._cumulative_logprob += ranked[token].logprob
        if update.trace:
            self.trace.append(update.trace)

    def snapshot(self, *, with_logprobs: bool) -> CompletionOutput:
        if self._unchanged is not None:
            return self._unchanged
        completion = CompletionOutput(
            index=self._index,
            text=self._text,
            token_ids=list(self._token_ids),
            cumulative_logprob=self._cumulative_logprob if with_logprobs else None,
            logprobs=list(self._logprobs) if with_logprobs else None,
            finish_reason=self._finish.finish_reason if self._finish else None,
            stop_reason=self._finish.stop_reason if self._finish else None,
            text_diff=self._text[self._shown_characters :],
            token_ids_diff=self._token_ids[self._shown_tokens :],
        )
        self._shown_characters = len(self._text)
        self._shown_tokens = len(self._token_ids)
        self._unchanged = None if completion.text_diff or completion.token_ids_diff else completion
        return completion


def _combined(sequences: list[RequestMetrics]) -> RequestMetrics:
    """A request's metrics: counts add up, times are the longest, and the cached tokens are the first sequence's."""
    if len(sequences) == 1:
        return sequences[0]
    rules: dict[str, Any] = {"prefill_seconds": max, "decode_seconds": max, "cached_tokens": next}
    rules |= dict.fromkeys(("drafted_per_position", "accepted_per_position"), lambda counts: add_counts(*counts))
    combined = {}
    for field in dataclasses.fields(RequestMetrics):
        combine = rules.get(field.name, sum)
        combined[field.name] = combine(getattr(metrics, field.name) for metrics in sequences)
    return RequestMetrics(**combined)


class OutputBuilder:
    """Makes `RequestOutput`s, on the thread of whoever reads the request. `tokenizer` spells the tokens of logprobs."""

    def __init__(
        self, request_id: str, prompt: str | None, prompt_ids: list[int], params: SamplingParams, tokenizer: Any
    ) -> None:
        self.request_id = request_id
        self._prompt = prompt
        self._prompt_ids = list(prompt_ids)
        self._params = params
        self._tokenizer = tokenizer
        self._completions = [_Completion(index) for index in range(params.n)]
        self._prompt_logprobs: list[dict[int, Logprob] | None] | None = None
        self._decoded_tokens: dict[int, str] = {}

    def add(self, update: SequenceUpdate) -> None:
        self._completions[update.index].add(update, [self._with_text(logprobs) for logprobs in update.logprobs])
        if update.prompt_logprobs is not None and self._params.prompt_logprobs is not None:
            self._prompt_logprobs = [None, *map(self._with_text, update.prompt_logprobs)]

    def snapshot(self) -> RequestOutput:
        with_logprobs = self._params.logprobs is not None
        outputs = [completion.snapshot(with_logprobs=with_logprobs) for completion in self._completions]
        trace = None
        if self._params.trace:
            trace = [entry for completion in self._completions for entry in completion.trace]
        return RequestOutput(
            request_id=self.request_id,
            prompt=self._prompt,
            prompt_token_ids=self._prompt_ids,
            outputs=outputs,
            finished=all(output.finish_reason for output in outputs),
            metrics=_combined([completion.metrics for completion in self._completions]),
            trace=trace,
            prompt_logprobs=self._prompt_logprobs,
            acceptance_rule=self._params.acceptance_rule,
        )

    def _with_text(self, logprobs: TopLogprobs) -> dict[int, Logprob]:
        if self._tokenizer is not None:
            for token in logprobs.keys() - self._decoded_tokens.keys():
                self._decoded_tokens[token] = self._tokenizer.decode([token])
        return {token: Logprob(*entry, self._decoded_tokens.get(token)) for token, entry in logprobs.items()}
