"""Random heads in every dialect and with every option, and a target on which they are often right."""

import json
import re
import zlib
from dataclasses import dataclass, field

import torch
from safetensors.torch import save_file
from torch.nn import functional as F

from tests.factories.drafters.heads import reference
from tests.factories.drafters.heads.reference import FINAL
from tests.models import TINY, tiny_model

FAVOURED = [8, 48, 100, 204]
IDS = "eagle_aux_hidden_state_layer_ids"
FLAT = {**TINY, "architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_hidden_layers": 1}


def favour(matrix, rows):
    scaled = matrix * 0.05
    scaled[rows] = matrix[rows] - matrix[rows].mean(0)
    return scaled


def save_narrow_target(folder, model_type="llama", dtype=torch.float32, **overrides):
    model = tiny_model(model_type, **{"num_hidden_layers": 8, **overrides})
    model.lm_head.weight.data = favour(model.lm_head.weight.data, FAVOURED)
    model.to(dtype).save_pretrained(folder)
    return folder


def drawn(shapes):
    """Values depend on the name and shape alone. A shape is a tuple, or the width of a norm or a bias."""

    def draw(name, shape):
        values = torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
        return values * 0.15 + (values.ndim == 1 and name.endswith("weight"))

    named = {name if name.endswith("bias") else f"{name}.weight": shape for name, shape in shapes.items()}
    return {name: draw(name, shape) for name, shape in named.items()}


def layer(number, *, wide=False, hidden=64, head_dim=16, kv_heads=2, qk_norm=False, biases=()):
    inputs = hidden * (2 if wide else 1)
    shapes = {
        "self_attn.q_proj": (4 * head_dim, inputs),
        **{f"self_attn.{side}_proj": (kv_heads * head_dim, inputs) for side in "kv"},
        "self_attn.o_proj": (hidden, 4 * head_dim),
        **{"mlp.gate_proj": (88, hidden), "mlp.up_proj": (88, hidden), "mlp.down_proj": (hidden, 88)},
    }
    shapes |= {f"{name}.bias": shape[0] for name, shape in shapes.items() if name.split(".")[1][:-5] in biases}
    shapes |= dict.fromkeys(["input_layernorm", "post_attention_layernorm"] + ["hidden_norm"] * wide, hidden)
    shapes |= dict.fromkeys(["self_attn.q_norm", "self_attn.k_norm"] * qk_norm, head_dim)
    return drawn({f"layers.{number}.{name}": shape for name, shape in shapes.items()})


def without(tensors, *names):
    return {name: tensor for name, tensor in tensors.items() if name.removesuffix(".weight") not in names}


def output_layer(hidden=64, drafts=64):
    """It drafts the tokens 0, 4, 8 and so on."""
    matrix = drawn({"lm_head": (drafts, hidden)})["lm_head.weight"]
    rows = [token // 4 for token in FAVOURED if token // 4 < drafts]
    return {"lm_head.weight": favour(matrix, rows), "d2t": 3 * torch.arange(drafts)}


def eagle3_tensors(hidden=64, target_hidden=None, features=3, drafts=64, **layer_options):
    head_tensors = drawn({"fc": (hidden, features * (target_hidden or hidden)), "norm": hidden})
    head_tensors["fc.weight"] /= 8
    return head_tensors | output_layer(hidden, drafts) | layer(0, wide=True, hidden=hidden, **layer_options)


def eagle_tensors(**layer_options):
    head_tensors = drawn({"fc": (64, 128), "fc.bias": 64})
    head_tensors["fc.weight"] /= 4  # No norm keeps the state from growing with each step.
    return head_tensors | without(layer(0, **layer_options), "layers.0.input_layernorm")


def dflash_tensors():
    return drawn({"fc": (64, 256), "norm": 64, "hidden_norm": 64}) | layer(0, qk_norm=True) | layer(1, qk_norm=True)


@dataclass(frozen=True)
class Made:
    """A head as the reference takes it. `renames` turn that into the keys of a dialect."""

    tensors: dict
    config: dict
    aux_hidden_layers: tuple = (2, 4, 5)
    renames: dict = field(default_factory=dict)
    meaning: dict = field(default_factory=dict)

    def save(self, folder, *, pickled=False, dtype=torch.float32):
        folder.mkdir(exist_ok=True)
        config = self.config if "transformer_layer_config" in self.config else FLAT | self.config
        (folder / "config.json").write_text(json.dumps(config))
        stored = {}
        for name, tensor in self.tensors.items():
            for pattern, replacement in self.renames.items():
                name = re.sub(pattern, replacement, name)
            stored[name] = tensor.to(dtype) if tensor.is_floating_point() else tensor
        if pickled:
            torch.save(stored, folder / "pytorch_model.bin")
        else:
            save_file(stored, folder / "model.safetensors")
        return folder

    def reference(self, target):
        kind = reference.DFlash if "hidden_norm.weight" in self.tensors else reference.Eagle
        return kind(target, self.tensors, self.aux_hidden_layers, **self.meaning)


MIDLAYER = {r"^layers\.0": "midlayer"}
T2D = {"t2d": torch.arange(256) % 4 == 0}
EMBEDDING = drawn({"embed_tokens": (256, 64)})
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}


def eagle3(config=None, extra=None, tensors=None, *, renames=MIDLAYER, aux_hidden_layers=(2, 4, 5), **meaning):
    tensors = (tensors or eagle3_tensors() | T2D) | (extra or {})
    return Made(tensors, {"draft_vocab_size": 64, **(config or {})}, aux_hidden_layers, renames, meaning)


def nvidia(options, extra=None, tensors=None, config=None, **rest):
    config = {"architectures": ["LlamaForCausalLMEagle3"], "eagle_config": options, **(config or {})}
    return eagle3(config, extra, tensors or eagle3_tensors(), **rest)


def speculators(kind, tensors, layers=None, aux_hidden_layers=(2, 4, 5), renames=None, meaning=None, **options):
    proposals = [{"proposal_type": "greedy", "speculative_tokens": 2}]
    config = {
        "speculators_model_type": kind,
        "speculators_config": {"algorithm": kind, "default_proposal_method": "greedy", "proposal_methods": proposals},
        "transformer_layer_config": without(FLAT, "architectures") | (layers or {}),
        **({"draft_vocab_size": 64} if "d2t" in tensors else {}),
        **options,
    }
    return Made(tensors, config, aux_hidden_layers, renames or {}, meaning or {})


def dflash(config=None, options=None, extra=None, **meaning):
    nested = {"mask_token_id": 255, "target_layer_ids": [0, 5, 3, 7], **(options or {})}
    fields = {"architectures": ["DFlashDraftModel"], "model_type": "qwen3", "num_hidden_layers": 2, "block_size": 5}
    fields |= {"num_target_layers": 8, "dflash_config": nested, **(config or {})}
    return Made(dflash_tensors() | (extra or {}), fields, (1, 6, 4, 8), meaning=meaning)


_OLD_LAYOUT = {r"^fc": "fusion_fc", r"^layers\.0": "transformer", "^enorm": "embedding_layernorm"}
_SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6}

HEADS = {
    "eagle": Made(eagle_tensors(), {}, (FINAL,)),
    "eagle-options": Made(
        without(eagle_tensors(kv_heads=4, biases="qkv"), "fc.bias") | layer(1, kv_heads=4, biases="qkv") | EMBEDDING,
        {"bias": False, "qkv_bias": True, "num_hidden_layers": 2, "num_key_value_heads": None, "rope_theta": 500},
        (FINAL,),
        meaning={"theta": 500},
    ),
    "eagle-speculators": speculators("eagle", without(eagle_tensors(), "fc.bias"), None, (FINAL,), _OLD_LAYOUT),
    "eagle-speculators-norms": speculators(
        "eagle",
        eagle_tensors() | layer(0) | drawn({"enorm": 64, "norm": 64}),
        aux_hidden_layers=(FINAL,),
        renames=_OLD_LAYOUT | {"^norm": "pre_lm_head_layernorm"},
        meaning={"normed_feedback": True},
        layernorms=True,
        fusion_bias=True,
    ),
    "eagle3": eagle3(),
    "eagle3-embedding": eagle3({}, EMBEDDING),
    "eagle3-norm_before_fc": eagle3(
        {"norm_before_fc": True, IDS: [0, 3, 8]}, drawn({"input_norm": 192}), aux_hidden_layers=(0, 3, 8)
    ),
    "eagle3-fc_norm": eagle3(
        {"fc_norm": True, "norm_output": True, "head_dim": 24, "rms_norm_eps": 0.01},
        drawn({f"fc_norm.{index}": 64 for index in range(3)}),
        eagle3_tensors(head_dim=24),
        normed_feedback=True,
        head_dim=24,
        eps=0.01,
    ),
    "eagle3-biases": eagle3(
        {"bias": True, "attention_bias": True, "mlp_bias": True, "hidden_act": "gelu", "norm_before_residual": True},
        drawn({"fc.bias": 64}),
        eagle3_tensors(biases=["q", "k", "v", "o", "gate", "up", "down"]),
        activation=F.gelu,
        normed_residual=True,
    ),
    "eagle3-narrower": eagle3(
        {"hidden_size": 32, "target_hidden_size": 64},
        drawn({"embed_tokens": (256, 32)}),
        eagle3_tensors(32, 64, head_dim=8),
        head_dim=8,
    ),
    "eagle3-linear-rope": eagle3(
        {"rope_scaling": {"type": "linear", "factor": 3}}, scaling={"rope_type": "linear", "factor": 3.0}
    ),
    "eagle3-yarn": eagle3({"rope_scaling": YARN}, scaling=YARN),
    "eagle3-llama3-rope-old": eagle3(
        {"rope_theta": 1e6, "rope_scaling": {"rope_type": "llama3", **LLAMA3}},
        theta=1e6,
        scaling={"rope_type": "llama3", **LLAMA3},
    ),
    "eagle3-llama3-rope-new": eagle3(
        {"rope_theta": 1e4, "rope_parameters": {"rope_type": "llama3", "rope_theta": 1e6, **LLAMA3}},
        theta=1e6,
        scaling={"rope_type": "llama3", **LLAMA3},
    ),
    "eagle3-angelslim": eagle3(
        {
            **{"architectures": ["Eagle3LlamaForCausalLM"], "target_model_type": "qwen3", "tie_word_embeddings": True},
            **{"aux_hidden_states_layer_ids": [0, 2, 3], "sliding_window": 4, "use_sliding_window": False},
        },
        aux_hidden_layers=(1, 3, 4),
    ),
    "eagle3-qwen3-in-name-only": eagle3({"model_type": "qwen3", "sliding_window": 4}),
    "eagle3-qwen2": eagle3({"model_type": "qwen2"}, tensors=eagle3_tensors(biases="qkv")),
    "eagle3-speculators": speculators("eagle3", eagle3_tensors() | T2D, meaning={"normed_residual": True}),
    "eagle3-speculators-qwen3": speculators(
        "eagle3",
        eagle3_tensors(features=2, qk_norm=True) | layer(1, qk_norm=True),
        {"model_type": "qwen3", "num_hidden_layers": 2, **_SLIDING},
        (1, 7),
        meaning={"windows": (6, 0)},
        norm_before_residual=False,
        **{IDS: [1, 7]},
    ),
    "eagle3-nvidia": nvidia(
        {IDS: [0, 2, 7], "return_hidden_post_norm": True, "norm_before_fc": True, "parallel_draft_step": 1},
        drawn({"input_norm": 192}) | layer(1),
        without(eagle3_tensors(), "lm_head", "d2t"),
        {"num_hidden_layers": 2, "draft_vocab_size": None},
        renames={r"^layers\.1\.input_layernorm": "layers.1.hidden_norm", "^layers": "midlayer"},
        aux_hidden_layers=(1, 3, 8),
        normed_feedback=True,
    ),
    "eagle3-nvidia-wide-layers": nvidia(
        {"next_layer_regular": False, "use_mtp_layernorm": True},
        layer(1, wide=True) | drawn({"enorm": 64, "hnorm": 64}),
        config={"num_hidden_layers": 2},
        renames={},
    ),
    "eagle3-nvidia-bare": nvidia(
        dict.fromkeys(["use_aux_hidden_state", "use_input_layernorm_in_first_layer", "use_last_layernorm"], False),
        tensors=without(eagle3_tensors(), "fc", "norm", "layers.0.input_layernorm"),
        aux_hidden_layers=(FINAL,),
    ),
    "dflash": dflash(),
    "dflash-sliding": dflash(_SLIDING, windows=(6, 0), causal=(True, False)),
    "dflash-sliding-non-causal": dflash(_SLIDING, {"causal": False}, windows=(6, 0)),
    "dflash-from-anchor": dflash({"sample_from_anchor": True, "block_size": 4}, block=4, first_draft=0),
    "dflash-speculators": speculators(
        "dflash",
        dflash_tensors() | output_layer() | EMBEDDING | T2D,
        {"model_type": "qwen3", "num_hidden_layers": 2},
        (0, 2, 5, 6),
        aux_hidden_state_layer_ids=[0, 2, 5, 6],
        block_size=5,
        mask_token_id=255,
    ),
}
