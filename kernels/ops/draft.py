"""Ops that start a draft within the step graph.

A pass is returned as its `tokens, positions, spans, logit_rows, sources`. A row's source is the row of the previous
pass whose hidden state it goes on from.
"""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autodeploy.kernels.ops.registry import define, unknown_size


class Rows(NamedTuple):
    """One request's part of a pass."""

    first_index: int
    tree_start: int
    tokens: list[int]
    positions: list[int]
    sources: list[int]


def pack_pass(requests: list[Rows]) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    tokens: list[int] = []
    positions: list[int] = []
    sources: list[int] = []
    spans, logit_rows = [], []
    for first_index, tree_start, new, at, rows in requests:
        spans.append([len(tokens), len(new), first_index, tree_start])
        logit_rows += [len(tokens) + row for row in range(len(new)) if first_index + row >= tree_start]
        tokens += new
        positions += at
        sources += rows
    packed = [torch.tensor(values, dtype=torch.int64) for values in (tokens, positions, spans, logit_rows, sources)]
    return packed[0], packed[1], packed[2].view(-1, 4), packed[3], packed[4]


def fake_pass(spans: Tensor) -> tuple[Tensor, ...]:
    rows = unknown_size()
    return tuple(spans.new_empty(shape) for shape in (rows, rows, spans.shape, unknown_size(), rows))


def _embeddable(tokens: list[int], vocab_size: int) -> list[int]:
    """A token that the drafter has no embedding for is given to it as token 0."""
    return [token if 0 <= token < vocab_size else 0 for token in tokens]


def _fake_begin(tokens: Tensor, spans: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return spans.new_empty(spans.shape[0]), spans.new_empty(spans.shape[0]), *fake_pass(spans)


@define(_fake_begin)
def begin_draft(
    tokens: Tensor,
    spans: Tensor,
    paths: Tensor,
    new_tokens: Tensor,
    plans: Tensor,
    backlog: Tensor,
    vocab_size: int,
    max_depth: int,
    shift: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The next trees' roots and depths, then the pass that brings the drafter up to date with the accepted tokens.

    A row of `plans` is a `DraftRow` of `core/step_inputs.py`. `backlog` holds the earlier tokens that the drafter
    missed, and reads first. With `shift`, entry t pairs the target's row t with token t + 1, so there is one for each
    row that the target keeps.
    """
    roots, depths, requests, unread = [], [], [], iter(backlog.tolist())
    for request, (first_row, count, first_index, tree_start) in enumerate(spans.tolist()):
        cached, depth, limit, fed_limit, following, missed = plans[request].tolist()
        path = paths[request, paths[request] >= 0].tolist()
        new = new_tokens[request, : len(path)].tolist()
        root_row = first_row + tree_start - first_index
        rows = list(range(first_row, root_row + 1 if new else first_row + count))
        known = tokens[rows].tolist() + new
        rows += [root_row + node for node in path[1:] + path[-1:]]
        length = first_index + len(known)
        roots.append(new[-1] if new else -1)
        depths.append(max(min(depth, max_depth, min(limit, fed_limit) - length), 0) if new else 0)

        first, end = first_index if shift else cached + missed, length - (shift and bool(new))
        fed = range(first - first_index, end - first_index) if length < fed_limit else range(0)
        unseen = [*itertools.islice(unread, missed), *([*known, following][at + shift] for at in fed)]
        positions = list(range(first - missed, first + len(fed)))
        sources = [first_row] * missed + [rows[at] for at in fed]
        tree_start = end - (depths[-1] > 0)
        requests.append(Rows(first - missed, tree_start, _embeddable(unseen, vocab_size), positions, sources))
    return torch.tensor(roots, dtype=torch.int64), torch.tensor(depths, dtype=torch.int64), *pack_pass(requests)


@define(lambda roots, depths, spans, *_: fake_pass(spans))
def begin_block(
    roots: Tensor, depths: Tensor, spans: Tensor, vocab_size: int, mask_token: int, size: int, first_draft: int
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The pass over each drafting request's root and masks, after `spans`. Slots from `first_draft` give logits."""
    requests = []
    for request, (_, rows, first_index, _) in enumerate(spans.tolist()):
        start, root = first_index + rows, _embeddable([int(roots[request])], vocab_size)
        block = root + [mask_token] * (size - 1) if depths[request] > 0 else []
        positions = list(range(start, start + len(block)))
        requests.append(Rows(start, start + first_draft, block, positions, [request] * len(block)))
    return pack_pass(requests)


def _fake_masks(tokens: Tensor, positions: Tensor, spans: Tensor, sources: Tensor, count: int) -> tuple[Tensor, ...]:
    return *fake_pass(spans), spans.new_empty(spans.shape[0], 1 + count)


@define(_fake_masks)
def append_masks(
    tokens: Tensor, positions: Tensor, spans: Tensor, sources: Tensor, count: int
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """A first pass with `count` mask slots after each root, then the `parents` that make a chain of those rows.

    A mask slot has the token -1, and the root's source.
    """
    requests = []
    for first_row, rows, first_index, tree_start in spans.tolist():
        span = slice(first_row, first_row + rows)
        row_tokens, at, origins = (column[span].tolist() for column in (tokens, positions, sources))
        if rows and first_index + rows > tree_start:
            row_tokens += [-1] * count
            at += range(at[-1] + 1, at[-1] + 1 + count)
            origins += origins[-1:] * count
        requests.append(Rows(first_index, tree_start, row_tokens, at, origins))
    return *pack_pass(requests), torch.arange(-1, count).repeat(len(spans), 1)
