"""EAGLE heads. Position t pairs the target's hidden state t with token t + 1, and predicts token t + 2."""

from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from autodeploy.factories.drafters.heads.config import HeadConfig
from autodeploy.factories.drafters.heads.layers import Attend, DecoderLayer, Head, attend_eagerly, norm


class DraftOutput(NamedTuple):
    logits: Tensor  # Over the draft vocabulary.
    last_hidden_state: Tensor  # Replaces the target's hidden state at the next position.


class _Eagle(Head):
    RULES: ClassVar[dict[str, str]] = {
        r"^model\.midlayer\.(\d+)\.": r"model.layers.\1.",
        r"^model\.(midlayer|transformer)\.": "model.layers.0.",
        r"^model\.fusion_fc\.": "model.fc.",
        r"^model\.embedding_layernorm\.": "model.enorm.",
        r"^model\.pre_lm_head_layernorm\.": "norm.",
    }

    def __init__(self, config: HeadConfig, takes_embedding: list[bool]) -> None:
        super().__init__(config)
        self.model.enorm = norm(config, config.embedding_layernorm)
        self.model.hnorm = norm(config, config.feature_layernorm)
        layers = [DecoderLayer(config, layer, takes_embedding=wide) for layer, wide in enumerate(takes_embedding)]
        self.model.layers = nn.ModuleList(layers)

    def forward(
        self,
        input_ids: Tensor,
        position_ids: Tensor | None = None,
        *,
        hidden_states: Tensor,
        attend: Attend = attend_eagerly,
    ) -> DraftOutput:
        """One forward pass without a KV cache. For EAGLE-3, `hidden_states` have already been through `project`."""
        if position_ids is None:
            position_ids = torch.arange(input_ids.shape[1], device=input_ids.device)[None]
        angles = self.rotary(position_ids)
        embedding = self.model.enorm(self.model.embed_tokens(input_ids))
        state = self._first_state(embedding, self.model.hnorm(hidden_states))
        for layer in self.model.layers:
            state = layer(state, embedding, angles, attend)
        normed = self.norm(state)
        return DraftOutput(self.lm_head(normed), normed if self.config.norm_output else state)

    def _first_state(self, embedding: Tensor, feature: Tensor) -> Tensor:
        return feature


class EagleDrafterForCausalLM(_Eagle):
    """EAGLE-1 and EAGLE-2, which differ only in their trees."""

    def __init__(self, config: HeadConfig) -> None:
        super().__init__(config, [False] * config.num_hidden_layers)
        self.model.fc = nn.Linear(2 * config.hidden_size, config.hidden_size, bias=config.fc_bias)

    def _first_state(self, embedding: Tensor, feature: Tensor) -> Tensor:
        return self.model.fc(torch.cat([embedding, feature], dim=-1))


class Eagle3DrafterForCausalLM(_Eagle):
    """EAGLE-3, which reads the hidden states of several target layers."""

    def __init__(self, config: HeadConfig) -> None:
        super().__init__(config, [True] + [not config.next_layer_regular] * (config.num_hidden_layers - 1))
        if config.next_layer_regular:  # TensorRT-LLM has its own name for a later layer's one norm.
            self._checkpoint_conversion_mapping[r"^(model\.layers\.[1-9]\d*)\.hidden_norm\."] = r"\1.input_layernorm."
        if config.use_aux_hidden_state:
            width = config.num_features * config.target_hidden_size
            count = config.num_features if config.fc_norm else 0
            self.model.fc_norm = nn.ModuleList(norm(config, width=config.target_hidden_size) for _ in range(count))
            self.model.input_norm = norm(config, config.norm_before_fc, width)
            self.model.fc = nn.Linear(width, config.hidden_size, bias=config.fc_bias)

    def project(self, features: Tensor) -> Tensor:
        """Projects the target's concatenated auxiliary hidden states to the head's `hidden_states`."""
        if not self.config.use_aux_hidden_state:
            return features
        if self.config.fc_norm:
            states = features.split(self.config.target_hidden_size, dim=-1)
            features = torch.cat(
                [fc_norm(state) for fc_norm, state in zip(self.model.fc_norm, states, strict=True)], dim=-1
            )
        return self.model.fc(self.model.input_norm(features))
