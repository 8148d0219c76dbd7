"""Logits processing and sampling ops. The target and the drafter go through the same ones.

The tuples name the columns of their tables; `cpu/sampling.h` mirrors them. A drafter with a vocabulary of its own
gives `token_map`, the target's id for each of its columns, and `columns`, the reverse; both hold -1 for none.
"""

import enum
import math
from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autodeploy.kernels.ops import noise
from autodeploy.kernels.ops.registry import define, nothing, unknown_size


class Rule(enum.IntEnum):
    """How a sampled request accepts drafts."""

    EXACT = 0
    RATIO_TEST = 1
    THRESHOLDS = 2


class Needs(enum.IntFlag):
    """What a step's requests ask for. A GPU's launcher, which cannot read their settings, leaves out the rest."""

    NOISE = enum.auto()
    TRUNCATION = enum.auto()
    NAMED_RULES = enum.auto()
    RATIO_TEST = enum.auto()
    LOGPROBS = enum.auto()
    RAW_LOGITS = enum.auto()  # They are read after `process_logits`, which therefore cannot reuse their memory.
    ALL = NOISE | TRUNCATION | NAMED_RULES | RATIO_TEST | LOGPROBS | RAW_LOGITS


class Settings(NamedTuple):
    """A request's integer sampling settings.

    From `first_id`, `token_lists` holds its biased ids, its stop ids, then its history.
    """

    seed: int
    sample: int
    rule: int
    top_k: int
    length: int  # Its committed tokens, the prompt's included.
    prompt_length: int
    min_length: int  # Stop ids are forbidden while it is shorter.
    first_bias: int
    first_id: int
    biased: int
    stops: int
    history: int  # `length` if it has a penalty, and otherwise 0.


class Factors(NamedTuple):
    """A request's float sampling settings. A temperature of 0 is greedy."""

    temperature: float = 0
    top_p: float = 1
    min_p: float = 0
    repetition_penalty: float = 1
    frequency_penalty: float = 0
    presence_penalty: float = 0
    threshold_single: float = 1
    threshold_acc: float = 1


class Row(NamedTuple):
    """The context of a row of logits: its request's committed tokens, then `offset` more, known as its suffix."""

    request: int
    offset: int
    depth: int  # In its tree.
    mask: int = -1  # Its row of allowed tokens.
    # Only for a tree that is being verified:
    parent: int = -1  # The row of its parent.
    token: int = -1
    reach: int = 0  # The nodes on the longest path down from it, itself included.


def described(rows: Tensor, settings: Tensor, factors: Tensor) -> list[tuple[Row, Settings, Factors]]:
    named = [Row(*row) for row in rows.tolist()]
    return [(r, Settings(*settings[r.request].tolist()), Factors(*factors[r.request].tolist())) for r in named]


def probabilities(logits: Tensor, temperature: float) -> Tensor:
    return (logits.double() / temperature).softmax(0)


def _penalise(x: Tensor, seen: list[int], generated: list[int], factors: Factors) -> None:
    counts = Counter(generated)
    for column in set(seen) - {-1}:
        x[column] = x[column] / factors.repetition_penalty if x[column] > 0 else x[column] * factors.repetition_penalty
        if counts[column]:
            x[column] -= factors.frequency_penalty * counts[column] + factors.presence_penalty


def _truncate(x: Tensor, top_k: int, factors: Factors) -> None:
    if factors.min_p:
        x[x < x.max() + factors.temperature * math.log(factors.min_p)] = -math.inf
    if 0 < top_k < len(x):
        x[x < x.topk(top_k).values[-1]] = -math.inf
    if factors.top_p < 1:
        ordered = x.sort(descending=True).values
        short = int((probabilities(ordered, factors.temperature).cumsum(0) < factors.top_p).sum())
        x[x < ordered[min(short, len(x) - 1)]] = -math.inf


@define(lambda logits, rows, *_: logits.new_empty(rows.shape[0], logits.shape[1]))
def process_logits(
    logits: Tensor,
    rows: Tensor,
    suffixes: Tensor,
    settings: Tensor,
    factors: Tensor,
    token_lists: Tensor,
    biases: Tensor,
    masks: Tensor | None,
    token_map: Tensor | None,
    columns: Tensor | None,
) -> Tensor:
    """The first `len(rows)` rows after mask, bias, minimum length and penalties, then min-p, top-k and top-p.

    The last three weigh tokens at the temperature, and keep all that tie at the edge. The result is not divided by it.
    """
    out = logits[: len(rows)].clone()
    width = logits.shape[1]
    places = list(range(width)) if columns is None else columns.tolist()
    for x, suffix, (row, ints, floats) in zip(out, suffixes.tolist(), described(rows, settings, factors), strict=True):
        ids = token_lists[ints.first_id :][: ints.biased + ints.stops + ints.history].tolist()
        ids += [token for token in suffix if token >= 0 and ints.history]
        found = [places[token] if token < len(places) else -1 for token in ids]
        biased = found[: ints.biased]
        stops = found[ints.biased :][: ints.stops]
        seen = found[ints.biased + ints.stops :]
        if token_map is not None:
            x[token_map < 0] = -math.inf
        if masks is not None and row.mask >= 0:
            x[(masks[row.mask, torch.arange(width) // 32] >> torch.arange(width) % 32) & 1 == 0] = -math.inf
        for column, bias in zip(biased, biases[ints.first_bias :], strict=False):
            x[column] += bias if column >= 0 else 0
        if ints.length + row.offset < ints.min_length:
            x[[column for column in stops if column >= 0]] = -math.inf
        _penalise(x, seen, seen[ints.prompt_length :], floats)
        if floats.temperature and x.max().isfinite():
            _truncate(x, ints.top_k, floats)
    return out


@define(nothing, writes=("logits",))
def keep_processed(
    logits: Tensor, processed: Tensor, rows: Tensor, settings: Tensor, factors: Tensor, counts: Tensor, centred: bool
) -> None:
    """Replaces each processed row of `logits` whose count is not 0 with that result, divided by any temperature.

    `centred` subtracts the largest logit first, which keeps the logprobs right at any temperature. No logit overflows.
    """
    largest = torch.finfo(logits.dtype).max
    everything = described(rows, settings, factors)
    for kept, x, count, (_, _, floats) in zip(logits, processed, counts, everything, strict=False):
        if count > 0 and floats.temperature and x.max().isfinite():
            divided = (x - x.max() if centred else x) / floats.temperature
            kept.copy_(divided.clamp(-largest, largest).where(x.isfinite(), x))
        elif count > 0:
            kept.copy_(x)


@define(nothing, writes=("logits",))
def add_noise(
    logits: Tensor, rows: Tensor, settings: Tensor, factors: Tensor, token_map: Tensor | None, drafting: bool
) -> None:
    """Makes each sampled row's argmax a draw from it, with Gumbel noise keyed by seed, sample, position and token.

    The target's rows are left alone under another rule. For rejection sampling, a drafter keeps only the token drawn.
    """
    tokens = torch.arange(logits.shape[1]) if token_map is None else token_map
    for x, (row, ints, floats) in zip(logits, described(rows, settings, factors), strict=True):
        if floats.temperature and (drafting or ints.rule == Rule.EXACT) and x.max().isfinite():
            x += floats.temperature * noise.gumbel(ints.seed, ints.sample, ints.length + row.offset, tokens) - x.max()
            if ints.rule == Rule.RATIO_TEST:
                x[torch.arange(len(x)) != x.argmax()] = -math.inf


def _fake_description(spans: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    rows = unknown_size()
    return spans.new_empty(rows, len(Row._fields)), spans.new_empty(rows, unknown_size())


@define(_fake_description)
def describe_drafts(
    spans: Tensor, new_tokens: Tensor, pool_tokens: Tensor, pool_parents: Tensor, fed_nodes: Tensor, block: int
) -> tuple[Tensor, Tensor]:
    """The `rows` and `suffixes` of the logits of a drafter's pass, or of each of the `block` levels that it gives."""
    rows = []
    suffixes = []
    for request, (_, count, first_index, tree_start) in enumerate(spans.tolist()):
        fed = max(first_index + count - tree_start, 0) if count else 0
        accepted = new_tokens[request, new_tokens[request] >= 0].tolist()
        for node in fed_nodes[request, max(fed - count, 0) : fed].tolist():
            path: list[int] = []
            while node:
                path.insert(0, int(pool_tokens[request, node]))
                node = int(pool_parents[request, node])
            for depth in range(len(path), len(path) + max(block, 1)):
                rows.append(Row(request, len(accepted) + depth, depth))
                suffixes.append(accepted + path)
    width = max(map(len, suffixes), default=0)
    padded = torch.tensor([suffix + [-1] * (width - len(suffix)) for suffix in suffixes], dtype=torch.int64)
    return torch.tensor(rows, dtype=torch.int64).view(len(rows), len(Row._fields)), padded.view(len(rows), width)
