"""`inspect --profile`: what it counts, and how it adds up. No test depends on how long anything takes."""

import json

import pytest
import torch
import transformers
from torch.fx import Graph

from autodeploy import LLM, SamplingParams
from autodeploy.base import device
from autodeploy.cli.main import main
from autodeploy.core.step import Phase
from autodeploy.inspect import run_graph
from autodeploy.inspect.profile import measure, summarise
from autodeploy.inspect.profile_tables import step_ratio
from autodeploy.inspect.step_timing import Parts, StepClock, TimedOp, TimedStep
from autodeploy.inspect.traffic import Traffic, decode_traffic
from autodeploy.kernels import ops
from autodeploy.kernels.weight_format import INT4, INT8
from tests.factories.drafters.methods.mtp.made import save_with_head
from tests.models import assert_all_pages_free, save_tiny, solo

PROMPT = [5, 6, 7, 8, 9]
COUNTED = ops.packed_expert_linear, ops.paged_attention
ENTRY = 2 * 2 * 16 * 2  # The bytes of a token in one layer's KV cache: keys and values, heads, their width, float16.


def by_name(costs):
    return {cost.name: cost for cost in costs}


def test_the_bytes_and_calls_of_each_pass(tiny, tiny_draft, plain):
    llm = LLM(tiny, speculative_config={"model": tiny_draft, "max_draft_len": 2})
    without, speculative = measure(llm, PROMPT, 10).steps
    [forward] = without.passes
    modules, kernels = by_name(forward.modules), by_name(forward.ops)
    qkv = modules["layers.*.self_attn.qkv"]
    assert (without.rows, without.tokens, without.profiled_steps, without.unprofiled_steps) == (1, 1, 18, 18)
    assert (qkv.calls, qkv.weight_formats) == (4, ["float32"])
    assert (qkv.weight_bytes, qkv.cache_bytes, qkv.activation_bytes) == (4 * 128 * 64 * 4, 0, 4 * (64 + 128) * 4)
    assert qkv.bytes_per_second == (qkv.weight_bytes + qkv.activation_bytes) / qkv.seconds
    assert modules["embed_tokens"].weight_bytes == 64 * 4
    assert kernels["paged_attention"].cache_bytes == 4 * ENTRY * 10  # The steps see 6 to 14 tokens.
    assert kernels["argmax"].bytes_per_second is None

    verify, draft = speculative.passes
    assert (verify.total.name, draft.total.name) == ("verify", "draft")
    head = by_name(verify.modules)["lm_head"]
    assert head.weight_bytes == 256 * 64 * 4
    assert head.activation_bytes == pytest.approx(speculative.rows * (64 + 256) * 4)
    head = by_name(draft.modules)["lm_head"]
    assert head.weight_formats == [str(INT8)]
    assert 1 < speculative.draft_passes <= 2
    assert head.weight_bytes == pytest.approx(speculative.draft_passes * 256 * 64 * INT8.bytes_per_weight)
    for part in (forward, verify, draft):
        for costs in (part.modules, part.ops):
            assert sum(cost.seconds for cost in costs) == pytest.approx(part.total.seconds)
            assert sum(cost.calls for cost in costs) == pytest.approx(part.total.calls)

    params = SamplingParams(max_tokens=10, logprobs=1)
    assert solo(llm, [PROMPT], params) == solo(plain, [PROMPT], params)
    assert_all_pages_free(llm)


def test_only_chosen_experts_and_the_window_count(tmp_path):
    sizes = {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 96, "sliding_window": 4}
    llm = LLM(save_tiny(tmp_path, "mixtral", **sizes), quantization="int4", speculative_config={"method": "ngram"})
    expert = 3 * 96 * 64 * INT4.bytes_per_weight
    clock = StepClock(llm)
    step = next(clock.decode(PROMPT, 2, speculate=False, phase=0))
    counts = {op: sum(sum(timed.traffic[:2]) for timed in step.parts.ops if timed.node.target is op) for op in COUNTED}
    assert counts == {ops.packed_expert_linear: 2 * 2 * expert, ops.paged_attention: 2 * 4 * ENTRY}
    matrices = sum(timed.traffic.weights for timed in step.parts.ops if timed.node.target is ops.packed_linear)
    assert decode_traffic(llm.graphs["target"], len(PROMPT)) == Traffic(matrices, counts[ops.paged_attention])

    # Several rows read each expert that any of them chose, once.
    prompt = list(range(12)) * 2 + [0, 1]
    answer = llm.generate(prompt, SamplingParams(max_tokens=1))[0].outputs[0].token_ids
    prompt = [*prompt, *answer, *range(20, 30), *prompt]
    [result] = llm.generate({"prompt_token_ids": prompt, "cache_salt": "own"}, SamplingParams(max_tokens=4, trace=True))
    tree = result.trace[0]
    assert tree.tokens[0] == result.outputs[0].token_ids[0] and tree.parents == [-1, *range(len(tree.tokens) - 1)]
    chosen = {}
    run_graph(llm, "target", prompt + tree.tokens, watch=lambda node, value: chosen.update({node: value}))
    used = [chosen[node.args[1]][len(prompt) :].unique() for node in chosen if node.target is ops.packed_expert_linear]
    step = next(clock.decode(prompt, 4, speculate=True, phase=0))
    assert step.rows == len(tree.tokens) > 1
    read = sum(timed.traffic.weights for timed in step.parts.ops if timed.node.target is ops.packed_expert_linear)
    assert read == sum(map(len, used[::2])) * expert > 2 * 2 * expert


def test_the_command_on_a_hybrid_with_its_mtp_head(tmp_path, capsys):
    save_with_head(tmp_path)
    drafting = json.dumps({"method": "mtp", "max_draft_len": 2, "eagle3_one_model": False})
    command = ["inspect", str(tmp_path), "--speculative-config", drafting, "--profile", "--max-tokens", "6", "--json"]
    assert main(command) == 0
    without, speculative = json.loads(capsys.readouterr().out)["profile"]["steps"]
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    channels = 2 * config.linear_num_key_heads * config.linear_key_head_dim
    channels += config.linear_num_value_heads * config.linear_value_head_dim
    [conv] = [cost for cost in without["passes"][0]["ops"] if cost["name"] == "cached_conv"]
    assert conv["cache_bytes"] == 2 * (config.linear_conv_kernel_dim - 1) * channels * 4
    verify, draft = (
        {cost["name"] for cost in profile["modules"] + profile["ops"]} for profile in speculative["passes"]
    )
    assert {"layers.*.linear_attn.out_proj", "cached_recurrence", "commit_recurrence"} < verify
    assert {"layers.*.eh_proj", "grow_trees"} < draft - verify


def test_a_fallback_is_timed_too(tmp_path, monkeypatch):
    monkeypatch.setitem(transformers.activations.ACT2FN, "laplace", lambda: torch.atan)
    with pytest.warns(match="atan"):
        llm = LLM(save_tiny(tmp_path, hidden_act="laplace"))
    [step] = measure(llm, PROMPT, 3).steps
    fallback = by_name(step.passes[0].ops)["PerRow"]
    assert (fallback.calls, fallback.activation_bytes) == (2, 2 * 2 * 88 * 4)


def test_a_profiled_step_is_set_against_unprofiled_ones_of_its_size():
    node = Graph().call_function(ops.argmax)
    node.meta["phase"] = Phase.VERIFY

    def step(rows, seconds, in_ops=None):
        return TimedStep(rows, 1, 1, seconds, in_ops and Parts([TimedOp(node, in_ops, Traffic())], 1, 2, 3, 0))

    unprofiled = [step(2, 10), step(2, 30), step(2, 20), step(5, 60), step(7, 900)]
    summary = summarise("speculative", [*unprofiled, step(2, 99, 4), step(5, 99, 24), step(9, 99, 800)])
    assert (summary.profiled_steps, summary.unprofiled_steps) == (2, 4)
    assert (summary.parts_seconds, summary.unprofiled_seconds, summary.ratio) == (20, 40, 0.5)
    assert "unreliable" in step_ratio(summary)
    assert "unreliable" not in step_ratio(summarise("speculative", [step(2, 10), step(2, 99, 4.5)]))
    assert summarise("speculative", [*unprofiled, step(9, 99, 800)]) is None


def test_what_cannot_be_profiled_is_said(plain, tiny):
    with pytest.raises(ValueError, match="raise --max-tokens"):
        measure(plain, PROMPT, 1)
    profile = measure(LLM(tiny, speculative_config={"method": "ngram"}), PROMPT, 2)
    assert [step.kind for step in profile.steps] == ["plain"]
    assert "Too few steps verified drafts" in profile.notes[0]


@pytest.mark.parametrize("has_tokenizer", [False, True])
def test_the_built_in_prompt_leaves_half_of_a_short_context(tiny, tmp_path, capsys, has_tokenizer):
    command = ["inspect", save_tiny(tmp_path), "--profile", "--max-seq-len", 16, "--json"]
    assert main(list(map(str, command + ["--tokenizer", tiny] * has_tokenizer))) == 0
    assert json.loads(capsys.readouterr().out)["profile"]["prompt_tokens"] == 8


def test_a_gpu_is_refused_before_anything_is_compiled(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(device, "gpu_problem", lambda index: None)
    assert main(["inspect", "no-such-model", "--profile"]) == 1
    assert "Pass --device cpu" in capsys.readouterr().err
