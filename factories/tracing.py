"""Exports a transformers model as a function of one token.

Only attention may look across tokens, and it is traced as one op. So the rest of the graph says what happens to
each row of a batch, with no symbolic shapes. The check that ends compilation refuses models for which it does not.
"""

from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import tree_map_only, tree_unflatten

from autodeploy.kernels import ops

_IMPLEMENTATION = "autodeploy"
# What transformers passes to attention functions without changing their result.
_BOOKKEEPING = frozenset({"position_ids", "cache_position", "use_cache", "return_dict", "output_attentions"})


@dataclass(frozen=True)
class _Mask:
    """Reaches each layer in place of its mask. Some models state their window nowhere else."""

    window: int


def _mask(*, config: Any = None, local_size: int | None = None, **_: Any) -> _Mask:
    if local_size and local_size == getattr(config, "attention_chunk_size", None):
        raise ValueError("chunked attention is not supported")
    return _Mask(local_size or 0)


def _attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any = None,
    *,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    is_causal: bool | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    if not (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        raise ValueError("its attention is not causal")
    if isinstance(attention_mask, torch.Tensor):
        raise ValueError("it computes its own attention mask or bias")
    unknown = [
        name for name, given in options.items() if name not in _BOOKKEEPING and given is not None and given is not False
    ]
    if unknown or dropout:
        raise ValueError(f"its attention uses {', '.join(unknown) or 'dropout'}, which is not supported")
    window = attention_mask.window if attention_mask else sliding_window or 0
    scale = query.shape[-1] ** -0.5 if scaling is None else float(scaling)
    return ops.traced_attention(query, key, value, scale, window), None


def register_attention() -> str:
    """Returns the `attn_implementation` to build a model with for `export`."""
    transformers.AttentionInterface.register(_IMPLEMENTATION, _attention)
    transformers.AttentionMaskInterface.register(_IMPLEMENTATION, _mask)
    return _IMPLEMENTATION


class Wrapper(torch.nn.Module):
    """Gives a model the `forward` that is exported. Its parameters' names become those of the graph's inputs."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model


class _OneToken(Wrapper):
    def forward(self, tokens: torch.Tensor, positions: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"logits": self.model(input_ids=tokens[None], position_ids=positions[None], use_cache=False).logits[0]}


def _refuse_length_dependent_rope(model: torch.nn.Module) -> None:
    for module in model.modules():
        kinds = getattr(module, "rope_type", ())
        for kind in kinds.values() if isinstance(kinds, dict) else [kinds]:
            if kind in ("dynamic", "longrope"):
                raise ValueError(f"{kind} RoPE changes its frequencies with the sequence's length")


def export(model: torch.nn.Module, names: dict[torch.Tensor, str]) -> GraphModule:
    """Exports a hollow model. In the result, each stored tensor is a meta attribute under its name in `names`."""
    _refuse_length_dependent_rope(model)
    return export_module(_OneToken(model), names, one_index(), one_index())


def one_index() -> torch.Tensor:
    return torch.zeros(1, dtype=torch.int64)


def export_module(module: torch.nn.Module, names: dict[torch.Tensor, str], *example: torch.Tensor) -> GraphModule:
    """Exports any module that takes one row of each input, and returns a dict of rows."""
    with torch.no_grad():
        program = torch.export.export(module, example, strict=False)
        if any(getattr(getattr(node.target, "_schema", None), "is_mutable", False) for node in program.graph.nodes):
            program = program.run_decompositions({})  # Removes writes in place, which passes cannot follow.
    if program.graph_signature.buffers_to_mutate:
        raise ValueError("it keeps state between calls")

    tensors = {**module.state_dict(keep_vars=True), **program.constants}
    sources = {spec.arg.name: spec.target for spec in program.graph_signature.input_specs if spec.target}
    graph, attributes = Graph(), {}
    copies: dict[Node, Node] = {}
    loaded: dict[str, Node] = {}
    for node in program.graph.nodes:
        if node.op == "output":
            graph.output(tree_unflatten([copies[result] for result in node.args[0]], program.call_spec.out_spec))
            continue
        if node.op == "get_attr":
            raise ValueError(f"it uses control flow or autocasting ({next(iter(node.users)).target})")
        if node.name not in sources:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        elif node.users:
            tensor = tensors[sources[node.name]]
            if tensor.is_meta:
                raise ValueError(f"its buffer {sources[node.name]} is neither stored nor initialised")
            name = names.get(tensor, node.name)
            attributes[name] = torch.empty_like(tensor, device="meta") if tensor in names else tensor.detach()
            copies[node] = loaded[name] = loaded.get(name) or graph.get_attr(name)
        else:
            continue
        outline = tree_map_only(torch.Tensor, _outline, node.meta.get("val"))
        copies[node].meta = {"val": outline, "nn_module_stack": node.meta.get("nn_module_stack", {})}
    return GraphModule(attributes, graph)


def _outline(tensor: torch.Tensor) -> torch.Tensor:
    if not all(isinstance(size, int) for size in tensor.shape):
        raise ValueError("the shapes of its tensors depend on their values")
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
