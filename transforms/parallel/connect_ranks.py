"""Binds each `all_gather` marker to the tensor parallel group."""

from collections.abc import Sequence

import torch
from torch.fx import GraphModule
from torch.nn import functional

from autodeploy.core.interfaces import RankGroup
from autodeploy.kernels import ops
from autodeploy.transforms.ir.context import Context
from autodeploy.transforms.ir.graph import arguments, calls


def _are_consecutive(parts: Sequence[torch.Tensor]) -> bool:
    """Whether they are the chunks of one tensor, as NCCL leaves them."""
    storages = {part.untyped_storage().data_ptr() for part in parts}
    offsets = [part.storage_offset() - parts[0].storage_offset() for part in parts]
    return len(storages) == 1 and offsets == [index * parts[0].numel() for index in range(len(parts))]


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
        local = x.reshape(-1, local_width)
        if local_width < max(widths):
            local = functional.pad(local, (0, max(widths) - local_width))
        parts = self._ranks.gather_columns(local.contiguous())
        if len(local) == 1 and min(widths) == max(widths) and _are_consecutive(parts):
            return parts[0].as_strided((1, sum(widths)), (sum(widths), 1))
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
        call.meta["only_moves_values"] = True  # So a GPU may round them first, for the product that reads them.
    return len(nodes)
