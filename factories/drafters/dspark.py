"""A DSpark head. One pass gives each level's logits, as in DFlash, and each node adds its own Markov bias to them.

The Markov head runs once a level, on the nodes that grow. It has no attention, and so no KV cache.
"""

from typing import Any

import torch
from torch import Tensor

from autodeploy.core.interfaces import RunPart
from autodeploy.core.step import Accepted, DraftPass, Proposal
from autodeploy.core.step_inputs import StepInputs
from autodeploy.factories.drafters.dflash import DFlash
from autodeploy.factories.drafters.heads.config import HeadConfig
from autodeploy.factories.drafters.loading import Setting, loads
from autodeploy.factories.target.tracing import Wrapper, one_index
from autodeploy.kernels import ops


class _BlockWithStates(Wrapper):
    def forward(self, tokens: Tensor, positions: Tensor, context: Tensor, context_positions: Tensor) -> dict[str, Any]:
        inputs = (rows[None] for rows in (tokens, positions, context, context_positions))
        hidden = self.model.block_states(*inputs, attend=ops.traced_attention)[0]
        return {"logits": self.model.lm_head(hidden), "hidden": hidden}


class _Markov(Wrapper):
    def forward(self, tokens: Tensor, hidden: Tensor) -> dict[str, Tensor]:
        return self.model.markov_step(tokens, hidden)


class _RecurrentMarkov(Wrapper):
    def forward(self, tokens: Tensor, hidden: Tensor, state: Tensor) -> dict[str, Tensor]:
        return self.model.markov_step(tokens, hidden, state)


def _repeated(column: Any, count: int) -> Any:
    return ops.take_columns(column, torch.zeros(count, dtype=torch.int64), 1)


def _with_confidence(logprobs: Any, confidence: Any, count: int) -> Any:
    """Scales each row's probabilities so that the best is the confidence. No other gets more than that leaves."""
    confidence = _repeated(confidence, count)
    relative = ops.binary(logprobs, _repeated(logprobs, count), "sub")
    ceilings = ops.unary(ops.mul(confidence, torch.tensor([0.0] + [-1.0] * (count - 1))), "log1p")
    return ops.binary(ops.add(relative, ops.unary(confidence, "log")), ceilings, "minimum")


class _Levels:
    """Runs the Markov head down the trees. `markov` holds its results for the nodes that grow at the latest level."""

    def __init__(self, config: HeadConfig, block: dict[str, Any], roots: DraftPass, run: RunPart) -> None:
        self.markov: dict[str, Any] = {}
        self._config = config
        self._block = block
        self._roots = roots
        self._run = run
        # Each node's row in `block`. It is a column of floats, which row ops can count with.
        self._slots = ops.mul(ops.as_floats(roots.logit_rows), torch.tensor([float(config.block_size)]))

    def of_slots(self, name: str) -> Any:
        return ops.gather_rows(self._block[name], ops.as_ids(self._slots))

    def begin(self, first_draft: int) -> None:
        state = None
        if self._config.markov_head_type == "rnn":
            rank = self._config.markov_rank
            state = ops.mul(_repeated(self._slots, rank), torch.zeros(rank))
            if first_draft:  # In training, the state passes through the slot that drafts nothing.
                self._step(self._roots.tokens, state)
                state = self.markov["state"]
        if first_draft:
            self._slots = ops.add(self._slots, torch.ones(1))
        self._step(self._roots.tokens, state)

    def descend(self, rows: DraftPass) -> None:
        self._slots = ops.add(ops.gather_rows(self._slots, rows.sources), torch.ones(1))
        self._step(rows.tokens, ops.gather_rows(self.markov["state"], rows.sources) if "state" in self.markov else None)

    def _step(self, tokens: Any, state: Any) -> None:
        self.markov = self._run("draft_markov", tokens=tokens, hidden=self.of_slots("hidden"), state=state)


@loads("dspark")
class DSpark(DFlash):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        head, config = self.head, self.head.config
        # A dynamic tree of a given size is EAGLE-2's, whose nodes score their own log-probabilities.
        self._uses_confidence = config.enable_confidence_head and setting.config.is_automatic
        if not (config.markov_rank or config.enable_confidence_head):
            return
        self.parts["draft"] = head.part(_BlockWithStates, *self.parts["draft"].example)
        slot = one_index(), torch.zeros(1, config.hidden_size)
        if config.markov_head_type == "rnn":
            self.parts["draft_markov"] = head.part(_RecurrentMarkov, *slot, torch.zeros(1, config.markov_rank))
        else:
            self.parts["draft_markov"] = head.part(_Markov, *slot)

    def propose(self, step: StepInputs, accepted: Accepted, hidden_states: Any, run: RunPart) -> Proposal:
        config = self.head.config
        if not (config.markov_rank or self._uses_confidence):
            return super().propose(step, accepted, hidden_states, run)
        start = self._begin(step, accepted, shift=True)
        block = self._run_block(start, hidden_states, run, first_slot=0)
        # Blocks of one slot: a row for each request that drafts, which holds its root.
        layout = config.markov_vocab_size, self._mask_token, 1, 0
        roots = DraftPass(*ops.begin_block(start.roots, start.depths, start.catch_up.spans, *layout))
        levels = _Levels(config, block, roots, run)

        def predict(rows: DraftPass, _: Any) -> Any:
            if rows is start.catch_up:
                levels.begin(self._first_draft)
            else:
                levels.descend(rows)
            logits = levels.of_slots("logits")
            return (
                ops.add(self._drafted(logits), self._drafted(levels.markov["bias"])) if config.markov_rank else logits
            )

        def rescore(logprobs: Any) -> Any:
            return _with_confidence(logprobs, levels.markov["confidence"], self._num_ranked)

        return self._grow(start, predict, rescore=rescore if self._uses_confidence else None)
