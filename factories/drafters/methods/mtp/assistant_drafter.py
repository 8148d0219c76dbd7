"""A Gemma 4 assistant, which attends to the target's KV cache. It has none of its own, so it never catches up.

Every node sees the committed entries from one position, and no other draft.
"""

from typing import Any

from autodeploy.core.interfaces import FINAL_NORM, RunPart
from autodeploy.core.step import Accepted, DraftPass, Proposal
from autodeploy.core.step_inputs import StepInputs
from autodeploy.factories.drafters.base import TreeDrafter, Vocabulary
from autodeploy.factories.drafters.loading import Setting
from autodeploy.factories.drafters.methods.mtp.assistant import AssistantHead
from autodeploy.kernels import ops


class Assistant(TreeDrafter):
    aux_hidden_layers = (FINAL_NORM,)

    def __init__(self, setting: Setting) -> None:
        target = setting.target
        if setting.engine.world_size > 1:
            raise ValueError(
                f"{setting.files.name} reads all of the target's KV cache, of which each rank holds only a share: "
                "it needs world_size=1"
            )
        head = AssistantHead(setting.files, target)
        super().__init__(setting, Vocabulary(target.vocab_size, target.vocab_size), target.max_positions)
        self.parts = {"draft": head}
        self.borrowed = head.borrowed
        self.weight_bytes = head.weight_bytes(self.weight_format)

    def propose(self, step: StepInputs, accepted: Accepted, hidden_states: Any, run: RunPart) -> Proposal:
        results = {"hidden": hidden_states}

        def predict(rows: DraftPass, _: Any) -> Any:
            sources, tokens = (ops.gather_rows(column, rows.logit_rows) for column in (rows.sources, rows.tokens))
            spans, requests, positions = ops.pin_drafts(rows.spans, rows.logit_rows)
            hidden = ops.gather_rows(results["hidden"], sources)
            results.update(
                run("draft", tokens=tokens, positions=positions, hidden=hidden, spans=spans, requests=requests)
            )
            return results["logits"]

        return self._grow(self._begin(step, accepted, shift=True), predict)
