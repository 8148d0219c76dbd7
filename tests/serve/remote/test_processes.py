"""`autodeploy serve` as two processes: how they start, and how each ends with the other."""

import contextlib
import http.client
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest

from autodeploy import LLM, SamplingParams
from benchmarks.lib.served import events, served
from tests.llava import conversation, data_url, picture, save_llava
from tests.serve.hosting import CHAT, COMPLETE

BODY = {"prompt": "x", "max_tokens": 5, "ignore_eos": True, "return_token_ids": True}
# The command, in which a method waits for a file. The engine's process inherits that.
GATED = """
import os, sys, time
from autodeploy import LLM
from autodeploy.cli.main import main
from autodeploy.runtime.engine import Engine

def gated(*args, real={method}, **options):
    print("At the gate", flush=True)
    while not os.path.exists({gate!r}):
        time.sleep(0.01)
    return real(*args, **options)

{method} = gated
sys.exit(main())
"""


def gated(method, gate):
    return [sys.executable, "-c", GATED.format(method=method, gate=str(gate))]


def as_from_a_terminal():
    os.setsid()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # A background job starts with it ignored.


def child_of(process):
    [child] = psutil.Process(process.pid).children()
    return child


def wait_until_gone(process):
    """An orphan stays a zombie where nothing reaps it."""
    with contextlib.suppress(psutil.NoSuchProcess):
        while process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.02)


@contextlib.contextmanager
def in_a_step(model, gate, *flags):
    """A server with two open requests: the server, its engine's process, a whole response to come, and a stream."""
    with served(model, *flags, command=gated("Engine.step", gate), preexec_fn=as_from_a_terminal) as server:
        engine = child_of(server.process)
        with server.sent(COMPLETE, BODY) as whole:
            server.wait_to_say("At the gate")
            with server.sent(COMPLETE, BODY | {"stream": True}) as streamed:
                yield server, engine, whole, events(streamed.getresponse())


def test_when_the_engine_is_killed_requests_get_an_error_and_the_server_exits(tiny, tmp_path):
    with in_a_step(tiny, tmp_path / "gate") as (server, engine, whole, chunks):
        engine.kill()
        response = whole.getresponse()
        assert (response.status, "signal 9" in json.load(response)["error"]["message"]) == (503, True)
        assert [chunk["error"]["code"] for chunk in chunks] == ["engine_failed"]
        assert (server.process.wait(60), engine.is_running()) == (1, False)
        assert server.log.splitlines()[-1].startswith("autodeploy: error: the engine's process was ended by signal 9")
        assert "Traceback" not in server.log


def test_when_the_server_is_killed_the_engine_exits_even_within_a_step(tiny, tmp_path):
    with in_a_step(tiny, tmp_path / "gate") as (server, engine, whole, _):
        server.process.kill()
        with pytest.raises(ConnectionError):
            whole.getresponse()
        wait_until_gone(engine)
        assert "The server's process has died" in server.log


@pytest.mark.parametrize(
    "send",
    [
        lambda server, engine: os.killpg(server.pid, signal.SIGINT),
        lambda server, engine: os.killpg(server.pid, signal.SIGTERM),
        lambda server, engine: engine.terminate(),
    ],
    ids=["Ctrl-C", "SIGTERM to both", "SIGTERM to the engine"],
)
def test_a_signal_lets_open_requests_finish(tiny, tmp_path, send):
    with in_a_step(tiny, tmp_path / "gate") as (server, engine, whole, chunks):
        send(server.process, engine)
        server.wait_to_say("Draining 2")
        (tmp_path / "gate").touch()
        assert len(json.load(whole.getresponse())["choices"][0]["token_ids"]) == 5
        assert sum(len(chunk["choices"][0]["token_ids"]) for chunk in chunks) == 5
        assert (server.process.wait(60), engine.is_running()) == (0, False)
        assert "Traceback" not in server.log


def test_an_engine_that_is_frozen_does_not_outlive_the_drain(tiny):
    with served(tiny, "--drain-seconds=0") as server:
        engine = child_of(server.process)
        engine.suspend()
        server.process.terminate()
        assert (server.process.wait(60), engine.is_running()) == (0, False)


@pytest.mark.parametrize(
    ("end", "code", "said"),
    [
        (lambda server, engine: os.killpg(server.pid, signal.SIGINT), 130, ""),
        (lambda server, engine: server.terminate(), 143, ""),
        (lambda server, engine: server.kill(), -9, "The server's process has died"),
        (lambda server, engine: engine.kill(), 1, "autodeploy: error: the engine's process was ended by signal 9"),
    ],
    ids=["Ctrl-C", "SIGTERM", "the server is killed", "the engine is killed"],
)
def test_no_process_is_left_by_an_end_while_the_model_loads(tiny, tmp_path, end, code, said):
    command = [*gated("LLM.__init__", tmp_path / "gate"), "serve", tiny, "--port=0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, preexec_fn=as_from_a_terminal, **pipes) as server:
        assert server.stdout.readline() == "At the gate\n"
        assert server.stderr.readline().startswith("Listening on")
        end(server, engine := child_of(server))
        lines = server.communicate(timeout=60)[1].splitlines()
    wait_until_gone(engine)
    assert (server.returncode, [line[: len(said)] for line in lines]) == (code, [said] if said else [])


def over_socket(path, route, body=None):
    """The connection of a request that has been sent to a Unix socket."""
    connection = http.client.HTTPConnection("localhost")
    connection.sock = socket.socket(socket.AF_UNIX)
    connection.sock.connect(str(path))
    connection.request("GET" if body is None else "POST", route, body and json.dumps(body))
    return contextlib.closing(connection)


def answer_on(connection):
    response = connection.getresponse()
    return response.status, json.load(response)


@pytest.mark.parametrize("loads", [True, pytest.param(False, marks=pytest.mark.thorough)])
def test_a_configured_server_listens_while_it_loads_and_requests_wait(tiny, tmp_path, loads):
    path, config = tmp_path / "s", tmp_path / "serve.yaml"
    length = 100 if loads else 999999
    config.write_text(
        f"model: {tiny}\nuds: {path}\nroot-path: /llm\nserved-model-name: [a, b]\nmax-model-len: {length}"
    )
    with socket.socket(socket.AF_UNIX) as abandoned:
        abandoned.bind(str(path))
    command = [*gated("LLM.__init__", tmp_path / "gate"), "serve", "--config", config]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr.readline().startswith(f"Listening on unix:{path}.")
            with over_socket(path, f"/llm{COMPLETE}", BODY | {"model": "b"}) as waiting:
                with over_socket(path, "/llm/health") as health:
                    status, state = answer_on(health)
                assert (status, state["status"]) == (503, "loading")
                (tmp_path / "gate").touch()
                status, answer = answer_on(waiting)
            if loads:
                assert (status, answer["model"], len(answer["choices"][0]["token_ids"])) == (200, "b", 5)
                with over_socket(path, "/health") as health:
                    assert answer_on(health) == (200, {"status": "ok"})
            else:
                assert (status, answer["error"]["code"], server.wait(60)) == (503, "engine_failed", 1)
        finally:
            server.terminate()
        log = server.communicate(timeout=60)[1]
    assert (server.returncode, path.exists(), "Traceback" in log) == (int(not loads), False, False)
    assert ("Context length: 100 tokens" if loads else "autodeploy: error: max_seq_len is 999999") in log


def test_an_error_at_the_start_is_the_one_message(tiny):
    command = [sys.executable, "-m", "autodeploy", "serve", tiny, "--port=0", "--max-seq-len=999999"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    [line] = [line for line in done.stderr.splitlines() if not line.startswith("Listening on")]
    assert (done.returncode, line.startswith("autodeploy: error: max_seq_len is 999999")) == (1, True)


def test_images_seeds_and_metrics_reach_across_and_only_the_server_has_a_port(tmp_path):
    save_llava(tmp_path)
    image = {"type": "image_url", "image_url": {"url": data_url(picture(0))}}
    body = {"messages": conversation(image), "max_tokens": 8, "return_token_ids": True}
    with LLM(tmp_path, seed=3) as llm, served(tmp_path, "--seed=3") as server:
        [expected] = llm.chat(conversation(picture(0)), SamplingParams(max_tokens=8, temperature=1))
        assert server.ask(CHAT, body)[1]["choices"][0]["token_ids"] == expected.outputs[0].token_ids
        metrics = server.metrics()
        assert metrics["vllm:generation_tokens_total"] == len(expected.outputs[0].token_ids)
        assert metrics["autodeploy:engine_process_resident_memory_bytes"] > 0
        assert [found for found in child_of(server.process).net_connections("all") if found.laddr] == []


AFTER_CUDA = """
import sys
from autodeploy.base import device
from autodeploy.cli.main import main

device.has_started_cuda = lambda: True
sys.exit(main())
"""


def test_a_server_that_has_started_cuda_does_not_fork_its_engine(tiny):
    with served(tiny, command=[sys.executable, "-c", AFTER_CUDA]) as server:
        family = psutil.Process(server.process.pid).children()
        assert any("spawn_main" in " ".join(process.cmdline()) for process in family)
        assert server.ask(COMPLETE, BODY)[0] == 200
        assert "Loading" in server.log  # The engine's line.
        server.process.terminate()
        assert server.process.wait(60) == 0
        for process in family:
            wait_until_gone(process)


TOKENIZER = """
from transformers import PreTrainedTokenizerFast

class Shouting(PreTrainedTokenizerFast):
    def decode(self, *args, **options):
        return super().decode(*args, **options).upper()
"""


def test_a_tokenizer_whose_class_comes_from_the_checkpoint(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    (folder / "shouting.py").write_text(TOKENIZER)
    file = folder / "tokenizer_config.json"
    named = {"tokenizer_class": "Shouting", "auto_map": {"AutoTokenizer": [None, "shouting.Shouting"]}}
    file.write_text(json.dumps(json.loads(file.read_text()) | named))
    with served(folder, "--trust-remote-code", env=os.environ | {"HF_MODULES_CACHE": str(tmp_path)}) as server:
        assert server.ask(COMPLETE, {"prompt": "x", "regex": "abc"})[1]["choices"][0]["text"] == "ABC"


def test_two_ranks_under_torchrun(tiny):
    torchrun = "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    with served(tiny, "--world-size=2", command=[sys.executable, "-m", *torchrun, "-m", "autodeploy"]) as server:
        family = psutil.Process(server.process.pid).children(recursive=True)
        assert len(server.ask(COMPLETE, BODY)[1]["choices"][0]["token_ids"]) == 5
        server.process.terminate()
        for process in family:
            wait_until_gone(process)
        assert (server.log.count("Serving on"), "Draining" in server.log) == (1, True)


def test_two_ranks_fail_the_health_check_when_one_is_lost(tiny):
    with served(tiny, "--world-size=2") as server:
        rank = child_of(child_of(server.process))
        assert server.ask(COMPLETE, BODY)[0] == 200
        rank.kill()
        while (answer := server.ask("/health"))[0] == 200:
            time.sleep(0.05)
        assert (answer[0], "rank" in answer[1]["error"]["message"]) == (503, True)


def test_two_ranks_end_with_a_server_that_is_killed(tiny):
    with served(tiny, "--world-size=2") as server:
        family = psutil.Process(server.process.pid).children(recursive=True)
        assert len(family) == 2
        server.process.kill()
        for process in family:
            wait_until_gone(process)
