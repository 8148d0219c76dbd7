"""The start-up check of attention's routes, with faults put into their results."""

import itertools

import pytest
import torch
from triton.runtime.errors import OutOfResources

from autodeploy.compiler import placement
from autodeploy.kernels import ops, table
from autodeploy.kernels.cache_format import cache_shapes
from autodeploy.kernels.triton import attention, attention_routes, features
from autodeploy.kernels.triton.attention_routes import Batch, choose_route
from autodeploy.runtime.gpu import attention_check, comparing
from autodeploy.runtime.gpu.attention_check import check_attention
from autodeploy.runtime.gpu.program import Program
from tests.factories.drafters.methods.mtp.assistants import save_gemma
from tests.kernels.cases import FP8
from tests.models import save_tiny
from tests.runtime.gpu.emulation import EmulatedDevice, emulated
from tests.runtime.gpu.engine_checks import on_gpu

[KERNEL] = table.KERNELS[table.GPU][ops.paged_attention]
PREFILL = Batch(rows=512, requests=1, nodes=1, capacity=8192)


def call(dtype=torch.bfloat16, key_dim=16, value_dim=16, **options):
    """A key that is longer than its value is latent."""
    widths = 2 * key_dim, key_dim, value_dim
    rows = {name: torch.empty(1, width, device="meta") for name, width in zip("qkv", widths, strict=True)}
    shapes = cache_shapes(16, 1, key_dim, 0 if key_dim > value_dim else value_dim)
    k_cache, v_cache = (torch.empty(shape, dtype=dtype) for shape in shapes)
    cache = {"k_cache": k_cache, "v_cache": v_cache, "page_size": 32}
    return rows | cache | {"scale": 0.25, "dtype": torch.bfloat16} | options


@pytest.fixture
def card(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTODEPLOY_CACHE", str(tmp_path))
    monkeypatch.setattr(attention_routes, "DROPPED", set())
    monkeypatch.setattr(attention_check, "_LEAST_PROGRAMS", 1)
    monkeypatch.setattr(features, "DROPPED", set())
    monkeypatch.setattr(attention_check, "_LEAST_PROMPT_ROWS", 1)
    monkeypatch.setattr(attention_check, "_MOST_LANES", 1)
    monkeypatch.setattr(comparing, "REPEATS", 1)
    with emulated():
        yield EmulatedDevice(0)


def stand_in(patch, spoil):
    """The CPU's kernel, which is much quicker than the interpreter. `spoil` may change a result in place."""

    def attend(*args, dtype, route):
        result = ops.paged_attention(*args).to(dtype)
        spoil(result, route, has_tree=args[6] is not None)
        return result

    patch.setitem(table.KERNELS[table.GPU], ops.paged_attention, [KERNEL._replace(run=attend)])


def flip(result, row=0):
    result.view(torch.int16)[row, 0] ^= 1


def test_sound_routes_all_stay(card, caplog):
    check_attention(card, [call(FP8, window=70, softcap=3.0, sinks=torch.zeros(2), cache_scales=torch.ones(2, 1))])
    assert not attention_routes.DROPPED and "without the route" not in caplog.text


def test_a_latent_head_is_sliced_if_it_cannot_be_taken_whole(card, monkeypatch):
    stand_in(monkeypatch, lambda result, route, has_tree: route.lanes == 64 and result.zero_())
    check_attention(card, [call(key_dim=576, value_dim=512)])
    [layer] = {layer for _, layer, _ in attention_routes.DROPPED}
    for batch in PREFILL, PREFILL._replace(rows=1), PREFILL._replace(rows=256, requests=256):
        assert layer.for_lanes(choose_route(card.device, layer, batch).lanes).is_sliced


def _in_one_run():
    runs = itertools.count()
    return lambda result, has_tree: next(runs) == 4 and flip(result)


def _does_not_fit(result, has_tree):
    raise OutOfResources(2, 1, "shared memory")


FAULTS = {
    "varies from run to run": _in_one_run(),
    "differs from the CPU's": lambda result, has_tree: result.mul_(1.25),
    "other bits without its tree": lambda result, has_tree: has_tree or flip(result),
    "other bits than the other routes": lambda result, has_tree: flip(result),
    "does not fit": _does_not_fit,
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_route_that_fails_is_dropped_at_every_start(card, message, monkeypatch, caplog):
    monkeypatch.setattr(comparing, "REPEATS", 5)
    fault = FAULTS[message]
    stand_in(monkeypatch, lambda result, route, has_tree: route.kind == "chains" and fault(result, has_tree))
    for _ in range(2):
        attention_routes.DROPPED.clear()
        caplog.clear()
        check_attention(card, [call(), call()])
        [(_, layer, route)] = attention_routes.DROPPED
        assert route.kind == "chains" and choose_route(card.device, layer, PREFILL).kind != "chains"
        assert caplog.text.count(message) == 1
        monkeypatch.setitem(table.KERNELS[table.GPU], ops.paged_attention, [])


def test_the_first_route_is_not_trusted_over_the_others(card, monkeypatch):
    stand_in(monkeypatch, lambda result, route, has_tree: route.kind == "rows" and flip(result))
    check_attention(card, [call(torch.float16, causal=False)])
    assert {route.kind for *_, route in attention_routes.DROPPED} == {"rows"}


def test_a_fault_in_one_of_the_copies_that_fill_the_chip_shows(card, monkeypatch):
    monkeypatch.setattr(attention_check, "_LEAST_PROGRAMS", 3)
    stand_in(monkeypatch, lambda result, route, has_tree: len(result) > 7 and flip(result, -1))
    with pytest.raises(ValueError, match=r"emulated GPU.*not be exact by any route.*varies.*device='cpu'"):
        check_attention(card, [call()])


def test_a_fault_in_the_last_of_128_lanes_shows(card, monkeypatch):
    monkeypatch.setattr(attention_check, "_MOST_LANES", 128)
    stand_in(monkeypatch, lambda result, route, has_tree: route.lanes > 16 and result[63:].mul_(2))
    check_attention(card, [call()])
    assert {route.kind for *_, route in attention_routes.DROPPED} == {"runs", "chains"}


def test_dependent_launch_is_dropped_if_no_route_passes_with_it(card, monkeypatch, caplog):
    stand_in(
        monkeypatch, lambda result, *_, **__: features.uses(card.device, features.DEPENDENT_LAUNCH) and result.zero_()
    )
    check_attention(card, [call()])
    assert not attention_routes.DROPPED and not features.uses(card.device, features.DEPENDENT_LAUNCH)
    assert "does without programmatic dependent launch, since attention passed" in caplog.text


def test_the_compile_check_runs_no_route_that_could_race(card, tmp_path, monkeypatch):
    launches, launch = set(), attention.launch

    def record(kernel, *args, **options):
        launches.add((options["KIND"], options["num_stages"]))
        launch(kernel, *args, **options)

    def stop(*_):
        raise InterruptedError

    monkeypatch.setattr(attention, "launch", record)
    monkeypatch.setattr(placement.OnGpu, "cache_room", stop)
    with pytest.raises(InterruptedError):
        on_gpu(save_tiny(tmp_path / "model", num_hidden_layers=1))
    assert launches == {("rows", 1)}


def test_attention_to_another_graphs_cache_is_checked_too(card, tmp_path, monkeypatch):
    save_gemma(tmp_path / "gemma", has_clusters=False)
    with on_gpu(tmp_path / "gemma", {"model": tmp_path / "gemma/assistant"}, transforms={"check": False}) as llm:
        shared = [given for given in Program(llm.graphs["step"], card.device).attentions() if "v" not in given]
    stand_in(monkeypatch, lambda result, route, has_tree: route.kind == "chains" and result.zero_())
    check_attention(card, shared)
    assert {route.kind for *_, route in attention_routes.DROPPED} == {"chains"}


def test_a_kernel_that_cannot_run_is_no_verdict(card, monkeypatch):
    stand_in(monkeypatch, lambda *_, **__: 1 / 0)
    with pytest.raises(ValueError, match="paged_attention failed to run"):
        check_attention(card, [call()])
    stand_in(monkeypatch, lambda *_, **__: None)
    check_attention(card, [call()])


def test_an_engine_checks_its_own_layers_before_it_measures_a_step(card, tmp_path, monkeypatch):
    monkeypatch.setattr(placement.OnGpu, "warms_up", True)
    widths = set()
    stand_in(monkeypatch, lambda result, route, has_tree: widths.add(result.shape[1]) or result.zero_())
    monkeypatch.setattr(placement, "check_static", lambda *_: None)
    target = save_tiny(
        tmp_path / "model", num_hidden_layers=1, num_key_value_heads=2, num_attention_heads=4, head_dim=12
    )
    with pytest.raises(ValueError, match="not be exact by any route"):
        on_gpu(target, dtype="bfloat16", transforms={"check": False})
    assert widths == {48}
