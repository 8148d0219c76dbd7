"""Gathers a request's updates into the outputs that its caller sees."""

import dataclasses
from typing import Any

from autodeploy.core.outputs import CompletionOutput, Logprob, RequestMetrics, RequestOutput, TraceEntry, add_counts
from autodeploy.core.sampling import SamplingParams
from autodeploy.runtime.request import Ranking, Update


class _Completion:
    def __init__(self, index: int) -> None:
        self.last = Update(index, RequestMetrics())
        self.trace: list[TraceEntry] = []
        self._text, self._cumulative_logprob = "", 0.0
        self._token_ids: list[int] = []
        self._logprobs: list[dict[int, Logprob]] = []
        self._shown_characters = self._shown_tokens = 0
        self._unchanged: CompletionOutput | None = None  # A snapshot with nothing new, while that holds.

    def add(self, update: Update, logprobs: list[dict[int, Logprob]]) -> None:
        self.last, self._unchanged = update, None
        self._text += update.text
        self._token_ids += update.token_ids
        self._logprobs += logprobs
        for token, ranked in zip(update.token_ids, logprobs, strict=False):
            self._cumulative_logprob += ranked[token].logprob
        self.trace += [update.trace] if update.trace else []

    def snapshot(self, *, with_logprobs: bool) -> CompletionOutput:
        if self._unchanged is not None:
            return self._unchanged
        completion = CompletionOutput(
            index=self.last.sample,
            text=self._text,
            token_ids=list(self._token_ids),
            cumulative_logprob=self._cumulative_logprob if with_logprobs else None,
            logprobs=list(self._logprobs) if with_logprobs else None,
            finish_reason=self.last.finish_reason,
            stop_reason=self.last.stop_reason,
            text_diff=self._text[self._shown_characters :],
            token_ids_diff=self._token_ids[self._shown_tokens :],
        )
        self._shown_characters, self._shown_tokens = len(self._text), len(self._token_ids)
        self._unchanged = None if completion.text_diff or completion.token_ids_diff else completion
        return completion


def _combined(samples: list[RequestMetrics]) -> RequestMetrics:
    """Counts add up, times are the longest, and the cached tokens are those of the first sample."""
    if len(samples) == 1:
        return samples[0]
    rules: dict[str, Any] = {"prefill_seconds": max, "decode_seconds": max, "cached_tokens": next}
    rules |= dict.fromkeys(("drafted_per_position", "accepted_per_position"), lambda counts: add_counts(*counts))
    names = [field.name for field in dataclasses.fields(RequestMetrics)]
    return RequestMetrics(**{name: rules.get(name, sum)(getattr(own, name) for own in samples) for name in names})


class OutputBuilder:
    def __init__(
        self, request_id: str, prompt: str | None, prompt_ids: list[int], params: SamplingParams, tokenizer: Any
    ) -> None:
        self.request_id, self._prompt, self._prompt_ids = request_id, prompt, list(prompt_ids)
        self._params, self._tokenizer = params, tokenizer
        self._completions = [_Completion(index) for index in range(params.n)]
        self._prompt_logprobs: list[dict[int, Logprob] | None] | None = None
        self._spellings: dict[int, str] = {}

    def add(self, update: Update) -> None:
        self._completions[update.sample].add(update, [self._spelled(ranking) for ranking in update.rankings])
        if update.prompt_rankings is not None and self._params.prompt_logprobs is not None:
            self._prompt_logprobs = [None, *map(self._spelled, update.prompt_rankings)]

    def snapshot(self) -> RequestOutput:
        outputs = [own.snapshot(with_logprobs=self._params.logprobs is not None) for own in self._completions]
        return RequestOutput(
            request_id=self.request_id,
            prompt=self._prompt,
            prompt_token_ids=self._prompt_ids,
            outputs=outputs,
            finished=all(output.finish_reason for output in outputs),
            metrics=_combined([own.last.metrics for own in self._completions]),
            trace=[entry for own in self._completions for entry in own.trace] if self._params.trace else None,
            prompt_logprobs=self._prompt_logprobs,
            acceptance_rule=self._params.acceptance_rule,
        )

    def _spelled(self, ranking: Ranking) -> dict[int, Logprob]:
        for token in ranking.keys() - self._spellings.keys() if self._tokenizer is not None else ():
            self._spellings[token] = self._tokenizer.decode([token])
        return {token: Logprob(*entry, self._spellings.get(token)) for token, entry in ranking.items()}
