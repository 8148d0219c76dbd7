"""The acceptance rules that a request asks for by name. The program of a root walks its tree, and the others end."""

import torch
from torch import Tensor

import triton
import triton.language as tl
from autodeploy.kernels import ops
from autodeploy.kernels.ops.sampling import Needs, Rule, Settings
from autodeploy.kernels.triton import tables as t
from autodeploy.kernels.triton.dependent_launch import wait_for_inputs
from autodeploy.kernels.triton.launch import Count, Value, implements, kernel, lanes, launch, stride
from autodeploy.kernels.triton.noise import random_words
from autodeploy.kernels.triton.ranking import INF, is_finite, ordered, unordered
from autodeploy.kernels.triton.tables import described
from triton.language import constexpr


def _over_vocabulary(width: int) -> dict[str, int]:
    """The options of a kernel in which one program reads a whole row of logits."""
    block = min(lanes(width, 32), 4096)
    return {"WIDTH": width, "BLOCK": block, "num_warps": max(block // 256, 1)}


@triton.jit
def _peak(row: Value, WIDTH: constexpr, BLOCK: constexpr) -> Value:
    """The largest entry, or NaN."""
    most = ordered(tl.full((BLOCK,), -INF, tl.float32))
    for start in range(0, WIDTH, BLOCK):
        at = start + tl.arange(0, BLOCK)
        most = tl.maximum(most, ordered(tl.load(row + at, at < WIDTH, -INF)))
    return unordered(tl.max(most))


@triton.jit
def _total_weight(row: Value, peak: Value, temperature: Value, WIDTH: constexpr, BLOCK: constexpr) -> Value:
    """The softmax's denominator."""
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        at = start + tl.arange(0, BLOCK)
        total += tl.exp((tl.load(row + at, at < WIDTH, -INF) - peak) / temperature)
    return tl.sum(total)


@triton.jit
def _next_child(rows: Value, count: Value, node: Value, after: Value) -> Value:
    """The first of a node's children that follows the row `after`, or -1."""
    child = after + 1
    parent = tl.load(rows + child * t.ROW + t.PARENT, child < count, -1)
    while (parent >= 0) & (parent != node):
        child += 1
        parent = tl.load(rows + child * t.ROW + t.PARENT, child < count, -1)
    return tl.where(parent >= 0, child, -1)


@kernel
def _relax_asd(
    regrets: Value, chosen: Value, logits: Value, rows: Value, limits: Value, count: Count, STRIDE: constexpr
) -> None:
    wait_for_inputs()
    node = tl.program_id(0).to(tl.int64)
    request = tl.load(rows + node * t.ROW + t.REQUEST)
    if (request < 0) | (tl.load(rows + node * t.ROW + t.PARENT) >= 0):
        return
    budget, ratio = tl.load(limits + request * 3).to(tl.float64), tl.load(limits + request * 3 + 1).to(tl.float64)
    mismatches = tl.load(limits + request * 3 + 2)
    while (node >= 0) & (mismatches >= 1):
        choice, x = tl.load(chosen + node), logits + node * STRIDE
        child = tl.where(choice >= 0, _next_child(rows, count, node, node), -1)
        best, least = tl.full((), -1, tl.int64), INF
        while child >= 0:
            token, reach = tl.load(rows + child * t.ROW + t.TOKEN), tl.load(rows + child * t.ROW + t.REACH)
            cost = tl.where(token == choice, -1.0, tl.load(x + choice) - tl.load(x + token))
            if (cost < least) & ((cost < 0) | (cost <= tl.minimum(budget + 1e-9, ratio * reach))):
                best, least = child, cost
            child = _next_child(rows, count, node, child)
        if (best >= 0) & (least >= 0):
            tl.store(chosen + node, tl.load(rows + best * t.ROW + t.TOKEN))
            tl.store(regrets + node, least)
            budget, mismatches = budget - least, mismatches - 1
        node = best


@implements(ops.relax_asd, sized_by="needs")
def relax_asd(chosen: Tensor, logits: Tensor, rows: Tensor, limits: Tensor, needs: Needs = Needs.ALL) -> Tensor:
    """Unless it `needs` named rules, the result has no rows."""
    if not needs & Needs.NAMED_RULES:
        return logits.new_empty(0)
    regrets = logits.new_zeros(len(chosen))
    launch(_relax_asd, (len(chosen),), regrets, chosen, logits, rows, limits, len(chosen), stride(logits), num_warps=1)
    return regrets


@triton.jit
def _tested_before(rows: Value, settings: Value, node: Value, BLOCK: constexpr) -> Value:
    """The drafts under the ratio test among the earlier rows."""
    found = 0
    for start in range(0, node, BLOCK):
        at = start + tl.arange(0, BLOCK)
        is_draft = tl.load(rows + at * t.ROW + t.PARENT, at < node, -1) >= 0
        rules = tl.load(settings + tl.load(rows + at * t.ROW + t.REQUEST, is_draft, 0) * t.SETTINGS + t.RULE)
        found += tl.sum((is_draft & (rules == t.RATIO_TEST)).to(tl.int32))
    return found


@triton.jit
def _left(p: Value, q: Value, is_tested: Value, token: Value, at: Value, WIDTH: constexpr) -> Value:
    """What remains of `p` once a draft is rejected."""
    weights = tl.load(p + at, at < WIDTH, 0.0)
    return tl.maximum(
        weights
        - tl.where(is_tested, tl.load(q + at, is_tested & (at < WIDTH), 0.0), tl.where(at == token, weights, 0.0)),
        0.0,
    )


@triton.jit
def _reject(p: Value, q: Value, is_tested: Value, token: Value, WIDTH: constexpr, BLOCK: constexpr) -> None:
    most = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        most = tl.maximum(most, _left(p, q, is_tested, token, start + tl.arange(0, BLOCK), WIDTH))
    if tl.max(most) > 0:  # Only rounding can leave nothing.
        for start in range(0, WIDTH, BLOCK):
            at = start + tl.arange(0, BLOCK)
            tl.store(p + at, _left(p, q, is_tested, token, at, WIDTH), at < WIDTH)
    tl.debug_barrier()


@triton.jit
def _draw(p: Value, coin: Value, WIDTH: constexpr, BLOCK: constexpr) -> Value:
    """Counts in units of 2 ** -44, so that the running sum is exact and never picks a token without weight."""
    total, token = tl.zeros((), tl.int64), tl.zeros((), tl.int64)
    for start in range(0, WIDTH, BLOCK):
        at = start + tl.arange(0, BLOCK)
        total += tl.sum(tl.ceil(tl.load(p + at, at < WIDTH, 0.0) * 2.0**44).to(tl.int64))
    left = (coin * total.to(tl.float64)).to(tl.int64)
    for start in range(0, WIDTH, BLOCK):
        at = start + tl.arange(0, BLOCK)
        units = tl.ceil(tl.load(p + at, at < WIDTH, 0.0) * 2.0**44).to(tl.int64)
        token += tl.sum((tl.cumsum(units, 0) <= left).to(tl.int32))
        left -= tl.sum(units)
    return tl.minimum(token, WIDTH - 1)


@kernel
def _relax_sampled(
    chosen: Value, weights: Value, logits: Value, rows: Value, settings: Value, factors: Value, draft_probs: Value,
    count: Count, STRIDE: constexpr, WIDTH: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    wait_for_inputs()
    node = tl.program_id(0).to(tl.int64)
    root, setting, numbers, temperature = described(rows, settings, factors, node)
    rule = tl.load(setting + t.RULE)
    if (temperature == 0) | (rule == t.EXACT) | (tl.load(root + t.PARENT) >= 0):
        return
    p, is_tested = weights + tl.load(root + t.REQUEST) * WIDTH, rule == t.RATIO_TEST
    first_q = draft_probs + (_tested_before(rows, settings, node, BLOCK) - node - 1) * WIDTH
    while node >= 0:
        choice, x, accepted = tl.load(chosen + node), logits + node * STRIDE, tl.full((), -1, tl.int64)
        tl.debug_barrier()
        if choice >= 0:
            peak = tl.load(x + choice)
            total = _total_weight(x, peak, temperature, WIDTH, BLOCK)
            for start in range(0, WIDTH, BLOCK):
                at = start + tl.arange(0, BLOCK)
                tl.store(p + at, tl.exp((tl.load(x + at, at < WIDTH) - peak) / temperature) / total, at < WIDTH)
            tl.debug_barrier()
            first, second = random_words(rows + node * t.ROW, setting, tl.full((), -1, tl.int32))
            coin, last_coin = (first.to(tl.float64) + 0.5) * 2.0**-32, (second.to(tl.float64) + 0.5) * 2.0**-32
            child, summed = _next_child(rows, count, node, node), tl.zeros((), tl.float64)
            while (child >= 0) & (accepted < 0):
                token, q = tl.load(rows + child * t.ROW + t.TOKEN), first_q + child * WIDTH
                chance = tl.load(p + token)
                summed += chance
                is_enough = coin * tl.load(numbers + t.THRESHOLD_ACC) <= summed
                is_enough |= chance >= tl.load(numbers + t.THRESHOLD_SINGLE)
                tl.debug_barrier()
                if tl.where(is_tested, coin * tl.load(q + token, is_tested, 0.0) < chance, is_enough) & (chance > 0):
                    accepted, choice = child, token
                else:
                    _reject(p, q, is_tested, token, WIDTH, BLOCK)
                    child = _next_child(rows, count, node, child)
            if accepted < 0:
                choice = _draw(p, last_coin, WIDTH, BLOCK)
            tl.store(chosen + node, choice)
        node = accepted


@implements(ops.relax_sampled, sized_by="needs")
def relax_sampled(
    chosen: Tensor,
    logits: Tensor,
    rows: Tensor,
    settings: Tensor,
    factors: Tensor,
    draft_probs: Tensor,
    needs: Needs = Needs.ALL,
) -> None:
    if not (needs & Needs.NAMED_RULES and needs & Needs.NOISE):
        return
    tensors = chosen, logits.new_empty(len(settings), logits.shape[1]), logits, rows, settings, factors, draft_probs
    launch(_relax_sampled, (len(chosen),), *tensors, len(chosen), stride(logits), **_over_vocabulary(logits.shape[1]))


@implements(ops.blank_draft_probs, sized_by="tested")
def blank_draft_probs(settings: Tensor, depth: int, vocab_size: int, tested: int | None = None) -> Tensor:
    if tested is None:
        tested = int((settings[:, Settings._fields.index("rule")] == Rule.RATIO_TEST).sum())
    return settings.new_zeros(tested * depth, vocab_size, dtype=torch.float32)


@kernel
def _record(
    kept: Value, logits: Value, rows: Value, settings: Value, factors: Value, token_map: Value, STRIDE: constexpr,
    LEVELS: constexpr, VOCABULARY: constexpr, REQUESTS: constexpr, WIDTH: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    """The ratio test drafts chains, so no two rows write to the same one."""
    wait_for_inputs()
    row, earlier = tl.program_id(0).to(tl.int64), tl.arange(0, REQUESTS)
    record, setting, _, temperature = described(rows, settings, factors, row)
    x, depth = logits + row * STRIDE, tl.load(record + t.DEPTH)
    if (temperature > 0) & (tl.load(setting + t.RULE) == t.RATIO_TEST) & (depth < LEVELS):
        rules = tl.load(settings + earlier * t.SETTINGS + t.RULE, earlier < tl.load(record + t.REQUEST), -1)
        kept += (tl.sum((rules == t.RATIO_TEST).to(tl.int32)) * LEVELS + depth) * VOCABULARY
        peak = _peak(x, WIDTH, BLOCK)
        if is_finite(peak):
            total = _total_weight(x, peak, temperature, WIDTH, BLOCK)
            for start in range(0, WIDTH, BLOCK):
                at = start + tl.arange(0, BLOCK)
                tokens = at if token_map is None else tl.load(token_map + at, at < WIDTH, -1)
                chances = tl.exp((tl.load(x + at, at < WIDTH) - peak) / temperature) / total
                tl.store(kept + tokens, chances, (at < WIDTH) & (tokens >= 0))


@implements(ops.record_draft_probs)
def record_draft_probs(
    draft_probs: Tensor,
    logits: Tensor,
    rows: Tensor,
    settings: Tensor,
    factors: Tensor,
    token_map: Tensor | None,
    depth: int,
) -> None:
    if len(draft_probs):
        sizes = stride(logits), depth, draft_probs.shape[1], lanes(len(settings), 64)
        tensors = draft_probs, logits, rows, settings, factors, token_map
        launch(_record, (len(logits),), *tensors, *sizes, **_over_vocabulary(logits.shape[1]))
