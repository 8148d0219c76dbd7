"""Finds and writes entries of the paged KV cache."""

from collections.abc import Sequence

from torch import Tensor

import triton
import triton.language as tl
from autodeploy.kernels import cache_format, ops
from autodeploy.kernels.table import holds_floats_or_fp8
from autodeploy.kernels.triton.attention_rows import find_request
from autodeploy.kernels.triton.dependent_launch import wait_for_inputs
from autodeploy.kernels.triton.fp8_cache import for_writing, narrowed, operand_type
from autodeploy.kernels.triton.launch import Count, Value, cdiv, implements, kernel, lanes, launch, stride
from autodeploy.kernels.triton.parts import Parts, load_sum
from autodeploy.kernels.triton.rotation import rotated
from autodeploy.kernels.triton.spans import read_span
from triton.language import constexpr

BLOCK = constexpr(cache_format.BLOCK)
_MOST_ELEMENTS = 4096  # Of queries, in one program's registers.


@triton.jit
def pages_of(table: Value, columns: Value, indices: Value, PAGE: constexpr) -> Value:
    """Only the low word of each is loaded, to spare registers."""
    return tl.load(table.to(tl.pointer_type(tl.int32)) + 2 * tl.minimum(indices // PAGE, columns - 1))


@triton.jit
def slots_of(table: Value, columns: Value, indices: Value, PAGE: constexpr) -> Value:
    """For reading. An index without a page gets some slot of the cache."""
    return tl.maximum(pages_of(table, columns, indices, PAGE), 0) * PAGE + indices % PAGE


@triton.jit
def key_start(slots: Value, KEY: constexpr) -> Value:
    """A key's dimensions lie `BLOCK` apart from here."""
    return (slots // BLOCK).to(tl.int64) * (KEY * BLOCK) + slots % BLOCK


@triton.jit
def _load_heads(
    x: Value, row: Value, at: Value, dims: Value, is_inside: Value, cos: Value, sin: Value, X: constexpr,
    HEAD: constexpr,
) -> Value:  # fmt: skip
    """The sum of their parts, rotated if there are angles. `at` are columns, and `dims` their places in the heads."""
    source = x + row * X.row_stride + at
    if cos is None:
        return load_sum(source, is_inside, X.num_parts, X.part_stride)
    else:
        return rotated(source, dims, is_inside, cos, sin, HEAD, X.num_parts, X.part_stride)


@kernel
def _write(
    k_cache: Value, v_cache: Value, scales: Value, queries: Value, q: Value, k: Value, v: Value, cos: Value, sin: Value,
    spans: Value, pages: Value, requests: Count, columns: Count, blocks: Count, COS_STRIDE: constexpr,
    SIN_STRIDE: constexpr, GROUP: constexpr, MEMBERS: constexpr, PAGE: constexpr, KEY: constexpr, VALUE: constexpr,
    PADDED: constexpr, DIMS: constexpr, Q: constexpr, K: constexpr, V: constexpr,
) -> None:  # fmt: skip
    """One row's key and value for one head, and `MEMBERS` of the `GROUP` heads of `q` that read them.

    Either may be absent. Where a group takes several programs, the first stores the key and the value.
    """
    wait_for_inputs()
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1).to(tl.int64)
    dims = tl.arange(0, DIMS)
    if cos is not None:
        cos += row * COS_STRIDE
        sin += row * SIN_STRIDE
    if k is not None:  # These loads come first, to be in flight while the slot is looked up.
        key = _load_heads(k, row, head * KEY + dims, dims, dims < KEY, cos, sin, K, KEY)
        if PADDED > 0:
            value = _load_heads(v, row, head * VALUE + dims, dims, dims < VALUE, None, None, V, VALUE)
    if q is not None:
        members = tl.program_id(2) * MEMBERS + tl.arange(0, MEMBERS)[:, None]
        at = (head * GROUP + members) * KEY + dims[None, :]
        is_inside = (members < GROUP) & (dims[None, :] < KEY)
        query = _load_heads(q, row, at, dims[None, :], is_inside, cos, sin, Q, KEY)
    if k is not None:
        request = find_request(spans, requests, tl.program_id(0), 1)
        first_row, rows, first_index, _ = read_span(spans, request)
        index = first_index + row - first_row
        page = pages_of(pages + request * columns, columns, index, PAGE)
        if (tl.program_id(2) == 0) & (row < first_row + rows) & (page >= 0) & (index < columns * PAGE):
            slot = head * blocks * BLOCK + page * PAGE + index % PAGE
            tl.store(k_cache + key_start(slot, KEY) + dims * BLOCK, narrowed(key, k_cache, scales, head), dims < KEY)
            if PADDED > 0:
                stored = narrowed(value, v_cache, scales, tl.num_programs(1) + head)
                tl.store(v_cache + slot * PADDED + dims, stored, dims < PADDED)
    if q is not None:
        tl.store(queries + row * tl.num_programs(1) * (GROUP * KEY) + at, query, is_inside)


def _launch_write(
    queries: Tensor | None, q: Tensor | None, k: Tensor | None, v: Tensor | None, k_cache: Tensor, v_cache: Tensor,
    spans: Tensor, pages: Tensor, page_size: int, cache_scales: Tensor | None, angles: Sequence[Tensor] | None,
) -> None:  # fmt: skip
    heads, blocks, key_dim, _ = k_cache.shape
    padded = v_cache.shape[3]
    rows = next(len(x) for x in (q, k) if x is not None)
    group = 1 if q is None else q.shape[1] // (heads * key_dim)
    value_dim = 0 if v is None else v.shape[1] // heads
    dims = lanes(max(key_dim, padded))
    caches = for_writing(k_cache), for_writing(v_cache if padded else k_cache), cache_scales
    tensors = *caches, queries, q, k, v, *(angles or (None, None)), spans, pages
    counts = len(spans), pages.shape[1], blocks
    strides = [stride(x) for x in angles] if angles else (0, 0)
    members = min(lanes(group, 1), max(_MOST_ELEMENTS // dims, 1))
    sizes = group, members, page_size, key_dim, value_dim, padded, dims
    layouts = {name: None if x is None else Parts.of(x) for name, x in zip("QKV", (q, k, v), strict=True)}
    grid, warps = (rows, heads, cdiv(group, members)), cdiv(members * dims, 512)
    launch(_write, grid, *tensors, *counts, *strides, *sizes, **layouts, num_warps=warps)


@implements(ops.write_cache, takes=holds_floats_or_fp8)
def write_cache(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, spans: Tensor, pages: Tensor, page_size: int,
    cache_scales: Tensor | None = None,
) -> None:  # fmt: skip
    _launch_write(None, None, k, v, k_cache, v_cache, spans, pages, page_size, cache_scales, None)


def prepare_attention(
    q: Tensor, k: Tensor | None, v: Tensor | None, k_cache: Tensor, v_cache: Tensor, spans: Tensor, pages: Tensor,
    page_size: int, cache_scales: Tensor | None, angles: Sequence[Tensor] | None = None,
) -> Tensor:  # fmt: skip
    """In one launch: adds any parts, rotates `q` and `k` by any `angles`, and caches any `k` and `v`.

    It returns the queries in the type of attention's operands.
    """
    queries = q.new_empty(q.shape[:2], dtype=operand_type(k_cache))
    _launch_write(queries, q, k, v, k_cache, v_cache, spans, pages, page_size, cache_scales, angles)
    return queries
