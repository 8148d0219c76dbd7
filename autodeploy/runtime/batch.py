"""What the scheduler decides for one step."""

import math
from collections.abc import Sequence as Items
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from autodeploy.core.step import Tree
from autodeploy.runtime.request import Sequence


class DraftPlan(NamedTuple):
    """What the drafter does for a sequence in a step. By default, nothing."""

    num_cached: int = 0  # The entries in its KV cache.
    num_backlog: int = 0  # The earlier tokens that it missed, and reads first.
    max_draft_seq_len: int = 0  # It reads the step's tokens if the sequence stays shorter than this.
    depth: int = 0
    min_score: float = -math.inf  # The least log-probability at which a draft gets children.
    is_chain: bool = False


@dataclass(slots=True)
class ScheduledSequence:
    """One sequence's rows in a step: `num_prefill` known tokens, then its tree if those reach the last token."""

    sequence: Sequence
    num_cached: int
    num_prefill: int
    tree: Tree
    masks: Items[np.ndarray] = ()  # For each node, under a grammar.
    draft_probs: torch.Tensor | None = None  # What each draft was drawn from, under rejection sampling.
    draft_plan: DraftPlan = DraftPlan()  # noqa: RUF009

    @property
    def num_rows(self) -> int:
        return self.num_prefill + len(self.tree.tokens)

    @property
    def num_slots(self) -> int:
        """The leading entries of the target's KV cache that the step reads or writes."""
        return self.num_cached + self.num_rows

    @property
    def num_logit_rows(self) -> int:
        return len(self.scored_prompt) + len(self.tree.tokens)

    @property
    def num_logprobs(self) -> int:
        """The most that one of those rows asks for."""
        params = self.sequence.params
        of_prompt = params.prompt_logprobs if self.scored_prompt else 0
        return max(of_prompt or 0, (params.logprobs or 0) if self.tree.tokens else 0)

    @property
    def scored_prompt(self) -> range:
        """The positions whose logits give the prompt's logprobs in this step."""
        wanted = self.sequence.unscored_prompt
        return range(wanted.start, min(wanted.stop, self.num_cached + self.num_prefill))


Batch = list[ScheduledSequence]
