"""How popular checkpoints are laid out: their configs, their tensors' names, and which of those are quantised and how.

`config_from` says how far a config could be confirmed. The copies are those in github.com/ai-dynamo/aiconfigurator, but
for SmolLM3's, which is the Hub's. No weight file was opened, and only SmolLM3's index. The other names follow
transformers' conversion rules, the configs' lists of layers left unquantised, and other engines' tests and bug reports.
Unconfirmed are the scales' types, the `extras`, whether a head is quantised where its config is silent, and the names
in Kimi's vision tower, which are left as transformers' module has them.
"""

import enum
from dataclasses import dataclass, field
from functools import partial

import torch

from tests.end_to_end.published import configs, quantisers, schemes
from tests.factories.drafters.methods.mtp.made import DEEPSEEK, ERNIE, NEMOTRON, QWEN, Layout


class Evidence(enum.Enum):
    FILE = "a public copy of the checkpoint's config"
    PARTS = "an abridged copy, a quotation or a sibling's config; the other fields are unconfirmed"
    NONE = "unconfirmed: what its family and its quantiser usually write"


@dataclass(frozen=True)
class Published:
    """Patterns are searched for in stored keys.

    `quantised` gives the quantiser for each pattern's matrices. `quantization` stands in `stated_in`, which is a file
    or a sub-config. `renamed` leads from the names in transformers' module to the stored ones, and `stacked` matches
    the experts that are not stored one by one. `extras` gives, for a pattern, the key of a tensor that is stored beside
    each match and is not needed.
    """

    config: dict
    config_from: Evidence
    quantization: dict | None = None
    quantised: dict = field(default_factory=dict)
    stated_in: str = "config.json"
    renamed: dict = field(default_factory=dict)
    stacked: str | None = None
    extras: dict = field(default_factory=dict)
    head: Layout | None = None
    head_layer: dict = field(default_factory=dict)  # The fields of a model that is only the head's layer.


FILE, PARTS, NONE = Evidence

_PROJECTIONS = r"layers\.\d+\.(?!eh_proj).*_proj(_with_mqa)?\.weight"
_EXPERTS = r"\.experts\.\d+\."
_INDEXER = r"indexer\.(wq_b|wk)\."
_WITH_INDEXER = rf"{_PROJECTIONS}(?<!weights_proj\.weight)|{_INDEXER}"
_TEXT_MODEL_FIRST = {
    r"^model\.language_model\.": "language_model.model.",
    r"^lm_head\.": "language_model.lm_head.",
    r"^model\.(?=vision_tower|multi_modal_projector)": "",
}
_SIGLIP = _TEXT_MODEL_FIRST | {r"^vision_tower\.": "vision_tower.vision_model."}
_NUMBERED = {r"gate_proj(?=\.weight)": "w1", r"down_proj(?=\.weight)": "w2", r"up_proj(?=\.weight)": "w3"}
_MIXTRAL_NAMES = {r"\.mlp\.": ".block_sparse_moe."} | _NUMBERED
_BACKBONE = {r"^model\.": "backbone."}
_GRANITE_NAMES = {
    r"experts\.gate_up_proj": "input_linear.weight",
    r"experts\.down_proj": "output_linear.weight",
    r"router\.weight": "router.layer.weight",
}
_CACHE_SCALES = {r"\.(k|v)_proj\.weight$": r".\1_proj.\1_scale"}
_HEADS_COPIES = {r"\.enorm\.": ".embed_tokens.", r"\.hnorm\.": ".shared_head.head."}
_UNUSED_KEYS_AND_VALUES = {r"(language_model\.layers\.[23]\.self_attn\.)q_(proj|norm)": r"\1k_\2"}

_SPARSE = {"first_k_dense_replace": 0}
_DEEPSEEKS_HEAD = {"head": DEEPSEEK, "head_layer": _SPARSE, "extras": _HEADS_COPIES}
_ONE_SPARSE = {"mlp_layer_types": ["sparse"]}
_QWENS_HEAD = {"head": QWEN, "head_layer": {"layer_types": ["full_attention"]}}

_FP8_BLOCKS_IN_BFLOAT16 = partial(quantisers.fp8_blocks, scale_type=torch.bfloat16)
_FP8_BLOCKS_IN_POWERS = partial(quantisers.fp8_blocks, in_powers_of_two=True)
_UE8M0 = schemes.FP8_BLOCKS | {"scale_fmt": "ue8m0"}
_COMPRESSED_FP8 = partial(schemes.compressed, "float-quantized", schemes.FP8_ROWS, schemes.EACH_TOKEN)
_ALL_IN_FP4 = ["Linear"], schemes.STATIC_FP4
_QWEN_3_6_FP8 = ["0.linear_attn.in_proj_qkv", "0.linear_attn.in_proj_z", "0.linear_attn.out_proj"]
_QWEN_3_6_FP8 += [f"1.self_attn.{name}_proj" for name in "qkvo"]
_QWEN_3_6_FP4 = [f"{layer}.mlp.{name}_proj" for layer in (0, 1) for name in ("gate", "up", "down")]


def _in_text_layers(names):
    return [f"model.language_model.layers.{name}" for name in names]


CHECKPOINTS = {
    "meta-llama/Llama-3.2-1B-Instruct": Published(configs.LLAMA_3_2, PARTS),
    "nvidia/Llama-3.1-70B-Instruct-FP8": Published(
        configs.LLAMA_3_1,
        FILE,
        schemes.modelopt_file("FP8", exclude_modules=["lm_head"]),
        {_PROJECTIONS: quantisers.fp8_tensor},
        stated_in="hf_quant_config.json",
        extras=_CACHE_SCALES,
    ),
    "hugging-quants/Meta-Llama-3.1-8B-Instruct-GPTQ-INT4": Published(
        configs.LLAMA_3_1 | {"torch_dtype": "float16"},
        NONE,
        schemes.GPTQ | {"desc_act": True, "checkpoint_format": "gptq"},
        {_PROJECTIONS: partial(quantisers.gptq, reorders=True)},
    ),
    "RedHatAI/Meta-Llama-3.1-8B-Instruct-quantized.w8a8": Published(
        configs.LLAMA_3_1,
        NONE,
        schemes.compressed("int-quantized", schemes.INT8_ROWS, schemes.EACH_TOKEN),
        {_PROJECTIONS: quantisers.int8_rows},
    ),
    "meta-llama/Llama-4-Scout-17B-16E-Instruct": Published(configs.LLAMA_4_SCOUT, PARTS, stacked="experts"),
    "meta-llama/Llama-4-Maverick-17B-128E-Instruct-FP8": Published(
        configs.LLAMA_4_MAVERICK,
        NONE,
        _COMPRESSED_FP8(["re:.*lm_head", "re:.*self_attn", "re:.*router", "re:.*shared_expert", "re:vision_model.*"]),
        {_EXPERTS: quantisers.fp8_rows},
    ),
    "Qwen/Qwen2.5-7B-Instruct-AWQ": Published(
        configs.QWEN_2_5, NONE, schemes.AWQ | {"modules_to_not_convert": None}, {_PROJECTIONS: quantisers.awq}
    ),
    "Qwen/Qwen3-32B-FP8": Published(configs.QWEN_3, FILE, schemes.FP8_BLOCKS, {_PROJECTIONS: _FP8_BLOCKS_IN_BFLOAT16}),
    "RedHatAI/Qwen3-32B-NVFP4": Published(
        configs.QWEN_3,
        NONE,
        schemes.compressed("nvfp4-pack-quantized", schemes.FP4_GROUPS, {"dynamic": "local"}),
        {_PROJECTIONS: quantisers.compressed_nvfp4},
    ),
    "nvidia/Qwen3-30B-A3B-NVFP4": Published(
        configs.QWEN_3_MOE,
        PARTS,
        schemes.modelopt_file("NVFP4", group_size=16, exclude_modules=["model.layers.*.mlp.gate", "lm_head"]),
        {_PROJECTIONS: quantisers.modelopt_nvfp4},
        stated_in="hf_quant_config.json",
        extras=_CACHE_SCALES,
    ),
    "Qwen/Qwen3-Next-80B-A3B-Thinking": Published(configs.QWEN_3_NEXT, FILE, **_QWENS_HEAD),
    "Qwen/Qwen3.5-122B-A10B": Published(configs.QWEN_3_5_MOE, FILE, stacked=r"^model\.", **_QWENS_HEAD),
    "Qwen/Qwen3.5-35B-A3B-GPTQ-Int4": Published(
        configs.QWEN_3_5_MOE,
        NONE,
        schemes.GPTQ | {"dynamic": {f"-:.*{part}.*": {} for part in ("attn", "shared_expert", "mtp", "visual")}},
        {rf"^model.*{_EXPERTS}": quantisers.gptq},
        **_QWENS_HEAD,
    ),
    "nvidia/Qwen3.6-27B-NVFP4": Published(
        configs.QWEN_3_6,
        PARTS,
        schemes.modelopt(
            "MIXED_PRECISION",
            (_in_text_layers(_QWEN_3_6_FP8), schemes.STATIC_FP8),
            ([*_in_text_layers(_QWEN_3_6_FP4), "lm_head"], schemes.STATIC_FP4),
            ignore=["mtp*"],
        ),
        {
            r"language_model.*attn\.(in_proj_qkv|in_proj_z|\w+_proj)\.": quantisers.fp8_tensor,
            r"language_model.*\.mlp\.|lm_head": quantisers.modelopt_nvfp4,
        },
        **_QWENS_HEAD,
    ),
    "Qwen/Qwen3.8-2.4T-A95B-FP8": Published(
        configs.QWEN_3_8,
        FILE,
        schemes.FP8_BLOCKS | {"weight_per_tensor": False, "act_per_tensor": False},
        {_EXPERTS: _FP8_BLOCKS_IN_BFLOAT16},
        **_QWENS_HEAD,
    ),
    "deepseek-ai/DeepSeek-R1": Published(
        configs.DEEPSEEK_V3, PARTS, schemes.FP8_BLOCKS, {_PROJECTIONS: quantisers.fp8_blocks}, **_DEEPSEEKS_HEAD
    ),
    "deepseek-ai/DeepSeek-V3.1": Published(
        configs.DEEPSEEK_V3, FILE, _UE8M0, {_PROJECTIONS: _FP8_BLOCKS_IN_POWERS}, **_DEEPSEEKS_HEAD
    ),
    "deepseek-ai/DeepSeek-V3.2": Published(
        configs.DEEPSEEK_V3_2, PARTS, _UE8M0, {_WITH_INDEXER: _FP8_BLOCKS_IN_POWERS}, **_DEEPSEEKS_HEAD
    ),
    "moonshotai/Kimi-K2.5": Published(
        configs.KIMI_K2_5,
        PARTS,
        schemes.compressed(
            "pack-quantized",
            schemes.INT4_GROUPS | {"group_size": 32},
            ignore=["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|down)_proj.*"],
        ),
        {_EXPERTS: partial(quantisers.packed_int4, group=32)},
        stated_in="text_config",
        renamed=_TEXT_MODEL_FIRST | {r"^vision_tower\.": "model.vision_tower."},
    ),
    "zai-org/GLM-4.5-Air": Published(configs.GLM_4_5_AIR, PARTS, **_DEEPSEEKS_HEAD),
    "zai-org/GLM-4.5V": Published(
        configs.GLM_4_5V,
        NONE,
        renamed={r"^model\.layers\.": "model.language_model.layers."},
        **_DEEPSEEKS_HEAD | {"head_layer": _SPARSE | {"model_type": "glm4_moe", "rope_scaling": None}},
    ),
    "zai-org/GLM-4.7-FP8": Published(
        configs.GLM_4_7, PARTS, _COMPRESSED_FP8(), {_PROJECTIONS: quantisers.fp8_rows}, **_DEEPSEEKS_HEAD
    ),
    "zai-org/GLM-4.7-Flash": Published(configs.GLM_4_7_FLASH, PARTS, **_DEEPSEEKS_HEAD | {"head_layer": _ONE_SPARSE}),
    "zai-org/GLM-5-FP8": Published(
        configs.GLM_5,
        FILE,
        schemes.FP8_BLOCKS | {"modules_to_not_convert": ["lm_head", "model.layers.0.self_attn.indexers_proj"]},
        {_WITH_INDEXER: quantisers.fp8_blocks},
        head=DEEPSEEK,
        head_layer=_SPARSE,
    ),
    "nvidia/GLM-5.2-NVFP4": Published(
        configs.GLM_5_2,
        FILE,
        schemes.modelopt("NVFP4", _ALL_IN_FP4, ignore=["lm_head", "model.layers.0*", "model.layers.2*"]),
        {rf"layers\.1\.mlp{_EXPERTS}": quantisers.modelopt_nvfp4},
        head=DEEPSEEK,
        head_layer=_ONE_SPARSE | {"indexer_types": ["full"], "layer_types": None},
    ),
    "openai/gpt-oss-20b": Published(
        configs.GPT_OSS,
        FILE,
        {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]},
        {r"experts\.\w+_proj$": quantisers.mxfp4},
        stacked="experts",
    ),
    "google/gemma-3-27b-it": Published(configs.GEMMA_3, PARTS, renamed=_SIGLIP),
    "unsloth/gemma-3-27b-it-bnb-4bit": Published(
        configs.GEMMA_3, NONE, schemes.NESTED_NF4, {rf"{_PROJECTIONS}|mlp\.fc": quantisers.nested_nf4}, renamed=_SIGLIP
    ),
    "google/gemma-4-E2B-it": Published(configs.GEMMA_4_EDGE, NONE, extras=_UNUSED_KEYS_AND_VALUES),
    "nvidia/Gemma-4-26B-A4B-NVFP4": Published(
        configs.GEMMA_4_MOE,
        FILE,
        schemes.modelopt("NVFP4", _ALL_IN_FP4, ignore=["lm_head", "model.embed_vision*", "model.vision_tower*"]),
        {_EXPERTS: quantisers.modelopt_nvfp4},
    ),
    "RedHatAI/Mistral-Nemo-Instruct-2407-quantized.w4a16": Published(
        configs.MISTRAL | {"head_dim": 32},
        NONE,
        schemes.compressed("pack-quantized", schemes.INT4_GROUPS | {"group_size": 128}),
        {_PROJECTIONS: partial(quantisers.packed_int4, group=128)},
    ),
    "mistralai/Ministral-3-8B-Instruct-2512": Published(
        configs.MINISTRAL_3,
        PARTS,
        {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None, "dequantize": False},
        {
            rf"^language_model.*{_PROJECTIONS}": partial(
                quantisers.fp8_tensor, names=("weight_scale_inv", "activation_scale"), scale_type=torch.bfloat16
            )
        },
        renamed=_TEXT_MODEL_FIRST,
    ),
    "mistralai/Mixtral-8x7B-v0.1": Published(configs.MIXTRAL, FILE, renamed=_MIXTRAL_NAMES),
    "unsloth/phi-4-bnb-4bit": Published(configs.PHI_4, NONE, schemes.NESTED_NF4, {_PROJECTIONS: quantisers.nested_nf4}),
    "microsoft/Phi-4-mini-instruct": Published(configs.PHI_4_MINI, PARTS),
    "MiniMaxAI/MiniMax-M2.5": Published(
        configs.MINIMAX_M2,
        PARTS,
        schemes.FP8_BLOCKS | {"fmt": "float8_e4m3fn", "modules_to_not_convert": ["gate", "lm_head"]},
        {rf"{_PROJECTIONS}|{_EXPERTS}": quantisers.fp8_blocks},
        renamed=_MIXTRAL_NAMES,
    ),
    "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": Published(configs.NEMOTRON_3_NANO, FILE, renamed=_BACKBONE),
    "nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-FP8": Published(
        configs.NEMOTRON_3_SUPER,
        PARTS,
        schemes.modelopt_file("FP8"),
        {r"^backbone.*(experts\.|mixer\.(in|out)_proj)": quantisers.fp8_tensor},
        stated_in="hf_quant_config.json",
        renamed=_BACKBONE,
        extras=_CACHE_SCALES,
        head=NEMOTRON,
        head_layer={"hybrid_override_pattern": "*E", "num_hidden_layers": 2},
    ),
    "ibm-granite/granite-4.0-h-tiny": Published(configs.GRANITE_4, PARTS, renamed=_GRANITE_NAMES, stacked="experts"),
    "LiquidAI/LFM2-1.2B": Published(configs.LFM2, PARTS),
    "LiquidAI/LFM2-8B-A1B": Published(configs.LFM2_MOE, NONE, renamed=_NUMBERED),
    "allenai/Olmo-3-7B-Instruct": Published(configs.OLMO_3, PARTS),
    "HuggingFaceTB/SmolLM3-3B": Published(configs.SMOLLM_3, FILE),
    "baidu/ERNIE-4.5-21B-A3B-PT": Published(
        configs.ERNIE_4_5,
        PARTS,
        renamed={r"mlp\.gate\.moe_statics": "mlp.moe_statics"},
        head=ERNIE,
        head_layer={"moe_layer_end_index": 0},
    ),
}
