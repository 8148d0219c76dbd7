"""The engine's ops. Importing this registers them under `torch.ops.autodeploy`."""

from autodeploy.kernels.ops.dense import packed_embedding, packed_linear
from autodeploy.kernels.ops.draft import begin_draft, extend_chain
from autodeploy.kernels.ops.logits import argmax, top_logprobs
from autodeploy.kernels.ops.markers import attention, embedding, gated_linear, linear, traced_attention
from autodeploy.kernels.ops.paged import accept_tree, cache_shapes, commit_path, paged_attention
from autodeploy.kernels.ops.registry import NATIVE_OPS, REFERENCES
from autodeploy.kernels.ops.rowwise import (
    ACTIVATIONS,
    activation,
    add,
    add_layer_norm,
    add_rms_norm,
    gather_rows,
    layer_norm,
    mul,
    rms_norm,
    rope,
    rope_angles,
)

__all__ = [
    "ACTIVATIONS",
    "NATIVE_OPS",
    "REFERENCES",
    "accept_tree",
    "activation",
    "add",
    "add_layer_norm",
    "add_rms_norm",
    "argmax",
    "attention",
    "begin_draft",
    "cache_shapes",
    "commit_path",
    "embedding",
    "extend_chain",
    "gated_linear",
    "gather_rows",
    "layer_norm",
    "linear",
    "mul",
    "packed_embedding",
    "packed_linear",
    "paged_attention",
    "rms_norm",
    "rope",
    "rope_angles",
    "top_logprobs",
    "traced_attention",
]
