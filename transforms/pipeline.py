"""The passes in order, and the clean-up and checks between them."""

import functools
import time
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from torch.fx import GraphModule

from autodeploy.base.errors import UnsupportedModelError
from autodeploy.transforms.adapters.allocate import allocate_adapters
from autodeploy.transforms.adapters.insert import insert_adapters
from autodeploy.transforms.cache.paged_attention import insert_paged_attention
from autodeploy.transforms.cache.shared_attention import insert_shared_attention
from autodeploy.transforms.cache.states import insert_states
from autodeploy.transforms.fuse.acceptance import fuse_acceptance
from autodeploy.transforms.fuse.activation import fuse_activation
from autodeploy.transforms.fuse.adapted_gates import round_adapted_gates
from autodeploy.transforms.fuse.experts import fuse_experts
from autodeploy.transforms.fuse.gate_up import fuse_gate_up
from autodeploy.transforms.fuse.qkv import fuse_qkv
from autodeploy.transforms.fuse.regions import fuse_regions
from autodeploy.transforms.fuse.residual_norm import fuse_residual_norm
from autodeploy.transforms.fuse.rotations import fuse_rotations
from autodeploy.transforms.fuse.rounding import fuse_rounding
from autodeploy.transforms.fuse.splits import fuse_splits
from autodeploy.transforms.fuse.tails import fuse_tails
from autodeploy.transforms.ir.context import Context
from autodeploy.transforms.ir.edit import tidy
from autodeploy.transforms.lower.decompose import decompose
from autodeploy.transforms.lower.isolate_fallbacks import isolate_fallbacks
from autodeploy.transforms.lower.split_complex import split_complex
from autodeploy.transforms.lower.to_rows import lower_to_rows
from autodeploy.transforms.parallel.connect_ranks import connect_ranks
from autodeploy.transforms.parallel.shard import shard
from autodeploy.transforms.prepare.capture_boundaries import capture_boundaries
from autodeploy.transforms.prepare.insert_images import insert_images
from autodeploy.transforms.prepare.simplify import simplify
from autodeploy.transforms.recognise.activations import recognise_activations
from autodeploy.transforms.recognise.attention import recognise_attention
from autodeploy.transforms.recognise.conv import recognise_conv
from autodeploy.transforms.recognise.latent_attention import absorb_latent_attention
from autodeploy.transforms.recognise.linear import recognise_linear
from autodeploy.transforms.recognise.norms import recognise_norms
from autodeploy.transforms.recognise.positions import recognise_positions
from autodeploy.transforms.recognise.recurrence import recognise_recurrence
from autodeploy.transforms.recognise.rope import recognise_rope
from autodeploy.transforms.recognise.token_mixers import find_token_mixers
from autodeploy.transforms.step.select_logit_rows import select_logit_rows
from autodeploy.transforms.step.splice import is_spliced
from autodeploy.transforms.weights.cache_scales import find_cache_scales
from autodeploy.transforms.weights.load import load_weights
from autodeploy.transforms.weights.pack import pack_weights

Pass = Callable[[GraphModule, Context], int]
"""Edits a graph in place, and returns how many matches it found."""

Watch = Callable[[str, str, GraphModule], None]
"""Is given the name of a graph, that of the pass which has just run, and the graph."""

# These read neither weights nor their types, so their result is cached for every other option.
STRUCTURE: tuple[Pass, ...] = (
    insert_images,
    capture_boundaries,
    simplify,
    recognise_positions,
    recognise_attention,
    recognise_conv,
    recognise_linear,
    recognise_norms,
    recognise_recurrence,
    find_token_mixers,
    recognise_rope,
    recognise_activations,
    absorb_latent_attention,
    split_complex,
    decompose,
    lower_to_rows,
    fuse_activation,
    fuse_gate_up,
    shard,
    fuse_qkv,
    insert_adapters,
    fuse_residual_norm,
    isolate_fallbacks,
    select_logit_rows,
)
WEIGHTS: tuple[Pass, ...] = (find_cache_scales, pack_weights, load_weights, allocate_adapters, connect_ranks)
CACHE: tuple[Pass, ...] = (insert_paged_attention, insert_states, insert_shared_attention)
# These run on the spliced step, where a result's readers in other graphs are known.
GPU: tuple[Pass, ...] = (
    fuse_rotations,
    fuse_experts,
    fuse_regions,
    fuse_tails,
    fuse_rounding,
    fuse_splits,
    fuse_acceptance,
    round_adapted_gates,
)

# Without one of these a model is only slower, or needs a larger KV cache.
OPTIONAL = (
    *("recognise_norms", "recognise_rope", "recognise_activations", "split_complex", "decompose", "lower_to_rows"),
    *("absorb_latent_attention", "fuse_activation", "fuse_gate_up", "fuse_qkv", "fuse_residual_norm"),
    *(transform.__name__ for transform in GPU if transform is not round_adapted_gates),
)
# The passes that must match in a language model, and what it means when one does not.
REQUIRED = {
    "find_token_mixers": "it neither calls transformers' attention interface nor keeps a state in its cache",
    "recognise_linear": "it has no linear layer",
}


class PassReport(NamedTuple):
    """`cached` marks a pass whose result came from the compile cache; `seconds` is then what it first took."""

    graph: str
    name: str
    matches: int
    seconds: float
    cached: bool = False


def run_passes(
    passes: Iterable[Pass],
    module: GraphModule,
    context: Context,
    graph: str,
    *,
    required: Mapping[str, str] = REQUIRED,
    watch: Watch | None = None,
) -> list[PassReport]:
    """Leaves `module.graph` final; call `module.recompile()` before running the module itself."""
    reports = []
    # Outside its models, a step's nodes have no example values for `tidy` to work on.
    clean_up = module.graph.lint if is_spliced(module) else functools.partial(tidy, module)
    clean_up()
    for transform in passes:
        start = time.perf_counter()
        matches = transform(module, context) or 0
        if not matches and transform.__name__ in required:
            raise UnsupportedModelError(f"{transform.__name__} matched nothing: {required[transform.__name__]}")
        try:
            clean_up()
        except (RuntimeError, KeyError) as error:
            raise RuntimeError(f"the pass {transform.__name__} left a malformed graph: {error}") from error
        reports.append(PassReport(graph, transform.__name__, matches, time.perf_counter() - start))
        if watch:
            watch(graph, transform.__name__, module)
    return reports
