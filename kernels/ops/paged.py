"""Paged tree attention, and the acceptance that follows it. docs/architecture.md describes `spans` and `parents`."""

from typing import Any

import torch
from torch import Tensor

from autodeploy.kernels.ops.registry import define

BLOCK = 16


def cache_shapes(slots: int, heads: int, key_dim: int, value_dim: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shapes of one layer's key and value caches. Keys are transposed within each block of 16 slots."""
    blocks = -(-slots // BLOCK)
    return (heads, blocks, key_dim, BLOCK), (heads, blocks, BLOCK, -(-value_dim // BLOCK) * BLOCK)


def _entry(k_cache: Tensor, v_cache: Tensor, pages: Tensor, page_size: int, index: int) -> tuple[Tensor, Tensor]:
    """Views of the key and the value at one cache index, each `[heads, dim]`."""
    block, lane = divmod(int(pages[index // page_size]) * page_size + index % page_size, BLOCK)
    return k_cache[:, block, :, lane], v_cache[:, block, lane]


def _visible(index: int, tree_start: int, parents: Tensor) -> list[int]:
    path = []
    while index >= tree_start:
        path.append(index)
        index = tree_start + int(parents[index - tree_start])
    return [*range(index + 1), *reversed(path)]


@define(
    lambda q, k, v, *_: q.new_empty(q.shape[0], q.shape[1] // k.shape[1] * v.shape[1]), writes=("k_cache", "v_cache")
)
def paged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    spans: Tensor,
    parents: Tensor,
    pages: Tensor,
    page_size: int,
    scale: float,
    window: int,
) -> Tensor:
    """Caches each row's key and value, then attends to its prefix, its ancestors and itself.

    A `window` other than 0 keeps only that many of the latest positions.
    """
    heads, key_dim = k_cache.shape[0], k_cache.shape[2]
    value_dim = v.shape[1] // heads
    out = q.new_empty(len(q), q.shape[1] // key_dim * value_dim)
    for request, (first_row, rows, first_index, tree_start) in enumerate(spans.tolist()):
        for row, index in enumerate(range(first_index, first_index + rows), first_row):
            key, value = _entry(k_cache, v_cache, pages[request], page_size, index)
            key.copy_(k[row].view(heads, -1))
            value.zero_()[:, :value_dim] = v[row].view(heads, -1)
            visible = _visible(index, tree_start, parents[request])[-window:]
            entries = [_entry(k_cache, v_cache, pages[request], page_size, seen) for seen in visible]
            keys, values = (torch.stack(side, dim=1).float() for side in zip(*entries, strict=True))
            weights = (q[row].view(heads, -1, key_dim) @ keys.mT * scale).softmax(2)
            out[row] = (weights @ values[..., :value_dim]).flatten()
    return out


def _fake_accept(tokens: Tensor, chosen: Tensor, spans: Tensor, parents: Tensor) -> tuple[Tensor, Tensor]:
    return parents.new_empty(parents.shape), parents.new_empty(parents.shape)


@define(_fake_accept)
def accept_tree(tokens: Tensor, chosen: Tensor, spans: Tensor, parents: Tensor) -> tuple[Tensor, Tensor]:
    """Follows the target's `chosen` token, one per tree node, down from each root.

    Returns the nodes on that path, the root included, and the token chosen at each. Both are padded with -1.
    """
    paths, new_tokens = torch.full_like(parents, -1), torch.full_like(parents, -1)
    offset = 0
    for request, (first_row, rows, first_index, tree_start) in enumerate(spans.tolist()):
        nodes = tokens[first_row + tree_start - first_index : first_row + rows]
        children, depth = [0][: len(nodes)], 0
        while children:
            node, token = children[0], chosen[offset + children[0]]
            paths[request, depth], new_tokens[request, depth] = node, token
            children = [i for i in range(len(nodes)) if parents[request, i] == node and nodes[i] == token]
            depth += 1
        offset += len(nodes)
    return paths, new_tokens


def _nothing(*_: Any) -> None:
    return None


@define(_nothing, writes=("k_cache", "v_cache"))
def commit_path(k_cache: Tensor, v_cache: Tensor, paths: Tensor, spans: Tensor, pages: Tensor, page_size: int) -> None:
    """Moves each accepted node's cache entry to the index of its position."""
    for path, (*_, tree_start), table in zip(paths, spans.tolist(), pages, strict=True):
        for depth, node in enumerate(path[path >= 0].tolist()):
            sources = _entry(k_cache, v_cache, table, page_size, tree_start + node)
            for to, source in zip(_entry(k_cache, v_cache, table, page_size, tree_start + depth), sources, strict=True):
                to.copy_(source.clone())
