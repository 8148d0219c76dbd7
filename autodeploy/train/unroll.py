"""Runs the head on its own states for several steps, as drafting does, and scores what it predicts."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from autodeploy.factories.heads.eagle import Eagle3DrafterForCausalLM
from autodeploy.train.data.packing import Pack
from autodeploy.train.student import Student

_FOLLOWED = 0.4  # The share of a step's slots that training takes on to the next.
_STATE_WEIGHT = 8.0


class Step(NamedTuple):
    """At step j, the draft that began at slot t is fed the token of slot t + j, and has that slot's label."""

    slots: Tensor  # Each row's t + j.
    logits: Tensor
    states: Tensor


class _Attention:
    """A draft sees the first step's entries up to its own slot, and its own entry from each later step."""

    def __init__(self, tokens: Tensor) -> None:
        self.starts = torch.arange(len(tokens), device=tokens.device)
        self._first: tuple[Tensor, Tensor] | None = None
        self._own: list[tuple[Tensor, Tensor]] = []

    def keep(self, rows: Tensor) -> None:
        self.starts, self._own = self.starts[rows], [(k[:, :, rows], v[:, :, rows]) for k, v in self._own]

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float, *_: object) -> Tensor:
        if self._first is None:
            self._first = k, v
            return functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale).transpose(1, 2)
        self._own.append((k, v))
        keys, values = (torch.cat(parts, dim=2) for parts in zip(self._first, *self._own, strict=True))
        earlier = torch.arange(self._first[0].shape[2], device=q.device) <= self.starts[:, None]
        itself = torch.eye(len(self.starts), dtype=torch.bool, device=q.device)
        mask = torch.cat([earlier, *[itself] * len(self._own)], dim=1)
        return functional.scaled_dot_product_attention(q, keys, values, mask, scale=scale).transpose(1, 2)


def unroll(
    head: Eagle3DrafterForCausalLM, pack: Pack, depth: int, choose: Callable[[Step, Tensor], Tensor] | None = None
) -> Iterator[Step]:
    """`choose` takes a step and the rows whose conversations go on, and returns those to follow."""
    attention, states = _Attention(pack.tokens), head.project(pack.features)
    for level in range(depth):
        slots, positions = attention.starts + level, pack.positions[attention.starts] + level
        out = head(pack.tokens[slots][None], positions[None], hidden_states=states[None], attend=attention)
        yield (step := Step(slots, out.logits[0], out.last_hidden_state[0]))
        rows = pack.later[slots].nonzero()[:, 0]
        if not len(rows) or level + 1 == depth:
            return
        rows = choose(step, rows) if choose else rows
        attention.keep(rows)
        states = step.states[rows]


def losses(student: Student, pack: Pack, depth: int) -> tuple[Tensor, float]:
    """What to minimise, and the first step's cross-entropy with the target. Both are weighted sums over slots.

    A later draft matters only if the earlier ones were right, so only the likeliest drafts are followed.
    """

    def likeliest(step: Step, rows: Tensor) -> Tensor:
        logits, columns = step.logits.detach(), student.columns[pack.tokens[step.slots[rows] + 1]]
        margins = (logits[rows, columns] - logits.amax(1)[rows]).where(columns >= 0, -torch.inf)
        # Many are right. Choosing among those by slot would favour prompts over answers, so it goes by a hash.
        margins = margins + (step.slots[rows] * 0.618).frac() * 0.5
        return rows[margins.topk(max(round(len(rows) * _FOLLOWED), 1)).indices]

    labels = student.labels(pack.finals)
    terms: list[Tensor] = []
    for slots, logits, states in unroll(student.head, pack, depth, likeliest):
        entropy = functional.cross_entropy(logits, labels[slots] if terms else labels, reduction="none")
        distance = ((student.head.norm(states) - pack.finals[slots]) / student.spread).square().mean(1)
        terms.append(torch.stack([entropy, distance]) @ pack.weights[slots])
    entropy, distance = torch.stack(terms).sum(0)
    return entropy + _STATE_WEIGHT * distance, float(terms[0][0].detach())
