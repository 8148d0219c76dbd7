"""`thinking_token_budget` closes the reasoning at its limit, with the same tokens under any drafts."""

import itertools
import json
import math

import pytest

from autodeploy import LLM, SamplingParams
from autodeploy.core.step import Tree
from autodeploy.core.tree import MAX_DEPTH
from tests.chat.scripted import QUESTION, call, scripted, tool
from tests.chat.templates import template, tokenizer_for
from tests.models import assert_all_pages_free, engine_of, outcome, save_tiny_for, speculative
from tests.runtime.ahead import run_ahead

TOKENIZER = tokenizer_for("tagged")  # Its template opens the reasoning.
A, B, CLOSER = TOKENIZER.convert_tokens_to_ids(["a", "b", "</ponder>"])
[NEWLINE] = TOKENIZER.encode("\n", add_special_tokens=False)
THINKS_FOR_EVER = {CLOSER: -50, TOKENIZER.eos_token_id: -50}
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
FORMS = {
    "free": ({}, {}),
    "schema": ({"json_schema": CITY | {"additionalProperties": False}}, {}),
    "call": ({}, {"tools": [tool("weather", CITY)], "tool_choice": "required", "parallel_tool_calls": False}),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_for(TOKENIZER, tmp_path_factory.mktemp("thinker"))


@pytest.fixture(scope="module")
def thinker(model):
    with LLM(model) as llm:
        yield llm


def bounded(budget, **more):
    fields = {"max_tokens": budget + 20, "logit_bias": THINKS_FOR_EVER, "logprobs": 1}
    return SamplingParams(thinking_token_budget=budget, **fields | more)


def alone(llm, params, **options):
    return [outcome(llm.chat(QUESTION, each, **options)[0]) for each in params]


def closes_between_accepted_drafts(result):
    paths = ([entry.tokens[node] for node in entry.accepted] for entry in result.trace)
    return any(CLOSER in path[1:-1] for path in paths)


@pytest.mark.parametrize("budget", [0, 1, 7, 100])
def test_the_reasoning_is_the_unbounded_one_up_to_the_limit(thinker, budget):
    free = bounded(-1, max_tokens=budget + 1, seed=1, temperature=1, n=2)
    wholes, cuts = (
        thinker.chat(QUESTION, params)[0].outputs for params in (free, bounded(budget, seed=1, temperature=1, n=2))
    )
    for whole, cut in zip(wholes, cuts, strict=True):
        assert CLOSER not in whole.token_ids
        assert cut.token_ids[: budget + 1] == [*whole.token_ids[: max(budget - 1, 0)], NEWLINE, CLOSER][-budget - 1 :]
        assert cut.content


def test_it_outranks_a_bias_and_the_closer_may_be_a_stop_token(thinker):
    params = bounded(
        3,
        logit_bias={CLOSER: -math.inf, NEWLINE: -math.inf, A: 50},
        stop_token_ids=[CLOSER],
        temperature=0.5,
        top_p=0.9,
    )
    [output] = thinker.chat(QUESTION, params)[0].outputs
    assert (output.token_ids, output.stop_reason) == ([A, A, NEWLINE, CLOSER], CLOSER)


def test_no_line_break_is_forced_that_would_end_the_answer(thinker):
    [output] = thinker.chat(QUESTION, bounded(2, max_tokens=4, logit_bias={A: 50}, stop_token_ids=[NEWLINE]))[0].outputs
    assert output.token_ids == [A, A, CLOSER, A]


@pytest.mark.parametrize("form", ["schema", "call"])
def test_a_grammar_follows_even_if_the_limit_falls_within_a_character(thinker, form):
    fields, options = FORMS[form]
    lead, tail = TOKENIZER.encode("é", add_special_tokens=False)
    [output] = thinker.chat(QUESTION, bounded(4, max_tokens=200, logit_bias={lead: 50, tail: 50}, **fields), **options)[
        0
    ].outputs
    assert (output.token_ids[:5], output.finish_reason) == ([lead, tail, lead, NEWLINE, CLOSER], "stop")
    assert json.loads(output.tool_calls[0].arguments if options else output.content)["city"] in ("Oslo", "Lima")


@pytest.fixture(scope="module")
def with_trees(model):
    """Each node's four best tokens are drafted. The drafter knows nothing of the limit."""
    paths = [list(path) for depth in (1, 2, 3) for path in itertools.product(range(4), repeat=depth)]
    with speculative(model, model, 3, {"eagle_choices": paths}, max_batch_size=4) as llm:
        yield llm


@pytest.mark.parametrize("runs_ahead", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_drafts_are_accepted_across_the_limit(thinker, with_trees, monkeypatch, form, runs_ahead):
    fields, options = FORMS[form]
    engine = engine_of(with_trees)
    monkeypatch.setattr(engine, "runner", engine.runner)
    runner = run_ahead(with_trees, monkeypatch) if runs_ahead else None
    [follower] = TOKENIZER.encode({"free": "b", "schema": "{", "call": "<call>"}[form], add_special_tokens=False)
    bias = {A: 100, NEWLINE: 70, CLOSER: 70, follower: 100 if form == "free" else 70}
    budgets = [4, 5, 6, 7, 70, 71]
    params = [
        bounded(budget, max_tokens=budget + 12, logit_bias=bias, temperature=1, seed=budget, trace=True, **fields)
        for budget in budgets
    ]
    results = with_trees.chat([QUESTION] * len(params), params, **options)
    assert list(map(outcome, results)) == alone(thinker, params, **options)
    assert [result.outputs[0].token_ids.index(CLOSER) for result in results] == budgets
    assert any(map(closes_between_accepted_drafts, results))
    assert runner is None or runner.num_overlapped > 10
    assert_all_pages_free(with_trees)


def test_the_longest_chains_cannot_outrun_the_masks(model, thinker, monkeypatch):
    llm = speculative(model, model, MAX_DEPTH)
    runner = run_ahead(llm, monkeypatch)
    budgets = [65, 66, 67, 68, 99, 100, 101, 132, 133]
    params = [bounded(budget, max_tokens=budget + 40) for budget in budgets]
    results = llm.chat([QUESTION] * len(params), params)
    assert list(map(outcome, results)) == alone(thinker, params)
    assert [result.outputs[0].token_ids.index(CLOSER) for result in results] == budgets
    assert all(result.metrics.accepted_per_position[MAX_DEPTH - 1] for result in results)
    assert runner.num_overlapped == runner.num_steps - 1


def test_only_steps_near_the_limit_have_masks(thinker, monkeypatch):
    runner, has_masks = engine_of(thinker).runner, []
    execute = runner.execute
    monkeypatch.setattr(runner, "execute", lambda inputs: has_masks.append(len(inputs.masks) > 0) or execute(inputs))
    thinker.chat(QUESTION, bounded(100, max_tokens=110))
    assert has_masks == [False] * 34 + [True] * 67 + [False] * 9


@pytest.mark.parametrize(
    ("name", "budget"), [("tagged", None), ("tagged", -1), ("generic", 5)], ids=["unset", "unlimited", "no reasoning"]
)
def test_a_request_with_nothing_to_bound_takes_no_python_in_a_step(name, budget):
    sequence, _ = scripted(name).started(scripted(name).prompt(), thinking_token_budget=budget)
    sequence.start()
    assert (sequence.constraint, sequence.row.is_watched, sequence.row.has_grammar) == (None, False, False)


def forced_after(model, text, budget, **options):
    """What the masks leave no choice about, after the model has written this."""
    constraint = model.started(model.prompt(**options), thinking_token_budget=budget)[0].constraint
    for token in model.ids(text) if isinstance(text, str) else text:
        constraint.take(token)
    forced = []
    while (mask := int.from_bytes(constraint.masks(Tree.root(0))[0].tobytes(), "little")).bit_count() == 1:
        forced.append(mask.bit_length() - 1)
        constraint.take(forced[-1])
    return model.tokenizer.decode(forced)


ANALYSIS, ANALYSED = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("name", "markers", "text", "budget", "forced"),
    [
        ("json", "tokens", "<ponder>ab", 3, "\n</ponder>"),
        ("json", "tokens", "\n<ponder>ab", 3, "\n</ponder>"),
        ("json", "tokens", "<ponder>a", 3, ""),
        ("json", "tokens", "<ponder>", 0, "</ponder>"),
        ("json", "tokens", "", 0, ""),
        ("json", "tokens", "<ponder>a</ponder>bc", 3, ""),
        ("json", "tokens", "b<ponder>abc", 3, ""),
        ("json", "text", "<ponder>ab", 3, "\n</ponder>"),
        ("json", "text", "<ponder>a</p", 4, "onder>"),
        ("json", "text", "<ponder>a</ponder>bcd", 12, ""),
        ("tagged", "tokens", "a<call>", 3, "\n</ponder>"),
        ("harmony", "tokens", f"{ANALYSIS}abc", 3, ANALYSED),
        ("harmony", "tokens", f"{ANALYSIS}ab{ANALYSED}{ANALYSIS}c", 3, ANALYSED),
        ("harmony", "tokens", f"{ANALYSIS}ab{ANALYSED}<|channel|>final<|message|>c", 3, ""),
    ],
)
def test_what_counts_as_reasoning(name, markers, text, budget, forced):
    assert forced_after(scripted(name, markers), text, budget) == forced


def test_a_closer_that_is_only_spelled_out_does_not_end_the_count():
    model = scripted("tagged")
    assert forced_after(model, model.spelled("</ponder>"), 10) == "\n</ponder>"


@pytest.mark.parametrize(("name", "markers"), [("json", "text"), ("harmony", "tokens")])
def test_a_closer_of_several_tokens_leads_into_a_forced_call(name, markers):
    model = scripted(name, markers)
    prompt, syntax = model.prompt(tool_choice="required"), model.form.syntax
    opener, closer = syntax.reasoning
    answers = [f"{opener}{thought}{closer}{syntax.calls.write([call('edit_none')])}" for thought in ("ab\n", "abc\n")]
    allowed = [model.allows(prompt, text, thinking_token_budget=3) for text in (*answers, f"{opener}ab\n{closer}a")]
    assert allowed == [True, False, False]


@pytest.mark.parametrize(
    ("opening", "forced"),
    [
        ("{{ '<think>\n\n</think>\n' if enable_thinking is false else '<think>' }}", "\n</think>"),
        ("{{ '<think></think>\n' if enable_thinking is false else '<think>' }}", ""),
        ("{# </think> #}{{ '<think>\n' }}", "\n</think>"),
        ("{# </think> #}<think>", ""),
    ],
)
def test_the_line_break_is_learnt_from_a_template_that_shows_no_reasoning(opening, forced):
    assert forced_after(scripted("generic"), "a", 2, chat_template=template(opening=opening)) == forced


def test_a_continued_reasoning_counts_from_the_first_new_token():
    model = scripted("json")
    messages = [*QUESTION, {"role": "assistant", "content": "<ponder>So far"}]
    options = {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}
    assert [forced_after(model, text, 3, **options) for text in ("a", "ab")] == ["", "\n</ponder>"]


def test_bad_budgets_are_refused(thinker):
    for budget in (-2, 1.5, True, "8"):
        with pytest.raises(ValueError, match="thinking_token_budget must be an integer"):
            SamplingParams(thinking_token_budget=budget)
    with pytest.raises(ValueError, match="thinking_token_budget needs a chat"):
        thinker.generate("<ponder>", SamplingParams(thinking_token_budget=4))
