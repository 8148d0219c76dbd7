import psutil
import pytest
import torch

from autodeploy import LLM
from autodeploy.base.threads import limit_default_threads


@pytest.fixture
def in_a_container(monkeypatch):
    """Torch has counted 16 cores, of which a quota allows 3."""
    monkeypatch.setattr(psutil, "cpu_count", lambda logical=True: 32 if logical else 16)
    monkeypatch.setattr("loky.cpu_count", lambda: 3)
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    torch.set_num_threads(16)


def test_the_default_respects_a_quota(in_a_container, tiny):
    with LLM(tiny):
        assert torch.get_num_threads() == 3


def test_a_count_that_the_user_chose_stays(in_a_container, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "16")
    limit_default_threads()
    assert torch.get_num_threads() == 16
    monkeypatch.delenv("OMP_NUM_THREADS")
    torch.set_num_threads(13)
    limit_default_threads()
    assert torch.get_num_threads() == 13
