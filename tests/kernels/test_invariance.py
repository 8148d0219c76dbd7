"""A row's bits depend on nothing but the row."""

import functools

import pytest
import torch

from autodeploy.kernels import ops
from autodeploy.kernels.ops.packing import interleave, pack, stack_experts
from autodeploy.kernels.weight_format import WeightFormat
from tests.kernels.cases import CASES, FLOATS, FP8, ints, lora_tables, randn, weight_in
from tests.kernels.invariance import ROWWISE, Sequence, assert_ignores_other_rows, assert_nodes_equal_their_paths
from tests.kernels.stateful import LAYERS, assert_every_route_gives_the_same_bits
from tests.kernels.weights import FORMATS
from tests.tiers import thorough


@pytest.mark.parametrize(("name", "gated"), [*((name, False) for name in FORMATS), ("bfloat16", True), ("Q4_K", True)])
def test_linear_ignores_row_count_and_threads(name, gated, isa):
    form = FORMATS[name]
    x, weight = randn(300, 150), weight_in(form, 70, 150)
    rest = pack(interleave(weight, weight_in(form, 70, 150)) if gated else weight, form), form, 70, gated, None, "silu"
    has_tiles_of_rows = not WeightFormat.of(form).has_integer_products
    torch.set_num_threads(1)
    alone = torch.cat([ops.packed_linear(row, *rest) for row in x.split(1)])
    for threads in (1, 2, 3, 7):
        torch.set_num_threads(threads)
        for rows in (*range(2, 27), 300) if has_tiles_of_rows else (2, 17, 300):
            assert torch.equal(ops.packed_linear(x[-rows:], *rest), alone[-rows:])


@pytest.mark.parametrize("name", ROWWISE)
def test_rowwise_ops_ignore_the_other_rows(name, isa):
    assert_ignores_other_rows(*CASES[name], copies=400)


@pytest.mark.parametrize("name", ["float32", "float16", "bfloat16", "int8", "int4"])
def test_experts_ignore_the_other_rows_and_only_the_chosen_are_read(name, isa):
    x, weights, chosen = randn(300, 150), randn(5, 40, 150), randn(300, 4).argsort(1)[:, :2].float()
    weights[4] = torch.nan
    rest = pack(stack_experts(weights), FORMATS[name]), FORMATS[name], 5, 40, 150, None
    together = ops.packed_expert_linear(x, chosen, *rest)
    assert torch.equal(
        together,
        torch.cat([ops.packed_expert_linear(*row, *rest) for row in zip(x.split(1), chosen.split(1), strict=True)]),
    )
    assert not ops.packed_expert_linear(x * 0, torch.tensor([4.0]), *rest).any()


def test_an_adapter_ignores_its_neighbours_its_slot_and_the_room(isa):
    x, y, bias, slots = randn(70, 150), randn(70, 1200), randn(1200), ints([2, -1, 0, 2, 2] * 14)
    starts, *tables = lora_tables([600, 600], 150, [[2, 3], [0, 0], [7, 9]], 12, [0, 0, 1])
    torch.set_num_threads(3)
    together = ops.add_lora(y, x, slots, bias, True, "silu", starts, *tables)
    torch.set_num_threads(1)
    for row, slot in enumerate(slots.tolist()):
        if slot < 0:
            expected = ops.mul(ops.activation(y[[row], :600], "silu"), y[[row], 600:])
        else:
            ranks, down, up, *gains = (table[ints([slot])] for table in tables)
            own = starts, ranks, down[:, :, :9], up[:, :9], *gains
            expected = ops.add_lora(y[[row]], x[[row]], None, bias, True, "silu", *own)
        assert torch.equal(together[[row]], expected)


def test_a_tail_rounds_like_the_body(isa):
    for kind in ops.ACTIVATIONS:
        out = ops.activation(randn(200, 1).expand(200, 21), kind)
        assert torch.equal(out, out[:, :1].expand(200, 21))


def test_the_callers_denormal_mode_does_not_reach_the_kernels():
    tiny = torch.full((1, 4), 1e-20)
    expected = ops.mul(tiny, tiny).view(torch.int32)
    torch.set_flush_denormal(True)
    try:
        assert ops.mul(tiny, tiny).view(torch.int32).tolist() == expected.tolist() != [[0] * 4]
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("window", [0, thorough(3), 21, thorough(300), -200])
@pytest.mark.parametrize("latent", [False, True])
def test_attention_ignores_chunks_pages_and_threads(dtype, window, latent, isa):
    rows = randn(570, 400)
    expected = Sequence(dtype, 16, window, latent=latent).run(rows, 0)
    assert expected.isfinite().all()
    for chunk, page_size, threads in [(1, 32, 1), (2, 1, 2), (5, 7, 3), (17, 4, 2), (64, 48, 5)]:
        torch.set_num_threads(threads)
        sequence = Sequence(dtype, page_size, window, latent=latent)
        chunks = [sequence.run(rows[start : start + chunk], start) for start in range(0, 570, chunk)]
        assert torch.equal(torch.cat(chunks), expected)


@pytest.mark.parametrize("window", [0, 2, 8, -16])
@pytest.mark.parametrize("prefix", [0, 13, 30, 249, 253, 255, 510])
@pytest.mark.parametrize("latent", [False, True])
def test_a_tree_node_equals_the_end_of_its_own_path(window, prefix, latent, isa):
    assert_nodes_equal_their_paths(functools.partial(Sequence, latent=latent), ops.write_cache, window, prefix)


@pytest.mark.parametrize(("window", "latent"), [(0, False), (8, True), (-16, False)])
def test_an_fp8_cache_ignores_trees_chunks_and_threads(window, latent, isa):
    sequence = functools.partial(Sequence, latent=latent)
    assert_nodes_equal_their_paths(sequence, ops.write_cache, window, 253, dtype=FP8)
    rows, chunked = randn(300, 400), sequence(FP8, 7, window)
    expected = sequence(FP8, 16, window).run(rows, 0)
    torch.set_num_threads(2)
    assert torch.equal(torch.cat([chunked.run(rows[start : start + 5], start) for start in range(0, 300, 5)]), expected)


@pytest.mark.parametrize("dtype", [*FLOATS, FP8])
def test_a_latent_cache_gives_the_bits_of_values_stored_apart(dtype, isa):
    rows = randn(300, 400)
    rows[:, 320:] = rows[:, 240:320]
    assert torch.equal(Sequence(dtype, 7, 0, latent=True).run(rows, 0), Sequence(dtype, 7, 0).run(rows, 0))


@pytest.mark.parametrize("name", LAYERS)
def test_a_state_ignores_its_route(name, isa):
    assert_every_route_gives_the_same_bits(name)
