"""Sequence packing: concatenates conversations into training sequences, with no padding."""

import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from autodeploy.train.data.shards import Entry

_PACK_TOKENS = 448
_MAX_POSITION_GAP = 1024
_PROMPT_WEIGHT = 0.5


class Pack(NamedTuple):
    """A packed training sequence.

    Slot t holds the auxiliary hidden states of token t, and the id and the final hidden state of token t + 1.
    """

    features: Tensor
    tokens: Tensor
    finals: Tensor
    positions: Tensor
    remaining: Tensor  # How many more slots its conversation has.
    weights: Tensor  # In the loss.

    def to(self, device: torch.device) -> "Pack":
        return Pack(*(column.to(device) for column in self))


def pack_one(entry: Entry) -> Pack:
    """One conversation, as the engine would feed it to the head."""
    tokens, features, finals = entry.read()
    slots = torch.arange(entry.length - 1)
    weights = torch.where(slots + 2 < entry.answer_start, _PROMPT_WEIGHT, 1.0)
    return Pack(features[:-1].float(), tokens[1:].long(), finals[1:].float(), slots, slots.flip(0), weights)


def pack_many(entries: Sequence[Entry], seed: int) -> Pack:
    """Packs several conversations into one sequence.

    Slots attend to earlier conversations, and positions have random gaps. So short texts teach the head long contexts.
    """
    rng = random.Random(seed)
    position = 0
    parts: list[list[Tensor]] = []
    packs = [pack_one(entry) for entry in entries]
    for entry, pack in zip(entries, packs, strict=True):
        # The prefix that it shares with the first conversation, such as a system message, would teach nothing.
        length = min(len(pack.tokens) - 1, len(packs[0].tokens)) if parts else 0
        shared = int((pack.tokens[:length] == packs[0].tokens[:length]).cumprod(0).sum())
        cut = rng.randrange(shared + 1, max(entry.answer_start, shared + 1) + 1)
        gap = rng.randrange(_MAX_POSITION_GAP) * rng.randrange(2)
        positions = position + pack.positions + gap * (pack.positions >= cut)
        parts.append([column[shared:] for column in pack._replace(positions=positions)])
        position = int(positions[-1]) + 1 + rng.randrange(_MAX_POSITION_GAP) * rng.randrange(2)
    return Pack(*map(torch.cat, zip(*parts, strict=True)))


def pack_groups(entries: Sequence[Entry], seed: int) -> Iterator[tuple[list[Entry], int]]:
    """The conversations and the seed of each pack, epoch after epoch."""
    rng = random.Random(seed)
    while True:
        group: list[Entry] = []
        for entry in rng.sample(entries, len(entries)):
            group.append(entry)
            if sum(member.length for member in group) >= _PACK_TOKENS:
                yield group, rng.getrandbits(32)
                group = []
        if group:
            yield group, rng.getrandbits(32)
