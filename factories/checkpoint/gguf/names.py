"""Finds the tensors in a GGUF file that each of a model's is made of."""

import re
from collections.abc import Collection

import gguf

_PARAMETER = re.compile(r"(?P<module>.*?)(?:[._](?P<kind>weight|bias))?")
_IN_LAYER = re.compile(r".*\.layers\.(?P<layer>\d+)\..*")
_FUSED_QKV = re.compile(r"\.attn_[qkv]$")

# What the library's name map lacks, by the end of a module's path: each way to store it, with + between its pieces.
_STORED_AS = {
    "dt": ["ssm_dt"],
    "A_log": ["ssm_a"],
    "experts.gate_up_proj": ["ffn_gate_up_exps", "ffn_gate_exps+ffn_up_exps"],
    "experts.down_proj": ["ffn_down_exps"],
    # Qwen
    "linear_attn.in_proj_qkvz": ["attn_qkv+attn_gate"],
    "linear_attn.in_proj_qkv": ["attn_qkv_gate"],
    "linear_attn.in_proj_z": ["attn_qkv_gate"],
    "linear_attn.in_proj_b": ["ssm_beta_alpha"],
    "linear_attn.in_proj_a": ["ssm_beta_alpha"],
    # LFM2
    "feed_forward.expert": ["exp_probs_b"],
    # Granite
    "block_sparse_moe.router": ["ffn_gate_inp"],
    "shared_mlp.input_linear": ["ffn_gate_shexp+ffn_up_shexp", "ffn_gate+ffn_up"],
    "shared_mlp.output_linear": ["ffn_down"],
    # Falcon-H1
    "pre_ff_layernorm": ["ffn_norm"],
    # Nemotron-H
    "mixer.in_proj": ["ssm_in"],
    "mixer.conv1d": ["ssm_conv1d"],
    "mixer.D": ["ssm_d"],
    "mixer.norm": ["ssm_norm"],
    "mixer.out_proj": ["ssm_out"],
    **{f"mixer.{part}_proj": [f"attn_{part}"] for part in "qkv"},
    "mixer.o_proj": ["attn_output"],
    **{f"mixer.{part}_proj": [f"ffn_{part}"] for part in ("up", "down")},
    **{f"mixer.shared_experts.{part}_proj": [f"ffn_{part}_shexp"] for part in ("up", "down")},
    "mixer.experts.up_proj": ["ffn_up_exps"],
    "mixer.gate": ["ffn_gate_inp"],
    "mixer.gate.e_score_correction": ["exp_probs_b"],
    "mixer.fc1_latent_proj": ["ffn_latent_down"],
    "mixer.fc2_latent_proj": ["ffn_latent_up"],
    # Kimi Linear
    "self_attn.conv1d": ["ssm_conv1d_q+ssm_conv1d_k+ssm_conv1d_v"],
    "forget_gate.f_a_proj": ["ssm_f_a"],
    "forget_gate.f_b_proj": ["ssm_f_b"],
    "self_attn.kv_b_proj": ["attn_k_b+attn_v_b"],
}


def name_map(architecture: str, layers: int) -> gguf.TensorNameMap:
    number = next(number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    return gguf.get_tensor_name_map(number, layers)


def _layouts(module: str, names: gguf.TensorNameMap) -> list[list[str]]:
    layouts = [[known]] if (known := names.get_name(module)) else []
    if inside := _IN_LAYER.fullmatch(module):
        ways = [way for end, ways in _STORED_AS.items() if module.endswith(f".{end}") for way in ways]
        layouts += [[f"blk.{inside['layer']}.{piece}" for piece in way.split("+")] for way in ways]
    return layouts + [[_FUSED_QKV.sub(".attn_qkv", first)] for first, *_ in layouts if _FUSED_QKV.search(first)]


def stored_keys(name: str, names: gguf.TensorNameMap, stored: Collection[str]) -> list[str] | None:
    """`None` if the file has the tensor in none of the known ways."""
    parameter = _PARAMETER.fullmatch(name)
    assert parameter
    suffixes = (".bias",) if parameter["kind"] == "bias" else (".weight", "")
    layouts = _layouts(parameter["module"], names)
    candidates = ([piece + suffix for piece in layout] for layout in layouts for suffix in suffixes)
    return next((keys for keys in candidates if all(key in stored for key in keys)), None)
