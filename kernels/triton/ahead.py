"""Turns a step's inputs into the next step's, for requests that go on decoding with trees of the same size."""

from collections.abc import Sequence

from torch import Tensor

import triton.language as tl
from autodeploy.kernels.triton import tables as t
from autodeploy.kernels.triton.launch import Count, Value, kernel, launch
from autodeploy.kernels.triton.spans import read_span
from autodeploy.kernels.triton.verify import node_lanes
from triton.language import constexpr


@kernel
def _follow_on(
    tokens: Value, positions: Value, spans: Value, parents: Value, rows: Value, settings: Value, plans: Value,
    new_tokens: Value, drafts: Value, draft_parents: Value, width: Count, drafted: Count, NODES: constexpr,
) -> None:  # fmt: skip
    """Whatever was drafted, it leaves well-formed inputs."""
    request, nodes = tl.program_id(0), tl.arange(0, NODES)
    first_row, count, first_index, _ = read_span(spans, request)
    if count == 0:
        return
    accepted = tl.sum((tl.load(new_tokens + request * width + nodes, nodes < width, -1) >= 0).to(tl.int32))
    root = tl.load(new_tokens + request * width + accepted - 1, accepted > 0, 0)
    token, parent = nodes.to(tl.int64) * 0, nodes * 0
    if drafts is not None:
        token = tl.maximum(tl.load(drafts + request * drafted + nodes, nodes < drafted, 0), 0)
        parent = tl.maximum(tl.load(draft_parents + request * drafted + nodes, nodes < drafted, 0), 0).to(tl.int32)
    token, parent = tl.where(nodes == 0, root, token), tl.minimum(parent, nodes - 1)
    depth, reach = nodes * 0, nodes * 0 + 1
    for node in range(1, count):
        depth = tl.where(parent == node - 1, tl.sum(tl.where(nodes == node - 1, depth, 0)) + 1, depth)
        above = count - 1 - node
        reach = tl.where(nodes == above, tl.max(tl.where((parent == above) & (nodes < count), reach, 0)) + 1, reach)

    plan, setting, is_node = plans + request * 6, settings + request * t.SETTINGS, nodes < count
    seen, length = tl.load(plan) + tl.where(tl.load(plan + 3) > 0, accepted, 0), tl.load(setting + t.LENGTH) + accepted
    tl.debug_barrier()
    tl.store(plan, seen)
    tl.store(plan + 4, root)
    tl.store(setting + t.LENGTH, length)
    tl.store(spans + request * 4 + 2 + tl.arange(0, 2), first_index + accepted)
    tl.store(tokens + first_row + nodes, token, is_node)
    tl.store(positions + first_row + nodes, first_index + accepted + depth, is_node)
    tl.store(parents + request * width + nodes, parent, is_node)
    records = rows + (first_row + nodes) * t.ROW
    tl.store(records + t.OFFSET, depth, is_node)
    tl.store(records + t.DEPTH, depth, is_node)
    tl.store(records + t.PARENT, tl.where(parent < 0, -1, first_row + parent), is_node)
    tl.store(records + t.TOKEN, token, is_node)
    tl.store(records + t.REACH, reach, is_node)


def follow_on(inputs: Sequence[Tensor], new_tokens: Tensor, trees: Sequence[Tensor] | None) -> None:
    """Rewrites tokens, positions, spans, parents, rows, settings and plans. `trees` are the next tokens and parents."""
    sizes = new_tokens.shape[1], trees[0].shape[1] if trees else 0, node_lanes(new_tokens)
    launch(_follow_on, (len(new_tokens),), *inputs, new_tokens, *(trees or (None, None)), *sizes, num_warps=1)
