import dataclasses
import json
import re

import pytest
import torch
import transformers

from autodeploy import (
    LLM,
    AutodeployWarning,
    DraftTargetDecodingConfig,
    Eagle3DecodingConfig,
    KvCacheConfig,
    SamplingParams,
)
from autodeploy.compiler.models import compile_model
from autodeploy.factories.target.causal_lm import CausalLMFactory
from autodeploy.kernels.weight_format import INT8
from autodeploy.transforms.ir.context import Context
from autodeploy.transforms.settings import Pipeline
from tests.factories.drafters.heads.made import Made, eagle3_tensors
from tests.models import GPT2, MEDIUM, SMALL, outcome, solo, speculative
from tests.oracle import chain, install_oracle
from tests.paths import ROOT
from tests.tiers import thorough
from tests.transforms.running import run_sequences

TEXT = (
    "The lighthouse keeper climbed the 112 steps every evening at dusk. He trimmed the wick, wound the clockwork, "
    "and wrote the weather in a ledger that nobody had read since 1931. def area(r): return 3.14159 * r ** 2"
)
TOPICS = ["rainbows", "tides", "volcanoes", "chess", "bread", "sorting", "Rome", "vaccines"]
QUESTIONS = [form.format(topic) for form in ("Explain {} briefly.", "Write a short poem about {}.") for topic in TOPICS]


def chat_prompts(llm):
    conversations = [[{"role": "user", "content": question}] for question in QUESTIONS]
    return llm.tokenizer.apply_chat_template(conversations, tokenize=False, add_generation_prompt=True)


def compiled_logits(name, ids, transforms=None, **options):
    factory = CausalLMFactory(name)
    context = Context(factory.weights, **options)
    return run_sequences(compile_model(factory, context, "target", Pipeline(transforms))[0], context, [ids])["logits"]


@pytest.mark.parametrize("name", [SMALL, thorough(GPT2)])
@torch.no_grad()
def test_against_transformers(name):
    llm = LLM(name, dtype="float32")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = llm.tokenizer.encode(TEXT)
    exact = model(torch.tensor([ids])).logits
    assert (compiled_logits(name, ids) - exact).abs().max() < 1e-3

    prompts = [TEXT, "The capital of France is", *(chat_prompts(llm)[:1] if name == SMALL else ())]
    for result in llm.generate(prompts, SamplingParams(max_tokens=32)):
        prompt = torch.tensor([result.prompt_token_ids])
        expected = model.generate(prompt, max_new_tokens=32, do_sample=False)[0, prompt.shape[1] :].tolist()
        assert result.outputs[0].token_ids == expected
        assert result.outputs[0].text == llm.tokenizer.decode(expected, skip_special_tokens=True)

    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)(torch.tensor([ids])).logits
    their_error = (theirs.float() - exact).abs()
    our_error = (compiled_logits(name, ids, cache_format=LLM(name).config.cache_format) - exact).abs()
    assert our_error.max() <= their_error.max()
    assert our_error.mean() <= their_error.mean()

    # GPT-2's final hidden state has outliers that 8-bit activations cannot hold, so the manual exempts its LM head.
    exempt = {"pack_weights": {"unrounded": ["transformer.wte.*"]}} if name == GPT2 else None
    quantised = compiled_logits(name, ids, exempt, weight_format=INT8).log_softmax(2)
    divergence = (exact.softmax(2) * (exact.log_softmax(2) - quantised)).sum(2).mean()
    assert 0 < divergence < 0.02


PARAMS = SamplingParams(max_tokens=16, logprobs=3)


@pytest.fixture(scope="module")
def small_reference():
    llm = LLM(SMALL)
    return chat_prompts(llm), solo(llm, chat_prompts(llm), PARAMS)


@pytest.mark.parametrize(
    ("length", "batch", "budget", "threads"),
    [
        (1, 16, 512, 2),
        (2, 1, 1, 1),
        thorough(3, 11, 64, 3),
        (4, 2, 7, 2),
        (5, 8, 33, 4),
        thorough(6, 3, 17, 1),
        (7, 5, 128, 2),
        thorough(8, 16, 256, 2),
    ],
)
def test_ids_and_logprobs_are_bit_identical(small_reference, length, batch, budget, threads):
    prompts, expected = small_reference
    llm = speculative(SMALL, SMALL, length, max_num_tokens=budget)
    torch.set_num_threads(threads)
    results = llm.generate(prompts[:batch], PARAMS)
    assert list(map(outcome, results)) == expected[:batch]
    if budget > 1:
        assert sum(r.metrics.accepted for r in results) > 0.7 * sum(r.metrics.drafted for r in results)


def test_scenario_a1(tmp_path):
    def run(speculative_config):
        with pytest.warns(AutodeployWarning, match="runtime"):
            llm = LLM(
                model=MEDIUM,
                skip_loading_weights=False,
                runtime="trtllm",
                world_size=1,
                kv_cache_config=KvCacheConfig(free_gpu_memory_fraction=0.01),
                speculative_config=speculative_config,
                disable_overlap_scheduler=True,
                max_num_tokens=64,
            )
        with llm:
            params = SamplingParams(max_tokens=50, top_k=None, temperature=0.0, seed=42, logprobs=5)
            return llm.generate(chat_prompts(llm)[:3], params)

    results = run(DraftTargetDecodingConfig(max_draft_len=3, speculative_model=SMALL))
    expected = list(map(outcome, run(None)))
    assert list(map(outcome, results)) == expected
    assert all(0.25 < result.metrics.accepted / result.metrics.drafted < 1 for result in results)

    # An untrained head whose whole vocabulary is the three commonest tokens of the answers is sometimes right.
    common = torch.tensor([token for ids, *_ in expected for token in ids]).bincount().topk(3).indices.sort().values
    tensors = eagle3_tensors(hidden=960, drafts=3) | {"d2t": common - torch.arange(3)}
    sizes = {"hidden_size": 960, "head_dim": 16, "vocab_size": 49152, "max_position_embeddings": 8192}
    head = Made(tensors, sizes | {"draft_vocab_size": 3}).save(tmp_path)
    options = {"eagle3_one_model": False, "eagle3_layers_to_capture": None}
    results = run(Eagle3DecodingConfig(max_draft_len=3, speculative_model=head, **options))
    assert list(map(outcome, results)) == expected
    assert sum(result.metrics.accepted for result in results) > 0


@pytest.fixture(scope="module")
def small():
    return LLM(SMALL)


def test_a_stop_string_inside_an_accepted_run(small):
    ids, params = small.tokenizer.encode(chat_prompts(small)[0]), SamplingParams(max_tokens=20, logprobs=2)
    whole = small.generate(ids, params)[0].outputs[0]
    pieces = [small.tokenizer.decode([token]) for token in whole.token_ids]
    at = next(at for at in range(7, 17) if len(pieces[at]) > 2)
    params.stop = [stop := pieces[at][1:] + pieces[at + 1] + pieces[at + 2][:1]]
    [expected], llm = small.generate(ids, params), speculative(SMALL, SMALL, 1)
    assert outcome(expected)[:2] == (whole.token_ids[: at + 3], whole.text[: whole.text.index(stop)])
    install_oracle(llm, [ids + whole.token_ids], lambda future: chain(future[:5]))
    streamed = list(llm.generate_async(ids, params, streaming=True))
    assert outcome(streamed[-1]) == outcome(llm.generate(ids, params)[0]) == outcome(expected)
    assert "".join(result.outputs[0].text_diff for result in streamed) == expected.outputs[0].text
    assert (len(streamed), expected.outputs[0].stop_reason) == (1 + (at + 7) // 6, stop)


@pytest.mark.parametrize("shape", [{}, {"eagle_choices": [[0], [1], [0, 0], [0, 1], [0, 0, 0], [0, 0, 0, 0]]}])
def test_penalties_bias_min_tokens_sampling_and_a_schema(small, shape):
    prompt, eos = chat_prompts(small)[1], small.tokenizer.eos_token_id
    third = small.generate(prompt, PARAMS)[0].outputs[0].token_ids[2]
    schema = {
        "type": "object",
        "properties": {"a": {"type": "integer", "minimum": 0, "maximum": 9999}},
        "required": ["a"],
        "additionalProperties": False,
    }
    settings = [{"json_schema": schema, "max_tokens": 40}, {"repetition_penalty": 1.3}, {"frequency_penalty": 1.0}]
    settings += [{"logit_bias": {third: -100}}, {"temperature": 0.8, "top_p": 0.9, "seed": 7}]
    settings += [{"min_tokens": count, "logit_bias": {eos: 100}} for count in range(1, 10)]
    params = [dataclasses.replace(PARAMS, **fields) for fields in settings]
    results = speculative(SMALL, SMALL, 4, shape).generate([prompt] * len(params), params)
    assert list(map(outcome, results)) == solo(small, [prompt] * len(params), params)
    assert isinstance(json.loads(results[0].outputs[0].text)["a"], int)
    assert [len(result.outputs[0].token_ids) for result in results[5:]] == list(range(2, 11))
    assert all(result.metrics.accepted > 7 for result in results[1:5])


def test_drafts_do_not_spend_a_grammars_budget(small):
    """Its matcher fails a few tokens after the stop string, which drafts reach and the answer does not."""
    prompt = "The capital of France is Paris. The capital of Italy is "
    params = SamplingParams(max_tokens=24, regex=r"(\w{1,12} ?){1,50}", stop="ment")
    [result] = speculative(SMALL, SMALL, 3).generate(prompt, params)
    assert outcome(result) == outcome(small.generate(prompt, params)[0])
    assert result.outputs[0].text == "21st arrondisse"
    assert result.metrics.accepted > 0


def test_a_drafter_of_another_family_is_refused():
    with pytest.raises(ValueError, match="another tokenizer"):
        speculative(SMALL, GPT2)


def test_the_readme_example(capsys):
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    exec(example.replace("1.7B", "360M"), {})
    assert "blue" in capsys.readouterr().out
