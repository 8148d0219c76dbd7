"""The P-EAGLE head: EAGLE-3's layers, trained to draft from mask slots that follow the last real one.

One pass reruns the accepted tokens on the target's hidden states, as EAGLE's first does, and goes on through a mask
slot for each further level. The masks' KV cache entries lie beyond the real ones, where the next pass overwrites them.
In a tree, all nodes of a level are offered the same children.
"""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn

from autodeploy.core.interfaces import RunPart
from autodeploy.core.speculative import SpeculativeConfig
from autodeploy.core.step import Accepted, DraftPass, Proposal
from autodeploy.core.step_inputs import StepInputs
from autodeploy.factories.drafters.heads.detect import Clues
from autodeploy.factories.drafters.heads.drafter import HeadDrafter
from autodeploy.factories.drafters.heads.fields import Fields, Shapes
from autodeploy.factories.drafters.kinds import register
from autodeploy.factories.drafters.loading import Setting
from autodeploy.factories.drafters.methods.eagle import EAGLE3, Eagle3DrafterForCausalLM, EagleConfig
from autodeploy.factories.target.tracing import Wrapper, one_index
from autodeploy.kernels import ops


class PEagleDecodingConfig(SpeculativeConfig):
    """Speculation with a P-EAGLE head, which drafts every level in one pass."""

    method = "peagle"


@dataclasses.dataclass(frozen=True, kw_only=True)
class PEagleConfig(EagleConfig):
    mask_token_id: int
    mask_hidden_ndim: int


def _is_peagle(clues: Clues) -> bool:
    if EAGLE3.recognises(clues) and (Fields(clues.config).flag("parallel_drafting") or "mask_hidden" in clues.shapes):
        return True
    return clues.is_labelled("peagle")


def _read_options(fields: Fields, shapes: Shapes, shared: dict[str, Any]) -> dict[str, Any]:
    options = EAGLE3.read_options(fields, shapes, shared)
    last = fields.integer("vocab_size") - 1
    stated = {fields.integer(name, None, low=0, high=last) for name in ("mask_token_id", "ptd_token_id")} - {None}
    if not stated:
        raise ValueError("it is a P-EAGLE head, but its config has neither mask_token_id nor ptd_token_id")
    if len(stated) > 1:
        raise ValueError(f"mask_token_id and ptd_token_id in its config name different tokens: {sorted(stated)}")
    return options | {"mask_token_id": stated.pop(), "mask_hidden_ndim": len(shapes.get("mask_hidden", ())) or 3}


class PEagleDrafterForCausalLM(Eagle3DrafterForCausalLM):
    config: PEagleConfig

    def __init__(self, config: PEagleConfig) -> None:
        super().__init__(config)
        width = config.num_features * config.target_hidden_size
        self.model.mask_hidden = nn.Parameter(torch.zeros(*[1] * (config.mask_hidden_ndim - 1), width))

    def fill_masks(self, input_ids: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        """Gives each slot whose id is -1 the mask token, and `mask_hidden` in place of the target's features."""
        is_mask = input_ids < 0
        features = torch.where(is_mask[..., None], self.model.mask_hidden.flatten(), features)
        return input_ids.masked_fill(is_mask, self.config.mask_token_id), features


class _MaskedSlot(Wrapper):
    def forward(self, tokens: Tensor, positions: Tensor, features: Tensor) -> dict[str, Tensor]:
        tokens, features = self.model.fill_masks(tokens, features)
        hidden = self.model.project(features)
        output = self.model(tokens[None], positions[None], hidden_states=hidden[None], attend=ops.traced_attention)
        return {"logits": output.logits[0]}


class PEagle(HeadDrafter):
    token_shift = 1

    def __init__(self, setting: Setting) -> None:
        head = setting.head
        super().__init__(setting)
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


register(
    dataclasses.replace(
        EAGLE3,
        config=PEagleDecodingConfig,
        name="a P-EAGLE head",
        load=PEagle,
        is_parallel=True,
        recognises=_is_peagle,
        precedence=20,
        architecture=PEagleConfig,
        read_options=_read_options,
        module=PEagleDrafterForCausalLM,
        flags=(*EAGLE3.flags, "parallel_drafting"),
        may_borrow_embedding=False,  # It trains its embedding, the mask token's above all.
    )
)
