"""The passes that start a draft. A program stages one request's rows, and a second kernel packs all the requests'."""

from torch import Tensor

import triton
import triton.language as tl
from autodeploy.kernels import ops
from autodeploy.kernels.triton.dependent_launch import wait_for_inputs
from autodeploy.kernels.triton.launch import Count, Value, implements, kernel, lanes, launch
from autodeploy.kernels.triton.spans import nodes_before, read_span, request_lanes, sum_before, tree_size
from autodeploy.kernels.triton.verify import node_lanes
from triton.language import constexpr

_STEP = constexpr(128)
_PLAN = constexpr(6)


@triton.jit
def stage_span(spans: Value, rows: Value, first_index: Value, tree_start: Value) -> None:
    span = spans + tl.program_id(0) * 4
    tl.store(span + 1, rows)
    tl.store(span + 2, first_index)
    tl.store(span + 3, tree_start)


@triton.jit
def stage_rows(
    staged: Value, room: Value, at: Value, is_row: Value, tokens: Value, positions: Value, sources: Value
) -> None:
    cells = staged + (tl.program_id(0) * room + at) * 3
    tl.store(cells, tokens, is_row)
    tl.store(cells + 1, positions, is_row)
    tl.store(cells + 2, sources, is_row)


@triton.jit
def pad(table: Value, first: Value, end: Value, PADDING: constexpr) -> None:
    """Fills the cells from `first` on. A kernel's programs share that work."""
    for start in range(first + tl.program_id(0) * _STEP, end, tl.num_programs(0) * _STEP):
        at = start + tl.arange(0, _STEP)
        tl.store(table + at, PADDING, at < end)


@kernel
def _pack(
    tokens: Value, positions: Value, spans: Value, logit_rows: Value, sources: Value, staged: Value, room: Count,
    most_rows: Count, most_logits: Count, REQUESTS: constexpr,
) -> None:  # fmt: skip
    wait_for_inputs()
    request, requests = tl.program_id(0), tl.num_programs(0)
    _, rows, first_index, tree_start = read_span(spans, request)
    first_row, first_logit = sum_before(spans + 1, request, 4, REQUESTS), nodes_before(spans, request, REQUESTS)
    all_rows, all_logits = sum_before(spans + 1, requests, 4, REQUESTS), nodes_before(spans, requests, REQUESTS)
    plain = tl.maximum(rows - tree_size(rows, first_index, tree_start), 0)
    tl.store(spans + request * 4, first_row)
    for start in range(0, rows, _STEP):
        at = start + tl.arange(0, _STEP)
        cells = staged + (request * room + at) * 3
        tl.store(tokens + first_row + at, tl.load(cells, at < rows), at < rows)
        tl.store(positions + first_row + at, tl.load(cells + 1, at < rows), at < rows)
        tl.store(sources + first_row + at, tl.load(cells + 2, at < rows), at < rows)
        tl.store(logit_rows + first_logit + at - plain, first_row + at, (at >= plain) & (at < rows))
    pad(tokens, all_rows, most_rows, 0)
    pad(positions, all_rows, most_rows, 0)
    pad(sources, all_rows, most_rows, 0)
    pad(logit_rows, all_logits, most_logits, 0)


class StagedPass:
    """`room` is the most rows that one request can have. `arguments` are what a staging kernel takes."""

    def __init__(self, spans: Tensor, room: int) -> None:
        self._spans, self._staged = spans.new_empty(spans.shape), spans.new_empty(len(spans), room, 3)
        self.arguments = self._spans, self._staged, room

    def packed(self, rows: int, logits: int) -> tuple[Tensor, ...]:
        """Padded with zeros to that many rows, and rows of logits."""
        tokens, positions, logit_rows, sources = (self._spans.new_empty(size) for size in (rows, rows, logits, rows))
        results = tokens, positions, self._spans, logit_rows, sources
        launch(_pack, (len(self._spans),), *results, *self.arguments[1:], rows, logits, request_lanes(self._spans))
        return results


@triton.jit
def _embeddable(tokens: Value, VOCABULARY: constexpr) -> Value:
    return tl.where((tokens >= 0) & (tokens < VOCABULARY), tokens, 0)


@kernel
def _begin_draft(
    next_spans: Value, staged: Value, room: Count, roots: Value, depths: Value, tokens: Value, spans: Value,
    paths: Value, new_tokens: Value, plans: Value, backlog: Value, width: Count, VOCABULARY: constexpr,
    DEEPEST: constexpr, SHIFT: constexpr, REQUESTS: constexpr, NODES: constexpr,
) -> None:  # fmt: skip
    wait_for_inputs()
    request, nodes = tl.program_id(0), tl.arange(0, NODES)
    first_row, rows, first_index, tree_start = read_span(spans, request)
    plan, paths, new_tokens = plans + request * _PLAN, paths + request * width, new_tokens + request * width
    fed_limit, missed = tl.load(plan + 3), tl.load(plan + 5).to(tl.int32)
    accepted = tl.sum((tl.load(paths + nodes, nodes < width, -1) >= 0).to(tl.int32))
    known = tl.where(accepted > 0, tree_start + 1, first_index + rows)
    length = known + accepted
    first = first_index if SHIFT else tl.load(plan).to(tl.int32) + missed
    end = length - tl.where(accepted > 0, SHIFT, 0)
    depth = tl.minimum(tl.minimum(tl.load(plan + 1), DEEPEST), tl.minimum(tl.load(plan + 2), fed_limit) - length)
    depth = tl.where(accepted > 0, tl.maximum(depth, 0), 0)
    tl.store(roots + request, tl.load(new_tokens + accepted - 1, accepted > 0, -1))
    tl.store(depths + request, depth)

    count = missed + tl.where((length < fed_limit) & (first >= first_index), tl.maximum(end - first, 0), 0)
    stage_span(next_spans, count, first - missed, end - (depth > 0).to(tl.int32))
    unread = backlog + sum_before(plans + 5, request, _PLAN, REQUESTS)
    for start in range(0, count, _STEP):
        at = start + tl.arange(0, _STEP)
        indices, is_fed = first - missed + at, (at >= missed) & (at < count)
        read = indices + SHIFT
        token = tl.load(unread + at, at < missed, 0) + tl.where(is_fed & (read >= length), tl.load(plan + 4), 0)
        token += tl.load(tokens + first_row + read - first_index, is_fed & (read < known), 0)
        token += tl.load(new_tokens + read - known, is_fed & (read >= known) & (read < length), 0)
        node = tl.load(paths + tl.minimum(indices - tree_start, accepted - 1), is_fed & (indices >= known), 0)
        offsets = tl.where(is_fed, tl.where(indices < known, indices, tree_start + node) - first_index, 0)
        stage_rows(staged, room, at, at < count, _embeddable(token, VOCABULARY), indices, first_row + offsets)


@implements(ops.begin_draft)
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
) -> tuple[Tensor, ...]:
    requests, known = len(spans), len(tokens) + len(backlog)
    staged, roots, depths = StagedPass(spans, known + 1), spans.new_empty(requests), spans.new_empty(requests)
    tensors = roots, depths, tokens, spans, paths, new_tokens, plans, backlog
    sizes = paths.shape[1], vocab_size, max_depth, int(shift), request_lanes(spans), node_lanes(paths)
    launch(_begin_draft, (requests,), *staged.arguments, *tensors, *sizes)
    return roots, depths, *staged.packed(known if shift else known + requests, requests)


@kernel
def _begin_block(
    next_spans: Value, staged: Value, room: Count, roots: Value, depths: Value, spans: Value, VOCABULARY: constexpr,
    MASK: constexpr, FIRST_DRAFT: constexpr,
) -> None:  # fmt: skip
    wait_for_inputs()
    request = tl.program_id(0)
    _, rows, first_index, _ = read_span(spans, request)
    count, root = tl.where(tl.load(depths + request) > 0, room, 0), _embeddable(tl.load(roots + request), VOCABULARY)
    stage_span(next_spans, count, first_index + rows, first_index + rows + FIRST_DRAFT)
    for start in range(0, count, _STEP):
        at = start + tl.arange(0, _STEP)
        stage_rows(staged, room, at, at < count, tl.where(at == 0, root, MASK), first_index + rows + at, request)


@implements(ops.begin_block)
def begin_block(
    roots: Tensor, depths: Tensor, spans: Tensor, vocab_size: int, mask_token: int, size: int, first_draft: int
) -> tuple[Tensor, ...]:
    staged = StagedPass(spans, size)
    launch(_begin_block, (len(spans),), *staged.arguments, roots, depths, spans, vocab_size, mask_token, first_draft)
    return staged.packed(len(spans) * size, len(spans) * (size - first_draft))


@kernel
def _append_masks(
    next_spans: Value, staged: Value, room: Count, parents: Value, tokens: Value, positions: Value, spans: Value,
    sources: Value, MASKS: constexpr, NODES: constexpr,
) -> None:  # fmt: skip
    wait_for_inputs()
    request, nodes = tl.program_id(0), tl.arange(0, NODES)
    first_row, rows, first_index, tree_start = read_span(spans, request)
    count = rows + tl.where(tree_size(rows, first_index, tree_start) > 0, MASKS, 0)
    stage_span(next_spans, count, first_index, tree_start)
    tl.store(parents + request * (1 + MASKS) + nodes, nodes - 1, nodes <= MASKS)
    for start in range(0, count, _STEP):
        at = start + tl.arange(0, _STEP)
        real, is_row = tl.minimum(at, rows - 1), at < count
        token = tl.load(tokens + first_row + at, at < rows, -1)
        position = tl.load(positions + first_row + real, is_row, 0) + at - real
        stage_rows(staged, room, at, is_row, token, position, tl.load(sources + first_row + real, is_row, 0))


@implements(ops.append_masks)
def append_masks(tokens: Tensor, positions: Tensor, spans: Tensor, sources: Tensor, count: int) -> tuple[Tensor, ...]:
    requests = len(spans)
    staged, parents = StagedPass(spans, len(tokens) + count), spans.new_empty(requests, 1 + count)
    tensors = parents, tokens, positions, spans, sources
    launch(_append_masks, (requests,), *staged.arguments, *tensors, count, lanes(1 + count))
    return *staged.packed(len(tokens) + requests * count, requests * (1 + count)), parents
