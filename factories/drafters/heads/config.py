"""A draft head's architecture, normalised across checkpoint formats."""

from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True, kw_only=True)
class HeadConfig:
    """What every kind of head has. Fields keep the names that transformers and the trainers give them."""

    method: str
    dtype: torch.dtype
    vocab_size: int
    draft_vocab_size: int
    has_d2t: bool
    hidden_size: int
    target_hidden_size: int
    num_target_layers: int | None
    max_position_embeddings: int
    speculative_tokens: int | None

    num_hidden_layers: int
    intermediate_size: int
    hidden_act: str
    rms_norm_eps: float
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rope_parameters: dict[str, Any]
    windows: tuple[int, ...]  # Per layer; 0 for none.
    causal: tuple[bool, ...] = ()  # Per layer. Empty if all are.
    qk_norm: bool
    qkv_bias: bool
    attention_bias: bool
    mlp_bias: bool
    fc_bias: bool = False
    lm_head_bias: bool = False
    use_input_layernorm_in_first_layer: bool = True
    norm_before_residual: bool = False
    use_last_layernorm: bool = True

    aux_hidden_layers: tuple[int, ...] | None  # `None` for its kind's default, which depends on the target's depth.
    num_features: int
    use_aux_hidden_state: bool = True

    @property
    def usable_vocab_size(self) -> int:
        """The token ids that all of its layers can take."""
        return self.vocab_size
