"""The CPU kernels' cases on the GPU's kernels, and their bit-invariance. Each check takes the device to run on."""

import functools

import torch

from autodeploy.kernels import ops
from autodeploy.kernels.triton.fp8_cache import operand_type
from tests.kernels.cases import CASES, FLOATS, FP8, ints, is_computed, randn, results
from tests.kernels.invariance import ROWWISE, Sequence, assert_ignores_other_rows, assert_nodes_equal_their_paths
from tests.kernels.triton import (
    attention_checks,
    lora_checks,
    product_checks,
    region_checks,
    sampling_checks,
    state_checks,
)
from tests.kernels.triton.product_checks import PACKED_AT, gpu_kernel

ON_THE_HOST = ops.index_suffixes, ops.draft_suffixes, ops.fill_lanes, ops.round_into_panels, ops.split_bit_fields
_CACHE_AT = {ops.paged_attention: 3, ops.cached_attention: 1}
PADDING = {ops.begin_draft: 0, ops.begin_block: 0, ops.append_masks: 0, ops.grow_trees: 0, ops.describe_drafts: -1}


def for_a_gpu(op, args, device):
    """A case's arguments on the device, with its weights in that one's layout."""
    args = product_checks.repacked(op, args, device) if op in PACKED_AT else args
    return [arg.to(device) if isinstance(arg, torch.Tensor) else arg for arg in args]


def matches_its_reference(name, device):
    op, args = CASES[name]
    if op in PACKED_AT:
        product_checks.assert_matches_its_reference(op, args, device)
        return
    for actual, expected in zip(
        results(state_checks.in_reference_order(op), op, for_a_gpu(op, args, device)),
        results(ops.REFERENCES[op], op, args),
        strict=True,
    ):
        actual = actual.cpu()
        if op in PADDING:
            padded = torch.full_like(actual, PADDING[op])
            padded[tuple(map(slice, expected.shape))] = expected
            expected = padded
        atol, rtol = (1e-5, 2e-6) if is_computed(op, actual) else (0, 0)
        if op in _CACHE_AT and atol:  # Queries and weights meet the tensor cores in the cache's type, or in float16.
            atol = max(atol, 3 * torch.finfo(operand_type(args[_CACHE_AT[op]])).eps)
        torch.testing.assert_close(actual, expected, atol=atol, rtol=rtol, equal_nan=True)


def _attention(device, latent):
    return functools.partial(Sequence, attend=gpu_kernel(ops.paged_attention), device=device, latent=latent)


def attention_ignores_chunks_and_pages(dtype, window, device, latent=False):
    rows, sequence = randn(212, 400), _attention(device, latent)
    whole = sequence(dtype, 16, window)
    whole.write(rows[:186], gpu_kernel(ops.write_cache))
    expected = whole.run(rows[186:], 186)
    assert expected.isfinite().all()
    for chunk, page_size in [(1, 32), (7, 7)]:
        parts = sequence(dtype, page_size, window)
        parts.write(rows[:186], gpu_kernel(ops.write_cache))
        chunks = [parts.run(rows[start : start + chunk], start) for start in range(186, 200, chunk)]
        assert torch.equal(torch.cat(chunks), expected[:14])


def a_tree_node_equals_the_end_of_its_own_path(window, prefix, device, latent=False):
    sequence = _attention(device, latent)
    assert_nodes_equal_their_paths(sequence, gpu_kernel(ops.write_cache), window, prefix, nodes=(0, 2, 10, 12))


def an_fp8_tree_node_equals_the_end_of_its_own_path(device):
    assert_nodes_equal_their_paths(_attention(device, False), gpu_kernel(ops.write_cache), 0, 61, (2, 12), FP8)


def latent_attention_is_invariant(device):
    attention_ignores_chunks_and_pages(torch.bfloat16, 0, device, latent=True)
    a_tree_node_equals_the_end_of_its_own_path(0, 125, device, latent=True)


def attention_rotates_and_rounds_as_other_ops_would(device):
    op, args = CASES["paged_attention-float16-24"]
    angles = randn(26, 24).to(device), randn(26, 24).to(device)
    q, k, *rest = for_a_gpu(op, args, device)
    expected = results(gpu_kernel(op), op, [*(gpu_kernel(ops.rope)(x, *angles) for x in (q, k)), *rest])
    actual = results(
        functools.partial(gpu_kernel(ops.FUSED[op]), angles=angles, dtype=torch.bfloat16), op, [q, k, *rest]
    )
    torch.testing.assert_close(actual, [expected[0].bfloat16(), *expected[1:]], atol=0, rtol=0)


def rowwise_ops_ignore_the_other_rows(name, device):
    op, args = CASES[name]
    assert_ignores_other_rows(gpu_kernel(op), for_a_gpu(op, args, device), copies=2)


def wide_rows_match_the_cpu(device):
    """A vocabulary of several blocks, with more tokens ranked than are searched for."""
    logits, counts = randn(2, 20001) * 3, ints([40, 3])
    _, (_, rows, suffixes, settings, factors, lists, biases, *_) = CASES["process_logits"]
    sampling = logits, rows[[12, 17]], suffixes[[12, 17]], settings, factors, lists, biases, None, None, None
    ranking = logits, counts, False
    for op, args in [(ops.top_logprobs, ranking), (ops.argmax, (logits,)), (ops.process_logits, sampling)]:
        actual = [tensor.cpu() for tensor in results(gpu_kernel(op), op, for_a_gpu(op, args, device))]
        torch.testing.assert_close(actual, results(op, op, args), atol=1e-5, rtol=1e-6)


def _named(check, *settings):
    return {
        "-".join([check.__name__, *map(str, setting)]).replace("torch.", ""): functools.partial(check, *setting)
        for setting in settings or [()]
    }


_OTHER_CHECKS = attention_checks, lora_checks, region_checks, sampling_checks, state_checks
_OTHER_CASES = [case for checks in _OTHER_CHECKS for case in checks.CASES]
CHECKS = {
    **_named(matches_its_reference, *[(name,) for name, (op, _) in CASES.items() if op not in ON_THE_HOST]),
    **{name: check for row in product_checks.SETTINGS for name, check in _named(*row).items()},
    **_named(attention_ignores_chunks_and_pages, *zip((*FLOATS, FP8), (100, -95, 0, 0), strict=True)),
    **_named(a_tree_node_equals_the_end_of_its_own_path, (0, 0), (0, 61), (0, 189), (2, 30), (66, 126), (-16, 13)),
    **_named(rowwise_ops_ignore_the_other_rows, *[(name,) for name in ROWWISE]),
    **_named(an_fp8_tree_node_equals_the_end_of_its_own_path),
    **_named(latent_attention_is_invariant),
    **{name: run for check, *setting in _OTHER_CASES for name, run in _named(check, setting).items()},
    **_named(attention_rotates_and_rounds_as_other_ops_would),
    **_named(wide_rows_match_the_cpu),
}
