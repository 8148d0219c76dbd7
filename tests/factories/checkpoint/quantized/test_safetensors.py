"""Checkpoints that each quantisation scheme's own library wrote."""

import json
import shutil

import pytest
import torch

from autodeploy import LLM, CheckpointError, SamplingParams, UnsupportedModelError
from autodeploy.factories.target.models import open_model
from autodeploy.kernels.quantized_tensor import QuantizedTensor
from autodeploy.kernels.weight_format import INT8, WeightFormat
from tests.factories.checkpoint.quantized import checks
from tests.factories.checkpoint.quantized.originals import DATA, digest, gguf_original, safetensors_original
from tests.models import assert_matches_transformers, edit_config, outcome, random_prompts, save_edited
from tests.tiers import usually_without

NAMES = sorted(file.parent.name for file in DATA.glob("*/digests.json"))
LAYER = "model.layers.0.self_attn.q_proj"
# These differ from another only in how they are read, which the first test covers.
ALIKE = [
    "compressed-fp8",
    "compressed-mxfp4",
    "compressed-mxfp8",
    "compressed-w4a16-asymmetric",
    "compressed-w8a16",
    "fp8-ue8m0",
    "gptq-8-bit",
    "gptq-v2",
    "modelopt-fp8-block",
    "modelopt-mxfp4",
    "nf4",
]


def original(name):
    return gguf_original("gpt-oss") if name == "mxfp4" else safetensors_original()


@pytest.mark.parametrize("name", NAMES)
def test_weights_decode_to_exactly_the_writers_values(name):
    checkpoint = open_model(DATA / name).checkpoint
    found = {
        key: digest(checkpoint.read(key).dequantize())
        for key, entry in checkpoint.entries.items()
        if entry.quantized_as
    }
    assert found == json.loads((DATA / name / "digests.json").read_text())


@pytest.mark.parametrize("name", usually_without(ALIKE, NAMES))
def test_it_runs_on_its_codes_matches_transformers_and_speculates_exactly(name, caplog):
    target = open_model(DATA / name)
    model = checks.with_weights(original(name), target.weights)
    [stored] = {entry.quantized_as for entry in target.checkpoint.entries.values()} - {None}
    with checks.drafting_for_itself(DATA / name, dtype="float32") as llm:
        assert set(checks.formats_in(llm)) == {str(stored), "bfloat16"}
        assert set(checks.formats_in(llm, "draft")) == {str(stored), str(INT8)}
        (checks.assert_close_to_transformers if stored.has_integer_products else assert_matches_transformers)(
            llm, model
        )
        checks.assert_speculation_is_exact(llm)
    assert "not used row by row" not in caplog.text


def test_experts_are_stacked_from_their_own_codes():
    target = open_model(DATA / "gptq-act-order")
    stacked = target.weights.read("model.layers.1.mlp.experts.gate_up_proj")
    parts = [target.checkpoint.read(f"model.layers.1.mlp.experts.2.{name}_proj.weight") for name in ("gate", "up")]
    assert isinstance(stacked, QuantizedTensor)
    assert torch.equal(stacked.dequantize()[2], torch.cat([part.dequantize() for part in parts]))


@pytest.mark.distributed
@pytest.mark.parametrize("name", ["gptq-act-order", pytest.param("mxfp4", marks=pytest.mark.thorough)])
def test_two_ranks_give_the_bits_of_one(name):
    prompts, params = random_prompts(2), SamplingParams(max_tokens=8, logprobs=3, ignore_eos=True)
    with LLM(DATA / name) as alone, LLM(DATA / name, world_size=2) as shared:
        assert set(checks.formats_in(shared)) == set(checks.formats_in(alone))
        assert [*map(outcome, shared.generate(prompts, params))] == [*map(outcome, alone.generate(prompts, params))]


def test_quantization_rounds_only_what_is_stored_as_floats():
    with LLM(DATA / "mxfp4", quantization="int8") as llm:
        assert {WeightFormat.of(form).codes for form in checks.formats_in(llm)} == {"e2m1", "uint8"}


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("gptq", {"quant_method": "hqq"}, "quant_method is 'hqq'"),
        ("gptq", {"quant_method": ["gptq"]}, "quant_method is"),
        ("gptq", {"bits": 3}, "GPTQ bits is 3"),
        ("gptq", {"checkpoint_format": "marlin"}, "'marlin'"),
        ("awq", {"version": "gemv"}, "AWQ version is 'gemv'"),
        ("compressed-w4a16", {"transform_config": {"config_groups": {"u": {}}}}, "rotations"),
        ("compressed-w4a16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("compressed-w4a16", {"format": "marlin-24"}, "marlin-24"),
        ("compressed-w4a16", {"config_groups": [1]}, "malformed quantization_config"),
        ("fp8", {"fmt": "e5m2"}, "e5m2"),
        ("modelopt-fp8", {"quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        ("nf4", {"bnb_4bit_quant_type": "fp4"}, "'fp4'"),
        ("nf4", {"load_in_8bit": True}, "'int8'"),
    ],
)
def test_any_other_scheme_is_refused_by_name(name, fields, message, tmp_path):
    stated = json.loads((DATA / name / "config.json").read_text())["quantization_config"]
    folder = edit_config(shutil.copytree(DATA / name, tmp_path / name), quantization_config=stated | fields)
    with pytest.raises(UnsupportedModelError, match=message):
        LLM(folder)


def changed(end, change):
    return lambda tensors: tensors.update({f"{LAYER}.{end}": change(tensors.get(f"{LAYER}.{end}")).contiguous()})


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("gptq", lambda tensors: tensors.pop(f"{LAYER}.qzeros"), f"lacks {LAYER}.qzeros"),
        ("gptq", changed("scales", lambda scales: scales[:, :9]), f"{LAYER}.qweight is .* needs"),
        ("gptq", changed("g_idx", lambda groups: groups * 9), "does not put 32 inputs in each group"),
        ("gptq", changed("bias", lambda bias: bias + 1), f"unexpected tensors: {LAYER}.bias"),
        ("awq", changed("qweight", lambda words: words[:48]), "misshapen|multiple of 16"),
        ("fp8", lambda tensors: tensors.pop(f"{LAYER}.weight_scale_inv"), "no quantization_config gives its scales"),
        ("fp8", changed("weight", lambda codes: (codes.float() * torch.nan).to(codes.dtype)), "holds NaN"),
        ("modelopt-nvfp4", changed("pre_quant_scale", lambda _: torch.ones(64)), "pre_quant_scale"),
        ("modelopt-nvfp4", lambda tensors: tensors.pop(f"{LAYER}.weight_scale_2"), "neither MXFP4 nor NVFP4"),
        ("nf4", changed("weight.quant_map", lambda values: values.flip(0)), "not NF4's"),
        ("nf4", changed("weight.quant_state.bitsandbytes__nf4", lambda text: text[:9]), "quant_state.* malformed"),
    ],
)
def test_a_damaged_layer_is_named(name, edit, message, tmp_path):
    with pytest.raises((CheckpointError, UnsupportedModelError), match=message):
        LLM(save_edited(DATA / name, tmp_path, edit))
