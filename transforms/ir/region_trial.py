"""Compares a region's generated kernel with its members, which run one by one in the CPU's kernels."""

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from autodeploy.kernels import ops
from autodeploy.kernels.ops.region import MOVES, POINTWISE
from autodeploy.transforms.ir.fused_region import FusedRegion
from autodeploy.transforms.ir.graph import arguments, calls, reached, value
from autodeploy.transforms.ir.module_names import module_name

_ROWS = 8
_TOLERANCE = 1e-4  # Of a value, and of its row's usual size.
_MOST_FLUKES = 2  # Rows. Rounding may tip a near tie, but not in the same column time after time.


def _index_sources(body: GraphModule) -> set[Node]:
    indices = [arguments(node)[1] for node in calls(body, ops.take_columns, ops.pick_columns, ops.put_columns)]
    return reached(indices, lambda node: node.all_input_nodes if node.target in (*POINTWISE, *MOVES) else ())


def trial_inputs(fused: FusedRegion) -> list[Tensor]:
    """Random rows, half of them positive so that roots and logarithms are finite. Constants keep their values."""
    body, generator = fused.body, torch.Generator().manual_seed(0)
    indices = _index_sources(body)

    def drawn(node: Node, *, is_vector: bool) -> Tensor:
        example = value(node)
        shape = example.shape if is_vector else (_ROWS, *example.shape[1:])
        if not example.is_meta:
            return example.contiguous()
        if node in indices or not example.is_floating_point():
            return torch.randint(2 if node in indices else 1000, shape, generator=generator).to(example.dtype)
        values = torch.randn(shape, generator=generator, dtype=example.dtype)
        values[:: 1 if is_vector else 2].abs_()
        return values

    placeholders = body.graph.find_nodes(op="placeholder")
    return [drawn(node, is_vector=x.is_vector) for node, x in zip(placeholders, fused.region.inputs, strict=True)]


def wrong_outputs(fused: FusedRegion, device: torch.device) -> list[str]:
    """The modules whose results the kernel gets wrong, before any rounding."""
    body, inputs = fused.body, trial_inputs(fused)
    results = fused.unrounded()(*(x.to(device) for x in inputs))
    wrong = []
    for node, actual, expected in zip(arguments(body.graph.output_node())[0], results, body(*inputs), strict=True):
        usual = expected.abs().nan_to_num(0, 0).median(1, keepdim=True).values
        is_close = (actual.cpu() - expected).abs() <= _TOLERANCE * usual + torch.finfo(torch.float32).tiny
        is_alike = is_close | actual.cpu().isclose(expected, _TOLERANCE, 0, equal_nan=True)
        if (~is_alike).sum(0).max() > _MOST_FLUKES:
            wrong.append(module_name(node) or node.name)
    return wrong
