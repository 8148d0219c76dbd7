"""`--config` and `--model`."""

import pytest

from autodeploy.cli.main import _parser

VLLM = """\
# As vLLM reads it.
model: org/m
host: "127.0.0.1"
port: 6379
tensor_parallel_size: 2
max-model-len: 32K
api-key: 0123
served-model-name: [1.10, b]
enforce-eager: true
trust-remote-code: false
enable-prefix-caching: false
no-sanitize-control-tokens: yes
revision:
hf-overrides: {rope_theta: 1e6}
default-chat-template-kwargs: '{"enable_thinking": false}'
speculative-config:
  method: ngram
"""
FLAGS = [
    *("org/m", "--host=127.0.0.1", "--port=6379", "-tp", "2", "--max-model-len=32768", "--api-key=0123"),
    *("--served-model-name", "1.10", "b", "--enforce-eager", "--no-enable-prefix-caching"),
    "--no-trust-remote-code",
    *("--no-sanitize-control-tokens", '--hf-overrides={"rope_theta": 1e6}', '--speculative-config={"method": "ngram"}'),
    '--default-chat-template-kwargs={"enable_thinking": false}',
]
PARSER = _parser()


def parsed(*words, command="serve"):
    found = vars(PARSER.parse_args([command, *map(str, words)]))
    return {name: value for name, value in found.items() if name not in ("config", "model_flag")}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "serve.yaml"


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_file_is_its_flags(file, encoding, newline):
    file.write_text(VLLM, encoding, newline=newline)
    assert parsed("--config", file) == parsed(*FLAGS)


def test_the_command_line_wins_wherever_it_stands(file):
    file.write_text("model: a\nport: 1\nenable-prefix-caching: false\nserved-model-name: [x, y]")
    own = "--port=2", "--enable-prefix-caching"
    expected = parsed("b", *own, "--served-model-name", "x", "y")
    assert parsed("b", *own, "--config", file) == parsed("--config", file, *own, "--model", "b") == expected
    file.write_text("stop: [a, -b]")
    stops = [parsed("m", "--config", file, *more, command="chat")["stop"] for more in ((), ("--stop=c",))]
    assert stops == [["a", "-b"], ["c"]]


def test_the_model_may_follow_the_served_name_or_a_flag(file):
    file.write_text("# Nothing yet.\n")
    expected = parsed("m", "--served-model-name=a")
    assert parsed("--served-model-name", "a", "m") == expected
    assert parsed("--served-model-name", "a", "--model", "m", "--config", file) == expected


def refusal(capsys, *words):
    with pytest.raises(SystemExit) as stop:
        parsed(*words)
    assert stop.value.code == 2
    return capsys.readouterr().err.splitlines()[-1]


_LAUGHS = "".join(f"  a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "port: 1\nmax-modle-len: 8",
            "line 2: 'max-modle-len' is no flag of this command. Did you mean 'max-model-len'?",
        ),
        ("max-seq-len: 8\nmax_model_len: 9", "line 2: max-model-len is set on an earlier line too"),
        ("port: high", "line 1: port must be an integer from 0 to 65535"),
        ("dtype: half8", "line 1: dtype must be one of"),
        ("enforce-eager: 2", "line 1: enforce-eager must be true or false"),
        ("api-key: [a, b]", "line 1: api-key takes one value"),
        ("config: other.yaml", "'config' is no flag"),
        ("hf-overrides: {a: !!python/name:os.getcwd ''}", "hf-overrides is nothing that JSON can hold"),
        (f"hf-overrides:\n  a0: &a0 x\n{_LAUGHS}", "it is too large"),
        ("port=1", "must hold a flag and its value on each line"),
        ("port: 1\n\thost: a", "line 2"),
    ],
    ids=lambda value: value[:20],
)
def test_a_fault_in_the_file_is_named(file, capsys, text, message):
    file.write_text(text)
    line = refusal(capsys, "m", "--config", file)
    assert (str(file) in line, message in line) == (True, True), line


def test_faults_of_the_command_line(file, capsys):
    assert "No such file" in refusal(capsys, "m", "--config", file)
    assert "required: MODEL" in refusal(capsys, "--port=1")
    assert "MODEL and --model disagree" in refusal(capsys, "a", "--model", "b")
    assert "--config takes one file" in refusal(capsys, "m", "--config", file, "--config", file)


@pytest.mark.parametrize("value", ["", "#hunter2", "null", "~"])
def test_an_api_key_that_yaml_takes_for_none_does_not_open_the_server(file, capsys, value):
    file.write_text(f"model: m\napi-key: {value}\n")
    with pytest.raises(SystemExit):
        parsed("--config", file)
    assert "line 2: api-key has no value" in capsys.readouterr().err


def test_adapters_are_read_in_each_of_vllms_forms(file):
    expected = parsed("m", "--lora-modules", "a=x", '{"name": "b", "path": "y"}')
    assert expected["lora_modules"] == ["a=x", {"name": "b", "path": "y"}]
    assert parsed("--lora-modules", "a=x", '{"name": "b", "path": "y"}', "m") == expected
    for second in ("name: b\n    path: y", """'{"name": "b", "path": "y"}'"""):
        file.write_text(f"lora_modules:\n  - a=x\n  - {second}\n")
        assert parsed("--config", file, "m") == expected
