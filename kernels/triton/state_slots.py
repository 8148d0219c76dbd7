"""Reading the tables of the ops with a state, which `ops/recurrent.py` describes."""

from torch import Tensor

import triton
import triton.language as tl
from autodeploy.kernels.ops import recurrent
from autodeploy.kernels.triton.launch import Value, lanes
from autodeploy.kernels.triton.spans import nodes_before, read_span
from triton.language import constexpr

SOURCE, OWN, FIRST_CHECKPOINT = map(constexpr, (recurrent.SOURCE, recurrent.OWN, recurrent.FIRST_CHECKPOINT))


def span_lanes(spans: Tensor) -> int:
    """Enough for most batches, since each other count is compiled apart."""
    return lanes(len(spans), 256)


@triton.jit
def committed_rows(rows: Value, first_index: Value, tree_start: Value) -> Value:
    """Those up to the root."""
    return tl.minimum(tl.maximum(tree_start + 1 - first_index, 0), rows)


@triton.jit
def all_spans(spans: Value, requests: Value, REQUESTS: constexpr) -> tuple[Value, Value, Value]:
    """Each request, its first row, and its committed rows."""
    each = tl.arange(0, REQUESTS)
    first_row, rows, first_index, tree_start = read_span(spans, tl.minimum(each, requests - 1))
    return each, first_row, tl.where(each < requests, committed_rows(rows, first_index, tree_start), 0)


@triton.jit
def first_draft_row(spans: Value, request: Value, tree_stride: Value, REQUESTS: constexpr) -> Value:
    """`tree_stride` is 0 where the trees lie end to end."""
    return tl.where(tree_stride > 0, request * tree_stride, nodes_before(spans, request, REQUESTS))


@triton.jit
def checkpoint_slot(slots: Value, columns: Value, length: Value, PAGE_SIZE: constexpr) -> Value:
    """Where to save the state after `length` tokens, or -1. `slots` points to the request's row."""
    column = FIRST_CHECKPOINT + length // PAGE_SIZE - 1
    return tl.load(slots + column, (length % PAGE_SIZE == 0) & (column < columns), -1)


@triton.jit
def next_save(slots: Value, columns: Value, length: Value, end: Value, PAGE_SIZE: constexpr) -> tuple[Value, Value]:
    """The next length up to `end` that has a checkpoint, and its slot. If there is none, they are `end` and -1."""
    page, last = length // PAGE_SIZE, tl.minimum(end // PAGE_SIZE, columns - FIRST_CHECKPOINT)
    slot = tl.full((), -1, tl.int64)
    while (slot < 0) & (page < last):
        slot = tl.load(slots + FIRST_CHECKPOINT + page)
        page += 1
    return tl.where(slot < 0, end, page * PAGE_SIZE), slot


@triton.jit
def accepted_drafts(path: Value, width: Value, NODES: constexpr) -> Value:
    depths = tl.arange(0, NODES)
    return tl.sum((tl.load(path + depths, depths < width, -1) > 0).to(tl.int32))
