"""Which route a step's shapes take, and attention as an A100 runs it. The other tests emulate an H100."""

from unittest import mock

import pytest
import torch

from autodeploy.core.step_inputs import Axis
from autodeploy.kernels import ops, table
from autodeploy.kernels.cache_format import cache_shapes
from autodeploy.kernels.triton import features, launch
from autodeploy.runtime.gpu.buckets import Buckets
from tests.kernels.triton.op_checks import CHECKS
from tests.runtime.gpu.emulation import emulated

META = torch.device("meta")
FINISH_RUNS = "attend_apart", "runs", 16, 1
FINISH_DRAFTS = "attend_apart", "chains", 16, 1
WHOLE_ROWS = "attend_apart", "rows", 64, 2
LATENT = 576, 512


def launches_of(shape, requests, rows, context, has_drafts):
    """The arguments of those after the cache is written, by name. A key that is longer than its value is latent."""
    heads, group, key_dim, value_dim = shape
    launches = []

    def record(function, grid, args, options):
        launches.append({"name": function.__name__} | dict(zip(function.arg_names, args, strict=False)) | options)

    sizes = {Axis.ROWS: requests * rows, Axis.SEQUENCES: requests, Axis.PAGES: context // 32 + 1}
    step = Buckets(4096, 256, has_drafts=has_drafts).blank(sizes, ["pages"]).to(META)
    inputs = [
        torch.empty(len(step.tokens), heads * dims, device=META) for dims in (group * key_dim, key_dim, value_dim)
    ]
    shapes = cache_shapes(4096, heads, key_dim, 0 if key_dim > value_dim else value_dim)
    caches = [torch.empty(shape, dtype=torch.bfloat16, device=META) for shape in shapes]
    tables = step.spans, step.parents, step.page_tables["pages"]
    with mock.patch.object(launch, "start", record):
        table.run(ops.paged_attention, table.GPU, *inputs, *caches, *tables, 32, 0.1, 0, True)
    assert launches[0]["name"] == "_write"
    return launches[1:]


def routes(launches):
    return [(x["name"], x["KIND"], x["LANES"], x["num_stages"]) for x in launches]


@pytest.mark.parametrize(
    ("requests", "rows", "context", "has_drafts", "expected"),
    [
        (1, 1, 600, False, [("attend_together", "runs", 16, 5), FINISH_RUNS]),
        (1, 1, 16_000, False, [("attend_together", "runs", 16, 5), FINISH_RUNS]),
        (1, 16, 600, True, [("attend_together", "runs", 64, 5), FINISH_RUNS]),
        (1, 16, 16_000, True, [("attend_together", "runs", 64, 5), FINISH_RUNS]),
        (16, 1, 1024, False, [("attend_apart", "rows", 16, 5)]),
        (16, 1, 16_000, False, [("attend_together", "runs", 16, 5), FINISH_RUNS]),
        (64, 1, 1024, False, [("attend_apart", "rows", 16, 3)]),
        (64, 1, 1024, True, [("attend_apart", "rows", 16, 5)]),
        (32, 16, 1024, True, [("attend_together", "chains", 64, 5), FINISH_DRAFTS]),
        (1, 64, 4096, False, [("attend_together", "runs", 64, 5), FINISH_RUNS]),
        (1, 256, 256, False, [("attend_together", "chains", 64, 5)]),
        (1, 512, 512, False, [("attend_together", "chains", 128, 5)]),
        (1, 4096, 4096, False, [("attend_together", "chains", 128, 5)]),
        (1, 512, 512, True, [("attend_together", "chains", 128, 5), FINISH_DRAFTS]),
    ],
)
def test_the_routes_of_llama_8b(requests, rows, context, has_drafts, expected):
    assert routes(launches_of((8, 4, 128, 128), requests, rows, context, has_drafts)) == expected


@pytest.mark.parametrize(
    ("heads", "requests", "rows", "context", "has_drafts", "expected"),
    [
        (128, 1, 1, 4096, False, [("attend_together", "runs", 64, 2), FINISH_RUNS]),
        (128, 64, 1, 1024, False, [WHOLE_ROWS]),
        (128, 64, 4, 1024, True, [WHOLE_ROWS]),
        (128, 1, 512, 1280, False, [WHOLE_ROWS]),
        (128, 1, 4096, 4096, True, [WHOLE_ROWS] * 4),
        (16, 1, 1, 4096, False, [("attend_together", "runs", 64, 2), FINISH_RUNS]),
        (16, 256, 1, 1024, False, [WHOLE_ROWS]),
        (16, 1, 512, 1280, False, [("attend_together", "chains", 64, 2)]),
        (32, 1, 512, 1280, True, [("attend_together", "chains", 64, 2), FINISH_DRAFTS]),
    ],
)
def test_the_routes_of_latent_attention(heads, requests, rows, context, has_drafts, expected):
    assert routes(launches_of((1, heads, *LATENT), requests, rows, context, has_drafts)) == expected


@pytest.mark.parametrize("capability", [80, 89, 100, 120])
def test_only_hopper_takes_a_latent_head_whole(capability, monkeypatch):
    """The others lack the shared memory, or deal their sums to threads in another way."""
    monkeypatch.setattr(features, "capability_of", lambda device: capability)
    [prefill] = launches_of((1, 128, *LATENT), 1, 512, 1280, has_drafts=False)
    assert (prefill["LANES"], prefill["LAYER"].slices, prefill["parking"]) == (16, 2, None)


@pytest.mark.parametrize(
    ("shape", "most_mebibytes"), [((1, 128, *LATENT), 257), ((1, 32, *LATENT), 265), ((8, 4, 128, 128), 3)]
)
def test_the_scratch_of_a_long_prefill_that_may_end_in_a_tree(shape, most_mebibytes):
    """Two parts for every row would take 2,056, 514 and 130."""
    first, *_ = launches_of(shape, 1, 4096, 4096, has_drafts=True)
    scratch = [first[name] for name in ("parts", "stats", "parking") if first[name] is not None]
    assert sum(tensor.nbytes for tensor in scratch) <= most_mebibytes * 2**20


@pytest.mark.parametrize("name", ["fp8_is_stored_and_read_exactly", "matches_its_reference-paged_attention-fp8-latent"])
def test_fp8_without_its_type(name, monkeypatch):
    monkeypatch.setattr(features, "capability_of", lambda device: 80)
    with emulated():
        CHECKS[name]("cpu")
