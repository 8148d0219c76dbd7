"""Verification hides a drafter's faults from the output, so drafts are compared with an uncached reference."""

import dataclasses

import pytest
import torch

from autodeploy import KvCacheConfig, SamplingParams
from tests.factories.drafters.heads import reference
from tests.factories.drafters.heads.made import HEADS, eagle3, eagle3_tensors, save_narrow_target, without
from tests.factories.drafters.heads.probe import CHAIN, DYNAMIC, SHAPES, Probe, unrounded
from tests.factories.drafters.heads.reference import assert_same_drafts
from tests.models import random_prompts, save_noisy_copy
from tests.tiers import thorough

PROMPTS = [*random_prompts(1, 37, 37, seed=1), *random_prompts(1, 1, 1, seed=1), *random_prompts(1, 9, 9, seed=1)]
PARAMS = SamplingParams(max_tokens=24, trace=True)
METHODS = ["eagle", "eagle3", "dflash"]


def accepted_by(llm, drafter, options, prompts=PROMPTS):
    return [nodes for result in llm.generate(prompts, PARAMS) for nodes in assert_same_drafts(result, drafter, options)]


def assert_same_logits(target, folder, drafter, options=None):
    """Every pass of every step, in a chain."""
    llm = unrounded(target, folder, CHAIN | (options or {}), kv_cache_config=KvCacheConfig(max_tokens=160))
    probe = Probe(llm)
    [result] = llm.generate(PROMPTS[2], PARAMS)
    assert_same_drafts(result, drafter, CHAIN)
    tokens = result.prompt_token_ids + result.outputs[0].token_ids
    length = len(PROMPTS[2]) + 1
    for entry, passes in zip(result.trace, probe.logits, strict=False):
        expected = [drafter.logits(tokens[:length], entry.tokens[1:end]) for end in range(1, len(entry.tokens))]
        torch.testing.assert_close(
            torch.cat(passes)[: len(expected)].double(), torch.stack(expected), atol=1e-4, rtol=0
        )
        length += len(entry.accepted) + 1
    return result


@pytest.mark.parametrize("name", HEADS)
def test_every_dialect_and_option(narrow, name, tmp_path):
    drafter = HEADS[name].reference(narrow)
    assert_same_logits(narrow, HEADS[name].save(tmp_path), drafter)
    assert {0, 1} <= set(map(len, accepted_by(unrounded(narrow, tmp_path, DYNAMIC), drafter, DYNAMIC)))


@pytest.mark.parametrize(
    ("shape", "one_model"),
    [*((shape, True) for shape in SHAPES), thorough("chain", False), thorough("static", False), ("dynamic", False)],
)
@pytest.mark.parametrize("method", [*METHODS, "draft_model"])
def test_every_drafter_in_every_shape(narrow, heads, method, shape, one_model, tmp_path):
    folder = heads.get(method) or save_noisy_copy(narrow, tmp_path, 0.02)
    drafter = HEADS[method].reference(narrow) if method in heads else reference.LanguageModel(folder)
    options = SHAPES[shape] | {"method": method, "eagle3_one_model": one_model}
    llm = unrounded(narrow, folder, options, kv_cache_config=KvCacheConfig(tokens_per_block=4))
    accepted = accepted_by(llm, drafter, options)
    assert {0, 1} < set(map(len, accepted))
    assert (shape != "chain") == any(nodes != list(range(1, len(nodes) + 1)) for nodes in accepted)
    assert {"step", "verify", "propose"} & set(llm.graphs) == ({"step"} if one_model else {"verify", "propose"})


@pytest.mark.parametrize("method", METHODS)
def test_chunked_prefill_gives_the_same_drafts(narrow, heads, method):
    drafter = HEADS[method].reference(narrow)
    for budget in (5, 7, 16, 36):
        assert any(accepted_by(unrounded(narrow, heads[method], CHAIN, max_num_tokens=budget), drafter, CHAIN))


@pytest.mark.parametrize("method", METHODS)
def test_chunks_of_one_token_give_the_same_drafts(narrow, heads, method):
    """A step of one row has no room for drafts, so they are read from what the step proposes."""
    llm = unrounded(narrow, heads[method], CHAIN, max_num_tokens=1, kv_cache_config=KvCacheConfig(max_tokens=160))
    probe = Probe(llm)
    [result] = llm.generate(PROMPTS[0], SamplingParams(max_tokens=6))
    expected = HEADS[method].reference(narrow).logits(PROMPTS[0] + result.outputs[0].token_ids[:1], [])
    torch.testing.assert_close(probe.logits[36][0][0].double(), expected, atol=1e-4, rtol=0)


def test_the_rope_base_can_be_overridden(narrow, heads):
    assert_same_logits(narrow, heads["eagle3"], eagle3(theta=50.0).reference(narrow), {"rope_theta": 50})
    with pytest.raises(AssertionError):
        assert_same_logits(narrow, heads["eagle3"], eagle3(theta=1e6).reference(narrow))


@pytest.mark.parametrize(
    ("method", "layers", "aux_hidden_layers"),
    [
        ("eagle3", {3, 0, 2}, (1, 3, 4)),
        ("eagle3", [-1, 0, 6], (1, 7, 8)),
        ("eagle", {7}, (8,)),
        ("eagle", {-1}, (reference.FINAL,)),
        ("dflash", [3, 0, 1, 2], (4, 1, 2, 3)),
        ("dflash", {0, 1, 2, 3}, (1, 2, 3, 4)),
    ],
)
def test_the_captured_layers_can_be_overridden(narrow, heads, method, layers, aux_hidden_layers):
    drafter = dataclasses.replace(HEADS[method], aux_hidden_layers=aux_hidden_layers).reference(narrow)
    assert_same_logits(narrow, heads[method], drafter, {"eagle3_layers_to_capture": layers})


@pytest.mark.parametrize("target_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_head_stored_in_another_type(tmp_path, target_dtype):
    target, head = save_narrow_target(tmp_path / "target", dtype=target_dtype), HEADS["eagle3"]
    rounded = {name: x.half() if x.is_floating_point() else x for name, x in head.tensors.items()}
    folder = head.save(tmp_path / "head", dtype=torch.float16, pickled=True)
    assert_same_logits(target, folder, dataclasses.replace(head, tensors=rounded).reference(target))


@pytest.mark.parametrize("name", ["eagle", "eagle3-embedding", "dflash"])
@pytest.mark.parametrize("model_type", ["llama", thorough("qwen3"), thorough("gpt2")])
def test_targets_with_tied_embeddings(tmp_path, model_type, name):
    target = save_narrow_target(tmp_path / "target", model_type, tie_word_embeddings=True)
    assert_same_logits(target, HEADS[name].save(tmp_path / "head"), HEADS[name].reference(target))


@pytest.mark.filterwarnings("ignore:.*no native kernel")
def test_a_borrowed_output_layer_keeps_its_bias(tmp_path, heads):
    target = save_narrow_target(tmp_path, "phi")
    assert_same_logits(target, heads["eagle"], HEADS["eagle"].reference(target))


def test_a_head_with_the_whole_vocabulary_needs_no_d2t(narrow, tmp_path):
    head = eagle3({"draft_vocab_size": None}, tensors=without(eagle3_tensors(drafts=256), "d2t"))
    assert_same_logits(narrow, head.save(tmp_path), head.reference(narrow))
