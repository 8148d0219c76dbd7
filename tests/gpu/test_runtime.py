"""Buckets, memory, ranks and refusals, on an emulated GPU."""

import pytest
import torch

from autodeploy import LLM, InsufficientMemoryError, SamplingParams, UnsupportedModelError
from autodeploy.compiler.placement import check_static
from autodeploy.core import device
from autodeploy.core.step_inputs import NO_NODE, StepInputs
from autodeploy.kernels import ops
from autodeploy.kernels.ops.sampling import Row
from autodeploy.kernels.triton import KERNELS
from autodeploy.runtime.gpu.buckets import Buckets, row_buckets
from autodeploy.runtime.spec_decode.planner import Planner
from autodeploy.runtime.spec_decode.step_timer import StepCost
from autodeploy.train import train_head
from autodeploy.transforms.graph import calls
from tests.gpu.compile_ahead import large_step
from tests.gpu.elsewhere import ELSEWHERE, Elsewhere
from tests.gpu.emulation import EmulatedDevice, emulated
from tests.gpu.engine_checks import on_gpu
from tests.llava import conversation, picture, save_llava
from tests.models import engine_of, save_tiny, solo
from tests.train.runs import SHORT, save_teacher, torchrun, weights

SMALL = {"max_num_tokens": 2, "transforms": {"check": False}}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("one-layer"), num_hidden_layers=1)


@pytest.fixture
def card():
    with emulated():
        yield EmulatedDevice


def test_a_large_step_neither_waits_nor_sizes_anything_by_data(monkeypatch):
    step, buckets = large_step(), Buckets(512, 256)
    check_static([step], buckets)
    assert len(calls(step, ops.commit_path)) == 1
    for fault in (lambda x, rows: x[rows.tolist()], lambda x, rows: x[rows.nonzero()[:, 0]]):
        monkeypatch.setitem(KERNELS, ops.gather_rows, fault)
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
    ids = [own.generate([1], SamplingParams(max_tokens=3))[0].outputs[0].token_ids for own in (llm, LLM(target))]
    assert ids[0] == ids[1]


def test_a_step_that_cannot_be_captured_still_gives_its_tokens(card, target, monkeypatch, caplog):
    llm, params = on_gpu(target, **SMALL), SamplingParams(max_tokens=3)
    monkeypatch.setattr(card, "capture", out_of_memory)
    assert solo(llm, [[1]], params) == solo(LLM(target), [[1]], params)
    assert "could not be captured" in caplog.text


def test_an_image(card, tmp_path):
    save_llava(tmp_path, num_hidden_layers=1)
    chat, params = conversation(picture(0)), SamplingParams(max_tokens=2, logprobs=1)
    llms = on_gpu(tmp_path, transforms={"check": False}), LLM(tmp_path, dtype="float32")
    actual, expected = (llm.chat(chat, params)[0].outputs[0] for llm in llms)
    assert actual.token_ids == expected.token_ids
    assert actual.cumulative_logprob == pytest.approx(expected.cumulative_logprob, abs=1e-4)


def test_two_ranks(target):
    torchrun("-m", "tests.gpu.sharded", target)


def test_the_planner_fills_a_bucket_whose_rows_are_free(given_costs):
    buckets = row_buckets(100)
    assert buckets == [1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 100]
    planner = Planner(False, buckets)
    for rows in [1, 3, 7, 9, 16, 17, 24] * 60:
        given_costs(planner, StepCost(rows, 0.01 if rows <= 16 else 0.02))
    planner.set_load(1)
    assert planner.choose_drafts([[0.1] * 18], 1, 99) == [15]


def test_padding_follows_the_declared_inputs():
    assert Row(*NO_NODE) == Row(request=-1, offset=0, depth=0)
    buckets = Buckets(64, 4)
    values = {name: tensor[:0].numpy() for name, tensor in buckets.blank(1, 1, []).named().items()}
    values |= {"tokens": [7, 8, 9], "spans": [[0, 1, 0, 0], [1, 1, 5, 5], [2, 1, 0, 9]], "pages": [[1], [2, 3], []]}
    values |= {"nodes": [Row(0, 0, 0), Row(1, 0, 0)], "logit_rows": [0, 1, 2], "prompt_tokens": [5]}
    padded = buckets.pad(StepInputs.from_lists(values | {"logprob_counts": [1, 2, 3]}))
    assert (padded.tokens.tolist(), padded.spans[3].tolist()) == ([7, 8, 9, 0], [3, 0, 0, 0])
    assert padded.page_tables["pages"].tolist() == [[1, -1, -1, -1], [2, 3, -1, -1], [-1] * 4, [-1] * 4]
    assert (padded.logprob_counts.tolist(), padded.nodes[2].tolist()) == ([1, 2, 0, 0, 3, 0, 0, 0], list(NO_NODE))


@pytest.mark.parametrize(
    ("name", "capability", "message"),
    [
        ("cuda:2", (9, 0), "GPU number 2, and torch finds only 2"),
        ("cuda", (7, 5), "8.0 or later, and this GPU has 7.5"),
    ],
)
def test_a_gpu_that_will_not_do_is_named(monkeypatch, name, capability, message):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    for function, value in {"is_available": True, "device_count": 2, "get_device_capability": capability}.items():
        monkeypatch.setattr(torch.cuda, function, lambda *_, value=value: value)
    with pytest.raises(ValueError, match=message):
        LLM("never-opened", device=name)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    assert device.chosen_device(None) == "cuda"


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
