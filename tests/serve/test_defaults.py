"""The checkpoint's generation config gives the fields that a request leaves out."""

import json
import logging
import shutil

import pytest
from fastapi.testclient import TestClient

from autodeploy import LLM, AutodeployWarning, CheckpointError, SamplingParams
from autodeploy.cli.main import _parser
from autodeploy.cli.options import llm_options
from autodeploy.compat.options import engine_config
from autodeploy.core.generation_config import GenerationConfig
from autodeploy.serve import create_app
from tests.serve.hosting import CHAT, COMPLETE, MESSAGES

SAMPLING = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.01, "repetition_penalty": 1.1}
STATED = SAMPLING | {"do_sample": True, "max_new_tokens": 30}
BODIES = {
    CHAT: {"messages": MESSAGES},
    "/v1/messages": {"messages": MESSAGES},
    "/v1/responses": {"input": MESSAGES},
    COMPLETE: {"prompt": "x"},
}


@pytest.fixture
def settled(plain, monkeypatch):
    """Gives the fields, other than `SamplingParams`' defaults, with which a server runs a request."""
    seen, prepare = [], plain.engine_client.prepare

    def recording(prompt, params, **options):
        seen.append({name: value for name, value in vars(params).items() if value != getattr(SamplingParams, name)})
        return prepare(prompt, params, **options)

    def settled(stated, path=CHAT, source="auto", override=None, **fields):
        monkeypatch.setattr(plain, "_generation_config", GenerationConfig.chosen(source, stated, override))
        TestClient(create_app(plain)).post(path, json=BODIES[path] | fields).raise_for_status()
        return seen.pop()

    monkeypatch.setattr(plain.engine_client, "prepare", recording)
    return settled


def test_a_checkpoints_defaults_are_logged_and_sampled_with(tiny, tmp_path, caplog):
    caplog.set_level(logging.INFO, "autodeploy")
    (shutil.copytree(tiny, tmp_path, dirs_exist_ok=True) / "generation_config.json").write_text(json.dumps(STATED))
    with LLM(tmp_path, override_generation_config={"top_k": 3}) as llm, TestClient(create_app(llm)) as client:
        params = SamplingParams(**SAMPLING | {"top_k": 3, "max_tokens": 30})
        assert llm.get_default_sampling_params() == params
        params.seed = 1
        [choice] = client.post(CHAT, json=BODIES[CHAT] | {"seed": 1, "return_token_ids": True}).json()["choices"]
        assert choice["token_ids"] == llm.chat(MESSAGES, params)[0].outputs[0].token_ids
        echoed = client.post("/v1/responses", json=BODIES["/v1/responses"]).json()
        assert (echoed["temperature"], echoed["top_p"]) == (0.6, 0.95)
        assert llm.generate("x")[0].outputs == llm.generate("x", SamplingParams())[0].outputs
    assert (
        "Sampling defaults, from the model's generation_config.json and override_generation_config: "
        "temperature=0.6, top_p=0.95, top_k=3, min_p=0.01, repetition_penalty=1.1, max_new_tokens=30"
    ) in caplog.messages


@pytest.mark.parametrize("path", BODIES)
def test_every_route_takes_them_where_a_request_is_silent(settled, path):
    defaults = SAMPLING | {"max_tokens": 16 if path == COMPLETE else 30}
    assert settled(STATED, path, top_p=None) == defaults
    requested = {"temperature": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}
    length = {"max_output_tokens" if path == "/v1/responses" else "max_tokens": 40}
    assert settled(STATED, path, **requested, **length) == defaults | requested | {"max_tokens": 40}


def test_without_do_sample_only_a_request_that_asks_is_sampled(settled):
    stated = STATED | {"do_sample": False}
    assert settled(stated) == {"temperature": 0, "repetition_penalty": 1.1, "max_tokens": 30}
    assert settled(stated, top_k=5) == SAMPLING | {"top_k": 5, "max_tokens": 30}
    assert settled(stated, override={"top_k": 5}) == SAMPLING | {"top_k": 5, "max_tokens": 30}


def test_a_default_length_gives_way_to_the_request_and_to_the_limits(settled):
    assert settled({"max_new_tokens": 3}, min_tokens=5)["max_tokens"] == 5
    assert settled({"max_new_tokens": 3}, logprobs=True)["max_tokens"] == 3
    assert settled({"max_new_tokens": 10**6}, logprobs=True, top_logprobs=20)["max_tokens"] < 128


def test_the_users_own_config_replaces_the_checkpoints_and_limits_every_answer(settled, tmp_path):
    assert settled(STATED, source="vllm") == {"temperature": 1, "max_tokens": None}
    (tmp_path / "generation_config.json").write_text('{"presence_penalty": 0.5, "max_new_tokens": 4}')
    expected = {"temperature": 1, "presence_penalty": 0.5, "max_tokens": 4}
    assert settled(STATED, COMPLETE, source=tmp_path) == expected
    assert settled(STATED, source=tmp_path, max_completion_tokens=999) == expected
    limited = [settled(STATED, override={"max_new_tokens": 4}, max_tokens=limit)["max_tokens"] for limit in (3, 999)]
    assert limited == [3, 4]


def test_each_other_key_is_harmless_or_named(settled, caplog):
    harmless = {"bos_token_id": 1, "transformers_version": "5", "cache_implementation": "hybrid", "num_beams": 1}
    settled(harmless | {"suppress_tokens": [], "no_repeat_ngram_size": 0, "typical_p": 1.0, "max_length": 128})
    assert not caplog.messages
    settled(harmless | {"suppress_tokens": [7], "forced_eos_token_id": 0, "max_length": 20, "novel": 1})
    assert caplog.messages == [
        "These settings of the model's generation_config.json are not applied: "
        "suppress_tokens=[7], forced_eos_token_id=0, max_length=20, novel=1"
    ]


def test_a_wrong_config_is_refused_at_the_start(settled, tiny, tmp_path):
    with pytest.raises(CheckpointError, match=r"generation_config\.json, max_new_tokens must be .*'vllm'"):
        settled({"max_new_tokens": 0})
    with pytest.raises(FileNotFoundError, match="generation_config must be 'auto', 'vllm' or a folder"):
        LLM(tiny, generation_config=tmp_path)
    for override, message in [({"top_p": 7}, "top_p must be"), ({"num_beams": 2}, "no argument 'num_beams'")]:
        with pytest.raises(ValueError, match=f"override_generation_config.* {message}"):
            LLM(tiny, override_generation_config=override)


def test_only_the_server_has_the_flags():
    def config(*words):
        return engine_config("model", llm_options(_parser().parse_args([*words, "model"])))

    served = config("serve", "--generation-config=vllm", '--override-generation-config={"top_k": 3}')
    assert (served.generation_config, served.override_generation_config) == ("vllm", {"top_k": 3})
    with pytest.warns(AutodeployWarning, match="only `serve` has sampling defaults"):
        assert config("chat", "--generation-config=folder").generation_config == "auto"
