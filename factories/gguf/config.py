"""Makes a transformers config from a GGUF file's metadata, or refuses if any key that may matter is left over."""

from autodeploy.factories.gguf.architectures import architecture_of
from autodeploy.factories.gguf.checkpoint import EMBEDDING, OUTPUT, GgufCheckpoint
from autodeploy.factories.gguf.keys import Config, Keys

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


def config_fields(checkpoint: GgufCheckpoint, name: str) -> Config:
    """What the model's config.json would hold."""
    architecture = architecture_of(checkpoint.metadata, name)
    keys = Keys(checkpoint, name)
    if not architecture.model_type or EMBEDDING not in checkpoint.entries:
        raise keys.refusal("that needs an embedding, and one of the architectures that docs/quantization.md lists")
    epsilon_key, epsilon_field = architecture.epsilon
    config: Config = {
        "model_type": architecture.model_type,
        "num_hidden_layers": keys.layers,
        "hidden_size": keys.take_size("embedding_length"),
        "vocab_size": checkpoint.entries[EMBEDDING].shape[0],
        epsilon_field: keys.take(epsilon_key),
        "tie_word_embeddings": OUTPUT not in checkpoint.entries,
        "mlp_bias": keys.has("ffn_down.bias"),
        "dtype": "bfloat16",
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
        **architecture.implied,
        **architecture.folded,
        **{field: keys.take_size(key) for key, field in architecture.sizes.items()},
        **keys.take_renamed(architecture.fields),
    }
    if "no_rope_layers" in config:
        config["no_rope_layers"] = list(map(int, config["no_rope_layers"]))
    if config.get("sliding_window") == 0:
        del config["sliding_window"]
    for derive in architecture.derived:
        config |= derive(keys, config)
    repeated = {"attention.value_length": config.get("head_dim"), "vocab_size": config["vocab_size"]}
    neutral = {**_NEUTRAL, **repeated, **architecture.neutral}
    left = {key: value for key, value in keys.left.items() if key not in architecture.unused}
    if unread := [f"{key}={value!r:.40}" for key, value in left.items() if neutral.get(key) != value]:
        raise keys.refusal(f"it would leave out {', '.join(unread[:5])}")
    return config


def fit_config(fields: Config, checkpoint: GgufCheckpoint) -> Config:
    """An original config.json, for what the file holds: the text model, with the file's embeddings and formats."""
    tying = {name: value for name, value in fields.items() if name == "tie_word_embeddings"}
    text = tying | fields.get("text_config", fields)
    fields = {name: value for name, value in text.items() if name != "quantization_config"}
    if EMBEDDING in checkpoint.entries:  # The converter may drop the rows that pad a vocabulary.
        fields["vocab_size"] = checkpoint.entries[EMBEDDING].shape[0]
    folded = dict(architecture_of(checkpoint.metadata, str(checkpoint.location)).folded)
    if OUTPUT in checkpoint.entries:
        fields["tie_word_embeddings"] = False
    elif "lm_head_multiplier" in folded:  # A tied head has the embedding's multiplier in it, and not its own.
        folded["lm_head_multiplier"] = fields.get("lm_head_multiplier", 1.0) / fields.get("embedding_multiplier", 1.0)
    return fields | folded
