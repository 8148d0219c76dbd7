"""Latent attention's up-projection in each scheme. It is split by head, and its keys' half is transposed."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from autodeploy import LLM, SamplingParams
from autodeploy.factories.target.models import open_model
from tests.end_to_end.architectures.tiny import tiny_of
from tests.factories.checkpoint.quantized import checks
from tests.factories.checkpoint.quantized.originals import DATA
from tests.factories.checkpoint.quantized.write_safetensors import block_fp8
from tests.models import assert_matches_transformers, edit_config, outcome, random_prompts
from tests.tiers import usually_without

SCHEMES = sorted({file.parent.name for file in DATA.glob("*/digests.json")} - {"mxfp4"})
SOURCE = "model.layers.0.self_attn.q_proj."
UP = "model.layers.0.self_attn.kv_b_proj."


def deepseek(**sizes):
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    return tiny_of("deepseek_v3", num_hidden_layers=1, **heads, **sizes).requires_grad_(False)


def save_with_up_projection_of(scheme, folder):
    """A layer that the scheme's own library wrote, of 64 by 64, takes the up-projection's place."""
    model = deepseek(kv_lora_rank=64, qk_nope_head_dim=16, v_head_dim=16)
    model.get_parameter(f"{UP}weight").copy_(open_model(DATA / scheme).checkpoint.read(f"{SOURCE}weight").dequantize())
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    del tensors[f"{UP}weight"]
    stored = load_file(DATA / scheme / "model.safetensors")
    tensors |= {key.replace(SOURCE, UP): tensor for key, tensor in stored.items() if key.startswith(SOURCE)}
    save_file(tensors, folder / "model.safetensors")
    stated = json.loads((DATA / scheme / "config.json").read_text())["quantization_config"]
    edit_config(folder, quantization_config=stated)
    return model


def test_a_transposed_weight_reshapes_as_its_values_do():
    weight = open_model(DATA / "fp8").checkpoint.read(f"{SOURCE}weight")
    found, expected = (
        matrix.view(2, 32, 64).transpose(1, 2).reshape(-1, 32) for matrix in (weight, weight.dequantize())
    )
    assert torch.equal(found, expected)


@pytest.mark.parametrize("scheme", usually_without(set(SCHEMES) - {"gptq-act-order"}, SCHEMES))
def test_the_values_half_runs_on_its_codes(scheme, tmp_path):
    model = save_with_up_projection_of(scheme, tmp_path)
    stored = open_model(tmp_path).checkpoint.entries[f"{UP}weight"].quantized_as
    with LLM(tmp_path, dtype="float32") as llm:
        assert checks.formats_in(llm).count(str(stored)) == 1
        compare = checks.assert_close_to_transformers if stored.has_integer_products else assert_matches_transformers
        compare(llm, model)


def test_deepseek_v3s_own_head_sizes_in_blocks_of_fp8(tmp_path):
    """The projection to the latent and the rotary key has 576 outputs, which end within a block."""
    stated = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "float", "weight_block_size": [128, 128]}
    sizes = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "head_dim": 64, "v_head_dim": 128}
    model = deepseek(**sizes)
    model.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    for key in [key for key in tensors if "_proj" in key]:
        outputs, inputs = tensors[key].shape
        stored, values = block_fp8(torch.nn.functional.pad(tensors[key], (0, -inputs % 128, 0, -outputs % 128)), stated)
        tensors[key] = stored["weight"][:outputs, :inputs].contiguous()
        tensors[f"{key}_scale_inv"] = stored["weight_scale_inv"]
        model.get_parameter(key).copy_(values[:outputs, :inputs])
    save_file(tensors, tmp_path / "model.safetensors")
    with checks.drafting_for_itself(edit_config(tmp_path, quantization_config=stated), dtype="float32") as llm:
        assert_matches_transformers(llm, model, tolerance=1e-3)
        checks.assert_speculation_is_exact(llm)


@pytest.mark.thorough
@pytest.mark.distributed
@pytest.mark.parametrize("scheme", ["fp8", "gptq-act-order"])
def test_ranks_of_one_head_each_give_the_bits_of_one_rank(scheme, tmp_path):
    save_with_up_projection_of(scheme, tmp_path)
    prompts, params = random_prompts(2), SamplingParams(max_tokens=8, logprobs=3, ignore_eos=True)
    with LLM(tmp_path) as alone, LLM(tmp_path, world_size=2) as shared:
        assert [*map(outcome, shared.generate(prompts, params))] == [*map(outcome, alone.generate(prompts, params))]
