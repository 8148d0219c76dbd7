"""A request's state within the engine, and its stop rules."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from autodeploy.core.outputs import RequestMetrics, TraceEntry
from autodeploy.core.sampling import SamplingParams
from autodeploy.core.step import Tree

Ranking = list[tuple[int, float]]
"""The best tokens at one position, best first, with their log-probabilities."""


@dataclass(frozen=True)
class Update:
    """What one target pass added to a request, or why the request ended without one."""

    metrics: RequestMetrics
    token_ids: list[int] = field(default_factory=list)
    rankings: list[Ranking] = field(default_factory=list)
    trace: TraceEntry | None = None
    finish_reason: str | None = None
    stop_reason: int | None = None
    error: BaseException | None = None


class Request:
    """`max_length` counts the prompt. `logprob_count` is how many tokens to rank at each position."""

    def __init__(
        self,
        prompt: list[int],
        params: SamplingParams,
        *,
        max_length: int,
        eos_token_ids: frozenset[int],
        logprob_count: int,
        deliver: Callable[[Update], None],
    ) -> None:
        self.params, self.max_length, self.logprob_count = params, max_length, logprob_count
        self.tokens = list(prompt)
        self.cached = 0  # Leading tokens whose keys and values are in the target's cache.
        self.tree = Tree(prompt[-1:], [-1])
        self.pages: list[int] = []
        self.metrics = RequestMetrics()
        self.finished = False
        self.aborted = False
        self._deliver = deliver
        # Each stop token's `stop_reason`, which is None for an end-of-sequence token.
        self._stops: dict[int, int | None] = {token: token for token in params.stop_token_ids or ()}
        self._stops |= dict.fromkeys(() if params.ignore_eos else eos_token_ids)
        self._started = 0.0

    @property
    def is_decoding(self) -> bool:
        return self.metrics.steps > 0

    def start(self, pages: list[int]) -> None:
        self.pages, self._started = pages, time.perf_counter()

    def advance(self, verified: Tree, path: list[int], tokens: list[int], rankings: list[Ranking]) -> None:
        """Takes the target's token at each node of the accepted path, up to the first that ends the request."""
        finish_reason = stop_reason = None
        taken = 0
        while taken < len(tokens) and finish_reason is None:
            token = tokens[taken]
            if token < 0:
                problem = f"the model's logits at position {len(self.tokens) - 1} are not finite"
                return self.end(error=FloatingPointError(f"{problem}: check its weights, or try dtype='float32'"))
            self.tokens.append(token)
            taken += 1
            if token in self._stops:
                finish_reason, stop_reason = "stop", self._stops[token]
            elif len(self.tokens) == self.max_length:
                finish_reason = "length"
        # The rejected drafts' cache entries lie past this point, where the next pass overwrites them.
        self.cached = len(self.tokens) - 1
        self.tree = Tree(self.tokens[-1:], [-1])

        accepted = path[1 : taken + 1]
        elapsed = time.perf_counter() - self._started
        prefill_seconds = self.metrics.prefill_seconds if self.is_decoding else elapsed
        drafted = len(verified.tokens) - 1
        self.metrics = RequestMetrics(
            self.metrics.steps + 1,
            self.metrics.drafted + drafted,
            self.metrics.accepted + len(accepted),
            prefill_seconds,
            elapsed - prefill_seconds,
        )
        trace = TraceEntry(*verified, accepted) if self.params.trace and drafted else None
        self.finished = finish_reason is not None
        self._deliver(Update(self.metrics, tokens[:taken], rankings[:taken], trace, finish_reason, stop_reason))

    def abort(self) -> None:
        """Asks the engine to end it before the next step. Any thread may call this."""
        self.aborted = True

    def end(self, *, error: BaseException | None = None) -> None:
        """Ends it from outside: aborted, or failed with `error`."""
        if not self.finished:
            self.finished = True
            self._deliver(Update(self.metrics, finish_reason="abort", error=error))
