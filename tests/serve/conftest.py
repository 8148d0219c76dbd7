import pytest

from autodeploy import LLM
from tests.chat.templates import tokenizer_for
from tests.models import save_tiny_for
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
