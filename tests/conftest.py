import os

os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it once, and torch may import Triton at any time.

import pytest
import torch

from autodeploy import LLM
from autodeploy.kernels import native
from autodeploy.runtime.spec_decode.planner import Planner
from tests import tiers
from tests.end_to_end.architectures.tiny import needs_newer_transformers
from tests.factories.drafters.heads.made import HEADS, save_narrow_target
from tests.models import save_noisy_copy, save_tiny, save_tokenizer
from tests.runtime.spec_decode.machine import Machine


def pytest_addoption(parser):
    parser.addoption("--fast", action="store_true", help="run only the selection of `make test-fast`")


def pytest_ignore_collect(collection_path, config):
    """Under --fast, the other files are not even imported."""
    if config.getoption("fast") and collection_path.match("test_*.py"):
        name = collection_path.relative_to(config.rootpath / "tests").as_posix()
        if name not in map(tiers.file_of, tiers.FAST):
            return True
    return None


@pytest.hookimpl(tryfirst=True)  # Before -m reads the markers.
def pytest_collection_modifyitems(config, items):
    for item in items:
        for marker, entries in tiers.MARKED.items():
            if tiers.is_among(item, entries):
                item.add_marker(marker)
    if config.getoption("fast"):
        items[:] = [item for item in items if tiers.is_fast(item, native.supported_isas()[0])]


@pytest.fixture(scope="session", autouse=True)
def compile_cache(request, tmp_path_factory):
    """One cache for the run, which starts empty. Each xdist worker's temporary folder lies in the run's."""
    folder = tmp_path_factory.getbasetemp()
    if hasattr(request.config, "workerinput"):
        folder = folder.parent
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AUTODEPLOY_CACHE", str(folder / "compile-cache"))
        patch.setattr(torch.cuda, "is_available", lambda: False)
        yield


@pytest.fixture(scope="session", autouse=True)
def given_costs():
    """No test depends on a clock: a planner is told the times of its `machine`, which a test may replace."""
    real = Planner.observe_step
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Planner, "machine", Machine(), raising=False)
        patch.setattr(Planner, "observe_step", lambda self, cost: real(self, self.machine.timed(cost)))
        yield real


def pytest_runtest_setup(item):
    if hasattr(item, "callspec") and needs_newer_transformers(item.callspec.params.get("model_type")):
        pytest.skip("needs a newer transformers")


@pytest.fixture(autouse=True)
def restore_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a random Llama with a byte-level tokenizer."""
    folder = save_tiny(tmp_path_factory.mktemp("tiny"), num_hidden_layers=4)
    save_tokenizer(folder)
    return folder


@pytest.fixture(scope="session")
def tiny_draft(tiny, tmp_path_factory):
    """A drafter for `tiny` that is often right and often wrong."""
    return save_noisy_copy(tiny, tmp_path_factory.mktemp("tiny-draft"))


@pytest.fixture(scope="session")
def narrow(tmp_path_factory):
    """The folder of an 8-layer Llama that favours a few tokens, so that random heads are often right."""
    folder = save_narrow_target(tmp_path_factory.mktemp("narrow"))
    save_tokenizer(folder)
    return folder


@pytest.fixture(scope="session")
def heads(tmp_path_factory):
    """The folder of a head for `narrow`, for each method."""
    return {method: HEADS[method].save(tmp_path_factory.mktemp(method)) for method in ("eagle", "eagle3", "dflash")}


@pytest.fixture(scope="session")
def plain(tiny):
    with LLM(tiny) as llm:
        yield llm
