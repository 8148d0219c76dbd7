"""Hybrid models with the rest of the engine: drafters, quantisation, ranks, memory, the tools and the trainer."""

import logging

import pytest
import torch
import transformers

from autodeploy import LLM, InsufficientMemoryError, SamplingParams, UnsupportedModelError
from autodeploy.cli.main import main
from autodeploy.train import Eagle3TargetModel, train_head
from tests.end_to_end.architectures.tiny import tiny_of
from tests.end_to_end.architectures.trial import (
    PARAMS,
    PROMPTS,
    TREE,
    assert_equals_transformers,
    assert_speculation_is_exact,
    decoded_logits,
)
from tests.end_to_end.hybrids.made import save_hybrid
from tests.factories.drafters.heads.made import favour
from tests.models import eager_logits, engine_of, outcome, save_noisy_copy, save_tokenizer, solo, speculative
from tests.tiers import thorough
from tests.train.runs import SHORT


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return save_hybrid(tmp_path_factory.mktemp("hybrid"))


def state_group(llm):
    [group] = [group for group in engine_of(llm).kv_cache.groups if group.spec.name == "target_state_slots"]
    return group


@torch.no_grad()
def test_a_hybrid_drafts_what_transformers_predicts_along_each_path(target, tmp_path):
    """Each node's children are the draft model's best tokens after that node's own ancestors."""
    drafter = save_noisy_copy(target, tmp_path, 0.02)
    model = transformers.AutoModelForCausalLM.from_pretrained(drafter)
    with speculative(target, drafter, 3, TREE | {"quantization": None}) as llm:
        [result] = llm.generate(PROMPTS[0], SamplingParams(max_tokens=20, trace=True, ignore_eos=True))
    tokens = PROMPTS[0] + list(result.outputs[0].token_ids)
    length = len(PROMPTS[0]) + 1
    for tree in result.trace:
        paths = [tokens[:length]]
        for token, parent in zip(tree.tokens[1:], tree.parents[1:], strict=True):
            paths.append([*paths[parent], token])
        for node in set(tree.parents[1:]):
            children = {token for token, parent in zip(tree.tokens, tree.parents, strict=True) if parent == node}
            best = model(torch.tensor([paths[node]]), use_cache=False).logits[0, -1].topk(len(children)).indices
            assert children == set(best.tolist())
        length += 1 + len(tree.accepted)
    assert 3 < result.metrics.accepted < result.metrics.drafted


def test_a_hybrid_drafts_for_an_attention_model(target, tiny):
    forced = SamplingParams(max_tokens=12, logit_bias={5: 100}, logprobs=2)
    with speculative(tiny, target, 3, TREE) as llm:
        results = llm.generate(PROMPTS[:2], [PARAMS, forced])
    assert list(map(outcome, results)) == solo(LLM(tiny), PROMPTS[:2], [PARAMS, forced])
    assert results[1].metrics.accepted > 6


@pytest.mark.parametrize("quantization", ["int8", thorough("int4")])
def test_quantised_weights_under_the_planner(target, quantization):
    with LLM(target, quantization=quantization, speculative_config={"model": target}) as llm:
        results = llm.generate(PROMPTS, PARAMS)
    assert list(map(outcome, results)) == solo(LLM(target, quantization=quantization), PROMPTS, PARAMS)
    assert sum(result.metrics.accepted for result in results) > 0


@pytest.mark.distributed
@pytest.mark.parametrize("model_type", ["qwen3_5_text", thorough("mamba2"), thorough("kimi_linear"), thorough("jamba")])
def test_two_ranks_give_the_bits_of_one(tmp_path, model_type):
    tiny_of(model_type).save_pretrained(tmp_path)
    options = {"max_num_tokens": 19, "kv_cache_config": {"tokens_per_block": 4}}
    with speculative(tmp_path, tmp_path, 3, TREE, world_size=2, **options) as llm, LLM(tmp_path) as alone:
        results = llm.generate(PROMPTS, PARAMS) + llm.generate(PROMPTS[0], PARAMS)
        assert list(map(outcome, results)) == solo(alone, [*PROMPTS, PROMPTS[0]], PARAMS)
        is_split = state_group(llm).spec.bytes_per_state < state_group(alone).spec.bytes_per_state
    assert is_split == (model_type != "jamba")  # Mamba-1 has one head.
    assert sum(result.metrics.accepted for result in results) > 20 and results[-1].num_cached_tokens


def test_a_request_keeps_one_state_whatever_its_tree(target):
    wide = {"use_dynamic_tree": True, "dynamic_tree_max_topK": 4, "max_total_draft_tokens": 31}
    with speculative(target, target, 4, wide, kv_cache_config={"enable_block_reuse": False}) as llm:
        [result] = llm.generate(PROMPTS[0], SamplingParams(max_tokens=20, trace=True, ignore_eos=True))
        assert (len(result.trace[0].tokens), state_group(llm).pool.num_touched) == (32, 1)


def test_short_memory_runs_fewer_requests_at_once_and_says_so(target, monkeypatch, caplog):
    with LLM(target) as roomy:
        spec = state_group(roomy).spec
        expected = solo(roomy, PROMPTS, PARAMS)

    def with_room_for(states, **cache):
        room = 2 * (states * spec.bytes_per_state + spec.draft_bytes)
        monkeypatch.setattr("autodeploy.compiler.placement.OnCpu.cache_room", lambda *_: room)
        return LLM(target, kv_cache_config={"free_gpu_memory_fraction": 1, **cache})

    with caplog.at_level(logging.WARNING), with_room_for(4) as llm:
        results = llm.generate(PROMPTS, PARAMS)
        assert state_group(llm).pool.num_pages == 4
    assert "so 3 requests run at once" in caplog.text
    assert list(map(outcome, results)) == expected
    with pytest.raises(InsufficientMemoryError, match=r"room for 4 recurrent states.*max_state_checkpoints"):
        with_room_for(4, max_state_checkpoints=4)


def test_a_model_without_attention_has_no_limit_of_its_own_and_takes_overrides(tmp_path):
    tiny_of("mamba2").save_pretrained(tmp_path)  # Its config holds an infinity, which JSON cannot.
    with LLM(tmp_path, hf_overrides={"layer_norm_epsilon": 1e-4}) as llm:
        [result] = llm.generate([3] * 2100, SamplingParams(max_tokens=2, ignore_eos=True))
    assert len(result.outputs[0].token_ids) == 2


@pytest.mark.parametrize(("model_type", "limit"), [("mamba2", (0.01, 0.02)), thorough("nemotron_h", (0.0, 0.005))])
def test_the_time_step_is_limited_as_in_transformers_prefill(tmp_path, model_type, limit):
    model = tiny_of(model_type, time_step_limit=limit)
    model.save_pretrained(tmp_path)
    answer = PROMPTS[1][:8]
    prefill, decoding = (path(model, PROMPTS[0], answer) for path in (eager_logits, decoded_logits))
    assert (prefill - decoding).abs().max() > 1e-3, "the limit changes too little to be tested"
    assert_equals_transformers(tmp_path, model)
    assert_speculation_is_exact(tmp_path)


def test_a_graph_that_only_transformers_decoding_agrees_with_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTODEPLOY_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("autodeploy.factories.target.causal_lm.limit_time_steps", id)
    tiny_of("mamba2", time_step_limit=(1.0, 2.0)).save_pretrained(tmp_path / "model")
    with pytest.raises(UnsupportedModelError, match="would be wrong"):
        LLM(tmp_path / "model")
    target, ids = Eagle3TargetModel.from_pretrained(tmp_path / "model", backend="graph"), torch.tensor([[1, 2]])
    with pytest.raises(UnsupportedModelError, match="would be wrong"):
        target.set_aux_hidden_states_layers([0, 1, 2])
        target.generate_eagle3_data(ids, ids > 0, ids > 0)


def test_sparse_attention_runs_as_far_as_it_is_dense(tmp_path, caplog):
    tiny_of("deepseek_v32", index_topk=24).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"max_seq_len is 25, but .* sparse attention, which is dense up to 24 tokens"):
        LLM(tmp_path, max_seq_len=25)
    with caplog.at_level(logging.WARNING), LLM(tmp_path) as llm:
        [result] = llm.generate([3] * 20, SamplingParams(max_tokens=None, ignore_eos=True))
    assert "dense up to 24 tokens" in caplog.text
    assert (len(result.outputs[0].token_ids), result.outputs[0].finish_reason) == (4, "length")


def test_inspect_shows_the_states(target, tmp_path, capsys):
    assert main(["inspect", str(target), "--draft", str(target), "--html", str(tmp_path / "page.html")]) == 0
    assert "recognise_recurrence" in capsys.readouterr().out
    assert "commit_recurrence" in (tmp_path / "page.html").read_text()


def test_export_says_why_not(target, tmp_path, capsys):
    assert main(["export", str(target), "--output", str(tmp_path / "onnx")]) == 1
    assert "a state cannot be cut back" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_the_trainers_backends_agree(target):
    ids, outputs = torch.tensor(PROMPTS[:1]), []
    for backend in ("hf", "graph", "engine"):
        model = Eagle3TargetModel.from_pretrained(target, backend=backend)
        model.set_aux_hidden_states_layers([0, 1, 2])
        outputs.append(vars(model.generate_eagle3_data(ids, ids >= 0, ids >= 0)))
    for output in outputs[1:]:
        torch.testing.assert_close(output, outputs[0], atol=1e-4, rtol=1e-4)


@pytest.mark.thorough
def test_a_head_is_trained_for_a_hybrid(tmp_path):
    """Its layers are damped, so that the next token depends most on the last, and it uses few tokens."""
    model = tiny_of("qwen3_5_text", num_hidden_layers=8, layer_types=None, max_position_embeddings=256)
    for name, parameter in model.named_parameters():
        parameter.data *= 0.01 if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")) else 1
    model.lm_head.weight.data = favour(model.lm_head.weight.data, range(40, 52))
    model.save_pretrained(tmp_path / "teacher")
    save_tokenizer(tmp_path / "teacher")
    result = train_head(tmp_path / "teacher", tmp_path / "head", progress=False, **SHORT)
    assert min(result.acceptance[0], result.engine_acceptance[0]) > 0.3


def test_a_state_that_is_no_recurrence_is_refused(tmp_path, monkeypatch):
    from transformers.models.qwen3_5 import modeling_qwen3_5 as modeling

    real = modeling.torch_recurrent_gated_delta_rule

    def squashed(*args, initial_state, **options):
        return real(*args, initial_state=initial_state.tanh(), **options)

    monkeypatch.setattr(modeling, "torch_recurrent_gated_delta_rule", squashed)
    with pytest.raises(UnsupportedModelError, match=r"state_recurrent_0_0 .* is not the decayed state plus something"):
        LLM(save_hybrid(tmp_path, rms_norm_eps=2e-6))
