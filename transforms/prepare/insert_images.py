"""Replaces the embeddings of image placeholder tokens with the image's embeddings."""

import torch
from torch.fx import GraphModule

from autodeploy.base.errors import UnsupportedModelError
from autodeploy.kernels import ops
from autodeploy.transforms.ir.context import Context
from autodeploy.transforms.ir.edit import add_input, as_row, emit, reshaped
from autodeploy.transforms.ir.graph import is_float_activation, modules_of, numel, shape


def insert_images(module: GraphModule, context: Context) -> int:
    if context.image_entry is None:
        return 0
    in_entry = (node for node in module.graph.nodes if context.image_entry in modules_of(node))
    inside = list(filter(is_float_activation, in_entry))
    if not inside:
        raise UnsupportedModelError("its graph never calls its input embedding, where images would enter")
    embedded = inside[-1]
    before = embedded.next
    users = list(embedded.users)
    rows = add_input(module, "image_rows", 0)
    states = add_input(module, "image_states", 0, numel(embedded), dtype=torch.float32)
    merged = reshaped(before, emit(before, ops.replace_rows, as_row(before, embedded), rows, states), shape(embedded))
    node = embedded
    while (node := node.next) is not before:
        node.meta.update({key: embedded.meta[key] for key in ("nn_module_stack", "module")})
    for user in users:
        user.replace_input_with(embedded, merged)
    return 1
