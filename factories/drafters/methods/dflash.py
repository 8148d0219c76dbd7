"""The DFlash head, which fills in a block of masked tokens in one pass.

The pass first caches keys and values for the target's newly kept hidden states. The block's own entries lie beyond
those, where the next pass overwrites them. In a tree, all nodes of a level are offered the same children.
"""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn

from autodeploy.core.interfaces import RunPart
from autodeploy.core.speculative import SpeculativeConfig
from autodeploy.core.step import Accepted, DraftPass, Proposal
from autodeploy.core.step_inputs import StepInputs
from autodeploy.factories.drafters.base import Start
from autodeploy.factories.drafters.heads.config import HeadConfig
from autodeploy.factories.drafters.heads.detect import Clues
from autodeploy.factories.drafters.heads.drafter import HeadDrafter
from autodeploy.factories.drafters.heads.fields import Fields, Shapes
from autodeploy.factories.drafters.heads.layers import Attend, DecoderLayer, Head, attend_eagerly, norm
from autodeploy.factories.drafters.kinds import HeadKind, register
from autodeploy.factories.drafters.loading import Setting
from autodeploy.factories.target.tracing import Wrapper, one_index
from autodeploy.kernels import ops


class DFlashDecodingConfig(SpeculativeConfig):
    """Speculation with a DFlash head, which drafts a block of tokens in one pass."""

    method = "dflash"


@dataclasses.dataclass(frozen=True, kw_only=True)
class DFlashConfig(HeadConfig):
    block_size: int
    mask_token_id: int
    sample_from_anchor: bool

    @property
    def first_draft(self) -> int:
        """A slot predicts its own position, so the root's is of no use, unless it was trained to predict the next."""
        return 0 if self.sample_from_anchor else 1


def _is_dflash(clues: Clues) -> bool:
    return "dflash_config" in clues.config or clues.is_labelled("dflash") or "hidden_norm.weight" in clues.shapes


def _read_options(fields: Fields, shapes: Shapes, shared: dict[str, Any]) -> dict[str, Any]:
    sliding_is_causal = not fields.flag("sliding_window_non_causal")
    stated = fields.flag("causal", fields.flag("is_causal", None))
    causal = [bool(window) and sliding_is_causal if stated is None else stated for window in shared["windows"]]
    return {
        "block_size": fields.integer("block_size", low=2, high=1024),
        "mask_token_id": fields.integer("mask_token_id", low=0, high=shared["vocab_size"] - 1),
        "sample_from_anchor": fields.flag("sample_from_anchor"),
        "causal": tuple(causal),
        "qk_norm": True,
        "fc_bias": fields.flag("bias"),
    }


class DFlashDrafterForCausalLM(Head):
    config: DFlashConfig

    def __init__(self, config: DFlashConfig) -> None:
        super().__init__(config)
        width = config.num_features * config.target_hidden_size
        self.model.fc = nn.Linear(width, config.hidden_size, bias=config.fc_bias)
        self.model.hidden_norm = norm(config)
        self.model.layers = nn.ModuleList(DecoderLayer(config, layer) for layer in range(config.num_hidden_layers))

    def forward(
        self,
        input_ids: Tensor,
        position_ids: Tensor,
        features: Tensor,
        context_position_ids: Tensor,
        attend: Attend = attend_eagerly,
    ) -> Tensor:
        """The logits at each position of the block `input_ids`, which follows the target's hidden states `features`."""
        return self.lm_head(self.block_states(input_ids, position_ids, features, context_position_ids, attend))

    def block_states(
        self,
        input_ids: Tensor,
        position_ids: Tensor,
        features: Tensor,
        context_position_ids: Tensor,
        attend: Attend = attend_eagerly,
    ) -> Tensor:
        """The block's hidden states after the final norm."""
        context = self.model.hidden_norm(self.model.fc(features)), self.rotary(context_position_ids)
        hidden_states = self.model.embed_tokens(input_ids)
        angles = self.rotary(position_ids)
        for layer in self.model.layers:
            hidden_states = layer(hidden_states, hidden_states, angles, attend, context)
        return self.norm(hidden_states)

    def predict_answer(self, tokens: Tensor, prompt_length: int, features: Tensor) -> Tensor:
        """Blocks lie end to end, so that each token is drafted once."""
        size, first_draft = self.config.block_size, self.config.first_draft
        logits = []
        for root in range(prompt_length, len(tokens) - 1, size - first_draft):
            block = torch.full((1, size), self.config.mask_token_id)
            block[0, 0] = tokens[root]
            positions = torch.arange(root + size)[None]
            [states] = self.block_states(block, positions[:, root:], features[None, :root], positions[:, :root])
            before = tokens[root:-1][: size - first_draft]  # The token before each draft.
            logits.append(self._draft_logits(states[: first_draft + len(before)], before))
        return torch.cat(logits)

    def _draft_logits(self, states: Tensor, before: Tensor) -> Tensor:
        return self.lm_head(states[-len(before) :])


class _Block(Wrapper):
    def forward(self, tokens: Tensor, positions: Tensor, context: Tensor, context_positions: Tensor) -> dict[str, Any]:
        inputs = (rows[None] for rows in (tokens, positions, context, context_positions))
        return {"logits": self.model(*inputs, attend=ops.traced_attention)[0]}


class DFlash(HeadDrafter):
    def __init__(self, setting: Setting) -> None:
        head = setting.head
        self._size, self._mask_token = head.config.block_size, head.config.mask_token_id
        if self._mask_token >= head.config.vocab_size:
            raise ValueError(f"the mask token of {head.name}, {self._mask_token}, is outside the target's vocabulary")
        self._first_draft = head.config.first_draft
        super().__init__(setting, deepest=self._size - self._first_draft)
        self.facts |= {"block_size": self._size, "mask_token_id": self._mask_token, "first_draft": self._first_draft}
        self.spare_nodes = max(self.spare_nodes, self._size)
        self.num_lookahead_slots = self._size
        self._one_slot = one_index(), one_index(), self._one_feature_row, one_index()
        self.parts = {"draft": head.part(_Block, *self._one_slot)}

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


DFLASH = register(
    HeadKind(
        config=DFlashDecodingConfig,
        name="a DFlash head",
        load=DFlash,
        is_parallel=True,
        recognises=_is_dflash,
        precedence=30,
        architecture=DFlashConfig,
        read_options=_read_options,
        module=DFlashDrafterForCausalLM,
        flags=("sample_from_anchor", "sliding_window_non_causal", "use_aux_hidden_state", "parallel_drafting"),
        sorts_layers=False,
    )
)
