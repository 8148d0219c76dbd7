"""Buckets, memory, ranks and refusals, on an emulated GPU."""

import gc
from unittest import mock

import numpy as np
import pytest
import torch

from autodeploy import LLM, InsufficientMemoryError, SamplingParams, UnsupportedModelError
from autodeploy.base import device
from autodeploy.compiler.placement import check_static
from autodeploy.core.step_inputs import NO_NODE, Axis, StepInputs
from autodeploy.kernels import ops, table
from autodeploy.kernels.ops.sampling import Row
from autodeploy.runtime.gpu.blank_steps import blank_step
from autodeploy.runtime.gpu.buckets import Buckets, Variant, row_buckets
from autodeploy.runtime.gpu.cuda_graphs import Capturer, CudaGraphCache, Work
from autodeploy.runtime.gpu.device import CudaDevice
from autodeploy.runtime.gpu.program import Program
from autodeploy.runtime.gpu.runner import queue_step
from autodeploy.train import train_head
from autodeploy.transforms.ir.graph import calls
from tests.kernels.triton.compile_ahead import META, large_step
from tests.llava import conversation, picture, save_llava
from tests.models import engine_of, save_tiny, solo
from tests.runtime.gpu.elsewhere import ELSEWHERE, Elsewhere
from tests.runtime.gpu.emulation import EmulatedDevice, emulated
from tests.runtime.gpu.engine_checks import on_gpu
from tests.runtime.gpu.launches import noting_launches
from tests.runtime.gpu.weight_checks import save_for_ranks
from tests.train.runs import SHORT, save_teacher, torchrun, weights

SMALL = {"max_num_tokens": 2, "transforms": {"check": False}}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("one-layer"), num_hidden_layers=1)


@pytest.fixture
def card():
    with emulated():
        yield EmulatedDevice


@pytest.fixture(scope="module")
def large():
    return large_step()


def test_a_large_step_neither_waits_nor_sizes_anything_by_data(large, monkeypatch):
    step, buckets = large, Buckets(512, 256)
    check_static([step], buckets)
    assert len(calls(step, ops.commit_path)) == 1
    for fault in (lambda x, rows: x[rows.tolist()], lambda x, rows: x[rows.nonzero()[:, 0]]):
        monkeypatch.setitem(table.KERNELS[table.GPU], ops.gather_rows, [table.Kernel(fault)])
        with pytest.raises(UnsupportedModelError, match="cannot be captured as a CUDA graph"):
            check_static([step], buckets)


def test_the_cache_takes_its_fraction_of_what_the_profile_leaves(card, target, monkeypatch):
    monkeypatch.setattr(card, "free", card.peak + 400 * 256)  # A token takes 256 bytes.
    llm = on_gpu(target, gpu_memory_utilization=0.5, block_size=4, **SMALL)
    assert [group.pool.num_pages for group in engine_of(llm).kv_cache.groups] == [50]
    monkeypatch.setattr(card, "free", 1000)
    with pytest.raises(InsufficientMemoryError, match=r"GPU memory.*quantization='int8'"):
        on_gpu(target, **SMALL)


def out_of_memory(*_, **__):
    raise torch.OutOfMemoryError("CUDA out of memory")


def test_running_out_of_memory_names_a_setting_and_costs_no_later_request(card, target, monkeypatch):
    llm = on_gpu(target, **SMALL)
    with monkeypatch.context() as patch:
        patch.setattr(card, "peak_bytes", out_of_memory)
        with pytest.raises(InsufficientMemoryError, match="Lower max_num_tokens or max_batch_size"):
            on_gpu(target, **SMALL)
        patch.setattr(card, "download", out_of_memory)
        with pytest.raises(InsufficientMemoryError, match="Lower KvCacheConfig's free_gpu_memory_fraction"):
            llm.generate([1], SamplingParams(max_tokens=2))
    ids = [engine.generate([1], SamplingParams(max_tokens=3))[0].outputs[0].token_ids for engine in (llm, LLM(target))]
    assert ids[0] == ids[1]


@pytest.mark.parametrize("fails_at_start", [False, True])
def test_after_a_failed_capture_steps_run_eagerly_with_one_warning(card, target, monkeypatch, caplog, fails_at_start):
    attempts = []
    llm = None if fails_at_start else on_gpu(target, **SMALL)
    monkeypatch.setattr(card, "capture", lambda *_: out_of_memory(attempts.append(1)))
    params = SamplingParams(max_tokens=3)
    assert solo(llm or on_gpu(target, **SMALL), [[1, 2]], params) == solo(LLM(target), [[1, 2]], params)
    assert (len(attempts), caplog.text.count("could not be captured")) == (1, 1)


def test_a_spoilt_capture_is_reported_with_its_cause(monkeypatch, caplog):
    """As on a GPU, ending the capture fails too."""
    graph = mock.Mock(**{"capture_end.side_effect": RuntimeError("failed due to a previous error during capture")})
    for name, value in {"CUDAGraph": graph, "Stream": None, "graph_pool_handle": None}.items():
        monkeypatch.setattr(torch.cuda, name, mock.Mock(return_value=value))
    capturer = Capturer(CudaDevice(0), enforce_eager=False, has_ranks=False)
    assert capturer.capture(mock.Mock(side_effect=RuntimeError("not permitted when stream is capturing"))) is None
    graph.capture_end.assert_called_once()
    assert "not permitted" in caplog.text and gc.isenabled()


def test_enforce_eager_captures_nothing_and_still_times_its_steps(card, target, monkeypatch, caplog):
    monkeypatch.delattr(card, "capture")
    llm, params = on_gpu(target, enforce_eager=True, **SMALL), SamplingParams(max_tokens=4)
    assert solo(llm, [[1]], params) == solo(LLM(target), [[1]], params)
    assert engine_of(llm).runner.num_captures == 1 and "captured" not in caplog.text


def doubled(inputs):
    return [inputs["tokens"] * 2]


def test_ranks_do_not_go_on_without_a_graph(card, monkeypatch):
    monkeypatch.setattr(card, "capture", out_of_memory)
    with pytest.raises(RuntimeError, match="Pass enforce_eager=True"):
        Capturer(card(0), enforce_eager=False, has_ranks=True).capture(print)


@pytest.mark.parametrize(("rows", "is_captured"), [(512, True), (513, False)])
def test_a_large_step_gets_no_graph_and_no_result_lies_in_pinned_memory(card, monkeypatch, rows, is_captured):
    staged = []
    monkeypatch.setattr(card, "download", lambda _, source: staged.append(source.clone()) or staged[-1].numpy)
    inputs = {"tokens": np.arange(rows)}
    graph = CudaGraphCache(Capturer(card(0), enforce_eager=False, has_ranks=False)).get(inputs, None, Work(doubled))
    graph.upload(inputs)
    [result] = graph.start()()
    staged[0].zero_()
    assert np.array_equal(result, 2 * inputs["tokens"]) and graph.is_captured == is_captured


@pytest.mark.parametrize("rows", [1, 96])
def test_a_layer_of_the_large_model_takes_nine_launches(large, rows):
    """Two norms, four products and three for attention, and no cast or copy of torch's."""
    launches = []
    program = Program(large, META)
    step = blank_step(program.input_names, Buckets(512, 256), {Axis.ROWS: rows}, META)
    with noting_launches(launches.append):
        queue_step([program], step, Variant(passes=0, ranked=0, tested=0, truncates=False))
    second, third = [at for at, name in enumerate(launches) if name == "_write"][1:3]
    attention = ["_write", "attend_together", "attend_apart"]
    assert launches[second:third] == [*attention, "_linear", "region", "_linear", "_linear", "region", "_linear"]
    assert "_weigh" not in launches


def test_an_image(card, tmp_path):
    save_llava(tmp_path, num_hidden_layers=1)
    chat, params = conversation(picture(0)), SamplingParams(max_tokens=2, logprobs=1)
    llms = on_gpu(tmp_path, transforms={"check": False}), LLM(tmp_path, dtype="float32")
    actual, expected = (llm.chat(chat, params)[0].outputs[0] for llm in llms)
    assert actual.token_ids == expected.token_ids
    assert actual.cumulative_logprob == pytest.approx(expected.cumulative_logprob, abs=1e-4)


def test_two_ranks(target):
    torchrun("-m", "tests.runtime.gpu.sharded", target)


@pytest.mark.thorough
def test_two_ranks_follow_every_change(tmp_path):
    torchrun("-m", "tests.runtime.gpu.sharded_changes", save_for_ranks(tmp_path))


def test_row_buckets():
    assert row_buckets(100) == [1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 100]
    assert row_buckets(5200)[14:] == [*range(512, 4097, 256), 4608, 5120, 5200]


def test_padding_follows_the_declared_inputs():
    assert Row(*NO_NODE) == Row(request=-1, offset=0, depth=0)
    buckets = Buckets(64, 4)
    values = {name: array[:0] for name, array in buckets.blank({Axis.ROWS: 1}, []).named().items()}
    values |= {"tokens": [7, 8, 9], "spans": [[0, 1, 0, 0], [1, 1, 5, 5], [2, 1, 0, 9]], "pages": [[1], [2, 3], []]}
    values |= {"nodes": [Row(0, 0, 0), Row(1, 0, 0)], "logit_rows": [0, 1, 2], "prompt_tokens": [5]}
    padded = buckets.pad(StepInputs.from_lists(values | {"logprob_counts": [1, 2, 3]}))
    assert (padded.tokens.tolist(), padded.spans[3].tolist()) == ([7, 8, 9, 0], [3, 0, 0, 0])
    assert padded.page_tables["pages"].tolist() == [[1, -1, -1, -1], [2, 3, -1, -1], [-1] * 4, [-1] * 4]
    assert (padded.logprob_counts.tolist(), padded.nodes[2].tolist()) == ([1, 2, 0, 0, 3, 0, 0, 0], list(NO_NODE))


def test_training_leaves_no_tensor_on_the_host(tmp_path, monkeypatch):
    teacher, options = save_teacher(tmp_path / "teacher"), SHORT | {"max_data_tokens": 600, "epochs": 2}
    train_head(teacher, tmp_path / "here", **options)
    monkeypatch.setattr(device, "torch_device", lambda name: ELSEWHERE)
    with Elsewhere() as mode:
        train_head(teacher, tmp_path / "there", **options)
        with pytest.raises(AssertionError, match="add mixes devices"):
            torch.ones(2, device=ELSEWHERE) + torch.ones(2)
    assert weights(tmp_path / "there") == weights(tmp_path / "here")
    assert mode.operations > 1000
