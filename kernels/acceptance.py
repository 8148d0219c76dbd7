"""Tree acceptance for use on its own, on CPU or CUDA tensors. See docs/reference/acceptance-ops.md."""

from autodeploy.kernels.cache_format import cache_shapes
from autodeploy.kernels.ops.paged import commit_path
from autodeploy.kernels.ops.sglang_tree import build_tree_kernel_efficient
from autodeploy.kernels.ops.verify import build_tree, tree_speculative_sampling_target_only, verify_tree_greedy

__all__ = [
    "build_tree",
    "build_tree_kernel_efficient",
    "cache_shapes",
    "commit_path",
    "tree_speculative_sampling_target_only",
    "verify_tree_greedy",
]
