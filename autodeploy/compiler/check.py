"""The check that ends compilation: the compiled graph, on a packed batch, against transformers on each sequence."""

import copy
import dataclasses
from typing import Any

import torch
from torch.fx import GraphModule

from autodeploy.core.errors import UnsupportedModelError
from autodeploy.kernels.weight_format import FLOAT32
from autodeploy.runtime.executor import Executor
from autodeploy.runtime.gpu.program import Program
from autodeploy.transforms.context import Context
from autodeploy.transforms.insert_paged_attention import kv_cache_specs
from autodeploy.transforms.pipeline import CACHE, run_passes

_LENGTH = 12
# The root-mean-square error allowed, as a share of the logits' spread: as stored, and with weights rounded.
_TOLERANCE = 2e-3
_ROUNDED_TOLERANCE = 0.25
# Rounding sends a few tokens to other experts. A fault spoils the second chunks at least, which are half of the tokens.
_ROUNDED_SHARE_OF_TOKENS = 2 / 3


def probe_sequences(vocab_size: int, max_positions: int) -> list[list[int]]:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(vocab_size, (2, min(_LENGTH, max_positions)), generator=generator).tolist()


def run_sequences(module: GraphModule, context: Context, sequences: list[list[int]]) -> dict[str, torch.Tensor]:
    """The outputs for sequences of one length, from a graph that has weights but no cache yet.

    They run packed together in two chunks, so that the second reads the cache.
    """
    count = len(sequences)
    length = len(sequences[0])
    probe = GraphModule(module, copy.deepcopy(module.graph))
    page_counts = {spec.name: count for spec in kv_cache_specs(probe, context)}
    paged = dataclasses.replace(context, page_size=length, page_counts=page_counts)
    run_passes(CACHE, probe, paged, "check")
    executor: Any = Program(probe, context.gpu) if context.gpu else Executor(probe)
    chunks = []
    for start, end in ((0, length // 2), (length // 2, length)):
        tokens = torch.tensor(sequences)[:, start:end].flatten()
        positions = torch.arange(start, end).repeat(count)
        spans = torch.tensor([[index * (end - start), end - start, start, length] for index in range(count)])
        tables = torch.full((count, 1), -1), *[torch.arange(count)[:, None]] * len(page_counts)
        images = (tokens[:0], torch.empty(0, 1)) if context.image_entry else ()
        inputs = tokens, positions, *images, torch.arange(len(tokens)), spans, *tables
        chunks.append({name: x.cpu() for name, x in executor(*(x.to(context.gpu) for x in inputs)).items()})
    return {name: torch.cat([chunk[name].unflatten(0, (count, -1)) for chunk in chunks], dim=1) for name in chunks[0]}


def rounds_in_kernels(context: Context, is_quantized: bool) -> bool:
    """Whether weights or activations are rounded. A GPU rounds activations to the weights' type, even as stored."""
    if context.gpu:
        return is_quantized or context.weight_format != FLOAT32
    return is_quantized or context.weight_format is not None


def check_against_eager(
    name: str, actual: torch.Tensor, expected: torch.Tensor, *, is_rounded: bool = False, has_own_passes: bool = False
) -> None:
    # Weights that hold NaN are no fault of the compiler's, and are reported when a request meets them.
    finite = expected.isfinite()
    if not finite.any():
        return
    error = (actual - expected)[finite].square().mean().sqrt()
    if is_rounded and error.isfinite():
        errors = (actual - expected).where(finite, 0).square().mean(-1).sqrt()
        error = errors.quantile(_ROUNDED_SHARE_OF_TOKENS)
    spread = expected[finite].std()
    if not error <= (_ROUNDED_TOLERANCE if is_rounded else _TOLERANCE) * spread:
        rounding = ", or does not survive rounding to its dtype or quantization" * is_rounded
        advice = " If a pass of yours is meant to change them, add 'check': False to transforms." * has_own_passes
        raise UnsupportedModelError(
            f"{name} would be wrong: its compiled logits differ from transformers' by {error / spread:.2%} of their "
            f"spread. It probably mixes tokens outside attention, or ignores position_ids{rounding}.{advice}"
        )
