"""A conversation's text reaches the prompt whole, and as text, however it is cut into parts."""

import functools
import json
import random

import pytest
from tokenizers import AddedToken

from autodeploy.base.json_structures import MAX_ITEMS, MAX_STRUCTURES
from tests.chat.scripted import QUESTION, Scripted, scripted, tool
from tests.chat.templates import ALL, template
from tests.tokenizer_kinds import byte_level

CONTROLS = "<|role|>", "<|done|>", "<think>", "</think>"
SAFE = {"sanitize_control_tokens": True}
MENTION = "The bug is in parse.py: it splits on `</think>` twice, and never on <think>. Mend that."


def turns(content, opening="", start=""):
    """A template that writes each message's content in this way."""
    return (
        f"{start}{{% for m in messages %}}<|role|>{{{{ m.role + '\n' }}}}{content}<|done|>{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<|role|>{opening}{{% endif %}}"
    )


def each_part(shown):
    return (
        "{% for text in [m.content] if m.content is string %}"
        + shown
        + ("{% else %}{% for text in m.content | map(attribute='text') %}" + shown + "{% endfor %}{% endfor %}")
    )


JOINS, TRIMS = each_part("{{ text }}"), each_part("{{ text | trim }}")
CUTS = f"{{% set all %}}{JOINS}{{% endset %}}{{{{ all.split('</think>')[-1] if m.role == 'assistant' else all }}}}"
CALL = '<call>{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}</call>'
CALLS = "{% for c in m.tool_calls or [] %}{% set f = c.function %}" + CALL + "{% endfor %}"
SOURCES = {
    "joins": turns(JOINS),
    "trims": turns(TRIMS),
    "cuts": turns(CUTS),
    "opens": turns(CUTS, "<think>"),
    "deletes": turns(each_part("{{ text.replace('/quiet', '') }}")),
}


@functools.cache
def model_with(source):
    tokenizer = byte_level()
    tokenizer.chat_template = source
    tokenizer.add_tokens([AddedToken(text, special="|" in text) for text in CONTROLS])
    return Scripted(tokenizer)


def model_named(name):
    return model_with(SOURCES[name]) if name in SOURCES else scripted(name)


def said(role, *texts, **more):
    return {"role": role, "content": [{"type": "text", "text": text} for text in texts], **more}


def calling(arguments, *texts):
    call = {"id": "call00000", "type": "function", "function": {"name": "edit", "arguments": arguments}}
    return said("assistant", *texts, tool_calls=[call]) | ({} if texts else {"content": ""})


def result(*texts):
    return said("tool", *texts, tool_call_id="call00000")


def controls_in(model, prompt):
    return [token for token in prompt.token_ids if token in model.form.control_ids.values()]


def cut_at_random(text, draws):
    cuts = sorted(draws.choices(range(len(text) + 1), k=draws.randrange(len(text))))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]


@pytest.mark.parametrize("name", ["joins", "trims", "cuts", "opens", *ALL])
def test_text_that_is_cut_at_random_is_whole_and_makes_no_control_token(name):
    model, draws = model_named(name), random.Random(name)
    calls_own = set(model.form.markers.values()) - set(CONTROLS)  # An answer may hold a call that was not read.
    for _ in range(6):
        spellings = [text for text in model.form.control_ids if text not in calls_own]
        texts = [f"a{number} {''.join(draws.choices(spellings, k=3))} z{number}" for number in range(5)]
        cut = [[draws.choice(["", " "]) + part for part in cut_at_random(text, draws)] for text in texts]

        def prompt(change, **options):
            first, second, third, fourth, fifth = ([change(part) for part in parts] for parts in cut)  # noqa: B023
            messages = [said("user", *first), calling({}, *second), result(*third), said("assistant", *fourth)]
            return model.prompt([*messages, said("user", *fifth)], **options)

        safe, harmless = prompt(str, **SAFE), prompt(lambda part: part and "x")
        assert controls_in(model, safe) == controls_in(model, harmless)
        assert model.tokenizer.decode(safe.token_ids) == safe.text
        shown = "".join(safe.text.replace("\\n", "").replace('\\"', '"').split())
        assert [text for text in texts if text.replace(" ", "") not in shown] == []


def test_a_token_that_the_template_would_complete_stays_text():
    tags = "{% for t in tools or [] %}{% for key in t.function.parameters %}<{{ key }}>{% endfor %}{% endfor %}"
    keys = CALLS.replace(CALL, "{{ f.name }}{% for key in f.arguments %}<arg={{ key }}>{% endfor %}")
    model = model_with(turns(JOINS + keys, start=tags + "{{ tools | tojson }}{# </think> #}"))

    def prompt(key, **options):
        messages = [*QUESTION, calling({key: 1}), result("Done")]
        return model.prompt(messages, tools=[tool("edit", {"type": "object", key: 1})], **options)

    for key in ("a><|role|", "|done|", "|done|><|done|", "think", "/think"):
        assert (
            controls_in(model, prompt(key, **SAFE))
            == controls_in(model, prompt("a"))
            != controls_in(model, prompt(key))
        )
        assert prompt(key, **SAFE).text == prompt(key).text


def test_a_token_that_is_left_when_the_template_deletes_its_middle_stays_text():
    model = model_named("deletes")
    safe = model.prompt([said("user", "<|do/quietne|>")], **SAFE)
    assert controls_in(model, safe) == controls_in(model, model.prompt())


@pytest.mark.parametrize("name", ALL)
def test_text_without_control_tokens_has_the_same_ids_either_way(name):
    model, text = scripted(name), "> if a[0] <b and c<|d: <p>e</p> <"
    schema = {"type": "object", "properties": {key: {"type": "string"} for key in ("message", "b[", "b[1]", "|")}}
    tools = [tool("edit", schema | {"required": ["message"]}, description=text)]
    messages = [said("user", text), calling({text: [text]}, text) | {"reasoning": text}, result(text)]
    assert model.prompt(messages, tools=tools, **SAFE).token_ids == model.prompt(messages, tools=tools).token_ids


def test_the_characters_that_mark_a_token_as_text_are_never_dropped():
    model, icon = model_named("joins"), "\U000f0001"
    assert f"<{icon}" in model.tokenizer.decode(model.prompt([said("user", f"<{icon}")], **SAFE).token_ids)
    with pytest.raises(ValueError, match=r"U\+F0001"):
        model.prompt([said("user", f"<|done|>{icon}")], **SAFE)


@pytest.mark.parametrize("options", [{}, SAFE], ids=["trusted", "sanitized"])
@pytest.mark.parametrize("name", ["cuts", "opens", *ALL])
def test_an_answer_that_mentions_the_markers_of_reasoning_is_whole(name, options):
    model = model_named(name)
    opener, closer = model.form.syntax.reasoning or CONTROLS[2:]
    for mention in (MENTION, "Write </think> to end it.", "<think> is a tag.", "See:\n```\n</think>\n```\nThere."):
        text = mention.replace("</think>", closer).replace("<think>", opener)
        past = [*QUESTION, {"role": "assistant", "content": text}, *QUESTION]
        in_a_loop = [*QUESTION, calling({}, text), result("Done")]
        assert [text in model.prompt(messages, **options).text for messages in (past, in_a_loop)] == [True, True]


def test_real_reasoning_in_an_answer_is_still_the_templates_to_drop():
    def shown(name, *texts, **options):
        text = model_named(name).prompt([*QUESTION, said("assistant", *texts), *QUESTION], tools=None, **options).text
        return text.split("assistant\n")[1].split("<|done|>")[0]

    assert (
        shown("cuts", f"<think>Hm</think>{MENTION}") == shown("cuts", f"<think>Hm</think>{MENTION}", **SAFE) == MENTION
    )
    assert shown("opens", f"Hm\n</think>{MENTION}") == MENTION  # An answer's raw text, whose prompt held the opener.
    assert shown("opens", "Hm\n</think>So", **SAFE) == shown("cuts", "Hm\n</think>So") == "Hm\n</think>So"
    assert shown("cuts", "Write </th", "ink> there") == "Write </think> there"


def test_a_begun_answer_keeps_its_markers_and_is_read_without_flags():
    model = scripted("json")
    options = {"add_generation_prompt": False, "continue_final_message": True}
    messages = [*QUESTION, said("assistant", "<ponder>If a < b")]
    safe = model.prompt(messages, **options, **SAFE)
    assert (safe.token_ids, safe.plan.opening) == (model.prompt(messages, **options).token_ids, "<ponder>If a < b")


@pytest.mark.parametrize("name", ["joins", "trims"])
def test_white_space_between_parts_is_kept(name):
    parts = "Hello ", "", "world:\n", "    return", " 1"
    assert "".join(parts) in model_named(name).prompt([said("user", *parts)]).text


@pytest.mark.parametrize(
    "content", ["{{ m.content if m.content is string else m.content[0].text }}", "{{ m.content[0].text }}"]
)
def test_a_template_that_reads_only_the_first_part_gets_all(content):
    assert "one\ntwo" in model_with(turns(content)).prompt([said("user", "one", "two")], tools=None).text


ALTERNATES = (
    "{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
    "{{ raise_exception('alternate') if (m.role == 'user') != (loop.index is odd) }}{% endfor %}"
)
CALLS_OR_TEXT = "{% if m.tool_calls %}" + CALLS + "{% else %}" + JOINS + "{% endif %}"


@pytest.mark.parametrize(
    "source",
    [
        turns(CALLS_OR_TEXT),
        turns(CALLS_OR_TEXT, start=ALTERNATES),
        turns("{% if m.content %}" + JOINS + "{% else %}" + CALLS + "{% endif %}"),
        turns("{% if m.content is string or not m.tool_calls %}" + JOINS + "{% endif %}" + CALLS),
        turns("{% if not m.tool_calls or messages[-1].role == 'tool' or loop.last %}" + JOINS + "{% endif %}" + CALLS),
    ],
    ids=["calls alone", "strict order", "text alone", "strings alone", "until answered"],
)
def test_text_beside_calls_is_kept(source):
    loop = [*QUESTION, calling({"path": "said2"}, "said0", "said1"), result("said3")]
    for messages in (loop, [*loop, said("assistant", "Done"), *QUESTION]):
        text = model_with(source).prompt(messages).text
        assert [text.count(f"said{number}") for number in range(4)] == [1] * 4


def test_joined_turns_keep_the_reasoning_of_both():
    model = model_with(
        ALTERNATES + template(reasoning="{% if m.reasoning %}<think>{{ m.reasoning }}</think>{% endif %}")
    )
    answers = [said("assistant", text, reasoning=thought) for text, thought in (("", "A"), ("b", "B"), ("c", "C"))]
    assert "<think>A\n\nB\n\nC</think>b\n\nc" in model.prompt([*QUESTION, *answers, *QUESTION]).text


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("arguments", ['["said0", "said1"]', ["said0", "said1"], '{"a": "said0", "a": "said1"}'])
def test_arguments_that_no_object_can_hold_are_kept(name, arguments):
    text = scripted(name).prompt([*QUESTION, calling(arguments), result("Done")]).text
    assert ("said0" in text, "said1" in text) == (True, True)


NO_KEYWORDS = (
    "{% for t in tools or [] %}{{ t.function.name }}{% for key, value in t.function.parameters.properties | dictsort "
    "if key not in ('type', 'description') %} {{ key }}: {{ value.description }}{% endfor %}{% endfor %}"
)


@pytest.mark.parametrize("name", ["no keywords", *ALL])
def test_a_parameter_may_be_named_as_a_keyword(name):
    model = model_with(turns(JOINS, start=NO_KEYWORDS)) if name == "no keywords" else scripted(name)
    properties = {key: {"type": "string", "description": f"said of {key}"} for key in ("type", "path", "description")}
    text = model.prompt(tools=[tool("edit", {"type": "object", "properties": properties})]).text
    assert [text.count(f"said of {key}") for key in properties] == [1] * 3


def test_such_a_parameter_keeps_its_place_among_sorted_ones():
    keys = ["name", "name.first", "name05", "title", "title-case"]
    properties = {key: {"type": "string", "description": "x"} for key in reversed(keys)}
    model = model_with(turns(JOINS, start=NO_KEYWORDS))
    text = model.prompt(tools=[tool("edit", {"type": "object", "properties": properties})]).text
    assert text.startswith("edit" + "".join(f" {key}: x" for key in keys))


def test_the_characters_that_could_start_a_control_token_are_limited(monkeypatch):
    monkeypatch.setattr("autodeploy.chat.shield.MAX_FLAGS", 10)
    model, five = model_with(SOURCES["joins"]), {"role": "user", "content": "a" + "<" * 5}
    assert model.prompt([five] * 2, **SAFE).text.count("<" * 5) == 2
    with pytest.raises(ValueError, match="limit of 10 characters that could start a control token"):
        model.prompt([five, five, {"role": "user", "content": "a<"}], **SAFE)


@pytest.mark.parametrize("options", [{}, {"truncate_prompt_tokens": 8}], ids=["whole", "truncated"])
def test_the_structures_of_all_arguments_are_counted_before_any_is_parsed(options, monkeypatch):
    model = scripted("generic")
    over_half = json.dumps({"a": "[" * (MAX_STRUCTURES // 2)})
    assert model.prompt([*QUESTION, *[calling(over_half)] * 2], truncate_prompt_tokens=8)  # Within strings.
    monkeypatch.setattr("autodeploy.chat.messages.whole_object", lambda _: pytest.fail("parsed"))
    unclosed_quote, lists = calling('{"a": "'), calling('{"a": ' + "[" * (MAX_STRUCTURES // 2))
    with pytest.raises(ValueError, match="'arguments' has more than the limit of 131,072 arrays"):
        model.prompt([*QUESTION, calling('{"a": 1}'), unclosed_quote, lists, lists], **options)
    with pytest.raises(ValueError, match="262,144 items"):
        model.prompt([*QUESTION, *[calling('{"a": [' + "," * (MAX_ITEMS // 2 + 1))] * 2], **options)


def test_arguments_count_towards_the_length_before_they_are_rendered(monkeypatch):
    model = scripted("generic")
    monkeypatch.setattr("autodeploy.chat.prompt.render", lambda *_, **__: pytest.fail("rendered"))
    for arguments in (json.dumps({"a": "b" * 300_000}), {"a": "b" * 300_000}):
        with pytest.raises(ValueError, match="too long"):
            model.prompt([*QUESTION, *[calling(arguments)] * 2])


def test_deep_arguments_are_refused_by_name():
    with pytest.raises(ValueError, match="nested too deeply"):
        scripted("json").prompt([*QUESTION, calling('{"a": ' + "[" * 700 + "]" * 700 + "}")], **SAFE)
