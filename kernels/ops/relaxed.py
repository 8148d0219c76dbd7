"""Acceptance rules that a request asks for by name. docs/guide/sampling.md states them.

Each walks down a request's tree and rewrites `chosen`, the target's token at each node, so that it names the child to
accept or the token to end with. The exact rule then follows that path. `logits` come from `process_logits`.
"""

import torch
from torch import Tensor

from autodeploy.kernels.ops import noise
from autodeploy.kernels.ops.registry import define, nothing, unknown_size
from autodeploy.kernels.ops.sampling import Row, Rule, Settings, described, probabilities

_SLACK = 1e-9


def _children(rows: list[Row], node: int) -> list[int]:
    return [index for index, row in enumerate(rows) if row.parent == node]


@define(lambda chosen, logits, *_: logits.new_empty(chosen.shape), writes=("chosen",))
def relax_asd(chosen: Tensor, logits: Tensor, rows: Tensor, limits: Tensor) -> Tensor:
    """Applies ASD: where no child matches, accepts the one of least regret within the limits.

    Returns the regret of each choice. A request's `limits` are the budget that it has left, the local ratio, and the
    mismatches allowed in a step.
    """
    named = [Row(*row) for row in rows.tolist()]
    regrets = torch.zeros(len(chosen))
    for node in _children(named, -1):
        budget, ratio, mismatches = limits[named[node].request].tolist()
        while mismatches >= 1 and chosen[node] >= 0:
            children = _children(named, node)
            x = logits[node]
            if matching := [child for child in children if named[child].token == chosen[node]]:
                node = matching[0]
                continue
            costs = {child: float(x[chosen[node]] - x[named[child].token]) for child in children}
            caps = {child: min(budget + _SLACK, ratio * named[child].reach) for child in children}
            allowed = [child for child in children if costs[child] <= caps[child] and costs[child] < torch.inf]
            if not allowed:
                break
            child = min(allowed, key=costs.__getitem__)
            chosen[node] = named[child].token
            regrets[node] = costs[child]
            node = child
            budget = budget - costs[child]
            mismatches = mismatches - 1
    return regrets


def _draw(weights: Tensor, coin: float) -> int:
    return int((weights.cumsum(0) < coin * weights.sum()).sum())


@define(nothing, writes=("chosen",))
def relax_sampled(
    chosen: Tensor, logits: Tensor, rows: Tensor, settings: Tensor, factors: Tensor, draft_probs: Tensor
) -> None:
    """Applies rejection sampling (the ratio test) or the thresholds.

    `draft_probs` has a row for each draft under rejection sampling, in order.
    """
    everything = described(rows, settings, factors)
    named = [row for row, _, _ in everything]
    tested = [index for index, (row, ints, _) in enumerate(everything) if ints.rule == Rule.RATIO_TEST and row.depth]
    for node in _children(named, -1):
        _, ints, floats = everything[node]
        while ints.rule != Rule.EXACT and chosen[node] >= 0:
            p = probabilities(logits[node], floats.temperature)
            total = 0.0
            coin, last_coin = noise.coins(ints.seed, ints.sample, ints.length + named[node].offset)
            for child in _children(named, node):
                target_prob = float(p[token := named[child].token])
                if ints.rule == Rule.RATIO_TEST:
                    q = draft_probs[tested.index(child)]
                    is_accepted = coin * float(q[token]) < target_prob
                    residual = (p - q).clamp_min(0)
                else:
                    total = total + target_prob
                    residual = p.index_fill(0, torch.tensor(token), 0)
                    is_accepted = coin * floats.threshold_acc <= total or target_prob >= floats.threshold_single
                if is_accepted and target_prob > 0:
                    chosen[node] = token
                    node = child
                    break
                p = residual if residual.sum() > 0 else p
            else:
                chosen[node] = _draw(p, last_coin)
                break


def _tested(settings: Tensor) -> list[int]:
    return [request for request, values in enumerate(settings.tolist()) if Settings(*values).rule == Rule.RATIO_TEST]


@define(lambda settings, depth, vocab_size: settings.new_empty(unknown_size(), vocab_size, dtype=torch.float32))
def blank_draft_probs(settings: Tensor, depth: int, vocab_size: int) -> Tensor:
    """`depth` rows of zeros for each request that uses rejection sampling."""
    return torch.zeros(len(_tested(settings)) * depth, vocab_size)


@define(nothing, writes=("draft_probs",))
def record_draft_probs(
    draft_probs: Tensor,
    logits: Tensor,
    rows: Tensor,
    settings: Tensor,
    factors: Tensor,
    token_map: Tensor | None,
    depth: int,
) -> None:
    """Stores the drafter's distribution, over the target's ids, for each draft under rejection sampling."""
    tokens = torch.arange(logits.shape[1]) if token_map is None else token_map
    for x, (row, ints, floats) in zip(logits, described(rows, settings, factors), strict=True):
        if ints.rule == Rule.RATIO_TEST and row.depth < depth and x.max().isfinite():
            kept = draft_probs[_tested(settings).index(row.request) * depth + row.depth]
            kept.index_add_(0, tokens[tokens >= 0], probabilities(x, floats.temperature)[tokens >= 0].float())
