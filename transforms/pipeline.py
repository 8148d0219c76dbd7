"""The passes in order, and the clean-up and checks between them."""

import time
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from torch.fx import GraphModule

from autodeploy.core.errors import UnsupportedModelError
from autodeploy.transforms.capture_boundaries import capture_boundaries
from autodeploy.transforms.context import Context
from autodeploy.transforms.fuse_activation import fuse_activation
from autodeploy.transforms.fuse_gate_up import fuse_gate_up
from autodeploy.transforms.fuse_qkv import fuse_qkv
from autodeploy.transforms.fuse_residual_norm import fuse_residual_norm
from autodeploy.transforms.graph import tidy
from autodeploy.transforms.insert_paged_attention import insert_paged_attention
from autodeploy.transforms.isolate_fallbacks import isolate_fallbacks
from autodeploy.transforms.load_weights import load_weights
from autodeploy.transforms.pack_weights import pack_weights
from autodeploy.transforms.recognise_activations import recognise_activations
from autodeploy.transforms.recognise_attention import recognise_attention
from autodeploy.transforms.recognise_elementwise import recognise_elementwise
from autodeploy.transforms.recognise_linear import recognise_linear
from autodeploy.transforms.recognise_norms import recognise_norms
from autodeploy.transforms.recognise_rope import recognise_rope
from autodeploy.transforms.select_logit_rows import select_logit_rows
from autodeploy.transforms.simplify import simplify

Pass = Callable[[GraphModule, Context], int]
"""Edits a graph in place, and returns how many matches it found."""

# These read only the context's boundaries, so their result is cached for every other option.
STRUCTURE: tuple[Pass, ...] = (
    capture_boundaries,
    simplify,
    recognise_attention,
    recognise_linear,
    recognise_norms,
    recognise_rope,
    recognise_activations,
    recognise_elementwise,
    fuse_activation,
    fuse_gate_up,
    fuse_qkv,
    fuse_residual_norm,
    isolate_fallbacks,
    select_logit_rows,
)
WEIGHTS: tuple[Pass, ...] = (pack_weights, load_weights)
CACHE: tuple[Pass, ...] = (insert_paged_attention,)

# The passes that must match in a language model, and what it means when one does not.
REQUIRED: dict[Pass, str] = {
    recognise_attention: "it never calls transformers' attention interface",
    recognise_linear: "it has no linear layer",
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
    required: Mapping[Pass, str] = REQUIRED,
) -> list[PassReport]:
    """Leaves `module.graph` final; call `module.recompile()` before running the module itself."""
    reports = []
    tidy(module)
    for transform in passes:
        start = time.perf_counter()
        matches = transform(module, context)
        if not matches and transform in required:
            raise UnsupportedModelError(f"{transform.__name__} matched nothing: {required[transform]}")
        try:
            tidy(module)
        except (RuntimeError, KeyError) as error:
            raise RuntimeError(f"the pass {transform.__name__} left a malformed graph: {error}") from error
        reports.append(PassReport(graph, transform.__name__, matches, time.perf_counter() - start))
    return reports
