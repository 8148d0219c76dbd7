"""Each family's config.json, shrunk. Fields keep their published spelling, and their values unless they are sizes.

Widths stay multiples of 128, as groups and blocks of scales need, and latent attention keeps its heads' sizes. Each
kind of layer occurs once. Windows are short enough for a test to pass them.
"""

_SIZES = {
    **{"vocab_size": 272, "hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 2},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0},
    **{"torch_dtype": "bfloat16", "tie_word_embeddings": False, "max_position_embeddings": 131072},
}
_WINDOW = 12
_SLIDING_THEN_FULL = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": _WINDOW}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 128}
TIED = {"tie_word_embeddings": True}


def _config(model_type, *parts, **fields):
    return {"model_type": model_type} | {
        name: value for part in (_SIZES, *parts, fields) for name, value in part.items()
    }


def _wrapper(model_type, text, vision, **fields):
    parts = {"text_config": text, "vision_config": vision}
    return {"model_type": model_type, "dtype": "bfloat16", "image_token_id": 260} | parts | fields


def _own_code(module, name):
    """Transformers runs its own classes instead, if it knows the `model_type`."""
    classes = {"AutoConfig": f"configuration_{module}.{name}Config"}
    return {"auto_map": classes | {"AutoModelForCausalLM": f"modeling_{module}.{name}ForCausalLM"}}


def _yarn(factor, original, **fields):
    scaling = {"factor": factor, "original_max_position_embeddings": original, "beta_fast": 32, "beta_slow": 1}
    return {"max_position_embeddings": int(factor * original), "rope_scaling": scaling | fields}


def _llama3_rope(factor, high):
    scaling = {"rope_type": "llama3", "factor": factor, "low_freq_factor": 1.0, "high_freq_factor": high}
    return {"rope_theta": 5e5, "rope_scaling": scaling | {"original_max_position_embeddings": 8192}}


_TOWER = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
_PATCHES = {"image_size": 28, "patch_size": 14}

LLAMA_3_1 = _config("llama", _llama3_rope(8.0, 4.0), rms_norm_eps=1e-5, pretraining_tp=1, mlp_bias=False)
LLAMA_3_2 = LLAMA_3_1 | _llama3_rope(32.0, 4.0) | TIED | {"head_dim": 64}
_LLAMA_4 = _config(
    "llama4_text",
    {"head_dim": 64, "intermediate_size": 128, "intermediate_size_mlp": 384, "attention_chunk_size": _WINDOW},
    {"num_local_experts": 4, "num_experts_per_tok": 1, "no_rope_layers": [1, 0]},
)
_LLAMA_4_VISION = _TOWER | _PATCHES | dict.fromkeys(["vision_output_dim", "projector_input_dim"], 64)
_LLAMA_4_VISION["projector_output_dim"] = 64
_SCOUT = _llama3_rope(16.0, 1.0) | {"interleave_moe_layer_step": 1, "max_position_embeddings": 10485760}
_MAVERICK = {"interleave_moe_layer_step": 2, "use_qk_norm": False, "rope_theta": 5e5, "rope_scaling": None}
LLAMA_4_SCOUT = _wrapper("llama4", _LLAMA_4 | _SCOUT, _LLAMA_4_VISION)
LLAMA_4_MAVERICK = _wrapper("llama4", _LLAMA_4 | _MAVERICK, _LLAMA_4_VISION)

_QWEN = {"rope_theta": 1000000, "rope_scaling": None, "use_sliding_window": False, "max_window_layers": 2}
QWEN_2_5 = _config("qwen2", _QWEN, sliding_window=131072, max_position_embeddings=32768, torch_dtype="float16")
QWEN_3 = _config("qwen3", _QWEN, head_dim=128, sliding_window=None, max_position_embeddings=40960)
_QWEN_EXPERTS = _EXPERTS | {"num_experts": 4, "mlp_only_layers": []}
QWEN_3_MOE = QWEN_3 | _QWEN_EXPERTS | {"model_type": "qwen3_moe", "decoder_sparse_step": 1, "norm_topk_prob": True}
_GATED_DELTA = {
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 32, "linear_value_head_dim": 32},
    **{"linear_conv_kernel_dim": 4, "full_attention_interval": 2, "head_dim": 64, "max_position_embeddings": 262144},
}
_SHARED_EXPERT = _QWEN_EXPERTS | {"shared_expert_intermediate_size": 128}
QWEN_3_NEXT = _config("qwen3_next", _GATED_DELTA, _SHARED_EXPERT, partial_rotary_factor=0.25, rope_theta=10000000)
_QWEN_ROPE = {"rope_type": "default", "rope_theta": 10000000, "partial_rotary_factor": 0.25}
_QWEN_3_5 = _GATED_DELTA | {
    **{"layer_types": ["linear_attention", "full_attention"], "attn_output_gate": True, "mamba_ssm_dtype": "float32"},
    **{"mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False},
    "rope_parameters": _QWEN_ROPE | {"mrope_interleaved": True, "mrope_section": [3, 3, 2]},
}
_QWEN_VISION = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 256}
_QWEN_VISION |= {"patch_size": 4, "num_position_embeddings": 16, "deepstack_visual_indexes": []}
_QWEN_3_5_MOE = _config("qwen3_5_moe_text", _QWEN_3_5, _SHARED_EXPERT)
QWEN_3_5_MOE = _wrapper("qwen3_5_moe", _QWEN_3_5_MOE, _QWEN_VISION | {"model_type": "qwen3_5_moe"})
QWEN_3_6 = _wrapper("qwen3_5", _config("qwen3_5_text", _QWEN_3_5, output_gate_type="swish"), _QWEN_VISION)
QWEN_3_8 = _QWEN_3_5_MOE | {"rope_parameters": _QWEN_ROPE, "output_gate_type": "swish"}

_ROUTED = _EXPERTS | {
    **{"n_routed_experts": 4, "n_shared_experts": 1, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1},
    **{"norm_topk_prob": True, "routed_scaling_factor": 2.5, "num_nextn_predict_layers": 1},
}
_LATENT = {
    **{"num_attention_heads": 2, "num_key_value_heads": 2, "q_lora_rank": 128, "kv_lora_rank": 256},
    **{"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
    **{"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1, "ep_size": 1},
}
_INDEXER = {"index_n_heads": 2, "index_head_dim": 128, "index_topk": 2048}
_MSCALE = {"type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0}
_DEEPSEEK = _ROUTED | _LATENT | _yarn(40, 4096, **_MSCALE) | {"n_routed_experts": 8, "n_group": 2, "rope_theta": 10000}
DEEPSEEK_V3 = _config("deepseek_v3", _DEEPSEEK, _own_code("deepseek", "DeepseekV3"))
DEEPSEEK_V3_2 = _config("deepseek_v32", _DEEPSEEK, _INDEXER)
_KIMI = DEEPSEEK_V3 | _ROUTED | _yarn(64.0, 4096, **_MSCALE)
_KIMI |= {"rope_theta": 5e4, "routed_scaling_factor": 2.827, "num_nextn_predict_layers": 0}
KIMI_K2 = _KIMI | {"model_type": "kimi_k2", "architectures": ["DeepseekV3ForCausalLM"]}
KIMI_K2_5 = _wrapper("kimi_k25", KIMI_K2, _TOWER, **_own_code("kimi_k25", "KimiK25"))

_GLM_4_5 = _ROUTED | {"head_dim": 128, "partial_rotary_factor": 0.5, "attention_bias": True, "rope_theta": 1000000}
GLM_4_5_AIR = _config("glm4_moe", _GLM_4_5, use_qk_norm=False, routed_scaling_factor=1.0)
GLM_4_7 = _config("glm4_moe", _GLM_4_5, use_qk_norm=True)
_GLM_LATENT = _ROUTED | _LATENT | {"qk_nope_head_dim": 192, "v_head_dim": 256, "max_position_embeddings": 202752}
GLM_4_7_FLASH = _config("glm4_moe_lite", _GLM_LATENT, routed_scaling_factor=1.8, rope_theta=1000000)
GLM_5 = _config(
    "glm_moe_dsa",
    _GLM_LATENT | _INDEXER,
    {"head_dim": 64, "qk_head_dim": 256, "rope_interleave": True, "indexer_rope_interleave": True},
    rope_parameters={"rope_type": "default", "rope_theta": 1000000},
)
GLM_5_2 = GLM_5 | {
    **{"head_dim": 192, "num_experts": 4, "index_share_for_mtp_iteration": True, "indexer_types": ["full", "shared"]},
    **{"layer_types": ["deepseek_sparse_attention"] * 2, "mlp_layer_types": ["dense", "sparse"]},
}
_GLM_4_5V = GLM_4_5_AIR | {"model_type": "glm4v_moe_text", "rope_theta": 1e4}
_GLM_4_5V["rope_scaling"] = {"rope_type": "default", "mrope_section": [8, 12, 12]}
_GLM_VISION = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 256}
GLM_4_5V = _wrapper("glm4v_moe", _GLM_4_5V, _GLM_VISION | _PATCHES)

GPT_OSS = _config(
    "gpt_oss",
    _SLIDING_THEN_FULL | _yarn(32.0, 4096, rope_type="yarn", truncate=False),
    {"head_dim": 64, "intermediate_size": 256, "attention_bias": True, "rope_theta": 150000, "swiglu_limit": 7.0},
    {"num_local_experts": 4, "num_experts_per_tok": 2, "experts_per_token": 2, "initial_context_length": 4096},
)

_GEMMA = _SLIDING_THEN_FULL | TIED | {"head_dim": 64, "hidden_activation": "gelu_pytorch_tanh"}
_GEMMA_3 = {"query_pre_attn_scalar": 168, "rope_theta": 1000000, "rope_local_base_freq": 10000}
GEMMA_3 = _wrapper(
    "gemma3",
    _config("gemma3_text", _GEMMA, _GEMMA_3, rope_scaling={"rope_type": "linear", "factor": 8.0}),
    _TOWER | _PATCHES | {"model_type": "siglip_vision_model", "vision_use_head": False},
    mm_tokens_per_image=4,
)
_GEMMA_4 = _config(
    "gemma4_text",
    _GEMMA | {"global_head_dim": 128, "final_logit_softcapping": 30.0, "vocab_size_per_layer_input": 272},
    rope_parameters={
        "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    },
)
_GEMMA_4_MOE = {
    **{"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 128},
    **{"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0},
    **{"use_bidirectional_attention": "vision", "num_kv_shared_layers": 0},
}
_GEMMA_4_EDGE = {
    **{"num_hidden_layers": 4, "layer_types": _GEMMA["layer_types"] * 2, "num_kv_shared_layers": 2},
    **{"hidden_size_per_layer_input": 32, "use_double_wide_mlp": True, "num_key_value_heads": 1},
}
_GEMMA_4_VISION = _TOWER | {"num_key_value_heads": 2, "head_dim": 32, "position_embedding_size": 16, "patch_size": 4}
GEMMA_4_MOE = _wrapper("gemma4", _GEMMA_4 | _GEMMA_4_MOE, _GEMMA_4_VISION | {"standardize": True}, audio_config=None)
GEMMA_4_EDGE = _wrapper("gemma4", _GEMMA_4 | _GEMMA_4_EDGE, _GEMMA_4_VISION | {"use_clipped_linears": True})

_MISTRAL = {"rope_theta": 1e6, "sliding_window": None, "max_position_embeddings": 32768, "rms_norm_eps": 1e-5}
MISTRAL = _config("mistral", _MISTRAL)
MIXTRAL = _config("mixtral", _MISTRAL, num_local_experts=4, num_experts_per_tok=2, intermediate_size=128)
# The original length is 16384. Beyond it, queries are scaled up.
_MINISTRAL_ROPE = _yarn(16.0, 16, rope_type="yarn", rope_theta=1e6, llama_4_scaling_beta=0.1, **_MSCALE)
MINISTRAL_3 = _wrapper(
    "mistral3",
    _config("ministral3", head_dim=128, max_position_embeddings=256, rope_parameters=_MINISTRAL_ROPE["rope_scaling"]),
    _TOWER | _PATCHES | {"model_type": "pixtral", "head_dim": 32},
    tie_word_embeddings=False,
)

PHI_4 = _config("phi3", rope_theta=250000, max_position_embeddings=16384, original_max_position_embeddings=16384)
# The original length is 4096.
PHI_4_MINI = _config(
    "phi3",
    TIED | _own_code("phi3", "Phi3"),
    {"max_position_embeddings": 1024, "original_max_position_embeddings": 32, "partial_rotary_factor": 0.75},
    {"sliding_window": 262144, "rope_theta": 1e4, "full_attn_mod": 1, "interpolate_factor": 1, "lm_head_bias": False},
    rope_scaling={"type": "longrope", "short_factor": [1.0] * 24, "long_factor": [1.18**pair for pair in range(24)]},
)

MINIMAX_M2 = _config(
    "minimax_m2",
    _own_code("minimax_m2", "MiniMaxM2"),
    {"head_dim": 128, "rotary_dim": 64, "rope_theta": 5000000, "use_qk_norm": True, "qk_norm_type": "per_layer"},
    {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 128, "shared_intermediate_size": 0},
    {"use_routing_bias": True, "scoring_func": "sigmoid", "use_mtp": True, "num_mtp_modules": 3},
)

NEMOTRON_3_NANO = _config(
    "nemotron_h",
    _own_code("nemotron_h", "NemotronH") | _EXPERTS,
    {"hybrid_override_pattern": "M*E", "num_hidden_layers": 3, "head_dim": 128, "mlp_hidden_act": "relu2"},
    {"mamba_num_heads": 4, "mamba_head_dim": 64, "n_groups": 2, "ssm_state_size": 16, "chunk_size": 16},
    {"time_step_min": 0.001, "time_step_max": 0.1, "time_step_floor": 0.0001, "conv_kernel": 4, "expand": 2},
    {"n_routed_experts": 4, "n_shared_experts": 1, "moe_shared_expert_intermediate_size": 256},
    {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.5, "layer_norm_epsilon": 1e-5},
)
NEMOTRON_3_SUPER = NEMOTRON_3_NANO | {
    **{"moe_latent_size": 128, "routed_scaling_factor": 5.0, "time_step_limit": [0.0, float("inf")]},
    **{"num_nextn_predict_layers": 1, "mtp_hybrid_override_pattern": "*E"},
}

GRANITE_4 = _config(
    "granitemoehybrid",
    TIED | {"layer_types": ["mamba", "attention"], "position_embedding_type": "nope"},
    {"mamba_n_heads": 8, "mamba_d_head": 64, "mamba_n_groups": 1, "mamba_d_state": 16, "mamba_chunk_size": 16},
    {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 128, "shared_intermediate_size": 256},
    {"embedding_multiplier": 12, "attention_multiplier": 0.0078125, "residual_multiplier": 0.22, "logits_scaling": 6},
)

_LFM2 = {"conv_L_cache": 3, "conv_bias": False, "norm_eps": 1e-5, "rope_theta": 1e6} | TIED
LFM2 = _config(
    "lfm2",
    _LFM2 | {"full_attn_idxs": [1], "block_ff_dim": 560, "block_auto_adjust_ff_dim": True},
    {"block_ffn_dim_multiplier": 1.0, "block_multiple_of": 128},
)
LFM2_MOE = _config("lfm2_moe", _LFM2, _EXPERTS, layer_types=["conv", "full_attention"], num_dense_layers=1)
LFM2_MOE |= {"num_experts": 4, "use_expert_bias": True}

_OLMO_ROPE = _yarn(8.0, 8192, rope_type="yarn", attention_factor=1.2079441541679836)
OLMO_3 = _config("olmo3", _SLIDING_THEN_FULL, _OLMO_ROPE, rope_theta=500000, num_key_value_heads=4)
SMOLLM_3 = _config("smollm3", TIED, no_rope_layers=[1, 0], rope_theta=5e6, use_cache=False, pretraining_tp=2)
ERNIE_4_5 = _config(
    "ernie4_5_moe",
    TIED | {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 128, "moe_num_shared_experts": 2},
    {"moe_layer_start_index": 1, "moe_layer_end_index": 1, "moe_layer_interval": 1, "moe_use_aux_free": True},
    {"num_nextn_predict_layers": 1, "use_bias": False, "rope_theta": 500000},
)
