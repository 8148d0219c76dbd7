"""The tiny models that the files in tests/data/quantized were made from."""

import hashlib
import zlib
from pathlib import Path

import numpy as np
import torch
import transformers

DATA = Path(__file__).parents[1] / "data" / "quantized"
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


def _model(model_type, **fields):
    """Its weights depend only on their names, and bfloat16 holds them."""
    config = transformers.AutoConfig.for_model(model_type, **_SMALL | fields)
    options = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
    model = transformers.AutoModelForCausalLM.from_config(config, **options).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        is_scale = parameter.ndim == 1 and name.endswith("weight")
        spread = 0.15 if parameter.ndim == 1 else config.hidden_size**-0.5
        values = np.random.RandomState(zlib.crc32(name.encode())).normal(is_scale, spread, parameter.shape)
        parameter.copy_(torch.from_numpy(values).bfloat16())
    return model


def gguf_original(name):
    model_type, _, fields = GGUF_MODELS[name]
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
