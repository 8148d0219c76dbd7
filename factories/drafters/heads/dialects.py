"""Parses each trainer's config format into a `HeadConfig`.

An option is either honoured or refused; docs/guide/drafters.md lists them.
"""

from collections.abc import Mapping
from typing import Any

import torch

from autodeploy.core.config import DTYPES
from autodeploy.core.interfaces import FINAL_NORM
from autodeploy.factories.drafters.heads.config import BLOCK_METHODS, EAGLE3_METHODS, HeadConfig
from autodeploy.factories.drafters.heads.detect import NAMES, Shapes
from autodeploy.factories.drafters.heads.fields import Fields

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
# SpecForge adds these to `dflash_config`.
_DSPARK_OPTIONS = {
    *("projector_type", "markov_rank", "markov_head_type", "enable_confidence_head", "confidence_head_alpha"),
    *("confidence_head_with_markov", "confidence_head_bias", "confidence_head_input"),
}
_MARKOV_HEAD_TYPES = "vanilla", "gated", "rnn"
# The methods in which each of these flags has a meaning.
_FLAGS = {
    **dict.fromkeys(("norm_before_fc", "fc_norm", "norm_before_residual"), EAGLE3_METHODS),
    **dict.fromkeys(("norm_output", "return_hidden_post_norm", "use_mtp_layernorm"), ("eagle", *EAGLE3_METHODS)),
    **dict.fromkeys(("layernorms", "fusion_bias"), ("eagle",)),
    **dict.fromkeys(("sample_from_anchor", "sliding_window_non_causal"), BLOCK_METHODS),
    **dict.fromkeys(("enable_confidence_head", "confidence_head_with_markov"), ("dspark",)),
    "use_aux_hidden_state": (*EAGLE3_METHODS, *BLOCK_METHODS),
    "parallel_drafting": ("peagle", *BLOCK_METHODS),
}


def _refuse_unsupported(config: Mapping[str, Any], fields: Fields, method: str) -> None:
    for section, known in _NESTED.items():
        if (method, section) == ("dspark", "dflash_config"):
            known = known | _DSPARK_OPTIONS
        if unknown := [
            name for name, value in fields.section(section).items() if name not in known and value is not None
        ]:
            raise ValueError(f"{section}.{unknown[0]} is an option that is not known here")
    if stray := [name for name, methods in _FLAGS.items() if method not in methods and fields.flag(name)]:
        raise ValueError(f"{stray[0]} has no meaning in {NAMES[method]}")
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


def _stated_aux_hidden_layers(config: Mapping[str, Any], fields: Fields, method: str) -> list[int]:
    """The layer boundaries that the config asks to capture.

    An id names a layer's input in the fields that speculators and vLLM use, and its output in the others. For
    DSpark, the output of layer -1 is the embedding.
    """
    top = Fields(config)
    nested = Fields(*map(fields.section, _NESTED))
    conventions = [(top, _IDS, 0), (top, "aux_hidden_state_layer_ids", 0), (nested, _IDS, 1)]
    conventions += [(fields, "aux_hidden_states_layer_ids", 1), (fields, "target_layer_ids", 1)]
    stated = [(name, ids, offset) for source, name, offset in conventions if (ids := source.items(name, int))]
    readings = [[layer + offset for layer in ids] for _, ids, offset in stated]
    for (name, ids, _), reading in zip(stated, readings, strict=True):
        if min(reading if method == "dspark" else ids) < 0:
            raise ValueError(f"{name} in its config holds a negative layer: {ids}")
        if ids != stated[0][1] and reading != readings[0]:
            raise ValueError(f"its config names the layers to capture twice, as {stated[0][1]} and {ids}")
    return readings[0] if readings else []


def _speculative_tokens(fields: Fields) -> int | None:
    settings = Fields(fields.section("speculators_config"))
    methods = [Fields(method) for method in settings.items("proposal_methods", dict)]
    chosen = [method for method in methods if method.get("proposal_type") == settings.get("default_proposal_method")]
    return (chosen or methods)[0].integer("speculative_tokens", None) if methods else None


def _eagle_options(fields: Fields, method: str, shapes: Shapes) -> dict[str, Any]:
    is_eagle3 = method in EAGLE3_METHODS
    is_speculators = bool(fields.get("transformer_layer_config"))
    if fields.flag("norm_before_fc") and fields.flag("fc_norm"):
        raise ValueError("norm_before_fc and fc_norm exclude each other")
    # The first layout of speculators has three optional norms, which one flag may announce.
    is_old_layout = not is_eagle3 and (is_speculators or "fusion_fc.weight" in shapes)

    def has_optional(module: str) -> bool:
        return is_old_layout and (f"{module}.weight" in shapes if shapes else fields.flag("layernorms"))

    if is_old_layout and shapes and fields.flag("layernorms") and not has_optional("embedding_layernorm"):
        raise ValueError("its config sets layernorms, but it has no embedding_layernorm.weight")
    last_norm = has_optional("pre_lm_head_layernorm")
    options = {
        "use_input_layernorm_in_first_layer": is_eagle3 or has_optional("transformer.input_layernorm"),
        "use_last_layernorm": is_eagle3 or last_norm,
        "norm_before_residual": is_eagle3 and is_speculators,
        "norm_output": fields.flag("return_hidden_post_norm", last_norm),
        **{"norm_before_fc": False, "fc_norm": False, "next_layer_regular": True},
    }
    options = {name: fields.flag(name, default) for name, default in options.items()}
    options["use_aux_hidden_state"] = is_eagle3 and fields.flag("use_aux_hidden_state", True)
    if not options["use_aux_hidden_state"] and (options["norm_before_fc"] or options["fc_norm"]):
        raise ValueError("norm_before_fc and fc_norm need use_aux_hidden_state, without which there is no fc")
    return options | {
        "fc_bias": fields.flag("fusion_bias", "fusion_fc.bias" in shapes)
        if is_old_layout
        else fields.flag("bias", not is_eagle3),
        "embedding_layernorm": fields.flag("use_mtp_layernorm") or has_optional("embedding_layernorm"),
        "feature_layernorm": fields.flag("use_mtp_layernorm"),
    }


def _peagle_options(fields: Fields, shapes: Shapes) -> dict[str, Any]:
    last = fields.integer("vocab_size") - 1
    stated = {fields.integer(name, None, low=0, high=last) for name in ("mask_token_id", "ptd_token_id")} - {None}
    if not stated:
        raise ValueError("it is a P-EAGLE head, but its config has neither mask_token_id nor ptd_token_id")
    if len(stated) > 1:
        raise ValueError(f"mask_token_id and ptd_token_id in its config name different tokens: {sorted(stated)}")
    return {"mask_token_id": stated.pop(), "mask_hidden_ndim": len(shapes.get("mask_hidden", ())) or 3}


def _dspark_options(fields: Fields, vocab_size: int, draft_vocab_size: int) -> dict[str, Any]:
    """What a config leaves out is on in speculators' format, and off in the others."""
    for name in fields.items("architectures", str):
        if "dspark" in name.lower() and not name.lower().startswith(("dspark", "qwen3dspark")):
            raise ValueError(f"it is a {name}, and only DSpark heads with Qwen3's layers are supported")
    for name, supported in (("projector_type", "dspark"), ("confidence_head_input", "post_norm")):
        if (stated := fields.text(name, supported)) != supported:
            raise ValueError(f"{name} is {stated!r}, and only {supported!r} is supported in a DSpark head")
    is_speculators = bool(fields.get("transformer_layer_config"))
    rank = fields.integer("markov_rank", 256 if is_speculators else 0, low=0)
    kind = fields.text("markov_head_type", "vanilla").lower()
    if kind not in _MARKOV_HEAD_TYPES:
        raise ValueError(f"markov_head_type is {kind!r}, and a head may use {', '.join(_MARKOV_HEAD_TYPES)}")
    has_confidence = fields.flag("enable_confidence_head", is_speculators or bool(fields.get("confidence_head_alpha")))
    with_markov = has_confidence and fields.flag("confidence_head_with_markov", is_speculators)
    if with_markov and not rank:
        raise ValueError("confidence_head_with_markov needs a markov_rank above 0")
    return {
        "markov_rank": rank,
        "markov_head_type": kind if rank else "vanilla",
        "markov_vocab_size": vocab_size,
        "markov_draft_vocab_size": draft_vocab_size,
        "enable_confidence_head": has_confidence,
        "confidence_head_with_markov": with_markov,
        "confidence_head_bias": fields.flag("confidence_head_bias", True),
    }


def _dflash_options(fields: Fields, method: str, windows: tuple[int, ...]) -> dict[str, Any]:
    sliding_is_causal = not fields.flag("sliding_window_non_causal")
    stated = fields.flag("causal", fields.flag("is_causal", None))
    return {
        "block_size": fields.integer("block_size", low=2, high=1024),
        "mask_token_id": fields.integer("mask_token_id", low=0, high=fields.integer("vocab_size") - 1),
        # DeepSpec and SpecForge train a DSpark slot to predict the next position, and have no flag that says so.
        "sample_from_anchor": fields.flag("sample_from_anchor", method == "dspark"),
        "causal": tuple(bool(window) and sliding_is_causal if stated is None else stated for window in windows),
        "fc_bias": fields.flag("bias"),
    }


def _layer_options(fields: Fields, method: str, shapes: Shapes) -> dict[str, Any]:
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
        "qk_norm": method in BLOCK_METHODS or implied("qwen3", "q_norm.weight", "k_norm.weight"),
        "qkv_bias": fields.flag("qkv_bias", fields.flag("attention_bias") or implied("qwen2", "_proj.bias")),
        "attention_bias": fields.flag("attention_bias"),
        "mlp_bias": fields.flag("mlp_bias"),
    }


def read_config(config: Mapping[str, Any], method: str, shapes: Shapes) -> HeadConfig:
    top = Fields(config)
    fields = Fields(*map(top.section, (*_NESTED, "transformer_layer_config")), config)
    _refuse_unsupported(config, fields, method)
    vocab_size = fields.integer("vocab_size")
    hidden_size = fields.integer("hidden_size")
    draft_vocab_size = fields.integer("draft_vocab_size", vocab_size, high=vocab_size)
    target_hidden_size = fields.integer("target_hidden_size", hidden_size)
    options = _layer_options(fields, method, shapes)
    if method in BLOCK_METHODS:
        options |= _dflash_options(fields, method, options["windows"])
    else:
        options |= _eagle_options(fields, method, shapes)
    if method == "dspark":
        options |= _dspark_options(fields, vocab_size, draft_vocab_size)
    if method == "peagle":
        options |= _peagle_options(fields, shapes)

    aux_hidden_layers = _stated_aux_hidden_layers(config, fields, method)
    if not options.get("use_aux_hidden_state", True):
        if target_hidden_size != hidden_size:
            raise ValueError("target_hidden_size must equal hidden_size in a head that reads the target's final state")
        if aux_hidden_layers and fields.get("use_aux_hidden_state") is None:
            raise ValueError(f"its config names layers to capture, but {NAMES[method]} reads the target's final state")
        aux_hidden_layers = [FINAL_NORM]
    stored, rest = divmod(shapes.get("fc.weight", (0,))[-1], target_hidden_size)
    return HeadConfig(
        method=method,
        dtype=DTYPES.get(fields.text("dtype", fields.text("torch_dtype", "")), torch.float32),
        vocab_size=vocab_size,
        draft_vocab_size=draft_vocab_size,
        has_d2t=draft_vocab_size != vocab_size or "d2t" in shapes,
        hidden_size=hidden_size,
        target_hidden_size=target_hidden_size,
        num_target_layers=fields.integer("num_target_layers", None),
        max_position_embeddings=fields.integer("max_position_embeddings", 2048),
        speculative_tokens=_speculative_tokens(fields),
        aux_hidden_layers=tuple(aux_hidden_layers if method in BLOCK_METHODS else sorted(aux_hidden_layers)) or None,
        num_features=len(aux_hidden_layers) or (stored if stored and not rest else 3),
        **options,
    )
