"""Ops that reduce over the vocabulary."""

import torch
from torch import Tensor
from torch.nn import functional

from autodeploy.kernels.ops.registry import REFERENCES, define, unknown_size


@define(lambda logits: logits.new_empty(logits.shape[0], dtype=torch.int64))
def argmax(logits: Tensor) -> Tensor:
    """Each row's first largest entry; -1 where the row holds NaN or has no finite maximum."""
    return logits.argmax(1).where(logits.amax(1).isfinite(), -1)


def _scores(logits: Tensor, as_logits: bool) -> Tensor:
    return logits if as_logits else logits.log_softmax(1)


def _fake_top(logits: Tensor, counts: Tensor, as_logits: bool) -> tuple[Tensor, Tensor]:
    shape = (logits.shape[0], unknown_size())
    return counts.new_empty(shape), logits.new_empty(shape)


@define(_fake_top)
def top_logprobs(logits: Tensor, counts: Tensor, as_logits: bool) -> tuple[Tensor, Tensor]:
    """The ids and log-probabilities, or logits, of each row's `counts[row]` best tokens, padded with -1 and -inf."""
    width = max(counts.tolist(), default=0)
    ids = logits.argsort(dim=1, descending=True, stable=True)[:, :width]
    wanted = (torch.arange(width) < counts[:, None]) & (REFERENCES[argmax](logits) >= 0)[:, None]
    return ids.where(wanted, -1), _scores(logits, as_logits).gather(1, ids).where(wanted, -torch.inf)


@define(lambda logits, counts, *_: (logits.new_empty(counts.shape), counts.new_empty(counts.shape)))
def token_logprobs(
    logits: Tensor, counts: Tensor, chosen: Tensor, given: Tensor, as_logits: bool
) -> tuple[Tensor, Tensor]:
    """As `top_logprobs`, for a token in each row whose count is not 0, with its rank. `given` follows `chosen`."""
    tokens = torch.cat([chosen, given])[:, None]
    wanted = (counts > 0) & (tokens[:, 0] >= 0) & (REFERENCES[argmax](logits) >= 0)
    ranks = 1 + (logits.argsort(dim=1, descending=True, stable=True) == tokens).long().argmax(1)
    scores = _scores(logits, as_logits).gather(1, tokens.clamp_min(0))[:, 0]
    return scores.where(wanted, -torch.inf), ranks.where(wanted, 0)


def _fake_ranks(logits: Tensor, token_map: Tensor | None, count: int) -> tuple[Tensor, Tensor]:
    return logits.new_empty(logits.shape[0], count, dtype=torch.int64), logits.new_empty(logits.shape[0], count)


@define(_fake_ranks)
def rank_drafts(logits: Tensor, token_map: Tensor | None, count: int) -> tuple[Tensor, Tensor]:
    """Each row's best possible tokens, as the target's ids, and their logprobs: NaN where `argmax` gives -1."""
    ranked = min(count, logits.shape[1])
    ids, logprobs = REFERENCES[top_logprobs](logits, torch.full((len(logits),), ranked), False)
    ids = ids.view(-1, ranked)
    logprobs = logprobs.view(-1, ranked)
    ids = (ids if token_map is None else token_map[ids]).where(logprobs > -torch.inf, -1)
    logprobs = functional.pad(logprobs, (0, count - ranked), value=-torch.inf)
    finite = REFERENCES[argmax](logits)[:, None] >= 0
    return functional.pad(ids, (0, count - ranked), value=-1), logprobs.where(finite, torch.nan)
