"""The default `max_num_tokens`, by device and free memory."""

import dataclasses

import pytest
import torch

from autodeploy import LLM, KvCacheConfig, SamplingParams
from autodeploy.compat.options import engine_config
from autodeploy.compiler import placement
from autodeploy.compiler.build import open_target
from autodeploy.compiler.graphs import Graphs
from autodeploy.compiler.step_rows import affordable_step_rows
from autodeploy.kernels import ops, table
from autodeploy.transforms.ir.context import Context
from autodeploy.transforms.settings import Pipeline
from benchmarks.lib.llama_8b import save_configs
from tests.end_to_end.hybrids.made import save_hybrid
from tests.models import engine_of, save_tiny
from tests.runtime.gpu.emulation import EmulatedDevice, emulated
from tests.runtime.gpu.engine_checks import on_gpu

GB = 10**9


def chooser(folder, **fields):
    """For Llama-3.1-8B's shape. One layer is compiled, and its cache stands for 32."""
    model, _ = save_configs(folder, num_hidden_layers=1, **fields)
    target = open_target(engine_config(model, {"skip_loading_weights": True, "dtype": "bfloat16"}))
    graphs = Graphs(target, None, Context(target.weights, gpu=torch.device("meta"), on_meta=True), Pipeline())
    graphs.kv_cache_specs = [dataclasses.replace(spec, bytes_per_token=2**17) for spec in graphs.kv_cache_specs]
    return lambda free, **options: affordable_step_rows(engine_config(model, options), graphs, free)


def test_steps_are_as_long_as_memory_allows(tmp_path):
    rows = chooser(tmp_path)
    assert [rows(free * GB) for free in (68, 15, 7, 2)] == [4096, 2048, 1024, 512]
    assert rows(68 * GB, max_seq_len=131072) == rows(68 * GB, speculative_config="auto") == 4096
    assert (rows(24 * GB), rows(24 * GB, speculative_config="auto")) == (4096, 2048)
    assert rows(24 * GB, max_seq_len=131072) == rows(68 * GB, gpu_memory_utilization=0.03) == 512


def test_a_large_vocabulary_and_a_window_count(tmp_path):
    rows = chooser(tmp_path, vocab_size=262144, model_type="mistral", architectures=None, sliding_window=4096)
    assert (rows(68 * GB), rows(24 * GB)) == (4096, 2048)
    assert rows(68 * GB, kv_cache_config=KvCacheConfig(max_tokens=6000)) == 512


def test_a_cpu_takes_512(tiny):
    assert LLM(tiny).config.max_num_tokens == 512


@pytest.mark.emulated
@pytest.mark.parametrize(("free", "given", "expected"), [(2**32, None, 4096), (2**32, 512, 512), (2**23, None, 512)])
def test_a_gpus_engine_is_built_for_the_rows_that_it_reports(tmp_path, monkeypatch, free, given, expected):
    monkeypatch.setattr(EmulatedDevice, "free", free)
    monkeypatch.setattr(placement.OnGpu, "_measured_rows", lambda self: [])
    options = {"speculative_config": {"method": "suffix"}, "transforms": {"check": False}, "max_batch_size": 1}
    with emulated():
        llm = LLM(save_hybrid(tmp_path, layers=2), device="cuda", max_num_tokens=given, **options)
    drafts = [tensor for name, tensor in llm.graphs["target"].named_buffers() if "drafts" in name]
    assert llm.config.max_num_tokens == engine_of(llm).runner.row_buckets[-1] == expected
    assert {len(tensor) for tensor in drafts} == {expected}


@pytest.mark.emulated
def test_a_step_without_a_graph_does_not_wait_for_the_gpu(tmp_path, monkeypatch):
    """As every step of over 512 rows is. The CUDA ops alone could wait, to report malformed data."""
    [kernel], waits = table.KERNELS[table.GPU][ops.build_tree], []

    def run(*args, may_wait=True):
        waits.append(may_wait)
        return kernel.run(*args, may_wait=may_wait)

    monkeypatch.setitem(table.KERNELS[table.GPU], ops.build_tree, [kernel._replace(run=run)])
    target = save_tiny(tmp_path, num_hidden_layers=1, num_key_value_heads=1)
    with emulated():
        llm = on_gpu(
            target, enforce_eager=True, max_num_tokens=1, transforms={"check": False, "fuse_acceptance": False}
        )
        llm.generate([1], SamplingParams(max_tokens=1))
    assert waits and not any(waits)
