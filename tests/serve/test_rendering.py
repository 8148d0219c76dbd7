"""A chat that is slow to render holds up nobody, and ends with its client, its allowance or the server."""

import asyncio
import contextlib
import json
import signal
import sys
import threading

import pytest

from autodeploy.base.allowance import Allowance, OverAllowance
from autodeploy.chat import prompt
from autodeploy.serve import translate
from autodeploy.serve.clients import Client
from autodeploy.serve.preparers import Preparers
from benchmarks.lib.served import served
from tests.llava import data_url, picture
from tests.serve.hosting import CHAT, COMPLETE, MESSAGES, hosted

# For a long chat it would run for years, and without calling anything.
ENDLESS = (
    "{% if messages | length > 50 %}" + "{% for _ in messages %}" * 9 + "{% endfor %}" * 9 + "{% endif %}"
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}>"
)
LONG = {"messages": MESSAGES * 100, "max_tokens": 1}
SHORT = {"messages": MESSAGES, "max_tokens": 1}
PADDING = {"user": "a" * 2**17}
A_DAY = 86400


@pytest.fixture
def slow_lane(monkeypatch):
    """Events for a rendering there: it has begun, and it has ended."""
    has_begun, has_ended, real = threading.Event(), threading.Event(), prompt.render

    def render(*args, **options):
        if "slow-chats" not in threading.current_thread().name:
            return real(*args, **options)
        try:
            has_begun.set()
            return real(*args, **options)
        finally:
            has_ended.set()

    monkeypatch.setattr(prompt, "render", render)
    return has_begun, has_ended


@pytest.mark.parametrize("path", [CHAT, "/v1/messages/count_tokens"])
def test_others_pass_it_and_it_ends_when_its_client_leaves(plain, slow_lane, path):
    has_begun, has_ended = slow_lane
    with hosted(plain, chat_template=ENDLESS, max_render_seconds=A_DAY) as server:
        with server.sent(path, LONG | PADDING):
            assert has_begun.wait(60)
            assert [server.ask(path, body)[0] for body in (SHORT, SHORT | PADDING)] == [200, 200]
            assert not has_ended.is_set()
        assert has_ended.wait(60)


def test_it_is_refused_when_its_time_is_used_up(plain):
    with hosted(plain, chat_template=ENDLESS, max_render_seconds=1) as server:
        status, body = server.ask(CHAT, LONG)
        assert (status, body["error"]["param"]) == (400, "messages")
        assert "--max-render-seconds" in body["error"]["message"]
        assert server.ask(CHAT, SHORT)[0] == 200


def test_one_that_is_slow_and_within_its_time_is_answered(plain, slow_lane):
    slow = (
        "{% for _ in range(99999 if messages | length > 50 else 0) %}{% for _ in range(40) %}{% endfor %}{% endfor %}"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("autodeploy.serve.preparers._SECONDS_OF_A_QUICK_RENDERING", 0)
        patch.setattr("autodeploy.base.allowance._SECONDS_BETWEEN_LOOKS", 0.001)
        with hosted(plain, chat_template=slow + "{% for m in messages %}{{ m.content }}{% endfor %}") as server:
            status, body = server.ask("/tokenize", {"messages": LONG["messages"]})
    assert (status, body["tokens"], slow_lane[0].is_set()) == (200, plain.tokenizer.encode("Hello é" * 100), True)


def test_it_gets_an_error_when_the_server_has_drained(plain, slow_lane, monkeypatch):
    has_begun, has_ended = slow_lane
    monkeypatch.setattr(plain, "shutdown", lambda: None)
    with hosted(plain, 0, chat_template=ENDLESS, max_render_seconds=A_DAY) as server, server.sent(CHAT, LONG) as sent:
        assert has_begun.wait(60)
        server.server.should_exit = True
        response = sent.getresponse()
        assert (response.status, json.load(response)["error"]["code"]) == (503, "engine_failed")
        assert has_ended.wait(60)


# The command, with a tokenizer that never returns: Python cannot interrupt native code either.
STUCK = """
import sys, threading
from autodeploy.cli.main import main
from autodeploy.serve import translate

def encode(*_):
    print("Tokenising", flush=True)
    threading.Event().wait()

translate.encode = encode
sys.exit(main())
"""


def test_sigterm_ends_a_server_whose_thread_cannot_be_stopped(tiny):
    with served(tiny, "--drain-seconds=0", command=[sys.executable, "-c", STUCK]) as server:
        with server.sent(CHAT, SHORT) as sent:
            server.wait_to_say("Tokenising")
            server.process.send_signal(signal.SIGTERM)
            assert sent.getresponse().status == 503
        assert server.process.wait(60) == 0
        assert "Exiting without waiting" in server.log


@pytest.mark.parametrize(
    "costly",
    [
        {"user": "a" * 2**21},
        {"regex": "a"} | PADDING,
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": data_url(picture(0))}]}]}
        | PADDING,
    ],
    ids=["huge", "grammar", "image"],
)
def test_a_large_body_does_not_wait_for_a_costlier_kind(plain, monkeypatch, costly):
    has_begun, may_go_on = threading.Event(), threading.Event()

    def encode(body, *args, real=translate.encode):
        if body.seed:
            has_begun.set()
            may_go_on.wait()
        return real(body, *args)

    monkeypatch.setattr(translate, "encode", encode)
    with hosted(plain) as server, contextlib.ExitStack() as stack:
        stack.callback(may_go_on.set)
        stack.enter_context(server.sent(CHAT, SHORT | costly | {"seed": 1}))
        assert has_begun.wait(60)
        assert server.ask(COMPLETE, {"prompt": "x", "max_tokens": 1} | PADDING)[0] == 200


def test_clients_take_turns_in_a_lane():
    preparers, order = Preparers(1), []

    async def prepare(name):
        async with preparers.turn(Client(name.encode(), has_pool=False), 2**17) as turn:
            await turn.run(lambda: order.append(name))

    async def prepare_all():
        await asyncio.gather(*map(prepare, "aaaabc"))

    asyncio.run(prepare_all())
    assert "".join(order) == "abcaaa"


def test_a_clients_images_do_not_wait_for_another_clients():
    preparers, may_end = Preparers(1), threading.Event()

    async def prepare(name, work):
        async with preparers.turn(Client(name, has_pool=False), 100) as turn:
            return await turn.run(work, has_images=True)

    async def prepare_all():
        slow = [prepare(b"a", lambda: may_end.wait(20)) for _ in range(5)]
        return await asyncio.gather(*slow, prepare(b"b", may_end.set))

    assert asyncio.run(prepare_all())[:5] == [True] * 5


@pytest.mark.parametrize("stage", ["shielding.hidden", "history.arranged", "rendering.knows_role"])
def test_every_stage_of_a_prompt_ends_with_its_allowance(plain, monkeypatch, stage):
    def endless(*_, **__):
        while True:
            pass

    monkeypatch.setattr(f"autodeploy.chat.{stage}", endless)
    messages = [{"role": "developer", "content": "Be brief."}, *MESSAGES]
    with pytest.raises(OverAllowance):
        Allowance(0).run(lambda: plain.engine_client.encoder.encode_chat(messages))
