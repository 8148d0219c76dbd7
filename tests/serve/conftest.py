from types import SimpleNamespace

import pytest

from autodeploy import LLM
from tests.chat.templates import tokenizer_for
from tests.models import save_tiny_for
from tests.serve.adapters import save_adapter
from tests.serve.hosting import hosted


@pytest.fixture(scope="session")
def agent_model(tmp_path_factory):
    """The folder of a random Llama whose template has tools and reasoning."""
    return save_tiny_for(tokenizer_for("json"), tmp_path_factory.mktemp("agent"))


@pytest.fixture(scope="session")
def agent(agent_model):
    with LLM(agent_model) as llm:
        yield llm


@pytest.fixture(scope="module")
def agent_server(agent):
    with hosted(agent, served_model_name="tiny") as endpoint:
        yield endpoint


@pytest.fixture(scope="session")
def adapters(tiny, tmp_path_factory):
    """The folder of three adapters for `tiny`, and the tokens that PEFT gives with each."""
    folder = tmp_path_factory.mktemp("adapters")
    ids = {name: save_adapter(tiny, folder / name, seed, rank=2 + seed) for seed, name in enumerate("abc")}
    return SimpleNamespace(folder=folder, ids=ids)


@pytest.fixture(scope="session")
def adaptable(tiny):
    with LLM(tiny, enable_lora=True, max_loras=2) as llm:
        yield llm
