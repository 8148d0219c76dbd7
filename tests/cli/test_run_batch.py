import contextlib
import errno
import fcntl
import json
import os
import signal
import subprocess
import sys

import pytest

from autodeploy import LLM, SamplingParams
from autodeploy.cli import options
from autodeploy.cli.main import main
from autodeploy.serve.batch import job, output_file, progress
from autodeploy.serve.batch.input_file import read_batch
from autodeploy.serve.batch.output_file import OutputFile
from tests.serve.adapters import GREEDY, save_adapter


def chat(name, **more):
    body = {"messages": [{"role": "user", "content": f"say {name}"}], "max_tokens": 6, "temperature": 0} | more
    return {"custom_id": name, "method": "POST", "url": "/v1/chat/completions", "body": body}


def as_bytes(line):
    return line if isinstance(line, bytes) else json.dumps(line, ensure_ascii=False).encode()


def content(result):
    return result["response"]["body"]["choices"][0]["message"]["content"]


class Batch:
    """Runs the command on an engine that is open already."""

    def __init__(self, folder, model, capsys):
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"
        self.loads = 0
        self._model, self._capsys = model, capsys

    def write(self, *lines):
        self.input.write_bytes(b"".join(as_bytes(line) + b"\n" for line in lines))

    def run(self, *flags):
        code = main(list(map(str, ["run-batch", self._model, "-i", self.input, "-o", self.output, *flags])))
        out, self.log = self._capsys.readouterr()
        assert out == ""
        return code

    @property
    def results(self):
        return list(map(json.loads, self.output.read_bytes().splitlines()))


@pytest.fixture
def batch(tmp_path, tiny, plain, capsys, monkeypatch):
    def opened(*_):
        made.loads += 1
        return contextlib.nullcontext(plain)

    made = Batch(tmp_path, tiny, capsys)
    monkeypatch.setattr(options, "leading_llm", opened)
    return made


def interrupt_after(count, monkeypatch):
    append, calls = OutputFile.append, iter(range(1, 10**6))

    def appending(*arguments):
        append(*arguments)
        if next(calls) == count:
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(OutputFile, "append", appending)
    monkeypatch.setattr(job, "_SECONDS_BETWEEN_REFRESHES", 0)


def test_the_answers_are_those_of_chat_in_the_inputs_order(tmp_path, tiny, tiny_draft, plain, capsys):
    batch = Batch(tmp_path, tiny, capsys)
    lines = [chat(f"né {number}", max_tokens=30 - 2 * number) for number in range(12)]
    batch.write(*lines)
    assert batch.run("--draft", tiny_draft, "--max-batch-size", 4) == 0
    for line, result in zip(lines, batch.results, strict=True):
        [expected] = plain.chat(line["body"]["messages"], SamplingParams(max_tokens=line["body"]["max_tokens"]))
        assert list(result) == ["id", "custom_id", "response", "error"]
        assert list(result["response"]) == ["status_code", "request_id", "body"]
        assert (result["custom_id"], result["error"], result["response"]["status_code"]) == (
            line["custom_id"],
            None,
            200,
        )
        assert content(result) == expected.outputs[0].content
    assert "12/12 requests" in batch.log and "POST" not in batch.log
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "out.jsonl"]


def test_every_route_that_generates(batch):
    batch.write(
        {"custom_id": "a", "url": "/v1/completions", "body": {"prompt": "hi", "max_tokens": 4}},
        {"custom_id": "b", "url": "/v1/responses", "body": {"input": "hi", "max_output_tokens": 16}},
        chat("c") | {"url": "/v1/messages"},
    )
    assert batch.run() == 0
    bodies = [result["response"]["body"] for result in batch.results]
    assert [body.get("object", body.get("type")) for body in bodies] == ["text_completion", "response", "message"]


BAD_LINES = [
    (b'{"custom_id": "cut", "bo', None, "invalid_json_line", "column 22"),
    (b'{"custom_id": "caf\xe9"}', None, "invalid_json_line", "UTF-8"),
    (b"\0\0\0", None, "invalid_json_line", "Not valid JSON"),
    (b"[" * 10_000, None, "invalid_json_line", "nested too deeply"),
    (b'{"custom_id": "a", "custom_id": "b"}', None, "invalid_json_line", "twice"),
    ([1], None, "invalid_json_line", "Not a JSON object"),
    (chat("long", user="x" * 200_000), None, "request_too_large", "--max-body-bytes"),
    (chat("large", user="x" * 2000), "large", "request_too_large", "1,000 bytes"),
    (chat("first"), None, "duplicate_custom_id", "Line 1 has 'first' too"),
    (chat("number") | {"custom_id": 7}, None, "invalid_request", "custom_id"),
    (chat("get") | {"method": "GET"}, "get", "invalid_request", "method"),
    ({"custom_id": "bare", "url": "/v1/completions"}, "bare", "invalid_request", "body"),
    (chat("stream", stream=True), "stream", "invalid_request", "streamed"),
    (chat("embed") | {"url": "/v1/embeddings"}, "embed", "invalid_request_error", "/v1/embeddings"),
    (chat("nowhere") | {"url": ""}, "nowhere", "invalid_request_error", "Not Found"),
    (chat("hot", temperature=9), "hot", "invalid_request_error", "temperature"),
    (chat("nan", temperature=float("nan")), "nan", "invalid_request_error", "not valid JSON"),
    (json.dumps(chat("half", user="\ud800")).encode(), "half", "invalid_request_error", "not valid JSON"),
    (chat("other", model="gpt-4o"), "other", "model_not_found", "gpt-4o"),
]


def test_a_bad_line_costs_only_itself(batch):
    batch.write(chat("first"), *(line for line, *_ in BAD_LINES), b"  ", chat("last"))
    assert batch.run("--max-body-bytes", 1000) == 1
    first, *failures, last = batch.results
    assert [(result["custom_id"], result["error"]) for result in (first, last)] == [("first", None), ("last", None)]
    for number, (result, (_, custom_id, code, words)) in enumerate(zip(failures, BAD_LINES, strict=True), 2):
        assert (result["custom_id"], result["error"]["code"], result["error"]["line"]) == (custom_id, code, number)
        assert words in result["error"]["message"]
    assert failures[-1]["response"]["status_code"] == 404 and failures[0]["response"] is None
    assert f"{len(BAD_LINES)} of {len(BAD_LINES) + 2} requests failed" in batch.log
    assert "Line 2 failed" in batch.log


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_files_as_other_systems_save_them(tmp_path, encoding, newline):
    lines = [json.dumps(chat(name), ensure_ascii=False) for name in ("é\u2028", "b")]
    (tmp_path / "plain").write_text("\n".join(lines) + "\n", "utf-8")
    (tmp_path / "other").write_text("\n".join(lines), encoding, newline=newline)
    requests, bad_lines = read_batch(tmp_path / "other", 1000)
    assert (requests, bad_lines) == read_batch(tmp_path / "plain", 1000)
    assert [request.custom_id for request in requests] == ["é\u2028", "b"]


@pytest.mark.parametrize("text", ["", json.dumps([chat("a")]), '{"prompt": "hi"}'])
def test_a_file_of_another_kind_is_refused_before_the_model_loads(batch, text):
    batch.input.write_text(text)
    assert (batch.run(), batch.loads, batch.output.exists()) == (1, 0, False)
    assert "holds no request" in batch.log


def test_an_interrupted_run_resumes_and_gives_the_answers_of_a_whole_one(batch, monkeypatch):
    lines = [chat(str(number), temperature=1) for number in range(12)]
    lines += [chat(f"m{number}", temperature=1) | {"url": "/v1/messages"} for number in range(2)]
    batch.write(*lines)

    def texts():
        return [result["response"]["body"].get("content") or content(result) for result in batch.results]

    assert batch.run("--seed", 1) == 0
    whole = texts()
    batch.output.unlink()
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        interrupt_after(3, patch)
        batch.run("--seed", 1, "--max-batch-size", 2)
    assert batch.run("--seed", 2) == 1 and "under other settings" in batch.log
    early = batch.output.read_bytes().splitlines()
    assert 3 <= len(early) < len(lines)
    assert batch.run("--seed", 1) == 0
    assert f"answers to {len(early)} of the 14 requests already" in batch.log
    assert set(early) < set(batch.output.read_bytes().splitlines())
    assert texts() == whole
    batch.output.unlink()
    assert batch.run("--seed", 2) == 0
    assert texts() != whole


@pytest.mark.parametrize("end", [b"", b"\0" * 50])
@pytest.mark.parametrize("kept", [3, 100, -1])
def test_a_line_that_was_cut_off_is_answered_again(batch, kept, end):
    batch.write(chat("a"), chat("b"))
    assert batch.run() == 0
    first, second = batch.output.read_bytes().splitlines(keepends=True)
    batch.output.write_bytes(first + second[:kept] + end)
    batch.write(chat("a"), chat("b"), chat("c"))
    assert batch.run() == 0
    assert [result["custom_id"] for result in batch.results] == ["a", "b", "c"]
    assert batch.output.read_bytes().startswith(first + second if (kept, end) == (-1, b"") else first)


def test_only_failures_are_tried_again_and_a_finished_batch_loads_no_model(batch):
    batch.output.symlink_to(target := batch.output.with_name("elsewhere"))
    batch.write(b"{", chat("b", model="gpt-4o"), chat("c"))
    assert batch.run() == 1
    answer = batch.results[2]
    target.chmod(0o600)
    batch.write(chat("a"), chat("b", model="gpt-4o"), json.dumps(chat("c"), separators=(" , ", " : ")).encode())
    assert batch.run("--served-model-name", "gpt-4o", "--max-n", 3) == 0
    assert [result["error"] for result in batch.results] == [None] * 3 and batch.results[2] == answer
    assert batch.output.is_symlink() and target.stat().st_mode & 0o777 == 0o600
    finished = target.read_bytes()
    assert (batch.run(), batch.loads, target.read_bytes()) == (0, 2, finished)


@pytest.mark.parametrize(
    ("lines", "flags", "words"),
    [
        ([chat("a", max_tokens=7), chat("b")], [], "line 1, answers 'a' again, or that request has changed or gone"),
        ([chat("a")], [], "line 2, answers 'b'"),
        ([chat("a"), chat("b")], ["--quantization", "int8"], "under other settings"),
        ([chat("a"), chat("b")], ["--logprobs-mode", "processed_logprobs"], "under other settings"),
        ([chat("a"), chat("b")], ["--no-sanitize-control-tokens"], "under other settings"),
    ],
)
def test_another_batchs_answers_are_neither_reused_nor_lost(batch, lines, flags, words):
    batch.write(chat("a"), chat("b"), b"{")
    batch.run()
    before = batch.output.read_bytes()
    batch.write(*lines)
    assert (batch.run(*flags), batch.loads, batch.output.read_bytes()) == (1, 1, before)
    assert words in batch.log


OPENAIS = b'{"id": "batch_req_0123abcd", "custom_id": "a", "response": null, "error": {"code": "batch_expired"}}'


@pytest.mark.parametrize("held", [b"my notes", b"\xff\n", b"[]\n", as_bytes(chat("a")), OPENAIS, OPENAIS + b"\n"])
def test_a_file_of_the_users_own_is_left_alone(batch, held):
    batch.write(chat("a"))
    batch.output.write_bytes(held)
    assert (batch.run(), batch.loads, batch.output.read_bytes()) == (1, 0, held)
    assert "was not written by run-batch" in batch.log


def test_an_output_that_cannot_be_used_is_refused_before_the_model_loads(batch):
    batch.write(chat("a"))
    with batch.output.open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert batch.run() == 1 and "another run is writing" in batch.log
    batch.output = batch.output.parent
    assert batch.run() == 1 and "must be a regular file" in batch.log
    batch.output /= "absent/out.jsonl"
    assert batch.run() == 1 and "absent/out.jsonl" in batch.log
    assert batch.loads == 0


def test_a_model_that_fails_to_load_changes_nothing(batch, monkeypatch):
    batch.write(chat("a", temperature=9))
    batch.run()
    before = batch.output.read_bytes()
    monkeypatch.setattr(options, "leading_llm", lambda *_: open("absent-model"))  # noqa: PTH123, SIM115
    assert (batch.run(), batch.output.read_bytes()) == (1, before)
    batch.output.unlink()
    assert (batch.run(), batch.output.exists()) == (1, False)


def test_a_full_disk_leaves_whole_lines(batch, monkeypatch):
    room, write = [1000], os.write

    def writing(descriptor, data):
        if not room[0]:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        room[0] -= (written := write(descriptor, data[: room[0]]))
        return written

    batch.write(*map(chat, "abcd"))
    with monkeypatch.context() as patch:
        patch.setattr(output_file.os, "write", writing)
        assert batch.run() == 1
    assert "No space left on device" in batch.log and "Stopped with 1 of 4 answers" in batch.log
    assert len(batch.results) == 1
    assert (batch.run(), len(batch.results)) == (0, 4)


def test_a_file_that_takes_the_outputs_place_meanwhile_is_kept(batch, monkeypatch):
    def swap(_):
        batch.output.rename(batch.output.with_name("moved"))
        batch.output.write_text("mine")

    monkeypatch.setattr(OutputFile, "sync", swap)
    batch.write(chat("a"))
    assert (batch.run(), batch.output.read_text()) == (1, "mine")
    assert "another file has taken the place" in batch.log


def test_requests_wait_for_room_in_the_queue(batch):
    batch.write(*(chat(str(number), n=16, max_tokens=1) for number in range(30)))
    assert batch.run() == 0
    assert [len(result["response"]["body"]["choices"]) for result in batch.results] == [16] * 30


def failing_steps(llm, monkeypatch, is_fatal):
    """Fails each step for whose sequences' prompts `is_fatal` is true."""
    scheduler = llm.engine_client.engine.scheduler
    runner = llm.engine_client.engine.runner
    start = runner.start

    def starting(inputs):
        if is_fatal([llm.tokenizer.decode(sequence.request.prompt) for sequence in scheduler.running]):
            raise RuntimeError("the step broke")
        return start(inputs)

    monkeypatch.setattr(runner, "start", starting)


def test_a_request_that_fails_a_step_does_not_cost_its_neighbours(batch, plain, monkeypatch):
    failing_steps(plain, monkeypatch, lambda prompts: any("poison" in prompt for prompt in prompts))
    batch.write(*(chat(name, max_tokens=40, ignore_eos=True) for name in ("a", "poison", "b", "c")))
    assert batch.run() == 1
    assert [result["response"]["status_code"] for result in batch.results] == [200, 503, 200, 200]


def test_an_engine_that_stays_broken_stops_the_run(batch, plain, monkeypatch):
    batch.write(*map(chat, "abc"))
    with monkeypatch.context() as patch:
        failing_steps(plain, patch, lambda _: True)
        assert (batch.run(), batch.output.exists()) == (1, False)
    assert "the step broke" in batch.log
    assert (batch.run(), len(batch.results)) == (0, 3)


def test_progress_is_a_bar_on_a_terminal_and_lines_elsewhere(batch, monkeypatch):
    batch.write(chat("a"), b"{")
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    batch.run()
    assert batch.log.count("2/2 requests") >= 2 and "1 failed" in batch.log and "\r" not in batch.log
    batch.write(chat("a"), chat("b"))
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    batch.run()
    assert "\r 50%|" in batch.log and "\r100%|" in batch.log


@pytest.mark.thorough
@pytest.mark.distributed
def test_two_ranks_under_torchrun(tmp_path, tiny, capsys):
    batch = Batch(tmp_path, tiny, capsys)
    batch.write(chat("a"), chat("b"))
    torchrun = sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    command = "-m", "autodeploy", "run-batch", tiny, "--world-size=2", "-i", batch.input, "-o", batch.output
    for _ in ("whole", "with nothing left"):
        subprocess.run([*torchrun, "--nproc-per-node=2", *command], check=True, timeout=200)
        assert [result["error"] for result in batch.results] == [None, None]


def test_a_resumed_run_knows_each_adapter_by_its_content(batch, tiny, tmp_path, monkeypatch):
    ids = {name: save_adapter(tiny, tmp_path / name, seed) for seed, name in enumerate("ab")}
    batch.write(*({"custom_id": name, "url": "/v1/completions", "body": GREEDY | {"model": name}} for name in "ab"))
    flags = "--enable-lora", "--lora-modules", f"a={tmp_path / 'a'}"
    with LLM(tiny, enable_lora=True) as llm:
        monkeypatch.setattr(options, "leading_llm", lambda *_: contextlib.nullcontext(llm))
        assert batch.run(*flags, f"b={tmp_path / 'absent'}") == 1
        assert [result["error"] and result["error"]["code"] for result in batch.results] == [None, "invalid_adapter"]
        first = batch.results[0]
        assert batch.run(*flags, f"b={tmp_path / 'b'}") == 0
    assert batch.results[0] == first
    assert {each["custom_id"]: each["response"]["body"]["choices"][0]["token_ids"] for each in batch.results} == ids
    written = batch.output.read_bytes()
    assert batch.run(*flags, f"b={(tmp_path / 'b').rename(tmp_path / 'moved')}") == 0
    save_adapter(tiny, tmp_path / "moved", 9)
    assert batch.run(*flags, f"b={tmp_path / 'moved'}") == 1
    assert "line 2, is an answer of another model or adapter" in batch.log
    assert batch.output.read_bytes() == written


def test_a_resumed_run_knows_the_engines_own_adapter_by_its_content(batch, tiny, tmp_path):
    batch.write(chat("a"))
    save_adapter(tiny, tmp_path / "first", 0)
    assert batch.run("--adapter", tmp_path / "first") == 0
    moved = (tmp_path / "first").rename(tmp_path / "moved")
    assert (batch.run("--adapter", moved), batch.loads) == (0, 1)
    save_adapter(tiny, moved, 1)
    assert batch.run("--adapter", moved) == 1 and "another model or adapter" in batch.log


def test_a_resumed_run_may_enable_adapters(batch):
    batch.write(chat("a"))
    assert (batch.run(), batch.run("--enable-lora"), batch.loads) == (0, 0, 1)
