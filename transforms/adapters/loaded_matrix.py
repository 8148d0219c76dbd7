"""Reads a product's matrix back from a graph's packed weights, which stay right when their checkpoint is long gone."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.fx import Node

from autodeploy.kernels import ops, table
from autodeploy.kernels.ops.packing import PANEL
from autodeploy.transforms.ir.context import Context
from autodeploy.transforms.ir.graph import arguments, attribute, named_arguments, numel

ReadRows = Callable[[Tensor], Tensor]
"""Gives the float32 weights, on the CPU, of these outputs of a product, or of these ids of an embedding."""


def base_product(y: Node) -> Node:
    """The product that gives `y`, or the first of its parts."""
    return base_product(y.all_input_nodes[0]) if y.target in (ops.concat, ops.take_columns) else y


def _copied(constant: Node) -> Tensor:
    return attribute(constant).to("cpu", torch.int64, copy=True)


def _unpacked(device: str, weight: Tensor, weight_format: str, count: int, inputs: int, rows: Tensor) -> Tensor:
    rows = rows.to(weight.device)
    return table.run(ops.packed_embedding, device, rows, weight, weight_format, count, inputs).cpu()


def _joined(first: ReadRows, first_width: int, second: ReadRows, outputs: Tensor) -> Tensor:
    is_second = outputs >= first_width
    rows = torch.cat([first(outputs[~is_second]), second(outputs[is_second] - first_width)])
    return rows[is_second.argsort(stable=True).argsort()]


def _of_product(product: Node, x: Node, device: str) -> ReadRows:
    given = named_arguments(product)
    packed = device, attribute(given["weight"]), given["weight_format"]
    width = given["width"]
    if product.target is ops.packed_embedding:
        return functools.partial(_unpacked, *packed, given["count"], width)
    inputs = given.get("inputs", numel(x))
    padded_width = -(-width // (2 * PANEL)) * 2 * PANEL
    chosen = _copied(given["chosen"]).flatten() if "chosen" in given else torch.zeros(1, dtype=torch.int64)
    count = given.get("experts", 1) * padded_width
    # GPTQ may store its inputs in another order, which each matrix of a stack can have for itself.
    places = None if given["x"] is x else _copied(arguments(given["x"])[1]).view(-1, inputs).argsort(1)

    def read(outputs: Tensor) -> Tensor:
        matrices = outputs // width
        rows = _unpacked(*packed, count, inputs, chosen[matrices] * padded_width + outputs % width)
        return rows if places is None else rows.gather(1, places[matrices])

    return read


def row_reader(y: Node, x: Node, context: Context) -> ReadRows:
    """For the product `y` of `x`, in the forms that `pack_weights` gives it. The result holds no node."""
    if y.target is ops.take_columns:
        source, order, _ = arguments(y)
        read, places = row_reader(source, x, context), _copied(order)
        return lambda outputs: read(places[outputs])
    if y.target is ops.concat:
        first, second = arguments(y)
        return functools.partial(_joined, row_reader(first, x, context), numel(first), row_reader(second, x, context))
    return _of_product(y, x, table.GPU if context.gpu else table.CPU)
