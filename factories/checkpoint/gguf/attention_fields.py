"""The config's fields for attention and RoPE. Each function takes the keys that it needs, and the fields so far."""

import math

from autodeploy.factories.checkpoint.gguf.checkpoint import ROPE_TENSORS
from autodeploy.factories.checkpoint.gguf.keys import Config, Keys

_YARN = {
    "original_context_length": "original_max_position_embeddings",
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


def _yarn(keys: Keys, config: Config) -> Config:
    """The converter has one key for a config's `attention_factor`, which replaces YaRN's scale of attention, and for
    its `attn_factor`, which transformers passes over. The second is meant to cancel that scale, or else comes with an
    `extrapolation_factor`."""
    factor = keys.take("rope.scaling.factor")
    if not isinstance(factor, int | float) or not factor > 0:
        raise keys.refusal(f"rope.scaling.factor is {factor!r:.80}, not a positive number")
    usual = 1 + 0.1 * math.log(max(factor, 1))
    stated = keys.take("rope.scaling.yarn_attn_factor", usual)
    is_known = isinstance(stated, int | float) and any(
        math.isclose(stated, known, rel_tol=1e-5) for known in (usual, 1 / usual)
    )
    if not (is_known or "rope.scaling.yarn_ext_factor" in keys.left):
        raise keys.refusal(
            f"rope.scaling.yarn_attn_factor={stated!r:.40} may have been attention_factor, which transformers applies, "
            "or attn_factor, which it does not"
        )
    truncation = {"truncate": False} if config["model_type"] == "gpt_oss" else {}  # Older files do not say.
    return {"rope_type": "yarn", "factor": factor} | truncation | keys.take_renamed(_YARN, "rope.scaling.")


def rope(keys: Keys, config: Config, default_base: float | None = _DEFAULT_ROPE_BASE) -> Config:
    rope = {"rope_type": "default", "rope_theta": keys.take("rope.freq_base", default_base)}
    rotated = keys.take_size("rope.dimension_count", config["head_dim"])
    if config["model_type"] in _WITH_PARTIAL_ROPE:
        rope["partial_rotary_factor"] = rotated / config["head_dim"]
    elif rotated != config["head_dim"]:
        raise keys.refusal(f"RoPE turns {rotated} of a head's {config['head_dim']} dimensions")
    checkpoint = keys.checkpoint
    divisors, short, long = (name in checkpoint.entries and checkpoint.read(name).tolist() for name in ROPE_TENSORS)
    kind = keys.take("rope.scaling.type", "none")
    if kind == "yarn" and not (divisors or short or long):
        return {"rope_parameters": rope | _yarn(keys, config)}
    length = config["max_position_embeddings"]
    short_length = keys.take_size("rope.scaling.original_context_length", length)
    if kind == "linear" and not (divisors or short or long):
        return {"rope_parameters": rope | {"rope_type": kind, "factor": keys.take("rope.scaling.factor")}}
    if kind == "none" and not (divisors or short or long):
        return {"rope_parameters": rope}
    has_one_kind = not (short or long) if divisors else short and long
    if kind not in ("none", "longrope") or not has_one_kind:
        raise keys.refusal(f"its RoPE scaling {kind!r:.80} is unknown, or does not fit its tensors")
    # Llama 3's scaling is stored only as a divisor for each frequency, which is what LongRoPE takes.
    rope |= {
        "rope_type": "longrope",
        "short_factor": short or divisors,
        "long_factor": long or divisors,
        "original_max_position_embeddings": short_length,
        "factor": length / short_length,
        "attention_factor": keys.take("rope.scaling.attn_factor", 1.0),
    }
    return {"rope_parameters": rope, "original_max_position_embeddings": short_length}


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
