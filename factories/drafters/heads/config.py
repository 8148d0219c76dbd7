"""A draft head's architecture, normalised across checkpoint formats."""

from dataclasses import dataclass
from typing import Any

import torch

BLOCK_METHODS = "dflash", "dspark"
EAGLE3_METHODS = "eagle3", "peagle"


@dataclass(frozen=True, kw_only=True)
class HeadConfig:
    """The architecture of a draft head. Fields keep the names that transformers and the trainers give them."""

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
    qk_norm: bool
    qkv_bias: bool
    attention_bias: bool
    mlp_bias: bool
    fc_bias: bool = False
    lm_head_bias: bool = False

    aux_hidden_layers: tuple[int, ...] | None  # `None` for EAGLE-3's default, which depends on the target's depth.
    num_features: int

    # EAGLE
    use_aux_hidden_state: bool = True
    norm_before_fc: bool = False
    fc_norm: bool = False
    embedding_layernorm: bool = False
    feature_layernorm: bool = False
    use_input_layernorm_in_first_layer: bool = True
    norm_before_residual: bool = False
    next_layer_regular: bool = True
    use_last_layernorm: bool = True
    norm_output: bool = False

    # DFlash and DSpark
    block_size: int = 0
    mask_token_id: int = 0  # P-EAGLE has one too.
    sample_from_anchor: bool = False
    causal: tuple[bool, ...] = ()  # Per layer.

    # DSpark
    markov_rank: int = 0
    markov_head_type: str = "vanilla"
    markov_vocab_size: int = 0  # These two stay as stored, when borrowed weights bring a target's padding.
    markov_draft_vocab_size: int = 0
    enable_confidence_head: bool = False
    confidence_head_with_markov: bool = False
    confidence_head_bias: bool = True

    # P-EAGLE
    mask_hidden_ndim: int = 3
