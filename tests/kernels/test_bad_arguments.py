import pytest
import torch

from tests.kernels.cases import CASES, PARENTS, PATHS, SPANS, cloned, ints, randn


def edited(table, index, value):
    table = table.clone()
    table[index] = value
    return table


ATTENTION = "paged_attention-float32-64"


@pytest.mark.parametrize(
    ("case", "argument", "value", "message"),
    [
        ("packed_linear-float32-1", "x", randn(1, 200), "another number of inputs"),
        ("packed_linear-float32-1", "x", randn(1, 128).half(), "x must be a 2-D float32"),
        ("packed_linear-float32-1", "width", 500, "another number of outputs"),
        ("packed_linear-float32-1", "weight", randn(96, 128), "not a packed weight"),
        ("packed_linear-Q4_K-1", "weight_format", "uint4,scale=float16", "not a packed weight of that format"),
        ("packed_linear-Q4_K-1", "weight_format", "uint3", "unknown type"),
        ("packed_linear-Q4_K-1", "weight_format", "uint4,group=0,scale=int8", "powers of two for its groups"),
        ("packed_linear-Q4_K-1", "weight_format", "uint4,block=4096,scale=int8", "not from 0 to 256"),
        ("packed_linear-Q4_K-1", "weight_format", "nf4,scale=int8,offset=int8", "to a codebook"),
        ("packed_linear-float32-1", "bias", randn(3), "bias must have 96"),
        ("packed_linear-float32-1", "activation", "swish", "activation must be"),
        ("packed_embedding-int8", "ids", ints([45]), "outside the table"),
        ("add_lora-heads", "slots", ints([0, 2, -1]), "slot is out of range"),
        ("add_lora-heads", "slots", ints([0, 1]), "slots must have the shape"),
        ("add_lora-heads", "ranks", ints([[4, 5, 4], [0, 0, 0]]), "rank is out of range"),
        ("add_lora-heads", "starts", ints([0, 80, 48, 72]), "starts must not fall"),
        ("add_lora-heads", "x", randn(3, 80), "one input, or one for each segment"),
        ("add_lora-heads", "up", randn(2, 3, 72), "up must have the shape"),
        ("add_lora-ids", "x", ints([0, 45, 1]), "id is out of range"),
        ("row_slots", "tokens", torch.arange(25), "more rows than there are tokens"),
        ("packed_embedding-int8", "ids", ints([-1]), "outside the table"),
        ("rms_norm-60", "weight", randn(7), "must divide"),
        ("add-matrix", "b", randn(2, 37), "the same rows"),
        ("add-matrix", "b", randn(36), "one width"),
        ("unary-exp", "kind", "gamma", "no such kind"),
        ("take_columns-5", "starts", ints([32]), "start is out of range"),
        ("pick_columns-row", "length", 5, "must divide"),
        ("top_columns", "count", 19, "hold count"),
        ("reduce_columns-sum-4", "inner", 5, "must divide"),
        ("replace_rows", "rows", ints([0, 3]), "out of range"),
        ("packed_expert_linear-int8-own", "experts", 5, "bias must have"),
        ("packed_expert_linear-int8-own", "x", randn(3, 100), "one for each slot"),
        ("cached_conv-silu", "slots", ints([[0, 6]] * 4), "slot is out of range"),
        ("cached_conv-silu", "drafts", randn(7, 150), "too few rows"),
        ("cached_recurrence-delta", "slots", ints([[0, -1]] * 4), "slot is out of range"),
        ("cached_recurrence-delta", "key_heads", 3, "must divide"),
        ("cached_recurrence-delta", "decay", randn(26, 5), "a factor for each head"),
        ("cached_recurrence-mamba2", "states", torch.zeros(6, 3, 8, 32).half(), "float32"),
        ("commit_recurrence-kda", "paths", edited(PATHS, (2, 3), 6), "must rise from the root"),
        (ATTENTION, "sinks", randn(3), "sinks must have 2"),
        ("rope-8", "cos", randn(2, 8), "one row per row"),
        ("gather_rows-floats", "rows", ints([5]), "out of range"),
        ("top_logprobs", "counts", ints([204] * 6), "out of range"),
        (ATTENTION, "parents", edited(PARENTS, (2, 2), 3), "an earlier node"),
        (ATTENTION, "parents", PARENTS[:, :3], "more nodes"),
        (ATTENTION, "parents", PARENTS.int(), "int64"),
        (ATTENTION, "spans", edited(SPANS, (1, 0), 5), "in order"),
        (ATTENTION, "spans", edited(SPANS, (1, slice(2, 4)), 10**6), "past its page table"),
        (ATTENTION, "spans", edited(SPANS, (1, 2), -1), "out of range"),
        (ATTENTION, "pages", torch.full((4, 4), 16), "outside the cache"),
        (ATTENTION, "k", randn(26, 100), "do not fit the cache"),
        ("paged_attention-latent-float32", "v", randn(26, 28), "do not fit the cache"),
        (ATTENTION, "q", randn(25, 128), "rows that spans describes"),
        (ATTENTION, "page_size", 0, "positive page size"),
        ("commit_path-float32", "paths", edited(PATHS, (2, 3), 6), "must rise from the root"),
        ("unpack_trees", "chosen", ints([1, 2]), "one entry per tree node"),
        ("begin_draft-deep-False", "plans", ints([[0, 3, 99, 99, 0, 0]] * 4), "must end within the span"),
        ("begin_draft-backlog", "backlog", ints([1, 2]), "a backlog must"),
        ("begin_draft-backlog", "shift", True, "reads no states"),
        ("append_masks-3", "sources", ints([1, 2]), "rows that spans describes"),
        ("append_masks-3", "count", -1, "count must be"),
        ("index_suffixes", "index", torch.full((9, 11), 9, dtype=torch.int32), "damaged"),
        ("index_suffixes", "tokens", ints([2**31]), "out of range"),
        ("draft_suffixes", "shared", torch.zeros(9, 5, dtype=torch.int32), "shared must have the shape"),
        ("fill_lanes-4-8", "start", 33, "run past a block"),
        ("fill_lanes-4-8", "places", ints([0, 1, 2, 3, 32]), "outside the panels"),
        ("round_into_panels-int4-float32", "places", torch.full((19,), 64), "outside the panels"),
        ("round_into_panels-int4-float32", "rows", randn(18, 150), "a row for each place"),
        ("round_into_panels-int4-float32", "rows", randn(19, 161), "panels must have the shape"),
        ("round_into_panels-int4-float32", "rows", randn(19, 150).long(), "float16 or bfloat16"),
        ("round_into_panels-int4-float32", "weight_format", "uint4,scale=float16,zero_points", "int8, int4 or fp8"),
        ("split_bit_fields-4-64", "start", 4, "run past a block"),
        ("split_bit_fields-4-64", "run", 48, "whole runs"),
        ("draft_suffixes", "shortest", 0, "must rise from 1"),
        ("accepted_paths", "accept_index", torch.full((4, 6), 23), "another request's slot"),
        ("process_logits", "token_lists", ints([1]), "lie outside token_lists"),
        ("process_logits", "masks", None, "mask is missing"),
        ("add_noise", "settings", torch.zeros(2, 12, dtype=torch.int64), "names a request"),
        ("relax_sampled", "draft_probs", randn(5, 203), "draft_probs must have the shape"),
        ("relax_asd", "chosen", torch.full((32,), 203), "outside the vocabulary"),
        ("concat", "b", randn(2, 5), "rows"),
        ("rank_drafts", "token_map", ints([1]), "one entry per column"),
        ("grow_trees-beam-1", "choices", ints([[0, 3, 1]]), "choice is out of range"),
        ("grow_trees-beam-1", "choices", ints([[0, 1, 1]] * 30), "outgrown its pool"),
        ("grow_trees-beam-2", "spans", ints([[0, 0, 0, 0]] * 4), "one row per node that grows"),
        ("write_cache-float32", "cache_scales", torch.ones(2, 2), "only an FP8 cache"),
        ("write_cache-fp8", "cache_scales", torch.ones(2, 3), "cache_scales must have the shape"),
        ("paged_attention-fp8-64", "cache_scales", torch.zeros(2, 2), "finite and positive"),
        ("write_cache-float32", "k", randn(25, 48), "rows that spans describes"),
    ],
)
def test_a_bad_argument_is_refused_by_name(case, argument, value, message):
    op, args = CASES[case]
    args = cloned(args)
    args[[spec.name for spec in op._schema.arguments].index(argument)] = value
    with pytest.raises(ValueError, match=message):
        op(*args)
