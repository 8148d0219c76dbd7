"""Ops for suffix (n-gram) drafts: what followed earlier occurrences of the text's end is likely to follow again.

An index is an int32 table that starts as zeros. Its rows from 1 on form a ring of slots, and `index[0, 0]` is the slot
last written. A slot holds its token plus 1, or 0 between texts; then, for each of `ORDERS`, the previous slot at which
that many tokens hashed alike. The other columns are the hash tables that lead to the latest such slot.

Links are never trusted: a match is measured on the text. So old text is simply overwritten, and since only a fixed
number of links is followed, the work does not grow with the text.
"""

import heapq
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autodeploy.kernels.ops.registry import define, nothing, unknown_size

ORDERS = (1, 2, 3, 6, 16)
INDEX_COLUMNS = 1 + 2 * len(ORDERS)
_STEPS_PER_CHAIN = 16
_ENOUGH_MATCHES = 12
_LEAST_CHANCE = 0.024


class _Index:
    def __init__(self, table: Tensor) -> None:
        self.cells = table.numpy()
        self.slots = len(table) - 1

    @property
    def last(self) -> int:
        return int(self.cells[0, 0]) or self.slots

    def moved(self, slot: int, by: int) -> int:
        return (slot - 1 + by) % self.slots + 1

    def token(self, slot: int, by: int = 0) -> int:
        return int(self.cells[self.moved(slot, by), 0]) - 1

    def hashes(self, slot: int) -> list[int]:
        states = [0]
        while len(states) <= ORDERS[-1] and (token := self.token(slot, 1 - len(states))) >= 0:
            states.append((states[-1] + token + 1) * 0x9E3779B97F4A7C15 % 2**64)
        return [states[length] for length in ORDERS if length < len(states)]

    def head(self, state: int, order: int) -> tuple[int, int]:
        return (state >> 32) % len(self.cells), 1 + len(ORDERS) + order


@define(nothing, writes=("index",))
def index_suffixes(index: Tensor, tokens: Tensor) -> None:
    """Appends tokens, over the oldest if the ring is full. A negative one ends a text."""
    ring = _Index(index)
    for token in tokens.tolist():
        ring.cells[0, 0] = slot = ring.moved(ring.last, 1)
        ring.cells[slot, 0] = max(token, -1) + 1
        ring.cells[ring.moved(slot, 1), 0] = 0
        for order, state in enumerate(ring.hashes(slot)):
            ring.cells[slot, 1 + order] = ring.cells[ring.head(state, order)]
            ring.cells[ring.head(state, order)] = slot


class _Match(NamedTuple):
    ring: _Index
    slot: int
    length: int
    trust: float


def _matches(text: _Index, ring: _Index, trust: float, shortest: int, longest: int) -> list[_Match]:
    found: dict[int, _Match] = {}
    for order, state in reversed(list(enumerate(text.hashes(text.last)))):
        slot = int(ring.cells[ring.head(state, order)])
        if ORDERS[order] > longest or len(found) >= _ENOUGH_MATCHES:
            continue
        for _ in range(_STEPS_PER_CHAIN):
            if not 0 < slot <= ring.slots:
                break
            length = 0
            while length < longest and 0 <= text.token(text.last, -length) == ring.token(slot, -length):
                length += 1
            if length >= shortest and ring.token(slot, 1) >= 0:
                found[slot] = _Match(ring, slot, length, trust)
            slot = int(ring.cells[slot, 1 + order])
    return list(found.values())


def _offers(matches: list[_Match], longest: int) -> list[tuple[int, float, list[_Match]]]:
    groups: dict[int, list[_Match]] = {}
    for match in matches:
        if (token := match.ring.token(match.slot, 1)) >= 0:
            groups.setdefault(token, []).append(match)
    weights = {token: sum((m.trust * m.length) ** 2 for m in group) for token, group in groups.items()}
    offers = []
    for token, group in groups.items():
        evidence = weights[token] / max(m.trust * m.length for m in group)
        longer = [m._replace(slot=m.ring.moved(m.slot, 1), length=min(m.length + 1, longest)) for m in group]
        offers.append((token, weights[token] / sum(weights.values()) * (evidence / (evidence + 3)), longer))
    return offers


def _fake_tree(request: Tensor, shared: Tensor, limits: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    nodes = unknown_size()
    return limits.new_empty(nodes), limits.new_empty(nodes), limits.new_empty(nodes, dtype=torch.float32)


@define(_fake_tree)
def draft_suffixes(
    request: Tensor, shared: Tensor, limits: Tensor, shortest: int, longest: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Drafts the likeliest tree after the last token of `request`, the index of its text.

    Returns tokens, parents, and each node's acceptance probability given its parent. `limits` are the most drafts, the
    greatest depth, and whether the tree must be a chain. A match counts from `shortest` tokens, and for no more than
    `longest`; one in `shared` counts half. Matches vote with the square of that, and a token's share of the votes is
    discounted the more, the shorter and fewer its own matches are.
    """
    drafts, deepest, is_chain = limits.tolist()
    text = _Index(request)
    matches = _matches(text, text, 1, shortest, longest) + _matches(text, _Index(shared), 0.5, shortest, longest)
    waiting = [(-1.0, 0, text.token(text.last), -1, 1.0, 0, matches)]
    offered = 0
    nodes: list[tuple[int, int, float]] = []
    while waiting and len(nodes) <= max(drafts, 0):
        rank, _, token, parent, prob, depth, matches = heapq.heappop(waiting)
        nodes.append((token, parent, prob))
        if is_chain:
            waiting = []
        if depth >= deepest:
            continue
        for token, prob, longer in _offers(matches, longest):
            if -rank * prob >= _LEAST_CHANCE:
                offered += 1
                heapq.heappush(waiting, (rank * prob, offered, token, len(nodes) - 1, prob, depth + 1, longer))
    tokens, parents, probs = zip(*nodes, strict=True)
    return torch.tensor(tokens), torch.tensor(parents), torch.tensor(probs, dtype=torch.float32)
