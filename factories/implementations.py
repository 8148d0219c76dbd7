"""Our attention, masks and experts, which transformers' models call in place of their own while they are traced."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

from autodeploy.kernels import ops

_NAME = "autodeploy"
# What transformers passes to attention functions without changing their result.
_BOOKKEEPING = frozenset(
    {"position_ids", "cache_position", "use_cache", "return_dict", "output_attentions", "logits_to_keep"}
)


@dataclass(frozen=True)
class _Mask:
    """Reaches each layer in place of its mask. Some models state their window nowhere else."""

    window: int = 0
    chunk: int = 0
    is_custom: bool = False


def _mask(*, config: Any = None, local_size: int | None = None, use_vmap: bool = False, **_: Any) -> _Mask:
    """Transformers asks for `use_vmap` when a model lays a function of its own over the mask."""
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
    **options: Any,
) -> tuple[Tensor, None]:
    if not (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        raise ValueError("its attention is not causal")
    mask = _Mask(sliding_window or 0) if attention_mask is None else attention_mask
    if not isinstance(mask, _Mask) or mask.is_custom:
        raise ValueError("it computes its own attention mask or bias")
    unknown = [
        name for name, given in options.items() if name not in _BOOKKEEPING and given is not None and given is not False
    ]
    if unknown or dropout:
        raise ValueError(f"its attention uses {', '.join(unknown) or 'dropout'}, which is not supported")
    scale = query.shape[-1] ** -0.5 if scaling is None else float(scaling)
    variations = mask.chunk, float(softcap or 0), s_aux
    return ops.traced_attention(query, key, value, scale, mask.window, True, None, None, *variations), None


def _experts(module: Any, states: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    if len(states) != 1:
        raise ValueError("it sends its experts more than one vector for each token")
    slots = chosen.shape[-1]

    def project(x: Tensor, name: str) -> Tensor:
        weights, bias = getattr(module, name), getattr(module, f"{name}_bias") if module.has_bias else None
        weights = weights.transpose(1, 2) if module.is_transposed else weights
        return ops.expert_linear(x.reshape(1, -1), chosen.float().reshape(1, -1), weights, bias).view(slots, -1)

    if getattr(module, "has_gate", True):
        inner = module._apply_gate(project(states, "gate_up_proj"))
    else:
        inner = module.act_fn(project(states, "up_proj"))
    results = project(inner, "down_proj")
    if getattr(module, "has_post_expert_norm", False):
        results = module._apply_post_expert_norm(results, chosen.reshape(-1))
    return (results * shares.reshape(-1, 1)).sum(0, keepdim=True)


@contextlib.contextmanager
def explaining() -> Iterator[None]:
    """Says what it means when a model trips over our mask, or over our name."""
    try:
        yield
    except (AttributeError, TypeError, KeyError) as error:
        if _Mask.__name__ not in str(error) and error.args != (_NAME,):
            raise
        raise ValueError("it computes attention or its mask itself, outside transformers' interface") from error


def register() -> str:
    """Returns the name of the implementation to build a model with."""
    from transformers.integrations.moe import ExpertsInterface

    transformers.AttentionInterface.register(_NAME, _attention)
    transformers.AttentionMaskInterface.register(_NAME, _mask)
    ExpertsInterface.register(_NAME, _experts)
    return _NAME
