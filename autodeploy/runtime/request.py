"""A request as the engine sees it, its sequences, and the updates that they send back."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from autodeploy.chat.images import PromptImage
from autodeploy.core.outputs import RequestMetrics, TraceEntry
from autodeploy.core.rope_range import RopeRange
from autodeploy.core.sampling import SamplingParams
from autodeploy.core.step import Tree
from autodeploy.runtime.constraint import Constraint
from autodeploy.runtime.output.metrics import MetricsRecorder
from autodeploy.runtime.output.stop_checker import Finish, StopChecker
from autodeploy.runtime.output.stop_strings import StopStringChecker

TopLogprobs = dict[int, tuple[float, int]]
"""The log-probability and rank of the best tokens at one position, and of the token that is there."""


class Verified(NamedTuple):
    """The accepted nodes of a tree, the target's token after each, and the logprobs and regret of each of those."""

    path: list[int]
    tokens: list[int]
    logprobs: list[TopLogprobs]
    regrets: list[float]


@dataclass
class SequenceUpdate:
    """What one step added to a sequence, or why it ended without one."""

    request: "Request"
    index: int
    metrics: RequestMetrics
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[TopLogprobs] = field(default_factory=list)
    prompt_logprobs: list[TopLogprobs] | None = None
    trace: TraceEntry | None = None
    text: str = ""  # Filled in after the step, unless stop strings needed it sooner.
    finish: Finish | None = None
    error: BaseException | None = None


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
    prediction: tuple[int, ...] = ()  # Its tokens, with -1 for one that the model lacks.
    cache_salt: str | None = None  # It shares cached prefixes only with requests that have the same.
    streaming: bool = True  # Otherwise its sequences may keep their tokens until they end.
    # Takes a position, and the captured hidden states from there on.
    on_hidden_states: Callable[[int, torch.Tensor], None] | None = None


class Sequence:
    """The tokens of one sample of a request. Its pages and its drafts have owners of their own.

    It has its copy of the prompt and its `constraint` only while it runs.
    """

    def __init__(
        self,
        request: Request,
        index: int = 0,
        stop_strings: StopStringChecker | None = None,
        new_constraint: Callable[[], Constraint] | None = None,
    ) -> None:
        self.request = request
        self.params = request.params
        self.index = index
        self.prompt_logprobs: list[TopLogprobs] = []
        self.metrics = MetricsRecorder()
        self.arrived_at = time.perf_counter()
        self.finished = False
        self.rope_range = RopeRange()  # That of its KV cache. The scheduler sets it.
        self._new_constraint = new_constraint
        self._answer: list[int] = []
        self._stop_checker = StopChecker(request, stop_strings)

    @functools.cached_property
    def tokens(self) -> list[int]:
        return self.request.prompt + self._answer

    @functools.cached_property
    def constraint(self) -> Constraint | None:
        return self._new_constraint() if self._new_constraint else None

    def release(self) -> None:
        """Frees those two, once it has finished."""
        self._answer = self.tokens[len(self.request.prompt) :]
        self.constraint = None
        del self.tokens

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
        return self.unscored_prompt.start if self.unscored_prompt else len(self.tokens) - 1

    @property
    def has_outgrown_rope(self) -> bool:
        """Whether its next token needs other RoPE frequencies than its KV cache has."""
        return len(self.tokens) > self.rope_range.longest

    def accept(self, tree: Tree, verified: Verified) -> SequenceUpdate:
        """Appends the target's token at each node of the accepted path, up to the first that ends the sequence.

        Nodes beyond the `rope_range` were run with the wrong frequencies, so their tokens are dropped.
        """
        is_first_step = len(self.tokens) == len(self.request.prompt)
        finish = None
        count = 0
        while count < len(verified.tokens) and finish is None and not self.has_outgrown_rope:
            finish = self._append(verified.tokens[count])
            count += 1
        accepted = verified.path[1 : count + 1]
        self.metrics.on_verified(tree, len(accepted), sum(verified.regrets[:count]))

        update = self._update(finish)
        update.token_ids = verified.tokens[:count]
        update.logprobs = verified.logprobs[:count]
        if is_first_step and self.index == 0:
            update.prompt_logprobs = self.prompt_logprobs
        if self.params.trace and len(tree.tokens) > 1:
            update.trace = TraceEntry(tree.tokens, tree.parents, accepted)
        return update

    def abort(self, error: BaseException | None = None) -> SequenceUpdate:
        """Ends it from outside: at its caller's wish, or with `error`."""
        try:
            self._stop_checker.flush_text()
        except BaseException as failure:  # A tokenizer's failure reaches this caller alone.
            error = error or failure
        update = self._update(Finish("abort"))
        update.error = error
        return update

    def _append(self, token: int) -> Finish | None:
        if token < 0:
            raise FloatingPointError(
                f"the model's logits at position {len(self.tokens) - 1} are not finite, or the request's settings "
                "forbid every token there. Check its weights, or try dtype='float32'"
            )
        self.tokens.append(token)
        ends_grammar = self.constraint is not None and self.constraint.take(token)
        return self._stop_checker.check(token, len(self.tokens), ends_grammar=ends_grammar)

    def _update(self, finish: Finish | None) -> SequenceUpdate:
        self.finished = finish is not None
        text = self._stop_checker.new_text()
        return SequenceUpdate(self.request, self.index, self.metrics.current, text=text, finish=finish)
