"""Two replicas on a real local Ray."""

import json
import os
import signal
import socket
import sys
import time

import psutil

from autodeploy import SamplingParams
from autodeploy.cli.main import main
from benchmarks.lib.served import events, served
from benchmarks.serving import load as serve_load
from tests.paths import ROOT
from tests.scale.ray_processes import SECONDS_TO_EXIT, ray_environment, ray_timeout, run_with_ray
from tests.serve.adapters import GREEDY, save_adapter
from tests.serve.hosting import COMPLETE

pytestmark = ray_timeout
PRIVATE = {"prompt": "private " * 5, "max_tokens": 1}


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_served_replicas(tiny, tiny_draft, plain, tmp_path):
    jobs = serve_load.make_jobs(plain, 60, 12)
    arguments = [tiny, "--draft", tiny_draft, "--draft-len=3", "--replicas=2"]
    arguments += ["--speculative-config", json.dumps({"suffix_drafts": {"max_draft_len": 16}})]
    arguments += ["--override-generation-config", json.dumps({"presence_penalty": 0.0, "max_new_tokens": 121})]
    adapted = save_adapter(tiny, tmp_path / "adapter", 1)
    arguments += ["--enable-lora", "--lora-modules", f"tuned={os.path.relpath(tmp_path / 'adapter')}"]
    # A flat distribution over whole characters, where only a prediction could give many right drafts in a row.
    asked = {"prompt": "x", "max_tokens": 40, "temperature": 2, "seed": 1, "trace": True}
    asked["logit_bias"] = dict.fromkeys(range(94, 256), -100)
    with ray_environment(tmp_path) as environment, served(*arguments, env=environment) as server:
        assert serve_load.run_jobs(server, jobs, 8) == {"finished": 42, "dropped": 12, "malformed": 6}
        assert "override_generation_config: presence_penalty=0.0, max_new_tokens=121" in server.log
        for _ in range(4):
            assert server.ask(COMPLETE, GREEDY | {"model": "tuned"})[1]["choices"][0]["token_ids"] == adapted
        limited = server.ask(COMPLETE, {"prompt": "x", "max_tokens": 999, "ignore_eos": True})[1]
        assert limited["usage"]["completion_tokens"] == 121
        usages = [server.ask(COMPLETE, PRIVATE, Authorization=f"Bearer {key}")[1]["usage"] for key in "abcaaa"]
        cached = [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages]
        assert (cached[:3], max(cached)) == ([0, 0, 0], 32)
        [unaided] = server.ask(COMPLETE, asked)[1]["choices"]
        prediction = {"type": "content", "content": unaided["text"]}
        [aided] = server.ask(COMPLETE, asked | {"prediction": prediction})[1]["choices"]
        assert (aided["text"], max(len(step["accepted"]) for step in aided["trace"])) == (unaided["text"], 16)
        with server.sent("/metrics") as connection:
            counts = [
                line
                for line in connection.getresponse()
                if line.startswith(b"vllm:spec_decode_num_accepted_tokens_total")
            ]
        assert [float(line.split()[-1]) > 0 for line in counts] == [True, True]

        family = psutil.Process(server.process.pid).children(recursive=True)
        listening = {
            connection.laddr.ip
            for process in family
            for connection in process.net_connections()
            if connection.status == "LISTEN"
        }
        assert listening <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
        with server.sent(COMPLETE, {"prompt": "x", "max_tokens": 120, "n": 16, "stream": True}) as connection:
            response = connection.getresponse()
            server.process.send_signal(signal.SIGTERM)
            assert sum(chunk["choices"][0]["finish_reason"] == "length" for chunk in events(response)) == 16
        assert server.process.wait(SECONDS_TO_EXIT) == 0
        deadline = time.monotonic() + SECONDS_TO_EXIT
        while running := [process for process in family if is_running(process)]:
            assert time.monotonic() < deadline, f"these outlived the server: {running}"
            time.sleep(0.1)


def test_a_cluster_that_is_not_there_is_named(capsys):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        assert main(["serve", "model", "--replicas=2", "--ray-address", address]) == 1
    assert f"Ray at {address} cannot be reached" in capsys.readouterr().err


def test_a_batch_survives_a_killed_replica(tiny, tiny_draft, plain, tmp_path):
    """`killed_replica` also runs the command against its Ray, by address."""
    command = [sys.executable, "-m", "tests.scale.killed_replica", tiny, tiny_draft]
    with ray_environment(tmp_path) as environment:
        output = run_with_ray(command, cwd=ROOT, env=environment)
    rows, lines = next(json.loads(line) for line in output.splitlines() if line.startswith("[["))

    assert sorted(row["number"] for row in rows) == list(range(240))
    [bad] = [row for row in rows if row["error"]]
    assert (bad["number"], bad["generated_text"], "empty" in bad["error"]) == (7, None, True)
    rows.remove(bad)
    params = [SamplingParams(max_tokens=40, temperature=0.8, seed=row["number"]) for row in rows]
    expected = plain.generate([row["prompt"] for row in rows], params)
    assert [(row["generated_tokens"], row["generated_text"]) for row in rows] == [
        (result.outputs[0].token_ids, result.outputs[0].text) for result in expected
    ]
    assert sum(json.loads(row["details"])["metrics"]["accepted"] for row in rows) > 1000

    expected = plain.chat([[{"role": "user", "content": f"Line {n}"}] for n in range(5)], SamplingParams(max_tokens=8))
    assert [json.loads(line)["token_ids"] for line in lines] == [result.outputs[0].token_ids for result in expected]
