"""One sample of a request within the engine: its state, its stop rules, and the updates that it sends out."""

import dataclasses
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from autodeploy.core.images import PromptImage
from autodeploy.core.outputs import RequestMetrics, TraceEntry, add_counts
from autodeploy.core.sampling import SamplingParams
from autodeploy.core.step import Tree
from autodeploy.runtime.constraint import Constraint
from autodeploy.runtime.text import Text

Ranking = dict[int, tuple[float, int]]
"""The log-probability and rank of the best tokens at one position, and of the token that is there."""


class Verified(NamedTuple):
    """The accepted nodes of a tree, the target's token after each, and the ranking and regret of each of those."""

    path: list[int]
    tokens: list[int]
    rankings: list[Ranking]
    regrets: list[float]


@dataclass
class Update:
    """What one target pass added to a sample, or why it ended without one."""

    sample: int
    metrics: RequestMetrics
    token_ids: list[int] = field(default_factory=list)
    rankings: list[Ranking] = field(default_factory=list)
    prompt_rankings: list[Ranking] | None = None
    trace: TraceEntry | None = None
    text: str = ""
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    error: BaseException | None = None


@dataclass(frozen=True)
class Job:
    """What the samples of a request share. `stops` gives each stop token's `stop_reason`: None for end of sequence."""

    prompt: list[int]
    params: SamplingParams
    max_length: int  # The prompt included.
    stops: dict[int, int | None]
    seed: int
    deliver: Callable[[Update], None]
    record: Callable[[int, torch.Tensor], None] | None = None  # Takes a position, and the captured states from there.
    images: tuple[PromptImage, ...] = ()


class Request:
    def __init__(
        self, job: Job, sample: int = 0, text: Text | None = None, constraint: Constraint | None = None
    ) -> None:
        self.job, self.params, self.sample = job, job.params, sample
        self.tokens = list(job.prompt)
        self.metrics = RequestMetrics()
        self.finished = False

        self.tree = Tree(job.prompt[-1:], [-1])
        self.masks: list[np.ndarray] = []  # For each node, if there is a constraint.
        self.draft_probs: torch.Tensor | None = None  # For each draft, under the ratio test.
        self.prompt_rankings: list[Ranking] = []

        self.pages: list[int] = []
        self.cached = 0  # Leading tokens whose keys and values are in the target's cache,
        self.draft_cached = 0  # and in the drafter's, which may lag, or hold the root too.
        self.digests: list[bytes] = []  # One for each whole page of tokens, as far as the prefix cache has needed.
        self.offered_pages = 0  # Leading pages that the prefix cache has been told of,
        self.drafted_pages = 0  # and told that the drafter has read.

        self._text, self._constraint = text, constraint
        self._unread: list[int] = []  # Tokens that the text has yet to be given.
        self._unpublished: list[Update] = []
        self._started: float | None = None
        self.propose(self.tree)

    @property
    def unranked_prompt(self) -> range:
        """The prompt's rows whose logits are still wanted."""
        is_wanted = self.params.prompt_logprobs is not None and self.sample == 0
        return range(len(self.prompt_rankings), len(self.job.prompt) - 1 if is_wanted else 0)

    def start(self) -> None:
        """Notes that a step is about to run it."""
        if self._started is None:
            self._started = time.perf_counter()
            self.metrics = dataclasses.replace(self.metrics, cached_tokens=self.cached)

    def forget_cache(self) -> None:
        self.pages = []
        self.cached = self.draft_cached = self.offered_pages = self.drafted_pages = 0

    def propose(self, tree: Tree, draft_probs: torch.Tensor | None = None) -> None:
        """Takes the tree to verify next, without the drafts that its constraint rules out."""
        self.tree, self.draft_probs = tree, draft_probs
        if self._constraint is None:
            return
        masks = self._constraint.masks(tree)
        kept = sorted(masks)
        # The ratio test must see its chain's first forbidden draft: the token drawn in its place depends on that.
        if self.params.ratio_test and len(kept) < len(tree.tokens):
            kept.append(len(kept))
        self.tree, self.masks = tree.only(kept), [masks.get(node, masks[0]) for node in kept]

    def advance(self, tree: Tree, verified: Verified) -> None:
        """Takes the target's token at each node of the accepted path, up to the first that ends the request."""
        finish_reason = stop_reason = None
        taken = 0
        while taken < len(verified.tokens) and finish_reason is None:
            finish_reason, stop_reason = self._take(verified.tokens[taken])
            taken += 1
        # The rejected drafts' cache entries lie past this point, where the next pass overwrites them.
        self.cached = len(self.tokens) - 1
        self.tree = Tree(self.tokens[-1:], [-1])

        before, accepted, drafted = self.metrics, verified.path[1 : taken + 1], len(tree.tokens) - 1
        depth, elapsed = max(tree.depths()), time.perf_counter() - (self._started or 0)
        prefill_seconds = before.prefill_seconds if before.steps else elapsed
        self.metrics = dataclasses.replace(
            before,
            steps=before.steps + 1,
            drafted=before.drafted + drafted,
            accepted=before.accepted + len(accepted),
            drafted_per_position=add_counts(before.drafted_per_position, [1] * depth),
            accepted_per_position=add_counts(before.accepted_per_position, [at < len(accepted) for at in range(depth)]),
            asd_regret=before.asd_regret + sum(verified.regrets[:taken]),
            prefill_seconds=prefill_seconds,
            decode_seconds=elapsed - prefill_seconds,
        )
        update = Update(self.sample, self.metrics, verified.tokens[:taken], verified.rankings[:taken])
        update.prompt_rankings = None if before.steps or self.sample else self.prompt_rankings
        update.trace = TraceEntry(*tree, accepted) if self.params.trace and drafted else None
        update.finish_reason, update.stop_reason = finish_reason, stop_reason
        self.finished = finish_reason is not None
        self._unpublished.append(update)

    def end(self, *, error: BaseException | None = None) -> None:
        """Ends it from outside: aborted, or failed with `error`."""
        self.publish()
        if not self.finished:
            self.finished = True
            self._unpublished.append(Update(self.sample, self.metrics, finish_reason="abort", error=error))
            self.publish()

    def publish(self) -> None:
        """Adds the text to what is new, and sends it to the caller. The next step need not wait for this."""
        while self._unpublished:
            update = self._unpublished.pop(0)
            try:
                update.text = self._new_text(is_last=update.finish_reason is not None)
            except BaseException as error:  # A tokenizer's failure reaches this caller alone.
                self.finished, update.finish_reason, update.error = True, "abort", error
            self.job.deliver(update)

    def _new_text(self, *, is_last: bool) -> str:
        if self._text is None:
            return ""
        unread, self._unread = self._unread, []
        for token in unread:
            self._text.add(token)
        if is_last:
            self._text.finish()
        return self._text.release()

    def _take(self, token: int) -> tuple[str | None, int | str | None]:
        """Appends a token, and returns the `finish_reason` and the `stop_reason`."""
        if token < 0:
            raise FloatingPointError(
                f"the model's logits at position {len(self.tokens) - 1} are not finite, or the request's settings "
                "forbid every token there. Check its weights, or try dtype='float32'"
            )
        self.tokens.append(token)
        if token in self.job.stops:  # As in vLLM, it is among the ids but not in the text.
            self._unread += [token] * self.params.include_stop_str_in_output
            return "stop", self.job.stops[token]
        is_whole = self._constraint is not None and self._constraint.take(token)
        is_last = is_whole or len(self.tokens) == self.job.max_length
        if self._text is not None and self._text.stops:  # The next step depends on this text, so it cannot wait.
            may_stop = len(self.tokens) - len(self.job.prompt) > (self.params.min_tokens or 0)
            if stop := self._text.add(token, may_stop=may_stop) or (is_last and self._text.finish(may_stop=may_stop)):
                return "stop", stop
        elif self._text is not None:
            self._unread.append(token)
        return "stop" if is_whole else "length" if is_last else None, None
