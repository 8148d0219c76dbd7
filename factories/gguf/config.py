"""Makes a transformers config from a GGUF file's metadata, or refuses if any key that may matter is left over."""

from typing import Any

from autodeploy.core.errors import UnsupportedModelError
from autodeploy.factories.gguf.architectures import Architecture, architecture_of
from autodeploy.factories.gguf.checkpoint import GgufCheckpoint

EMBEDDING = "token_embd.weight"
OUTPUT = "output.weight"
ROPE_TENSORS = "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"

_SIZES = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
}
_YARN = {
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
}
# Keys that change nothing when they have these values.
_NEUTRAL = {
    "attention.causal": True,
    "expert_count": 0,
    "expert_used_count": 0,
    "expert_group_count": 1,
    "expert_group_used_count": 1,
    "expert_shared_feed_forward_length": 0,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
    "rope.scaling.finetuned": True,
}
_DEFAULT_ROPE_BASE = 10000.0
_GEMMA_27B_LAYERS = 62


class _Keys:
    """An architecture's metadata, without its prefix. Each key is taken once, so what is left was never read."""

    def __init__(self, checkpoint: GgufCheckpoint, name: str) -> None:
        prefix = f"{checkpoint.metadata['general.architecture']}."
        self.left = {key.removeprefix(prefix): v for key, v in checkpoint.metadata.items() if key.startswith(prefix)}
        self._name = name

    def refusal(self, problem: str) -> UnsupportedModelError:
        return UnsupportedModelError(
            f"The config of {self._name} cannot be made from its metadata: {problem}. "
            "Pass hf_config_path=, the Hub id or the folder of the original model"
        )

    def take(self, key: str, default: Any = None) -> Any:
        if key not in self.left and default is None:
            raise self.refusal(f"it has no {key}")
        return self.left.pop(key, default)

    def take_size(self, key: str, default: int | None = None) -> int:
        if not isinstance(size := self.take(key, default), int) or size < 1:
            raise self.refusal(f"{key} is {size!r:.80}, not one positive integer")
        return size

    def take_renamed(self, names: dict[str, str] | Any, prefix: str = "") -> dict[str, Any]:
        return {field: self.left.pop(prefix + key) for key, field in names.items() if prefix + key in self.left}


def _rope(keys: _Keys, checkpoint: GgufCheckpoint, config: dict[str, Any]) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": keys.take("rope.freq_base", _DEFAULT_ROPE_BASE)}
    if (rotated := keys.take_size("rope.dimension_count", config["head_dim"])) != config["head_dim"]:
        if config["model_type"] != "phi3":
            raise keys.refusal(f"RoPE turns {rotated} of a head's {config['head_dim']} dimensions")
        rope["partial_rotary_factor"] = rotated / config["head_dim"]
    divisors, short, long = (name in checkpoint.entries and checkpoint.read(name).tolist() for name in ROPE_TENSORS)
    kind = keys.take("rope.scaling.type", "none")
    if kind == "yarn" and not (divisors or short or long):
        truncation = {"truncate": False} if config["model_type"] == "gpt_oss" else {}  # Older files do not say.
        return rope | {"rope_type": kind} | truncation | keys.take_renamed(_YARN, "rope.scaling.")
    length = config["max_position_embeddings"]
    short_length = keys.take_size("rope.scaling.original_context_length", length)
    if kind == "linear" and not (divisors or short or long):
        return rope | {"rope_type": kind, "factor": keys.take("rope.scaling.factor")}
    if kind == "none" and not (divisors or short or long):
        return rope
    if kind not in ("none", "longrope") or not ((short and long) or divisors):
        raise keys.refusal(f"its RoPE scaling {kind!r:.80} is unknown, or does not fit its tensors")
    # Llama 3's scaling is stored only as a divisor for each frequency, which is what LongRoPE takes.
    config["original_max_position_embeddings"] = short_length
    return rope | {
        "rope_type": "longrope",
        "short_factor": short or divisors,
        "long_factor": long or divisors,
        "original_max_position_embeddings": short_length,
        "factor": length / short_length,
        "attention_factor": keys.take("rope.scaling.attn_factor", 1.0),
    }


def _add_windows(keys: _Keys, architecture: Architecture, config: dict[str, Any]) -> None:
    layers = config["num_hidden_layers"]
    pattern = keys.take("attention.sliding_window_pattern", architecture.window_period)
    if isinstance(pattern, int):
        pattern = [not pattern or (layer + 1) % pattern for layer in range(layers)]
    has_window = config.get("sliding_window")
    config["layer_types"] = ["sliding_attention" if has_window and slides else "full_attention" for slides in pattern]


def _add_gemma_fields(keys: _Keys, config: dict[str, Any]) -> None:
    local = {"rope_type": "default", "rope_theta": keys.take("rope.freq_base_swa", _DEFAULT_ROPE_BASE)}
    config["rope_parameters"] = {"full_attention": config["rope_parameters"], "sliding_attention": local}
    # No key holds the scale of attention. Like llama.cpp, we know the one model that differs by its depth.
    is_27b = config["num_hidden_layers"] == _GEMMA_27B_LAYERS
    config["query_pre_attn_scalar"] = (
        config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    )


def config_fields(checkpoint: GgufCheckpoint, name: str) -> dict[str, Any]:
    """What the model's config.json would hold."""
    architecture = architecture_of(checkpoint.metadata, name)
    keys = _Keys(checkpoint, name)
    if not architecture.model_type or EMBEDDING not in checkpoint.entries:
        raise keys.refusal("that needs an embedding, and one of the architectures that docs/quantization.md lists")
    config: dict[str, Any] = {field: keys.take_size(key) for key, field in _SIZES.items()}
    if config["num_hidden_layers"] > len(checkpoint.entries):
        raise keys.refusal(f"block_count is {config['num_hidden_layers']}, which is more than it has tensors")
    heads = config["num_attention_heads"]
    head_dim = keys.take_size("attention.key_length", config["hidden_size"] // heads)
    config |= {
        "model_type": architecture.model_type,
        "vocab_size": checkpoint.entries[EMBEDDING].shape[0],
        "num_key_value_heads": keys.take_size("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "rms_norm_eps": keys.take("attention.layer_norm_rms_epsilon"),
        "tie_word_embeddings": OUTPUT not in checkpoint.entries,
        "attention_bias": "blk.0.attn_output.bias" in checkpoint.entries,
        "mlp_bias": "blk.0.ffn_down.bias" in checkpoint.entries,
        "dtype": "bfloat16",
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
        **architecture.implied,
        **keys.take_renamed(architecture.fields),
    }
    if "no_rope_layers" in config:
        config["no_rope_layers"] = list(map(int, config["no_rope_layers"]))
    if config.get("sliding_window") == 0:
        del config["sliding_window"]
    config["rope_parameters"] = _rope(keys, checkpoint, config)
    if architecture.window_period:
        _add_windows(keys, architecture, config)
    if architecture.model_type == "gemma3_text":
        _add_gemma_fields(keys, config)
    neutral = _NEUTRAL | {"attention.value_length": head_dim, "vocab_size": config["vocab_size"]}
    if unread := [f"{key}={value!r:.40}" for key, value in keys.left.items() if neutral.get(key) != value]:
        raise keys.refusal(f"it would leave out {', '.join(unread[:5])}")
    return config


def fit_config(fields: dict[str, Any], checkpoint: GgufCheckpoint) -> dict[str, Any]:
    """An original config.json, for what the file holds: the text model, with the file's embeddings and formats."""
    fields = {name: value for name, value in fields.get("text_config", fields).items() if name != "quantization_config"}
    if EMBEDDING in checkpoint.entries:  # The converter may drop the rows that pad a vocabulary.
        fields["vocab_size"] = checkpoint.entries[EMBEDDING].shape[0]
    return fields | ({"tie_word_embeddings": False} if OUTPUT in checkpoint.entries else {})
