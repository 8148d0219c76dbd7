"""A tiny random model of any type in transformers, which keeps each kind of layer that the type's default has."""

import importlib

import torch
import transformers

from autodeploy.factories.target.state_tracing import has_states
from tests.models import randomised

LAYERS = 4
# Windows and periods are longer than the check that ends compiling, so that only a longer comparison sees them.
SIZES = {
    256: "vocab_size unpadded_vocab_size vocab_size_per_layer_input decoder_vocab_size",
    128: "max_position_embeddings n_positions max_seq_len max_target_positions",
    88: "intermediate_size n_inner ffn_dim ffn_hidden_size decoder_ffn_dim encoder_ffn_dim dff d_inner "
    "intermediate_size_mlp dense_intermediate_size prefix_dense_intermediate_size",
    64: "hidden_size n_embd d_model embedding_size word_embed_proj_dim emb_dim embed_dim lru_width "
    "index_topk indexer_budget input_embedding_size output_embedding_size attention_hidden_size",
    40: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size expert_intermediate_size linear_value_head_dim",
    24: "kv_lora_rank q_lora_rank o_lora_rank",
    19: "attention_chunk_size",
    17: "sliding_window window_size local_attention attention_window_size sliding_window_size",
    16: "head_dim global_head_dim kv_channels qk_nope_head_dim index_head_dim hidden_size_per_layer_input "
    "linear_key_head_dim laurel_rank dim_head mamba_d_state state_size ssm_state_size "
    "keep_window_size mamba_chunk_size chunk_size",
    14: "floor_scale",
    12: "v_head_dim",
    8: "num_experts num_local_experts n_routed_experts moe_num_experts qk_rope_head_dim rotary_dim",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads attention_heads "
    "index_n_heads linear_num_value_heads",
    2: "num_key_value_heads num_kv_heads num_experts_per_tok moe_k moe_topk top_k_experts n_group zero_expert_num "
    "num_global_key_value_heads linear_num_key_heads",
    1: "first_k_dense_replace topk_group num_dense_layers",
    0: "num_kv_shared_layers",
}
SHRUNK = {name: size for size, names in SIZES.items() for name in names.split()}
DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers", "depth")
UNSET_MEANS_BROKEN = (
    "num_experts",
    "num_experts_per_tok",
    "n_routed_experts",
    "num_key_value_heads",
    "n_group",
    "topk_group",
)
INDEXER = {"n_heads": 4, "kv_heads": 1, "head_dim": 16, "budget": 64, "compress_ratio": 4}
MAMBA2 = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_n_groups": 2}
# For the types whose fields must agree with each other in further ways.
SPECIAL = {
    **{name: {"head_dim": 16} for name in ("ministral", "hunyuan_v1_dense", "hunyuan_v1_moe")},
    "bamba": MAMBA2 | {"attn_layer_indices": [1]},
    "granitemoehybrid": MAMBA2 | {"layer_types": ["linear_attention", "full_attention"] * 2},
    "falcon_h1": MAMBA2 | {"mamba_d_ssm": 128, "ssm_multipliers": [0.9, 1.1, 0.8, 1.2, 0.7]},
    "nemotron_h": {"mamba_num_heads": 8, "mamba_head_dim": 12, "n_groups": 2},
    "kimi_linear": {"linear_num_heads": 4, "linear_head_dim": 16},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "dots1": {"n_shared_experts": 1},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 40, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "mamba2": {"num_heads": 8, "n_groups": 1},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 8, "layers_block_type": None, "attn_layer_period": 3, "attn_layer_offset": 1},
    "emu3": {"vocabulary_map": {"<|extra_200|>": 3, "<image>": 255}},
    "zaya": {"num_experts_per_tok": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "minimax_m3_vl_text": {"layer_types": ["full_attention", "indexed_attention"] * 2, "index_n_heads": 2},
    "dory": {"initializer_range": 0.15},  # It divides weights by this, and any less would make it chaotic.
    "reformer": {"is_decoder": True, "axial_pos_embds": False},
    "qwen4_exp_text": {f"indexer_{name}": size for name, size in INDEXER.items()},
    "kolibri1_1": {"index_num_heads": 1, "index_layers": None, "kv_source_layers": None},
    "bailing_hybrid": {"n_group": 2, "topk_group": 1},
    "zamba2": {"attention_hidden_size": 128, "attention_head_dim": 32, "kv_channels": 16},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
}


def _kept_layers(lists, depth):
    """The first of each kind of layer, and then the earliest others."""
    lists = [per_layer for per_layer in lists if len(set(map(repr, per_layer))) <= LAYERS]
    kinds = {repr([per_layer[layer] for per_layer in lists]): layer for layer in reversed(range(depth))}
    order = dict.fromkeys([*sorted(kinds.values()), *range(depth)])
    return sorted(list(order)[:LAYERS])


def _fields(default):
    given = {name: value for name, value in vars(default).items() if not name.startswith("_")}
    depth = next((given[name] for name in DEPTHS if isinstance(given.get(name), int)), 0)
    lists = {name: value for name, value in given.items() if isinstance(value, list) and len(value) == depth > LAYERS}
    kept = _kept_layers(lists.values(), depth)
    fields = {name: [values[layer] for layer in kept] for name, values in lists.items()}
    for name, value in given.items():
        if isinstance(value, transformers.PreTrainedConfig):
            fields[name] = _fields(value) | ({"model_type": value.model_type} if value.model_type else {})
        elif name in SHRUNK and (type(value) is int or (value is None and name in UNSET_MEANS_BROKEN)):
            fields[name] = SHRUNK[name] if value != 0 else 0
        elif name in SHRUNK and name in lists:
            fields[name] = [SHRUNK[name]] * LAYERS
        elif name in DEPTHS and isinstance(value, int):
            fields[name] = min(value, LAYERS)
        elif name.endswith(("_token_id", "_token_index")) and value is not None:
            fields[name] = 1 if name.startswith(("pad", "bos", "eos")) else 255
    if "kv_lora_rank" in fields:
        fields |= {"num_key_value_heads": 4} | ({"head_dim": 8} if "head_dim" in fields else {})
    elif "v_head_dim" in fields:
        fields["v_head_dim"] = 16
    return fields


def needs_newer_transformers(model_type):
    """Older releases compute these families' attention outside their interface, so that they are refused."""
    if model_type not in ("falcon", "gptj"):
        return False
    module = importlib.import_module(f"transformers.models.{model_type}.modeling_{model_type}")
    return not hasattr(module, "ALL_ATTENTION_FUNCTIONS")


def _randomised_hybrid(model):
    """Closer to a trained one. Its time steps are short, since a state that soon forgets would hide a stale one.

    Norms that add 1 to their weight scale by about 1. Twice that makes transformers' own two paths differ by 7e-4.
    """
    centred = [
        parameter
        for name, parameter in model.named_parameters()
        if name.endswith("norm.weight") and not parameter.any()
    ]
    steps = [parameter for name, parameter in model.named_parameters() if name.endswith(("dt_bias", "dt_proj.bias"))]
    randomised(model)
    with torch.no_grad():
        for parameter in centred:
            parameter -= 1
        for parameter in steps:
            parameter -= 4
    return model


def tiny_of(model_type, **overrides):
    kind = transformers.CONFIG_MAPPING[model_type]
    config = kind(**_fields(kind()) | SPECIAL.get(model_type, {}) | overrides)
    has_vision = kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and config.sub_configs
    auto = transformers.AutoModelForImageTextToText if has_vision else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        if (count := sum(parameter.numel() for parameter in auto.from_config(config).parameters())) > 4e7:
            raise ValueError(f"it still has {count:,} parameters")
    torch.manual_seed(0)
    options = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
    model = auto.from_config(config, **options)
    return _randomised_hybrid(model) if has_states(model) else randomised(model)
