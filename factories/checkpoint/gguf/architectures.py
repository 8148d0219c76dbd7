"""Facts about each GGUF architecture: what the converter did to its tensors, and what its files leave unsaid."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from gguf import ExpertGatingFuncType, PoolingType

from autodeploy.base.errors import UnsupportedModelError, embedding_model_error
from autodeploy.factories.checkpoint.gguf import hybrid_fields as hybrid
from autodeploy.factories.checkpoint.gguf.attention_fields import gemma, heads, rope, windows
from autodeploy.factories.checkpoint.gguf.keys import Config, Keys

_MLP = {"feed_forward_length": "intermediate_size"}
_RMS_EPSILON = "attention.layer_norm_rms_epsilon"
_EMBEDDING_POOLINGS = PoolingType.MEAN, PoolingType.CLS, PoolingType.LAST
# Keys that change nothing in any architecture when they have these values.
_NEUTRAL = {
    "attention.causal": True,
    "expert_count": 0,
    "expert_used_count": 0,
    "expert_group_count": 1,
    "expert_group_used_count": 1,
    "expert_shared_feed_forward_length": 0,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
    "rope.scaling.finetuned": True,
}


class Architecture(NamedTuple):
    """`model_type` is transformers' name, or empty if only `hf_config_path` can give the config."""

    model_type: str = ""
    interleaves_heads: bool = False  # In the query and key projections, each head's two halves take turns.
    adds_one_to_norms: bool = False  # But for the gated norm of a recurrent layer.
    interleaves_gate_up: bool = False  # In transformers' experts, which also have their inputs first.
    gates_attention: bool = False  # The query projection also gives a gate, so it has twice the rows.
    tiles_value_heads: bool = False  # A recurrent layer has each key head's first value head, then each one's second.
    sizes: Mapping[str, str] = _MLP  # The config's field for each metadata key that must hold a positive integer.
    fields: Mapping[str, str] = {}  # The same for keys that may be absent.
    epsilon: tuple[str, str] = _RMS_EPSILON, "rms_norm_eps"  # The key and the field.
    derived: Sequence[Callable[[Keys, Config], Config]] = heads, rope  # These give the other fields, in turn.
    implied: Mapping[str, Any] = {}  # Values of the config that the file has no key for.
    folded: Mapping[str, Any] = {}  # Multipliers that are in the weights now, so the original config's no longer hold.
    neutral: Mapping[str, Any] = {}  # Keys that change nothing when they have these values.
    unused: Collection[str] = ()  # Keys that change nothing whatever their values.

    def consequential(self, keys: Config) -> Config:
        """Without the neutral and the unused."""
        neutral = {**_NEUTRAL, **self.neutral}
        return {key: value for key, value in keys.items() if key not in self.unused and neutral.get(key) != value}


_EXPERTS = {"expert_count": "num_local_experts", "expert_used_count": "num_experts_per_tok"}
_NARROW_EXPERTS = _EXPERTS | {"expert_count": "num_experts", "expert_feed_forward_length": "moe_intermediate_size"}
_WINDOW = {"attention.sliding_window": "sliding_window"}
_MULTIPLIERS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_SIGMOID_ROUTER = {"expert_gating_func": ExpertGatingFuncType.SIGMOID}
_NO_ROPE = "rope.dimension_count", "rope.freq_base", "rope.scaling.finetuned"


def _ssm(*fields: str) -> dict[str, str]:
    """Every kind of recurrent layer uses the same keys. Where it has heads, `time_step_rank` is their number."""
    keys = "ssm.conv_kernel", "ssm.state_size", "ssm.time_step_rank", "ssm.group_count"
    return dict(zip(keys, fields, strict=False))


_DELTA_NET = _ssm("linear_conv_kernel_dim", "linear_key_head_dim", "linear_num_value_heads", "linear_num_key_heads")
_MAMBA2_LAYERS = _ssm("mamba_d_conv", "mamba_d_state", "mamba_n_heads", "mamba_n_groups")
_QWEN_EXPERTS = _NARROW_EXPERTS | {"expert_shared_feed_forward_length": "shared_expert_intermediate_size"}

_QWEN35 = Architecture(
    "qwen3_5_text",
    adds_one_to_norms=True,
    gates_attention=True,
    tiles_value_heads=True,
    sizes=_MLP | _DELTA_NET,
    derived=(hybrid.delta_net, heads, rope),
    unused=("rope.dimension_sections",),  # In text, the sections all turn by the same position.
)
_LFM2 = Architecture(
    "lfm2",
    sizes=_MLP | {"shortconv.l_cache": "conv_L_cache"},
    epsilon=(_RMS_EPSILON, "norm_eps"),
    derived=(partial(hybrid.attention_layers, other="conv"), heads, rope),
    implied={"block_auto_adjust_ff_dim": False},
)
_NEMOTRON = Architecture(
    "nemotron_h",
    interleaves_heads=True,
    sizes=_ssm("conv_kernel", "ssm_state_size", "mamba_num_heads", "n_groups"),
    epsilon=("attention.layer_norm_epsilon", "layer_norm_epsilon"),
    derived=(hybrid.nemotron, heads),
    unused=(*_NO_ROPE, _RMS_EPSILON),
)
_GRANITE_HYBRID = Architecture(
    "granitemoehybrid",
    interleaves_heads=True,
    sizes=_MLP | _MAMBA2_LAYERS | {"expert_shared_feed_forward_length": "shared_intermediate_size"},
    fields=_EXPERTS | _MULTIPLIERS,
    derived=(hybrid.granite, heads, hybrid.without_rope),
    implied={"num_local_experts": 0},
    unused=_NO_ROPE,
)
_MAMBA = Architecture(
    "mamba",
    sizes=_ssm("conv_kernel", "state_size", "time_step_rank"),
    epsilon=(_RMS_EPSILON, "layer_norm_epsilon"),
    derived=(hybrid.mamba,),
    neutral={"feed_forward_length": 0, "attention.head_count": 0},
    unused=("context_length", "ssm.dt_b_c_rms"),  # The converter makes up the length.
)

_ARCHITECTURES = {
    "llama": Architecture("llama", interleaves_heads=True),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "qwen3moe": Architecture("qwen3_moe", fields=_NARROW_EXPERTS, implied={"norm_topk_prob": True}),
    "gemma3": Architecture(
        "gemma3_text",
        adds_one_to_norms=True,
        fields=_WINDOW | {"final_logit_softcapping": "final_logit_softcapping"},
        # Ollama's files state neither RoPE's base nor its scaling.
        derived=(heads, partial(rope, default_base=None), partial(windows, period=6), gemma),
    ),
    "phi3": Architecture("phi3", fields=_WINDOW),
    "smollm3": Architecture(
        "smollm3",
        interleaves_heads=True,
        fields={"attention.rope_pattern": "no_rope_layers"},
        implied={"no_rope_layer_interval": 4},
    ),
    "granite": Architecture("granite", interleaves_heads=True, fields=_MULTIPLIERS),
    "gpt-oss": Architecture(
        "gpt_oss",
        interleaves_gate_up=True,
        fields=_EXPERTS | _WINDOW | {"expert_feed_forward_length": "intermediate_size"},
        derived=(heads, rope, partial(windows, period=2)),
    ),
    "gemma2": Architecture(adds_one_to_norms=True),
    "qwen2moe": Architecture(),
    "qwen35": _QWEN35,
    "qwen35moe": _QWEN35._replace(
        model_type="qwen3_5_moe_text", sizes=_DELTA_NET | _QWEN_EXPERTS, unused=(*_QWEN35.unused, *_MLP)
    ),
    "qwen3next": _QWEN35._replace(
        model_type="qwen3_next",
        tiles_value_heads=False,
        sizes=_MLP | _DELTA_NET | _QWEN_EXPERTS,
        implied={"norm_topk_prob": True},
    ),
    "lfm2": _LFM2,
    "lfm2moe": _LFM2._replace(
        model_type="lfm2_moe",
        sizes={**_LFM2.sizes, **_NARROW_EXPERTS},
        fields={"expert_weights_scale": "routed_scaling_factor"},
        derived=(*_LFM2.derived, hybrid.lfm2_experts),
        implied={"norm_topk_prob": True, "routed_scaling_factor": 1.0},
        neutral=_SIGMOID_ROUTER,
    ),
    "nemotron_h": _NEMOTRON,
    "nemotron_h_moe": _NEMOTRON._replace(
        sizes={
            **_NEMOTRON.sizes,
            **_NARROW_EXPERTS,
            "expert_count": "n_routed_experts",
            "expert_shared_feed_forward_length": "moe_shared_expert_intermediate_size",
        },
        fields={
            "expert_shared_count": "n_shared_experts",
            "expert_weights_norm": "norm_topk_prob",
            "expert_weights_scale": "routed_scaling_factor",
            "expert_group_count": "n_group",
            "expert_group_used_count": "topk_group",
            "moe_latent_size": "moe_latent_size",
        },
        implied={"norm_topk_prob": False},
        neutral=_SIGMOID_ROUTER,
    ),
    "granitehybrid": _GRANITE_HYBRID,
    "falcon-h1": Architecture(
        "falcon_h1",
        sizes=_MLP | _MAMBA2_LAYERS,
        derived=(hybrid.falcon_h1, heads, rope),
        implied={"mamba_norm_before_gate": False},
        folded={
            **{f"{part}_multiplier": 1.0 for part in ("embedding", "lm_head", "key")},
            **{f"{part}_{side}_multiplier": 1.0 for part in ("attention", "ssm") for side in ("in", "out")},
            "mlp_multipliers": [1.0] * 2,
            "ssm_multipliers": [1.0] * 5,
        },
    ),
    "mamba": _MAMBA,
    "mamba2": _MAMBA._replace(model_type="mamba2", sizes=_ssm("conv_kernel", "state_size", "num_heads", "n_groups")),
    "jamba": Architecture(
        "jamba",
        sizes=_MLP
        | _ssm("mamba_d_conv", "mamba_d_state", "mamba_dt_rank")
        | _EXPERTS
        | {"expert_count": "num_experts"},
        derived=(hybrid.jamba, heads),
    ),
    "kimi-linear": Architecture(
        "kimi_linear",
        sizes={
            **_MLP,
            **_NARROW_EXPERTS,
            "context_length": "model_max_length",
            "attention.head_count": "num_attention_heads",
            "attention.kv_lora_rank": "kv_lora_rank",
            "attention.value_length_mla": "v_head_dim",
            "rope.dimension_count": "qk_rope_head_dim",
            "ssm.conv_kernel": "linear_conv_kernel_dim",
            "kda.head_dim": "linear_head_dim",
            "expert_used_count": "num_experts_per_token",
            "expert_shared_count": "num_shared_experts",
        },
        fields={"attention.q_lora_rank": "q_lora_rank"},
        derived=(hybrid.kimi,),
        implied={"moe_renormalize": True},
        neutral=_SIGMOID_ROUTER,
        unused=("attention.key_length", "attention.value_length", "rope.freq_base"),
    ),
}
# Models that share another's architecture name. Each is known by a key that is set.
_VARIANTS = {
    "llama.expert_count": Architecture("mixtral", interleaves_heads=True, fields=_EXPERTS),
    "mamba.ssm.dt_b_c_rms": _MAMBA._replace(model_type="falcon_mamba"),
    "granitehybrid.rope.scaling.finetuned": Architecture(
        "bamba", interleaves_heads=True, sizes=_MLP | _MAMBA2_LAYERS, derived=(hybrid.bamba, heads, rope)
    ),
    # Granite 4 with attention in every layer.
    "granite.ssm.inner_size": _GRANITE_HYBRID._replace(
        derived=(hybrid.granite, heads, rope),
        implied={"num_local_experts": 0, "position_embedding_type": "rope"},
        unused=(),
    ),
}


def architecture_of(metadata: Mapping[str, Any], name: str) -> Architecture:
    stated = metadata.get("general.architecture")
    if metadata.get("general.type", "model") != "model":
        raise UnsupportedModelError(f"{name} is not a model, but of the type {metadata['general.type']!r:.80}")
    if metadata.get(f"{stated}.pooling_type") in _EMBEDDING_POOLINGS:
        raise embedding_model_error(name, "its metadata has a pooling_type")
    if not isinstance(stated, str) or stated not in _ARCHITECTURES:
        raise UnsupportedModelError(
            f"{name} has the GGUF architecture {stated!r:.80}. The layout of its tensors is known only for "
            f"{', '.join(_ARCHITECTURES)}: give the model's safetensors checkpoint instead"
        )
    if any(key.startswith("prism.hadamard.") for key in metadata):
        raise UnsupportedModelError(
            f"{name} has weights that a Hadamard transform has rotated (prism.hadamard): give a file without one"
        )
    variants = (variant for key, variant in _VARIANTS.items() if key.startswith(f"{stated}.") and metadata.get(key))
    return next(variants, _ARCHITECTURES[stated])
