"""The multi-step unroll: runs the head on its own hidden states, as drafting does, and computes the loss."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from autodeploy.factories.drafters.methods.eagle import Eagle3DrafterForCausalLM
from autodeploy.train.data.packing import Pack
from autodeploy.train.student import Student

_KEEP_FRACTION = 0.4  # The fraction of a step's slots that go on to the next step.
_HIDDEN_STATE_LOSS_WEIGHT = 8.0


class Step(NamedTuple):
    """The head's outputs at one unroll step.

    At step j, the draft that began at slot t is fed the token of slot t + j, and has that slot's label.
    """

    slots: Tensor  # Each row's t + j.
    logits: Tensor
    states: Tensor


class _Attention:
    """One layer's attention across unroll steps.

    A draft sees the first step's keys and values up to its own slot, and its own from each later step.
    """

    def __init__(self, tokens: Tensor) -> None:
        self.starts = torch.arange(len(tokens), device=tokens.device)
        self._first: tuple[Tensor, Tensor] | None = None
        self._later: list[tuple[Tensor, Tensor]] = []

    def keep(self, rows: Tensor) -> None:
        self.starts = self.starts[rows]
        self._later = [(k[:, :, rows], v[:, :, rows]) for k, v in self._later]

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float, *_: object) -> Tensor:
        options: dict[str, Any] = {"scale": scale, "enable_gqa": q.shape[1] != k.shape[1]}
        if self._first is None:
            self._first = k, v
            return functional.scaled_dot_product_attention(q, k, v, is_causal=True, **options).transpose(1, 2)
        self._later.append((k, v))
        keys, values = (torch.cat(parts, dim=2) for parts in zip(self._first, *self._later, strict=True))
        earlier = torch.arange(self._first[0].shape[2], device=q.device) <= self.starts[:, None]
        itself = torch.eye(len(self.starts), dtype=torch.bool, device=q.device)
        mask = torch.cat([earlier, *[itself] * len(self._later)], dim=1)
        return functional.scaled_dot_product_attention(q, keys, values, mask, **options).transpose(1, 2)


def unroll(
    head: Eagle3DrafterForCausalLM, pack: Pack, depth: int, choose: Callable[[Step, Tensor], Tensor] | None = None
) -> Iterator[Step]:
    """Yields up to `depth` steps. `choose` takes a step and the rows that can continue, and returns those to keep."""
    layers = [_Attention(pack.tokens) for _ in head.model.layers]
    turns = itertools.cycle(layers)

    def attend(*args: Any) -> Tensor:
        return next(turns)(*args)

    states = head.project(pack.features)
    for level in range(depth):
        slots = layers[0].starts + level
        positions = pack.positions[layers[0].starts] + level
        out = head(pack.tokens[slots][None], positions[None], hidden_states=states[None], attend=attend)
        step = Step(slots, out.logits[0], out.last_hidden_state[0])
        yield step
        rows = pack.remaining[slots].nonzero()[:, 0]
        if not len(rows) or level + 1 == depth:
            return
        rows = choose(step, rows) if choose else rows
        for layer in layers:
            layer.keep(rows)
        states = step.states[rows]


def losses(student: Student, pack: Pack, depth: int) -> tuple[Tensor, float]:
    """The loss, and the first step's cross-entropy with the target. Both are weighted sums over slots.

    A later draft matters only if the earlier ones were accepted, so only the likeliest drafts are followed.
    """

    def likeliest(step: Step, rows: Tensor) -> Tensor:
        logits = step.logits.detach()
        columns = student.columns[pack.tokens[step.slots[rows] + 1]]
        margins = (logits[rows, columns] - logits.amax(1)[rows]).where(columns >= 0, -torch.inf)
        # Many are right. Choosing among those by slot would favour prompts over answers, so it goes by a hash.
        margins = margins + (step.slots[rows] * 0.618).frac() * 0.5
        return rows[margins.topk(max(round(len(rows) * _KEEP_FRACTION), 1)).indices]

    labels = student.labels(pack.finals)
    aims_at_finals = bool(student.aims_at_finals)
    terms: list[Tensor] = []
    for slots, logits, states in unroll(student.head, pack, depth, likeliest):
        cross_entropy = functional.cross_entropy(logits, labels[slots] if terms else labels, reduction="none")
        distance = student.distances(states, pack.finals[slots]) if aims_at_finals else torch.zeros_like(cross_entropy)
        terms.append(torch.stack([cross_entropy, distance]) @ pack.weights[slots])
    cross_entropy, distance = torch.stack(terms).sum(0)
    return cross_entropy + _HIDDEN_STATE_LOSS_WEIGHT * distance, float(terms[0][0].detach())
