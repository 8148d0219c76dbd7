"""Adapters that a request's `model` chooses."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from fastapi.testclient import TestClient

from autodeploy import LoRARequest, SamplingParams
from autodeploy.serve import create_app
from autodeploy.serve.config import LoraModule, ServerConfig
from tests.serve.adapters import GREEDY, ids_from, refusal
from tests.serve.hosting import CHAT, COMPLETE, MESSAGES

BODIES = {
    COMPLETE: GREEDY,
    CHAT: {"messages": MESSAGES, "max_tokens": 8, "temperature": 0},
    "/v1/messages": {"messages": MESSAGES, "max_tokens": 8, "temperature": 0},
    "/v1/responses": {"input": MESSAGES, "max_output_tokens": 8, "temperature": 0},
    "/inference/v1/generate": {"token_ids": [1], "sampling_params": {}},
    "/v1/messages/count_tokens": {"messages": MESSAGES},
    "/tokenize": {"prompt": "a"},
    "/detokenize": {"tokens": [1]},
}


@pytest.fixture(scope="module")
def client(adaptable, adapters):
    modules = {name: adapters.folder / name for name in adapters.ids}
    with TestClient(create_app(adaptable, served_model_name="base", lora_modules=modules)) as opened:
        yield opened


def test_more_adapters_than_slots_each_answer_as_peft(client, adapters, plain):
    expected = adapters.ids | {"base": ids_from(TestClient(create_app(plain)))}
    assert len(set(map(tuple, expected.values()))) == 4
    names = list(expected) * 3
    with ThreadPoolExecutor(len(names)) as threads:
        assert list(threads.map(lambda name: ids_from(client, name), names)) == [expected[name] for name in names]
    assert ids_from(client) == expected["base"]


def test_each_chat_api_runs_the_adapter(client, adaptable, adapters):
    params = SamplingParams(max_tokens=8, temperature=0)
    [base], [adapted] = (
        adaptable.chat(MESSAGES, params, lora_request=each)
        for each in (None, LoRARequest("a", 1, adapters.folder / "a"))
    )
    assert base.outputs[0].text != adapted.outputs[0].text
    for path in (CHAT, "/v1/messages", "/v1/responses"):
        answer = client.post(path, json=BODIES[path] | {"model": "a"}).json()
        assert answer["model"] == "a"
        assert json.dumps(adapted.outputs[0].text) in json.dumps(answer)


@pytest.mark.parametrize("path", BODIES)
def test_an_unknown_name_is_never_answered(client, path):
    assert client.post(path, json=BODIES[path] | {"model": "a"}).status_code == 200
    assert refusal(client.post(path, json=BODIES[path] | {"model": "A"})) == (
        404,
        "The model 'A' does not exist. This server has 'base', 'a', 'b', 'c'",
    )


def test_they_are_listed_after_their_base(client, adapters):
    cards = client.get("/v1/models").json()["data"]
    assert [(card["id"], card.get("parent")) for card in cards] == [("base", None), *((name, "base") for name in "abc")]
    assert client.get("/v1/models/b").json() == cards[2]
    assert cards[2]["root"] == str(adapters.folder / "b")


def test_a_damaged_one_fails_only_its_own_requests_until_it_is_mended(
    adaptable, adapters, tmp_path, caplog, monkeypatch
):
    shutil.copytree(adapters.folder / "a", tmp_path / "cut")
    weights = tmp_path / "cut" / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    modules = {"cut": tmp_path / "cut", "absent": tmp_path / "absent", "b": adapters.folder / "b"}
    with TestClient(create_app(adaptable, lora_modules=modules)) as client, ThreadPoolExecutor(6) as threads:
        assert "The adapter 'cut' cannot be used" in caplog.text
        for name, cause in {"cut": "truncated or damaged", "absent": "does not exist"}.items():
            status, message = refusal(client.post(COMPLETE, json=GREEDY | {"model": name}))
            assert status == 400
            assert cause in message

        library, is_reading, may_end = (
            adaptable.engine_client.input_processor.adapters,
            threading.Event(),
            threading.Event(),
        )
        pin = library.pin
        monkeypatch.setattr(library, "pin", lambda request: (is_reading.set(), may_end.wait(), pin(request)))
        shutil.copytree(adapters.folder / "a", tmp_path / "cut", dirs_exist_ok=True)
        waiting = [threads.submit(ids_from, client, "cut") for _ in range(6)]  # More than a lane has threads.
        try:
            is_reading.wait()
            assert ids_from(client, "b") == adapters.ids["b"]
            assert not any(each.done() for each in waiting)
        finally:
            may_end.set()
        assert [each.result() for each in waiting] == [adapters.ids["a"]] * 6
        shutil.rmtree(tmp_path / "cut")
        assert ids_from(client, "cut") == adapters.ids["a"]


def test_the_forms_of_lora_modules():
    given = ["a=x=y,z", {"name": "b", "path": "p", "base_model_name": "m", "is_3d_lora_weight": False}]
    assert ServerConfig(lora_modules=given).modules == (LoraModule("a", "x=y,z"), LoraModule("b", "p", "m"))


@pytest.mark.parametrize(
    ("modules", "message"),
    [
        ("a=b", "must be a dict of names and paths, or a list"),
        *(([bad], "must be NAME=PATH") for bad in ("a", "a=", "=b", '{"name": "a=b"', {"name": "a", "pth": "b"}, 3)),
        (["a=b", "a=c"], "has the name 'a' twice"),
        (["base=b"], "is a name of the base model"),
    ],
)
def test_bad_lora_modules_stop_the_start(adaptable, modules, message):
    with pytest.raises(ValueError, match=message):
        create_app(adaptable, served_model_name="base", lora_modules=modules)


def test_they_need_an_engine_that_takes_them(plain):
    with pytest.raises(ValueError, match="needs an engine with enable_lora"):
        create_app(plain, lora_modules={"a": "b"})
