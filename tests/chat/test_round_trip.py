"""What a template writes for a turn is parsed back into that turn, however its tokens are split into steps."""

import itertools

import pytest

from tests.chat.scripted import QUESTION, TOOLS, call, calls_of, parsed, scripted
from tests.chat.templates import ALL, OWN

TYPED = call("edit", path="7", count=7, share=0.5, force=False, mode="add all", limit=None)
NESTED = call("edit", path="é", place={"line": 3, "note": None}, places=[{"line": 1, "note": 'a "b", c: {d}'}, {}])
INDENTED = call("edit", text="    if a < b:\n\t\treturn '\\n'\n\n", path="")
EMPTY = call("edit_none")
TURNS = {"typed": [TYPED], "nested": [NESTED], "indented": [INDENTED], "empty": [EMPTY]}
TURNS["parallel"] = [EMPTY, call("edit", path="a"), call("edit", path="b")]
ENDS = (
    "<|done|>",
    "<|im_end|>\n",
    "<|end_of_text|>\n",
    "</s>",
    "<turn|>\n",
    "<|return|>",
    "<\uff5cend▁of▁sentence\uff5c>",
)


def message(functions=(), content="", **more):
    calls = [{"id": f"call0000{at}", "type": "function", "function": function} for at, function in enumerate(functions)]
    return {"role": "assistant", "content": content, **({"tool_calls": calls} if calls else {}), **more}


def written(model, prompt, turn, **options):
    """The template's own text for a turn, from where the prompt leaves off."""
    whole = model.prompt([*QUESTION, turn], add_generation_prompt=False, **options).text
    pairs = zip(prompt.token_ids, model.ids(whole), strict=False)
    shared = model.tokenizer.decode([token for token, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)])
    text = whole.removeprefix(shared)
    return next((text.removesuffix(end) for end in ENDS if text.endswith(end)), text)


def assert_every_split_gives(model, prompt, text, expected, stride=1):
    ids = [*model.ids(text), model.end]
    splits = [[ids[:at], ids[at:]] for at in range(0, len(ids), stride)] + [[[token] for token in ids]]
    for steps in splits:
        outputs = model.outputs(prompt, steps)
        assert parsed(outputs[-1]) == expected, text
        for before, after in itertools.pairwise(outputs):  # What has been streamed is never taken back.
            assert after.content.startswith(before.content)
            assert (after.reasoning_content or "").startswith(before.reasoning_content or "")
            assert after.tool_calls[: len(before.tool_calls)] == before.tool_calls


@pytest.mark.parametrize("kind", TURNS)
@pytest.mark.parametrize("name", ALL)
def test_calls(name, kind):
    model = scripted(name)
    functions = TURNS[kind][: 1 if name == "bare" else None]
    prompt = model.prompt(reasoning_effort="none")
    text = written(model, prompt, message(functions), reasoning_effort="none")
    assert_every_split_gives(model, prompt, text, (None, "", functions), 9 if name in OWN and kind != "indented" else 1)


@pytest.mark.parametrize("name", ALL)
def test_markers_that_are_ordinary_text(name):
    model = scripted(name, "text")
    functions = [TYPED, NESTED, INDENTED, EMPTY][: 1 if name == "bare" else None]
    prompt = model.prompt(reasoning_effort="none")
    ids = model.ids(model.form.syntax.calls.write(functions))
    assert parsed(model.outputs(prompt, [[token] for token in [*ids, model.end]])[-1]) == (None, "", functions)


@pytest.mark.parametrize("name", ALL)
def test_reasoning_and_content(name):
    model = scripted(name)
    prompt = model.prompt(reasoning_effort="high")
    assert bool(model.form.syntax.reasoning) == (
        name in ("json", "tagged", "harmony")
        or any(part in name for part in ("3-0", "3.", "GLM", "gemma", "oss", "Mini"))
    )
    thought = "Let me see.\n\n  So." if model.form.reasoning_key else None
    for turn, expected in [
        (message([EMPTY], reasoning_content=thought), (thought, "", [EMPTY])),
        (message([], "A <b>,\n  c.", reasoning=thought), (None if "gemma" in name else thought, "A <b>,\n  c.", [])),
    ]:
        assert_every_split_gives(model, prompt, written(model, prompt, turn, reasoning_effort="high"), expected)


@pytest.mark.parametrize("markers", ["tokens", "text"])
@pytest.mark.parametrize("name", ALL)
def test_a_forced_grammar_takes_good_calls_and_no_others(name, markers):
    model = scripted(name, markers)
    syntax = model.form.syntax.calls
    prompt = model.prompt(tool_choice="required", reasoning_effort="none")
    for functions in TURNS.values():
        functions = functions if syntax.is_parallel else functions[:1]
        in_order = [
            call(function["name"], **dict(sorted(function["arguments"].items(), key=_place))) for function in functions
        ]
        assert model.allows(prompt, syntax.write(in_order)), in_order
        assert calls_of(model.answer(prompt, syntax.write(in_order))) == functions
    for wrong in (
        *(call("edit"), call("other"), call("edit", path="a", count=-1), call("edit", path="a", force=2)),
        *(call("edit", path="a", mode="ad"), call("edit", path="a", extra=1), call("edit_none", path="a")),
        *(call("edit", path="a", place={"line": "x"}), call("edit", path="a", places=[{}] * 4)),
    ):
        assert not model.allows(prompt, syntax.write([wrong])), wrong
    assert not model.allows(prompt, "Hello")
    assert not model.allows(prompt, "")


def _place(argument):
    return list(TOOLS[0]["function"]["parameters"]["properties"]).index(argument[0])


@pytest.mark.parametrize("name", ALL)
def test_a_whole_agent_conversation_renders_with_all_its_text(name):
    model = scripted(name)
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "said0"}]},
        {"role": "system", "content": "said1"},
        {"role": "user", "content": "said2"},
        {"role": "user", "content": [{"type": "text", "text": "said3"}]},
        message([{"name": "edit", "arguments": f'{{"path": "said{at}"}}'} for at in (4, 5)], None),
        {"role": "tool", "tool_call_id": "call00001", "content": "said7"},
        {"role": "tool", "tool_call_id": "call00000", "content": [{"type": "text", "text": "said6"}]},
        {"role": "system", "content": "said8"},
        {"role": "user", "content": "said9"},
    ]
    text = model.prompt(messages).text
    assert [text.count(f"said{number}") for number in range(10)] == [1] * 10
    assert text.index("said6") < text.index("said7")
    assert "Edits a file" in text
    assert "None" not in text
