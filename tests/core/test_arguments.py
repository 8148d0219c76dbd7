import numpy as np
import pytest
import torch

from autodeploy import LLM, AutodeployWarning, DraftTargetDecodingConfig, KvCacheConfig, SamplingParams
from tests.models import outcome, solo

PARAMS = SamplingParams(max_tokens=6, logprobs=1)
OUT_OF_RANGE = [
    *[("temperature", -1), ("temperature", float("inf")), ("top_p", 1.1), ("top_k", -2), ("min_p", 2), ("n", 0)],
    *[("n", 10**9), ("min_tokens", 257), ("seed", 2**64), ("repetition_penalty", 0), ("frequency_penalty", 3)],
    *[("presence_penalty", "1"), ("prompt_logprobs", -2), ("threshold_single", 2), ("threshold_acc", -1)],
    *[("asd_budget", -1), ("asd_local_ratio", float("nan")), ("asd_max_mismatches", 1.5), ("stop", 3)],
    *[("temperature", 10**400), ("logit_bias", [1]), ("regex", ""), ("json_schema", 3)],
]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_num_token": 8}, "no argument 'max_num_token'. Did you mean 'max_num_tokens'"),
        ({"dtype": "float8"}, "dtype must be one of"),
        ({"quantization": "awq"}, "quantization must be one of"),
        ({"max_batch_size": 0}, "max_batch_size must be an integer"),
        ({"max_num_tokens": "8"}, "max_num_tokens must be an integer"),
        ({"max_seq_len": 129}, "has only 128 positions"),
        ({"max_seq_len": 64, "max_model_len": 32}, "disagree"),
        ({"max_seq_len": 100, "kv_cache_config": {"max_tokens": 64}}, "the KV cache holds 64 tokens"),
        ({"kv_cache_config": KvCacheConfig(free_gpu_memory_fraction=1e-12)}, "does not hold one KV cache page"),
        ({"kv_cache_config": {"max_token": 5}}, "Did you mean 'max_tokens'"),
        ({"kv_cache_config": 5}, "must be a KvCacheConfig"),
        ({"device": "cuda"}, "device='cuda' cannot be used: .*no .*GPU.* Pass device='cpu'"),
        ({"device": "mps"}, "device must be 'auto', 'cpu', 'cuda'"),
        ({"tensor_parallel_size": 1000}, "world_size .* from 1 to 64"),
        ({"trust_remote_code": "no"}, "trust_remote_code must be one of"),
        ({"tokenizer": 3}, "tokenizer must be"),
        ({"speculative_config": "fast"}, "speculative_config must be"),
        ({"speculative_config": {"model": "x", "method": "unheard-of"}}, "method must be one of"),
        ({"speculative_config": {"model": "x", "num_spec_tokens": 2}}, "Did you mean 'num_speculative_tokens'"),
        ({"speculative_config": {"num_speculative_tokens": 2}}, "speculative_model is required"),
        ({"speculative_config": {"model": "x", "num_speculative_tokens": 0}}, "max_draft_len must be"),
    ],
)
def test_a_bad_option_is_named(tiny, options, message):
    with pytest.raises(ValueError, match=message):
        LLM(tiny, **options)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"max_token": 3}, "Did you mean 'max_tokens'"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 2.5}, "max_tokens"),
        ({"temperature": float("nan")}, "temperature must be"),
        *(({name: value}, f"{name} must be") for name, value in OUT_OF_RANGE),
        ({"logit_bias": {"a": 1}}, "logit_bias has the key"),
        ({"logit_bias": {1: float("nan")}}, r"logit_bias\[1\] must be"),
        ({"max_tokens": 2**63, "min_tokens": 2**63}, "min_tokens must be"),
        ({"guided_decoding": {}}, "Use structured_outputs"),
        ({"stop": [""]}, "stop must hold"),
        ({"stop": "a", "detokenize": False}, "stop needs detokenize"),
        ({"json_schema": {"type": "nonsense"}}, "json_schema is invalid"),
        ({"json_schema": "{"}, "json_schema is invalid"),
        ({"json_schema": {"$ref": "#/missing"}}, "json_schema is invalid"),
        ({"json_schema": {"enum": [{1}]}}, "json_schema is not JSON"),
        ({"regex": "("}, "regex is invalid"),
        ({"regex": "a" * 10**6}, "the limit is"),
        ({"regex": "a", "json_schema": {}}, "exclude each other"),
        ({"asd_budget": 1, "temperature": 0.5}, "asd_budget applies to greedy"),
        ({"asd_local_ratio": 1}, "need asd_budget"),
        ({"asd_budget": 1, "speculate": False}, "speculate=False makes none"),
        ({"ratio_test": True}, "ratio_test applies to sampling"),
        ({"ratio_test": True, "threshold_acc": 0.5, "top_k": 9}, "different acceptance rules"),
        ({"logprobs": -2}, "logprobs"),
        ({"stop_token_ids": 3}, "stop_token_ids"),
        ({"ignore_eos": "yes"}, "ignore_eos"),
    ],
)
def test_a_bad_sampling_field_is_named(fields, message):
    with pytest.raises(ValueError, match=message):
        SamplingParams(**fields)


@pytest.mark.parametrize(
    ("prompt", "params", "message"),
    [
        ("", None, "prompt is empty"),
        ([[]], None, "prompt is empty"),
        ([1] * 128, None, "too long: it has 128 tokens"),
        ("x" * 10**7, None, "too long: it has 10000000 characters"),
        ([1, 256], None, "token id 256, outside the vocabulary"),
        ([1, -1], None, "token id -1"),
        ([1, 2.0], None, "token id 2.0"),
        (["fine", [999]], None, "prompt 1: .*999"),
        (None, None, "must be text or a list of token ids"),
        (b"bytes", None, "must be text or a list of token ids"),
        ("\ud800", None, "not valid Unicode"),
        ({"prompt": "a", "image": 1}, None, "may have 'cache_salt'"),
        ("a", {"max_tokens": 3}, "must be a SamplingParams"),
        (["a", "b"], [PARAMS], "1 entries for 2 prompts"),
        ("a", SamplingParams(logprobs=257), "only 256 tokens"),
        ("a", SamplingParams(stop_token_ids=[256]), "stop_token_ids has the token id 256"),
        ("a", SamplingParams(logit_bias={256: 1}), "logit_bias has the token id 256"),
        ("a", SamplingParams(logprobs=-1, n=2000), "the limit is 33,554,432"),
        ("a", SamplingParams(asd_budget=1), "asd_budget .* give the LLM a speculative_config"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_bad_request_costs_no_other(plain, prompt, params, message):
    expected = solo(plain, ["hello"], PARAMS)
    running = plain.generate_async("hello", PARAMS)
    with pytest.raises(ValueError, match=message):
        plain.generate(prompt, params)
    assert [outcome(running.result())] == solo(plain, ["hello"], PARAMS) == expected


def test_numpys_numbers_count_as_plain_ones(plain):
    params = SamplingParams(
        max_tokens=np.int8(27), min_tokens=np.int8(20), temperature=np.float16(0.5), seed=np.uint8(1)
    )
    same = SamplingParams(max_tokens=27, min_tokens=20, temperature=0.5, seed=1)
    assert solo(plain, [[1] * 101], params) == solo(plain, [[1] * 101], same)


def test_min_p_alone_does_not_sample_and_says_so(plain):
    with pytest.warns(AutodeployWarning, match="min_p has no effect"):
        assert solo(plain, ["a"], SamplingParams(max_tokens=6, logprobs=1, min_p=0.1)) == solo(plain, ["a"], PARAMS)


def test_every_form_of_prompt(plain):
    ids = plain.tokenizer.encode("hello")
    forms = ["hello", ["hello"], ids, [ids], tuple(ids), np.array(ids), torch.tensor([ids]), {"prompt_token_ids": ids}]
    assert [list(map(outcome, plain.generate(form, PARAMS))) for form in forms] == [solo(plain, [ids], PARAMS)] * 8
    assert plain.generate([]) == []


def test_chat_renders_the_template(plain):
    parts = [{"type": "text", "text": "hi"}]
    first, second = plain.chat([[{"role": "user", "content": "hi"}], [{"role": "user", "content": parts}]], PARAMS)
    assert first.prompt == second.prompt == "[user]hi>"
    assert [outcome(first)] == solo(plain, ["[user]hi>"], PARAMS)
    for messages in ("hi", [], [[]], [{"content": "hi"}], [{"role": "user", "content": [{"type": "image"}]}]):
        with pytest.raises(ValueError, match="message"):
            plain.chat(messages)


def test_without_a_tokenizer_only_ids_work(tiny):
    llm = LLM(tiny, skip_tokenizer_init=True)
    assert llm.generate([1, 2], PARAMS)[0].outputs[0].text == ""
    with pytest.raises(ValueError, match="no tokenizer"):
        llm.generate("hello")


def test_max_tokens_none_runs_to_a_limit_that_the_cache_may_lower(tiny, caplog):
    llm = LLM(tiny, kv_cache_config=KvCacheConfig(max_tokens=64))
    assert "The KV cache holds 64 tokens" in caplog.text
    assert len(llm.generate([1] * 4, SamplingParams(max_tokens=None))[0].outputs[0].token_ids) == 60


def test_vllms_spellings(tiny, tiny_draft):
    drafting = {"method": "draft_model", "model": str(tiny_draft), "num_speculative_tokens": 2, "max_model_len": 100}
    options = {"max_model_len": 100, "max_num_seqs": 3, "max_num_batched_tokens": 9, "block_size": 8}
    llm = LLM(tiny, speculative_config=drafting, dtype=torch.float32, enable_chunked_prefill=True, **options)
    config = llm.config
    assert (config.max_seq_len, config.max_batch_size, config.max_num_tokens, config.dtype) == (100, 3, 9, "float32")
    assert config.kv_cache_config == KvCacheConfig(tokens_per_block=8)
    expected = DraftTargetDecodingConfig(speculative_model_dir=str(tiny_draft), max_draft_len=2, max_model_len=100)
    assert config.speculative_config == expected
    assert llm.generate("hello", SamplingParams(max_tokens=30))[0].metrics.accepted > 0


def test_options_without_effect_get_one_warning(tiny):
    with pytest.warns(AutodeployWarning, match="runtime=.*model_impl=.*greedy_sampling=") as caught:
        drafting = {"speculative_model_dir": tiny, "greedy_sampling": True, "parallel_drafting": False}
        LLM(tiny, runtime="trtllm", model_impl="auto", enable_prefix_caching=True, speculative_config=drafting)
    assert [warning.filename for warning in caught] == [__file__]
