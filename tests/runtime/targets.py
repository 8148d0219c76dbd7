"""Narrow targets, which the test heads fit, with each kind of KV cache beside the plain one."""

from tests.end_to_end.architectures.tiny import tiny_of
from tests.factories.drafters.heads.made import FAVOURED, favour, save_narrow_target
from tests.factories.drafters.heads.parallel import save_dspark, save_peagle
from tests.factories.drafters.methods.mtp.assistants import save_gemma
from tests.factories.drafters.methods.mtp.made import save_with_head
from tests.factories.drafters.other_tokenizer import save_with_other_tokenizer
from tests.models import save_tokenizer

DENSE = {"num_local_experts": 1, "moe_layers": [], "intermediate_size_mlp": 88, "head_dim": 16}
LATENT = {"kv_lora_rank": 24, "q_lora_rank": 24, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 12}
ROPE_SWITCH = 20
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "factor": 4.0,
    "short_factor": [1.0 + n / 8 for n in range(8)],
    "long_factor": [2.0 + n for n in range(8)],
    "original_max_position_embeddings": ROPE_SWITCH,
}
TARGETS = {
    "window": ("mistral", {"sliding_window": 6}),
    "mixed": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"] * 4},
    ),
    "chunked": ("llama4_text", {"attention_chunk_size": 10, **DENSE}),
    "latent": ("deepseek_v3", {"first_k_dense_replace": 8, "num_key_value_heads": 4, **LATENT}),
    "longrope": ("llama", {"rope_parameters": LONGROPE}),
}
_MIXED = ["linear_attention", "full_attention", "linear_attention", "linear_attention"] * 2
HYBRIDS = {
    "delta": ("qwen3_5_text", {"layer_types": _MIXED}),
    "mamba2": ("mamba2", {}),  # It has no attention.
    "jamba": ("jamba", {"num_experts": 1, "attn_layer_period": 4}),
}
KINDS = [*TARGETS, *HYBRIDS]


def save_target(folder, kind):
    if kind in HYBRIDS:
        model_type, fields = HYBRIDS[kind]
        model = tiny_of(model_type, num_hidden_layers=8, tie_word_embeddings=False, eos_token_id=None, **fields)
        model.lm_head.weight.data = favour(model.lm_head.weight.data, FAVOURED)
        model.save_pretrained(folder)
    else:
        model_type, fields = TARGETS[kind]
        save_narrow_target(folder, model_type, **fields)
    save_tokenizer(folder)
    return folder


def _mtp_of(model_type):
    def save(folder, narrow):
        save_with_head(folder, model_type)
        return folder, {"method": "mtp"}

    return save


def _with_assistant(folder, narrow):
    save_gemma(folder)
    return folder, {"model": folder / "assistant"}


def _with_other_tokenizer(folder, narrow):
    return narrow, {"model": save_with_other_tokenizer(narrow, folder), "allow_tokenizer_mismatch": True}


# Each takes an empty folder and the narrow target, and gives a target and its drafter.
METHODS = {
    "mtp-hybrid": _mtp_of("qwen3_5_text"),
    "mtp-latent": _mtp_of("deepseek_v3"),
    "assistant": _with_assistant,
    "dspark": lambda folder, narrow: (narrow, {"model": save_dspark(folder)}),
    "peagle": lambda folder, narrow: (narrow, {"model": save_peagle(folder)}),
    "other-tokenizer": _with_other_tokenizer,
}
