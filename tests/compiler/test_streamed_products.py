"""Transformers' side of the compile check, with its products on a pretended GPU, which refuses the host's tensors."""

import pytest
import torch
import transformers
from torch.nn import functional

from autodeploy.base import uploads
from autodeploy.compiler import check
from autodeploy.compiler.rounding import RoundedWeights
from autodeploy.factories.target import streamed_products
from autodeploy.factories.target.models import open_model
from autodeploy.factories.target.streamed_products import StreamedProducts
from autodeploy.kernels.weight_format import FP8, INT4
from tests.end_to_end.architectures.tiny import tiny_of
from tests.models import save_tiny
from tests.paths import TEST_DATA
from tests.runtime.gpu.elsewhere import ELSEWHERE, Elsewhere
from tests.runtime.gpu.emulation import emulated
from tests.runtime.gpu.engine_checks import on_gpu

TOKENS = [[5, 9, 3, 60, 7], [1, 2, 40, 4, 8]]


class Watched(Elsewhere):
    """Notes for each product with a matrix whether it is on the GPU, and its type."""

    def __init__(self):
        super().__init__()
        self.products = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        if function in (functional.linear, torch.addmm) or (function.__name__ == "matmul" and args[1].ndim == 2):
            self.products.add((hasattr(result.untyped_storage(), "is_elsewhere"), result.dtype))
        return result


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(streamed_products, "_WEIGHTS_AT_ONCE", 3000)
    monkeypatch.setattr(streamed_products, "_WEIGHTS_AT_ONCE_ON_A_GPU", 3000)
    monkeypatch.setattr(uploads, "_LEAST_STAGED_BYTES", 64)
    monkeypatch.setattr(uploads, "_STAGING_BYTES", 1000)


def logits_elsewhere(target, caplog, weights=None):
    with Watched() as watched:
        logits = target.eager_logits(TOKENS, weights, id, StreamedProducts(ELSEWHERE))
    assert watched.products == {(True, torch.float64)} and "on the CPU" not in caplog.text
    assert logits.dtype == torch.float32 and not hasattr(logits.untyped_storage(), "is_elsewhere")
    return logits


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_moe", "gpt_oss", "qwen3_next", "mamba2"])
def test_every_product_with_a_weight_is_on_the_gpu_and_gives_transformers_logits(family, tmp_path, caplog):
    tiny_of(family).save_pretrained(tmp_path)
    with torch.no_grad():
        expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(torch.tensor(TOKENS)).logits
    target = open_model(tmp_path)
    for logits in target.eager_logits(TOKENS), logits_elsewhere(target, caplog):
        torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["gptq-act-order", "fp8", "mxfp4", "nf4", "gguf/qwen35-moe-fused.gguf"])
def test_stored_codes_are_decoded_on_the_gpu(name, caplog, monkeypatch):
    target = open_model(TEST_DATA / "quantized" / name)
    expected = target.eager_logits(TOKENS)
    monkeypatch.setattr(streamed_products, "_on_cpu", None)
    torch.testing.assert_close(logits_elsewhere(target, caplog), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("form", [INT4, FP8], ids=["int4", "fp8"])
def test_floats_are_quantised_on_the_gpu(form, tmp_path, caplog, monkeypatch):
    target = open_model(save_tiny(tmp_path))
    weights = RoundedWeights(target.weights, {"lm_head.weight": (form, -1)})
    expected, devices = target.eager_logits(TOKENS, weights), set()

    def quantize(rows, form, real=streamed_products.quantize):
        devices.add(hasattr(rows.untyped_storage(), "is_elsewhere"))
        return real(rows, form)

    monkeypatch.setattr(streamed_products, "quantize", quantize)
    torch.testing.assert_close(logits_elsewhere(target, caplog, weights), expected, atol=1e-4, rtol=0)
    assert devices == {True} and not torch.allclose(expected, target.eager_logits(TOKENS), atol=1e-3)


def test_a_gpu_without_memory_is_given_up_with_one_warning(tiny, monkeypatch, caplog):
    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(streamed_products, "upload", fail)
    target, products = open_model(tiny), StreamedProducts(torch.device("cpu"))
    for _ in range(2):
        assert torch.equal(target.eager_logits(TOKENS, None, id, products), target.eager_logits(TOKENS))
    assert caplog.text.count("on the CPU: on the GPU, CUDA out of memory") == 1


def test_the_gpu_is_not_blamed_for_a_product_that_fails_anywhere(caplog):
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        StreamedProducts(torch.device("cpu")).linear(torch.ones(2, 3), torch.ones(4, 5))
    assert not caplog.text


@pytest.mark.parametrize("quantization", ["fp8", "int4"])
def test_an_engine_on_a_gpu_is_checked_there_with_its_rounding_imitated(tmp_path, monkeypatch, quantization):
    monkeypatch.setenv("AUTODEPLOY_CACHE", str(tmp_path / "cache"))
    model, noises = save_tiny(tmp_path / "model", num_hidden_layers=1), []
    monkeypatch.setattr(check.CompileCheck, "compare", lambda self, *_: noises.append(float(self._noise.mean())))
    with emulated():
        with monkeypatch.context() as patch:
            patch.setattr(streamed_products, "_on_cpu", None)
            on_gpu(model, quantization=quantization, max_num_tokens=2)
        monkeypatch.setenv("AUTODEPLOY_CACHE", str(tmp_path / "another"))
        monkeypatch.setattr(check, "StreamedProducts", lambda gpu: StreamedProducts())
        on_gpu(model, quantization=quantization, max_num_tokens=2)
    assert noises[0] > 1e-4 and noises[0] == pytest.approx(noises[1], rel=0.3)


def test_an_upload_in_pieces_is_whole():
    stored = torch.randn(70, 33).bfloat16()
    with Elsewhere():
        uploaded = uploads.upload(stored, ELSEWHERE)
        assert uploaded.device == ELSEWHERE and torch.equal(uploaded.cpu(), stored)
