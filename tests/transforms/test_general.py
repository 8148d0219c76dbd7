"""Ops that no pattern recognises still reach native kernels, and ONNX."""

import onnxruntime
import pytest
import torch
from torch.nn import functional as F

from autodeploy.export.graph import write_graph
from autodeploy.runtime.executor import Executor
from autodeploy.transforms.lower.isolate_fallbacks import fallback_ops, isolate_fallbacks
from autodeploy.transforms.pipeline import WEIGHTS
from tests.transforms.small import Case

TOKENS, POSITIONS = torch.tensor([3, 1, 4, 9, 5]), torch.tensor([0, 1, 7, 12, 19])


def written(m, x, _):
    y = torch.zeros_like(x)
    y[..., 3:7] = x[..., :4]
    y[..., ::2] += 1
    return y


def rotated(m, x, positions):
    angles = positions[..., None].float() * m.w
    turn = torch.polar(torch.ones_like(angles), angles) * 1.5
    return torch.view_as_real(torch.view_as_complex(x.view(1, 1, 2, 4, 2)) * turn[:, :, None])


def routed(m, x, _):
    scores, chosen = x.view(2, 8).softmax(1).topk(3)
    return torch.full((2, 8), -1.0).scatter(1, chosen, scores / scores.sum(1, True)) + F.one_hot(chosen[:, 0], 8)


def every_expert(m, x, _):
    return torch.bmm((x[..., :4] * (x[0, 0, 4:7, None] > 0)).view(3, 1, 4), m.experts).sum(0)


BODIES = {
    "moves": lambda m, x, _: torch.stack([x[..., 1::2], x[..., ::2].flip(-1)], -1).view(4, 4).T.repeat(2, 1).roll(1, 1),
    "pieces": lambda m, x, _: torch.cat([m.w, *x.view(4, 4).unbind(1)[1:], F.pad(x[0, 0, :2], (1, 2), value=3)]),
    "broadcasts": lambda m, x, _: (
        torch.add(x.view(4, 4), x.sum() * x.view(4, 4)[:, :1], alpha=2) / m.w - (1 - m.w * x[..., :4])
    ),
    "functions": lambda m, x, _: (
        F.mish(x) + F.softplus(x) + F.elu(x) + x.erf() + x.abs().rsqrt() + x.abs() ** 0.3 + x.sign()
    ),
    "bounds": lambda m, x, _: x.clamp(-0.5, 0.7).masked_fill((x >= 1) | ~(x > -1), 9) + F.relu6(x * 9) + (x * 3).long(),
    "reductions": lambda m, x, _: (
        x.view(4, 4).var(0) + x.view(4, 4).amin(1) + x.norm() + x.log_softmax(-1).mean() + x.max()
    ),
    "extremes": lambda m, x, _: x.view(4, 4).max(0).values + x.view(4, 4).argmax(1) + x.view(4, 4).sort(0).values,
    "lookups": lambda m, x, p: m.table[p // 2 - 3] + F.embedding(p % 7 + 1, m.table) + x[..., x[0, 0].argmin(0, True)],
    "gather": lambda m, x, _: x.view(4, 4).gather(0, x.view(2, 2, 4).argmax(1)) + m.w[x.view(4, 4).argmax(1)],
    "small product": lambda m, x, _: x.view(4, 4) @ x.view(4, 4).T,
    "many vectors": lambda m, x, _: F.linear(x.view(4, 4), m.experts[0].T, m.experts[1, 0]),
    "written": written,
    "rotated": rotated,
    "routed": routed,
    "every expert": every_expert,
}


@pytest.mark.parametrize("name", BODIES)
def test_it_runs_natively_and_in_onnx(name, tmp_path):
    case = Case(isolate_fallbacks, BODIES[name], w=(4,), experts=(3, 4, 5))
    assert fallback_ops(case.module) == []
    rows = list(zip(TOKENS.split(1), POSITIONS.split(1), strict=True))
    expected = torch.cat([case.model(*row)["logits"] for row in rows])

    write_graph(name, case.module, case.context, tmp_path / "graph.onnx")
    [exported] = onnxruntime.InferenceSession(tmp_path / "graph.onnx").run(
        None, {"tokens": TOKENS.numpy(), "positions": POSITIONS.numpy()}
    )
    torch.testing.assert_close(torch.from_numpy(exported), expected, atol=1e-5, rtol=1e-5)

    case.run(WEIGHTS)
    executor = Executor(case.module)
    together = executor(TOKENS, POSITIONS)["logits"]
    torch.testing.assert_close(together, expected, atol=1e-5, rtol=1e-5)
    assert torch.equal(together, torch.cat([executor(*row)["logits"] for row in rows]))
    assert len(executor(TOKENS[:0], POSITIONS[:0])["logits"]) == 0


def test_rearrangements_are_joined_into_one():
    case = Case(isolate_fallbacks, lambda m, x, _: x.view(4, 4).T.flip(0)[1:, ::2])
    case.check(0, take_columns=1, narrow=0)
    Case(isolate_fallbacks, lambda m, x, _: x.view(4, 4).T.flip(0).flip(0).T * 2).check(0, take_columns=0)


def test_a_product_of_integers_is_not_trusted_to_floats():
    case = Case(isolate_fallbacks, lambda m, x, p: x + (p * 123456789012) % 7)
    assert "mul" in fallback_ops(case.module)
