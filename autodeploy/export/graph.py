"""Translates a graph, as it is before it has weights, into one ONNX file."""

import operator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from autodeploy.base.errors import UnsupportedModelError
from autodeploy.export.attention import Attention
from autodeploy.export.row_ops import RULES, Value
from autodeploy.export.writer import Writer
from autodeploy.kernels import ops
from autodeploy.transforms.ir.attention import AttentionCall
from autodeploy.transforms.ir.context import Context
from autodeploy.transforms.ir.graph import arguments, calls, is_static, outputs, shape, value
from autodeploy.transforms.ir.stored_weights import evaluate
from autodeploy.transforms.lower.isolate_fallbacks import fallback_ops
from autodeploy.transforms.weights.load import static_inputs

LARGE = 2**30  # Bytes of weights. One file cannot pass 2 GiB.
_ROWS = {"logit_rows": "chosen", "context": "context", "context_positions": "context"}


def _value(name: str, node: Node) -> Value:
    named = Value(name)
    named.shape = shape(node)
    return named


def _dtype(node: Node) -> Any:
    return np.int64 if value(node).dtype == torch.int64 else np.float32


def write_graph(
    name: str, module: GraphModule, context: Context, path: Path, token_ids: torch.Tensor | None = None
) -> None:
    """`token_ids` become a constant output: the target's token for each column of the logits."""
    if slow := fallback_ops(module):
        raise UnsupportedModelError(f"{name} cannot be exported, since these ops have no ONNX form: {', '.join(slow)}")
    if calls(module, ops.causal_conv, ops.recurrence):
        raise UnsupportedModelError(
            f"{name} cannot be exported, since it has recurrent or convolutional layers. Exported graphs hand their "
            "caller a KV cache that it can cut back to the accepted drafts, and a state cannot be cut back"
        )
    if calls(module, ops.shared_attention):
        raise UnsupportedModelError(f"{name} cannot be exported, since it reads the target's KV cache")
    stored = static_inputs(module)
    writer = Writer(path, is_large=sum(value(node).nbytes for node in stored) > LARGE)
    values: dict[Node, Any] = {}
    for node in module.graph.find_nodes(op="placeholder"):
        rows = _ROWS.get(node.name, "tokens")
        values[node] = _value(writer.input(node.name, _dtype(node), rows, *shape(node)[1:]), node)
    for node in stored:
        label = str(node.target) if node.op == "get_attr" else f"computed/{node.name}"
        written = writer.tensor(label, evaluate(node, module, context, widen=True).contiguous().numpy())
        values[node] = _value(written, node)

    layers = map(AttentionCall.of, calls(module, ops.attention)[:1])
    attention = [Attention(writer, has_context=first.context_k is not None) for first in layers]
    for node in module.graph.nodes:
        if node.op != "call_function" or is_static(node):
            continue
        given = map_arg(arguments(node), values.__getitem__)
        if node.target is operator.getitem:
            result = operator.getitem(*given)
        elif node.target is ops.attention:
            result = attention[0](map_arg(AttentionCall.of(node), values.__getitem__))
        else:
            result = RULES[node.target](writer, *given)
        values[node] = _value(result, node) if isinstance(result, str) else result

    for role, node in outputs(module).items():
        rows = "chosen" if attention and role != "features" else "tokens"
        is_taken = any(placeholder.name == role for placeholder in module.graph.find_nodes(op="placeholder"))
        writer.output(f"next_{role}" if is_taken else role, values[node], np.float32, rows, *shape(node)[1:])
    if token_ids is not None:
        writer.output("token_ids", writer.tensor("token_map", token_ids.numpy()), np.int64, len(token_ids))
    writer.save()
