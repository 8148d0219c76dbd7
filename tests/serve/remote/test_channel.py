"""The two ends of the channel in one process, where a test can hold the engine up and look at both."""

import contextlib
import pickle
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from starlette.testclient import TestClient

from autodeploy import LLM, SamplingParams
from autodeploy.base.allowance import Allowance, OverAllowance, until_revoked
from autodeploy.base.errors import NotReadyError, portable
from autodeploy.serve import create_app
from autodeploy.serve.app import app_for
from autodeploy.serve.config import ServerConfig
from autodeploy.serve.remote.messages import Channel
from autodeploy.serve.served_model import ServedModel
from autodeploy.serve.service import Service
from autodeploy.text.prompts import Encoded
from tests.chat.scripted import TOOLS
from tests.models import assert_all_pages_free, engine_of, speculative
from tests.serve.hosting import CHAT, COMPLETE, MESSAGES, connected, held
from tests.tokenizer_kinds import KINDS

PROMPT = Encoded(None, [1, 2, 3])


@pytest.fixture
def ends(tiny, tiny_draft):
    with connected(speculative(tiny, tiny_draft)) as pair:
        yield pair


def assert_nothing_is_kept(ends):
    ends.client.metrics("")  # Its answer comes after all earlier commands have been carried out.
    assert_all_pages_free(ends.llm)
    assert (ends.host._requests, ends.client._running, ends.client._replies) == ({}, {}, {})


def seen(result):
    counts = result.metrics.steps, result.metrics.drafted, result.metrics.accepted
    return result.outputs, result.finished, result.prompt_logprobs, result.trace, counts


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"stop": ["a", "e"], "min_tokens": 3, "temperature": 1, "seed": 1},
        {"logprobs": 2, "prompt_logprobs": 1, "trace": True},
        {"regex": "[a-z]{9}", "n": 3, "temperature": 1, "seed": 2},
    ],
    ids=str,
)
def test_outputs_are_those_of_one_process(ends, tiny, tiny_draft, fields):
    params = SamplingParams(max_tokens=20, **fields)
    with speculative(tiny, tiny_draft) as local:
        for streaming in (True, False):
            expected = list(map(seen, local.engine_client.start(PROMPT, params, streaming=streaming)))
            assert list(map(seen, ends.client.start(PROMPT, params, streaming=streaming))) == expected
    assert_nothing_is_kept(ends)


def test_a_refusal_is_not_overtaken_by_a_step_that_ends_its_request(ends, monkeypatch):
    engine = ends.llm.engine_client
    submit, abort = engine.submit, engine.abort

    def refuse(*_):
        raise NotReadyError("it is asleep")

    def abort_in_a_step(sequences):
        abort(sequences)
        submit([])
        engine.wait_until_idle()

    with monkeypatch.context() as patch:
        patch.setattr(engine, "submit", refuse)
        patch.setattr(engine, "abort", abort_in_a_step)
        with pytest.raises(NotReadyError, match="it is asleep"):
            ends.client.start(PROMPT, SamplingParams(), streaming=False).result()
        assert_nothing_is_kept(ends)
    assert ends.client.start(PROMPT, SamplingParams(max_tokens=2), streaming=False).result().finished


def test_a_server_answers_as_in_one_process(agent, agent_model):
    calling = {"messages": MESSAGES, "tools": TOOLS[1:], "tool_choice": "required", "reasoning_effort": "none"}
    requests = [
        (CHAT, calling | {"parallel_tool_calls": False, "max_tokens": 99}),
        (COMPLETE, {"prompt": ["a", "b"], "n": 2, "echo": True, "logprobs": 1}),
        (COMPLETE, {"prompt": ["a", "b"], "regex": "a", "stop_token_ids": agent.tokenizer.encode("a")[-1:]}),
    ]

    def answers(app):
        with TestClient(app) as client:
            found = [client.post(path, json=body | {"seed": 1}).json() for path, body in requests]
        [call] = found[0]["choices"][0]["message"]["tool_calls"]
        return call["function"], found[1]["choices"], found[1]["usage"], found[2]["error"]

    with connected(LLM(agent_model)) as ends:
        service = Service(ends.client, ServedModel.of(ends.llm), ServerConfig())
        assert answers(app_for(service)) == answers(create_app(agent))
        assert_nothing_is_kept(ends)


def test_a_step_is_one_message(ends, monkeypatch):
    sizes, deliver = [], ends.client._deliver
    monkeypatch.setattr(ends.client, "_deliver", lambda rows: sizes.append(len(rows)) or deliver(rows))
    params = SamplingParams(max_tokens=4, speculate=False, ignore_eos=True)
    requests = [ends.client.prepare(Encoded(None, [token]), params, streaming=True) for token in range(5)]
    ends.client.submit(ticket for request in requests for ticket in request.sequences)
    assert [len(list(request.stream)) for request in requests] == [4] * 5
    assert sizes == [5] * 4


def test_an_abort_frees_the_pages(ends):
    with held(ends.llm):
        stream = ends.client.start(PROMPT, SamplingParams(max_tokens=99, n=2, temperature=1), streaming=True)
        stream.abort()
        ends.client.metrics("")
    assert [output.finish_reason for output in stream.result().outputs] == ["abort"] * 2
    assert_nothing_is_kept(ends)


def test_a_grammar_that_is_never_submitted_is_dropped(ends):
    prepared = ends.client.prepare(PROMPT, SamplingParams(regex="a+"), streaming=False)
    assert len(ends.host._requests) == 1
    del prepared
    assert_nothing_is_kept(ends)


def test_a_preparation_ends_with_its_allowance(ends, monkeypatch):
    has_begun, allowance = threading.Event(), Allowance(60)

    def endless(*_):
        has_begun.set()
        for _ in until_revoked(iter(int, 1)):
            time.sleep(0.01)

    monkeypatch.setattr(ends.llm.engine_client.input_processor, "_constraints", endless)
    with ThreadPoolExecutor() as pool:
        work = pool.submit(allowance.run, lambda: ends.client.start(PROMPT, SamplingParams(regex="a"), streaming=False))
        assert has_begun.wait(60)
        assert ends.client.start(PROMPT, SamplingParams(max_tokens=1), streaming=False).result().finished
        allowance.is_revoked = True
        assert isinstance(work.exception(), OverAllowance)
    assert_nothing_is_kept(ends)


def test_a_request_that_cannot_be_started_costs_no_other(ends, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(ends.llm.engine_client.input_processor, "sequences", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            ends.client.start(PROMPT, SamplingParams(n=2, temperature=1), streaming=False).result()
    assert ends.client.start(PROMPT, SamplingParams(max_tokens=1), streaming=False).result().finished
    assert_nothing_is_kept(ends)


def test_a_fault_is_known_before_its_errors_and_passes_with_the_next_step(ends):
    runner = engine_of(ends.llm).runner
    step = runner.execute
    with held(ends.llm) as errors:
        errors.append(RuntimeError("a hiccup"))
    with pytest.raises(RuntimeError, match="a hiccup") as caught:
        ends.client.start(PROMPT, None, streaming=False).result()
    assert (str(ends.client.failure), "in waiting" in caught.value.__notes__[0]) == ("a hiccup", True)
    runner.execute = step
    ends.client.start(PROMPT, SamplingParams(max_tokens=1), streaming=False).result()
    assert ends.client.failure is None


def test_a_shutdown_is_no_loss(ends):
    ends.client.shutdown()
    assert not ends.client.lost.done()
    with pytest.raises(RuntimeError, match="shut down"):
        ends.client.start(PROMPT, None, streaming=False)


def test_a_message_that_is_cut_off_is_the_end():
    data = pickle.dumps(list(range(999)))
    for length in (0, 1, 5, len(data) // 2, len(data) - 1):
        ours, theirs = socket.socketpair()
        with theirs:
            theirs.sendall(data[:length])
        with contextlib.closing(Channel(ours)) as channel, pytest.raises(EOFError):
            channel.receive()


def test_an_error_that_pickling_breaks_keeps_its_message_and_its_kind():
    class Local(FileNotFoundError):
        pass

    copy = pickle.loads(pickle.dumps(portable(Local("no such model"))))
    assert (type(copy), str(copy)) == (OSError, "no such model")


@pytest.mark.parametrize("kind", KINDS)
def test_a_tokenizer_reaches_the_server_unchanged(kind):
    tokenizer = KINDS[kind]()
    tokenizer.add_tokens(["<think>"])
    copy, text = pickle.loads(pickle.dumps(tokenizer)), " say no<think> 世界</s>"
    assert copy.encode(text) == (ids := tokenizer.encode(text))
    assert copy.decode(ids) == tokenizer.decode(ids)
