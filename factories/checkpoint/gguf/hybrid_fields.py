"""The config's fields for hybrids: which layers keep a state, and the sizes that a file gives only indirectly."""

import math

from autodeploy.factories.checkpoint.gguf.checkpoint import OUTPUT
from autodeploy.factories.checkpoint.gguf.keys import Config, Keys

_DEFAULT_ATTENTION_INTERVAL = 4


def _layer_types(attends: list[bool], other: str = "linear_attention") -> list[str]:
    return ["full_attention" if is_attention else other for is_attention in attends]


def _inner_size_over(keys: Keys, *divisors: int) -> list[int]:
    inner = keys.take_size("ssm.inner_size")
    if uneven := [divisor for divisor in divisors if inner % divisor]:
        raise keys.refusal(f"ssm.inner_size is {inner}, which is no multiple of {uneven[0]}")
    return [inner // divisor for divisor in divisors]


def _period(keys: Keys, layers: list[int], kind: str) -> Config:
    period = layers[1] - layers[0] if len(layers) > 1 else keys.layers
    if not layers or layers != list(range(layers[0] % period, keys.layers, period)):
        raise keys.refusal(f"its {kind} layers are {layers!r:.80}, which do not come at regular intervals")
    return {f"{kind}_layer_period": period, f"{kind}_layer_offset": layers[0]}


def attention_layers(keys: Keys, config: Config, other: str = "linear_attention") -> Config:
    """Most hybrids mark a layer without attention by giving it no key heads."""
    kv_heads, attends = keys.take_by_layer("attention.head_count_kv")
    return {"num_key_value_heads": kv_heads or 1, "layer_types": _layer_types(attends, other)}


def delta_net(keys: Keys, config: Config) -> Config:
    interval = keys.take_size("full_attention_interval", _DEFAULT_ATTENTION_INTERVAL)
    attends = [(layer + 1) % interval == 0 for layer in range(keys.layers)]
    if "attention.recurrent_layers" in keys.left:
        attends = [not recurs for recurs in keys.take_by_layer("attention.recurrent_layers")[1]]
    [head_dim] = _inner_size_over(keys, config["linear_num_value_heads"])
    return {"layer_types": _layer_types(attends), "linear_value_head_dim": head_dim}


def lfm2_experts(keys: Keys, config: Config) -> Config:
    return {
        "num_dense_layers": keys.take("leading_dense_block_count", 0),
        "use_expert_bias": keys.has("exp_probs_b.bias"),
    }


def mamba(keys: Keys, config: Config) -> Config:
    """Mamba and Mamba-2 alone. Only the second has heads."""
    fields = {"use_conv_bias": keys.has("ssm_conv1d.bias"), "use_bias": keys.has("ssm_in.bias")}
    expand, head_dim = _inner_size_over(keys, config["hidden_size"], config.get("num_heads", 1))
    return fields | {"expand": expand} | ({"head_dim": head_dim} if "num_heads" in config else {})


def _mamba_biases(keys: Keys) -> Config:
    return {"mamba_conv_bias": keys.has("ssm_conv1d.bias"), "mamba_proj_bias": keys.has("ssm_in.bias")}


def granite(keys: Keys, config: Config) -> Config:
    expand, head_dim = _inner_size_over(keys, config["hidden_size"], config["mamba_n_heads"])
    return attention_layers(keys, config) | _mamba_biases(keys) | {"mamba_expand": expand, "mamba_d_head": head_dim}


def without_rope(keys: Keys, config: Config) -> Config:
    """Granite's files use this key as the switch for RoPE. Where it is absent, llama.cpp would apply it."""
    keys.take("rope.scaling.finetuned")
    return {}


def bamba(keys: Keys, config: Config) -> Config:
    fields = granite(keys, config)
    kinds = fields.pop("layer_types")
    return fields | {"attn_layer_indices": [layer for layer, kind in enumerate(kinds) if kind == "full_attention"]}


def jamba(keys: Keys, config: Config) -> Config:
    kv_heads, attends = keys.take_by_layer("attention.head_count_kv")
    [expand] = _inner_size_over(keys, config["hidden_size"])
    return {
        "num_key_value_heads": kv_heads,
        "mamba_expand": expand,
        **_mamba_biases(keys),
        **_period(keys, [layer for layer, is_attention in enumerate(attends) if is_attention], "attn"),
        **(_period(keys, keys.layers_with("ffn_gate_inp.weight"), "expert") if config["num_experts"] > 1 else {}),
    }


def falcon_h1(keys: Keys, config: Config) -> Config:
    if OUTPUT not in keys.checkpoint.entries:
        raise keys.refusal(
            "its LM head is tied to the embedding, and the converter drops the multiplier of such a head"
        )
    inner, head_dim = _inner_size_over(keys, 1, config["mamba_n_heads"])
    return _mamba_biases(keys) | {
        "mamba_d_ssm": inner,
        "mamba_d_head": head_dim,
        "mamba_rms_norm": keys.has("ssm_norm.weight"),
        "projectors_bias": keys.has("ssm_out.bias"),
    }


def nemotron(keys: Keys, config: Config) -> Config:
    """Each layer is only one of Mamba-2, attention, an MLP and experts."""
    fields = attention_layers(keys, config)
    width, feeds_forward = keys.take_by_layer("feed_forward_length")
    routed = keys.layers_with("ffn_gate_inp.weight")
    kinds = [
        ("moe" if layer in routed else "mlp") if feeds_forward[layer] else kind
        for layer, kind in enumerate(fields.pop("layer_types"))
    ]
    [head_dim] = _inner_size_over(keys, config["mamba_num_heads"])
    return fields | {
        "layers_block_type": kinds,
        "intermediate_size": width,
        "mamba_head_dim": head_dim,
        "use_conv_bias": keys.has("ssm_conv1d.bias"),
        "use_bias": keys.has("ssm_in.bias"),
    }


def kimi(keys: Keys, config: Config) -> Config:
    """Its file describes latent attention as absorbed, with one key head."""
    heads = config["num_attention_heads"]
    if not (recurrent := keys.layers_with("ssm_a")):
        raise keys.refusal("no layer has an ssm_a tensor, whose size is the number of recurrent heads")
    dense = keys.take("leading_dense_block_count", 0)
    return attention_layers(keys, config) | {
        "num_key_value_heads": heads,
        "qk_nope_head_dim": keys.take_size("attention.key_length_mla") - config["qk_rope_head_dim"],
        "linear_num_heads": math.prod(keys.checkpoint.entries[f"blk.{recurrent[0]}.ssm_a"].shape),
        "mlp_layer_types": ["dense" if layer < dense else "sparse" for layer in range(keys.layers)],
        "routed_scaling_factor": keys.take("expert_weights_scale"),
    }
