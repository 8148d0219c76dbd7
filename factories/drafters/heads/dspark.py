"""The DSpark head: a DFlash block, a Markov head that biases each slot by the token before it, and a confidence."""

import torch
from torch import Tensor, nn

from autodeploy.factories.drafters.heads.config import HeadConfig
from autodeploy.factories.drafters.heads.dflash import DFlashDrafterForCausalLM


class MarkovHead(nn.Module):
    def __init__(self, config: HeadConfig) -> None:
        super().__init__()
        self.kind = config.markov_head_type
        rank = config.markov_rank
        self.markov_w1 = nn.Embedding.from_pretrained(torch.zeros(config.markov_vocab_size, rank))
        self.markov_w2 = nn.Linear(rank, config.markov_draft_vocab_size, bias=False)
        if self.kind == "gated":
            self.gate_proj = nn.Linear(config.hidden_size + rank, rank)
        if self.kind == "rnn":
            self.joint_proj = nn.Linear(2 * rank + config.hidden_size, 3 * rank)

    def forward(self, previous: Tensor, hidden_states: Tensor, state: Tensor | None) -> dict[str, Tensor]:
        """`previous` is the earlier token's row of `markov_w1`."""
        if self.kind == "vanilla":
            return {"bias": self.markov_w2(previous)}
        if self.kind == "gated":
            gate = self.gate_proj(torch.cat([hidden_states, previous], dim=-1)).sigmoid()
            return {"bias": self.markov_w2(gate * previous)}
        state = torch.zeros_like(previous) if state is None else state
        gate, candidate, output = self.joint_proj(torch.cat([state, previous, hidden_states], dim=-1)).chunk(3, dim=-1)
        kept = gate.sigmoid()
        return {"bias": self.markov_w2(output.tanh()), "state": kept * state + (1 - kept) * candidate.tanh()}


class DSparkDrafterForCausalLM(DFlashDrafterForCausalLM):
    """`forward` gives a block's logits without the Markov bias, which depends on what is drafted."""

    def __init__(self, config: HeadConfig) -> None:
        super().__init__(config)
        if config.markov_rank:
            self.model.markov_head = MarkovHead(config)
        if config.enable_confidence_head:
            width = config.hidden_size + (config.markov_rank if config.confidence_head_with_markov else 0)
            self.model.confidence_head = nn.ModuleDict({"proj": nn.Linear(width, 1, bias=config.confidence_head_bias)})

    def markov_step(
        self, previous_ids: Tensor, hidden_states: Tensor, state: Tensor | None = None
    ) -> dict[str, Tensor]:
        """What the head has of these, for slots with those `hidden_states` that follow the tokens `previous_ids`.

        `bias` is added to the logits, `state` is a recurrent head's for the next slot, and `confidence` is the
        probability that the slot's draft is accepted if the ones before it are.
        """
        results = {}
        features = hidden_states
        if self.config.markov_rank:
            previous = self.model.markov_head.markov_w1(previous_ids)
            results = self.model.markov_head(previous, hidden_states, state)
            if self.config.confidence_head_with_markov:
                features = torch.cat([hidden_states, previous], dim=-1)
        if self.config.enable_confidence_head:
            results["confidence"] = self.model.confidence_head.proj(features).sigmoid()
        return results
