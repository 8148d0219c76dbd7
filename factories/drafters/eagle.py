"""An EAGLE head, which drafts one level of a tree in each pass.

Its first pass reruns the accepted tokens on the target's own hidden states, over the KV cache entries that came from
drafted ones. Each later pass goes on from the hidden states of the one before.
"""

from typing import Any

import torch
from torch import Tensor

from autodeploy.core.interfaces import RunPart
from autodeploy.core.step import Accepted, DraftPass, Proposal
from autodeploy.core.step_inputs import StepInputs
from autodeploy.factories.drafters.head import HeadDrafter
from autodeploy.factories.drafters.heads.attached import AttachedHead
from autodeploy.factories.drafters.loading import Setting, loads
from autodeploy.factories.target.tracing import Wrapper, one_index
from autodeploy.kernels import ops


class _Projection(Wrapper):
    def forward(self, features: Tensor) -> dict[str, Tensor]:
        return {"hidden": self.model.project(features)}


class _Slot(Wrapper):
    def forward(self, tokens: Tensor, positions: Tensor, hidden: Tensor) -> dict[str, Tensor]:
        logits, state = self.model(
            tokens[None], positions[None], hidden_states=hidden[None], attend=ops.traced_attention
        )
        return {"logits": logits[0], "hidden": state[0]}


@loads("eagle", "eagle3")
class Eagle(HeadDrafter):
    token_shift = 1

    def __init__(self, setting: Setting) -> None:
        head = AttachedHead(setting.files, setting.config, setting.target, setting.tokenizer)
        super().__init__(setting, head)
        self.parts = {"draft": head.part(_Slot, one_index(), one_index(), torch.zeros(1, head.config.hidden_size))}
        if head.config.use_aux_hidden_state:
            self.parts["draft_input"] = head.part(_Projection, self._one_feature_row)

    def propose(self, step: StepInputs, accepted: Accepted, hidden_states: Any, run: RunPart) -> Proposal:
        start = self._begin(step, accepted, shift=True)
        states = hidden_states

        def predict(rows: DraftPass, parents: Any) -> Any:
            nonlocal states
            hidden = ops.gather_rows(states, rows.sources)
            if rows is start.catch_up and "draft_input" in self.parts:
                hidden = run("draft_input", features=hidden)["hidden"]
            results = run("draft", **rows._asdict(), hidden=hidden, parents=parents)
            states = results["hidden"]
            return results["logits"]

        return self._grow(start, predict)
