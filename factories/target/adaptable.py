"""Lists the layers of an exported model that a LoRA adapter can change."""

from collections.abc import Container
from typing import Any

import torch
from torch.fx import GraphModule

from autodeploy.factories.checkpoint.lora.branch import kind_of
from autodeploy.factories.target.tracing import name_in_graph, traced_path
from autodeploy.kernels.adapter_weights import Layer


def called_layers(
    model: Any, names: dict[torch.Tensor, str], exported: GraphModule, adapted: Container[str]
) -> list[Layer]:
    """PEFT's branches run in a layer's forward pass, so a layer whose weight is only read takes none."""
    called = {path for node in exported.graph.nodes for path, _ in node.meta.get("nn_module_stack", {}).values()}
    return [
        Layer(path, name_in_graph(path), names[layer.weight], kind, path in adapted)
        for path, layer in model.named_modules()
        if (kind := kind_of(layer)) and traced_path(path) in called and layer.weight in names
    ]
