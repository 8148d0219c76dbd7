import logging
import shutil
import subprocess
import sys

import pytest

from autodeploy import LLM, CheckpointError, SamplingParams
from autodeploy.base import disk_cache
from tests.models import assert_matches_transformers, save_edited, save_tiny, solo, tiny_model


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTODEPLOY_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def start(folder):
    llm = LLM(folder)
    return llm.report[0].cached, solo(llm, ["hello"], SamplingParams(max_tokens=8, logprobs=1))


def test_a_second_start_reuses_the_graph_and_imports_no_model_code(tiny, cache):
    cached, expected = start(tiny)
    assert not cached
    assert start(tiny) == (True, expected)
    script = f"import sys, autodeploy; autodeploy.LLM({str(tiny)!r}); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"torch._dynamo", "transformers.modeling_utils"} & set(modules)


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-9], lambda data: data.replace(b"1", b"2")])
def test_a_damaged_cache_is_rebuilt(tiny, cache, damage):
    _, expected = start(tiny)
    for file in cache.iterdir():
        file.write_bytes(damage(file.read_bytes()))
    assert start(tiny) == (False, expected)
    assert start(tiny) == (True, expected)


def test_other_code_does_not_reuse_the_graph(tiny, cache, monkeypatch):
    start(tiny)
    monkeypatch.setattr(disk_cache, "_code_version", lambda: ["other"])
    assert not start(tiny)[0]


@pytest.fixture
def reread_code(monkeypatch):
    """The code's version is worked out at each use, not once for the process."""
    monkeypatch.setattr(disk_cache, "_code_version", disk_cache._code_version.__wrapped__)


def test_another_native_library_is_checked_again(tiny, cache, tmp_path, monkeypatch, caplog, reread_code):
    def is_checked():
        caplog.clear()
        with caplog.at_level(logging.INFO, "autodeploy"):
            LLM(tiny).shutdown()
        return "to check against" in caplog.text

    libraries = shutil.copytree(disk_cache.library_folder(), tmp_path / "lib")
    monkeypatch.setattr(disk_cache, "library_folder", lambda: libraries)
    assert is_checked()
    assert not is_checked()
    (libraries / "libautodeploy_portable.so").write_bytes(b"another build")
    assert is_checked()


def test_a_missing_source_folder_is_an_error(cache, tmp_path, monkeypatch, reread_code):
    for folder in set(disk_cache._SOURCE_FOLDERS) - {"transforms"}:
        (tmp_path / folder).symlink_to(disk_cache._PACKAGE / folder)
    monkeypatch.setattr(disk_cache, "_PACKAGE", tmp_path)
    with pytest.raises(FileNotFoundError, match="transforms is missing"):
        disk_cache.read("key")


def test_a_changed_model_is_not_served_from_the_cache(tmp_path, cache):
    folder = save_tiny(tmp_path / "model")
    LLM(folder)
    save_tiny(folder, rms_norm_eps=0.5)
    assert_matches_transformers(LLM(folder, dtype="float32"), tiny_model(rms_norm_eps=0.5))
    save_edited(save_tiny(tmp_path / "other", rms_norm_eps=0.5), folder, lambda tensors: tensors.pop("lm_head.weight"))
    with pytest.raises(CheckpointError, match="missing"):
        LLM(folder)


def test_an_unwritable_cache_is_reported_and_costs_only_time(tiny, cache, caplog):
    cache.write_text("in the way")
    assert start(tiny) == start(tiny)
    assert caplog.text.count("cannot be written") == 1
