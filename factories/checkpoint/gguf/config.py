"""Makes a transformers config from a GGUF file's metadata, or refuses if any key that may matter is left over."""

from autodeploy.base.log import logger
from autodeploy.factories.checkpoint.gguf.architectures import architecture_of
from autodeploy.factories.checkpoint.gguf.checkpoint import EMBEDDING, OUTPUT, ROPE_TENSORS, GgufCheckpoint
from autodeploy.factories.checkpoint.gguf.keys import Config, Keys
from autodeploy.factories.checkpoint.gguf.metadata import listed_keys

# Converters have dropped these models' sliding windows. Each is known, with its fine-tunes, by the values of some keys,
# where `None` means that a key is absent.
_DROPPED_WINDOWS: list[tuple[Config, Config]] = [
    (  # Mistral 7B v0.1. Later ones, and Llama 3, have the same sizes with another base.
        {"llama.block_count": 32, "llama.feed_forward_length": 14336, "llama.attention.head_count_kv": 8}
        | {"llama.rope.freq_base": 10000, "llama.rope.scaling.type": None, "llama.expert_count": None},
        {"model_type": "mistral", "sliding_window": 4096},
    ),
    (  # Phi-3's 4k models, in the first files.
        {"phi3.context_length": 4096, "phi3.attention.sliding_window": None},
        {"sliding_window": 2047},
    ),
]


def config_fields(checkpoint: GgufCheckpoint, name: str) -> Config:
    """What the model's config.json would hold."""
    architecture = architecture_of(checkpoint.metadata, name)
    keys = Keys(checkpoint, name)
    if not architecture.model_type or EMBEDDING not in checkpoint.entries:
        raise keys.refusal("that needs an embedding, and one of the architectures that docs/reference/gguf.md lists")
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
    left = architecture.consequential(keys.left)
    if unread := {key: value for key, value in left.items() if repeated.get(key) != value}:
        raise keys.refusal(f"it would leave out {listed_keys(unread)}")
    if "rope_parameters" not in config and (tables := checkpoint.entries.keys() & {*ROPE_TENSORS}):
        raise keys.refusal(f"it has no RoPE, and would leave out {min(tables)}")
    for signs, dropped in _DROPPED_WINDOWS:
        if all(checkpoint.metadata.get(key) == value for key, value in signs.items()):
            message = "%s has the sizes of a model whose sliding window of %d converters drop, and gets that window."
            logger.info(message + " hf_config_path= gives it another config.", name, dropped["sliding_window"])
            config |= dropped
    return config
