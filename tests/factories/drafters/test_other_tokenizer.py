"""A draft model with another tokenizer drafts the tokens that both have."""

import json
import shutil

import pytest
import torch
import transformers

from autodeploy import LLM, KvCacheConfig, SamplingParams
from autodeploy.factories.drafters.shared_tokens import share_tokens
from tests.export.test_export import export, run
from tests.factories.drafters.other_tokenizer import DRAFT_IDS, LACKED, TARGET_IDS, save_with_other_tokenizer
from tests.models import eager_logits, outcome, random_prompts, save_tiny, save_tokenizer, solo, speculative
from tests.runtime.gpu.emulation import emulated
from tests.tokenizer_kinds import VOCAB_SIZE, byte_fallback, byte_level, metaspace

ALLOWED = {"allow_tokenizer_mismatch": True, "quantization": None}


@pytest.fixture(scope="module")
def other(tiny, tmp_path_factory):
    return save_with_other_tokenizer(tiny, tmp_path_factory.mktemp("other"))


def eager_drafts(drafter, known, drafts):
    """The target's id of transformers' best shared token, in the place of each draft."""
    logits = eager_logits(drafter, [DRAFT_IDS[token] for token in known], [DRAFT_IDS[token] for token in drafts])
    logits[:, torch.tensor(TARGET_IDS) < 0] = -torch.inf
    return [TARGET_IDS[column] for column in logits.argmax(1)]


def test_tokens_are_paired_by_their_bytes():
    target, drafter = byte_level(), byte_fallback()
    shared = share_tokens(target, VOCAB_SIZE, drafter, VOCAB_SIZE)
    pairs = {"Ġsay": "▁say", "Ġ": "▁", "a": "a", "A": "<0x41>", "Ċ": "<0x0A>", "â": "<0xE2>", "</s>": "</s>"}
    for spelling, its in pairs.items():
        own_id, its_id = target.convert_tokens_to_ids(spelling), drafter.convert_tokens_to_ids(its)
        assert (shared.draft_ids[own_id], shared.target_ids[its_id]) == (its_id, own_id)
    # A second spelling of the same byte is not drafted, and nor is an id that pads the embedding.
    assert shared.target_ids[[drafter.convert_tokens_to_ids("<0x61>"), VOCAB_SIZE - 1]].tolist() == [-1, -1]
    back = share_tokens(drafter, VOCAB_SIZE, target, VOCAB_SIZE)
    letter, byte = drafter.convert_tokens_to_ids(["a", "<0x61>"])
    assert back.draft_ids[[letter, byte]].tolist() == target.convert_tokens_to_ids(["a", "a"])
    assert back.target_ids[target.convert_tokens_to_ids("a")] == letter


def test_a_token_that_the_drafter_lacks_is_fed_as_a_stand_in():
    target, drafter = byte_level(), metaspace()
    target.add_tokens(["essay", "<go>"])
    target.add_special_tokens({"additional_special_tokens": ["<turn>"]})
    drafter.add_special_tokens({"bos_token": "<go>"})
    shared = share_tokens(target, VOCAB_SIZE, drafter, VOCAB_SIZE)
    for spelling, its in {"essay": "ay", "<turn>": "\n", "<go>": "\n", "A": "\n", "<s>": "<go>"}.items():
        assert drafter.convert_ids_to_tokens(int(shared.draft_ids[target.convert_tokens_to_ids(spelling)])) == its
    assert not set(target.convert_tokens_to_ids(["essay", "<turn>", "<go>", "A"])) & set(shared.target_ids.tolist())


@pytest.mark.parametrize("budget", [7, 512])
def test_drafts_are_those_of_transformers(tiny, other, budget):
    drafter = transformers.AutoModelForCausalLM.from_pretrained(other)
    llm = speculative(tiny, other, 3, ALLOWED, dtype="float32", max_num_tokens=budget)
    accepted_counts, answers = set(), set()
    for result in llm.generate(random_prompts(4, 1, 20), SamplingParams(max_tokens=40, trace=True)):
        generated, done = result.outputs[0].token_ids, 1
        for entry in result.trace:
            root, *drafts = entry.tokens
            assert root == generated[done - 1]
            assert drafts == eager_drafts(drafter, result.prompt_token_ids + generated[:done], drafts)
            done += len(entry.accepted) + 1
            accepted_counts.add(len(entry.accepted))
        assert done >= 39
        answers.update(generated)
    assert accepted_counts == {0, 1, 2, 3}
    assert answers & set(LACKED)


def test_a_drafter_that_paused_catches_up_past_a_cached_prefix(tiny, other):
    drafter = transformers.AutoModelForCausalLM.from_pretrained(other)
    options = {"dtype": "float32", "max_num_tokens": 16, "kv_cache_config": KvCacheConfig(tokens_per_block=4)}
    llm = speculative(tiny, other, 3, ALLOWED | {"max_concurrency": 1}, **options)
    prompt, params = [LACKED[0], *random_prompts(1, 20, 20)[0]], SamplingParams(max_tokens=70, trace=True)
    llm.generate(prompt, SamplingParams(max_tokens=2, speculate=False))
    _, paused = llm.generate([[1], prompt], [SamplingParams(max_tokens=20), params])
    [again] = llm.generate(prompt, params)
    assert paused.metrics.steps - len(paused.trace) >= 19
    for result in (paused, again):
        generated = result.outputs[0].token_ids
        verified = [entry.tokens[node] for entry in result.trace for node in (0, *entry.accepted)]
        done = next(at + 1 for at in range(70) if generated[at : at + len(verified)] == verified)
        for entry in result.trace:
            assert entry.tokens[1:] == eager_drafts(drafter, prompt + generated[:done], entry.tokens[1:])
            done += len(entry.accepted) + 1
        assert (result.num_cached_tokens, result.metrics.accepted > 3) == (20, True)


@pytest.mark.parametrize("length", [2, None])
def test_output_is_that_of_plain_decoding(tiny, other, plain, length):
    """At this temperature, drafts are right only if their noise is that of the target's ids."""
    llm, prompts = speculative(tiny, other, length, ALLOWED), random_prompts(3, 1, 9)
    penalised = {"temperature": 0.7, "top_k": 9, "repetition_penalty": 1.4, "logit_bias": {7: 3, LACKED[1]: 1}}
    for fields in ({}, {"temperature": 3}, penalised):
        params = [SamplingParams(max_tokens=24, logprobs=2, seed=seed, **fields) for seed in range(3)]
        results = [llm.generate(prompt, settings)[0] for prompt, settings in zip(prompts, params, strict=True)]
        assert list(map(outcome, results)) == solo(plain, prompts, params)
        assert sum(result.metrics.accepted for result in results) > 15


def test_an_engine_without_a_tokenizer_maps_by_the_checkpoints(tiny, other):
    llm = speculative(tiny, other, 3, ALLOWED, skip_tokenizer_init=True)
    assert llm.generate([1, 2, 3], SamplingParams(max_tokens=24))[0].metrics.accepted > 5


def test_a_drafter_that_cannot_be_mapped_is_named(tiny, tmp_path, caplog):
    drafter = shutil.copytree(tiny, tmp_path / "drafter", ignore=shutil.ignore_patterns("tokenizer*"))
    speculative(tiny, drafter, 3, ALLOWED)
    assert f"needs both tokenizers, and {drafter} has none" in caplog.text
    transformers.LlamaTokenizer(vocab={"<unk>": 0, "<s>": 1, "</s>": 2, "no": 3}, merges=[]).save_pretrained(drafter)
    with pytest.raises(ValueError, match="has no token in common with"):
        speculative(tiny, drafter, 3, ALLOWED)


@pytest.mark.thorough
def test_an_export_has_both_maps(tiny, other, tmp_path):
    allowed = json.dumps({"allow_tokenizer_mismatch": True})
    assert export(tiny, "--draft", other, "--speculative-config", allowed, "--output", tmp_path) == 0
    draft_ids = json.loads((tmp_path / "export.json").read_text())["drafter"]["draft_ids"]
    known, at = [1, LACKED[0], 3], torch.arange(3).numpy()
    rows = {"positions": at, "logit_rows": at[2:], "past_positions": at[:0], "mask": at[:, None] >= at}
    drafted = run(tmp_path / "draft.onnx", tokens=[draft_ids[token] for token in known], **rows)
    assert (draft_ids, drafted["token_ids"].tolist()) == (DRAFT_IDS, TARGET_IDS)
    drafted["logits"][0, drafted["token_ids"] < 0] = -torch.inf
    expected = eager_drafts(transformers.AutoModelForCausalLM.from_pretrained(other), known, [0])
    assert [drafted["token_ids"][drafted["logits"].argmax()]] == expected


@pytest.mark.thorough
@pytest.mark.emulated
def test_a_gpu_drafts_as_the_cpu_does(tmp_path):
    save_tokenizer(target := save_tiny(tmp_path / "target", num_hidden_layers=1, num_key_value_heads=1))
    drafter = save_with_other_tokenizer(target, tmp_path)
    prompts = [[LACKED[0], 7], [9, 8, 7]]
    params = [SamplingParams(max_tokens=6, trace=True, temperature=heat, seed=1) for heat in (0, 1)]
    options = {"max_num_tokens": 16, "max_batch_size": 2}
    expected = speculative(target, drafter, 2, ALLOWED, dtype="float32", **options).generate(prompts, params)
    with emulated(), speculative(target, drafter, 2, ALLOWED, device="cuda", **options) as llm:
        results = llm.generate(prompts, params)
    assert list(map(outcome, results)) == solo(LLM(target, dtype="float32"), prompts, params)
    assert [result.trace for result in results] == [result.trace for result in expected]
    assert all(result.metrics.accepted for result in results)
