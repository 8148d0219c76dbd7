"""The engine's ops. Importing this registers them under `torch.ops.autodeploy`."""

from autodeploy.kernels.ops.columns import (
    as_floats,
    as_ids,
    concat,
    pick_columns,
    put_columns,
    reduce_columns,
    take_columns,
    top_columns,
)
from autodeploy.kernels.ops.dense import packed_embedding, packed_expert_linear, packed_linear
from autodeploy.kernels.ops.draft import append_masks, begin_block, begin_draft
from autodeploy.kernels.ops.follow_on import follow_on
from autodeploy.kernels.ops.fused import FUSED
from autodeploy.kernels.ops.logits import argmax, rank_drafts, token_logprobs, top_logprobs
from autodeploy.kernels.ops.lora import add_lora, lora_site, row_slots
from autodeploy.kernels.ops.markers import (
    all_gather,
    attention,
    embedding,
    expert_linear,
    gated_linear,
    linear,
    traced_attention,
)
from autodeploy.kernels.ops.paged import commit_path, paged_attention, write_cache
from autodeploy.kernels.ops.pointwise import ACTIVATIONS, BINARY, UNARY, activation, add, binary, mul, unary, where
from autodeploy.kernels.ops.quantized_packing import fill_lanes, round_into_panels, split_bit_fields
from autodeploy.kernels.ops.recurrent import (
    cached_conv,
    cached_recurrence,
    causal_conv,
    commit_conv,
    commit_recurrence,
    recurrence,
    recurrent_state_shape,
)
from autodeploy.kernels.ops.registry import CUDA_FAKES, NATIVE_OPS, REFERENCES, TOKEN_MIXERS
from autodeploy.kernels.ops.relaxed import blank_draft_probs, record_draft_probs, relax_asd, relax_sampled
from autodeploy.kernels.ops.routes import route_slots
from autodeploy.kernels.ops.rowwise import (
    add_layer_norm,
    add_rms_norm,
    gather_rows,
    layer_norm,
    replace_rows,
    rms_norm,
    rope,
    rope_angles,
)
from autodeploy.kernels.ops.sampling import add_noise, describe_drafts, keep_processed, process_logits
from autodeploy.kernels.ops.sglang_tree import build_tree_kernel_efficient
from autodeploy.kernels.ops.shared_cache import cached_attention, pin_drafts, shared_attention
from autodeploy.kernels.ops.suffix import draft_suffixes, index_suffixes
from autodeploy.kernels.ops.tree import grow_trees, plant_trees, select_trees
from autodeploy.kernels.ops.verify import (
    accept_trees,
    accepted_paths,
    build_tree,
    tree_speculative_sampling_target_only,
    unpack_trees,
    verify_tree_greedy,
)
