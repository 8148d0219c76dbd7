"""A DFlash head, whose one pass predicts every level. In a tree, all nodes of a level are offered the same children.

The pass first caches keys and values for the target's newly kept hidden states. The block's own entries lie beyond
those, where the next pass overwrites them.
"""

from typing import Any

from torch import Tensor

from autodeploy.core.interfaces import RunPart
from autodeploy.core.step import Accepted, DraftPass, Proposal
from autodeploy.core.step_inputs import StepInputs
from autodeploy.factories.drafters.base import Start
from autodeploy.factories.drafters.head import HeadDrafter
from autodeploy.factories.drafters.heads.attached import AttachedHead
from autodeploy.factories.drafters.loading import Setting, loads
from autodeploy.factories.target.tracing import Wrapper, one_index
from autodeploy.kernels import ops


class _Block(Wrapper):
    def forward(self, tokens: Tensor, positions: Tensor, context: Tensor, context_positions: Tensor) -> dict[str, Any]:
        inputs = (rows[None] for rows in (tokens, positions, context, context_positions))
        return {"logits": self.model(*inputs, attend=ops.traced_attention)[0]}


@loads("dflash")
class DFlash(HeadDrafter):
    is_parallel = True

    def __init__(self, setting: Setting) -> None:
        head = AttachedHead(setting.files, setting.config, setting.target, setting.tokenizer)
        self._size, self._mask_token = head.config.block_size, head.config.mask_token_id
        if self._mask_token >= head.config.vocab_size:
            raise ValueError(f"the mask token of {head.name}, {self._mask_token}, is outside the target's vocabulary")
        # A slot predicts its own position, so the root's is of no use, unless it was trained to predict the next.
        self._first_draft = 0 if head.config.sample_from_anchor else 1
        super().__init__(setting, head, deepest=self._size - self._first_draft)
        self.facts |= {"block_size": self._size, "mask_token_id": self._mask_token, "first_draft": self._first_draft}
        self.spare_nodes = max(self.spare_nodes, self._size)
        self.num_lookahead_slots = self._size
        self.parts = {"draft": head.part(_Block, one_index(), one_index(), self._one_feature_row, one_index())}

    def propose(self, step: StepInputs, accepted: Accepted, hidden_states: Any, run: RunPart) -> Proposal:
        start = self._begin(step, accepted, shift=True)
        results = self._run_block(start, hidden_states, run, self._first_draft)
        return self._grow(start, lambda *_: results["logits"], block=self._size - self._first_draft)

    def _run_block(self, start: Start, hidden_states: Any, run: RunPart, first_slot: int) -> dict[str, Any]:
        """The results for each drafting request's slots, from `first_slot` on."""
        kept = start.catch_up
        layout = self.vocabulary.embedded, self._mask_token, self._size, first_slot
        block = DraftPass(*ops.begin_block(start.roots, start.depths, kept.spans, *layout))
        return run(
            "draft",
            **block._asdict(),
            context=ops.gather_rows(hidden_states, kept.sources),
            context_positions=kept.positions,
            context_spans=kept.spans,
        )
