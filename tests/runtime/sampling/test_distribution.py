"""Frequencies against exact distributions. Seeds are fixed, so a test that passes always does."""

import itertools

import pytest
import torch

from autodeploy import LLM, SamplingParams
from autodeploy.kernels import ops
from autodeploy.kernels.ops.sampling import Factors, Row, Rule, Settings
from tests.factories.drafters.heads.reference import load_model
from tests.models import save_noisy_copy, save_tiny
from tests.tiers import thorough

CHAIN = {"max_draft_len": 2}
TREE = {"eagle_choices": [[0], [1], [0, 0], [1, 0], [1, 1]]}
LIMIT = 54.1  # With 26 degrees of freedom, chance passes this once in 1,000.


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    target = save_tiny(tmp_path_factory.mktemp("eight"), vocab_size=8, num_hidden_layers=1)
    return target, save_noisy_copy(target, tmp_path_factory.mktemp("eight-draft"), 0.05)


def chi_square(models, shape, draws, **rule):
    """Over the first three tokens: the first comes from the prefill, and the next two are drafted."""
    torch.set_num_threads(1)
    target, draft = models
    chances = {(): 1.0}
    for _ in range(3):
        tops = {path: load_model(target)(torch.tensor([[1, *path]])).logits[0, -1].topk(3) for path in chances}
        chances = {
            (*path, token): chances[path] * chance
            for path, (logits, ids) in tops.items()
            for token, chance in zip(ids.tolist(), (logits / 1.5).softmax(0).tolist(), strict=True)
        }
    llm = LLM(
        target, dtype="float32", speculative_config={"model": draft, **shape}, max_batch_size=256, max_num_tokens=2048
    )
    [result] = llm.generate([1], SamplingParams(n=draws, max_tokens=4, temperature=1.5, top_k=3, seed=0, **rule))
    counts = dict.fromkeys(chances, 0)
    for out in result.outputs:
        counts[tuple(out.token_ids[:3])] += 1
    assert draws / 4 < result.metrics.accepted < result.metrics.drafted
    return sum((counts[path] - chance * draws) ** 2 / (chance * draws) for path, chance in chances.items())


@pytest.mark.parametrize(
    ("shape", "draws"),
    [thorough(CHAIN, 100_000), thorough(TREE, 100_000), (TREE, 40_000)],
    ids=["chain", "tree", "tree-briefly"],
)
def test_the_exact_rule(models, shape, draws):
    assert chi_square(models, shape, draws) < LIMIT


@pytest.mark.parametrize("rule", [{"ratio_test": True}, {"threshold_acc": 1.0}], ids=str)
@pytest.mark.thorough
def test_the_named_rules_that_keep_the_distribution(models, rule):
    assert chi_square(models, TREE, 30_000, **rule) < LIMIT


def test_a_planted_bias_fails(models):
    assert chi_square(models, CHAIN, 40_000, threshold_acc=0.9) > 2 * LIMIT


@pytest.mark.parametrize(("rule", "agreement"), [(Rule.EXACT, None), (Rule.RATIO_TEST, 0.6), (Rule.THRESHOLDS, 0.26)])
def test_the_draft_and_the_verdict_use_their_randomness_rightly(rule, agreement):
    """100,000 seeds, each with one draft. Shared noise agrees with the chance sum of 1 / sum(max(p / p_i, q / q_i))."""
    count, p, q = 100_000, torch.tensor([0.1, 0.6, 0.3]), torch.tensor([0.5, 0.2, 0.3])
    if rule == Rule.EXACT:
        agreement = sum(1 / torch.maximum(p / p[i], q / q[i]).sum() for i in range(3))
    settings = torch.tensor([Settings(0, 0, rule, *[0] * 9)]).repeat(count, 1)
    settings[:, 0], factors = torch.arange(count), torch.tensor([Factors(temperature=1.0)]).repeat(count, 1)
    drafting = q.log().repeat(count, 1)
    ops.add_noise(drafting, torch.tensor([Row(b, 0, 0) for b in range(count)]), settings, factors, None, True)
    drafts = ops.argmax(drafting)
    pairs = ((Row(b, 0, 0), Row(b, 1, 1, parent=2 * b, token=token)) for b, token in enumerate(drafts.tolist()))
    rows, logits = torch.tensor(list(itertools.chain(*pairs))), p.log().repeat(2 * count, 1)
    ops.add_noise(logits, rows, settings, factors, None, False)
    ops.relax_sampled(chosen := ops.argmax(logits), logits, rows, settings, factors, q.repeat(count, 1))
    torch.testing.assert_close(drafts.bincount() / count, q, atol=0.005, rtol=0)
    torch.testing.assert_close(chosen[::2].bincount() / count, p, atol=0.005, rtol=0)
    assert (chosen[::2] == drafts).float().mean() == pytest.approx(float(agreement), abs=0.005)
