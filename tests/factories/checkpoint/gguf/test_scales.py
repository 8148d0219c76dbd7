"""Tensors of a GGUF file that are no weights of the language model: the scales of matrices, and encoders."""

import gguf
import numpy as np
import pytest
import torch

from autodeploy import LLM
from autodeploy.factories.checkpoint.gguf.blocks import BLOCK_TYPES
from autodeploy.factories.checkpoint.gguf.checkpoint import GgufCheckpoint
from autodeploy.factories.checkpoint.gguf.scales import scaled_format
from autodeploy.factories.target.models import open_model
from tests.factories.checkpoint.gguf.edits import rewritten
from tests.factories.checkpoint.quantized import checks
from tests.factories.checkpoint.quantized.originals import DATA, gguf_original, wide_llama

FOLDER = DATA / "gguf"
SPLIT = sorted(FOLDER.glob("every-type-*.gguf"))
NVFP4 = gguf.GGMLQuantizationType.NVFP4


def floats(*values):
    return np.float32(values), None


def test_nvfp4_experts_run_on_their_codes_each_with_its_scale(tmp_path):
    blocks = np.random.default_rng(0).integers(256, size=(3, 32, 36), dtype=np.uint8)
    blocks[..., :4] = 0x30 + blocks[..., :4] % 16
    scales = 0.03, 0.11, 0.06
    tensors = {"weight": (blocks, NVFP4), "scale": floats(*scales), "input_scale": floats(7, 8, 9)}
    file = rewritten(
        tmp_path, {}, {f"blk.0.ffn_down_exps.{end}": tensor for end, tensor in tensors.items()}, source="mixtral"
    )

    target, name = open_model(file), "model.layers.0.mlp.experts.down_proj"
    expected = torch.tensor(gguf.dequantize(blocks, NVFP4)) * torch.tensor(scales)[:, None, None]
    torch.testing.assert_close(target.weights.read(name).dequantize(), expected, atol=0, rtol=2e-7)
    assert target.remapping().names["blk.0.ffn_down_exps.scale"] == name
    assert target.weights.report().ignored == ["blk.0.ffn_down_exps.input_scale"]
    with LLM(file) as llm:
        assert str(BLOCK_TYPES["NVFP4"].format) in checks.formats_in(llm)
        checks.assert_close_to_transformers(llm, checks.with_weights(gguf_original("mixtral"), target.weights))


@pytest.fixture(scope="module")
def every_type_scaled(tmp_path_factory):
    """A quantiser keeps the scales when it gives their matrices other types. These have a scale of a half."""
    stored = {tensor.name: (tensor.data, tensor.tensor_type) for tensor in gguf.GGUFReader(SPLIT[1]).tensors}
    stored["blk.3.attn_q.weight"] = wide_llama().model.layers[3].self_attn.q_proj.weight.half().numpy(), None
    matrices = [key for key, entry in GgufCheckpoint(SPLIT[0]).entries.items() if len(entry.shape) == 2]
    scales = {key.replace(".weight", ".scale"): floats(0.5) for key in matrices}
    whole = dict.fromkeys(("split.no", "split.count", "split.tensors.count"))
    return [
        rewritten(tmp_path_factory.mktemp("gguf"), whole, stored | added, source=SPLIT[0].stem)
        for added in ({}, scales)
    ]


def test_a_scale_applies_to_a_matrix_of_any_type(every_type_scaled):
    plain, scaled = map(GgufCheckpoint, every_type_scaled)
    assert plain.entries.keys() == scaled.entries.keys()
    for key, entry in plain.entries.items():
        assert torch.equal(scaled.read(key), plain.read(key).float() * (0.5 if len(entry.shape) == 2 else 1)), key


@pytest.mark.filterwarnings("ignore:.*no kernels of their own")
def test_scaled_matrices_of_every_type_run_on_their_codes(every_type_scaled):
    _, file = every_type_scaled
    with LLM(file) as llm:
        assert {str(scaled_format(BLOCK_TYPES[name].format)) for name in ("Q4_K", "Q4_1", "MXFP4")} < {
            *checks.formats_in(llm)
        }
        checks.assert_close_to_transformers(llm, checks.with_weights(wide_llama(), open_model(file).weights))


def test_encoders_in_the_file_are_named_and_left_out(tmp_path, caplog):
    tensors = dict.fromkeys(("v.blk.0.attn_k.bias", "mm.mm_soft_emb_norm.weight", "a.conv1d.0.bias"), floats(1, 2))
    metadata = {"gemma3.vision.block_count": 1, "gemma3.mm.tokens_per_image": 256, "clip.has_vision_encoder": True}
    target = open_model(rewritten(tmp_path, metadata, tensors, source="gemma3"))
    assert target.weights.report().ignored == list(tensors)
    assert "not loaded: a.conv1d.0.bias, mm.mm_soft_emb_norm.weight, v.blk.0.attn_k.bias" in caplog.text
    assert torch.equal(target.eager_logits([[5] * 20]), open_model(FOLDER / "gemma3.gguf").eager_logits([[5] * 20]))
