"""Fits the config at `hf_config_path` to a GGUF file, and refuses one that says otherwise than the file's metadata."""

import math
import re
from collections.abc import Collection, Iterator
from typing import Any

from autodeploy.base.errors import CheckpointError
from autodeploy.factories.checkpoint.gguf.architectures import Architecture, architecture_of
from autodeploy.factories.checkpoint.gguf.checkpoint import EMBEDDING, OUTPUT, ROPE_TENSORS, GgufCheckpoint
from autodeploy.factories.checkpoint.gguf.keys import Config, architecture_keys
from autodeploy.factories.checkpoint.gguf.metadata import unknown_keys_error

# What converters copy from a config.json, beside an architecture's own keys. The config says each of these again.
_COPIED = re.compile(
    r"""
    (leading_dense_)?block_count | nextn_predict_layers | full_attention_interval | use_parallel_residual
    | vocab_size | (context|embedding|feed_forward)_length | (attn|final)_logit_softcapping | pooling_type
    | attention\.(head_count(_kv)? | (key|value)_length(_mla)? | layer_norm(_rms)?_epsilon | recurrent_layers)
    | attention\.sliding_window(_pattern)? | ssm\.inner_size | norm_top_k_prob
    | attention\.scale | (embedding|residual|logit)_scale
    | expert_((used_)?count | (shared_)?feed_forward_length | weights_scale)
    | rope\.(dimension_(count|sections) | (global\.|local\.)?freq_base(_swa)? | scale_linear)
    | rope\.scaling\.(type | (attn_|extrapolation_)?factor | original_context_length | finetuned)
    | rope\.scaling\.((yarn_)?beta_(fast|slow) | yarn_(attn_factor|ext_factor|log_multiplier|truncate))
    """,
    re.VERBOSE,
)
# The config's field for the keys whose values no tensor's shape shows.
_UNSEEN_IN_SHAPES = {
    "attention.head_count": "num_attention_heads",
    "attention.sliding_window": "sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_used_count": "num_experts_per_tok",
    "expert_weights_scale": "routed_scaling_factor",
}
_ROPE_FIELDS = {"rope_parameters", "rope_scaling", "rope_theta"}
_ABSENT = "absent"

_Comparison = tuple[str, Any, str, Any]  # A key and its value, then a field and its value.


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


def _scalars(keys: Config, architecture: Architecture, config: Any) -> Iterator[_Comparison]:
    fields = {key: architecture.sizes.get(key, field) for key, field in _UNSEEN_IN_SHAPES.items()}
    fields |= dict([architecture.epsilon, *architecture.fields.items()])
    if keys.get("attention.sliding_window") == keys.get("context_length"):  # So converters have spelt "no window".
        del fields["attention.sliding_window"]
    for key, field in fields.items():
        # A config that sets a field to null is right against the default that a converter put in its place.
        if keys.get(key) and (value := getattr(config, field, _ABSENT)) is not None:
            yield key, keys[key], field, value


def _rope(keys: Config, tensors: Collection[str], config: Any) -> Iterator[_Comparison]:
    rope = getattr(config, "rope_parameters", None) or {}
    rope = rope.get("full_attention", rope)
    fields = {"rope.freq_base": "rope_theta", "rope.global.freq_base": "rope_theta", "rope.scale_linear": "factor"}
    if keys.get("rope.scaling.type") != "none" and keys.get("rope.scaling.factor", 1) != 1:
        fields |= {"rope.scaling.type": "rope_type", "rope.scaling.factor": "factor"}
    for key, field in fields.items():
        if keys.get(key, 1) != 1:
            yield key, keys[key], f"rope_parameters.{field}", rope.get(field, _ABSENT)
    if rope.get("rope_type", "default") == "default":
        for name in filter(tensors.__contains__, ROPE_TENSORS):
            yield name, "a table of RoPE factors", "rope_parameters.rope_type", "default"


def _agree(stated: Any, value: Any) -> bool:
    if isinstance(stated, float) and isinstance(value, int | float):
        return math.isclose(stated, value, rel_tol=1e-6)  # The file has float32.
    return bool(stated == value)


def check_config(config: Any, checkpoint: GgufCheckpoint, name: str, overridden: Collection[str]) -> None:
    """`config` is transformers', without overrides. The user has settled the `overridden` fields."""
    architecture = architecture_of(checkpoint.metadata, name)
    keys = architecture.consequential(architecture_keys(checkpoint.metadata))
    known = {*architecture.sizes, *architecture.fields}
    if unknown := {key: value for key, value in keys.items() if key not in known and not _COPIED.fullmatch(key)}:
        prefix = checkpoint.metadata["general.architecture"]
        raise unknown_keys_error(name, {f"{prefix}.{key}": value for key, value in unknown.items()})
    comparisons = list(_scalars(keys, architecture, config))
    if _ROPE_FIELDS.isdisjoint(overridden):
        comparisons += _rope(keys, checkpoint.entries, config)
    for key, stated, field, value in comparisons:
        if field not in overridden and not _agree(stated, value):
            raise CheckpointError(
                f"In {name}, {key} is {stated!s:.80}, but at hf_config_path, {field} is {value!s:.80}. Give the "
                f"config that the file was made from, or say which holds by setting {field.partition('.')[0]} in "
                "hf_overrides"
            )
