"""Traces a function of tensors, and inlines the result into another graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from autodeploy.kernels.private_torch import pytree
from autodeploy.transforms.ir.edit import emit
from autodeploy.transforms.ir.graph import aten, shape, value
from autodeploy.transforms.lower.decompositions import decompositions

_VIEWS = (aten.view.default, aten._unsafe_view.default)


def trace(function: Callable[..., Any], inputs: Sequence[Node]) -> Graph:
    from torch.fx.experimental.proxy_tensor import make_fx

    examples = [torch.empty(shape(node), dtype=value(node).dtype) for node in inputs]
    return make_fx(function, decompositions(), tracing_mode="fake")(*examples).graph


def _to_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def inline(before: Node, traced: Graph, inputs: Sequence[Node]) -> tuple[Any, list[Node]]:
    """Copies `traced` in front of `before`. Returns the nodes of its results, and all the new nodes."""
    copies = dict(zip(traced.find_nodes(op="placeholder"), inputs, strict=True))
    for node in traced.nodes:
        if node.op == "call_function":
            args, kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)
            op = aten.reshape.default if node.target in _VIEWS else node.target  # Inputs may have other strides here.
            meta_tensor = pytree.tree_map_only(torch.Tensor, _to_meta, value(node))
            copies[node] = emit(before, op, *args, val=meta_tensor, **kwargs)
    return map_arg(traced.output_node().args[0], copies.__getitem__), list(copies.values())[len(inputs) :]
