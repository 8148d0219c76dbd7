import io
import json

import pytest

from autodeploy import SamplingParams
from autodeploy.cli import terminal
from autodeploy.cli.main import main
from tests.text.prompt_files import read_prompts

PARAMS = SamplingParams(max_tokens=20)


@pytest.fixture
def run(capsys):
    def command(*args):
        code = main([*map(str, args), "--max-tokens", "20"])
        return code, *capsys.readouterr()

    return command


@pytest.fixture
def prompts(tmp_path):
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "one"}\n{"prompt": "two"}\n{"prompt": "three"}\n')
    return tmp_path / "prompts.jsonl"


def test_generate_streams_the_answer_and_compares(run, tiny, tiny_draft, plain):
    code, out, err = run("generate", tiny, "--draft", tiny_draft, "--prompt", "hi", "--compare")
    assert (code, out) == (0, plain.generate("[user]hi>", PARAMS)[0].outputs[0].text + "\n")
    assert "Loading" in err
    assert "with identical output" in err


def test_sampling_flags(run, tiny, tiny_draft, plain):
    flags = "--temperature", 0.8, "--top-k", 9, "--regex", "[a-z]+", "--sampling-params", '{"presence_penalty": 1}'
    params = SamplingParams(max_tokens=20, temperature=0.8, top_k=9, regex="[a-z]+", presence_penalty=1, seed=4)
    assert (
        run("generate", tiny, "--prompt", "hi", "--seed", 4, *flags)[1]
        == plain.generate("[user]hi>", params)[0].outputs[0].text + "\n"
    )
    assert (
        "with identical output"
        in run("generate", tiny, "--draft", tiny_draft, "--prompt", "hi", "--compare", *flags)[2]
    )
    assert json.loads(run("bench", tiny, "--draft", tiny_draft, "--prompt", "hi", "--json", *flags)[1])["identical"]
    code, out, _ = run("bench", tiny, "--draft", tiny_draft, "--prompt", "hi", "--json", "--asd-budget", 9)
    assert (code, json.loads(out)["acceptance_rule"]) == (0, "asd")


def test_sampling_params_do_not_override_a_flag_silently(run, tiny):
    code, _, err = run("generate", tiny, "--prompt", "hi", "--sampling-params", '{"max_tokens": 3}')
    assert (code, "--max-tokens is in --sampling-params too" in err) == (1, True)


def test_nor_do_they_override_a_flag_that_spells_out_its_default(capsys):
    assert main(["chat", "model", "--max-tokens", "512", "--sampling-params", '{"max_tokens": 3}']) == 1
    assert "--max-tokens is in --sampling-params too" in capsys.readouterr().err


def test_generate_prints_a_line_per_prompt(run, tiny, plain, prompts):
    code, out, _ = run("generate", tiny, "--prompts", prompts, "--raw", "--limit", 2)
    expected = [result.outputs[0].token_ids for result in plain.generate(["one", "two"], PARAMS)]
    assert (code, [json.loads(line)["token_ids"] for line in out.splitlines()]) == (0, expected)


def test_a_prompt_that_fails_or_does_not_fit_is_named(run, tiny, prompts):
    code, out, _ = run("generate", tiny, "--prompts", prompts, "--sampling-params", '{"logprobs": 2}')
    assert (code, [len(json.loads(line)["logprobs"]) for line in out.splitlines()]) == (0, [20] * 3)
    impossible = "--regex", "ab", "--sampling-params", '{"logit_bias": {"65": -Infinity}}'
    code, out, err = run("generate", tiny, "--prompts", prompts, *impossible)
    assert (code, [set(json.loads(line)) for line in out.splitlines()]) == (1, [{"prompt", "error"}] * 3)
    prompts.write_text(f'"a"\n\n"{"b" * 200}"')
    code, _, err = run("generate", tiny, "--prompts", prompts)
    assert (code, "line 3: the prompt is too long" in err) == (1, True)


def test_plain_text_keeps_its_indentation_and_loses_inner_marks(tmp_path):
    (tmp_path / "p.txt").write_text('["a"] sort this\n\ufeff    def f():\n', "utf-8")
    assert read_prompts(tmp_path / "p.txt") == ['["a"] sort this', "    def f():"]


def test_chat_remembers_and_survives_a_long_message(run, tiny, plain, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO(f"a\n\n{'x' * 200}\nb\n"))
    code, out, err = run("chat", tiny, "--system", "s")
    first = plain.generate("[system]s[user]a>", PARAMS)[0].outputs[0].text
    second = plain.generate(f"[system]s[user]a[assistant]{first}[user]b>", PARAMS)[0].outputs[0].text
    assert (code, out) == (0, f"{first}\n{second}\n")
    assert "too long" in err


def test_bench(run, tiny, tiny_draft, prompts):
    code, out, _ = run("bench", tiny, "--draft", tiny_draft, "--draft-len", 3, "--prompts", prompts, "--json")
    report = json.loads(out)
    assert (code, report["identical"], report["prompts"]) == (0, True, 3)
    assert report["plain"]["tokens_per_step"] == 1 < report["speculative"]["tokens_per_step"] <= 4
    code, out, _ = run("bench", tiny, "--draft", tiny_draft, "--prompts", prompts)
    assert [line.split()[0] for line in out.splitlines()[1:3]] == ["plain", "speculative"]
    assert "Outputs identical: yes" in out


def test_a_head_is_recognised_and_takes_a_tree(run, narrow, heads, prompts):
    def tokens_per_step(*args):
        code, out, _ = run("bench", narrow, "--prompts", prompts, "--json", *args)
        report = json.loads(out)
        assert (code, report["identical"], report["draft"]) == (0, True, str(heads["eagle3"]))
        return report["speculative"]["tokens_per_step"]

    tree = {"model": str(heads["eagle3"]), "eagle_choices": [[0], [1], [2]]}
    chain = tokens_per_step("--draft", heads["eagle3"], "--draft-len", 1)
    assert tokens_per_step("--speculative-config", json.dumps(tree)) > chain > 1


def test_bench_fails_if_the_outputs_differ(run, tiny, tiny_draft, prompts, monkeypatch):
    monkeypatch.setattr(
        "autodeploy.cli.options.params_from",
        lambda _, speculate=True, seed=None: SamplingParams(max_tokens=5 + speculate),
    )
    code, out, _ = run("bench", tiny, "--draft", tiny_draft, "--prompts", prompts)
    assert (code, "Outputs identical: NO" in out) == (1, True)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["generate", "/no/such/model", "--prompt", "a"], "does not exist"),
        (["bench", "model", "--prompts", "/no/such/file"], "/no/such/file"),
        (["generate", "model", "--prompt", ""], "--prompt is empty"),
        (["generate", "model", "--prompt", "a", "--draft-len", "2"], "needs --draft"),
        (["generate", "model", "--prompt", "a", "--top-p", "2"], "top_p must be"),
        (["chat", "model", "--draft", "a", "--speculative-config", '{"model": "b"}'], "disagree"),
    ],
)
def test_an_error_is_one_line(run, args, message):
    code, out, err = run(*args)
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert message in err


def test_generated_text_cannot_command_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    terminal.write("a\x1b[2J\n")
    assert capsys.readouterr().out == "a\\x1b[2J\n"


def test_text_that_the_output_cannot_encode_is_spelled_out(monkeypatch):
    monkeypatch.setattr("sys.stdout", stdout := io.TextIOWrapper(io.BytesIO(), "ascii"))
    terminal.write("é!")
    assert stdout.buffer.getvalue() == b"\\xe9!"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.jsonl", '{"prompt": "été"}\r\n\r\n{"id": 2, "turns": ["a\u2028b", "c"]}'),
        ("p.json", '[\n "été",\n {"question": "a\u2028b"}\n]\n'),
        ("p.txt", "\nété\r\n  \r\na\u2028b\r\n"),
        ("piped", '{"prompt": "été"}\n"a\u2028b"\n'),
    ],
)
def test_prompt_files(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert read_prompts(tmp_path / name) == ["été", "a\u2028b"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'{"prompt": "a"}\n\n{"prompt": \n', "line 3: not valid JSON"),
        (b'{"prompt": "a"}\n{"id": 1}\n', "line 2: expected a string"),
        (b'"a"\n' + b"1" * 5000, "line 2: .* number is too long"),
        (b'{"prompt": " "}\n', "line 1: the prompt is empty"),
        (b'"a"\n"caf\xe9"\n', "line 2: not valid UTF-8"),
        ("中文\n".encode("utf-16-le"), "line 1: not valid UTF-8"),
        (b"ab\0c\n", "byte order mark"),
        (b"\n\n", "holds no prompts"),
    ],
)
def test_a_bad_prompt_file(tmp_path, data, message):
    (tmp_path / "p.jsonl").write_bytes(data)
    with pytest.raises(ValueError, match=message):
        read_prompts(tmp_path / "p.jsonl")
