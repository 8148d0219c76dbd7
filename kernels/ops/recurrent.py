"""The ops that mix tokens through a state: a short convolution, and a linear recurrence.

Each has a marker, which takes its rows as one sequence that starts from a zero state, a cached form for the step, and a
commit. A sequence's row of `slots` holds `SOURCE`, the slot that its state is read from (-1 for zeros), and `OWN`, the
slot that it is written to. Then comes, for each page, the slot of a checkpoint to save at that page's end, or -1.

Rows up to a tree's root advance the state. Draft nodes only read it, and leave their inputs in `drafts`, from which the
commit replays the accepted path. The trees lie there end to end. A drafter `grows` its trees over several passes, so
each has as many rows there as `parents` has columns.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from autodeploy.kernels.ops.pointwise import ACTIVATIONS
from autodeploy.kernels.ops.registry import define, like_first, nothing

SOURCE, OWN, FIRST_CHECKPOINT = range(3)
STATE_TILE = 32

_Advance = Callable[[Tensor, Tensor], Tensor]
"""From a state and a token's inputs to the next state."""


def recurrent_state_shape(slots: int, heads: int, key_dim: int, value_dim: int) -> tuple[int, ...]:
    """A head's `[key_dim, value_dim]` state is cut into tiles of columns, which never depend on each other.

    A GPU's kernels hold each tile transposed, so a state means nothing to another kind of device.
    """
    return slots, heads * -(-value_dim // STATE_TILE), key_dim, STATE_TILE


def _first_drafts(spans: Tensor, width: int, *, grows: bool) -> list[int]:
    """The row of `drafts` at which each sequence's tree starts."""
    _, rows, first_index, tree_start = spans.T
    sizes = torch.full_like(rows, width) if grows else (first_index + rows - tree_start).clamp_min(0) * (rows > 0)
    return (sizes.cumsum(0) - sizes).tolist()


def _write(states: Tensor, slots: Tensor, page_size: int, length: int, state: Tensor) -> None:
    """Stores the state after `length` tokens, and a checkpoint of it if one is wanted there."""
    states[slots[OWN]] = state
    column = FIRST_CHECKPOINT + length // page_size - 1
    if length % page_size == 0 and column < len(slots) and slots[column] >= 0:
        states[slots[column]] = state


def _run(advance: _Advance, inputs: Tensor, *cache: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """The state before and after each row."""
    states, drafts, spans, parents, slots, page_size, grows = cache
    sequences = zip(spans.tolist(), _first_drafts(spans, parents.shape[1], grows=grows), parents, slots, strict=True)
    for (first_row, rows, first_index, tree_start), first_draft, tree, sequence_slots in sequences:
        for row, index in enumerate(range(first_index, first_index + rows), first_row):
            slot = sequence_slots[SOURCE if index == first_index <= tree_start else OWN]
            before = states[slot].clone() if slot >= 0 else torch.zeros_like(states[0])
            if index > tree_start:
                drafts[first_draft + index - tree_start] = inputs[row]
                ancestors = [int(tree[index - tree_start])]
                while ancestors[0]:
                    ancestors.insert(0, int(tree[ancestors[0]]))
                for node in ancestors[1:]:
                    before = advance(before, drafts[first_draft + node])
            after = advance(before, inputs[row])
            if index <= tree_start:
                _write(states, sequence_slots, page_size, index + 1, after)
            yield before, after


def _replay(advance: _Advance, *cache: Any) -> None:
    states, drafts, paths, spans, slots, page_size = cache
    sequences = zip(paths, spans[:, 3].tolist(), _first_drafts(spans, 0, grows=False), slots, strict=True)
    for path, tree_start, first_draft, sequence_slots in sequences:
        for depth, node in enumerate(path[path > 0].tolist(), 1):
            state = advance(states[sequence_slots[OWN]], drafts[first_draft + node])
            _write(states, sequence_slots, page_size, tree_start + depth + 1, state)


def _shift(history: Tensor, x: Tensor) -> Tensor:
    return torch.cat([history[1:], x[None]])


def _convolve(windows: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    return ACTIVATIONS[activation]((windows * weight).sum(-2) + (0 if bias is None else bias))


@define(like_first, marker=True, mixes_tokens=True)
def causal_conv(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    """A depthwise convolution over each row and those before it. `weight` is `[taps, channels]`, oldest first."""
    taps = len(weight)
    return _convolve(functional.pad(x, (0, 0, taps - 1, 0)).unfold(0, taps, 1).mT, weight, bias, activation)


@define(like_first, writes=("states", "drafts"))
def cached_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str,
    states: Tensor,
    drafts: Tensor,
    spans: Tensor,
    parents: Tensor,
    slots: Tensor,
    page_size: int,
    grows: bool,
) -> Tensor:
    """`causal_conv` over each row's own ancestors. A slot of `states` holds the last `taps - 1` inputs."""
    out = torch.empty_like(x)
    for row, (history, _) in enumerate(_run(_shift, x, states, drafts, spans, parents, slots, page_size, grows)):
        out[row] = _convolve(torch.cat([history, x[row, None]]), weight, bias, activation)
    return out


@define(nothing, writes=("states",))
def commit_conv(states: Tensor, drafts: Tensor, paths: Tensor, spans: Tensor, slots: Tensor, page_size: int) -> None:
    """Shifts the inputs of the accepted drafts into each sequence's state."""
    _replay(_shift, states, drafts, paths, spans, slots, page_size)


class _Rule:
    """One token's update of a state of `[heads, key_dim, value_dim]`, from its k, v, decay and beta side by side."""

    def __init__(self, rates: Tensor | None, heads: int, key_heads: int, key_dim: int, *widths: int) -> None:
        self._rates = rates
        self._heads = heads
        self._key_heads = key_heads
        self._widths = key_heads * key_dim, *widths
        self.shape = heads, key_dim, widths[0] // heads

    @classmethod
    def of(cls, k: Tensor, *others: Any) -> tuple["_Rule", Tensor]:
        """The rule for an op's arguments, and its inputs."""
        v, decay, beta, rates, heads, key_heads = others
        inputs = [v, decay, v[:, :0] if beta is None else beta]
        rule = cls(rates, heads, key_heads, k.shape[1] // key_heads, *(x.shape[1] for x in inputs))
        return rule, torch.cat([k, *inputs], 1)

    def advance(self, state: Tensor, inputs: Tensor) -> Tensor:
        k, v, decay, beta = inputs.split(self._widths)
        k = self._by_head(k)
        v = v.view(self._heads, 1, -1)
        if self._rates is None:
            state = state * decay.view(self._heads, -1, 1)
        else:
            state = state * (decay.view_as(v) * self._rates.view_as(state)).exp()
        if len(beta):
            v = beta.view(-1, 1, 1) * (v - (state * k).sum(1, keepdim=True))
        return state + k * v

    def read(self, state: Tensor, q: Tensor) -> Tensor:
        return (state * self._by_head(q)).sum(1).flatten()

    def advance_tiles(self, tiles: Tensor, inputs: Tensor) -> Tensor:
        padded = functional.pad(self.advance(self.untiled(tiles), inputs), (0, -self.shape[2] % STATE_TILE))
        return padded.unflatten(2, (-1, STATE_TILE)).transpose(1, 2).flatten(0, 1)

    def untiled(self, tiles: Tensor) -> Tensor:
        return tiles.unflatten(0, (self._heads, -1)).transpose(1, 2).flatten(2)[..., : self.shape[2]]

    def _by_head(self, x: Tensor) -> Tensor:
        return x.view(self._key_heads, -1, 1).repeat_interleave(self._heads // self._key_heads, 0)


def _like_values(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
    return like_first(v)


@define(_like_values, marker=True, mixes_tokens=True)
def recurrence(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    decay: Tensor,
    beta: Tensor | None,
    rates: Tensor | None,
    heads: int,
    key_heads: int,
) -> Tensor:
    """For each head: `S = S * decay + outer(k, u)`, and the result is `q @ S`. Neighbouring heads may share q and k.

    Without `beta`, u is v, as in Mamba. With it, u is `beta * (v - k @ (S * decay))`, which is the delta rule. `decay`
    has one factor for each head, or for each of its key dimensions. With `rates` of `[heads * key_dim, value_dim]`, it
    has a time step for each value dimension instead, and the factor is `exp(step * rate)`.
    """
    rule, inputs = _Rule.of(k, v, decay, beta, rates, heads, key_heads)
    state = v.new_zeros(rule.shape)
    out = torch.empty_like(v)
    for row in range(len(v)):
        state = rule.advance(state, inputs[row])
        out[row] = rule.read(state, q[row])
    return out


@define(_like_values, writes=("states", "drafts"))
def cached_recurrence(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    decay: Tensor,
    beta: Tensor | None,
    rates: Tensor | None,
    heads: int,
    key_heads: int,
    states: Tensor,
    drafts: Tensor,
    spans: Tensor,
    parents: Tensor,
    slots: Tensor,
    page_size: int,
    grows: bool,
) -> Tensor:
    """`recurrence` along each row's own ancestors. `states` has the `recurrent_state_shape`."""
    rule, inputs = _Rule.of(k, v, decay, beta, rates, heads, key_heads)
    out = torch.empty_like(v)
    cache = states, drafts, spans, parents, slots, page_size, grows
    for row, (_, tiles) in enumerate(_run(rule.advance_tiles, inputs, *cache)):
        out[row] = rule.read(rule.untiled(tiles), q[row])
    return out


@define(nothing, writes=("states",))
def commit_recurrence(
    states: Tensor,
    drafts: Tensor,
    paths: Tensor,
    spans: Tensor,
    slots: Tensor,
    page_size: int,
    rates: Tensor | None,
    heads: int,
    key_heads: int,
    value_width: int,
    decay_width: int,
    has_beta: bool,
) -> None:
    """Advances each sequence's state along its accepted drafts, with the arithmetic of `cached_recurrence`."""
    rule = _Rule(rates, heads, key_heads, states.shape[2], value_width, decay_width, heads * has_beta)
    _replay(rule.advance_tiles, states, drafts, paths, spans, slots, page_size)
