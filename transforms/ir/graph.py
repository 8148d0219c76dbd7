"""Reads a graph and its nodes.

A graph describes one token. The engine's ops take that token as a row, `[1, width]`, and at run time take any
number of rows. Each node's `meta["val"]` is its value on the meta device.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from autodeploy.kernels.ops.gpu_matrix import Matrix
from autodeploy.kernels.private_torch import schema_of

aten = torch.ops.aten

IDLE_LAYERS = "idle_layers"
"""In a graph's `meta`, also in the compile cache: the layers whose adapters cannot change its results."""


def value(node: Node) -> Any:
    """The node's example value on the meta device."""
    return node.meta["val"]


def shape(node: Node) -> tuple[int, ...]:
    return tuple(value(node).shape)


def numel(node: Node) -> int:
    return value(node).numel()


def calls(module: GraphModule, *targets: Any) -> list[Node]:
    """The nodes that call any of `targets`, in graph order."""
    return [node for node in module.graph.nodes if node.target in targets]


def outputs(module: GraphModule) -> Any:
    """The nodes that a graph returns, by name."""
    return module.graph.output_node().args[0]


def arguments(node: Node) -> list[Any]:
    """All of a call's arguments in schema order, with defaults filled in."""
    schema = schema_of(node.target)
    later = schema.arguments[len(node.args) :] if schema else ()
    return [*node.args, *(node.kwargs.get(spec.name, spec.default_value) for spec in later)]


def named_arguments(node: Node) -> dict[str, Any]:
    """The same, under their names. Empty for a node that has no schema."""
    schema = schema_of(node.target)
    return {spec.name: given for spec, given in zip(schema.arguments, arguments(node), strict=True)} if schema else {}


def attribute(node: Node) -> Any:
    """The tensor that a `get_attr` node reads, or the submodule that a `call_module` node calls."""
    return operator.attrgetter(str(node.target))(node.graph.owning_module)


def stored_arguments(node: Node) -> dict[str, torch.Tensor]:
    """The arguments that are tensors of the graph's module, such as weights and caches."""
    sources = {name: given for name, given in named_arguments(node).items() if isinstance(given, Node)}
    return {name: attribute(source) for name, source in sources.items() if source.op == "get_attr"}


def picks_of(call: Node, index: int) -> list[Node]:
    """The nodes that pick this result out of a call's tuple."""
    return [user for user in call.users if user.target is operator.getitem and user.args[1] == index]


def reached(first: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]) -> set[Node]:
    """These nodes, their neighbours, and so on."""
    unvisited = list(first)
    found = set(unvisited)
    while unvisited:
        new = set(neighbours(unvisited.pop())) - found
        found |= new
        unvisited += new
    return found


def call_with(node: Node, stand_in: Callable[[Node], Any]) -> Any:
    """Runs the node's op, with `stand_in(source)` in place of each node that it reads."""
    args, kwargs = map_arg((node.args, node.kwargs), stand_in)
    return node.target(*args, **kwargs)  # type: ignore[operator]


def weight_format(node: Node) -> str | None:
    """How the matrix of a GEMM or an embedding is stored, once `pack_weights` has run. `None` for any other node."""
    return named_arguments(node).get("weight_format")


def gpu_matrix(node: Node) -> Matrix:
    """That of a GEMM, once its weight has been loaded for a GPU."""
    given = named_arguments(node)
    return Matrix.of(attribute(given["weight"]), given["weight_format"], given.get("experts", 0))


def is_static(node: Any) -> bool:
    """Whether the node is computed from weights alone, and so only once, at load time."""
    return isinstance(node, Node) and node.meta["static"]


def is_float_activation(node: Any) -> bool:
    """Whether the node is a float32 tensor that depends on the graph's inputs."""
    return isinstance(node, Node) and not is_static(node) and getattr(value(node), "dtype", None) == torch.float32


def modules_of(node: Node) -> list[str]:
    """The paths of the modules whose forward passes the node was traced in."""
    return [path for path, _ in node.meta.get("nn_module_stack", {}).values()]


def unshaped(node: Node) -> Node:
    """The node that holds the same values, before any reshaping."""
    while node.target is aten.reshape.default:
        node = node.all_input_nodes[0]
    return node
