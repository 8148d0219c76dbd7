"""Narrow targets, which the test heads fit, with each kind of KV cache beside the plain one."""

from tests.heads.made import save_narrow_target
from tests.models import save_tokenizer

DENSE = {"num_local_experts": 1, "moe_layers": [], "intermediate_size_mlp": 88, "head_dim": 16}
LATENT = {"kv_lora_rank": 24, "q_lora_rank": 24, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 12}
TARGETS = {
    "window": ("mistral", {"sliding_window": 6}),
    "mixed": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"] * 4},
    ),
    "chunked": ("llama4_text", {"attention_chunk_size": 10, **DENSE}),
    "latent": ("deepseek_v3", {"first_k_dense_replace": 8, "num_key_value_heads": 4, **LATENT}),
}


def save_target(folder, kind):
    model_type, fields = TARGETS[kind]
    save_narrow_target(folder, model_type, **fields)
    save_tokenizer(folder)
    return folder
