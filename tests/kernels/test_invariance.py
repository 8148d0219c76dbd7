"""A row's bits depend on nothing but the row."""

import pytest
import torch

from autodeploy.kernels import ops
from autodeploy.kernels.ops.packing import interleave, pack, stack_experts
from tests.kernels.cases import CASES, FLOATS, WEIGHTS, ints, page_tables, randn


@pytest.mark.parametrize("dtype", WEIGHTS)
@pytest.mark.parametrize("gated", [False, True])
def test_linear_ignores_row_count_and_threads(dtype, gated, isa):
    x, weight = randn(300, 150), interleave(randn(70, 150), randn(70, 150)) if gated else randn(70, 150)
    rest = pack(weight, dtype), 70, gated, None, "silu"
    torch.set_num_threads(1)
    alone = torch.cat([ops.packed_linear(row, *rest) for row in x.split(1)])
    for threads in (1, 2, 3, 7):
        torch.set_num_threads(threads)
        for rows in (*range(2, 27), 300):
            assert torch.equal(ops.packed_linear(x[-rows:], *rest), alone[-rows:])


@pytest.mark.parametrize(
    "name",
    [
        name
        for name in CASES
        if name.startswith(
            ("act", "add-", "add_rms", "add_layer", "mul", "rms", "layer", "rope-", "unary", "binary", "reduce")
        )
    ],
)
def test_rowwise_ops_ignore_the_other_rows(name, isa):
    op, args = CASES[name]

    def run(select):
        out = op(*(select(arg) if isinstance(arg, torch.Tensor) and arg.ndim == 2 else arg for arg in args))
        return torch.cat(out, dim=1) if isinstance(out, tuple) else out

    assert torch.equal(run(lambda x: x.repeat(400, 1))[-1:].view(torch.int32), run(lambda x: x[-1:]).view(torch.int32))


@pytest.mark.parametrize("dtype", WEIGHTS)
def test_experts_ignore_the_other_rows_and_only_the_chosen_are_read(dtype, isa):
    x, weights, chosen = randn(300, 150), randn(5, 40, 150), randn(300, 4).argsort(1)[:, :2].float()
    weights[4] = torch.nan
    rest = pack(stack_experts(weights), dtype), 5, 40, 150, None
    together = ops.packed_expert_linear(x, chosen, *rest)
    assert torch.equal(
        together,
        torch.cat([ops.packed_expert_linear(*row, *rest) for row in zip(x.split(1), chosen.split(1), strict=True)]),
    )
    assert not ops.packed_expert_linear(x * 0, torch.tensor([4.0]), *rest).any()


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


class Sequence:
    """Attention for one request, in a cache whose unused slots hold NaN."""

    def __init__(self, dtype, page_size, window):
        """A negative window stands for chunks, with a soft cap and sinks."""
        self.options = (-window, 2.0, torch.arange(6.0)) if window < 0 else ()
        self.caches = [torch.full(shape, torch.nan, dtype=dtype) for shape in ops.cache_shapes(768, 2, 40, 40)]
        self.pages, self.page_size, self.window = page_tables(1, page_size, 768), page_size, max(window, 0)

    def run(self, rows, first_index, parents=()):
        tree_start = first_index + len(rows) - len(parents)
        tables = ints([[0, len(rows), first_index, tree_start]]), ints([list(parents) or [-1]]), self.pages
        return ops.paged_attention(
            *rows.split([240, 80, 80], dim=1),
            *self.caches,
            *tables,
            self.page_size,
            0.2,
            self.window,
            True,
            *self.options,
        )


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("window", [0, 3, 21, 300, -200])
def test_attention_ignores_chunks_pages_and_threads(dtype, window, isa):
    rows = randn(570, 400)
    expected = Sequence(dtype, 16, window).run(rows, 0)
    assert expected.isfinite().all()
    for chunk, page_size, threads in [(1, 32, 1), (2, 1, 2), (5, 7, 3), (17, 4, 2), (64, 48, 5)]:
        torch.set_num_threads(threads)
        sequence = Sequence(dtype, page_size, window)
        chunks = [sequence.run(rows[start : start + chunk], start) for start in range(0, 570, chunk)]
        assert torch.equal(torch.cat(chunks), expected)


@pytest.mark.parametrize("window", [0, 2, 8, -16])
@pytest.mark.parametrize("prefix", [0, 13, 30, 249, 253, 255, 510])
def test_a_tree_node_equals_the_end_of_its_own_path(window, prefix, isa):
    parents = [-1, 0, 0, 1, 2, 2, 1, 5, 7, 3, 8, 0, 10]
    rows = randn(prefix + len(parents), 400)
    rows[prefix + 6] = torch.nan  # A leaf that nobody else may see.
    tree = Sequence(torch.float16, 4, window).run(rows, 0, parents)
    for node in set(range(len(parents))) - {6}:
        path = [node]
        while parents[path[0]] >= 0:
            path.insert(0, parents[path[0]])
        straight = Sequence(torch.float16, 16, window).run(torch.cat([rows[:prefix], rows[prefix:][path]]), 0)
        assert torch.equal(tree[prefix + node], straight[-1])
