"""On a GPU, each connected region of row ops runs as one generated kernel.

Row ops wait until another op needs a result. All that are connected to it then run together, in front of that op.
"""

import operator
from collections.abc import Iterable
from typing import Any

from torch.fx import GraphModule, Node

from autodeploy.kernels import ops
from autodeploy.kernels.ops.region import MOST_LANES, MOVES, NARROW, is_unrolled
from autodeploy.transforms.ir.context import Context
from autodeploy.transforms.ir.fused_region import fuse
from autodeploy.transforms.ir.graph import reached
from autodeploy.transforms.ir.module_names import layer_name, module_name
from autodeploy.transforms.ir.operands import operands_of

_MOST_MEMBERS = 96  # Beyond this, compiling takes much longer than the launches that it saves are worth.
_MOST_INDEXED = 4096  # Columns.


def _is_in_a_model(node: Node) -> bool:
    """The rest of a step has none of the notes that the passes keep."""
    return "static" in node.meta and node.op != "output"


def _indexes_a_wide_row(node: Node, operands: list[Any]) -> bool:
    """By columns that depend on data. Its operands are then better read from memory than held."""
    is_by_data = node.target in (ops.pick_columns, ops.put_columns)
    is_by_data |= node.target is ops.take_columns and operands[1].is_meta
    return is_by_data and operands[0].shape[-1] > _MOST_INDEXED


def _reduces_a_wide_row(node: Node, operands: list[Any]) -> bool:
    """Programs can share its groups, unless a later member needs them all."""
    is_held = node.target in (ops.top_columns, ops.rms_norm, ops.layer_norm, ops.add_rms_norm, ops.add_layer_norm)
    is_held |= node.target is ops.reduce_columns and not is_unrolled(*operands[1:3])
    return is_held and operands[0].shape[-1] > MOST_LANES


def _serves_several_layers(node: Node) -> bool:
    """As RoPE's angles do. Within a layer's region, each of its programs would compute them again."""
    layers = {layer_name(module_name(user)) for user in node.users}
    return not layer_name(module_name(node)) and len(layers - {""}) > 1


class _Regions:
    def __init__(self, module: GraphModule) -> None:
        self.count = 0
        self._module = module
        self._waiting: set[Node] = set()
        self._row_source: dict[str, Node] = {}  # By name, the node whose rows each has.

    def visit(self, node: Node) -> None:
        if not _is_in_a_model(node):  # It may write in place, or be skipped to.
            self._run(self._waiting, before=node)
            return
        sources = node.all_input_nodes
        with_rows = (x for x in (sources[1:] if node.target is ops.gather_rows else sources) if x.op != "get_attr")
        self._row_source[node.name] = self._rows_of(next(with_rows, node))
        operands = operands_of(node)
        if node.target is NARROW:  # Alone, it launches nothing.
            if sources[0] in self._waiting:
                self._waiting.add(node)
        elif operands is None:
            self._run(sources, before=node)
        else:
            self._run(filter(_serves_several_layers, self._waiting_among(sources)), before=node)
            if _indexes_a_wide_row(node, operands) or len(self._connected(sources)) >= _MOST_MEMBERS:
                self._run(sources, before=node)
            self._waiting |= {node, *(user for user in node.users if user.target is operator.getitem)}
            if _reduces_a_wide_row(node, operands):
                self._run([node], before=max([node, *self._waiting_among(node.users)]).next)

    def _rows_of(self, node: Node) -> Node:
        if node.target is operator.getitem and node.name not in self._row_source:
            return self._rows_of(node.all_input_nodes[0]) if _is_in_a_model(node) else node
        return self._row_source.get(node.name, node)

    def _waiting_among(self, nodes: Iterable[Node]) -> list[Node]:
        return [node for node in nodes if node in self._waiting]

    def _connected(self, nodes: Iterable[Node]) -> set[Node]:
        return reached(
            self._waiting_among(nodes), lambda node: self._waiting_among([*node.all_input_nodes, *node.users])
        )

    def _run(self, nodes: Iterable[Node], before: Node) -> None:
        """Regions that are not connected still share a launch, if they have the same rows."""
        needed = self._waiting_among(sorted(nodes))
        while needed:
            members = self._connected(node for node in needed if self._rows_of(node) is self._rows_of(needed[0]))
            for node in sorted(members, reverse=True):  # A copy that nothing reads yet is left to its reader.
                is_wanted = node in needed or _serves_several_layers(node)
                if node.target in MOVES and not is_wanted and members.isdisjoint(node.users):
                    members.remove(node)
            self._waiting -= members
            if all(node.target is NARROW for node in members):
                for node in sorted(members):
                    before.prepend(node)
            else:
                fuse(self._module, sorted(members), before)
                self.count += 1
            needed = self._waiting_among(needed)


def fuse_regions(module: GraphModule, context: Context) -> int:
    regions = _Regions(module)
    for node in list(module.graph.nodes):
        if node.op not in ("placeholder", "get_attr") and node.target is not operator.getitem:
            regions.visit(node)
    return regions.count
