"""A graph as a record for each node, and as lines of text."""

import operator
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from autodeploy.kernels.weight_format import QUANTIZATIONS, WeightFormat
from autodeploy.transforms.ir.fused_region import fused_region
from autodeploy.transforms.ir.graph import attribute, weight_format
from autodeploy.transforms.ir.module_names import layer_name, module_name


class Entry(NamedTuple):
    """A node as it was after one pass."""

    name: str
    op: str
    type: str
    inputs: list[str]  # In the order of the arguments, with any repeats.
    module: str
    weight_format: str | None
    graph: str | None  # In a step, the graph that it was copied from.
    layer: str  # That of a stored tensor is its first user's.
    is_static: bool
    code: str
    body: list[str]  # The lines of a fallback, or a fused region's members.
    form: str  # Its code without its name and those of its inputs.

    def lines(self, note: str = "") -> list[str]:
        comment = "; ".join(filter(None, [self.module, note]))
        return [f"{self.code}  # {comment}" if comment else self.code, *(f"    {line}" for line in self.body)]


def op_name(node: Node) -> str:
    if node.op == "call_module":
        return type(attribute(node)).__name__
    if node.op == "call_function":
        return getattr(node.target, "__name__", str(node.target)).split(".")[0]
    return {"placeholder": "input", "get_attr": "stored"}.get(node.op, node.op)


def short_format(description: str) -> str:
    """A weight format in a few characters: the value of `quantization` that gives it, or its codes and its bits."""
    form = WeightFormat.of(description)
    usual = f"{form.codes} {8 * form.bytes_per_weight:.3g}b" if form.is_quantized else form.codes
    return next((name for name, known in QUANTIZATIONS.items() if known == form), usual)


def _type(meta_tensor: Any) -> str:
    if isinstance(meta_tensor, torch.Tensor):
        return f"{str(meta_tensor.dtype).removeprefix('torch.')}{list(meta_tensor.shape)}"
    return f"({', '.join(map(_type, meta_tensor))})" if isinstance(meta_tensor, tuple | list) else ""


def _code(node: Node, name: str, kind: str, args: Any, kwargs: Any) -> str:
    if node.op == "output":
        return f"return {args[0]}"
    start = f"{name}: {kind}" if kind else name
    if node.op == "placeholder":
        return f"input {start}"
    if node.op == "get_attr":
        return f"{start} = stored({node.target!r})"
    if node.target is operator.getitem:
        return f"{start} = {args[0]}[{args[1]}]"
    given = ", ".join([*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())])
    namespace = getattr(node.target, "namespace", None)
    return f"{start} = {f'{namespace}.' if namespace else ''}{op_name(node)}({given})"


def _inside(node: Node) -> list[Entry]:
    """A region's members keep their names in the graph, so its inputs and outputs need no lines."""
    if region := fused_region(node):
        return [entry_of(member) for member in region.body.graph.nodes if member.op == "call_function"]
    body = getattr(attribute(node), "body", None) if node.op == "call_module" else None
    return listing(body) if body else []


def entry_of(node: Node) -> Entry:
    kind = _type(node.meta.get("val"))
    inputs: list[str] = []
    blank_args, blank_kwargs = map_arg((node.args, node.kwargs), lambda source: inputs.append(source.name))
    owner = min(node.users, default=node) if node.op == "get_attr" else node
    return Entry(
        name=node.name,
        op=op_name(node),
        type=kind,
        inputs=inputs,
        module=module_name(node),
        weight_format=weight_format(node),
        graph=owner.meta.get("graph"),
        layer=layer_name(module_name(owner)),
        is_static=node.meta.get("static", node.op == "get_attr"),
        code=_code(node, node.name, kind, node.args, node.kwargs),
        body=lines_of(_inside(node)),
        form=_code(node, "", kind, blank_args, blank_kwargs),
    )


def listing(module: GraphModule) -> list[Entry]:
    """Shapes are those for one token."""
    return list(map(entry_of, module.graph.nodes))


def lines_of(entries: list[Entry]) -> list[str]:
    return [line for entry in entries for line in entry.lines()]
