"""Tells an embedding model from a causal language model, which it may resemble down to its config."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from autodeploy.base.errors import embedding_model_error
from autodeploy.base.log import logger

_POOLING = "its modules.json pools the hidden states"


def _architectures(fields: Mapping[str, Any]) -> list[Any]:
    stated = fields.get("architectures")
    return stated if isinstance(stated, list) else []


def _has_pooling(folder: Path) -> bool:
    """By sentence-transformers' list of a model's stages. A causal model does not need it, so it may be damaged."""
    try:
        return any(stage["type"].endswith("Pooling") for stage in json.loads((folder / "modules.json").read_bytes()))
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return False


def check_not_pooled(name: str, folder: Path, fields: Mapping[str, Any], overrides: Mapping[str, Any]) -> None:
    """With tied embeddings, such a model would load and write nonsense. One with an output layer may do both jobs."""
    if "architectures" in overrides or not _has_pooling(folder):
        return
    is_causal = any(str(each).endswith(("ForCausalLM", "LMHeadModel")) for each in _architectures(fields))
    if not is_causal:
        raise embedding_model_error(name, _POOLING)
    if fields.get("tie_word_embeddings", True):
        override = json.dumps({"architectures": _architectures(fields)})
        raise embedding_model_error(name, _POOLING, f"If it was trained to do that too, pass hf_overrides={override}")
    logger.warning("%s is an embedding model too (%s). Only its text generation is used.", name, _POOLING)


def bare_architecture(fields: Mapping[str, Any]) -> str | None:
    """The class that saved a model, if that has no head. A causal model with tied embeddings may be saved so too."""
    from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

    return next((each for each in _architectures(fields) if each in MODEL_MAPPING_NAMES.values()), None)
