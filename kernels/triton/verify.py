"""Accepts a packed batch's trees: in one launch, or through the tables of the acceptance ops in `../cuda`."""

from torch import Tensor

import triton.language as tl
from autodeploy.kernels import ops
from autodeploy.kernels.ops.verify import accept_trees
from autodeploy.kernels.triton.dependent_launch import wait_for_inputs
from autodeploy.kernels.triton.launch import Count, Value, implements, kernel, lanes, launch
from autodeploy.kernels.triton.spans import nodes_before, read_span, request_lanes, tree_size
from triton.language import constexpr


def node_lanes(table: Tensor) -> int:
    return lanes(table.shape[1], 64)


@kernel
def _unpack(
    predicts: Value, accept_index: Value, counts: Value, candidates: Value, target_predict: Value, tokens: Value,
    chosen: Value, spans: Value, width: Count, REQUESTS: constexpr, NODES: constexpr,
) -> None:  # fmt: skip
    wait_for_inputs()
    request, nodes = tl.program_id(0), tl.arange(0, NODES)
    first_row, rows, first_index, tree_start = read_span(spans, request)
    is_node, cells = nodes < tree_size(rows, first_index, tree_start), request * width + nodes
    tl.store(predicts + cells, -1, nodes < width)
    tl.store(accept_index + cells, -1, nodes < width)
    tl.store(counts + request, 0)
    tl.store(
        candidates + cells, tl.load(tokens + first_row + tree_start - first_index + nodes, is_node, -1), nodes < width
    )
    tl.store(
        target_predict + cells,
        tl.load(chosen + nodes_before(spans, request, REQUESTS) + nodes, is_node, -1),
        nodes < width,
    )


@implements(ops.unpack_trees)
def unpack_trees(tokens: Tensor, chosen: Tensor, spans: Tensor, parents: Tensor) -> tuple[Tensor, ...]:
    table = parents.shape
    results = tuple(parents.new_empty(shape) for shape in (parents.numel(), table, table[0], table, table))
    sizes = table[1], request_lanes(spans), node_lanes(parents)
    launch(_unpack, (len(spans),), *results, tokens, chosen, spans, *sizes, num_warps=1)
    return results


@kernel
def _paths(
    paths: Value, tokens: Value, predicts: Value, accept_index: Value, spans: Value, width: Count, NODES: constexpr
) -> None:
    wait_for_inputs()
    request, depths = tl.program_id(0), tl.arange(0, NODES)
    _, rows, first_index, tree_start = read_span(spans, request)
    cells = request * width + depths
    slots = tl.load(accept_index + cells, (depths < width) & (tree_size(rows, first_index, tree_start) > 0), -1)
    tl.store(paths + cells, tl.where(slots >= 0, slots - request * width, -1), depths < width)
    tl.store(tokens + cells, tl.load(predicts + slots, slots >= 0, -1), depths < width)


@implements(ops.accepted_paths)
def accepted_paths(predicts: Tensor, accept_index: Tensor, spans: Tensor) -> tuple[Tensor, Tensor]:
    results = accept_index.new_empty(accept_index.shape), accept_index.new_empty(accept_index.shape)
    sizes = accept_index.shape[1], node_lanes(accept_index)
    launch(_paths, (len(spans),), *results, predicts, accept_index, spans, *sizes, num_warps=1)
    return results


@kernel
def _accept(
    paths: Value, new_tokens: Value, tokens: Value, chosen: Value, spans: Value, parents: Value, width: Count,
    REQUESTS: constexpr, NODES: constexpr,
) -> None:  # fmt: skip
    """A lane stands for a node of the tree, and for a depth of the path."""
    wait_for_inputs()
    request, nodes = tl.program_id(0), tl.arange(0, NODES)
    first_row, rows, first_index, tree_start = read_span(spans, request)
    size, cells = tree_size(rows, first_index, tree_start), request * width + nodes
    chosen += nodes_before(spans, request, REQUESTS)
    parent = tl.load(parents + cells, nodes < size, -1)
    drafts = tl.load(tokens + first_row + tree_start - first_index + nodes, parent >= 0, 0)
    is_right = (parent >= 0) & (drafts == tl.load(chosen + parent, parent >= 0, 0))
    path, node, depth = tl.full((NODES,), -1, tl.int32), 0, 0
    while (node < size) & (depth < size):
        path = tl.where(nodes == depth, node, path)
        node, depth = tl.min(tl.where(is_right & (parent == node), nodes, size)), depth + 1
    tl.store(paths + cells, path, nodes < width)
    tl.store(new_tokens + cells, tl.load(chosen + path, path >= 0, -1), nodes < width)


@implements(accept_trees)
def accept(tokens: Tensor, chosen: Tensor, spans: Tensor, parents: Tensor) -> tuple[Tensor, Tensor]:
    results = parents.new_empty(parents.shape), parents.new_empty(parents.shape)
    sizes = parents.shape[1], request_lanes(spans), node_lanes(parents)
    launch(_accept, (len(spans),), *results, tokens, chosen, spans, parents, *sizes, num_warps=1)
    return results
