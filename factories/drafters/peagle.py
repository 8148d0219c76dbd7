"""A P-EAGLE head, whose one pass predicts every level. In a tree, all nodes of a level are offered the same children.

The pass reruns the accepted tokens on the target's hidden states, as EAGLE's first does, and goes on through a mask
slot for each further level. The masks' KV cache entries lie beyond the real ones, where the next pass overwrites them.
"""

from typing import Any

from torch import Tensor

from autodeploy.core.interfaces import RunPart
from autodeploy.core.step import Accepted, DraftPass, Proposal
from autodeploy.core.step_inputs import StepInputs
from autodeploy.factories.drafters.head import HeadDrafter
from autodeploy.factories.drafters.heads.attached import AttachedHead
from autodeploy.factories.drafters.loading import Setting, loads
from autodeploy.factories.target.tracing import Wrapper, one_index
from autodeploy.kernels import ops


class _MaskedSlot(Wrapper):
    def forward(self, tokens: Tensor, positions: Tensor, features: Tensor) -> dict[str, Tensor]:
        tokens, features = self.model.fill_masks(tokens, features)
        hidden = self.model.project(features)
        output = self.model(tokens[None], positions[None], hidden_states=hidden[None], attend=ops.traced_attention)
        return {"logits": output.logits[0]}


@loads("peagle")
class PEagle(HeadDrafter):
    token_shift = 1
    is_parallel = True

    def __init__(self, setting: Setting) -> None:
        head = AttachedHead(setting.files, setting.config, setting.target, setting.tokenizer)
        super().__init__(setting, head)
        self.spare_nodes = max(self.spare_nodes, self.shape.depth)
        self.num_lookahead_slots = self.shape.depth
        self.parts = {"draft": head.part(_MaskedSlot, one_index(), one_index(), self._one_feature_row)}

    def propose(self, step: StepInputs, accepted: Accepted, hidden_states: Any, run: RunPart) -> Proposal:
        def predict(real: DraftPass, _: Any) -> Any:
            num_masks = self.shape.depth - 1
            *columns, parents = ops.append_masks(real.tokens, real.positions, real.spans, real.sources, num_masks)
            rows = DraftPass(*columns)
            features = ops.gather_rows(hidden_states, rows.sources)
            return run("draft", **rows._asdict(), features=features, parents=parents)["logits"]

        return self._grow(self._begin(step, accepted, shift=True), predict, block=self.shape.depth)
