"""What a request returns."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from autodeploy.core.adapters import LoRARequest

LOWEST_LOGPROB = -9999.0
"""Stands for minus infinity in JSON, which has none."""


def add_counts(*counts: Sequence[int]) -> tuple[int, ...]:
    """Adds lists of any lengths, position by position."""
    return tuple(map(sum, itertools.zip_longest(*counts, fillvalue=0)))


@dataclass(frozen=True)
class Logprob:
    logprob: float
    rank: int
    decoded_token: str | None


@dataclass(frozen=True)
class TraceEntry:
    """A verified tree. Node 0 is the last committed token; `accepted` lists the drafts that were returned.

    `sources` has a dict for each node, from "drafter" or "suffix" to the probability that this source gave the node if
    its parent is right. Equal trees may differ in those.
    """

    tokens: list[int]
    parents: list[int]
    accepted: list[int]
    sources: list[dict[str, float]] = field(default_factory=list, compare=False)


@dataclass(frozen=True)
class RequestMetrics:
    """A request's counts and timings.

    `steps` counts target forward passes that gave tokens, and `accepted` the draft tokens that were returned.
    Entry k of the counts per position is the trees that reached k + 1 drafts deep, and were accepted that deep.
    Prefill runs from the request's first pass to its first token, and decode from there to its latest.
    """

    steps: int = 0
    drafted: int = 0
    accepted: int = 0
    drafted_per_position: tuple[int, ...] = ()
    accepted_per_position: tuple[int, ...] = ()
    cached_tokens: int = 0
    preemptions: int = 0
    asd_regret: float = 0.0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0


def rates_per_position(metrics: Sequence[RequestMetrics]) -> list[float]:
    """The acceptance rate per draft position: of the trees that reached each depth, the share accepted that deep."""
    drafted = add_counts(*(request.drafted_per_position for request in metrics))
    accepted = add_counts(*(request.accepted_per_position for request in metrics))
    return [hits / trees for hits, trees in zip(accepted, drafted, strict=True)]


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # A JSON object.


class AnswerPart(NamedTuple):
    """A stretch of a chat answer. Its `kind` is "reasoning" or "content", with a `text`, or else "call"."""

    kind: str
    text: str
    call: ToolCall | None = None
    is_whole: bool = True  # If not, it is a long call as far as it has come, whose `arguments` only start the JSON.


@dataclass(frozen=True)
class CompletionOutput:
    """One completion, as generated so far. The two diffs hold what is new since the previous yield.

    A chat answer is also split into `reasoning_content`, `content` and `tool_calls`.
    """

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str | None
    stop_reason: int | str | None
    text_diff: str
    token_ids_diff: list[int]
    content: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)
    parts: tuple[AnswerPart, ...] = field(default=(), repr=False)  # The same in their order, for the server.


@dataclass(frozen=True)
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    finished: bool
    metrics: RequestMetrics
    trace: list[TraceEntry] | None = None
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None
    acceptance_rule: str = "exact"
    """Anything but "exact" marks an output that depends on the drafts."""
    weights_version: int = 0
    """The number of updates that the weights had been given when the request ran."""
    lora_request: LoRARequest | None = None

    @property
    def num_cached_tokens(self) -> int:
        """vLLM's name for the prompt's tokens that came from the prefix cache."""
        return self.metrics.cached_tokens


def _with_finite_logprob(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: max(value, LOWEST_LOGPROB) if name == "logprob" else value for name, value in fields}


def record_of(wait: Callable[[], RequestOutput]) -> dict[str, Any]:
    """The one answer that `wait` returns, in plain values, or the error that its request caused."""
    try:
        result = asdict(wait(), dict_factory=_with_finite_logprob)
    except (ValueError, FloatingPointError) as error:
        return {"error": str(error)}
    fields = result | result["outputs"][0]
    names = "text", "token_ids", "finish_reason", "acceptance_rule", "metrics", "logprobs", "prompt_logprobs", "trace"
    return {name: fields[name] for name in names if fields[name] is not None}
