"""DSpark and P-EAGLE: their drafts against forward passes that are written out, and their output against plain."""

import dataclasses

import pytest
import torch

from autodeploy import LLM, AutodeployWarning, KvCacheConfig, SamplingParams
from autodeploy.core.step import Tree
from autodeploy.kernels import native
from tests.factories.drafters.heads.made import save_narrow_target
from tests.factories.drafters.heads.parallel import PARALLEL_HEADS, specforge
from tests.factories.drafters.heads.probe import DYNAMIC, SHAPES, STATIC, unrounded
from tests.factories.drafters.heads.reference import assert_same_drafts
from tests.factories.drafters.heads.test_drafts import PARAMS, PROMPTS, accepted_by, assert_same_logits
from tests.models import assert_all_pages_free, engine_of, outcome, random_prompts, solo
from tests.oracle import record_offers
from tests.tiers import thorough, usually_without

BOTH = ["dspark-specforge-rnn", "peagle-flat"]
USUAL = [*BOTH, "dspark-deepspec-vanilla", "dspark-speculators-gated"]
MIXED = [
    SamplingParams(max_tokens=12 + 2 * index, logprobs=2, **settings)
    for index, settings in enumerate(
        [{}, {"temperature": 0.8, "seed": 1, "top_k": 20}, {"repetition_penalty": 1.2}, {"speculate": False}] * 2
    )
]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: head.save(tmp_path_factory.mktemp(name)) for name, head in PARALLEL_HEADS.items()}


@pytest.fixture(scope="module")
def reference(narrow):
    with LLM(narrow) as llm:
        yield llm


@pytest.mark.parametrize("name", usually_without(PARALLEL_HEADS.keys() - USUAL, PARALLEL_HEADS))
def test_every_dialect_and_option(narrow, folders, name):
    drafter = PARALLEL_HEADS[name].reference(narrow)
    assert_same_logits(narrow, folders[name], drafter)
    assert {0, 1} <= set(map(len, accepted_by(unrounded(narrow, folders[name], DYNAMIC), drafter, DYNAMIC)))


@pytest.mark.parametrize("name", BOTH)
def test_a_static_tree_in_two_graphs(narrow, folders, name):
    options = STATIC | {"eagle3_one_model": False}
    llm = unrounded(narrow, folders[name], options, kv_cache_config=KvCacheConfig(tokens_per_block=4))
    accepted = accepted_by(llm, PARALLEL_HEADS[name].reference(narrow), options)
    assert {0, 1} < set(map(len, accepted))
    assert any(nodes != list(range(1, len(nodes) + 1)) for nodes in accepted)


def test_siblings_get_their_own_markov_bias(narrow, folders):
    llm = unrounded(narrow, folders["dspark-deepspec-vanilla"], {"eagle_choices": [[0], [1], [0, 0], [1, 0]]})
    trees = [entry.tokens for entry in llm.generate(PROMPTS[0], PARAMS)[0].trace]
    assert any(len(tokens) == 5 and tokens[3] != tokens[4] for tokens in trees)


@pytest.mark.parametrize("depth", [1, thorough(3)])
@pytest.mark.parametrize("name", BOTH)
def test_chunked_prefill_and_a_cached_prefix_give_the_same_drafts(narrow, folders, name, depth):
    drafter, options = PARALLEL_HEADS[name].reference(narrow), {"max_draft_len": depth}
    llm = unrounded(narrow, folders[name], options, max_num_tokens=7, kv_cache_config=KvCacheConfig(tokens_per_block=4))
    first, *_ = results = llm.generate(PROMPTS, PARAMS)
    results += llm.generate([[*PROMPTS[0], *first.outputs[0].token_ids, 7], [*PROMPTS[0][:20], 9]], PARAMS)
    assert [result.metrics.cached_tokens for result in results[3:]] == [60, 16 if "peagle" in name else 20]
    assert all(any(assert_same_drafts(result, drafter, options)) for result in results)


@pytest.mark.parametrize("shape", [*usually_without(["chain", "static"], SHAPES), "automatic"])
@pytest.mark.parametrize("name", BOTH)
def test_the_output_is_that_of_plain_decoding(narrow, folders, reference, name, shape):
    prompts, cache = random_prompts(len(MIXED)), KvCacheConfig(max_tokens=200, tokens_per_block=4)
    drafting = {"model": folders[name], "suffix_drafts": False, **SHAPES.get(shape, {})}
    llm = LLM(narrow, speculative_config=drafting, max_num_tokens=24, kv_cache_config=cache)
    results = llm.generate(prompts, MIXED)
    assert list(map(outcome, results)) == solo(reference, prompts, MIXED)
    assert 0 < sum(r.metrics.accepted for r in results) < sum(r.metrics.drafted for r in results)
    assert_all_pages_free(llm)
    [executor] = engine_of(llm).runner.executors
    assert [isinstance(stage, native.Program) for stage in executor._stages] == [True]


@pytest.mark.parametrize("shape", usually_without(["static", "dynamic"], SHAPES))
@pytest.mark.parametrize("name", BOTH)
def test_near_max_seq_len(narrow, folders, name, shape):
    prompts, cache = [[length] * length for length in range(54, 64)], KvCacheConfig(max_tokens=256, tokens_per_block=1)
    drafting = {"model": folders[name], **SHAPES[shape]}
    llm = LLM(narrow, speculative_config=drafting, max_seq_len=64, kv_cache_config=cache)
    assert list(map(outcome, llm.generate(prompts, MIXED[0]))) == solo(LLM(narrow, max_seq_len=64), prompts, MIXED[0])


@pytest.mark.parametrize("rule", [{"ratio_test": True}, thorough({"threshold_acc": 0.3})], ids=str)
@pytest.mark.parametrize("name", BOTH)
def test_under_a_named_rule_the_batch_changes_nothing(narrow, folders, name, rule):
    llm = LLM(narrow, speculative_config={"model": folders[name]})
    params = SamplingParams(max_tokens=16, temperature=0.3, seed=2, **rule)
    results = llm.generate(PROMPTS, params)
    assert list(map(outcome, results)) == solo(llm, PROMPTS, params)
    assert sum(result.metrics.accepted for result in results) > 0


@pytest.mark.parametrize(
    "name", ["dspark-specforge-rnn", thorough("dspark-no-markov"), thorough("dspark-own-positions")]
)
def test_the_planner_is_given_the_confidence(narrow, folders, name):
    drafter, llm = PARALLEL_HEADS[name].reference(narrow), unrounded(narrow, folders[name], {"suffix_drafts": False})
    offered = record_offers(llm)
    llm.generate(PROMPTS, PARAMS)
    for tokens, tree, probs in offered:
        paths = [()]
        for token, parent, claimed in list(zip(*tree, probs, strict=True))[1:]:
            shares, confidence = (
                drafter.logits(tokens, paths[parent]).softmax(0),
                drafter.confidence(tokens, paths[parent]),
            )
            share = float(shares[drafter.ids == token] / shares.max())
            assert claimed == pytest.approx(
                confidence if share == 1 else min(share * confidence, 1 - confidence), abs=1e-4
            )
            paths.append((*paths[parent], token))
    assert any(max(tree.depths()) > 1 and tree.parents.count(0) > 1 for _, tree, _ in offered)


def test_the_planner_follows_the_confidence(narrow, tmp_path):
    head, depths = PARALLEL_HEADS["dspark-specforge-rnn"], []
    for bias in (-30.0, 30.0):
        tensors = head.tensors | {"confidence_head.proj.bias": torch.tensor([bias])}
        folder = dataclasses.replace(head, tensors=tensors).save(tmp_path / str(bias))
        llm = LLM(narrow, speculative_config={"model": folder, "suffix_drafts": False})
        trace = llm.generate(PROMPTS[2], PARAMS)[0].trace
        depths.append(max((max(Tree(entry.tokens, entry.parents).depths()) for entry in trace), default=0))
    assert depths[0] <= 1 and depths[1] == 4


@pytest.mark.parametrize("key", ["markov_head.markov_w2.weight", thorough("confidence_head.proj.weight")])
def test_nan_in_a_dspark_head_is_reported(narrow, reference, key, tmp_path):
    head = PARALLEL_HEADS["dspark-specforge-rnn"]
    folder = dataclasses.replace(head, tensors=head.tensors | {key: head.tensors[key] * torch.nan}).save(tmp_path)
    llm = LLM(narrow, speculative_config={"model": folder, "quantization": None})
    with pytest.warns(AutodeployWarning, match="drafter's logits are not finite"):
        assert list(map(outcome, llm.generate(PROMPTS, MIXED[0]))) == solo(reference, PROMPTS, MIXED[0])


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["dspark", "peagle"])
@pytest.mark.parametrize("target_size", [272, 250])
def test_padded_vocabularies(tmp_path, name, target_size):
    target = save_narrow_target(tmp_path / "target", vocab_size=target_size)
    head = specforge("gated", mask_token_id=9) if name == "dspark" else PARALLEL_HEADS["peagle-flat"]
    wide = DYNAMIC | {"dynamic_tree_max_topK": 32, "max_total_draft_tokens": 100, "max_draft_len": 2}
    llm = LLM(target, speculative_config={"model": head.save(tmp_path / "head"), **wide})
    prompts = [[target_size - 1, 3, target_size - 2], [5]]
    params = [MIXED[4], SamplingParams(max_tokens=6, logit_bias={target_size - 1: 100})]
    results = llm.generate(prompts, params)
    assert list(map(outcome, results)) == solo(LLM(target), prompts, params)
    assert results[0].metrics.accepted
