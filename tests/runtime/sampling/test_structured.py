import dataclasses
import json
import re
import shutil

import pytest

from autodeploy import LLM, SamplingParams
from tests.factories.drafters.heads.probe import SHAPES
from tests.models import outcome, random_prompts, save_noisy_copy, save_tiny, save_tokenizer, solo
from tests.oracle import install_oracle

PROMPTS = [[first, *rest] for first, rest in enumerate(random_prompts(4, 2, 12))]
SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "integer", "minimum": 0, "maximum": 999}, "b": {"enum": ["é", "no", None]}},
    "required": ["a", "b"],
    "additionalProperties": False,
    "x-guidance": {"whitespace_flexible": False},
}
PATTERN = r"(\([a-f]{1,3}\)|[0-9]{2}-){3,6}€"
CONSTRAINED = [
    SamplingParams(max_tokens=60, logprobs=1, json_schema=SCHEMA),
    SamplingParams(max_tokens=60, logprobs=1, json_schema=json.dumps(SCHEMA), temperature=1.0, seed=1),
    SamplingParams(max_tokens=60, logprobs=1, regex=PATTERN, repetition_penalty=1.5),
    SamplingParams(max_tokens=60, logprobs=1, regex=PATTERN, temperature=0.5, top_k=4, seed=2),
]


def assert_valid(results):
    assert {result.outputs[0].finish_reason for result in results} == {"stop"}
    for record in (json.loads(result.outputs[0].text) for result in results[:2]):
        assert (set(record), record["a"] in range(1000), record["b"] in ("é", "no", None)) == ({"a", "b"}, True, True)
    assert all(re.fullmatch(PATTERN, result.outputs[0].text) for result in results[2:])


@pytest.mark.parametrize("shape", SHAPES)
def test_output_is_valid_and_the_same_with_a_drafter(tiny, tiny_draft, plain, shape):
    results = LLM(tiny, speculative_config={"model": tiny_draft, **SHAPES[shape]}).generate(PROMPTS, CONSTRAINED)
    assert_valid(results)
    assert list(map(outcome, results)) == solo(plain, PROMPTS, CONSTRAINED)


def test_tokens_that_span_several_parts_of_a_grammar(tmp_path):
    """They bring different paths to states that a matcher's own cache takes for one."""
    merges = [
        ("[", "["),
        ("]", ","),
        ("]", "]"),
        (",", "["),
        ("],", "1"),
        ("1", ","),
        ("1,", "2"),
        (",", "1"),
        (",[", "1"),
    ]
    save_tokenizer(target := save_tiny(tmp_path / "target", vocab_size=256 + len(merges)), merges=merges)
    plain, integer = LLM(target), {"type": "integer"}
    schema = {"type": "array", "items": {"anyOf": [{"type": "array", "items": integer}, integer]}}
    bias = dict.fromkeys([*plain.tokenizer.convert_tokens_to_ids(list("[],12")), *range(256, 265)], 20)
    params = SamplingParams(n=600, json_schema=schema, temperature=1.5, seed=0, max_tokens=30, logit_bias=bias)
    drafting = {"model": save_noisy_copy(target, tmp_path / "draft", 0.15), **SHAPES["static"]}
    [expected], [result] = (llm.generate([1], params) for llm in (plain, LLM(target, speculative_config=drafting)))
    assert result.outputs == expected.outputs
    assert result.metrics.accepted > 600


def test_each_node_has_the_mask_of_its_own_path(tiny, plain):
    """Every level offers both ways to go on, which allow different tokens next, and one that is not allowed."""
    expected, llm = (
        plain.generate(PROMPTS, CONSTRAINED),
        LLM(tiny, speculative_config={"model": tiny, "max_draft_len": 3}),
    )
    decoys = plain.tokenizer.encode("(7~")

    def grow(future):
        nodes, parent = [], 0
        for token in future[:3]:
            nodes += [(decoy, parent) for decoy in decoys if decoy != token] + [(token, parent)]
            parent = len(nodes)
        return nodes

    install_oracle(llm, [r.prompt_token_ids + r.outputs[0].token_ids for r in expected], grow)
    results = llm.generate(PROMPTS, [dataclasses.replace(params, trace=True) for params in CONSTRAINED])
    assert list(map(outcome, results)) == list(map(outcome, expected))
    assert all(result.metrics.steps <= 2 + len(result.outputs[0].token_ids) // 4 for result in results)
    verified = {token for result in results for entry in result.trace for token in entry.tokens}
    assert verified & set(decoys) == set(decoys[:2])


@pytest.mark.parametrize(
    "rule", [{"asd_budget": 50.0, "asd_local_ratio": 50.0}, {"ratio_test": True}, {"threshold_single": 0}]
)
def test_no_rule_accepts_what_the_grammar_forbids(tiny, tiny_draft, rule):
    temperature = 0 if "asd_budget" in rule else 1
    params = [dataclasses.replace(params, temperature=temperature, seed=0, **rule) for params in CONSTRAINED]
    assert_valid(LLM(tiny, speculative_config={"model": tiny_draft, "max_draft_len": 3}).generate(PROMPTS, params))


def test_the_end_of_sequence_comes_only_after_a_whole_match(tiny, tmp_path):
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 200}')
    llm, eager = LLM(tmp_path), {"regex": "[a-z]{3,}", "logit_bias": {200: 100}, "max_tokens": 9}
    params = [SamplingParams(**eager, **more) for more in ({}, {"min_tokens": 5}, {"ignore_eos": True})]
    outputs = [result.outputs[0] for result in llm.generate([[1]] * 3, params)]
    assert [(len(out.text), out.finish_reason) for out in outputs] == [(3, "stop"), (5, "stop"), (9, "length")]


def test_samples_have_their_own_matchers(plain):
    [result] = plain.generate([1], SamplingParams(n=5, temperature=1.0, seed=0, regex=PATTERN))
    assert len({out.text for out in result.outputs if re.fullmatch(PATTERN, out.text)}) == 5


def test_a_grammar_that_cannot_be_met_is_refused(tiny, plain):
    with pytest.raises(ValueError, match="regex"):
        plain.generate([1], SamplingParams(regex=r"[^\s\S]"))
    with pytest.raises(ValueError, match="need a tokenizer"):
        LLM(tiny, skip_tokenizer_init=True).generate([1], CONSTRAINED[0])
