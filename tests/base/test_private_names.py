"""A library's version that lacks a private name fails by that name, where it might have gone on without it."""

import sys
from types import SimpleNamespace

import gguf
import pytest
import torch
import transformers
from transformers.utils import output_capturing

from autodeploy import CUSTOM_GENERATE, LLM
from autodeploy.base import private_transformers
from tests.models import save_tiny
from tests.paths import TEST_DATA


def test_asd_is_not_left_out(tiny, monkeypatch):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny)
    options = {"prompt_lookup_num_tokens": 2, "assistant_asd_budget": 1.0, "max_new_tokens": 2}
    monkeypatch.delattr(transformers.GenerationMixin, "_get_candidate_generator")
    with pytest.raises(ImportError, match="LlamaForCausalLM has no _get_candidate_generator"):
        model.generate(torch.tensor([[1, 2, 1]]), custom_generate=CUSTOM_GENERATE, trust_remote_code=True, **options)


def test_an_export_is_not_left_unguarded(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTODEPLOY_CACHE", str(tmp_path / "cache"))
    model = save_tiny(tmp_path / "model")
    monkeypatch.delattr(output_capturing, "CompileableContextVar")
    with pytest.raises(ValueError, match="has no CompileableContextVar"):
        LLM(model)


def test_a_kernels_package_without_its_class_is_named(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "kernels._internals.layer.layer", None)
    for version, is_named in (("0.10.0", False), ("0.20.0", True)):
        monkeypatch.setitem(sys.modules, "kernels", SimpleNamespace(__version__=version))
        with private_transformers.context_variables_per_thread():
            assert ("has no CompileableContextVar" in caplog.text) == is_named


def test_a_setting_is_not_written_where_nothing_reads_it(monkeypatch):
    config = transformers.LlamaConfig()
    monkeypatch.delattr(transformers.PreTrainedConfig, "_experts_implementation")
    with pytest.raises(ImportError, match="has no _experts_implementation"):
        private_transformers.set_implementation(config, "eager")


def test_a_gguf_file_is_not_read_without_our_checks(monkeypatch):
    monkeypatch.delattr(gguf.GGUFReader, "_build_tensors")
    with pytest.raises(ImportError, match="GGUFReader has no _build_tensors"):
        LLM(TEST_DATA / "quantized/gguf/llama3.gguf")
