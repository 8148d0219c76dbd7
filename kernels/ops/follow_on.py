"""The op with which a device starts a step whose inputs the host wrote before the last step had ended.

The host describes such a sequence as if the last step had given it one token, and leaves its rows as padding. These
sequences come last, so that rows which their trees leave empty end up as the step's padding.
"""

import math
from typing import NamedTuple

from torch import Tensor

from autodeploy.kernels.ops.registry import define, nothing
from autodeploy.kernels.ops.sampling import Row, Settings

FOLLOWED_INPUTS = (
    "tokens",
    "positions",
    "rope_lengths",
    "spans",
    "parents",
    "logit_rows",
    "logprob_counts",
    "nodes",
    "node_paths",
    "settings",
    "token_lists",
    "draft_plans",
)


class Follow(NamedTuple):
    """A row of `follows`. The default is that of a sequence whose inputs are complete."""

    source: int = -1  # Its place in the last step.
    most_drafts: int = 0  # Its span has room for a root and so many drafts.
    first_node: int = 0
    has_mask: int = 0
    num_ranked: int = 0  # Its entry in `logprob_counts`.
    rope_length: int = 0


def _likeliest(drafts: list[int], scores: list[float], count: int) -> list[int]:
    proposed = [node for node in range(1, len(drafts)) if drafts[node] >= 0]
    proposed.sort(key=lambda node: math.inf if math.isnan(scores[node]) else -scores[node])
    return [0, *sorted(proposed[:count])]


@define(nothing, writes=FOLLOWED_INPUTS)
def follow_on(
    tokens: Tensor,
    positions: Tensor,
    rope_lengths: Tensor,
    spans: Tensor,
    parents: Tensor,
    logit_rows: Tensor,
    logprob_counts: Tensor,
    nodes: Tensor,
    node_paths: Tensor,
    settings: Tensor,
    token_lists: Tensor,
    draft_plans: Tensor,
    follows: Tensor,
    new_tokens: Tensor,
    drafts: Tensor | None,
    draft_parents: Tensor | None,
    scores: Tensor | None,
) -> None:
    """Moves each sequence past its `new_tokens`, and gives it a tree of the likeliest of its `drafts` that fit."""
    unused = 0
    for request, follow in enumerate(map(Follow._make, follows.tolist())):
        spans[request, 0] -= unused
        if follow.source < 0:
            continue
        new = [token for token in new_tokens[follow.source].tolist() if token >= 0] or [0]
        more = len(new) - 1
        ints = Settings(*settings[request].tolist())
        if ints.history:
            first = ints.first_id + ints.biased + ints.stops + ints.history - 1
            token_lists[first : first + len(new)] = token_lists.new_tensor(new)
        ints = ints._replace(length=ints.length + more, history=ints.history and ints.history + more)
        settings[request] = settings.new_tensor(ints)
        draft_plans[request, 0] += more if draft_plans[request, 3] else 0
        draft_plans[request, 4] = new[-1]

        tree: list[tuple[int, int, list[int]]] = [(new[-1], -1, [])]  # Each node's token, parent and path of drafts.
        if drafts is not None and draft_parents is not None and scores is not None:
            kept = _likeliest(drafts[follow.source].tolist(), scores[follow.source].tolist(), follow.most_drafts)
            for node in kept[1:]:
                token, parent = int(drafts[follow.source, node]), kept.index(int(draft_parents[follow.source, node]))
                tree.append((token, parent, [*tree[parent][2], token]))
        spans[request, 1] = len(tree)
        spans[request, 2:] += more
        first_row, first_node = int(spans[request, 0]), follow.first_node - unused
        for node, (token, parent, path) in enumerate(tree):
            row, at, depth = first_row + node, first_node + node, len(path)
            reach = 1 + max(len(other) - depth for *_, other in tree if other[:depth] == path)
            above = first_node + parent if node else -1
            tokens[row], positions[row], rope_lengths[row] = token, spans[request, 3] + depth, follow.rope_length
            parents[request, node], logit_rows[at], logprob_counts[at] = parent, row, follow.num_ranked
            nodes[at] = nodes.new_tensor(Row(request, depth, depth, at if follow.has_mask else -1, above, token, reach))
            if ints.history:
                node_paths[at, :depth] = node_paths.new_tensor(path)
        unused += 1 + follow.most_drafts - len(tree)
