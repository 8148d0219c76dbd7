"""One table of calls, run on every instruction set. Sizes straddle the vector, tile and block widths."""

import math

import torch

from autodeploy.kernels import ops
from autodeploy.kernels.ops.packing import interleave, pack

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
WEIGHTS = (*FLOATS, torch.int8)
_GENERATOR = torch.Generator().manual_seed(0)


def randn(*shape):
    return torch.randn(shape, generator=_GENERATOR)


def ints(values):
    return torch.tensor(values, dtype=torch.int64)


def cloned(args):
    return [arg.clone() if isinstance(arg, torch.Tensor) else arg for arg in args]


def results(function, op, args):
    """What a call returns, then the arguments that it writes to."""
    args = cloned(args)
    returned = function(*args)
    returned = () if returned is None else returned if isinstance(returned, tuple) else (returned,)
    return [*returned, *(arg for arg, spec in zip(args, op._schema.arguments, strict=True) if spec.is_write)]


def caches(dtype, heads=2, key_dim=24, value_dim=24, slots=256):
    return [randn(*shape).to(dtype) for shape in ops.cache_shapes(slots, heads, key_dim, value_dim)]


def page_tables(requests, page_size, slots=256):
    count = slots // page_size // requests * requests
    return torch.randperm(count, generator=_GENERATOR).view(requests, -1)


# A prefill that ends in a root, a decode, a tree, and a request with no rows.
SPANS = ints([[0, 19, 3, 21], [19, 1, 50, 50], [20, 6, 33, 33], [26, 0, 0, 0]])
PARENTS = ints([[-1] * 6, [-1] * 6, [-1, 0, 0, 2, 1, 3], [-1] * 6])
TOKENS = torch.arange(100, 126)
PATHS = ints([[0, -1, -1, -1, -1, -1], [0, -1, -1, -1, -1, -1], [0, 2, 3, 5, -1, -1], [-1] * 6])


def _dense():
    for dtype in WEIGHTS:
        for rows, outputs, inputs, kind in [
            (1, 96, 128, "none"),
            (5, 37, 75, "gelu_tanh"),
            (29, 50, 200, "relu"),
            (0, 8, 8, "none"),
        ]:
            weight = pack(randn(outputs, inputs) / math.sqrt(inputs), dtype)
            bias = None if kind == "none" else randn(outputs)
            yield f"{dtype}-{rows}", ops.packed_linear, (randn(rows, inputs), weight, outputs, False, bias, kind)
        gated = pack(interleave(randn(41, 70) / 8, randn(41, 70) / 8), dtype)
        yield f"{dtype}-gated", ops.packed_linear, (randn(7, 70), gated, 41, True, randn(82), "silu")
        yield str(dtype), ops.packed_embedding, (ints([0, 44, 17, 17]), pack(randn(45, 83), dtype), 45, 83)


def _rowwise():
    for kind in ops.ACTIVATIONS:
        yield kind, ops.activation, (torch.cat([randn(3, 37) * 4, torch.linspace(-200, 200, 37)[None]]), kind)
    for op in (ops.add, ops.mul):
        yield "matrix", op, (randn(3, 37), randn(3, 37))
        yield "row", op, (randn(3, 37), randn(37))
    for group, bias in ((60, None), (12, randn(12))):
        for op in (ops.rms_norm, ops.layer_norm):
            yield str(group), op, (randn(4, 60) + 2, randn(group), bias, 1e-5)
        for op in (ops.add_rms_norm, ops.add_layer_norm):
            yield str(group), op, (randn(4, 60), randn(4, 60), randn(group), bias, 1e-2)
    yield "", ops.rope_angles, (ints([0, 1, 77, 8191]), 1e4 ** -torch.linspace(0, 1, 10), 1.25)
    for head in (8, 40, 64):
        yield str(head), ops.rope, (randn(3, 3 * head), randn(3, head), randn(3, head))
    yield "", ops.concat, (randn(3, 37), randn(3, 5))
    yield "floats", ops.gather_rows, (randn(5, 9), ints([4, 0, 4]))
    yield "ids", ops.gather_rows, (ints([7, 8, 9]), ints([2, 1]))


def _logits():
    logits = randn(6, 203)
    logits[1, [5, 90, 202]] = 9  # A tie.
    logits[2, 202] = 9
    logits[3, 100] = math.nan
    logits[4] = -math.inf
    logits[5, 10:] = -math.inf
    yield "", ops.argmax, (logits,)
    yield "", ops.top_logprobs, (logits, ints([1, 5, 0, 2, 2, 12]))
    yield "", ops.rank_drafts, (logits, None, 4)
    yield "mapped", ops.rank_drafts, (logits[:, :3].contiguous(), ints([70, -1, 5]), 4)


def _paged():
    shapes = [
        (2, 1, 64, 64, 16, 0),
        (2, 3, 24, 24, 4, 0),
        (1, 8, 8, 20, 7, 0),
        (2, 2, 80, 80, 32, 9),
        (1, 1, 16, 16, 1, 2),
    ]
    for dtype in FLOATS:
        for heads, group, key_dim, value_dim, page_size, window in shapes:
            q, k, v = randn(26, heads * group * key_dim), randn(26, heads * key_dim), randn(26, heads * value_dim)
            tables = SPANS, PARENTS, page_tables(4, page_size), page_size
            args = q, k, v, *caches(dtype, heads, key_dim, value_dim), *tables, key_dim**-0.5, window, True
            yield f"{dtype}-{key_dim}", ops.paged_attention, args
        yield str(dtype), ops.commit_path, (*caches(dtype), PATHS, SPANS, page_tables(4, 4), 4)
        q, k, v = randn(26, 96), randn(26, 48), randn(26, 48)
        yield str(dtype), ops.write_cache, (k, v, *caches(dtype), SPANS, page_tables(4, 4), 4)
        for window, causal in ((0, False), (7, False), (7, True)):
            args = q, k, v, *caches(dtype), SPANS, None, page_tables(4, 4), 4, 0.2, window, causal
            yield f"{dtype}-block-{window}-{causal}", ops.paged_attention, args


def _verify():
    chosen = ints([1, 2, 122, 0, 123, 125, 0, 9])
    yield "", ops.unpack_trees, (TOKENS, chosen, SPANS, PARENTS)
    yield "", ops.build_tree, (PARENTS,)
    *blank, candidates, target_predict = ops.REFERENCES[ops.unpack_trees](TOKENS, chosen, SPANS, PARENTS)
    _, *links = ops.REFERENCES[ops.build_tree](PARENTS)
    greedy = *blank, candidates, *links, target_predict
    yield "", ops.verify_tree_greedy, greedy
    predicts, accept_index, _ = results(ops.REFERENCES[ops.verify_tree_greedy], ops.verify_tree_greedy, greedy)
    yield "", ops.accepted_paths, (predicts, accept_index, SPANS)
    chances = randn(4, 6).sigmoid(), (randn(4, 6, 5) * 2).softmax(2), torch.zeros(4, 6, 5)
    sampling = *blank, candidates % 5, *links, *chances, 1.0, 1.0, True, randn(4).sigmoid()
    yield "", ops.tree_speculative_sampling_target_only, sampling


def _draft():
    new_tokens = ints([[7] + [-1] * 5, [300] + [-1] * 5, [122, 123, 125, 9, -1, -1], [-1] * 6])
    for shift in (False, True):
        for name, plans in {
            "deep": [[3, 3, 99, 0], [51, 2, 99, 0], [34, 9, 99, 0], [0, 0, 0, 0]],
            "limited": [[3, 0, 99, 0], [51, 3, 52, 0], [34, 3, 39, 0], [0, 0, 0, 0]],
        }.items():
            yield f"{name}-{shift}", ops.begin_draft, (TOKENS, SPANS, PATHS, new_tokens, ints(plans), 200, 3, shift)
        chunk = TOKENS[:5], ints([[0, 5, 8, 30]]), PATHS[3:], PATHS[3:], ints([[8, 3, 99, 42]])
        yield f"chunk-{shift}", ops.begin_draft, (*chunk, 200, 3, shift)
    yield "", ops.begin_block, (ints([7, 300, 9, -1]), ints([3, 1, 0, 0]), SPANS, 200, 199, 4, 1)


def _trees():
    """Three levels of four requests: one sits out, one wants a single level, and the last meets NaN."""
    depths, spans = ints([3, 0, 1, 3]), ints([[0, 3, 5, 7], [3, 2, 0, 2], [5, 1, 9, 9], [6, 1, 4, 4]])
    yield "", ops.plant_trees, (ints([5, -1, 6, 7]), 22, 7)
    for name, (beam, keep, min_score, block) in {
        "beam": (3, 9, -math.inf, 0),
        "pruned": (2, 3, -math.inf, 0),
        "static": (0, 21, -1.5, 0),
        "block": (3, 9, -math.inf, 3),
    }.items():
        pool, rows = ops.REFERENCES[ops.plant_trees](ints([5, -1, 6, 7]), 22, 7), spans
        for level in (1, 2, 3):
            logits = randn(9 if block else 3 if level == 1 else int(rows[:, 1].sum()), 12)
            logits[-1:, 0] = math.nan if level == 2 else 0
            choices = [
                [place, rank, level < 3 and (beam or place + rank < 2)] for place in range(3) for rank in range(3)
            ]
            ranks = ops.REFERENCES[ops.rank_drafts](logits, ints([-1, *range(50, 61)]), 3)
            args = *pool, depths, *ranks, rows, ints(choices), level, beam, keep, min_score, block
            yield f"{name}-{level}", ops.grow_trees, args
            _, _, rows, _, _, *pool = results(ops.REFERENCES[ops.grow_trees], ops.grow_trees, args)
        yield name, ops.select_trees, (*pool[:3], keep)


CASES = {
    f"{op._opname}-{name}".replace("torch.", "").rstrip("-"): (op, args)
    for family in (_dense, _rowwise, _logits, _paged, _verify, _draft, _trees)
    for name, op, args in family()
}
