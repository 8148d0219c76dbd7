"""Acceptance rules over linked trees, with sgl_kernel's names. See docs/reference/acceptance-ops.md."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from autodeploy.kernels.ops.registry import define, nothing

_RESULTS = ("predicts", "accept_index", "accept_token_num")


def _fake_links(parents: Tensor) -> tuple[Tensor, ...]:
    return tuple(parents.new_empty(parents.shape, dtype=torch.int64) for _ in range(4))


@define(_fake_links, cuda=True)
def build_tree(parents: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each node's depth, then `retrive_index`, `retrive_next_token` and `retrive_next_sibling`.

    A parent precedes its children. The root has the parent -1, and so has trailing padding, whose depth is -1.
    """
    depths, first_child, next_sibling = (torch.full(parents.shape, -1) for _ in range(3))
    depths[:, 0] = 0
    for request, row in enumerate(parents.tolist()):
        youngest: dict[int, int] = {}
        for node, parent in enumerate(row):
            if parent < 0:
                continue
            depths[request, node] = depths[request, parent] + 1
            links, before = (next_sibling, youngest[parent]) if parent in youngest else (first_child, parent)
            links[request, before] = youngest[parent] = node
    return depths, torch.arange(parents.numel()).view(parents.shape), first_child, next_sibling


def _walk(trees: tuple[Tensor, ...], request: int, choose: Callable[[int, Iterator[int]], int | None]) -> int:
    """Walks one request's accepted path, and writes all results but the last token. Returns the path's last node."""
    predicts, accept_index, accept_token_num, candidates, slots, first_child, next_sibling = trees

    def children(parent: int) -> Iterator[int]:
        child = int(first_child[request, parent])
        while child >= 0:
            yield child
            child = int(next_sibling[request, child])

    path = [0]
    while len(path) < accept_index.shape[1] and (child := choose(path[-1], children(path[-1]))) is not None:
        predicts[slots[request, path[-1]]] = candidates[request, child]
        path.append(child)
    accept_index[request, : len(path)] = slots[request, path]
    accept_token_num[request] = len(path) - 1
    return path[-1]


@define(nothing, writes=_RESULTS, cuda=True)
def verify_tree_greedy(
    predicts: Tensor,
    accept_index: Tensor,
    accept_token_num: Tensor,
    candidates: Tensor,
    retrive_index: Tensor,
    retrive_next_token: Tensor,
    retrive_next_sibling: Tensor,
    target_predict: Tensor,
) -> None:
    """Accepts, at each node, the first child that holds the target's token."""
    trees = predicts, accept_index, accept_token_num, candidates, retrive_index, retrive_next_token
    for request, chosen in enumerate(target_predict.flatten()[retrive_index]):

        def choose(node: int, children: Iterator[int], request: int = request, chosen: Tensor = chosen) -> int | None:
            return next((child for child in children if candidates[request, child] == chosen[node]), None)

        last = _walk((*trees, retrive_next_sibling), request, choose)
        predicts[retrive_index[request, last]] = chosen[last]


def _final_coins(given: Tensor | None, coins: Tensor) -> Tensor:
    return torch.rand(coins.shape[:1], dtype=torch.float32, device=coins.device) if given is None else given


def _draw_final_coins(arguments: dict[str, Any]) -> None:
    name = "uniform_samples_for_final_sampling"
    arguments[name] = _final_coins(arguments[name], arguments["uniform_samples"])


def _draw(weights: Tensor, coin: float) -> int:
    running = (weights.nan_to_num(0).clamp(0, 1).double() * 2**38).ceil().long().cumsum(0)
    return min(int((running <= int(coin * int(running[-1]))).sum()), len(weights) - 1)


@define(nothing, writes=(*_RESULTS, "draft_probs"), cuda=True, complete=_draw_final_coins)
def tree_speculative_sampling_target_only(
    predicts: Tensor,
    accept_index: Tensor,
    accept_token_num: Tensor,
    candidates: Tensor,
    retrive_index: Tensor,
    retrive_next_token: Tensor,
    retrive_next_sibling: Tensor,
    uniform_samples: Tensor,
    target_probs: Tensor,
    draft_probs: Tensor,
    threshold_single: float = 1.0,
    threshold_acc: float = 1.0,
    deterministic: bool = True,
    uniform_samples_for_final_sampling: Tensor | None = None,
) -> None:
    """Accepts the first child at which the children's summed probability reaches their parent's coin.

    The last token is drawn from what the rejected children leave. With both thresholds at 1, every token follows
    the target's distribution; lower ones accept more, and are lossy.
    """
    trees = predicts, accept_index, accept_token_num, candidates, retrive_index, retrive_next_token
    single, summed = torch.tensor([threshold_single, max(threshold_acc, 1e-9)])
    for request, final_coin in enumerate(_final_coins(uniform_samples_for_final_sampling, uniform_samples).tolist()):

        def choose(node: int, children: Iterator[int], request: int = request) -> int | None:
            total = torch.zeros(())
            for child in children:
                at = request, node, int(candidates[request, child])
                total += target_probs[at]
                if uniform_samples[request, node] <= total / summed or target_probs[at] >= single:
                    return child
                draft_probs[at] = target_probs[at]
            return None

        last = _walk((*trees, retrive_next_sibling), request, choose)
        is_full = accept_token_num[request] + 1 == accept_index.shape[1]
        weights = target_probs[request, last] - (0 if is_full else draft_probs[request, last])
        predicts[retrive_index[request, last]] = _draw(weights, final_coin)


def _fake_unpack(tokens: Tensor, chosen: Tensor, spans: Tensor, parents: Tensor) -> tuple[Tensor, ...]:
    table = parents.shape
    return tuple(parents.new_empty(shape) for shape in (parents.numel(), table, table[0], table, table))


@define(_fake_unpack)
def unpack_trees(
    tokens: Tensor, chosen: Tensor, spans: Tensor, parents: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Blank `predicts`, `accept_index` and `accept_token_num`, then `candidates` and `target_predict`.

    `chosen` holds the target's token at each tree node of the packed batch.
    """
    accept_index, candidates, target_predict = (torch.full_like(parents, -1) for _ in range(3))
    offset = 0
    for request, (first_row, rows, first_index, tree_start) in enumerate(spans.tolist()):
        nodes = tokens[first_row + tree_start - first_index : first_row + rows]
        candidates[request, : len(nodes)] = nodes
        target_predict[request, : len(nodes)] = chosen[offset : offset + len(nodes)]
        offset += len(nodes)
    return accept_index.flatten().clone(), accept_index, parents.new_zeros(len(parents)), candidates, target_predict


@define(lambda predicts, slots, spans: (slots.new_empty(slots.shape), slots.new_empty(slots.shape)))
def accepted_paths(predicts: Tensor, accept_index: Tensor, spans: Tensor) -> tuple[Tensor, Tensor]:
    """The accepted nodes, the root included, and the target's token at each. Both are padded with -1."""
    _, rows, first_index, tree_start = spans[:, :, None].unbind(1)
    used = (accept_index >= 0) & (rows > 0) & (first_index + rows > tree_start)
    return (accept_index % accept_index.shape[1]).where(used, -1), predicts[accept_index].where(used, -1)


def accept_in_plain_ops(tokens: Any, chosen: Any, spans: Any, parents: Any) -> tuple[Any, Any]:
    *results, candidates, target_predict = unpack_trees(tokens, chosen, spans, parents)
    _, *links = build_tree(parents)
    verify_tree_greedy(*results, candidates, *links, target_predict)
    predicts, accept_index, _ = results
    return accepted_paths(predicts, accept_index, spans)


def _fake_accept(tokens: Tensor, chosen: Tensor, spans: Tensor, parents: Tensor) -> tuple[Tensor, Tensor]:
    return parents.new_empty(parents.shape), parents.new_empty(parents.shape)


@define(_fake_accept, marker=True)
def accept_trees(tokens: Tensor, chosen: Tensor, spans: Tensor, parents: Tensor) -> tuple[Tensor, Tensor]:
    """The four ops from `unpack_trees` to `accepted_paths` as one, which has a kernel only on a GPU.

    That kernel trusts its trees, as it can those of a step.
    """
    return accept_in_plain_ops(tokens, chosen, spans, parents)
