"""Lists the layers of an exported model that a LoRA adapter can change."""

from collections import defaultdict
from collections.abc import Container, Mapping
from typing import Any

import torch
from torch.fx import GraphModule

from autodeploy.factories.checkpoint.lora.branch import kind_of
from autodeploy.factories.target.tracing import name_in_graph, traced_path
from autodeploy.kernels.adapter_weights import Layer
from autodeploy.kernels.private_torch import op_name

_NEUTRAL = {
    *("view", "_unsafe_view", "reshape", "t", "numpy_T", "permute", "transpose"),
    *("select", "slice", "squeeze", "unsqueeze", "alias"),  # Export may repeat its input's views within a layer.
    *("to", "_to_copy", "type_as", "_assert_tensor_metadata", "lift_fresh_copy", "detach"),
}
_PRODUCT = {"linear", "addmm", "matmul", "add"}


def _only_multiplies(layer: Any, op_names: set[str]) -> bool:
    if kind_of(layer) != "embedding":
        return op_names <= _NEUTRAL | _PRODUCT
    return op_names <= _NEUTRAL | {"embedding", *["mul"] * hasattr(layer, "embed_scale")}


def describe_layers(
    layers: Mapping[str, Any], names: dict[torch.Tensor, str], exported: GraphModule, adapted: Container[str]
) -> list[Layer]:
    """`layers` are modules of the hollow model that was exported, by path. Those of other kinds are left out."""
    traced: dict[str, set[str]] = defaultdict(set)
    for node in exported.graph.nodes:
        for path, _ in node.meta.get("nn_module_stack", {}).values() if node.op == "call_function" else ():
            traced[path].add(op_name(node.target))
    aliases = defaultdict(list)
    for path, layer in layers.items():
        aliases[layer].append(path)
    described = []
    for layer, paths in aliases.items():
        if (kind := kind_of(layer)) and layer.weight in names:
            path, op_names = paths[0], {name for alias in paths for name in traced[traced_path(alias)]}
            facts = bool(op_names), _only_multiplies(layer, op_names), path in adapted
            described.append(Layer(path, name_in_graph(path), names[layer.weight], kind, *facts))
    return described
