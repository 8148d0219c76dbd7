"""Reading the tables of the ops with a state, which `ops/recurrent.py` describes."""

import triton
import triton.language as tl
from autodeploy.kernels.ops import recurrent
from autodeploy.kernels.triton.launch import Value
from autodeploy.kernels.triton.spans import nodes_before
from triton.language import constexpr

SOURCE, OWN, FIRST_CHECKPOINT = map(constexpr, (recurrent.SOURCE, recurrent.OWN, recurrent.FIRST_CHECKPOINT))


@triton.jit
def committed_rows(rows: Value, first_index: Value, tree_start: Value) -> Value:
    """Those up to the root."""
    return tl.minimum(tl.maximum(tree_start + 1 - first_index, 0), rows)


@triton.jit
def first_draft_row(spans: Value, request: Value, tree_stride: Value, REQUESTS: constexpr) -> Value:
    """`tree_stride` is 0 where the trees lie end to end."""
    return tl.where(tree_stride > 0, request * tree_stride, nodes_before(spans, request, REQUESTS))


@triton.jit
def checkpoint_slot(slots: Value, columns: Value, page_size: Value, length: Value) -> Value:
    """Where to save the state after `length` tokens, or -1. `slots` points to the request's row."""
    column = FIRST_CHECKPOINT + length // page_size - 1
    return tl.load(slots + column, (length % page_size == 0) & (column < columns), -1)


@triton.jit
def accepted_drafts(path: Value, width: Value, NODES: constexpr) -> Value:
    depths = tl.arange(0, NODES)
    return tl.sum((tl.load(path + depths, depths < width, -1) > 0).to(tl.int32))
