"""Two replicas on a real local Ray."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from autodeploy import SamplingParams
from autodeploy.cli.main import main
from autodeploy.serve.process import bind
from benchmarks import serve_load
from benchmarks.served import events, served
from tests.serve.hosting import COMPLETE
from tests.train.runs import ROOT


@pytest.fixture
def confined(tmp_path):
    """An environment for processes that must keep to loopback."""
    attempts = tmp_path / "attempts"
    yield os.environ | {"PYTHONPATH": str(Path(__file__).with_name("loopback_only")), "ATTEMPTS": str(attempts)}
    assert not attempts.exists(), attempts.read_text()


def test_served_replicas(tiny, tiny_draft, plain, confined):
    jobs = serve_load.make_jobs(plain, 60, 12)
    with served(tiny, "--draft", tiny_draft, "--draft-len=3", "--replicas=2", env=confined) as server:
        assert serve_load.run_jobs(server, jobs, 8) == {"finished": 42, "dropped": 12, "malformed": 6}
        with server.sent("/metrics") as connection:
            counts = [
                line
                for line in connection.getresponse()
                if line.startswith(b"vllm:spec_decode_num_accepted_tokens_total")
            ]
        assert [float(line.split()[-1]) > 0 for line in counts] == [True, True]

        family = psutil.Process(server.process.pid).children(recursive=True)
        listening = {own.laddr.ip for process in family for own in process.net_connections() if own.status == "LISTEN"}
        assert listening <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
        with server.sent(COMPLETE, {"prompt": "x", "max_tokens": 120, "n": 16, "stream": True}) as connection:
            response = connection.getresponse()
            server.process.send_signal(signal.SIGTERM)
            assert sum(chunk["choices"][0]["finish_reason"] == "length" for chunk in events(response)) == 16
        assert server.process.wait(90) == 0
        assert not [own for own in psutil.wait_procs(family, 30)[1] if own.status() != psutil.STATUS_ZOMBIE]


def test_a_cluster_that_is_not_there_is_named(capsys):
    with bind("127.0.0.1", 0) as deaf:
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        assert main(["serve", "model", "--replicas=2", "--ray-address", address]) == 1
    assert f"Ray at {address} cannot be reached" in capsys.readouterr().err


def test_a_batch_survives_a_killed_replica(tiny, tiny_draft, plain, confined):
    """`killed_replica` also runs the command against its Ray, by address."""
    command = [sys.executable, "-m", "tests.serve.killed_replica", tiny, tiny_draft]
    done = subprocess.run(command, cwd=ROOT, env=confined, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr[-4000:]
    rows, lines = next(json.loads(line) for line in done.stdout.splitlines() if line.startswith("[["))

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
