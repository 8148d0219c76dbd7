"""The paged KV cache, and tree attention over it. docs/internals/architecture.md describes `spans` and `parents`."""

import torch
from torch import Tensor

from autodeploy.kernels.attention_spec import AttentionSpec
from autodeploy.kernels.cache_format import BLOCK
from autodeploy.kernels.ops.markers import fake_attention, weigh
from autodeploy.kernels.ops.registry import REFERENCES, define, nothing
from autodeploy.kernels.table import holds_floats


def _entry(k_cache: Tensor, v_cache: Tensor, pages: Tensor, page_size: int, index: int) -> tuple[Tensor, Tensor]:
    """Views of the key and the value at one cache index, each `[heads, dim]`."""
    block, lane = divmod(int(pages[index // page_size]) * page_size + index % page_size, BLOCK)
    return k_cache[:, block, :, lane], v_cache[:, block, lane]


def _visible(index: int, tree_start: int, parents: Tensor | None) -> list[int]:
    path = []
    while parents is not None and index >= tree_start:
        path.append(index)
        index = tree_start + int(parents[index - tree_start])
    return [*range(index + 1), *reversed(path)]


@define(nothing, writes=("k_cache", "v_cache"), takes=holds_floats)
def write_cache(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, spans: Tensor, pages: Tensor, page_size: int
) -> None:
    """Caches each row's key and value. A latent cache takes only the key."""
    heads = k_cache.shape[0]
    for request, (first_row, rows, first_index, _) in enumerate(spans.tolist()):
        for row, index in enumerate(range(first_index, first_index + rows), first_row):
            key, value = _entry(k_cache, v_cache, pages[request], page_size, index)
            key.copy_(k[row].view(heads, -1))
            if value.numel():
                value.zero_()[:, : v.shape[1] // heads] = v[row].view(heads, -1)


@define(fake_attention, writes=("k_cache", "v_cache"), takes=holds_floats)
def paged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    spans: Tensor,
    parents: Tensor | None,
    pages: Tensor,
    page_size: int,
    scale: float,
    window: int,
    causal: bool,
    chunk: int = 0,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
) -> Tensor:
    """Caches each row's key and value, then attends to its prefix, its ancestors and itself.

    `AttentionSpec` explains the options. Without `parents` the rows form a plain sequence.

    A page that lies wholly behind the window or chunk of a request's rows is never read, and may be -1 in `pages`.
    With a latent cache (see `cache_shapes`), `v` gives only the width of the values.
    """
    spec = AttentionSpec.of(locals())
    REFERENCES[write_cache](k, v, k_cache, v_cache, spans, pages, page_size)
    value_dim = v.shape[1] // len(k_cache)
    return attend_to_cache(q, k_cache, v_cache, value_dim, spans, parents, pages, page_size, spec)


def attend_to_cache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, value_dim: int, spans: Tensor, parents: Tensor | None, pages: Tensor,
    page_size: int, spec: AttentionSpec,
) -> Tensor:  # fmt: skip
    heads, key_dim = k_cache.shape[0], k_cache.shape[2]
    out = q.new_empty(len(q), q.shape[1] // key_dim * value_dim)
    for request, (first_row, rows, first_index, tree_start) in enumerate(spans.tolist()):
        for row, index in enumerate(range(first_index, first_index + rows), first_row):
            visible = _visible(index, tree_start, None if parents is None else parents[request])
            visible = visible[spec.lookback.first_visible(len(visible) - 1) :]
            visible += [] if spec.causal else range(index + 1, first_index + rows)
            entries = [_entry(k_cache, v_cache, pages[request], page_size, seen) for seen in visible]
            keys, values = (torch.stack(side, dim=1).float() for side in zip(*entries, strict=True))
            values = values if v_cache.numel() else keys
            scores = q[row].view(heads, -1, key_dim) @ keys.mT * spec.scale
            weights = weigh(scores.flatten(0, 1)[:, None], None, spec).reshape(scores.shape)
            out[row] = (weights @ values[..., :value_dim]).flatten()
    return out


@define(nothing, writes=("k_cache", "v_cache"), cuda=True)
def commit_path(k_cache: Tensor, v_cache: Tensor, paths: Tensor, spans: Tensor, pages: Tensor, page_size: int) -> None:
    """Moves each accepted node's cache entry to the index of its position."""
    for path, (*_, tree_start), table in zip(paths, spans.tolist(), pages, strict=True):
        for depth, node in enumerate(path[path >= 0].tolist()):
            sources = _entry(k_cache, v_cache, table, page_size, tree_start + node)
            for to, source in zip(_entry(k_cache, v_cache, table, page_size, tree_start + depth), sources, strict=True):
                to.copy_(source.clone())
