"""A graph as lines of text."""

import difflib
import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node


def op_name(node: Node) -> str:
    if node.op == "call_module":
        return type(node.graph.owning_module.get_submodule(str(node.target))).__name__  # type: ignore[union-attr]
    return getattr(node.target, "__name__", str(node.target)).split(".")[0]


def _type(meta_tensor: Any) -> str:
    if isinstance(meta_tensor, torch.Tensor):
        return f"{str(meta_tensor.dtype).removeprefix('torch.')}{list(meta_tensor.shape)}"
    return f"({', '.join(map(_type, meta_tensor))})" if isinstance(meta_tensor, tuple | list) else ""


def _line(node: Node) -> str:
    if node.op == "output":
        return f"return {node.args[0]}"
    kind = _type(node.meta.get("val"))
    start = f"{node.name}: {kind}" if kind else node.name
    if node.op == "placeholder":
        return f"input {start}"
    if node.op == "get_attr":
        return f"{start} = stored({node.target!r})"
    if node.target is operator.getitem:
        return f"{start} = {node.args[0]}[{node.args[1]}]"
    given = ", ".join([*map(repr, node.args), *(f"{name}={value!r}" for name, value in node.kwargs.items())])
    namespace = getattr(node.target, "namespace", None)
    return f"{start} = {f'{namespace}.' if namespace else ''}{op_name(node)}({given})"


def listing(module: GraphModule) -> list[str]:
    """The graph as one line per node. Shapes are those for one token."""
    lines = []
    for node in module.graph.nodes:
        lines.append(_line(node))
        if node.op == "call_module" and (body := getattr(module.get_submodule(node.target), "body", None)):
            lines += [f"    {line}" for line in listing(body)]
    return lines


def difference(before: list[str], after: list[str]) -> list[str]:
    return [] if before == after else list(difflib.unified_diff(before, after, n=1, lineterm=""))[2:]
