"""Each character and field of a prompt file is used, or else named."""

import contextlib
import csv
import json
import sys

import pytest

from autodeploy import SamplingParams
from autodeploy.cli.main import main
from autodeploy.text.prompt_rows import PromptRow, row_of, warn_of_unused
from autodeploy.text.record_files import read_records
from tests.chat.scripted import TOOLS, scripted
from tests.scale.ray_processes import ray_environment, ray_timeout, run_with_ray

USER, ANSWER = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}
ODD_TEXTS = [
    "  indented",
    "spaces after  ",
    "\tof tabs\t",
    "a\u2028b\u2029",
    "\x0cpage\x0c",
    "\x85\x1c\x1f\xa0x\x0b\xa0",
]
ROWS = [
    {"id": "q1", "system": "Be", "prompt": "Hi", "max_tokens": 2.0, "answer": "unread"},
    {"custom_id": 7, "messages": [USER, ANSWER, USER], "temperature": 0.9, "sampling_params": {"seed": 3}},
    {"messages": [USER, ANSWER], "continue_final_message": True, "max_tokens": None},
]


def saved(folder, rows):
    (file := folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def rows_in(file):
    return list(map(row_of, read_records(file)))


@pytest.fixture
def run(capsys, monkeypatch, plain, tmp_path):
    """Runs a command on some rows, with an engine that is already there."""
    monkeypatch.setattr("autodeploy.cli.options.leading_llm", lambda *_: contextlib.nullcontext(plain))

    def command(name, rows, *flags):
        code = main([name, "model", "--prompts", str(saved(tmp_path, rows)), "--max-tokens", "6", *flags])
        return code, *capsys.readouterr()

    return command


def assert_answers_the_rows(out, llm):
    prompts = "[system]Be[user]Hi>", "[user]Hi[assistant]Yo[user]Hi>", "[user]Hi[assistant]Yo"
    settings = {"max_tokens": 2}, {"max_tokens": 6, "temperature": 0.9, "seed": 3}, {"max_tokens": 6}
    expected = llm.generate(prompts, [SamplingParams(**fields) for fields in settings])
    lines = list(map(json.loads, out.splitlines()))
    assert [line["token_ids"] for line in lines] == [result.outputs[0].token_ids for result in expected]
    assert [line["content"] for line in lines] == [result.outputs[0].text for result in expected]
    assert (lines[0]["id"], lines[0]["prompt"]) == ("q1", "Hi")
    assert (lines[1]["custom_id"], lines[1]["messages"]) == (7, ROWS[1]["messages"])


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.csv", 'id,prompt\n1, "a, b"\n\xa0,\u3000\n2, c\n'), ("a.txt", "a, b\n\u3000\n\xa0\nc\n")],
)
def test_a_file_that_was_typed_by_hand(tmp_path, name, text):
    (tmp_path / name).write_text(text, "utf-8")
    assert [row.prompt for row in rows_in(tmp_path / name)] == ["a, b", "c"]


def test_a_rows_fields_apply_and_its_id_comes_back(run, plain):
    code, out, err = run("generate", ROWS)
    assert code == 0
    assert_answers_the_rows(out, plain)
    assert "line 1: a row's own max_tokens replaces the command's 6" in err
    assert "line 1: 'answer' is not used" in err
    assert "temperature" not in err


@ray_timeout
@pytest.mark.distributed
@pytest.mark.thorough
def test_replicas_answer_rows_alike(tiny, plain, tmp_path):
    command = [sys.executable, "-m", "autodeploy", "generate", str(tiny), "--prompts", str(saved(tmp_path, ROWS))]
    with ray_environment(tmp_path) as environment:
        out = run_with_ray([*command, "--max-tokens=6", "--replicas=1", "--threads=1"], env=environment)
    assert_answers_the_rows(out, plain)


def test_flags_apply_to_what_a_row_leaves_out(run, plain):
    rows = [{"prompt": "a"}, {"prompt": "a", "seed": 2, "top_k": 3}]
    flags = "--raw", "--temperature", "1", "--seed", "1", "--sampling-params", '{"top_k": 50}'
    _, out, err = run("generate", rows, *flags)
    params = [SamplingParams(max_tokens=6, temperature=1, seed=seed, top_k=top_k) for seed, top_k in ((1, 50), (2, 3))]
    expected = [result.outputs[0].token_ids for result in plain.generate(["a", "a"], params)]
    assert [json.loads(line)["token_ids"] for line in out.splitlines()] == expected
    assert ("own seed replaces the command's 1" in err, "own top_k replaces the command's 50" in err) == (True, True)


@pytest.mark.parametrize(
    ("row", "flags", "message"),
    [
        ({"prompt": "a", "system": "b"}, ["--raw"], "a row with system needs the chat template, and --raw"),
        ({"messages": [USER]}, ["--raw"], "a row with messages needs the chat template"),
        ({"messages": [USER, ANSWER]}, [], "the conversation ends with an answer"),
        ({"prompt": "a", "system": ["b"]}, [], "system must be a string"),
        ({"prompt": "a", "max_tokens": "2"}, [], "max_tokens must be an integer"),
        ({"prompt": "a", "n": 2}, [], "the command gives one answer"),
        ({"prompt": "a", "regex": "a"}, ["--json-schema", "{}"], "json_schema and regex exclude each other"),
        ({"prompt": "a", "seed": 1, "sampling_params": {"seed": 2}}, [], "seed and the one in sampling_params"),
        ({"prompt": "a", "sampling_params": {"sed": 2}}, [], "SamplingParams has no argument 'sed'"),
        ({"prompt": "a", "stop_token_ids": [10**6]}, [], "stop_token_ids has the token id"),
        ({"prompt": "a", "chat_template_kwargs": 1}, [], "chat_template_kwargs must be an object"),
    ],
)
def test_a_row_that_cannot_be_honoured_is_named_before_any_runs(run, row, flags, message):
    code, out, err = run("generate", ["fine", row], *flags)
    assert (code, out) == (1, "")
    assert f"line 2: {message}" in err


def test_bench_runs_each_row_as_it_says(run, plain, monkeypatch):
    started, start = [], plain.engine_client.start

    def recording_start(prompt, params, **options):
        started.append((prompt.text, params.max_tokens))
        return start(prompt, params, **options)

    monkeypatch.setattr(plain.engine_client, "start", recording_start)
    code, _, err = run("bench", ROWS[:2])
    assert (code, started) == (0, [("[system]Be[user]Hi>", 2), ("[user]Hi[assistant]Yo[user]Hi>", 6)])
    assert "'id' is not used" in err


def test_check_takes_conversations_and_names_what_it_has_no_use_for(tiny, plain, tmp_path, capsys, monkeypatch):
    checked = []
    monkeypatch.setattr("autodeploy.cli.check.verdicts", lambda _, prompts, __: checked.extend(prompts) or ())
    assert main(["check", str(tiny), "--prompts", str(saved(tmp_path, ROWS)), "--limit", "2"]) == 0
    assert list(map(plain.tokenizer.decode, checked)) == ["[system]Be[user]Hi>", "[user]Hi[assistant]Yo[user]Hi>"]
    err = capsys.readouterr().err
    assert [f"'{name}' is not used" in err for name in ("max_tokens", "seed", "system")] == [True, True, False]


def test_every_field_that_is_not_used_is_named_once(tmp_path, caplog):
    rows = [
        {"turns": ["a", "b"], "temprature": 1},
        {"question": "a", "text": "b", "messages": [USER], "temprature": 1},
        {"conversations": [{"from": "human", "value": "a", "images": []}]},
    ]
    warn_of_unused(rows_in(saved(tmp_path, rows)))
    assert [message.split("rows.jsonl, ")[1].replace(", here or in later rows", "") for message in caplog.messages] == [
        "line 1: 'turns[1:]' is not used.",
        "line 1: 'temprature' is not used. Did you mean 'temperature'?",
        "line 2: 'text' is not used.",
        "line 2: 'messages' is not used.",
        "line 3: 'images', in a message, is left to the chat template.",
    ]


def test_a_rows_text_is_text_and_its_tools_are_offered():
    model = scripted("json")
    row = PromptRow("", "a<|done|>", options={"tools": TOOLS, "tool_choice": "required"})
    prompt = row.encoded(model._inputs.encoder, raw=False)
    assert prompt.text == model.prompt(row.messages).text
    assert prompt.token_ids.count(*model.ids("<|done|>")) == 2
    assert prompt.plan.tools.is_forced


def test_a_system_field_does_not_yield_to_a_system_message(tmp_path):
    instruction = {"role": "system", "content": "b"}
    same, other = rows_in(saved(tmp_path, [{"system": text, "messages": [instruction, USER]} for text in "ba"]))
    assert (same.messages, other.messages) == ([instruction, USER], [instruction | {"content": "a"}, instruction, USER])


def test_a_file_of_one_list_of_messages_is_one_row(tmp_path):
    assert [row.prompt for row in rows_in(saved(tmp_path, [[USER, ANSWER, USER]]))] == [[USER, ANSWER, USER]]


@pytest.mark.parametrize("text", ['"a"\n{"prompt": "a", "prompt": "b"}', '["a",\n{"prompt": "a", "prompt": "b"}]'])
def test_a_repeated_field_is_refused(tmp_path, text):
    (tmp_path / "rows.json").write_text(text)
    with pytest.raises(ValueError, match=r"line 2.*the field 'prompt' twice"):
        rows_in(tmp_path / "rows.json")


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.json", "a.csv", "a.tsv", "one column.csv"])
def test_every_character_survives(tmp_path, name):
    with (tmp_path / name).open("w", encoding="utf-8", newline="") as file:
        if name == "a.json":
            json.dump(ODD_TEXTS, file, ensure_ascii=False)
        elif name in ("a.txt", "a.jsonl"):
            lines = ODD_TEXTS if name == "a.txt" else [json.dumps(text, ensure_ascii=False) for text in ODD_TEXTS]
            file.write("\r\n".join(lines))
        else:
            cells = [[text] if "one" in name else ["id", text] for text in ("prompt", *ODD_TEXTS)]
            csv.writer(file, delimiter="\t" if name == "a.tsv" else ",").writerows(cells)
    assert [row.prompt for row in rows_in(tmp_path / name)] == ODD_TEXTS


def test_a_tables_columns_are_a_rows_fields(tmp_path, caplog):
    (tmp_path / "a.csv").write_bytes(
        b"My prompts\nID,System,prompt,Max tokens,ignore_eos,stop,regex,notes,,system\n"
        b'007,Be,"a\r\nb",2,TRUE,1,2,x,y,z\n8,,b,,,"[""a""]",,,,\n'
    )
    first, second = rows_in(tmp_path / "a.csv")
    assert (first.ids, first.system, first.prompt) == ({"id": "007"}, "Be", "a\r\nb")
    assert first.sampling == {"max_tokens": 2, "ignore_eos": True, "stop": "1", "regex": "2"}
    assert first.unused == ("notes", "(column 9)", "system (column 10)")
    assert (second.system, second.sampling, second.unused) == (None, {"stop": ["a"]}, ())
    assert "line 1: 'My prompts' is above the header" in caplog.text
