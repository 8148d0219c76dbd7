"""That attention's routes agree, and keep what is not finite to the rows that see it. Each check takes a device."""

import functools
import math
from unittest import mock

import torch

from autodeploy.kernels import ops, table
from autodeploy.kernels.attention_spec import AttentionSpec
from autodeploy.kernels.cache_format import FP8_CACHE, cache_shapes
from autodeploy.kernels.triton import attention, features
from autodeploy.kernels.triton.attention_routes import Layer, routes_of
from autodeploy.kernels.triton.fp8_cache import operand_type
from tests.kernels.cases import FP8, PLAIN, cloned, ints, randn, results

_PAGE = 16
_PARENTS = [-1, 0, 0, 2, 1, 3]
OPTIONS = {
    "plain": {},
    "window": {"window": 330, "sinks": torch.arange(3.0)},
    "short_window": {"window": 3},
    "chunks": {"chunk": 200, "softcap": 2.0},
    "block": {"window": 70, "causal": False, "scale": -0.2},
}
WIDE_HEADS = {
    "deepseek": {"latent": True, "dims": (576, 512)},
    "padded_latent": {"latent": True, "dims": (296, 256)},
    "gemma": {"dims": (256, 256)},
}


def _on_gpu(op, args, device, **options):
    moved = [arg.to(device) if isinstance(arg, torch.Tensor) else arg for arg in args]
    return [x.cpu() for x in results(functools.partial(table.run, op, table.GPU, **options), op, moved)]


def _same_bits(actual, expected):
    """NaNs may differ in their signs."""
    torch.testing.assert_close(actual.float(), expected.float(), atol=0, rtol=0, equal_nan=True)


class _Step:
    """Requests of one head of keys. Slots after their contexts hold NaN, and pages behind their sight are freed."""

    def __init__(self, dtype, requests, *, group=3, padding=0, latent=False, dims=(16, 16), **options):
        """Each request is its first cache index, its rows before its tree's root, and that tree's parents."""
        key_dim, value_dim = dims
        self.spec = AttentionSpec(**{"scale": key_dim**-0.5} | options)
        spans, self.rows = [], 0
        for first_index, plain, parents in requests:
            spans.append([self.rows, plain + len(parents), first_index, first_index + plain])
            self.rows += plain + len(parents)
        columns = max(first_index + rows for _, rows, first_index, _ in spans) // _PAGE + 1
        pages = torch.arange(1, len(spans) * columns + 1).flip(0).view(len(spans), columns)
        shapes = cache_shapes((pages.numel() + 1) * _PAGE, 1, key_dim, 0 if latent else value_dim)
        caches = [randn(*shape) for shape in shapes]
        by_slot = caches[0][0].mT, caches[1][0]
        for table_row, (_, _, first_index, _) in zip(pages, spans, strict=True):
            first_seen = self.spec.lookback.first_visible(first_index)
            stale = ints([*range(first_seen), *range(first_index, columns * _PAGE)])
            for cache in by_slot:
                cache[table_row[stale // _PAGE], stale % _PAGE] = cache[0] = math.nan
            table_row[: first_seen // _PAGE] = -1
        trees = [[*parents, *[-1] * (max(len(x[2]) for x in requests) - len(parents))] for *_, parents in requests]
        if padding:
            spans, trees = [*spans, [self.rows, 0, 0, 0]], [*trees, [-1] * len(trees[0])]
            pages = torch.cat([pages, pages[:1] * 0 - 1])
        k_cache, v_cache = (cache.to(dtype) for cache in caches)
        self.q = randn(self.rows + padding, group * key_dim).to(operand_type(k_cache)).float()
        self.k, self.v = randn(len(self.q), key_dim), randn(len(self.q), value_dim)
        self._operands = {"k_cache": k_cache, "v_cache": v_cache, "pages": pages, "page_size": _PAGE}
        self._operands |= {"spans": ints(spans), "parents": ints(trees) if trees[0] else None}
        self._operands["cache_scales"] = torch.tensor([[0.4], [0.7]]) if dtype == FP8 else None
        self._layer = Layer.of(group * key_dim, k_cache, v_cache, value_dim, _PAGE, self.spec)

    def arguments(self, rows=None):
        inputs = {"q": self.q[:rows], "k": self.k[:rows], "v": self.v[:rows]}
        return self.spec.arguments_for(ops.paged_attention, **inputs, **self._operands)

    def on_the_cpu(self):
        return ops.paged_attention(*cloned(self.arguments(self.rows)))

    def by_every_route(self, device):
        """Their one result. The interpreter ignores warps and stages, so it takes a route of each kind and width."""
        routes = routes_of(self._layer, features.capability_of(torch.device(device)))
        distinct = {route[:2] if device == "cpu" else route: route for route in routes}.values()
        first, *others = [_on_gpu(ops.paged_attention, self.arguments(), device, route=x)[0] for x in distinct]
        assert len(others) >= 2
        for other in others:
            _same_bits(other, first)
        return first

    def assert_routes_agree_with_the_cpu(self, device):
        result = self.by_every_route(device)
        assert not result[self.rows :].any()
        tolerance = max(1e-5, 3 * torch.finfo(operand_type(self._operands["k_cache"])).eps)
        torch.testing.assert_close(result[: self.rows], self.on_the_cpu(), atol=tolerance, rtol=0)


def routes_agree_on_a_mixed_batch(dtype, options, device):
    """A chunk, one that ends in a tree across the end of a run, a decode, a first token, and padding.

    With the longer chunk there are more rows than the trees could have, so drafts are looked for at requests' ends.
    """
    tree = _PARENTS if options != "block" else []
    requests = [
        (60, 14 if options == "plain" else 6, []),
        (507, 3, tree),
        (300, 0, tree[:1]) if tree else (300, 1, []),
        (0, 1, []),
    ]
    _Step(dtype, requests, padding=2, **OPTIONS[options]).assert_routes_agree_with_the_cpu(device)


def routes_agree_on_a_wide_head(head, dtype, options, device):
    """Two runs are joined, and so parked, before a tree that crosses the end of a third. Launches take two programs."""
    requests = [(765, 1, _PARENTS[:4]), (61, 5, [])] if options != "block" else [(300, 2, [])]
    step = _Step(dtype, requests, padding=1, **WIDE_HEADS[head], **OPTIONS[options])
    with mock.patch.object(attention, "_MOST_PARKED", 2):
        step.assert_routes_agree_with_the_cpu(device)


def routes_agree_on_more_latent_heads_than_lanes(device):
    _Step(torch.bfloat16, [(63, 0, [-1, 0, 0])], group=65, **WIDE_HEADS["deepseek"]).assert_routes_agree_with_the_cpu(
        device
    )


def routes_agree_where_runs_grow(window, device):
    """The run of 8 tiles that starts at 4,096 ends within the tree."""
    step = _Step(torch.float16, [(4606, 0, _PARENTS[:4] if window else [-1, 0, 1])], window=window)
    torch.testing.assert_close(step.by_every_route(device), step.on_the_cpu(), atol=1e-3, rtol=0)


def routes_agree_on_a_large_tree(device):
    """Its last nodes lie two tiles after their root, and their ancestors in each. Its group needs two teams."""
    parents = [-1, *[0] * 69, 1, 70, 40]
    step = _Step(torch.float16, [(62 + 70, -70, parents)], group=17)  # A drafter's pass, which adds the last nodes.
    torch.testing.assert_close(step.by_every_route(device), step.on_the_cpu(), atol=3e-3, rtol=0)


def a_bad_entry_spoils_only_the_rows_that_see_it(dtype, window, latent, device):
    """In a chunk, and in a branch of the tree that ends it. They make the whole of those rows' results NaN."""
    step = _Step(dtype, [(57, 5, _PARENTS)], window=window, latent=latent)
    clean = step.by_every_route(device)
    assert clean.isfinite().all()
    values = step.k if latent else step.v
    if window:
        values[1, 5] = math.inf
    values[5 + 1, 7] = -math.inf
    step.k[5 + 5, 2] = math.nan
    sees_one = [*range(1, 1 + window), 5 + 1, 5 + 4, 5 + 5]
    clean[sees_one] = math.nan
    _same_bits(step.by_every_route(device), clean)


def a_bad_latent_spoils_all_slices_of_the_rows_that_see_it(dtype, device):
    """Also where its score is -inf, which would give it no weight, and where it is no part of the value."""
    step = _Step(dtype, [(60, 2, _PARENTS[:5])], **WIDE_HEADS["deepseek"])
    step.q = step.q.abs()
    clean = step.by_every_route(device)
    assert clean.isfinite().all()
    step.k[2 + 1, 300] = step.k[2 + 3, 570] = -math.inf
    clean[[2 + 1, 2 + 3, 2 + 4]] = math.nan
    _same_bits(step.by_every_route(device), clean)


def a_later_row_of_a_chunk_is_hidden(device):
    step = _Step(torch.bfloat16, [(60, 7, [])])
    clean = step.by_every_route(device)
    step.v[5, 0] = clean[5:] = math.nan
    _same_bits(step.by_every_route(device), clean)


def attention_adds_parts_as_if_they_were_whole(rotates, device):
    """Parts lie as a split product leaves them, with those of `q`, `k` and `v` side by side."""
    step = _Step(torch.bfloat16, [(3, 4, [])])
    parts = randn(4, 3, 80).mT.to(device)
    whole = parts[..., 0] + parts[..., 1] + parts[..., 2]
    angles = [randn(4, 16).to(device), randn(4, 16).to(device)] if rotates else None

    def attended(q, k, v):
        arguments = [x.to(device, copy=True) if isinstance(x, torch.Tensor) else x for x in step.arguments()[3:]]
        return table.run(ops.paged_attention, table.GPU, q, k, v, *arguments, angles=angles), *arguments[:2]

    expected = attended(*whole.split([48, 16, 16], 1))
    q, k, v = parts.split([48, 16, 16], 1)
    for actual in attended(q, k, v), attended(whole[:, :48], k, whole[:, 64:]):
        for pair in zip(actual, expected, strict=True):
            _same_bits(*pair)


def fp8_is_stored_and_read_exactly(device):
    """Every FP8 number, the ties between them, and their neighbours. A row that sees one entry gives its value."""
    numbers = torch.arange(256, dtype=torch.uint8).view(FP8).float()
    ties = (numbers[1:] + numbers[:-1]) / 2
    beyond = torch.tensor([449.0, 464.0, 480.0, -1e30, math.inf, -math.inf, 1e-30, -1e-40])
    x = torch.cat([numbers, ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0), beyond])
    x = torch.cat([x[x.isfinite()], x[~x.isfinite()], x.new_zeros(-len(x) % 128)]).view(-1, 128)
    caches = [torch.zeros(shape).to(FP8) for shape in cache_shapes(_PAGE, 1, 128, 128)]
    tables = ints([[0, len(x), 0, 0]]), None, ints([[0]]), _PAGE
    zeros = torch.zeros_like(x)
    out, _, values = _on_gpu(ops.paged_attention, (zeros, zeros, x, *caches, *tables, 1.0, 1, True, *PLAIN), device)
    expected = FP8_CACHE.stored(x)
    assert torch.equal(values[0, 0, : len(x)].view(torch.uint8), expected.view(torch.uint8))
    _same_bits(out, expected.float() + (expected.float() * 0).sum(1, keepdim=True))


CASES = [
    (routes_agree_on_a_mixed_batch, torch.bfloat16, "plain"),
    (routes_agree_on_a_mixed_batch, FP8, "window"),
    (routes_agree_on_a_mixed_batch, torch.float16, "short_window"),
    (routes_agree_on_a_mixed_batch, torch.float32, "chunks"),
    (routes_agree_on_a_mixed_batch, torch.float16, "block"),
    (routes_agree_on_a_wide_head, "deepseek", torch.bfloat16, "plain"),
    (routes_agree_on_a_wide_head, "deepseek", FP8, "window"),
    (routes_agree_on_a_wide_head, "padded_latent", torch.float16, "chunks"),
    (routes_agree_on_a_wide_head, "padded_latent", torch.float16, "block"),
    (routes_agree_on_a_wide_head, "gemma", torch.bfloat16, "plain"),
    (routes_agree_on_more_latent_heads_than_lanes,),
    (routes_agree_where_runs_grow, 0),
    (routes_agree_where_runs_grow, 320),
    (routes_agree_on_a_large_tree,),
    (a_bad_entry_spoils_only_the_rows_that_see_it, torch.float16, 0, False),
    (a_bad_entry_spoils_only_the_rows_that_see_it, FP8, 3, False),
    (a_bad_entry_spoils_only_the_rows_that_see_it, torch.bfloat16, 3, True),
    (a_bad_latent_spoils_all_slices_of_the_rows_that_see_it, torch.bfloat16),
    (a_bad_latent_spoils_all_slices_of_the_rows_that_see_it, FP8),
    (a_later_row_of_a_chunk_is_hidden,),
    (attention_adds_parts_as_if_they_were_whole, False),
    (attention_adds_parts_as_if_they_were_whole, True),
    (fp8_is_stored_and_read_exactly,),
]
"""Each check, and its settings."""
