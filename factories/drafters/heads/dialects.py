"""Parses each trainer's config format into a `HeadConfig`: what all kinds of head have in common.

An option is either honoured or refused; docs/guide/drafters.md lists them.
"""

from collections.abc import Mapping
from typing import Any

import torch

from autodeploy.core.config import DTYPES
from autodeploy.core.interfaces import FINAL_NORM
from autodeploy.factories.drafters.heads.config import HeadConfig
from autodeploy.factories.drafters.heads.fields import Fields, Shapes
from autodeploy.factories.drafters.kinds import HeadKind, head_kinds

_IDS = "eagle_aux_hidden_state_layer_ids"
_MAX_LAYERS = 256
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_ACTIVATIONS = {
    **{name: name for name in ("silu", "relu", "gelu")},
    **{"swish": "silu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"},
}
# Everything in these sections changes the forward pass, so what is not known there is refused.
_NESTED = {
    "eagle_config": {
        *(_IDS, "use_aux_hidden_state", "norm_before_fc", "fc_norm", "norm_before_residual", "norm_output"),
        *("return_hidden_post_norm", "use_input_layernorm_in_first_layer", "use_last_layernorm", "use_mtp_layernorm"),
        *("next_layer_regular", "parallel_draft_step", "parallel_draft_heads_num_layers", "target_hidden_size"),
    },
    "dflash_config": {
        "mask_token_id",
        "target_layer_ids",
        "block_size",
        "causal",
        "sample_from_anchor",
        "attention_mode",
    },
}


def _refuse_unsupported(config: Mapping[str, Any], fields: Fields, kind: HeadKind) -> None:
    for section in {**_NESTED, **kind.nested_options}:
        known = {*_NESTED.get(section, ()), *kind.nested_options.get(section, ())}
        for name, value in fields.section(section).items():
            if name not in known and value is not None:
                raise ValueError(f"{section}.{name} is an option that is not known here")
    for flag in (flag for other in head_kinds().values() for flag in other.flags):
        if flag not in kind.flags and fields.flag(flag):
            raise ValueError(f"{flag} has no meaning in {kind.name}")
    if fields.get("kv_lora_rank") or fields.get("q_lora_rank") or fields.text("attention_mode", "gqa") != "gqa":
        raise ValueError("latent attention is not supported in a head")
    if fields.integer("parallel_draft_step", 1) > 1:
        raise ValueError("parallel_draft_step above 1 is not supported")
    layers = Fields(Fields(config).section("transformer_layer_config")).text("model_type", "llama")
    if layers not in ("llama", "mistral", "qwen2", "qwen3"):
        raise ValueError(f"its layers are of the type {layers!r}, which is not supported in a head")


def _rope(fields: Fields) -> dict[str, Any]:
    stated = {**fields.section("rope_scaling"), **fields.section("rope_parameters")}
    stated = {name: value for name, value in stated.items() if value is not None}
    rope = Fields(stated)
    kind = "mrope" if "mrope_section" in stated else rope.text("rope_type", rope.text("type", "default"))
    if (older := rope.text("type", fields.section("rope_scaling").get("rope_type") or kind)) not in (kind, "default"):
        raise ValueError(f"its config states both {kind} and {older} RoPE")
    if kind not in _ROPE_TYPES:
        raise ValueError(f"{kind} RoPE is not supported in a head")
    if rope.number("partial_rotary_factor", fields.number("partial_rotary_factor", 1)) != 1:
        raise ValueError("partial_rotary_factor is not supported in a head")
    if any(isinstance(value, dict) for value in stated.values()):
        raise ValueError("RoPE that differs by layer is not supported in a head")
    stated.pop("type", None)
    return {
        **stated,
        "rope_type": kind,
        "rope_theta": float(rope.number("rope_theta", fields.number("rope_theta", 1e4))),
    }


def _windows(fields: Fields, layers: int) -> tuple[int, ...]:
    """Each layer's sliding window, or 0 for full attention."""
    if kinds := fields.items("layer_types", str):
        if len(kinds) < layers or not set(kinds) <= {"full_attention", "sliding_attention"}:
            raise ValueError(f"layer_types must be full_attention or sliding_attention for each of its {layers} layers")
        return tuple(fields.integer("sliding_window") if kind == "sliding_attention" else 0 for kind in kinds[:layers])
    is_used = fields.flag("use_sliding_window", fields.get("model_type") == "mistral")
    window = fields.integer("sliding_window", 0, low=0) if is_used else 0
    first = fields.integer("max_window_layers", 0, low=0) if fields.text("model_type", "").startswith("qwen") else 0
    return tuple(window if layer >= first else 0 for layer in range(layers))


def _stated_aux_hidden_layers(config: Mapping[str, Any], fields: Fields, kind: HeadKind) -> list[int]:
    """The layer boundaries that the config asks to capture.

    An id names a layer's input in the fields that speculators and vLLM use, and its output in the others.
    """
    top = Fields(config)
    nested = Fields(*map(fields.section, (*_NESTED, *kind.nested_options)))
    conventions = [(top, _IDS, 0), (top, "aux_hidden_state_layer_ids", 0), (nested, _IDS, 1)]
    conventions += [(fields, "aux_hidden_states_layer_ids", 1), (fields, "target_layer_ids", 1)]
    stated = [(name, ids, offset) for source, name, offset in conventions if (ids := source.items(name, int))]
    readings = [[layer + offset for layer in ids] for _, ids, offset in stated]
    for (name, ids, _), reading in zip(stated, readings, strict=True):
        if min(reading if kind.numbers_the_embedding else ids) < 0:
            raise ValueError(f"{name} in its config holds a negative layer: {ids}")
        if ids != stated[0][1] and reading != readings[0]:
            raise ValueError(f"its config names the layers to capture twice, as {stated[0][1]} and {ids}")
    return readings[0] if readings else []


def _speculative_tokens(fields: Fields) -> int | None:
    settings = Fields(fields.section("speculators_config"))
    methods = [Fields(method) for method in settings.items("proposal_methods", dict)]
    chosen = [method for method in methods if method.get("proposal_type") == settings.get("default_proposal_method")]
    return (chosen or methods)[0].integer("speculative_tokens", None) if methods else None


def _layer_options(fields: Fields, shapes: Shapes) -> dict[str, Any]:
    heads = fields.integer("num_attention_heads")
    activation = fields.text("hidden_act", "silu")
    kv_heads = fields.integer("num_key_value_heads", heads)
    head_dim = fields.integer("head_dim", fields.integer("hidden_size") // heads)
    if heads % kv_heads or head_dim % 2 or not head_dim:
        raise ValueError(f"{heads} attention heads of {head_dim} dimensions, with {kv_heads} for keys, do not fit")
    if activation not in _ACTIVATIONS:
        raise ValueError(f"hidden_act is {activation!r}, and a head may use {', '.join(_ACTIVATIONS)}")
    layers = fields.integer("num_hidden_layers", 1, high=_MAX_LAYERS)

    def implied(model_type: str, *endings: str) -> bool:
        """Whether the head's layers are of `model_type`.

        A flat config may have copied its target's `model_type`, although its layers are Llama's.
        """
        is_stated = bool(fields.get("transformer_layer_config"))
        return fields.get("model_type") == model_type and (is_stated or any(key.endswith(endings) for key in shapes))

    return {
        "num_hidden_layers": layers,
        "intermediate_size": fields.integer("intermediate_size"),
        "hidden_act": _ACTIVATIONS[activation],
        "rms_norm_eps": float(fields.number("rms_norm_eps", 1e-6)),
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "rope_parameters": _rope(fields),
        "windows": _windows(fields, layers),
        "qk_norm": implied("qwen3", "q_norm.weight", "k_norm.weight"),
        "qkv_bias": fields.flag("qkv_bias", fields.flag("attention_bias") or implied("qwen2", "_proj.bias")),
        "attention_bias": fields.flag("attention_bias"),
        "mlp_bias": fields.flag("mlp_bias"),
    }


def read_config(config: Mapping[str, Any], kind: HeadKind, shapes: Shapes) -> HeadConfig:
    fields = Fields(*map(Fields(config).section, (*_NESTED, *kind.nested_options, "transformer_layer_config")), config)
    _refuse_unsupported(config, fields, kind)
    vocab_size = fields.integer("vocab_size")
    hidden_size = fields.integer("hidden_size")
    draft_vocab_size = fields.integer("draft_vocab_size", vocab_size, high=vocab_size)
    target_hidden_size = fields.integer("target_hidden_size", hidden_size)
    options: dict[str, Any] = _layer_options(fields, shapes) | {
        "method": kind.method,
        "dtype": DTYPES.get(fields.text("dtype", fields.text("torch_dtype", "")), torch.float32),
        "vocab_size": vocab_size,
        "draft_vocab_size": draft_vocab_size,
        "has_d2t": draft_vocab_size != vocab_size or "d2t" in shapes,
        "hidden_size": hidden_size,
        "target_hidden_size": target_hidden_size,
        "num_target_layers": fields.integer("num_target_layers", None),
        "max_position_embeddings": fields.integer("max_position_embeddings", 2048),
        "speculative_tokens": _speculative_tokens(fields),
    }
    options |= kind.read_options(fields, shapes, options)

    aux_hidden_layers = _stated_aux_hidden_layers(config, fields, kind)
    if not options.get("use_aux_hidden_state", True):
        if target_hidden_size != hidden_size:
            raise ValueError("target_hidden_size must equal hidden_size in a head that reads the target's final state")
        if aux_hidden_layers and fields.get("use_aux_hidden_state") is None:
            raise ValueError(f"its config names layers to capture, but {kind.name} reads the target's final state")
        aux_hidden_layers = [FINAL_NORM]
    stored, rest = divmod(shapes.get("fc.weight", (0,))[-1], target_hidden_size)
    return kind.architecture(
        aux_hidden_layers=tuple(sorted(aux_hidden_layers) if kind.sorts_layers else aux_hidden_layers) or None,
        num_features=len(aux_hidden_layers) or (stored if stored and not rest else 3),
        **options,
    )
