"""Binds each `all_gather` marker to the tensor parallel group."""

import torch
from torch.fx import GraphModule
from torch.nn import functional

from autodeploy.core.interfaces import RankGroup
from autodeploy.kernels import ops
from autodeploy.transforms.context import Context
from autodeploy.transforms.graph import arguments, calls


class AllGather(torch.nn.Module):
    """Concatenates the column shards of all tensor parallel ranks. `widths` gives each rank's shard width."""

    def __init__(self, ranks: RankGroup, widths: list[int], groups: int, *, is_last: bool) -> None:
        super().__init__()
        self._ranks = ranks
        self._widths = list(widths)
        self._groups = groups
        self._is_last = is_last

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        joined = self._gather(x) if len(x) and not x.is_meta else x.new_empty(len(x), sum(self._widths) * self._groups)
        if self._is_last:
            self._ranks.end_pass()
        return joined

    def _gather(self, x: torch.Tensor) -> torch.Tensor:
        widths = self._widths
        local_width = self._widths[self._ranks.rank]
        parts = self._ranks.gather_columns(functional.pad(x.reshape(-1, local_width), (0, max(widths) - local_width)))
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], 1).view(len(x), -1)


def connect_ranks(module: GraphModule, context: Context) -> int:
    if context.ranks is None:
        return 0
    nodes = calls(module, ops.all_gather)
    plans = context.ranks.exchange([[list(node.args[1]), node.args[2]] for node in nodes])  # type: ignore[arg-type]
    if any(plan != plans[0] for plan in plans):
        raise ValueError("The ranks have compiled different graphs: give them all the same model and options")
    for node in nodes:
        x, *layout = arguments(node)
        module.add_submodule(node.name, AllGather(context.ranks, *layout, is_last=node is nodes[-1]))
        with module.graph.inserting_before(node):
            call = module.graph.call_module(node.name, (x,))
        node.replace_all_uses_with(call, propagate_meta=True)
    return len(nodes)
