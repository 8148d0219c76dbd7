"""The trainer's routes, with the engine in the server's process and behind the channel."""

import contextlib
import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from fastapi.testclient import TestClient

from autodeploy import LLM
from autodeploy.factories.checkpoint.reader import Checkpoint
from autodeploy.serve import create_app
from autodeploy.serve.app import app_for
from autodeploy.serve.config import ServerConfig
from autodeploy.serve.served_model import ServedModel
from autodeploy.serve.service import Service
from tests.models import engine_of, save_edited, save_noisy_copy, speculative
from tests.serve.adapters import GREEDY, ids_from, refusal, save_adapter
from tests.serve.hosting import CHAT, COMPLETE, MESSAGES, connected, held

LOAD, UNLOAD, UPDATE = "/v1/load_lora_adapter", "/v1/unload_lora_adapter", "/update_weights_from_disk"
NCCL = "/init_weight_transfer_engine", "/start_weight_update", "/update_weights", "/finish_weight_update"
POSTS = LOAD, UNLOAD, UPDATE, "/sleep", "/wake_up", "/pause", "/resume", "/reset_prefix_cache", "/reset_encoder_cache"
ROUTES = [
    *(("POST", path) for path in (*POSTS, *NCCL)),
    *(("GET", path) for path in ("/is_sleeping", "/is_paused", "/server_info", "/get_world_size")),
]


def choice_from(client):
    return client.post(COMPLETE, json=GREEDY).json()["choices"][0]


@pytest.fixture(scope="module")
def folder(tiny, tiny_draft, adapters, tmp_path_factory):
    root = tmp_path_factory.mktemp("trainer")
    shutil.copytree(adapters.folder, root, dirs_exist_ok=True)
    shutil.copytree(tiny, root / "first")
    shutil.copytree(tiny_draft, root / "draft")
    save_noisy_copy(tiny, root / "next", 0.05)
    save_edited(
        tiny, root / "misfit", lambda tensors: tensors.update({"model.norm.weight": tensors["lm_head.weight"] + 1})
    )
    return root


@pytest.fixture(scope="module")
def after_the_update(folder):
    with LLM(folder / "next") as llm:
        return choice_from(TestClient(create_app(llm)))


@pytest.fixture(scope="module", params=["one process", "two ends"])
def server(request, tiny, tiny_draft, folder):
    with contextlib.ExitStack() as stack:
        llm = stack.enter_context(speculative(tiny, tiny_draft, enable_lora=True, max_loras=2))
        engine = llm.engine_client if request.param == "one process" else stack.enter_context(connected(llm)).client
        config = ServerConfig(served_model_name="base", api_key="key", trainer_dir=folder)
        service = Service(engine, ServedModel.of(llm), config)
        client = stack.enter_context(TestClient(app_for(service), headers={"x-api-key": "key"}))
        yield SimpleNamespace(llm=llm, service=service, client=client, first=choice_from(client))


@pytest.fixture
def client(server):
    return server.client


@pytest.fixture
def threads():
    with ThreadPoolExecutor(4) as pool:
        yield pool


def wait_until(is_so):
    deadline = time.monotonic() + 60
    while not is_so():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_they_exist_only_behind_the_option_and_the_key(plain, folder):
    closed = TestClient(create_app(plain, api_key="key"), headers={"x-api-key": "key"})
    opened = TestClient(create_app(plain, api_key="key", trainer_dir=folder))
    for route in ROUTES:
        assert (closed.request(*route).status_code, opened.request(*route).status_code) == (404, 401)
    assert LOAD in opened.get("/openapi.json").json()["paths"]
    with pytest.raises(ValueError, match="needs an API key"):
        create_app(plain, trainer_dir=folder)
    with pytest.raises(NotADirectoryError, match="must be a folder that exists"):
        create_app(plain, api_key="key", trainer_dir=folder / "absent")


def test_the_key_may_be_the_password_in_a_url(plain, folder):
    client = TestClient(create_app(plain, api_key="k:y", trainer_dir=folder))
    statuses = [client.get("/is_paused", auth=pair).status_code for pair in (("trl", "k:y"), ("k", "y"), ("k:y", ""))]
    assert statuses == [200, 401, 401]
    reply = client.post(LOAD, json={"lora_name": "a", "lora_path": "a"}, auth=("", "k:y"))
    assert refusal(reply) == (400, "This server takes no adapters. Start it with --enable-lora")
    assert client.get("/server_info", auth=("", "k:y")).json()["vllm_config"]["lora_config"] is None


def test_what_trl_asks_before_it_trains(client):
    info = client.get("/server_info?config_format=json").json()["vllm_config"]
    assert info["lora_config"] == {"max_loras": 2, "max_lora_rank": 16}
    assert (info["parallel_config"]["data_parallel_size"], info["weight_transfer_config"]) == (1, None)
    assert (info["model_config"]["logprobs_mode"], info["model_config"]["return_sampling_mask"]) == (
        "raw_logprobs",
        False,
    )
    assert client.get("/get_world_size").json() == {"world_size": 1}
    for path in NCCL:
        status, message = refusal(client.post(path, json={"update_info": {}}))
        assert (status, UPDATE in message) == (501, True)


def test_an_adapter_is_loaded_replaced_and_unloaded(server, client, folder, adapters, threads):
    shutil.copytree(folder / "a", folder / "policy")
    order = {"lora_name": "policy", "lora_path": str(folder / "policy")}
    assert client.post(LOAD, json=order).status_code == 200
    shutil.copytree(folder / "b", folder / "policy", dirs_exist_ok=True)
    assert "is loaded already" in refusal(client.post(LOAD, json=order))[1]
    assert refusal(client.post(LOAD, json=order | {"lora_path": "next", "load_inplace": True}))[0] == 400
    assert ids_from(client, "policy") == adapters.ids["a"]
    assert client.post(LOAD, json=order | {"load_inplace": True}).status_code == 200
    shutil.rmtree(folder / "policy")

    client.post("/pause?mode=keep&clear_cache=false")
    waiting = threads.submit(ids_from, client, "policy")
    try:
        wait_until(lambda: server.service.models._adapters["policy"].num_holders == 2)
        assert client.post(UNLOAD, json={"lora_name": "policy"}).status_code == 200
        assert not waiting.done()
    finally:
        client.post("/resume")
    assert waiting.result() == adapters.ids["b"]
    assert client.post(COMPLETE, json=GREEDY | {"model": "policy"}).status_code == 404
    assert client.post(UNLOAD, json={"lora_name": "policy"}).status_code == 404
    assert [card["id"] for card in client.get("/v1/models").json()["data"]] == ["base"]
    wait_until(lambda: not server.llm.engine_client.input_processor.adapters._pinned)


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        (LOAD, {"lora_name": "base", "lora_path": "a"}, "is a name of the base model"),
        (LOAD, {"lora_name": "x", "lora_path": ".."}, "is outside"),
        (LOAD, {"lora_name": "x", "lora_path": "a\0"}, "lora_path cannot be used"),
        (LOAD, {"lora_name": "", "lora_path": "a"}, "lora_name: "),
        (UPDATE, {"model_path": "org/model"}, "Nothing is fetched"),
        (UPDATE, {"model_path": "."}, "has no weights"),
        (UPDATE, {"model_path": "a"}, "adapter"),
        (UPDATE, {"model_path": "misfit"}, "model.norm.weight"),
        (UPDATE, {"model_path": "next", "draft": True}, "This route takes model_path, drafter"),
        ("/sleep?level=3", None, "level: "),
        ("/sleep?level=1", {"level": 2}, "both the query and the body"),
        ("/wake_up?tags=cache", None, "cache"),
        ("/pause?mode=stop", None, "mode: "),
    ],
)
def test_a_bad_order_changes_nothing(server, client, path, body, message):
    status, said = refusal(client.post(path, json=body))
    assert (status, message in said) == (400, True), said
    assert choice_from(client) == server.first


def test_an_engines_own_adapter_is_updated_and_no_base_that_it_names_is_opened(tiny, folder, adapters, tmp_path):
    config = shutil.copytree(folder / "a", tmp_path / "new") / "adapter_config.json"
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": str(tmp_path / "absent")})
    )
    save_adapter(tiny, tmp_path / "old", 9, rank=2)
    with LLM(tiny, adapter=tmp_path / "old") as llm:
        client = TestClient(create_app(llm, api_key="key", trainer_dir=tmp_path), headers={"x-api-key": "key"})
        assert ids_from(client) != adapters.ids["a"]
        assert client.post(UPDATE, json={"model_path": "new"}).json() == {"weights_version": 1}
        assert ids_from(client) == adapters.ids["a"]


def versions_from(client):
    """Of each API's answer, whole and streamed."""
    chat = {"messages": MESSAGES, "max_tokens": 2}
    bodies = {
        COMPLETE: GREEDY,
        CHAT: chat,
        "/v1/messages": chat,
        "/v1/responses": {"input": "a", "max_output_tokens": 2},
    }
    versions = []
    for path, body in bodies.items():
        lines = client.post(path, json=body | {"stream": True}).text.splitlines()
        events = [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")]
        [streamed] = {event.get("response", event).get("weights_version") for event in events} - {None}
        versions += streamed, client.post(path, json=body).json()["weights_version"]
    return set(versions)


def test_an_update_answers_as_a_new_engine_and_says_its_version(server, client, after_the_update):
    version = client.get("/server_info").json()["weights_version"]
    assert versions_from(client) == {version}
    assert client.post(UPDATE, json={"model_path": "next"}).json() == {"weights_version": version + 1}
    assert choice_from(client) == after_the_update != server.first
    assert versions_from(client) == {version + 1}

    def drafts():
        return client.post(COMPLETE, json=GREEDY).json()["usage"]["completion_tokens_details"]

    assert drafts()["rejected_prediction_tokens"] > 0
    assert client.post(UPDATE, json={"model_path": "next", "drafter": True}).status_code == 200
    assert drafts()["rejected_prediction_tokens"] == 0 < drafts()["accepted_prediction_tokens"]
    client.post(UPDATE, json={"model_path": "draft", "drafter": True})
    client.post(UPDATE, json={"model_path": "first"})
    assert choice_from(client) == server.first


@pytest.mark.parametrize("level", [1, 2])
def test_a_sleeping_server_is_healthy_and_says_why_it_does_not_answer(server, client, level):
    assert client.post(f"/sleep?level={level}").status_code == 200
    assert client.get("/is_sleeping").json() == {"is_sleeping": True}
    assert client.get("/health").json() == {"status": "sleeping"}
    for is_streamed in (False, True):
        reply = client.post(COMPLETE, json=GREEDY | {"stream": is_streamed})
        assert (reply.status_code, reply.json()["error"]["code"]) == (503, "engine_asleep")
    assert client.get("/metrics").status_code == client.post("/tokenize", json={"prompt": "a"}).status_code == 200
    assert client.post("/wake_up?tags=weights").json() == {"is_sleeping": True}
    assert client.post(UPDATE, json={"model_path": "first"}).status_code == 200
    assert client.post("/wake_up?tags=kv_cache").json() == {"is_sleeping": False}
    assert client.get("/health").json() == {"status": "ok"}
    assert choice_from(client) == server.first


def test_discarded_weights_are_asked_for(server, client):
    assert client.post("/sleep", json={"level": 2}).status_code == client.post("/wake_up").status_code == 200
    assert client.get("/health").json() == {"status": "needs_weights"}
    reply = client.post(COMPLETE, json=GREEDY | {"stream": True})
    assert (reply.status_code, reply.json()["error"]["code"]) == (503, "weights_missing")
    client.post(UPDATE, json={"model_path": "first"})
    assert choice_from(client) == server.first


def test_after_an_update_that_failed_midway_only_another_update_is_served(server, client, monkeypatch):
    def fail(*_, **__):
        raise OSError("the disk has gone")

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoint, "read", fail)
        status, message = refusal(client.post(UPDATE, json={"model_path": "next"}))
    assert (status, "the disk has gone" in message) == (500, True), message
    for reply in (client.get("/health"), client.post(COMPLETE, json=GREEDY | {"stream": True})):
        status, message = refusal(reply)
        assert (status, "failed midway" in message) == (503, True)
    assert client.post(UPDATE, json={"model_path": "first"}).status_code == 200
    assert (client.get("/health").json(), choice_from(client)) == ({"status": "ok"}, server.first)


@pytest.mark.parametrize(("mode", "status"), [("keep", 200), ("wait", 200), ("abort", 503)])
def test_a_pause_holds_new_requests_and_deals_with_running_ones_by_its_mode(server, client, threads, mode, status):
    engine = server.llm.engine_client
    try:
        with held(server.llm):
            running = threads.submit(client.post, COMPLETE, json=GREEDY)
            wait_until(lambda: engine_of(server.llm).has_unfinished)
            pausing = threads.submit(client.post, f"/pause?mode={mode}")
            wait_until(lambda: client.get("/is_paused").json()["is_paused"])
            if mode == "keep":
                pausing.result()
            if mode == "abort":
                wait_until(lambda: engine._aborted)
            assert pausing.done() == (mode == "keep")
            waiting = threads.submit(choice_from, client)
        assert (pausing.result().json(), running.result().status_code) == ({"status": "paused"}, status)
        wait_until(lambda: server.service._admitted == 1)
        assert not (waiting.done() or engine_of(server.llm).has_unfinished)
    finally:
        client.post("/resume")
    assert waiting.result() == server.first


def test_resetting_the_cache_drops_its_prefixes(client):
    def cached():
        usage = client.post(COMPLETE, json=GREEDY | {"prompt": list(range(70))}).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert cached() == 0 < cached()
    assert client.post("/reset_prefix_cache").json() == {"success": True}
    assert cached() == 0
