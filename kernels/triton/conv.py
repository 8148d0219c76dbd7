"""The short convolution of hybrid models. Rows are convolved in parallel, a block of rows and channels at a time.

A state is overwritten in the launch that reads it, so for given channels one program does both. It takes a request's
leading rows and its drafts, which alone can reach back into the state, and then saves. The other programs take the rest
of the prefills, and read neither states nor drafts.
"""

from dataclasses import dataclass

from torch import Tensor

import triton
import triton.language as tl
from autodeploy.kernels import ops
from autodeploy.kernels.triton.dependent_launch import wait_for_inputs
from autodeploy.kernels.triton.launch import Count, Value, cdiv, implements, lanes, launch, stride, unaligned_kernel
from autodeploy.kernels.triton.pointwise import apply
from autodeploy.kernels.triton.spans import read_span
from autodeploy.kernels.triton.state_slots import (
    OWN,
    SOURCE,
    accepted_drafts,
    all_spans,
    committed_rows,
    first_draft_row,
    next_save,
    span_lanes,
)
from autodeploy.kernels.triton.verify import node_lanes
from triton.language import constexpr

_FLOATS = "out", "x", "weight", "bias", "states", "drafts"


@dataclass(frozen=True, repr=False)
class _Block:
    """A layer's sizes, and a program's share of them. Kernels take it as a constant."""

    kept: int  # The inputs in a state.
    channels: int
    lanes: int  # A program's channels.
    rows: int  # Those that a request's own program takes at a time.
    lead: int  # Its leading rows, and the rows of any other program. It is a multiple of `rows`, and at least `kept`.

    def __repr__(self) -> str:
        """Triton names functions after their constants."""
        return "_".join(map(str, vars(self).values()))

    @staticmethod
    def of(states: Tensor, *, one_row_each: bool) -> "_Block":
        _, kept, channels = states.shape
        if one_row_each:
            return _Block(kept, channels, lanes=512, rows=1, lead=lanes(kept, 8))
        return _Block(kept, channels, lanes=64, rows=16, lead=lanes(kept, 64))


@triton.jit
def _channels(ROWS: constexpr, BLOCK: constexpr) -> tuple[Value, Value]:
    """Once for each row, so that all loads are dealt to the threads alike."""
    lane = tl.broadcast_to(tl.program_id(0) * BLOCK.lanes + tl.arange(0, BLOCK.lanes)[None, :], (ROWS, BLOCK.lanes))
    return lane, (lane < BLOCK.channels) | (BLOCK.channels % BLOCK.lanes == 0)


@triton.jit
def _add_tap(total: Value, inputs: Value, weight: Value, BACK: constexpr, BLOCK: constexpr) -> Value:
    """Every row adds its inputs from the newest back."""
    lane, inside = _channels(inputs.shape[0], BLOCK)
    factors = tl.load(weight + (BLOCK.kept - BACK) * BLOCK.channels + lane, inside, 0)
    return inputs * factors if BACK == 0 else tl.fma(inputs, factors, total)


@triton.jit
def _store_rows(
    out: Value, rows: Value, is_row: Value, total: Value, bias: Value, ACTIVATION: constexpr, BLOCK: constexpr
) -> None:
    lane, inside = _channels(total.shape[0], BLOCK)
    if bias is not None:
        total += tl.load(bias + lane, inside, 0)
    tl.store(out + rows.to(tl.int64) * BLOCK.channels + lane, apply(total, ACTIVATION), is_row & inside)


@triton.jit
def _save_states(
    states: Value, source: Value, own: Value, slots: Value, columns: Value, start: Value, count: Value, inputs: Value,
    path: Value, STRIDE: constexpr, BLOCK: constexpr, PAGE_SIZE: constexpr,
) -> None:  # fmt: skip
    """Shifts `count` inputs into the state that slot `source` holds for `start` tokens, saving checkpoints on the way.

    They are the first rows of `inputs`, or those that `path` names.
    """
    KEPT: constexpr = BLOCK.kept
    kept = tl.arange(0, triton.next_power_of_2(KEPT))[:, None]
    lane, inside = _channels(kept.shape[0], BLOCK)
    inside &= kept < KEPT
    length, end = start, start + count
    while length < end:
        length, checkpoint = next_save(slots, columns, length, end, PAGE_SIZE)
        taken = length - start - KEPT + kept  # Negative for what was in the state before.
        row = taken if path is None else tl.load(path + taken, (taken >= 0) & (kept < KEPT), 0)
        new = tl.load(inputs + row.to(tl.int64) * STRIDE + lane, inside & (taken >= 0), 0)
        in_source = states + (source * KEPT + KEPT + taken) * BLOCK.channels
        state = tl.where(taken >= 0, new, tl.load(in_source + lane, inside & (taken < 0) & (source >= 0), 0))
        tl.debug_barrier()  # The source may be the slot that is written, so all this program's reads of it come first.
        tl.store(states + (checkpoint * KEPT + kept) * BLOCK.channels + lane, state, inside & (checkpoint >= 0))
        tl.store(states + (own * KEPT + kept) * BLOCK.channels + lane, state, inside & (length == end))


@triton.jit
def _convolve_after_lead(
    out: Value, x: Value, weight: Value, bias: Value, spans: Value, requests: Value, start: Value, STRIDE: constexpr,
    BLOCK: constexpr, ACTIVATION: constexpr, REQUESTS: constexpr,
) -> None:  # fmt: skip
    """The packed rows from `start` on. Only the request of that row can be past its lead within them."""
    _, first_rows, committed = all_spans(spans, requests, REQUESTS)
    is_owner = (first_rows <= start) & (start < first_rows + committed)
    first = tl.sum(tl.where(is_owner, first_rows, 0)) + BLOCK.lead
    end = tl.sum(tl.where(is_owner, first_rows + committed, 0))
    if first < end:
        lane, inside = _channels(BLOCK.lead, BLOCK)
        rows = start + tl.arange(0, BLOCK.lead)[:, None]
        is_row = (first <= rows) & (rows < end)
        total = 0.0
        for back in tl.static_range(BLOCK.kept + 1):
            inputs = tl.load(x + (rows.to(tl.int64) - back) * STRIDE + lane, is_row & inside, 0)
            total = _add_tap(total, inputs, weight, back, BLOCK)
        _store_rows(out, rows, is_row, total, bias, ACTIVATION, BLOCK)


@triton.jit
def _convolve_lead_and_drafts(
    out: Value, x: Value, weight: Value, bias: Value, states: Value, drafts: Value, spans: Value, parents: Value,
    slots: Value, request: Value, width: Value, tree_stride: Value, columns: Value, STRIDE: constexpr,
    BLOCK: constexpr, ACTIVATION: constexpr, PAGE_SIZE: constexpr, REQUESTS: constexpr,
) -> None:  # fmt: skip
    lane, inside = _channels(BLOCK.rows, BLOCK)
    slots += request * columns
    first_row, rows, first_index, tree_start = read_span(spans, request)
    source, own = tl.load(slots + SOURCE), tl.load(slots + OWN)
    committed = committed_rows(rows, first_index, tree_start)
    source = tl.where(committed > 0, source, own)
    in_state = tl.minimum(first_index, tree_start + 1)  # The tokens that the source has seen.
    history = states + (source + 1) * (BLOCK.kept * BLOCK.channels)  # Its end.
    x += first_row.to(tl.int64) * STRIDE
    if parents is not None:
        parents += request * width
        drafts += first_draft_row(spans, request, tree_stride, REQUESTS).to(tl.int64) * BLOCK.channels
    start = 0
    while start < rows:
        row = start + tl.arange(0, BLOCK.rows)[:, None]
        wanted, index = (row < rows) & inside, first_index + row
        newest = tl.load(x + row.to(tl.int64) * STRIDE + lane, wanted, 0)
        total = _add_tap(0.0, newest, weight, 0, BLOCK)
        for back in tl.static_range(1, BLOCK.kept + 1):
            if parents is None:
                index -= 1
            else:
                parent = tl.load(parents + index - tree_start, (row < rows) & (index > tree_start), 0).to(tl.int32)
                index = tl.where(index > tree_start, tree_start + parent, index - 1)
            is_given = index >= first_index
            given = tl.load(x + (index - first_index).to(tl.int64) * STRIDE + lane, wanted & is_given, 0)
            is_kept = (index < in_state) & (source >= 0)
            earlier = tl.load(history + (index - in_state) * BLOCK.channels + lane, wanted & is_kept, 0)
            if parents is not None:
                is_saved = (index >= in_state) & (index < first_index)
                saved = tl.load(drafts + (index - tree_start) * BLOCK.channels + lane, wanted & is_saved, 0)
                earlier = tl.where(is_saved, saved, earlier)
            total = _add_tap(total, tl.where(is_given, given, earlier), weight, back, BLOCK)
        _store_rows(out, first_row + row, row < rows, total, bias, ACTIVATION, BLOCK)
        if parents is not None:
            node = first_index + row - tree_start
            tl.store(drafts + node * BLOCK.channels + lane, newest, wanted & (node > 0))
        start += BLOCK.rows
        start = tl.where(start < BLOCK.lead, start, tl.maximum(start, committed))
    _save_states(states, source, own, slots, columns, first_index, committed, x, None, STRIDE, BLOCK, PAGE_SIZE)


@unaligned_kernel(aligned=_FLOATS)
def _convolve(
    out: Value, x: Value, weight: Value, bias: Value, states: Value, drafts: Value, spans: Value, parents: Value,
    slots: Value, requests: Count, width: Count, tree_stride: Count, columns: Count, STRIDE: constexpr,
    BLOCK: constexpr, ACTIVATION: constexpr, PAGE_SIZE: constexpr, REQUESTS: constexpr,
) -> None:  # fmt: skip
    """A program for each request, and then one for each block of packed rows but the first."""
    wait_for_inputs()
    program = tl.program_id(1)
    if program < requests:
        _convolve_lead_and_drafts(
            out, x, weight, bias, states, drafts, spans, parents, slots, program, width, tree_stride, columns, STRIDE,
            BLOCK, ACTIVATION, PAGE_SIZE, REQUESTS,
        )  # fmt: skip
    else:
        start = (program - requests + 1) * BLOCK.lead
        _convolve_after_lead(out, x, weight, bias, spans, requests, start, STRIDE, BLOCK, ACTIVATION, REQUESTS)


@unaligned_kernel(aligned=_FLOATS)
def _commit_conv(
    states: Value, drafts: Value, paths: Value, spans: Value, slots: Value, width: Count, columns: Count,
    BLOCK: constexpr, PAGE_SIZE: constexpr, REQUESTS: constexpr, NODES: constexpr,
) -> None:  # fmt: skip
    wait_for_inputs()
    request = tl.program_id(1)
    slots += request * columns
    paths += request * width
    own = tl.load(slots + OWN)
    if tl.load(paths + 1, width > 1, -1) <= 0:
        return
    _, _, _, tree_start = read_span(spans, request)
    drafts += first_draft_row(spans, request, 0, REQUESTS).to(tl.int64) * BLOCK.channels
    count = accepted_drafts(paths, width, NODES)
    _save_states(
        states, own, own, slots, columns, tree_start + 1, count, drafts, paths + 1, BLOCK.channels, BLOCK, PAGE_SIZE
    )


@implements(ops.cached_conv)
def cached_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str, states: Tensor, drafts: Tensor, spans: Tensor,
    parents: Tensor, slots: Tensor, page_size: int, grows: bool,
) -> Tensor:  # fmt: skip
    requests, width = len(spans), parents.shape[1]
    out, block = x.new_empty(x.shape), _Block.of(states, one_row_each=len(x) <= requests)
    tensors = out, x, weight, bias, states, drafts, spans, parents if width > 1 else None, slots
    sizes = requests, width, width if grows else 0, slots.shape[1]
    grid = cdiv(block.channels, block.lanes), requests + max(len(x) - 1, 0) // block.lead
    launch(_convolve, grid, *tensors, *sizes, stride(x), block, activation, page_size, span_lanes(spans))
    return out


@implements(ops.commit_conv)
def commit_conv(states: Tensor, drafts: Tensor, paths: Tensor, spans: Tensor, slots: Tensor, page_size: int) -> None:
    block = _Block.of(states, one_row_each=True)
    sizes = paths.shape[1], slots.shape[1], block, page_size, span_lanes(spans), node_lanes(paths)
    launch(_commit_conv, (cdiv(block.channels, block.lanes), len(spans)), states, drafts, paths, spans, slots, *sizes)
