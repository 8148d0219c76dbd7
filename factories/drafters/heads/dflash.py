"""The DFlash head, which fills in a block of masked tokens in one pass."""

from torch import Tensor, nn

from autodeploy.factories.drafters.heads.config import HeadConfig
from autodeploy.factories.drafters.heads.layers import Attend, DecoderLayer, Head, attend_eagerly, norm


class DFlashDrafterForCausalLM(Head):
    def __init__(self, config: HeadConfig) -> None:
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
