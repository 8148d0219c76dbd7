"""The layers of draft heads. Hidden states are `[batch, tokens, width]`."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from autodeploy.base.disk_cache import remembered
from autodeploy.core.interfaces import WeightSource
from autodeploy.factories.drafters.heads.config import HeadConfig
from autodeploy.kernels.ops import ACTIVATIONS
from autodeploy.kernels.ops.markers import visibility
from autodeploy.kernels.quantized_tensor import as_plain

Angles = tuple[Tensor, Tensor]
Attend = Callable[..., Tensor]
"""An attention function with the signature of `ops.traced_attention`."""


def attend_eagerly(
    q: Tensor, k: Tensor, v: Tensor, scale: float, window: int, causal: bool, *context: Tensor
) -> Tensor:
    if context:
        k = torch.cat([context[0], k], dim=2)
        v = torch.cat([context[1], v], dim=2)
    mask = visibility(q.shape[2], k.shape[2], window, causal, q.device)
    return functional.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True).transpose(1, 2)


def norm(config: HeadConfig, wanted: bool = True, width: int | None = None) -> nn.Module:
    return nn.RMSNorm(width or config.hidden_size, config.rms_norm_eps) if wanted else nn.Identity()


def _llama_rope(settings: dict[str, Any]) -> tuple[list[float], float]:
    from transformers.models.llama.modeling_llama import LlamaConfig, LlamaRotaryEmbedding

    with torch.device("cpu"):
        rotary = LlamaRotaryEmbedding(LlamaConfig(**settings))
    return rotary.inv_freq.tolist(), float(rotary.attention_scaling)


class Rotary:
    """Computes RoPE cosines and sines for positions.

    It is not a module, so it keeps its real frequencies in a model on the meta device.
    """

    def __init__(self, config: HeadConfig) -> None:
        settings = {name: getattr(config, name) for name in ("head_dim", "max_position_embeddings")}
        settings["rope_parameters"] = dict(config.rope_parameters)
        frequencies, self.scale = remembered(["rope", settings], lambda: _llama_rope(settings))
        self.frequencies = torch.tensor(frequencies, dtype=torch.float32, device="cpu")

    def __call__(self, positions: Tensor) -> Angles:
        angles = positions[:, None, :, None].to(torch.float32) * self.frequencies.to(positions.device)
        doubled = torch.cat([angles, angles], dim=-1)
        return doubled.cos() * self.scale, doubled.sin() * self.scale


def _apply_rope(x: Tensor, angles: Angles) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return (x * angles[0] + torch.cat([-second, first], dim=-1) * angles[1]).to(x.dtype)


class Attention(nn.Module):
    def __init__(self, config: HeadConfig, layer: int, inputs: int) -> None:
        super().__init__()
        self.head_dim = config.head_dim
        self.window = config.windows[layer]
        self.causal = config.causal[layer] if config.causal else True
        queries = config.num_attention_heads * config.head_dim
        keys = config.num_key_value_heads * config.head_dim
        self.q_proj = nn.Linear(inputs, queries, bias=config.qkv_bias)
        self.k_proj = nn.Linear(inputs, keys, bias=config.qkv_bias)
        self.v_proj = nn.Linear(inputs, keys, bias=config.qkv_bias)
        self.o_proj = nn.Linear(queries, config.hidden_size, bias=config.attention_bias)
        self.q_norm, self.k_norm = (norm(config, config.qk_norm, config.head_dim) for _ in range(2))

    def forward(
        self, x: Tensor, angles: Angles, attend: Attend, context: tuple[Tensor, Angles] | None = None
    ) -> Tensor:
        """Self-attention over `x`. The tokens of `context` come before `x`, and supply only keys and values."""
        q = _apply_rope(self.q_norm(self._heads(self.q_proj(x))), angles)
        earlier = self._keys_and_values(*context) if context else ()
        out = attend(q, *self._keys_and_values(x, angles), self.head_dim**-0.5, self.window, self.causal, *earlier)
        return self.o_proj(out.flatten(2))

    def _keys_and_values(self, x: Tensor, angles: Angles) -> tuple[Tensor, Tensor]:
        return _apply_rope(self.k_norm(self._heads(self.k_proj(x))), angles), self._heads(self.v_proj(x))

    def _heads(self, x: Tensor) -> Tensor:
        return x.unflatten(2, (-1, self.head_dim)).transpose(1, 2)


class MLP(nn.Module):
    def __init__(self, config: HeadConfig) -> None:
        super().__init__()
        self.activation = config.hidden_act
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=config.mlp_bias)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=config.mlp_bias)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=config.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(ACTIVATIONS[self.activation](self.gate_proj(x)) * self.up_proj(x))


class DecoderLayer(nn.Module):
    """A Llama-style decoder layer.

    With `takes_embedding`, attention reads the embedding and the hidden state concatenated, as in EAGLE-3's first
    layer.
    """

    def __init__(self, config: HeadConfig, layer: int, *, takes_embedding: bool = False) -> None:
        super().__init__()
        self.takes_embedding = takes_embedding
        self.norm_before_residual = config.norm_before_residual
        self.input_layernorm = norm(config, layer > 0 or config.use_input_layernorm_in_first_layer)
        self.hidden_norm = norm(config, takes_embedding)
        self.self_attn = Attention(config, layer, config.hidden_size * (2 if takes_embedding else 1))
        self.post_attention_layernorm = norm(config)
        self.mlp = MLP(config)

    def forward(self, state: Tensor, embedding: Tensor, *attention_args: Any) -> Tensor:
        if self.takes_embedding:
            normed = self.hidden_norm(state)
            x = torch.cat([self.input_layernorm(embedding), normed], dim=-1)
            state = normed if self.norm_before_residual else state
        else:
            x = self.input_layernorm(state)
        state = state + self.self_attn(x, *attention_args)
        return state + self.mlp(self.post_attention_layernorm(state))


class Head(nn.Module):
    """Base class of draft heads. Everything but the final norm and the LM head is under `model`.

    `_checkpoint_conversion_mapping` turns a checkpoint's keys into the module's, by `re.sub` with each rule in order.
    """

    RULES: ClassVar[dict[str, str]] = {}

    def __init__(self, config: HeadConfig) -> None:
        super().__init__()
        self.config = config
        self.rotary = Rotary(config)
        self._checkpoint_conversion_mapping = {r"^(?!lm_head|norm|model\.)": "model.", **self.RULES}
        self.model: Any = nn.Module()
        # An empty table spares a meta model the random initialisation, which would import torch's compiler.
        self.model.embed_tokens = nn.Embedding.from_pretrained(torch.zeros(config.vocab_size, config.hidden_size))
        if config.has_d2t:
            self.model.register_buffer("d2t", torch.zeros(config.draft_vocab_size, dtype=torch.int32))
        self.norm = norm(config, config.use_last_layernorm)
        self.lm_head = nn.Linear(config.hidden_size, config.draft_vocab_size, bias=config.lm_head_bias)

    def predict_answer(self, tokens: Tensor, prompt_length: int, features: Tensor) -> Tensor:
        """The logits with which it would draft each of `tokens[prompt_length + 1:]`, for `autodeploy check`.

        `features` has the target's hidden states for every token but the last.
        """
        raise NotImplementedError

    def load_weights(self, weights: WeightSource, device: str | torch.device) -> None:
        meta_tensors = self.state_dict().items()
        state = {name: as_plain(weights.read(name)).to(device, old.dtype, copy=True) for name, old in meta_tensors}
        self.load_state_dict(state, assign=True)
