"""Builds trees from a beam search's record, as sgl_kernel does, on top of `build_tree`."""

import torch
from torch import Tensor

from autodeploy.kernels.ops.registry import compose
from autodeploy.kernels.ops.verify import build_tree

_FULL_MASK, _NODES_ONLY, _BIT_PACKED = range(3)


def _require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(f"build_tree_kernel_efficient: {message}")


def _parents(parent_list: Tensor, selected_index: Tensor, topk: int) -> Tensor:
    """A node whose parent was not selected gets -2, which `build_tree` refuses."""
    groups = selected_index // topk
    known = torch.nn.functional.pad(parent_list, (0, 1), value=-1)
    wanted = known.gather(1, groups.clamp(0, parent_list.shape[1]))
    found = (wanted[:, :, None] == selected_index[:, None, :]) & (selected_index >= 0)[:, :, None]
    nodes = torch.arange(1, selected_index.shape[1] + 1, device=selected_index.device)
    parents = (found * nodes).sum(2).where(found.sum(2) == 1, -2).where(groups != 0, 0)
    return torch.nn.functional.pad(parents, (1, 0), value=-1).long()


def _visible(parents: Tensor, depth: int) -> Tensor:
    """`[requests, nodes, nodes]`: each node sees itself and its ancestors."""
    nodes = torch.arange(parents.shape[1], device=parents.device)
    above = nodes.expand_as(parents)
    visible = above[:, :, None] == nodes
    for _ in range(depth):
        above = parents.gather(1, above).clamp_min(0)
        visible |= above[:, :, None] == nodes
    return visible


def _mask_entries(mask: Tensor, visible: Tensor, lengths: Tensor, mode: int) -> tuple[Tensor, Tensor]:
    """Places in the flat mask, and their values."""
    count = visible.shape[1]
    nodes = torch.arange(count, device=mask.device)
    if mode == _FULL_MASK:
        widths = lengths + count
        starts = (widths.cumsum(0) - widths) * count + lengths
        return starts[:, None, None] + widths[:, None, None] * nodes[:, None] + nodes, visible
    if mode == _BIT_PACKED:
        _require(mask.dtype != torch.bool and count <= 8 * mask.itemsize, "tree_mask needs a bit for every node")
        visible = (visible.long() << nodes).sum(2)
    return torch.arange(visible.numel(), device=mask.device), visible.flatten()


@compose(writes=("tree_mask", "positions", "retrive_index", "retrive_next_token", "retrive_next_sibling"))
def build_tree_kernel_efficient(
    parent_list: Tensor,
    selected_index: Tensor,
    verified_seq_len: Tensor,
    tree_mask: Tensor,
    positions: Tensor,
    retrive_index: Tensor,
    retrive_next_token: Tensor,
    retrive_next_sibling: Tensor,
    topk: int,
    depth: int,
    draft_token_num: int,
    tree_mask_mode: int = _FULL_MASK,
) -> None:
    """Node i is the candidate `selected_index[i - 1]`, a child of the candidate `parent_list[candidate // topk]`."""
    outputs = (positions, retrive_index, retrive_next_token, retrive_next_sibling)
    requests = verified_seq_len.numel()
    indices = (parent_list, selected_index, verified_seq_len, *outputs)
    _require(all(x.dtype in (torch.int32, torch.int64) for x in indices if x.numel()), "indices must be int32 or int64")
    _require(topk >= 1 and depth >= 0 and tree_mask_mode in range(3), "topk, depth or tree_mask_mode is out of range")
    _require(selected_index.shape == (requests, draft_token_num - 1), "selected_index needs one entry per draft")
    _require(parent_list.ndim == 2 and len(parent_list) == requests, "parent_list needs one row per request")
    _require(all(x.numel() == requests * draft_token_num for x in outputs), "each output needs one entry per node")
    is_mask = tree_mask.is_contiguous() and not tree_mask.is_floating_point()
    _require(is_mask, "tree_mask must be contiguous, and no floats")
    _require(tree_mask.numel() or not requests, "tree_mask is too short")

    parents = _parents(parent_list.long(), selected_index.long(), topk)
    lengths = verified_seq_len.flatten().long()
    depths, *links = build_tree(parents)
    flat = tree_mask.view(-1)
    visible = _visible(parents, min(depth, draft_token_num - 1))
    places, values = _mask_entries(tree_mask, visible, lengths, tree_mask_mode)
    is_tree = ((depths >= 0) & (depths <= depth)).all()
    fits = (lengths >= 0).all() & (places < len(flat)).all()
    if not (tree_mask.is_cuda and torch.cuda.is_current_stream_capturing()):
        _require(is_tree, "a node lies deeper than depth")
        _require(fits, "tree_mask is too short")
    # A captured call cannot raise, so on malformed data it writes back what was there.
    sound = is_tree & fits
    flat[places.where(sound, 0)] = values.to(flat.dtype).where(sound, flat[:1])
    for output, result in zip(outputs, (lengths[:, None] + depths, *links), strict=True):
        output.copy_(result.view(output.shape).where(sound, output))
