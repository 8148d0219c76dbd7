"""`logprobs_mode`, against transformers' logits processors."""

import math

import pytest
import torch

from autodeploy import LLM, SamplingParams
from autodeploy.kernels import ops
from tests.factories.drafters.heads.reference import load_model
from tests.models import eager_logits, outcome, random_prompts, solo, speculative
from tests.runtime.ahead import run_ahead
from tests.runtime.sampling.processors import SETTINGS, processed

[PROMPT] = random_prompts(1, 9, 9)
PARAMS = [SamplingParams(max_tokens=10, seed=1, logprobs=7, prompt_logprobs=2, **fields) for fields in SETTINGS]
PROMPTS = [PROMPT] * len(PARAMS)
TREE = {"use_dynamic_tree": True, "dynamic_tree_max_topK": 3, "max_total_draft_tokens": 9}


@pytest.fixture(scope="module", params=["processed_logprobs", "raw_logits", "processed_logits"])
def llm(request, tiny):
    return LLM(tiny, dtype="float32", logprobs_mode=request.param)


def assert_ranks(entries, token, count, logits, mode):
    expected = logits.log_softmax(0) if mode.endswith("logprobs") else logits
    order = expected.argsort(descending=True, stable=True).tolist()
    assert {t: entry.rank for t, entry in entries.items()} == {t: order.index(t) + 1 for t in (*order[:count], token)}
    assert [entry.logprob for entry in entries.values()] == pytest.approx(expected[list(entries)].tolist(), abs=3e-4)


@torch.no_grad()
def test_every_setting_gives_what_transformers_does(tiny, llm):
    model, mode = load_model(tiny), llm.config.logprobs_mode
    of_the_prompt = eager_logits(model, PROMPT[:1], PROMPT[1:])
    for params, result in zip(PARAMS, llm.generate(PROMPTS, PARAMS), strict=True):
        [out] = result.outputs
        for place, logits in enumerate(eager_logits(model, PROMPT, out.token_ids)):
            if mode.startswith("processed"):
                logits = processed(logits, PROMPT, out.token_ids[:place], params)
            assert_ranks(out.logprobs[place], out.token_ids[place], 7, logits, mode)
        assert out.cumulative_logprob == sum(row[t].logprob for row, t in zip(out.logprobs, out.token_ids, strict=True))
        for entries, token, logits in zip(result.prompt_logprobs[1:], PROMPT[1:], of_the_prompt, strict=True):
            assert_ranks(entries, token, 2, logits, mode)


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_drafts_and_overlap_change_no_bit(tiny, tiny_draft, llm, runs_ahead, monkeypatch):
    options = {"dtype": "float32", "logprobs_mode": llm.config.logprobs_mode, "max_num_tokens": 48}
    drafting = speculative(tiny, tiny_draft, 3, TREE | {"eagle3_one_model": runs_ahead}, **options)
    runner = run_ahead(drafting, monkeypatch) if runs_ahead else None
    results = drafting.generate(PROMPTS, PARAMS)
    assert list(map(outcome, results)) == solo(llm, PROMPTS, PARAMS)
    assert all(result.metrics.accepted for result in results)
    assert not runner or runner.num_overlapped


def test_no_token_changes_and_only_a_processed_mode_adds_an_op(tiny, llm):
    default = LLM(tiny, dtype="float32")
    ours, theirs = ([result.outputs[0].token_ids for result in x.generate(PROMPTS, PARAMS)] for x in (llm, default))
    assert ours == theirs
    ours, theirs = ([node.target for node in x.graphs["step"].graph.nodes] for x in (llm, default))
    assert [op for op in ours if op is not ops.keep_processed] == theirs
    assert (ours != theirs) == llm.config.logprobs_mode.startswith("processed")


def test_a_grammar_removes_tokens_only_from_processed_values(llm):
    [out] = llm.generate(PROMPT, SamplingParams(regex="[abc]{4}", temperature=0.5, seed=0, logprobs=5))[0].outputs
    possible = [{e.decoded_token for e in row.values() if e.logprob > -math.inf} for row in out.logprobs[:4]]
    assert (possible == [set("abc")] * 4) == llm.config.logprobs_mode.startswith("processed")
    assert math.isfinite(out.cumulative_logprob)


def test_a_vanishing_temperature_overflows_nothing(llm):
    huge = {"logit_bias": {PROMPT[0]: 1e6, PROMPT[1]: 9e5}, "repetition_penalty": 1e-6}
    params = SamplingParams(max_tokens=4, temperature=1e-30, seed=0, logprobs=2, **huge)
    [out] = llm.generate(PROMPT, params)[0].outputs
    assert all(len(row) >= 2 and math.isfinite(entry.logprob) for row in out.logprobs for entry in row.values())
    assert (out.cumulative_logprob == 0) == (llm.config.logprobs_mode == "processed_logprobs")
