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
from autodeploy.factories.drafters.loading import Setting, loads
from autodeploy.factories.tracing import Wrapper, one_index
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


@loads("dspark")
class DSpark(DFlash):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        head, config = self._head, self._head.config
        self._is_recurrent = config.markov_head_type == "rnn"
        # A dynamic tree of a given size is EAGLE-2's, whose nodes score their own log-probabilities.
        self._uses_confidence = config.enable_confidence_head and setting.config.is_automatic
        if not (config.markov_rank or config.enable_confidence_head):
            return
        self.parts["draft"] = head.part(_BlockWithStates, *self.parts["draft"].example)
        slot = one_index(), torch.zeros(1, config.hidden_size)
        if self._is_recurrent:
            self.parts["draft_markov"] = head.part(_RecurrentMarkov, *slot, torch.zeros(1, config.markov_rank))
        else:
            self.parts["draft_markov"] = head.part(_Markov, *slot)

    def propose(self, step: StepInputs, accepted: Accepted, hidden_states: Any, run: RunPart) -> Proposal:
        config = self._head.config
        if not (config.markov_rank or self._uses_confidence):
            return super().propose(step, accepted, hidden_states, run)
        start = self._begin(step, accepted, shift=True)
        block = self._run_block(start, hidden_states, run, first_slot=0)
        # Blocks of one slot: a row for each request that drafts, which holds its root.
        layout = config.markov_vocab_size, self._mask_token, 1, 0
        roots = DraftPass(*ops.begin_block(start.roots, start.depths, start.catch_up.spans, *layout))
        # For each row of the latest level: its slot's row in `block`, and what the Markov head gave.
        slots = ops.mul(ops.as_floats(roots.logit_rows), torch.tensor([float(self._size)]))
        latest: dict[str, Any] = {}

        def run_markov(tokens: Any, state: Any) -> None:
            hidden = ops.gather_rows(block["hidden"], ops.as_ids(slots))
            latest.update(run("draft_markov", tokens=tokens, hidden=hidden, state=state))

        def run_on_roots() -> None:
            nonlocal slots
            state = None
            if self._is_recurrent:
                state = ops.mul(_repeated(slots, config.markov_rank), torch.zeros(config.markov_rank))
            if self._first_draft:
                if self._is_recurrent:  # In training, its state passes through the slot that drafts nothing.
                    run_markov(roots.tokens, state)
                    state = latest["state"]
                slots = ops.add(slots, torch.ones(1))
            run_markov(roots.tokens, state)

        def predict(rows: DraftPass, _: Any) -> Any:
            nonlocal slots
            if rows is start.catch_up:
                run_on_roots()
            else:
                slots = ops.add(ops.gather_rows(slots, rows.sources), torch.ones(1))
                run_markov(rows.tokens, ops.gather_rows(latest["state"], rows.sources) if self._is_recurrent else None)
            logits = ops.gather_rows(block["logits"], ops.as_ids(slots))
            return ops.add(self._drafted(logits), self._drafted(latest["bias"])) if config.markov_rank else logits

        def rescore(logprobs: Any) -> Any:
            return _with_confidence(logprobs, latest["confidence"], self._num_ranked)

        return self._grow(start, predict, rescore=rescore if self._uses_confidence else None)
