"""Compares the engine with transformers on the repositories of a mock Hub, whose address is read at import."""

import json
import shutil
import sys

import pytest
from huggingface_hub import constants, snapshot_download

from autodeploy import LLM
from tests.factories.checkpoint.layouts import from_engine, from_transformers

assert constants.ENDPOINT.startswith("http://127.0.0.1:")
for repository, layout in json.loads(sys.argv[1]).items():
    fetched_by_us = from_engine(repository, layout)
    snapshot = snapshot_download(repository, local_files_only=True, allow_patterns=[])
    from_its_folder = from_engine(snapshot, layout)
    shutil.rmtree(constants.HF_HUB_CACHE)
    expected = from_transformers(repository, layout)
    constants.HF_HUB_OFFLINE = True
    offline = from_engine(repository, layout)
    constants.HF_HUB_OFFLINE = False
    assert fetched_by_us == from_its_folder == offline == expected, (repository, fetched_by_us, offline, expected)

for name, revision in (("test/absent", None), (repository, "no-such-branch")):
    with pytest.raises(OSError, match="could not be fetched"):
        LLM(name, revision=revision)
