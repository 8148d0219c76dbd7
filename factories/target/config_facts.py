"""What the engine needs to know from a transformers config."""

from typing import Any

import transformers

from autodeploy.base.errors import UnsupportedModelError
from autodeploy.factories.target.rotary import rope_switches, scaled_length

_LENGTH_FIELDS = "max_position_embeddings", "max_target_positions", "max_seq_len", "max_sequence_length", "seq_length"
_DEFAULT_MAX_POSITIONS = 2048
_RECURRENT_MAX_POSITIONS = 2**20  # Without attention there is no real limit.
_STATEFUL_LAYERS = {"linear_attention", "conv"}
_SPARSE_BUDGET_FIELDS = "index_topk", "indexer_budget"


def dense_length(config: Any) -> int | None:
    """How many tokens a sparse attention picks. Up to that length it picks them all."""
    return min(filter(None, (getattr(config, field, None) for field in _SPARSE_BUDGET_FIELDS)), default=None)


def _max_positions(config: Any) -> int:
    kinds = set(getattr(config, "layer_types", None) or ["full_attention"])
    default = _RECURRENT_MAX_POSITIONS if kinds <= _STATEFUL_LAYERS else _DEFAULT_MAX_POSITIONS
    lengths = (getattr(config, field, None) for field in _LENGTH_FIELDS)
    return scaled_length(config, next(filter(None, lengths), default))


def config_facts(config: Any, name: str) -> dict[str, Any]:
    """In values that JSON can hold."""
    text = config.get_text_config()
    if config.is_encoder_decoder or not getattr(text, "vocab_size", None):
        raise UnsupportedModelError(f"{name} is a {config.model_type} model, not a causal language model")
    positions = _max_positions(text)
    usable = min(positions, dense_length(text) or positions)
    has_vision = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and bool(config.sub_configs)
    return {
        "vocab_size": text.vocab_size,
        "max_positions": usable,
        "is_capped_for_sparsity": usable < positions,
        "dtype": str(config.dtype).removeprefix("torch."),
        "rope_switches": rope_switches(text),
        "has_vision": has_vision,
        "image_token": getattr(config, "image_token_id", None) if has_vision else None,
    }
