import pytest

from autodeploy import LLM
from tests.chat.templates import tokenizer_for
from tests.models import save_tiny
from tests.serve.hosting import hosted


@pytest.fixture(scope="session")
def agent_model(tmp_path_factory):
    """The folder of a random Llama whose template has tools and reasoning."""
    tokenizer = tokenizer_for("json")
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 2048, "eos_token_id": tokenizer.eos_token_id}
    folder = save_tiny(tmp_path_factory.mktemp("agent"), **sizes)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def agent(agent_model):
    with LLM(agent_model) as llm:
        yield llm


@pytest.fixture(scope="module")
def agent_server(agent):
    with hosted(agent, served_model_name="tiny") as endpoint:
        yield endpoint
