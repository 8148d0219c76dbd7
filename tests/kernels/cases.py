"""One table of calls, run on every instruction set. Sizes straddle the vector, tile and block widths."""

import math

import torch

from autodeploy.kernels import ops
from autodeploy.kernels.cache_format import cache_shapes
from autodeploy.kernels.ops.follow_on import Follow
from autodeploy.kernels.ops.packing import interleave, pack, stack_experts
from autodeploy.kernels.ops.sampling import Factors, Row, Rule, Settings
from autodeploy.kernels.ops.suffix import INDEX_COLUMNS
from autodeploy.kernels.weight_format import QUANTIZATIONS
from tests.kernels.stateful import LAYERS
from tests.kernels.weights import FORMATS, QUANTIZED, random_weight

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
FP8 = torch.float8_e4m3fn
_GENERATOR = torch.Generator().manual_seed(0)


def randn(*shape):
    return torch.randn(shape, generator=_GENERATOR)


def weight_in(weight_format, *shape):
    return random_weight(weight_format, *shape, generator=_GENERATOR)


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
    return [randn(*shape).to(dtype) for shape in cache_shapes(slots, heads, key_dim, value_dim)]


def cache_scales(heads):
    """Each head has others. With the first head's, a few keys and values lie beyond FP8's range."""
    return torch.stack([torch.linspace(0.005, 0.7, heads), torch.linspace(0.0047, 1.3, heads)])


def page_tables(requests, page_size, slots=256):
    count = slots // page_size // requests * requests
    return torch.randperm(count, generator=_GENERATOR).view(requests, -1)


# A prefill that ends in a root, a decode, a tree, and a request with no rows.
SPANS = ints([[0, 19, 3, 21], [19, 1, 50, 50], [20, 6, 33, 33], [26, 0, 0, 0]])
PARENTS = ints([[-1] * 6, [-1] * 6, [-1, 0, 0, 2, 1, 3], [-1] * 6])
PLAIN = 0, 0.0, None, None  # No chunks, soft cap, sinks or scales.
TOKENS = torch.arange(100, 126)
PATHS = ints([[0, -1, -1, -1, -1, -1], [0, -1, -1, -1, -1, -1], [0, 2, 3, 5, -1, -1], [-1] * 6])


def _dense():
    """The formats share all but their decoding, so most take only the cases with several blocks."""
    for name, form in FORMATS.items():
        takes_all = name not in QUANTIZED or name in ("int8", "Q4_K", "fp8", "fp8-rows")
        sizes = [(1, 96, 128, "none"), (29, 50, 200, "relu"), (0, 8, 8, "none")] * takes_all
        for rows, outputs, inputs, kind in [*sizes, (5, 37, 299, "gelu_tanh")]:
            weight = pack(weight_in(form, outputs, inputs), form), form
            bias = None if kind == "none" else randn(outputs)
            yield f"{name}-{rows}", ops.packed_linear, (randn(rows, inputs), *weight, outputs, False, bias, kind)
        ids = ints([0, 44, 17, 18, 18, 16, 31, 32])
        yield name, ops.packed_embedding, (ids, pack(weight_in(form, 45, 283), form), form, 45, 283)
        if not (takes_all or name == "MXFP4"):
            continue
        gated = pack(interleave(weight_in(form, 41, 70), weight_in(form, 41, 70)), form), form
        yield f"{name}-gated", ops.packed_linear, (randn(7, 70), *gated, 41, True, randn(82), "silu")
        experts = pack(stack_experts(weight_in(form, 4, 21, 70)), form), form, 4, 21, 70
        chosen = torch.tensor([[0.0, 3], [3, 3], [math.nan, 4]])
        yield f"{name}-shared", ops.packed_expert_linear, (randn(3, 70), chosen, *experts, None)
        sparse = randn(3, 140) * (torch.arange(140) < torch.tensor([[140], [70], [0]]))
        yield f"{name}-own", ops.packed_expert_linear, (sparse, torch.tensor([2.0, 1]), *experts, randn(84))


def lora_tables(widths, inputs, ranks, max_rank, has_gains):
    """`ranks` has a row for each slot. Whatever lies beyond a rank is NaN, as are gains that must not be read."""
    starts, ranks = ints([0, *widths]).cumsum(0), ints(ranks)
    down = randn(*ranks.shape, max_rank, inputs) / inputs**0.5
    down[torch.arange(max_rank) >= ranks[..., None]] = math.nan
    up = randn(len(ranks), max_rank, sum(widths)) / 4
    up[torch.arange(max_rank)[:, None] >= ranks.repeat_interleave(ints(widths), 1)[:, None]] = math.nan
    gains = (1 + randn(len(ranks), sum(widths)) / 4).where(ints(has_gains)[:, None] > 0, math.nan)
    return starts, ranks, down, up, ints(has_gains), gains


def _lora():
    yield "", ops.row_slots, (torch.arange(29), SPANS, ints([2, -1, 0, 1]))
    slots = ints([2] * 19 + [-1, 0, 0, 1, -1, 0])
    for name, widths, gated, kind in (("qkv", [530, 21, 70], False, "none"), ("gated", [37, 37], True, "silu")):
        ranks = [[3, 0, 18], [1, 5, 0], [16, 8, 4]]
        tables = lora_tables(widths, 75, [row[: len(widths)] for row in ranks], 20, [0, 1, 0])
        yield (
            name,
            ops.add_lora,
            (randn(25, sum(widths)), randn(25, 75), slots, randn(sum(widths)), gated, kind, *tables),
        )
    tables = lora_tables([24] * 3, 40, [[4, 4, 4], [0, 0, 0]], 4, [0, 1])
    yield "heads", ops.add_lora, (randn(3, 72), randn(3, 120), ints([0, 1, -1]), None, False, "none", *tables)
    yield "no-rows", ops.add_lora, (randn(0, 72), randn(0, 40), ints([]), None, False, "none", *tables)
    tables = lora_tables([50], 45, [[6]], 6, [1])
    yield "ids", ops.add_lora, (randn(3, 50), ints([0, 44, 17]), None, None, False, "none", *tables)
    halves = *tables[:2], tables[2].half(), tables[3].half(), *tables[4:]
    yield "float16-ids", ops.add_lora, (randn(3, 50), ints([0, 44, 17]), None, None, False, "none", *halves)
    yield "float16", ops.add_lora, (randn(5, 50), randn(5, 45).half().float() / 64, None, None, False, "none", *halves)
    yield "one-adapter", ops.add_lora, (randn(5, 50), randn(5, 45), None, None, False, "gelu", *tables)


def _pointwise():
    wide = torch.cat([randn(3, 37), torch.linspace(-30, 9, 37)[None]])
    wide[0, 0] = math.nan
    for kind in ops.UNARY:
        yield kind, ops.unary, (wide.abs() if kind in ("sqrt", "log", "log1p") else wide, kind)
    for kind in ops.BINARY:
        yield kind, ops.binary, (wide.round().abs(), wide.flip(0).round(), kind)
    yield "row", ops.binary, (randn(37), wide, "sub")
    yield "", ops.where, (wide.round(), randn(37), randn(4, 37))


def _columns():
    x, places = randn(3, 36), torch.tensor([[5.0, 0], [2, 11], [math.nan, 99]])
    x[1, [3, 7]], x[2, 20] = 9, math.nan
    yield "row", ops.concat, (randn(5), x)
    for length in (1, 5):
        yield str(length), ops.take_columns, (x, ints([31, 0, 4, 4]), length)
    for name, source in (("matrix", x), ("row", x[0])):
        yield name, ops.pick_columns, (source, places, 3)
        yield name, ops.put_columns, (source, places, randn(3, 2), name == "row")
    yield "valid", ops.pick_columns, (x[:2], places[:2], 3)
    yield "valid", ops.put_columns, (x[:2], places[:2], randn(2), False)
    yield "", ops.top_columns, (x, 18, 4)
    for kind in ("sum", "amax"):
        for count, inner in ((18, 1), (2, 18), (3, 4)):
            yield f"{kind}-{inner}", ops.reduce_columns, (x, count, inner, kind)
    yield "", ops.as_floats, (ints([0, -3, 2**24]),)
    yield "", ops.as_ids, (torch.tensor([[7.0], [-2], [math.nan], [1e30]]),)
    yield "", ops.replace_rows, (x, ints([2, 0]), randn(2, 36))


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
    for name, as_logits in (("", False), ("logits", True)):
        counts = ints([1, 5, 0, 2, 2, 12])
        yield name, ops.top_logprobs, (logits, counts, as_logits)
        yield name, ops.token_logprobs, (logits, counts, ints([7, 90, 3, -1]), ints([4, 11]), as_logits)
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
            args = q, k, v, *caches(dtype, heads, key_dim, value_dim), *tables, key_dim**-0.5, window, True, *PLAIN
            yield f"{dtype}-{key_dim}", ops.paged_attention, args
        yield str(dtype), ops.commit_path, (*caches(dtype), PATHS, SPANS, page_tables(4, 4), 4)
        q, k, v = randn(26, 96), randn(26, 48), randn(26, 48)
        yield str(dtype), ops.write_cache, (k, v, *caches(dtype), SPANS, page_tables(4, 4), 4, None)
        for window, causal in ((0, False), (7, False), (7, True)):
            args = q, k, v, *caches(dtype), SPANS, None, page_tables(4, 4), 4, 0.2, window, causal, *PLAIN
            yield f"{dtype}-block-{window}-{causal}", ops.paged_attention, args
    # Contexts of several segments, with a tree across the edge of one: as few tasks, and as enough of them.
    spans = ints([[0, 3, 600, 602], [3, 6, 509, 509]])
    for heads, window in ((1, 0), (1, 300), (16, 0)):
        q, k, v = randn(9, 16 * heads), randn(9, 8 * heads), randn(9, 8 * heads)
        tables = spans, PARENTS[1:3], page_tables(2, 16, 1280), 16
        args = q, k, v, *caches(torch.float16, heads, 8, 8, 1280), *tables, 0.5, window, True, *PLAIN
        yield f"long-{heads}-{window}", ops.paged_attention, args
        yield f"varied-{heads}-{window}", ops.paged_attention, (*args[:-4], 170, 1.5, randn(2 * heads) + 4, None)
    # The pages behind a window or a chunk have been freed.
    for window, chunk, first_visible in ((70, 0, [531, 440]), (0, 100, [600, 500])):
        pages = page_tables(2, 16, 1280)
        pages[torch.arange(40) < ints(first_visible)[:, None] // 16] = -1
        inputs = randn(9, 16), randn(9, 8), randn(9, 8), *caches(torch.float16, 1, 8, 8, 1280)
        options = 0.5, window, True, chunk, 0.0, None, None
        yield f"freed-{window}-{chunk}", ops.paged_attention, (*inputs, spans, PARENTS[1:3], pages, 16, *options)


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
            "deep": [[3, 3, 99, 99, 0], [51, 2, 99, 99, 0], [34, 9, 99, 99, 0], [0] * 5],
            "limited": [[3, 3, 9, 99, 0], [51, 3, 99, 52, 0], [34, 3, 39, 99, 0], [0] * 5],
        }.items():
            args = TOKENS, SPANS, PATHS, new_tokens, ints([[*plan, 0] for plan in plans]), ints([])
            yield f"{name}-{shift}", ops.begin_draft, (*args, 200, 3, shift)
        chunk = TOKENS[:5], ints([[0, 5, 8, 30]]), PATHS[3:], PATHS[3:], ints([[8, 3, 99, 99, 42, 0]]), ints([])
        yield f"chunk-{shift}", ops.begin_draft, (*chunk, 200, 3, shift)
    lagging = ints([[1, 3, 99, 99, 0, 2], [20, 3, 99, 0, 0, 3], [32, 1, 99, 99, 0, 1], [0] * 6])
    args = TOKENS, SPANS, PATHS, new_tokens, lagging, ints([11, 300, 13, 14, 15, 16])
    yield "backlog", ops.begin_draft, (*args, 200, 3, False)
    yield "", ops.begin_block, (ints([7, 300, 9, -1]), ints([3, 1, 0, 0]), SPANS, 200, 199, 4, 1)
    roots_last = ints([[0, 3, 5, 7], [3, 2, 0, 2], [5, 0, 9, 9], [5, 1, 4, 4]])
    for count in (0, 3):
        rows = ints([11, 12, 13, 14, 15, 16]), ints([5, 6, 7, 0, 1, 4]), roots_last, ints([0, 2, 3, 6, 7, 9])
        yield str(count), ops.append_masks, (*rows, count)


def _trees():
    """Three levels of four requests: one sits out, one wants a single level, and the last meets NaN."""
    depths, spans = ints([3, 0, 1, 3]), ints([[0, 3, 5, 7], [3, 2, 0, 2], [5, 1, 9, 9], [6, 1, 4, 4]])
    yield "", ops.plant_trees, (ints([5, -1, 6, 7]), 22, 7)
    for name, (beam, keep, min_score, block) in {
        "beam": (3, 9, -math.inf, 0),
        "chain": (3, 9, -math.inf, 0),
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
            limits = torch.tensor([[min_score, name == "chain" and request == 0] for request in range(4)])
            args = *pool, depths, limits, *ranks, rows, ints(choices), level, beam, keep, block
            yield f"{name}-{level}", ops.grow_trees, args
            new_tokens = ints([[8, 5], [-1, -1], [6, -1], [7, -1]])
            yield f"{name}-{level}", ops.describe_drafts, (rows, new_tokens, pool[0], pool[1], pool[3], block)
            _, _, rows, _, _, *pool = results(ops.REFERENCES[ops.grow_trees], ops.grow_trees, args)
        yield name, ops.select_trees, (*pool[:3], keep)


def _suffixes():
    """Texts over few tokens, so that matches abound, in rings that they fill or overrun."""

    def indexed(rows, tokens):
        index = torch.zeros(rows, INDEX_COLUMNS, dtype=torch.int32)
        ops.REFERENCES[ops.index_suffixes](index, tokens)
        return index

    text = torch.randint(4, (150,), generator=_GENERATOR)
    text = torch.cat([text, text[20:45]])
    request, shared, nothing = (
        indexed(200, text),
        indexed(90, torch.cat([text[:70], ints([-1]), text[5:60]])),
        indexed(3, ints([])),
    )
    yield "", ops.index_suffixes, (shared, torch.cat([text[:30], ints([-1]), text]))
    yield "", ops.draft_suffixes, (request, shared, ints([24, 32, 0]), 1, 64)
    yield "chain", ops.draft_suffixes, (request, nothing, ints([24, 5, 1]), 1, 3)
    yield "bounded", ops.draft_suffixes, (indexed(64, text[:140]), shared, ints([9, 2, 0]), 2, 7)
    yield "blank", ops.draft_suffixes, (nothing, nothing, ints([4, 4, 0]), 1, 64)


def _following_on():
    """A prefill, three sequences that follow on, and one of padding. The second of the three has a penalty."""
    follows = ints([Follow(), Follow(2, 3, 1, 1, 2, 7), Follow(0, 4, 5, 0, 0, 1), Follow(1, 2, 10, 1, 0, 1), Follow()])
    spans = ints([[0, 3, 0, 2], [3, 4, 9, 9], [7, 5, 4, 4], [12, 3, 20, 20], [15, 0, 0, 0]])
    nodes = ints([Row(0, 0, 0, token=5, reach=1), *[Row(-1, 0, 0)] * 15])
    settings = torch.zeros(5, len(Settings._fields), dtype=torch.int64)
    settings[:, Settings._fields.index("length")] = spans[:, 3] + 1
    settings[2, -4:] = ints([2, 1, 1, 5])
    plans = ints([[0, 0, 50, 0, 5, 0], [10, 3, 50, 51, 0, 0], [4, 3, 50, 51, 0, 0], [0, 0, 50, 0, 0, 0], [0] * 6])
    blank = [torch.zeros(16, dtype=torch.int64) for _ in range(5)]
    step = *blank[:3], spans, torch.full((5, 5), -1), *blank[3:], nodes, torch.full((16, 4), -1), settings
    step = *step, torch.arange(40, 52), plans, follows, ints([[7, 8, 9, -1], [-1] * 4, [3, -1, -1, -1]])
    # The last tree is shorter than its room. The others are cut, and have a tie and a draft that cannot be right.
    drafts = ints([[9, 11, 12, 13, 14, 15, 16], [-1, 21, 22, 23, 24, -1, -1], [3, 31, 32, -1, -1, -1, -1]])
    parents = ints([[-1, 0, 0, 1, 2, 3, 4], [-1, 0, 0, 1, 2, -1, -1], [-1, 0, 1, -1, -1, -1, -1]])
    scores = -torch.tensor([[0, 1, 0.5, 3, 0.5, math.inf, 1], [math.nan, 2, 1, 2, 2, 0, 0], [0, 1, 2, 0, 0, 0, 0]])
    yield "", ops.follow_on, (*step, drafts, parents, scores)
    yield "without drafts", ops.follow_on, (*step, None, None, None)


def _sampling():
    """Chains of four nodes, for eight requests with different settings."""
    requests = [
        (Rule.EXACT, 0, Factors()),
        (Rule.EXACT, 0, Factors(0, 1, 0, 1.3, 0.5, -0.25)),
        (Rule.EXACT, 7, Factors(0.7)),
        (Rule.EXACT, 0, Factors(1.5, 0.6, 0.01)),
        (Rule.RATIO_TEST, 50, Factors(1, 0.9, 0, 0.8)),
        (Rule.THRESHOLDS, 0, Factors(1, 1, 0.1, threshold_single=0.3, threshold_acc=0.5)),
        (Rule.RATIO_TEST, 0, Factors(2)),
        (Rule.THRESHOLDS, 0, Factors(3)),
    ]
    lists, biases, logits = (
        ints([3, 200, 5, 6, 9, 9, 4, 9, 4, 150]),
        torch.tensor([0, 4.0, -math.inf]),
        randn(34, 203) * 2,
    )
    settings = ints([Settings(-b, b % 2, rule, k, 6, 2, 8, 1, 0, 2, 2, 6) for b, (rule, k, _) in enumerate(requests)])
    factors, drafts = torch.tensor([request_lists for *_, request_lists in requests]), logits.argsort(1)[:, -2:]
    nodes = [(b, depth, 4 * b + depth) for b in range(8) for depth in range(4)]
    rows = [
        Row(b, d, d, 0 if b == 2 else -1, at - 1 if d else -1, int(drafts[at - 1, d % 2]), 4 - d) for b, d, at in nodes
    ]
    rows, suffixes = ints(rows), ints([[9, 17, 17][:depth] + [-1] * (3 - depth) for _, depth, _ in nodes])
    masks = torch.randint(-(2**31), 2**31, (1, 7), generator=_GENERATOR).int()
    args, token_map = (rows, suffixes, settings, factors, lists, biases), torch.arange(-1, 200, 3)
    columns = torch.full((203,), -1).index_put((token_map[1:],), torch.arange(1, 67))
    yield "", ops.process_logits, (logits, *args, masks, None, None)
    yield "mapped", ops.process_logits, (logits[:, :67].contiguous(), *args, masks, token_map, columns)
    processed = ops.REFERENCES[ops.process_logits](logits, *args, masks, None, None)
    for name, centred in (("", False), ("centred", True)):
        yield name, ops.keep_processed, (logits, processed, rows, settings, factors, torch.arange(34) % 3, centred)
    yield "", ops.add_noise, (processed, rows, settings, factors, None, False)
    yield "drafting", ops.add_noise, (logits[:32, :67].contiguous(), rows, settings, factors, token_map, True)
    draft_probs = randn(6, 203).softmax(1)
    yield "", ops.relax_sampled, (processed.argmax(1), processed, rows, settings, factors, draft_probs)
    limits = torch.tensor([[budget, 0.5, count] for budget in (0.2, 9) for count in (0, 1, 2, 3)])
    yield "", ops.relax_asd, (logits[:32].argmax(1), logits[:32], rows, limits)
    yield "", ops.blank_draft_probs, (settings, 3, 203)
    yield (
        "",
        ops.record_draft_probs,
        (torch.zeros(6, 203), logits[:32, :67].contiguous(), rows, settings, factors, token_map, 3),
    )


def _latent():
    """Values that are the leading columns of the keys. `v` holds other numbers, which no kernel may read."""

    def attention(dtype, rows, heads, group, key_dim, value_dim, slots=256):
        q = randn(rows, heads * group * key_dim)
        k = randn(rows, heads * key_dim)
        return q, k, randn(rows, heads * value_dim), *caches(dtype, heads, key_dim, 0, slots)

    for dtype, page_size in zip(FLOATS, (16, 7, 1), strict=True):
        tables = SPANS, PARENTS, page_tables(4, page_size), page_size
        args = *attention(dtype, 26, 1, 5, 27, 21), *tables, 0.2, 0, True, *PLAIN
        yield f"latent-{dtype}", ops.paged_attention, args
    tables = SPANS, None, page_tables(4, 4), 4
    args = *attention(torch.float32, 26, 2, 2, 32, 32), *tables, 0.2, 7, False, *PLAIN
    yield "latent-block", ops.paged_attention, args
    # A head too wide for one tile of a GPU, with a tree across the edge of a segment and the first pages freed.
    pages = page_tables(1, 16, 640)
    pages[:, :12] = -1
    tables = ints([[0, 6, 509, 509]]), PARENTS[2:3], pages, 16
    args = *attention(torch.float32, 6, 1, 18, 296, 264, 640), *tables, 0.05, 300, True, 0, 4.0, randn(18), None
    yield "latent-wide", ops.paged_attention, args
    _, k, v, *latent_cache = attention(torch.float16, 26, 1, 1, 27, 21)
    yield "latent", ops.write_cache, (k, v, *latent_cache, SPANS, page_tables(4, 4), 4, None)
    yield "latent", ops.commit_path, (*latent_cache, PATHS, SPANS, page_tables(4, 4), 4)


def _repacking():
    def random_bytes(*shape):
        return torch.randint(-128, 128, shape, dtype=torch.int8, generator=_GENERATOR)

    panels, places = random_bytes(2, 3, 1056), ints([31, 0, 17, 16, 5])
    for value_bytes, bits in [(1, 8), (2, 8), (4, 8), (4, 4), (4, 5), (4, 6)]:
        rows = random_bytes(5, 3, 64)
        yield f"{value_bytes}-{bits}", ops.fill_lanes, (panels, rows, places, 32, value_bytes, bits)
    whole_panel = ints([*range(16, 32), 3])
    for value_bytes in (2, 4):
        arguments = random_bytes(2, 2, 1184), random_bytes(17, 2, 72), whole_panel, 32, value_bytes, 8
        yield f"whole-panel-{value_bytes}", ops.fill_lanes, arguments
    for bits, run, shift in [(4, 64, 0), (2, 32, 4), (4, 16, 0), (1, 1, 4)]:
        yield (
            f"{bits}-{run}",
            ops.split_bit_fields,
            (random_bytes(3, 2, 256), random_bytes(3, 2, 131), 3, bits, run, shift),
        )


def _rounding():
    """A whole panel, then rows that lie apart, with a last block that is not full."""
    places = ints([*range(16, 32), 3, 40, 0])
    for name, form in QUANTIZATIONS.items():
        for dtype in FLOATS:
            arguments = pack(randn(41, 150), form), randn(19, 150).to(dtype), places, str(form)
            yield f"{name}-{dtype}", ops.round_into_panels, arguments


def _stateful():
    """The first sequence starts from a checkpoint, the second from zeros; both, and the commit, pass a page's end."""
    slots = torch.full((4, 15), -1)
    slots[:3, :2] = ints([[5, 0], [-1, 3], [1, 1]])
    slots[0, 4], slots[2, 10] = 2, 4
    later_level = ints([[0, 2, 9, 5], [2, 0, 0, 0], [2, 3, 36, 33]]), PARENTS[[2, 0, 2]], slots[:3]
    for name, layer in LAYERS.items():
        constants = layer.constants()
        yield name, layer.run, (*layer.operands(26), *constants, *layer.caches(6, 8), SPANS, PARENTS, slots, 4, False)
        yield f"{name}-grown", layer.run, (*layer.operands(5), *constants, *layer.caches(6, 18), *later_level, 4, True)
        yield name, layer.commit, (*layer.caches(6, 8), PATHS, SPANS, slots, 4, *layer.commit_constants(constants))


def _shared_cache():
    """A pass that ends in a root, one without a tree, a later level, and a request with no rows."""
    passes = ints([[0, 3, 40, 42], [3, 2, 0, 2], [5, 3, 10, 7], [8, 0, 0, 0]])
    yield "", ops.pin_drafts, (passes, ints([2, 5, 6, 7]))
    pins = ints([[0, 1, 42, 43], [1, 1, 0, 1], [2, 1, 7, 8], [3, 1, 7, 8]])
    for window in (0, 5):
        inputs = randn(4, 144), *caches(torch.float32), pins, page_tables(4, 4)
        yield f"window{window}", ops.cached_attention, (*inputs, 4, 0.2, window, None)


def _fp8_cache():
    def inputs(rows, heads, group, key_dim, value_dim, slots=256, *, latent=False):
        q, k, v = randn(rows, heads * group * key_dim), randn(rows, heads * key_dim), randn(rows, heads * value_dim)
        return q, k, v, *caches(FP8, heads, key_dim, 0 if latent else value_dim, slots)

    for heads, group, key_dim, value_dim, page_size, window in [(2, 1, 64, 64, 16, 0), (3, 3, 24, 20, 7, 9)]:
        tables = SPANS, PARENTS, page_tables(4, page_size), page_size
        args = *inputs(26, heads, group, key_dim, value_dim), *tables, key_dim**-0.5, window, True, 0, 0.0, None
        yield f"fp8-{key_dim}", ops.paged_attention, (*args, cache_scales(heads))
    tables = SPANS, None, page_tables(4, 4), 4
    yield "fp8-unscaled", ops.paged_attention, (*inputs(26, 2, 2, 24, 24), *tables, 0.2, 7, False, *PLAIN)
    args = *inputs(26, 2, 5, 27, 21, latent=True), SPANS, PARENTS, page_tables(4, 16), 16, 0.2, 0, True, 0, 0.0, None
    yield "fp8-latent", ops.paged_attention, (*args, cache_scales(2))
    tables = ints([[0, 3, 600, 602], [3, 6, 509, 509]]), PARENTS[1:3], page_tables(2, 16, 1280), 16
    args = *inputs(9, 2, 2, 8, 8, 1280), *tables, 0.5, 0, True, 0, 1.5, randn(4) + 4
    yield "fp8-long", ops.paged_attention, (*args, cache_scales(2))

    _, k, v, *stored = inputs(26, 2, 1, 24, 24)
    k[3, :4] = v[20, -4:] = torch.tensor([math.nan, math.inf, -math.inf, -3e38])
    yield "fp8", ops.write_cache, (k, v, *stored, SPANS, page_tables(4, 4), 4, cache_scales(2))
    yield "fp8", ops.commit_path, (*stored, PATHS, SPANS, page_tables(4, 4), 4)
    pins = ints([[0, 1, 42, 43], [1, 1, 0, 1], [2, 1, 7, 8], [3, 1, 7, 8]])
    yield "fp8", ops.cached_attention, (randn(4, 144), *stored, pins, page_tables(4, 4), 4, 0.2, 5, cache_scales(2))


def is_computed(op, result):
    """Whether a result is floating-point arithmetic, which implementations round differently. Caches hold copies."""
    return result.dtype == torch.float32 and (result.ndim <= 2 or op in (ops.cached_recurrence, ops.commit_recurrence))


CASES = {
    f"{op._opname}-{name}".replace("torch.", "").rstrip("-"): (op, args)
    for family in (
        _dense,
        _pointwise,
        _columns,
        _rowwise,
        _logits,
        _paged,
        _verify,
        _draft,
        _trees,
        _suffixes,
        _following_on,
        _sampling,
        _latent,
        _repacking,
        _stateful,
        _shared_cache,
        _fp8_cache,
        _lora,
        _rounding,
    )
    for name, op, args in family()
}
