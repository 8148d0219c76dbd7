import dataclasses
import json

import pytest
import torch
from torch.nn import functional as F

from autodeploy import UnsupportedModelError
from autodeploy.kernels import ops
from autodeploy.kernels.weight_format import INT8
from autodeploy.runtime.executor import Executor
from autodeploy.transforms import serialise
from autodeploy.transforms.cache.paged_attention import insert_paged_attention, kv_cache_specs
from autodeploy.transforms.lower.isolate_fallbacks import fallback_ops, isolate_fallbacks
from autodeploy.transforms.pipeline import WEIGHTS, run_passes
from autodeploy.transforms.prepare.simplify import simplify
from autodeploy.transforms.recognise.token_mixers import find_token_mixers
from autodeploy.transforms.step.select_logit_rows import select_logit_rows
from autodeploy.transforms.weights.load import load_weights
from tests.transforms.small import Case

TOKENS, POSITIONS, ROWS = torch.tensor([3, 1, 4, 1, 5]), torch.arange(5), torch.tensor([4, 2])


def layer(m, x, _):
    heads = F.linear(x, m.a).view(1, 2, 1, 8)
    return F.linear(x + ops.traced_attention(heads, heads, heads, 0.1, 0).view(1, 1, 16), m.table)


def unusual(m, x, positions):
    early = (
        torch.tanh(x.view(4, 4) @ m.square).cumprod(0).exp().cumsum(1)
    )  # Crosses from one island to another, and is no row.
    return F.linear(x * positions.atan(), m.a).view(4, 4).cumsum(1) / early


def test_unknown_ops_run_row_by_row():
    case = Case(isolate_fallbacks, unusual, a=(16, 16), square=(4, 4))
    case.check(case.matches, cumsum=0, linear=1, expert_linear=1)
    assert case.matches >= 2
    assert {"cumsum", "cumprod", "atan"} <= set(fallback_ops(case.module))
    case.run(WEIGHTS)
    executor = Executor(case.module)
    alone = torch.cat([executor(*row)["logits"] for row in zip(TOKENS.split(1), POSITIONS.split(1), strict=True)])
    assert torch.equal(executor(TOKENS, POSITIONS)["logits"], alone)
    torch.testing.assert_close(alone[-1:], case.model(TOKENS[-1:], POSITIONS[-1:])["logits"])
    assert executor(TOKENS[:0], POSITIONS[:0])["logits"].shape == (0, 16)


def test_known_ops_need_no_fallback():
    Case(isolate_fallbacks, layer, a=(16, 16)).check(0)


def test_rows_are_dropped_right_after_the_last_attention():
    everything = Case(isolate_fallbacks, layer, a=(16, 16))(TOKENS, POSITIONS)
    case = Case(select_logit_rows, layer, a=(16, 16))
    gathered = [node.args[0].target for node in case.module.graph.nodes if node.target is ops.gather_rows]
    assert gathered == [ops.embedding, ops.attention]
    torch.testing.assert_close(case(TOKENS, POSITIONS, ROWS)["logits"], everything["logits"][ROWS])


@pytest.mark.parametrize(("asked", "stored"), [(None, torch.bfloat16), (INT8, torch.int8)])
def test_packing_shares_tied_weights(asked, stored):
    case = Case(select_logit_rows, layer, a=(16, 16))
    case.context = dataclasses.replace(case.context, weight_format=asked)
    assert case.run(WEIGHTS[: WEIGHTS.index(load_weights) + 1]) == 2
    assert [buffer.dtype for buffer in case.module.buffers()] == [stored] * 2
    assert (case.ops["packed_linear"], case.ops["packed_embedding"], case.ops["linear"]) == (2, 1, 0)


def test_a_computed_weight_is_not_rounded_to_the_checkpoints_type():
    case = Case(isolate_fallbacks, lambda m, x, _: F.linear(x, m.a * 1.001), a=(16, 16))
    case.matches = case.run(WEIGHTS[: WEIGHTS.index(load_weights) + 1])
    case.check(2, mul=0)
    assert {buffer.dtype for buffer in case.module.buffers()} == {torch.bfloat16, torch.float32}


def test_paged_attention_equals_plain_attention():
    case = Case(select_logit_rows, layer, a=(16, 16))
    expected = case(TOKENS, POSITIONS, ROWS)
    assert [spec.bytes_per_token for spec in kv_cache_specs(case.module, case.context)] == [2 * (8 + 16) * 4]
    assert case.run([*WEIGHTS, insert_paged_attention]) == 1
    inputs = TOKENS, POSITIONS, ROWS, torch.tensor([[0, 5, 0, 5]]), torch.tensor([[-1]]), torch.tensor([[0]])
    torch.testing.assert_close(case(*inputs), expected, atol=1e-4, rtol=1e-5)
    assert torch.equal(Executor(case.module)(*inputs)["logits"], case(*inputs)["logits"])


def test_lowering_refuses_an_op_without_a_kernel():
    with pytest.raises(ValueError, match="cannot lower"):
        Executor(Case(simplify, layer, a=(16, 16)).module)


def test_a_graph_survives_serialising():
    case = Case(
        isolate_fallbacks, lambda m, x, p: unusual(m, x, p) * torch.tensor([1.0, 2, 3, 4]), a=(16, 16), square=(4, 4)
    )
    expected = case(TOKENS, POSITIONS)
    description, constants = serialise.dump(case.module)
    case.module = serialise.load(json.loads(json.dumps(description)), constants)
    assert torch.equal(case(TOKENS, POSITIONS)["logits"], expected["logits"])


def test_a_required_pass_that_matches_nothing_raises():
    case = Case(simplify, lambda m, x, _: x)
    with pytest.raises(UnsupportedModelError, match="find_token_mixers matched nothing"):
        run_passes([find_token_mixers], case.module, case.context, "test")


def test_a_pass_that_breaks_the_graph_is_blamed():
    def vandal(module, context):
        first, *_, last, _ = module.graph.nodes
        first.prepend(last)
        return 1

    with pytest.raises(RuntimeError, match="the pass vandal left a malformed graph"):
        Case(simplify, layer, a=(16, 16)).run([vandal])
