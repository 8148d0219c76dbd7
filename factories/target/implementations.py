"""The attention, mask and MoE implementations that we register with transformers, for models to call while traced."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

from autodeploy.base import private_transformers
from autodeploy.factories.target.config_facts import dense_length
from autodeploy.kernels import ops
from autodeploy.kernels.attention_spec import AttentionSpec

_NAME = "autodeploy"
# What transformers passes to attention functions without changing their result.
_BOOKKEEPING = frozenset(
    {"position_ids", "cache_position", "use_cache", "return_dict", "output_attentions", "logits_to_keep"}
)


@dataclass(frozen=True)
class _Mask:
    """A description of the attention mask, passed to each layer in place of the mask tensor.

    Some models state their sliding window nowhere else.
    """

    window: int = 0
    chunk: int = 0
    is_custom: bool = False


def _mask(*, config: Any = None, local_size: int | None = None, use_vmap: bool = False, **_: Any) -> _Mask:
    """The mask function. Transformers sets `use_vmap` when a model overlays a custom function on the mask."""
    if not local_size or local_size != getattr(config, "attention_chunk_size", None):
        return _Mask(window=local_size or 0, is_custom=use_vmap)
    if local_size == getattr(config, "sliding_window", None):
        raise ValueError("its sliding_window equals its attention_chunk_size, so their masks cannot be told apart")
    return _Mask(chunk=local_size, is_custom=use_vmap)


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    *,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    indices: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """The attention function: one `traced_attention` op, or an error for a variant that it cannot express."""
    if not (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        raise ValueError("its attention is not causal")
    if indices is not None:
        if not dense_length(getattr(module, "config", None)):
            raise ValueError("its attention is sparse, and its config does not say up to which length it is dense")
        attention_mask = None  # It holds the indexer's choice, which is every token within `max_seq_len`.
    mask = _Mask(sliding_window or 0) if attention_mask is None else attention_mask
    if not isinstance(mask, _Mask) or mask.is_custom:
        raise ValueError("it computes its own attention mask or bias")
    unknown = [
        name for name, given in options.items() if name not in _BOOKKEEPING and given is not None and given is not False
    ]
    if unknown or dropout:
        raise ValueError(f"its attention uses {', '.join(unknown) or 'dropout'}, which is not supported")
    scale = query.shape[-1] ** -0.5 if scaling is None else float(scaling)
    spec = AttentionSpec(scale, window=mask.window, chunk=mask.chunk, softcap=float(softcap or 0), sinks=s_aux)
    return ops.traced_attention(*spec.arguments_for(ops.traced_attention, q=query, k=key, v=value)), None


def _experts(module: Any, hidden_states: Tensor, chosen: Tensor, routing_weights: Tensor) -> Tensor:
    """The MoE function: runs the chosen experts on one token, and sums their outputs by routing weight."""
    if len(hidden_states) != 1:
        raise ValueError("it sends its experts more than one vector for each token")
    slots = chosen.shape[-1]

    def project(x: Tensor, name: str) -> Tensor:
        weights = getattr(module, name)
        bias = getattr(module, f"{name}_bias") if module.has_bias else None
        weights = weights.transpose(1, 2) if module.is_transposed else weights
        return ops.expert_linear(x.reshape(1, -1), chosen.float().reshape(1, -1), weights, bias).view(slots, -1)

    if getattr(module, "has_gate", True):
        inner = private_transformers.apply_gate(module, project(hidden_states, "gate_up_proj"))
    else:
        inner = module.act_fn(project(hidden_states, "up_proj"))
    results = project(inner, "down_proj")
    if getattr(module, "has_post_expert_norm", False):
        results = private_transformers.apply_post_expert_norm(module, results, chosen.reshape(-1))
    return (results * routing_weights.reshape(-1, 1)).sum(0, keepdim=True)


@contextlib.contextmanager
def explain_errors() -> Iterator[None]:
    """Rewrites the error of a model that fails on `_Mask` or on our implementation's name, to give the cause."""
    try:
        yield
    except (AttributeError, TypeError, KeyError) as error:
        if _Mask.__name__ not in str(error) and error.args != (_NAME,):
            raise
        raise ValueError("it computes attention or its mask itself, outside transformers' interface") from error


def register() -> str:
    """Registers our implementations with transformers, and returns the name to build a model with."""
    from transformers.integrations.moe import ExpertsInterface

    transformers.AttentionInterface.register(_NAME, _attention)
    transformers.AttentionMaskInterface.register(_NAME, _mask)
    ExpertsInterface.register(_NAME, _experts)
    return _NAME
