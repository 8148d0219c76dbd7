import pytest

from autodeploy.train import train_head
from tests.train.runs import SHORT, save_teacher


@pytest.fixture(scope="session")
def teacher(tmp_path_factory):
    return save_teacher(tmp_path_factory.mktemp("teacher"))


@pytest.fixture(scope="session")
def short_run(teacher, tmp_path_factory):
    """The result of a run that nothing disturbed."""
    return train_head(teacher, tmp_path_factory.mktemp("short-run"), **SHORT)
