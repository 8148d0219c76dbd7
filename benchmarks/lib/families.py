"""The shapes of published models, as configs for engines with random weights.

A field that is left out has the model's value as its default in transformers.
"""

from pathlib import Path
from typing import Any

import transformers

from benchmarks.lib import llama_8b

_SLIDING_THEN_FULL = ["sliding_attention", "full_attention"]
_LINEAR_THEN_FULL = ["linear_attention", "full_attention"]

QWEN3_30B_A3B: dict[str, Any] = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}
QWEN3_5_0_8B: dict[str, Any] = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,  # Every fourth is attention.
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}
# With `num_hidden_layers=2`, each has one layer of each of its kinds.
TWO_LAYERS: dict[str, dict[str, Any]] = {
    "Llama-3.1-8B": llama_8b.LAYER,
    "Qwen3-30B-A3B": QWEN3_30B_A3B,
    "Qwen3.5-0.8B": QWEN3_5_0_8B | {"layer_types": _LINEAR_THEN_FULL},
    "gemma-3-4b": {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240, "sliding_window": 1024}
    | {"layer_types": _SLIDING_THEN_FULL},
    "gemma-4": {"model_type": "gemma4_text", "layer_types": _SLIDING_THEN_FULL},
    "gpt-oss-20b": {"model_type": "gpt_oss", "num_local_experts": 32, "layer_types": _SLIDING_THEN_FULL},
    "DeepSeek-V3": {"model_type": "deepseek_v3", "first_k_dense_replace": 1},
    "GLM-4.5-Air": {"model_type": "glm4_moe", "head_dim": 128, "attention_bias": True},
    "Phi-3-mini": {"model_type": "phi3"},
    "Qwen2-7B": {"model_type": "qwen2", "hidden_size": 3584, "intermediate_size": 18944, "num_attention_heads": 28}
    | {"num_key_value_heads": 4, "layer_types": ["full_attention"] * 2},
    "Qwen3-Next-80B-A3B": {"model_type": "qwen3_next", "layer_types": _LINEAR_THEN_FULL},
    "Nemotron-H-8B": {"model_type": "nemotron_h", "layers_block_type": _LINEAR_THEN_FULL},
    "LFM2-1.2B": {"model_type": "lfm2", "hidden_size": 2048, "layer_types": ["conv", "full_attention"]},
}


def save_config(folder: Path, fields: dict[str, Any]) -> Path:
    transformers.AutoConfig.for_model(**{"dtype": "bfloat16"} | fields).save_pretrained(folder)
    return folder
