"""The linear recurrence of hybrid models. A program takes one tile of a state through a request's tokens.

Prefill, decode, verify and commit differ only in how they load: the arithmetic is that of `recurrence_tile.py`.
"""

import dataclasses
from typing import NamedTuple

from torch import Tensor

import triton
import triton.language as tl
from autodeploy.kernels import ops
from autodeploy.kernels.triton.dependent_launch import wait_for_inputs
from autodeploy.kernels.triton.launch import Count, Value, cdiv, implements, launch, stride, unaligned_kernel
from autodeploy.kernels.triton.recurrence_tile import (
    WARPS,
    Places,
    Tile,
    Token,
    advance,
    load_operand,
    load_rates,
    load_state,
    load_token,
    operand_places,
    read_state,
    store_operand,
    store_state,
    store_token,
)
from autodeploy.kernels.triton.spans import read_span, tree_size
from autodeploy.kernels.triton.state_slots import (
    OWN,
    SOURCE,
    accepted_drafts,
    all_spans,
    checkpoint_slot,
    committed_rows,
    first_draft_row,
    next_save,
    span_lanes,
)
from autodeploy.kernels.triton.verify import node_lanes
from triton.language import constexpr

_FLOATS = "out", "q", "k", "v", "decay", "beta", "rates", "states", "drafts"
_SHORT_PREFILL = 32  # The most rows of a request that are not worth a launch of `_prefill`.
_MANY_ROWS = 256  # Beside more, an idle launch of it costs little, and a prefill without it much.
_PROGRAMS = 256  # Two for each multiprocessor of an H100.
_DEEPEST = 4  # A thread's values are then one vector.
_STATE_REGISTERS = 32
_OPERAND_REGISTERS = 168  # For two groups of rows.
_DECODING_REGISTERS = 168  # Three programs fit a multiprocessor. Unless it is told, the assembler spills to fit more.
_LARGEST_GROUP = 4  # The time to compile rises with its square.


class _Row(NamedTuple):
    """Pointers to one row of each operand, and of the result. `STRIDES` are in this order."""

    token: Token
    q: Value
    out: Value


class _Loaded(NamedTuple):
    token: Token
    q: Value


@triton.jit
def _later(row: _Row, count: Value, STRIDES: constexpr) -> _Row:
    count = tl.cast(count, tl.int64)
    k, v, decay, beta = row.token
    token = Token(k + count * STRIDES[0], v + count * STRIDES[1], decay + count * STRIDES[2], beta + count * STRIDES[3])
    return _Row(token, row.q + count * STRIDES[4], row.out + count * STRIDES[5])


@triton.jit
def _load(row: _Row, places: Places, TILE: constexpr) -> _Loaded:
    return _Loaded(load_token(row.token, places, TILE), load_operand(row.q, places.k))


@triton.jit
def _run_row(state: Value, loaded: _Loaded, out: Value, rates: Value, places: Places, TILE: constexpr) -> Value:
    token, q = loaded
    state = advance(state, token, rates, TILE)
    store_operand(out, places.v, read_state(state, q, TILE))
    return state


@triton.jit
def _load_group(first: _Row, places: Places, TILE: constexpr, STRIDES: constexpr, GROUP: constexpr) -> tl.tuple:
    group = ()
    for member in tl.static_range(GROUP):
        group += (_load(_later(first, member, STRIDES), places, TILE),)  # type: ignore[assignment]
    return group


@triton.jit
def _run_group(
    state: Value, group: tl.tuple, following: tl.tuple, first: _Row, left: Value, rates: Value, places: Places,
    TILE: constexpr, STRIDES: constexpr,
) -> tuple[Value, tl.tuple]:  # fmt: skip
    """Loads the `following` group meanwhile, if it lies within the `left` rows from `first` on.

    The assembler would put those loads off, were they not in a branch. It waits for all loads at once, so they come
    after this group's first use.
    """
    GROUP: constexpr = len(group)
    for member in tl.static_range(GROUP):
        token, q = group[member]
        state = advance(state, token, rates, TILE)
        if member == 0 and left >= 2 * GROUP:
            following = _load_group(_later(first, GROUP, STRIDES), places, TILE, STRIDES, GROUP)
        store_operand(_later(first, member, STRIDES).out, places.v, read_state(state, q, TILE))
    return state, following


@triton.jit
def _run_rows(
    state: Value, first: _Row, count: Value, rates: Value, places: Places, TILE: constexpr, STRIDES: constexpr,
    GROUP: constexpr,
) -> Value:  # fmt: skip
    """Two groups a turn, so that neither has to move to the other's registers."""
    grouped = count - count % (2 * GROUP)
    if grouped > 0:
        even = _load_group(first, places, TILE, STRIDES, GROUP)
        odd = even
        for done in range(0, grouped, 2 * GROUP):
            row = _later(first, done, STRIDES)
            state, odd = _run_group(state, even, odd, row, count - done, rates, places, TILE, STRIDES)
            row = _later(row, GROUP, STRIDES)
            state, even = _run_group(state, odd, even, row, grouped - done - GROUP, rates, places, TILE, STRIDES)
    for done in range(grouped, count):
        row = _later(first, done, STRIDES)
        state = _run_row(state, _load(row, places, TILE), row.out, rates, places, TILE)
    return state


@unaligned_kernel(aligned=_FLOATS)
def _prefill(
    out: Value, q: Value, k: Value, v: Value, decay: Value, beta: Value, rates: Value, states: Value, spans: Value,
    slots: Value, requests: Count, columns: Count, short: Count, TILE: constexpr, STRIDES: constexpr,
    PAGE_SIZE: constexpr, REQUESTS: constexpr, GROUP: constexpr,
) -> None:  # fmt: skip
    """The rows up to the root, where they are more than `short`. One request fills the chip, so they take turns."""
    wait_for_inputs()
    each, _, committed = all_spans(spans, requests, REQUESTS)
    waiting = tl.where((committed > short) & (each % tl.num_programs(1) == tl.program_id(1)), each, REQUESTS)
    places, rates = operand_places(TILE), load_rates(rates, TILE)
    request = tl.min(waiting)
    while request < REQUESTS:
        first_row, rows, first_index, tree_start = read_span(spans, request)
        its_slots = slots + request * columns
        state = load_state(states, tl.load(its_slots + SOURCE), TILE)
        length, end = first_index, first_index + committed_rows(rows, first_index, tree_start)
        while length < end:
            stop, checkpoint = next_save(its_slots, columns, length, end, PAGE_SIZE)
            first = _later(_Row(Token(k, v, decay, beta), q, out), first_row + length - first_index, STRIDES)
            state = _run_rows(state, first, stop - length, rates, places, TILE, STRIDES, GROUP)
            if checkpoint >= 0:
                store_state(states, checkpoint, state, TILE)
            length = stop
        store_state(states, tl.load(its_slots + OWN), state, TILE)
        request = tl.min(tl.where(waiting > request, waiting, REQUESTS))


@triton.jit
def _saved_rows(drafts: Value, node: Value, TILE: constexpr) -> Token:
    k = drafts + tl.cast(node, tl.int64) * TILE.draft_width
    v = k + TILE.key_heads * TILE.key_dim
    decay = v + TILE.heads * TILE.value_dim
    return Token(k, v, decay, decay + TILE.decay_width)


@triton.jit
def _next_toward(parents: Value, reached: Value, goal: Value) -> Value:
    """The child of `reached` on the way down to `goal`."""
    node = goal
    parent = tl.load(parents + node).to(tl.int32)
    while parent > reached:
        node = parent
        parent = tl.load(parents + node).to(tl.int32)
    return node


@triton.jit
def _run_drafts(
    before: Value, states: Value, own: Value, root: _Row, drafts: Value, parents: Value, first: Value, end: Value,
    rates: Value, places: Places, TILE: constexpr, STRIDES: constexpr,
) -> None:  # fmt: skip
    """The nodes from `first` to `end`; earlier passes saved the others. `before` and slot `own` hold the root's state.

    A sibling or a child of the last node starts from a state that is at hand. Any other replays its ancestors.
    """
    after = before
    reached = 0  # The node whose state is `before`.
    for node in range(first, end):
        row = _later(root, node, STRIDES)
        loaded = _load(row, places, TILE)
        parent = tl.load(parents + node).to(tl.int32)
        if (parent == node - 1) & (node > first):
            before = after
        elif parent != reached:
            before, reached = load_state(states, own, TILE), 0
            while reached < parent:
                reached = _next_toward(parents, reached, parent)
                ancestor = _later(root, reached, STRIDES).token
                if reached < first:
                    ancestor = _saved_rows(drafts, reached, TILE)
                before = advance(before, load_token(ancestor, places, TILE), rates, TILE)
        reached = parent
        after = _run_row(before, loaded, row.out, rates, places, TILE)
        store_token(_saved_rows(drafts, node, TILE), places, loaded.token, TILE)


@unaligned_kernel(aligned=_FLOATS)
def _recur(
    out: Value, q: Value, k: Value, v: Value, decay: Value, beta: Value, rates: Value, states: Value, spans: Value,
    slots: Value, drafts: Value, parents: Value, width: Count, tree_stride: Count, columns: Count, short: Count,
    TILE: constexpr, STRIDES: constexpr, PAGE_SIZE: constexpr, REQUESTS: constexpr,
) -> None:  # fmt: skip
    """The rows up to the root, unless they are more than `short`. Then the drafts, if there are `parents`."""
    wait_for_inputs()
    request = tl.program_id(1)
    slots += request * columns
    first_row, rows, first_index, tree_start = read_span(spans, request)
    source, own = tl.load(slots + SOURCE), tl.load(slots + OWN)
    committed = committed_rows(rows, first_index, tree_start)
    advancing = tl.where(committed > short, 0, committed)
    if (advancing == 0) & (committed == rows):
        return
    places, rates = operand_places(TILE), load_rates(rates, TILE)
    first = _later(_Row(Token(k, v, decay, beta), q, out), first_row, STRIDES)
    state = load_state(states, tl.where(advancing > 0, source, own), TILE)
    if advancing > 0:
        loaded = _load(first, places, TILE)
        for done in range(1, advancing + 1):
            checkpoint = checkpoint_slot(slots, columns, first_index + done, PAGE_SIZE)
            state = _run_row(state, loaded, _later(first, done - 1, STRIDES).out, rates, places, TILE)
            if done < advancing:
                loaded = _load(_later(first, done, STRIDES), places, TILE)
            if checkpoint >= 0:
                store_state(states, checkpoint, state, TILE)
        store_state(states, own, state, TILE)
    if parents is not None and committed < rows:
        tl.debug_barrier()  # The root's state will be loaded again.
        drafts += first_draft_row(spans, request, tree_stride, REQUESTS).to(tl.int64) * TILE.draft_width
        parents += request * width
        root = _later(first, tree_start - first_index, STRIDES)
        start, end = tl.maximum(first_index - tree_start, 1), tree_size(rows, first_index, tree_start)
        _run_drafts(state, states, own, root, drafts, parents, start, end, rates, places, TILE, STRIDES)


@unaligned_kernel(aligned=_FLOATS)
def _commit(
    states: Value, drafts: Value, rates: Value, paths: Value, spans: Value, slots: Value, width: Count, columns: Count,
    TILE: constexpr, PAGE_SIZE: constexpr, REQUESTS: constexpr, NODES: constexpr,
) -> None:  # fmt: skip
    wait_for_inputs()
    request = tl.program_id(1)
    paths += request * width
    slots += request * columns
    node, own = tl.load(paths + 1, width > 1, -1), tl.load(slots + OWN)
    if node <= 0:
        return
    places, rates = operand_places(TILE), load_rates(rates, TILE)
    state = load_state(states, own, TILE)
    _, _, _, tree_start = read_span(spans, request)
    root = first_draft_row(spans, request, 0, REQUESTS)
    token = load_token(_saved_rows(drafts, root + node, TILE), places, TILE)
    count = accepted_drafts(paths, width, NODES)
    for depth in range(1, count + 1):
        checkpoint = checkpoint_slot(slots, columns, tree_start + depth + 1, PAGE_SIZE)
        following = _saved_rows(drafts, root + tl.load(paths + tl.minimum(depth + 1, count)), TILE)
        state, token = advance(state, token, rates, TILE), load_token(following, places, TILE)
        if checkpoint >= 0:
            store_state(states, checkpoint, state, TILE)
    store_state(states, own, state, TILE)


def _thinnest_tile(
    states: Tensor, rates: Tensor | None, heads: int, key_heads: int, value_width: int, decay_width: int, has_beta: bool
) -> Tile:
    decays_by = "value" if rates is not None else "head" if decay_width == heads else "key"
    return Tile(heads, key_heads, states.shape[2], value_width // heads, decays_by, has_beta)


def _deepened(tile: Tile, requests: int) -> Tile:
    """A thread's columns share their keys, so it takes more of them while there are programs to spare."""
    deepest = min(_STATE_REGISTERS // tile.state_registers, _DEEPEST)
    while tile.depth < deepest and tile.in_a_head > 1 and requests * tile.in_a_state > _PROGRAMS:
        tile = dataclasses.replace(tile, depth=2 * tile.depth)
    return tile


@implements(ops.cached_recurrence)
def cached_recurrence(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor | None, rates: Tensor | None, heads: int,
    key_heads: int, states: Tensor, drafts: Tensor, spans: Tensor, parents: Tensor, slots: Tensor, page_size: int,
    grows: bool,
) -> Tensor:  # fmt: skip
    """A step takes one launch, unless it has many drafts, or more rows than its trees could fill."""
    thinnest = _thinnest_tile(states, rates, heads, key_heads, v.shape[1], decay.shape[1], beta is not None)
    out, beta = v.new_empty(v.shape), decay if beta is None else beta
    requests, width = len(spans), parents.shape[1]
    may_prefill = len(v) > max(requests, min(requests * width, _MANY_ROWS), _SHORT_PREFILL)
    tensors = out, q, k, v, decay, beta, rates, states, spans, slots
    sizes = slots.shape[1], _SHORT_PREFILL if may_prefill else len(v)
    constants = tuple(map(stride, (k, v, decay, beta, q, out))), page_size, span_lanes(spans)
    if may_prefill:
        tile = _deepened(thinnest, 1)
        grid = tile.in_a_state, min(cdiv(_PROGRAMS, tile.in_a_state), requests)
        group = min(max(_OPERAND_REGISTERS // (2 * tile.token_registers), 1), _LARGEST_GROUP)
        launch(_prefill, grid, *tensors, requests, *sizes, tile, *constants, group, num_warps=WARPS)
    tile = _deepened(thinnest, requests)
    trees = drafts, parents if width > 1 else None, width, width if grows else 0
    grid = tile.in_a_state, requests
    launch(_recur, grid, *tensors, *trees, *sizes, tile, *constants, num_warps=WARPS, maxnreg=_DECODING_REGISTERS)
    return out


@implements(ops.commit_recurrence)
def commit_recurrence(
    states: Tensor, drafts: Tensor, paths: Tensor, spans: Tensor, slots: Tensor, page_size: int, rates: Tensor | None,
    heads: int, key_heads: int, value_width: int, decay_width: int, has_beta: bool,
) -> None:  # fmt: skip
    tile = _deepened(_thinnest_tile(states, rates, heads, key_heads, value_width, decay_width, has_beta), len(spans))
    tensors = states, drafts, rates, paths, spans, slots
    sizes = paths.shape[1], slots.shape[1], tile, page_size, span_lanes(spans), node_lanes(paths)
    launch(_commit, (tile.in_a_state, len(spans)), *tensors, *sizes, num_warps=WARPS)
