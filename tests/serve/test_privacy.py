"""No client learns of another's text."""

import logging

import pytest
from fastapi.testclient import TestClient

from autodeploy import LLM, SamplingParams, grammar
from autodeploy.cli import serve
from autodeploy.cli.main import _parser
from autodeploy.serve import create_app
from tests.serve.hosting import CHAT, COMPLETE

TEXT = "My PIN is 417. Please remind me of it tomorrow."
TURN = [{"role": "user", "content": TEXT}]
ROUTES = {
    COMPLETE: ({"prompt": TEXT, "max_tokens": 1}, ["prompt_tokens_details", "cached_tokens"]),
    CHAT: ({"messages": TURN, "max_tokens": 1}, ["prompt_tokens_details", "cached_tokens"]),
    "/v1/responses": ({"input": TURN, "max_output_tokens": 1}, ["input_tokens_details", "cached_tokens"]),
    "/v1/messages": ({"messages": TURN, "max_tokens": 1}, ["cache_read_input_tokens"]),
}


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def is_cached(client, headers=None, path=COMPLETE, **fields):
    body, names = ROUTES[path]
    found = client.post(path, json=body | fields, headers=headers).raise_for_status().json()["usage"]
    for name in names:
        found = found[name]
    return found > 0


@pytest.mark.parametrize("path", ROUTES)
def test_a_prefix_is_cached_for_its_own_credential_and_salt_alone(plain, path):
    strangers = [
        (bearer("alice"), None),
        (bearer("bob"), None),
        ({"x-api-key": "carol"}, None),
        ({"Authorization": "Basic ZGF2ZTpw"}, None),
        ({}, None),
        (bearer("alice") | {"x-api-key": "bob"}, None),
        (bearer("alice"), "a"),
        (bearer("bob"), "a"),
        (bearer("alic"), "ea"),
        (bearer("alice"), "null"),
        ({}, "alice"),
    ]
    with TestClient(create_app(plain)) as client:
        for is_known in (False, True):
            hits = [is_cached(client, headers, path, cache_salt=salt) for headers, salt in strangers]
            assert hits == [is_known] * len(strangers)
        assert is_cached(client, {"x-api-key": "alice"}, path)
        assert is_cached(client, {"Authorization": "bearer  carol", "x-api-key": "carol"}, path)


def test_callers_without_a_credential_are_apart_by_address_and_from_the_program(plain):
    plain.generate(TEXT, SamplingParams(max_tokens=1))
    app = create_app(plain)
    callers = ("10.0.0.1", 1), ("10.0.0.2", 1), ("10.0.0.1", 2)  # Only names: the test client opens no socket.
    assert [is_cached(TestClient(app, client=caller)) for caller in callers] == [False, False, True]
    assert [is_cached(TestClient(app, client=caller), bearer("a")) for caller in callers] == [False, True, True]


def test_no_credential_reaches_the_engine_or_the_log(plain, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG, "autodeploy")
    salts, prepare = [], plain.engine_client.prepare

    def recording(prompt, *args, **options):
        salts.append(prompt.cache_salt)
        return prepare(prompt, *args, **options)

    monkeypatch.setattr(plain.engine_client, "prepare", recording)
    for _ in range(2):
        with TestClient(create_app(plain)) as client:
            is_cached(client, bearer("hunter-two"), cache_salt="pepper")
            metrics = client.get("/metrics").text
    assert len(set(salts)) == 2  # So it is no plain hash, which a guess could be checked against.
    assert not any(word in text for word in ("hunter", "pepper") for text in (*salts, caplog.text, metrics))


def test_a_grammar_is_checked_anew_for_each_client(plain, monkeypatch):
    trials = []
    monkeypatch.setattr(grammar, "tried", lambda *args, **options: trials.append(args) or ("", ""))
    counts = []
    with TestClient(create_app(plain)) as client:
        for key in "aab":
            is_cached(client, bearer(key), regex="417|secret")
            counts.append(len(trials))
    assert counts == [1, 1, 2]


@pytest.fixture(scope="module")
def drafting(tiny):
    with LLM(tiny, speculative_config={"method": "suffix", "max_draft_len": 8}) as llm:
        yield llm


@pytest.mark.parametrize("has_pools", [False, True])
def test_no_client_drafts_from_anothers_text(drafting, has_pools):
    asked = {"prompt": "code", "max_tokens": 30, "temperature": 0, "trace": True}
    drafting.generate("code", SamplingParams(max_tokens=30))
    with TestClient(create_app(drafting, pool_per_credential=has_pools)) as client:

        def trace(headers, **fields):
            return client.post(COMPLETE, json=asked | fields, headers=headers).json()["choices"][0]["trace"]

        alone = trace(bearer("alice"))
        assert len(alone) > 8
        assert [trace(bearer("bob")), trace({}), trace({}), trace(bearer("alice"), cache_salt="a")] == [alone] * 4
        again = trace(bearer("alice"))
        assert len(again) < 6 if has_pools else again == alone


@pytest.mark.parametrize(
    ("flags", "has_pools"),
    [
        (["--draft=auto"], False),
        (["--draft=some/model", '--speculative-config={"suffix_drafts": true}'], False),
        (["--draft=auto", '--speculative-config={"is_public_pool": true}'], True),
        (["--draft=some/model", '--speculative-config={"suffix_drafts": {"is_public_pool": true}}'], True),
    ],
)
def test_the_command_has_pools_only_if_they_are_asked_for(flags, has_pools):
    assert serve._server_options(_parser().parse_args(["serve", "model", *flags]))["pool_per_credential"] == has_pools


def test_pools_need_an_engine_that_has_them(plain):
    with pytest.raises(ValueError, match="pool_per_credential needs an LLM that has suffix drafts"):
        create_app(plain, pool_per_credential=True)
