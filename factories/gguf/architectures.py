"""Facts about each GGUF architecture: what the converter did to its tensors, and what its files leave unsaid."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from autodeploy.core.errors import UnsupportedModelError


class Architecture(NamedTuple):
    """`model_type` is transformers' name, or empty if only `hf_config_path` can give the config."""

    model_type: str = ""
    interleaves_heads: bool = False  # In the query and key projections, each head's two halves take turns.
    adds_one_to_norms: bool = False
    interleaves_gate_up: bool = False  # In transformers' experts, which also have their inputs first.
    fields: Mapping[str, str] = {}  # The config's field for each metadata key beyond the common ones.
    implied: Mapping[str, Any] = {}  # Values of the config that the file has no key for.
    window_period: int = 0  # Every so many layers, one has no sliding window.


_EXPERTS = {"expert_count": "num_local_experts", "expert_used_count": "num_experts_per_tok"}
_WINDOW = {"attention.sliding_window": "sliding_window"}

_ARCHITECTURES = {
    "llama": Architecture("llama", interleaves_heads=True),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "qwen3moe": Architecture(
        "qwen3_moe",
        fields=_EXPERTS | {"expert_count": "num_experts", "expert_feed_forward_length": "moe_intermediate_size"},
        implied={"norm_topk_prob": True},
    ),
    "gemma3": Architecture(
        "gemma3_text",
        adds_one_to_norms=True,
        fields=_WINDOW | {"final_logit_softcapping": "final_logit_softcapping"},
        window_period=6,
    ),
    "phi3": Architecture("phi3", fields=_WINDOW),
    "smollm3": Architecture(
        "smollm3",
        interleaves_heads=True,
        fields={"attention.rope_pattern": "no_rope_layers"},
        implied={"no_rope_layer_interval": 4},
    ),
    "granite": Architecture(
        "granite",
        interleaves_heads=True,
        fields={
            "attention.scale": "attention_multiplier",
            "embedding_scale": "embedding_multiplier",
            "residual_scale": "residual_multiplier",
            "logit_scale": "logits_scaling",
        },
    ),
    "gpt-oss": Architecture(
        "gpt_oss",
        interleaves_gate_up=True,
        fields=_EXPERTS | _WINDOW | {"expert_feed_forward_length": "intermediate_size"},
        window_period=2,
    ),
    "gemma2": Architecture(adds_one_to_norms=True),
    "qwen2moe": Architecture(),
}
_MIXTRAL = Architecture("mixtral", interleaves_heads=True, fields=_EXPERTS)


def architecture_of(metadata: Mapping[str, Any], name: str) -> Architecture:
    stated = metadata.get("general.architecture")
    if metadata.get("general.type", "model") != "model":
        raise UnsupportedModelError(f"{name} is not a model, but of the type {metadata['general.type']!r:.80}")
    if not isinstance(stated, str) or stated not in _ARCHITECTURES:
        raise UnsupportedModelError(
            f"{name} has the GGUF architecture {stated!r:.80}. The layout of its tensors is known only for "
            f"{', '.join(_ARCHITECTURES)}: give the model's safetensors checkpoint instead"
        )
    return _MIXTRAL if metadata.get("llama.expert_count") else _ARCHITECTURES[stated]
