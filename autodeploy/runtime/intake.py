"""Checks a request against the model, and makes its samples and its stream."""

import dataclasses
import itertools
import secrets
import warnings
from typing import Any

from autodeploy.core.errors import AutodeployWarning
from autodeploy.core.grammar import compile_grammar
from autodeploy.core.prompts import Encoded, ImageReader, PromptEncoder
from autodeploy.core.sampling import SamplingParams
from autodeploy.runtime.constraint import Constraint, Vocabulary
from autodeploy.runtime.detokenizer import Detokenizer
from autodeploy.runtime.outputs import OutputBuilder
from autodeploy.runtime.request import Job, Request
from autodeploy.runtime.stream import Mailbox
from autodeploy.runtime.text import Text

MAX_LOGPROBS = 2**25


class Intake:
    def __init__(
        self,
        tokenizer: Any,
        vocab_size: int,
        max_seq_len: int,
        eos_ids: set[int],
        *,
        drafts: bool,
        vision: ImageReader | None,
    ) -> None:
        self.encoder = PromptEncoder(tokenizer, vocab_size, max_seq_len, vision)
        self._tokenizer, self._vocab_size, self._max_seq_len, self._drafts = tokenizer, vocab_size, max_seq_len, drafts
        self._eos_ids = sorted(token for token in eos_ids if 0 <= token < vocab_size)
        self.vocabulary = Vocabulary(tokenizer, vocab_size)
        self._request_ids = itertools.count()

    def prepare(self, prompt: Encoded, given: Any, *, streaming: bool) -> tuple[list[Request], OutputBuilder, Mailbox]:
        params, ids = self._checked(given), prompt.token_ids
        stops: dict[int, int | None] = {token: token for token in params.stop_token_ids or ()}
        stops |= dict.fromkeys(() if params.ignore_eos else self._eos_ids)
        max_length = min(len(ids) + (params.max_tokens or self._max_seq_len), self._max_seq_len)
        entries = params.n * (max_length - len(ids)) * (params.logprobs or 0) + len(ids) * (params.prompt_logprobs or 0)
        if entries > MAX_LOGPROBS:
            raise ValueError(
                f"logprobs and prompt_logprobs ask for up to {entries:,} entries, and the limit is {MAX_LOGPROBS:,}: "
                "lower them, or max_tokens"
            )
        seed = secrets.randbits(64) if params.seed is None else int(params.seed)
        mailbox = Mailbox(params.n, streaming=streaming)
        job = Job(ids, params, max_length, stops, (seed + 2**63) % 2**64 - 2**63, mailbox.deliver, images=prompt.images)

        grammar = compile_grammar(params.json_schema, params.regex)
        constraint = Constraint(*self.vocabulary.matcher(grammar), stops) if grammar else None
        requests = [
            Request(job, n, self._text(job), constraint.copy() if constraint else None) for n in range(params.n)
        ]
        speller = self._tokenizer if params.detokenize else None
        return requests, OutputBuilder(str(next(self._request_ids)), prompt.text, ids, params, speller), mailbox

    def _checked(self, given: Any) -> SamplingParams:
        """A copy, safe from later changes, in which -1 for all logprobs has become their number."""
        if given is not None and not isinstance(given, SamplingParams):
            raise ValueError(f"sampling_params must be a SamplingParams; got {type(given).__name__}")
        params = dataclasses.replace(given or SamplingParams())
        self.encoder.check_ids("stop_token_ids", params.stop_token_ids or ())
        self.encoder.check_ids("logit_bias", params.logit_bias or ())
        for name in ("logprobs", "prompt_logprobs"):
            if (count := getattr(params, name)) == -1:
                setattr(params, name, self._vocab_size)
            elif count is not None and count > self._vocab_size:
                raise ValueError(f"{name} is {count}, but the vocabulary has only {self._vocab_size} tokens")
        if params.stop and self._tokenizer is None:
            raise ValueError("stop strings need a tokenizer, and this LLM has none: use stop_token_ids")
        if params._rules and not self._drafts:
            raise ValueError(f"{min(params._rules)} is a rule for accepting drafts: give the LLM a speculative_config")
        if params.min_p and params.temperature is None and params._is_greedy:
            warnings.warn("min_p has no effect on greedy decoding: give a temperature", AutodeployWarning, stacklevel=6)
        return params

    def _text(self, job: Job) -> Text | None:
        params = job.params
        if self._tokenizer is None or not params.detokenize:
            return None
        detokenizer = Detokenizer(self._tokenizer, job.prompt, skip_special_tokens=params.skip_special_tokens)
        return Text(detokenizer, params.stop or (), keep_stop=params.include_stop_str_in_output)
