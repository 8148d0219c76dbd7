"""What the engine needs to know from a transformers config."""

from typing import Any

import transformers

from autodeploy.core.errors import UnsupportedModelError
from autodeploy.factories.rotary import scaled_length, short_lengths

_LENGTH_FIELDS = "max_position_embeddings", "max_target_positions", "max_seq_len", "max_sequence_length", "seq_length"
_DEFAULT_MAX_POSITIONS = 2048


def config_facts(config: Any, name: str) -> dict[str, Any]:
    """In values that JSON can hold."""
    text = config.get_text_config()
    if config.is_encoder_decoder or not getattr(text, "vocab_size", None):
        raise UnsupportedModelError(f"{name} is a {config.model_type} model, not a causal language model")
    lengths = (getattr(text, field, None) for field in _LENGTH_FIELDS)
    has_vision = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and bool(config.sub_configs)
    return {
        "vocab_size": text.vocab_size,
        "max_positions": scaled_length(text, next(filter(None, lengths), _DEFAULT_MAX_POSITIONS)),
        "dtype": str(config.dtype).removeprefix("torch."),
        "short_lengths": short_lengths(text),
        "has_vision": has_vision,
        "image_token": getattr(config, "image_token_id", None) if has_vision else None,
    }
