"""The config's fields for attention and RoPE. Each function takes the keys that it needs, and the fields so far."""

from autodeploy.factories.gguf.keys import Config, Keys

ROPE_TENSORS = "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"

_YARN = {
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
}
_DEFAULT_ROPE_BASE = 10000.0
_GEMMA_27B_LAYERS = 62
_WITH_PARTIAL_ROPE = "phi3", "qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "bamba"


def heads(keys: Keys, config: Config) -> Config:
    count = keys.take_size("attention.head_count")
    return {
        "max_position_embeddings": keys.take_size("context_length"),
        "num_attention_heads": count,
        "num_key_value_heads": config.get("num_key_value_heads") or keys.take_size("attention.head_count_kv", count),
        "head_dim": keys.take_size("attention.key_length", config["hidden_size"] // count),
        "attention_bias": keys.has("attn_output.bias"),
    }


def rope(keys: Keys, config: Config) -> Config:
    own = {"rope_type": "default", "rope_theta": keys.take("rope.freq_base", _DEFAULT_ROPE_BASE)}
    rotated = keys.take_size("rope.dimension_count", config["head_dim"])
    if config["model_type"] in _WITH_PARTIAL_ROPE:
        own["partial_rotary_factor"] = rotated / config["head_dim"]
    elif rotated != config["head_dim"]:
        raise keys.refusal(f"RoPE turns {rotated} of a head's {config['head_dim']} dimensions")
    checkpoint = keys.checkpoint
    divisors, short, long = (name in checkpoint.entries and checkpoint.read(name).tolist() for name in ROPE_TENSORS)
    kind = keys.take("rope.scaling.type", "none")
    if kind == "yarn" and not (divisors or short or long):
        truncation = {"truncate": False} if config["model_type"] == "gpt_oss" else {}  # Older files do not say.
        return {"rope_parameters": own | {"rope_type": kind} | truncation | keys.take_renamed(_YARN, "rope.scaling.")}
    length = config["max_position_embeddings"]
    short_length = keys.take_size("rope.scaling.original_context_length", length)
    if kind == "linear" and not (divisors or short or long):
        return {"rope_parameters": own | {"rope_type": kind, "factor": keys.take("rope.scaling.factor")}}
    if kind == "none" and not (divisors or short or long):
        return {"rope_parameters": own}
    if kind not in ("none", "longrope") or not ((short and long) or divisors):
        raise keys.refusal(f"its RoPE scaling {kind!r:.80} is unknown, or does not fit its tensors")
    # Llama 3's scaling is stored only as a divisor for each frequency, which is what LongRoPE takes.
    own |= {
        "rope_type": "longrope",
        "short_factor": short or divisors,
        "long_factor": long or divisors,
        "original_max_position_embeddings": short_length,
        "factor": length / short_length,
        "attention_factor": keys.take("rope.scaling.attn_factor", 1.0),
    }
    return {"rope_parameters": own, "original_max_position_embeddings": short_length}


def windows(keys: Keys, config: Config, period: int) -> Config:
    """Unless the file says otherwise, one layer in each `period` has no sliding window."""
    pattern = keys.take("attention.sliding_window_pattern", period)
    if isinstance(pattern, int):
        pattern = [not pattern or (layer + 1) % pattern for layer in range(keys.layers)]
    has_window = config.get("sliding_window")
    return {"layer_types": ["sliding_attention" if has_window and slides else "full_attention" for slides in pattern]}


def gemma(keys: Keys, config: Config) -> Config:
    local = {"rope_type": "default", "rope_theta": keys.take("rope.freq_base_swa", _DEFAULT_ROPE_BASE)}
    # No key holds the scale of attention. Like llama.cpp, we know the one model that differs by its depth.
    is_27b = keys.layers == _GEMMA_27B_LAYERS
    scalar = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    return {
        "rope_parameters": {"full_attention": config["rope_parameters"], "sliding_attention": local},
        "query_pre_attn_scalar": scalar,
    }
