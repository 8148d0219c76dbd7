"""The tiny models that the files in tests/data/quantized were made from."""

import copy
import hashlib
import zlib

import numpy as np
import torch
import transformers

from tests.paths import TEST_DATA

DATA = TEST_DATA / "quantized"
TEXTS = [
    "The quick brown fox",
    "  two spaces, then 12345 and\ttabs\n\nand lines ",
    "I've seen naïve cafés, 東京 and 🦙!",
    "<s>after a control token</s> too",
    "",
]

_SMALL = {
    "vocab_size": 384,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "rms_norm_eps": 1e-3,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
_EXPERTS = {"num_experts_per_tok": 2}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_SHORT = {"original_max_position_embeddings": 32, "rope_theta": 500.0}
_LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.5], "long_factor": [2.0, 7.0]}
_GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}

# Each has its model type, the pre-tokenizer of its BPE or else None for SentencePiece, and fields that are easily lost.
GGUF_MODELS = {
    "llama3": ("llama", "llama-bpe", {"head_dim": 16, "rope_parameters": _LLAMA3 | _SHORT}),
    "llama-fused-qkv": ("llama", "smollm", {"tie_word_embeddings": True, "attention_bias": True}),
    "mistral": ("mistral", None, {"head_dim": 16, "sliding_window": None}),
    "mixtral": ("mixtral", None, _EXPERTS | {"num_local_experts": 3}),
    "qwen2": ("qwen2", "qwen2", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0} | _SHORT}),
    "qwen3": ("qwen3", "qwen2", {"head_dim": 16, "tie_word_embeddings": True}),
    "qwen3-moe": (
        "qwen3_moe",
        "qwen2",
        _EXPERTS | {"num_experts": 3, "moe_intermediate_size": 32, "norm_topk_prob": True},
    ),
    "gemma3": (
        "gemma3_text",
        None,
        {"num_hidden_layers": 6, "head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 17}
        | {"rope_parameters": _GEMMA_ROPE, "final_logit_softcapping": 5.0},
    ),
    "phi3": (
        "phi3",
        None,
        {"rope_parameters": _LONGROPE | _SHORT | {"partial_rotary_factor": 0.5}, "original_max_position_embeddings": 32}
        | {"sliding_window": 19},
    ),
    "smollm3": ("smollm3", "smaug-bpe", {"num_hidden_layers": 4}),
    "granite": (
        "granite",
        "refact",
        {"attention_multiplier": 0.2, "embedding_multiplier": 3.0, "residual_multiplier": 0.7, "logits_scaling": 2.0},
    ),
    "gpt-oss": (
        "gpt_oss",
        "gpt-4o",
        _EXPERTS
        | {"num_local_experts": 3, "head_dim": 16, "sliding_window": 17}
        | {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "truncate": False} | _SHORT},
    ),
    "gemma2": ("gemma2", None, {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 17}),
    "qwen2-moe": (
        "qwen2_moe",
        "qwen2",
        _EXPERTS | {"num_experts": 3, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 64},
    ),
}
NEED_A_CONFIG = "gemma2", "qwen2-moe"

_LINEAR, _FULL = "linear_attention", "full_attention"
# Two key heads with three value heads each, so that the converter's order of heads is not its own inverse.
_DELTA_NET = {
    "head_dim": 16,
    "layer_types": [_LINEAR, _FULL],
    "linear_conv_kernel_dim": 3,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5},
}
_NARROW_EXPERTS = _EXPERTS | {"num_experts": 3, "moe_intermediate_size": 32}
_QWEN_EXPERTS = _NARROW_EXPERTS | {"shared_expert_intermediate_size": 64}
_LFM2 = {"layer_types": ["conv", _FULL], "conv_L_cache": 4, "norm_eps": 1e-3}
_MAMBA = {"state_size": 8, "conv_kernel": 3, "layer_norm_epsilon": 1e-3}
_MAMBA_LAYERS = {"mamba_d_state": 8, "mamba_d_conv": 3}
_MAMBA2_LAYERS = _MAMBA_LAYERS | {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_n_groups": 2}
_GRANITE = (
    _MAMBA2_LAYERS | GGUF_MODELS["granite"][2] | {"layer_types": [_LINEAR, _FULL], "shared_intermediate_size": 32}
)
_NO_EXPERTS = {"num_local_experts": 0, "num_experts_per_tok": 0}
_NEMOTRON = {
    "num_hidden_layers": 3,
    "head_dim": 16,
    "mamba_num_heads": 6,
    "mamba_head_dim": 32,
    "n_groups": 2,
    "ssm_state_size": 8,
    "conv_kernel": 3,
    "layer_norm_epsilon": 1e-3,
}
# Powers of two, so that folding them into the weights rounds nothing.
_FALCON_H1 = _MAMBA2_LAYERS | {
    "num_hidden_layers": 1,
    "head_dim": 16,
    "mamba_d_ssm": 96,
    "mamba_n_heads": 6,
    "mamba_norm_before_gate": False,
    "embedding_multiplier": 4.0,
    "lm_head_multiplier": 0.5,
    "key_multiplier": 0.5,
    "attention_in_multiplier": 2.0,
    "attention_out_multiplier": 0.25,
    "ssm_in_multiplier": 0.5,
    "ssm_out_multiplier": 2.0,
    "mlp_multipliers": [2.0, 0.5],
    "ssm_multipliers": [2.0, 0.5, 4.0, 1.0, 0.25],
}

HYBRID_MODELS = {
    "qwen35": ("qwen3_5_text", "qwen35", _DELTA_NET | {"tie_word_embeddings": True}),
    "qwen35-moe-fused": ("qwen3_5_moe_text", "qwen35", _DELTA_NET | _QWEN_EXPERTS),
    "qwen3-next": ("qwen3_next", "qwen2", _DELTA_NET | _QWEN_EXPERTS),
    "lfm2": ("lfm2", "lfm2", _LFM2 | {"intermediate_size": 80, "block_multiple_of": 32}),
    "lfm2-moe": ("lfm2_moe", "lfm2", _LFM2 | _NARROW_EXPERTS | {"num_dense_layers": 1}),
    "nemotron-h": ("nemotron_h", "pixtral", _NEMOTRON | {"layers_block_type": [_LINEAR, _FULL, "mlp"]}),
    "nemotron-h-moe": (
        "nemotron_h",
        "pixtral",
        _NEMOTRON
        | _EXPERTS
        | {"layers_block_type": [_LINEAR, "moe", _FULL], "n_routed_experts": 4, "routed_scaling_factor": 2.5}
        | {"moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 64, "moe_latent_size": 32, "n_group": 2},
    ),
    "granite-hybrid": ("granitemoehybrid", "dbrx", _GRANITE | _NO_EXPERTS),
    "granite-hybrid-moe": ("granitemoehybrid", "dbrx", _GRANITE | _EXPERTS | {"num_local_experts": 3}),
    "granite-4-attention": (
        "granitemoehybrid",
        "dbrx",
        _GRANITE | _NO_EXPERTS | {"layer_types": [_FULL, _FULL], "position_embedding_type": "rope"},
    ),
    "bamba": ("bamba", "llama-bpe", _MAMBA2_LAYERS | {"attn_layer_indices": [1]}),
    "falcon-h1": ("falcon_h1", "falcon-h1", _FALCON_H1 | {"mamba_rms_norm": True}),
    "falcon-h1-tied": ("falcon_h1", "falcon-h1", _FALCON_H1 | {"tie_word_embeddings": True}),
    "mamba": ("mamba", "olmo", _MAMBA | {"time_step_rank": 3}),
    "falcon-mamba": ("falcon_mamba", "olmo", _MAMBA | {"num_hidden_layers": 1, "use_bias": True}),
    "mamba2": ("mamba2", None, _MAMBA | {"num_heads": 4, "head_dim": 16, "n_groups": 2}),
    "jamba": (
        "jamba",
        None,
        _MAMBA_LAYERS
        | _EXPERTS
        | {"num_hidden_layers": 3, "num_experts": 3, "intermediate_size": 32, "mamba_dt_rank": 3}
        | {"attn_layer_period": 3, "attn_layer_offset": 1, "expert_layer_period": 2, "expert_layer_offset": 0},
    ),
    "kimi-linear": (
        "kimi_linear",
        "gpt-4o",
        {"layer_types": [_LINEAR, _FULL], "num_key_value_heads": 4, "routed_scaling_factor": 2.5}
        | {"num_experts": 3, "num_experts_per_token": 2, "moe_intermediate_size": 32}
        | {"kv_lora_rank": 32, "qk_nope_head_dim": 32, "qk_rope_head_dim": 8, "v_head_dim": 16}
        | {"linear_num_heads": 2, "linear_head_dim": 32, "linear_conv_kernel_dim": 3},
    ),
}


def stored_tensors(model):
    """The parameters, and the buffers that a checkpoint holds."""
    buffers = {name: buffer for name, buffer in model.named_buffers() if name in model.state_dict()}
    return dict(model.named_parameters()) | buffers


def _model(model_type, **fields):
    """Its weights depend only on their names, and bfloat16 holds them."""
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(_SMALL | fields))
    options = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
    model = transformers.AutoModelForCausalLM.from_config(config, **options).eval().requires_grad_(False)
    for name, parameter in stored_tensors(model).items():
        is_scale = parameter.ndim == 1 and name.endswith("weight")
        spread = 0.15 if parameter.ndim == 1 else config.hidden_size**-0.5
        values = np.random.RandomState(zlib.crc32(name.encode())).normal(is_scale, spread, parameter.shape)
        parameter.copy_(torch.from_numpy(values).bfloat16())
    return model


def gguf_original(name):
    model_type, _, fields = (GGUF_MODELS | HYBRID_MODELS)[name]
    return _model(model_type, **fields)


def wide_llama():
    """K-quants need rows of 256."""
    return _model("llama", hidden_size=256, intermediate_size=256, num_hidden_layers=4, num_key_value_heads=1)


def safetensors_original():
    """A dense layer, then one with experts."""
    sizes = {"vocab_size": 256, "hidden_size": 64, "head_dim": 16, "moe_intermediate_size": 64, "num_experts": 3}
    return _model("qwen3_moe", **sizes, **_EXPERTS, mlp_only_layers=[0], tie_word_embeddings=True, eos_token_id=None)


def digest(values):
    """Identifies float32 values. Zero has one sign."""
    assert values.dtype == torch.float32
    return hashlib.sha256((values + 0.0).contiguous().numpy().tobytes()).hexdigest()[:16]
