"""A request as the engine sees it, its sequences, and the updates that they send back."""

import functools
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import torch

from autodeploy.chat.images import PromptImage
from autodeploy.core.adapters import LoadedAdapter, LoRARequest
from autodeploy.core.outputs import RequestMetrics, TraceEntry
from autodeploy.core.rope_range import RopeRange
from autodeploy.core.sampling import SamplingParams
from autodeploy.kernels.native import address_of
from autodeploy.runtime.constraint import Constraint
from autodeploy.runtime.output.stop_checker import Finish, StopChecker
from autodeploy.runtime.output.stop_strings import StopStringChecker
from autodeploy.runtime.row import NEVER, SequenceRow
from autodeploy.runtime.sampling_settings import write_asd_limits, write_settings

TopLogprobs = dict[int, tuple[float, int]]
"""The log-probability and rank of the best tokens at one position, and of the token that is there."""


@dataclass(slots=True)
class SequenceUpdate:
    """What a sequence has gained since its last update, and why it ended, if it did."""

    request: "Request"
    index: int
    token_ids: list[int]
    text: str = ""  # Filled in after the step, unless stop strings needed it sooner.
    metrics: RequestMetrics | None = None
    logprobs: list[TopLogprobs] | None = None
    prompt_logprobs: list[TopLogprobs] | None = None
    trace: TraceEntry | None = None
    finish: Finish | None = None
    error: BaseException | None = None
    weights_version: int = 0


@dataclass(frozen=True)
class Request:
    """What the `n` sequences of a request share. It never changes, so any thread may read it."""

    prompt: list[int]
    params: SamplingParams
    max_length: int  # The prompt included.
    stop_tokens: dict[int, int | None]  # Each one's `stop_reason`, which is None for the end of a sequence.
    seed: int
    deliver: Callable[[SequenceUpdate], None]
    images: tuple[PromptImage, ...] = ()
    lora_request: LoRARequest | None = None
    adapter: LoadedAdapter | None = None  # What that named when the request came.
    prediction: tuple[int, ...] = ()  # Its tokens, with -1 for one that the model lacks.
    cache_salt: str | None = None  # It shares cached prefixes only with requests that have the same.
    streaming: bool = True  # Otherwise its sequences may keep their tokens until they end.
    running_metrics: bool = True  # Otherwise only a sequence's last update has metrics.
    # Takes a position, and the captured hidden states from there on.
    on_hidden_states: Callable[[int, torch.Tensor], None] | None = None


class Sequence:
    """The tokens of one sample of a request. Its pages and its drafts have owners of their own.

    Native code appends its tokens and counts its steps, in `row`. It has its copy of the prompt and its `constraint`
    only from its first step to its last.
    """

    def __init__(
        self,
        request: Request,
        index: int = 0,
        stop_strings: StopStringChecker | None = None,
        new_constraint: Callable[[], Constraint] | None = None,
        *,
        needs_masks: bool = False,
    ) -> None:
        self.request = request
        self.params = request.params
        self.index = index
        self.row = SequenceRow(length=len(request.prompt), prompt_length=len(request.prompt))
        self.row.has_grammar = needs_masks
        self.prompt_logprobs: list[TopLogprobs] = []
        self.arrived_at = time.perf_counter()
        self.weights_version = 0  # The engine sets it when it takes the sequence.
        self.reads_each_token = bool(stop_strings or new_constraint)
        self._new_constraint = new_constraint
        self._stop_checker = StopChecker(request, stop_strings)
        self._finish: Finish | None = None  # As `read` has found.
        self._buffer: np.ndarray | None = None  # Room for all its tokens.
        self._answer: list[int] = []  # As far as its updates have gone.
        self._started_at: float | None = None
        self._cached_tokens = 0
        self._preemptions = 0
        self._asd_regret = 0.0

    @property
    def finished(self) -> bool:
        return bool(self.row.is_finished)

    @property
    def tokens(self) -> list[int]:
        """A copy of the prompt and the answer so far."""
        return self.request.prompt + self._answer + self._unsent_tokens()

    @property
    def token_array(self) -> np.ndarray:
        """The same without a copy, while it runs."""
        assert self._buffer is not None
        return self._buffer[: self.row.length]

    @functools.cached_property
    def constraint(self) -> Constraint | None:
        return self._new_constraint() if self._new_constraint else None

    def start(self, rope_range: RopeRange | None = None) -> None:
        """Readies its row for steps, with the RoPE frequencies that its KV cache will have."""
        row, request, params = self.row, self.request, self.params
        row.rope_shortest, row.rope_longest = rope_range or RopeRange()
        if self._buffer is not None:
            return
        self._buffer = np.empty(request.max_length, np.int64)
        self._buffer[: row.length] = request.prompt
        self._settings = write_settings(row, request, self.index)
        write_asd_limits(row, params, 0)
        row.tokens = address_of(self._buffer)
        row.max_length = request.max_length
        row.streams = request.streaming or bool(params.stop)  # Or the text that stop strings search would keep growing.
        has_logprobs = row.num_ranked or row.num_prompt_ranked
        row.has_more_outputs = bool(has_logprobs or params.trace or request.on_hidden_states or row.is_named)
        row.is_watched = bool(row.has_more_outputs or self.reads_each_token or request.images)

    def extend(self, tokens: list[int]) -> None:
        """Appends tokens without a step, for those who run the graphs themselves."""
        assert self._buffer is not None
        self._buffer[self.row.length : self.row.length + len(tokens)] = tokens
        self.row.length += len(tokens)

    def release(self) -> None:
        """Frees what only steps need, once it has finished."""
        self._buffer = None
        self.constraint = None

    def on_scheduled(self, num_cached: int) -> None:
        self.row.has_run = True
        if self._started_at is None:
            self._started_at = time.perf_counter()
            self._cached_tokens = num_cached

    def on_preempted(self) -> None:
        """It does not count if no step has run the sequence since it was admitted."""
        self._preemptions += self.row.has_run

    def add_regret(self, regret: float) -> None:
        self._asd_regret += regret
        write_asd_limits(self.row, self.params, self._asd_regret)

    @property
    def unscored_prompt(self) -> range:
        """The positions in the prompt whose logits are still wanted, for its logprobs."""
        is_wanted = self.params.prompt_logprobs is not None and self.index == 0
        return range(len(self.prompt_logprobs), len(self.request.prompt) - 1 if is_wanted else 0)

    @property
    def max_reusable_tokens(self) -> int:
        """How far the prefix cache may take it. That holds neither logits nor hidden states."""
        if self.request.on_hidden_states:
            return 0
        return self.unscored_prompt.start if self.unscored_prompt else self.row.length - 1

    @property
    def has_outgrown_rope(self) -> bool:
        """Whether its next token needs other RoPE frequencies than its KV cache has."""
        return self.row.length > self.row.rope_longest

    def read(self, tokens: Iterable[int]) -> int:
        """Shows its constraint and its stop strings the tokens that it is about to get. Returns how many end it."""
        for count, token in enumerate(tokens, 1):
            ends_grammar = self.constraint is not None and self.constraint.take(token)
            self._finish = self._stop_checker.check(token, self.row.length + count, ends_grammar=ends_grammar)
            if self._finish:
                return count
        if self.constraint is not None:
            self.row.has_grammar = self.constraint.needs_masks
        return NEVER

    def update(self, *, has_ended: bool) -> SequenceUpdate:
        """Its tokens since the last update. If it `has_ended`, that says by which stop rule."""
        tokens = self._unsent_tokens()
        if has_ended and not self.reads_each_token:
            self._finish = self._stop_checker.check(tokens[-1], self.row.length, ends_grammar=False)
        return self._update(tokens, self._finish)

    def abort(self, error: BaseException | None = None) -> SequenceUpdate:
        """Ends it from outside: at its caller's wish, or with `error`."""
        try:
            self._stop_checker.flush_text()
        except BaseException as failure:  # A tokenizer's failure reaches this caller alone.
            error = error or failure
        update = self._update(self._unsent_tokens(), Finish("abort"))
        update.error = error
        return update

    @property
    def metrics(self) -> RequestMetrics:
        row = self.row
        return RequestMetrics(
            steps=row.steps,
            drafted=row.drafted,
            accepted=row.accepted,
            drafted_per_position=tuple(row.drafted_per_position[: row.deepest]),
            accepted_per_position=tuple(row.accepted_per_position[: row.deepest]),
            cached_tokens=self._cached_tokens,
            preemptions=self._preemptions,
            asd_regret=self._asd_regret,
            prefill_seconds=row.first_token_at - (self._started_at or 0) if row.steps else 0.0,
            decode_seconds=row.last_token_at - row.first_token_at,
        )

    def _unsent_tokens(self) -> list[int]:
        if self._buffer is None:
            return []
        return self._buffer[self.row.prompt_length + len(self._answer) : self.row.length].tolist()

    def _update(self, tokens: list[int], finish: Finish | None) -> SequenceUpdate:
        update = SequenceUpdate(self.request, self.index, tokens, self._stop_checker.new_text())
        update.weights_version = self.weights_version
        if finish or self.request.running_metrics:
            update.metrics = self.metrics
        if finish:
            update.finish = finish
            self.row.is_finished = True
        if tokens and not self._answer and self.index == 0:
            update.prompt_logprobs = self.prompt_logprobs
        self._answer += tokens
        return update
