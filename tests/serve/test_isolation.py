"""No request holds up or harms another."""

import json
import threading

import pytest

from autodeploy.serve import gate, translate
from tests.serve.fuzz import fuzz
from tests.serve.hosting import CHAT, COMPLETE, MESSAGES, hosted

SMALL = {"prompt": "x", "max_tokens": 1}
LARGE = SMALL | {"max_tokens": 2, "user": "a" * 2**17}


def test_random_requests_and_schemas(plain):
    statuses, problems = fuzz(plain, range(120))
    assert not problems
    assert min(statuses[200], statuses[400]) > 20


@pytest.mark.parametrize("item", [[], {}, {"a": 1}], ids=str)
def test_a_body_of_many_containers_is_refused_unparsed_unless_they_are_text(plain, item):
    many = [item] * (2**17 + 1)
    with hosted(plain) as server:
        status, body = server.ask(COMPLETE, SMALL | {"suffix": "\\", "user": many})
        assert (status, "131,072 arrays, objects and fields" in body["error"]["message"]) == (400, True)
        assert server.ask(COMPLETE, SMALL | {"user": '"' + json.dumps(many)})[0] == 200


def test_large_bodies_take_turns_within_a_limit_and_small_ones_pass_them(plain, monkeypatch):
    has_begun, may_go_on = threading.Event(), threading.Event()

    def encode(body, *args, real=translate.encode):
        if body.max_tokens == LARGE["max_tokens"]:
            has_begun.set()
            may_go_on.wait()
        return real(body, *args)

    monkeypatch.setattr(translate, "encode", encode)
    monkeypatch.setattr(gate, "_LARGEST_BODIES_HELD", 1)
    with hosted(plain, max_body_bytes=2**18) as server:
        try:
            with server.sent(COMPLETE, LARGE) as first:
                assert has_begun.wait(60)
                assert [server.ask(COMPLETE, body)[0] for body in (SMALL, LARGE)] == [200, 429]
                may_go_on.set()
                assert first.getresponse().status == 200
        finally:
            may_go_on.set()
        assert [server.ask(COMPLETE, body)[0] for body in (SMALL, LARGE)] == [200, 200]


def test_long_lists_are_refused_unparsed_but_for_token_ids(plain):
    many = [1] * (2**18 + 2)
    with hosted(plain) as server:
        status, body = server.ask(CHAT, {"messages": MESSAGES, "chat_template_kwargs": {"many": many}})
        assert (status, "262,144 items" in body["error"]["message"]) == (400, True)
        assert server.ask(COMPLETE, SMALL | {"prompt": many, "truncate_prompt_tokens": 9})[0] == 200


def test_a_namespace_is_limited_before_it_is_repeated_in_its_tools_names(agent_server):
    namespace = {"type": "namespace", "name": "n" * 257, "tools": [{"type": "function", "name": "f"}]}
    status, body = agent_server.ask("/v1/responses", {"input": "Hi", "tools": [namespace]})
    assert (status, body["error"]["message"]) == (400, "tools: a namespace's name is over the limit of 256")
