"""What a GGUF file says of sampling, in the fields of the generation_config.json that the converter took it from."""

from typing import Any

import numpy as np

from autodeploy.base.log import logger
from autodeploy.factories.checkpoint.gguf.header import Metadata

_FIELDS = {
    "general.sampling.temp": "temperature",
    "general.sampling.top_k": "top_k",
    "general.sampling.top_p": "top_p",
    "general.sampling.min_p": "min_p",
    "general.sampling.penalty_repeat": "repetition_penalty",
    "tokenizer.ggml.suppress_tokens": "suppress_tokens",
}
# Transformers has no field for these, which 0 turns off, nor for the settings that only tune them.
_OF_LLAMA_CPP = [f"general.sampling.{key}" for key in ("sequence", "penalty_last_n", "xtc_probability", "mirostat")]
_TUNINGS = [f"general.sampling.{key}" for key in ("xtc_threshold", "mirostat_tau", "mirostat_eta")]
GENERATION_KEYS = {*_FIELDS, *_OF_LLAMA_CPP, *_TUNINGS}


def _as_written(value: Any) -> Any:
    """A file holds 0.6 as the nearest float32."""
    return float(str(np.float32(value))) if isinstance(value, float) else value


def generation_fields(metadata: Metadata) -> dict[str, Any]:
    fields = {field: _as_written(metadata[key]) for key, field in _FIELDS.items() if key in metadata}
    samples = fields.keys() & {"temperature", "top_k", "top_p", "min_p"}  # The converter drops `do_sample` itself.
    return fields | {"do_sample": True} if samples else fields


def warn_of_other_samplers(metadata: Metadata, name: str) -> None:
    if keys := list(filter(metadata.get, _OF_LLAMA_CPP)):
        logger.warning(
            "%s recommends settings that only llama.cpp has. These are not applied: %s", name, ", ".join(keys)
        )
