"""Acceptance on held-out conversations, counted as the engine would count it."""

from collections.abc import Sequence

import torch

from autodeploy.train.data.packing import slots_of
from autodeploy.train.data.shards import Entry
from autodeploy.train.student import Student
from autodeploy.train.unroll import unroll


class Scorer:
    """Replays greedy speculation with a chain over each answer.

    Drafts start only where a step of the engine would: after a miss, which is harder than an average place.
    """

    def __init__(self, student: Student, entries: Sequence[Entry], depth: int) -> None:
        self._student, self._entries, self._depth = student, entries, depth
        self._expected = [student.greedy_tokens(slots_of(entry).finals.to(student.device)) for entry in entries]

    @torch.no_grad()
    def counts(self) -> torch.Tensor:
        """`[2, depth]`: the chains that reached each position, and those that were accepted that far."""
        counts = torch.zeros(2, self._depth, dtype=torch.int64)
        for entry, expected in zip(self._entries, self._expected, strict=True):
            right, pack = expected.new_zeros(len(expected), self._depth), slots_of(entry).to(expected.device)
            for level, step in enumerate(unroll(self._student.head, pack, self._depth)):
                drafts = self._student.token_ids[step.logits.argmax(1)]
                right[step.slots - level, level] = (drafts == expected[step.slots]).long()
            runs, slot = right.cumprod(1).sum(1).tolist(), min(entry.answer_start, len(expected)) - 1
            while slot < len(runs):
                counts[0, : len(runs) - slot] += 1
                counts[1, : runs[slot]] += 1
                slot += runs[slot] + 1
        return counts
