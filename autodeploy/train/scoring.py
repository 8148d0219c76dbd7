"""The acceptance rate on held-out conversations, counted as the engine would count it."""

from collections.abc import Sequence

import torch

from autodeploy.train.data.packing import pack_one
from autodeploy.train.data.shards import Entry
from autodeploy.train.student import Student
from autodeploy.train.unroll import unroll


class Scorer:
    """Replays greedy speculation with a chain over each answer.

    Drafts start only where a step of the engine would: after a rejection, which is harder than an average position.
    """

    def __init__(self, student: Student, entries: Sequence[Entry], depth: int) -> None:
        self._student = student
        self._entries = entries
        self._depth = depth
        self._expected = [student.greedy_tokens(pack_one(entry).finals.to(student.device)) for entry in entries]

    @torch.no_grad()
    def counts(self) -> torch.Tensor:
        """`[2, depth]`: the chains that reached each position, and those that were accepted that far."""
        counts = torch.zeros(2, self._depth, dtype=torch.int64)
        for entry, expected in zip(self._entries, self._expected, strict=True):
            matches = expected.new_zeros(len(expected), self._depth)
            pack = pack_one(entry).to(expected.device)
            for level, step in enumerate(unroll(self._student.head, pack, self._depth)):
                drafts = self._student.token_ids[step.logits.argmax(1)]
                matches[step.slots - level, level] = (drafts == expected[step.slots]).long()
            accepted_lengths = matches.cumprod(1).sum(1).tolist()
            slot = min(entry.answer_start, len(expected)) - 1
            while slot < len(accepted_lengths):
                counts[0, : len(accepted_lengths) - slot] += 1
                counts[1, : accepted_lengths[slot]] += 1
                slot += accepted_lengths[slot] + 1
        return counts
