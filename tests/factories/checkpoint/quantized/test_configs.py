"""What a `quantization_config` decides, and what it leaves to the tensors."""

import json
import re
import shutil

import pytest
import torch
import transformers

from autodeploy import LLM, CheckpointError, UnsupportedModelError
from autodeploy.factories.checkpoint.quantized.schemes import scheme_of
from autodeploy.factories.target.models import open_model
from tests.end_to_end.architectures.tiny import tiny_of
from tests.factories.checkpoint.quantized.originals import DATA, digest
from tests.models import edit_config, save_edited, save_tiny

LAYER = "model.layers.0.self_attn.q_proj"
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 32]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "data_type": "int", "autoround_version": "0.16.1", "iters": 0}
GPTQMODEL_FP8 = {"quant_method": "fp8", "method": "fp8", "bits": 8, "format": "float8_e4m3fn", "group_size": -1}
INVERSE = {"weight_scale_method": "row", "weight_scale_semantics": "inverse"}
QUARK_EXPORT = {"kv_cache_group": ["*k_proj"], "min_kv_scale": 0.0, "pack_method": "reorder", "weight_format": "real"}


def stated_in(name):
    return json.loads((DATA / name / "config.json").read_text())["quantization_config"]


def compressed(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"all": {"targets": ["Linear"], "weights": weights}}}


def quark(algorithm="awq", **weight):
    layers = {"weight": weight, "input_tensors": {"dtype": "int8", "is_dynamic": True}, "bias": None}
    fields = {"global_quant_config": layers, "algo_config": [{"name": algorithm}], "export": QUARK_EXPORT}
    return {"quant_method": "quark", "exclude": ["lm_head"], "layer_quant_config": {}} | fields


def described(name, folder, config, edit=id):
    return edit_config(save_edited(DATA / name, folder, edit), quantization_config=config)


def values_in(folder):
    return open_model(folder).checkpoint.read(f"{LAYER}.weight").dequantize()


def assert_has_the_writers_values(folder):
    assert digest(values_in(folder)) == json.loads((folder / "digests.json").read_text())[f"{LAYER}.weight"]


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("fp8", FP8 | {"fmt": "float8_e4m3fn", "modules_to_not_convert": ["gate", "lm_head"]}),
        ("fp8", FP8 | {"weight_per_tensor": False, "act_per_tensor": False, "ignored_layers": ["lm_head"]}),
        ("fp8", {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}),
        ("fp8-ue8m0", {"quant_method": "mxfp8"}),
        ("modelopt-fp8", {"quant_method": "fp8", "kv_cache_scheme": "static", "export": QUARK_EXPORT}),
        ("modelopt-fp8", {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}),
        ("modelopt-fp8", {"quant_method": "w8a8_fp8"}),
        ("modelopt-fp8", quark(dtype="fp8_e4m3", qscheme="per_tensor", ch_axis=None, is_scale_quant=False)),
        ("modelopt-mxfp4", quark(dtype="fp4", qscheme="per_group", ch_axis=-1, group_size=32, scale_format="e8m0")),
        ("modelopt-nvfp4", {"quant_algo": "W4A16_NVFP4", "producer": {"name": "modelopt", "version": "0.49.0"}}),
        ("modelopt-nvfp4", {"quant_method": "modelopt", "quantized_layers": {LAYER: {"quant_algo": "NEW"}}}),
        ("modelopt-nvfp4", stated_in("compressed-w4a16")),  # Left over from the model that was quantised again.
        ("compressed-w4a16", compressed(num_bits=4) | {"format": "new", "transform_config": {}, "version": "0.21"}),
        ("compressed-w8a8", compressed() | {"sparsity_config": {"format": "dense", "global_sparsity": 0.5}}),
        ("compressed-nvfp4", AUTO_ROUND | {"packing_format": "auto_round:llm_compressor", "data_type": "nv_fp"}),
        ("gptq", AUTO_ROUND),
        ("gptq", AUTO_ROUND | {"packing_format": "auto_round:auto_gptq", "extra_config": {"lm_head": {"bits": 16}}}),
        ("gptq-v2", AUTO_ROUND | {"packing_format": "auto_round"}),
        ("awq", AUTO_ROUND | {"packing_format": "auto_round:auto_awq"}),
        ("gptq", GPTQ | {"model_file_base_name": "model", "is_marlin_format": False, "exllama_config": {"version": 1}}),
        ("gptq-8-bit", GPTQ | {"dynamic": {"-:.*gate": {}, "+:.*": {"bits": 8}}, "meta": {"quantizer": ["gptqmodel"]}}),
        ("gptq-v2", GPTQ | {"format": "GPTQ_V2", "method": "gptq", "pack_dtype": "int32", "lm_head": False}),
        ("gptq", GPTQ | {"pack_impl": "cpu", "hyb_act": False}),
        ("awq", AWQ | {"backend": "autoawq", "do_fuse": False, "pack_method": "reorder", "a_later_key": None}),
        ("nf4", {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}),
    ],
)
def test_known_tensors_load_under_any_tools_description(name, config, tmp_path):
    assert_has_the_writers_values(described(name, tmp_path, config))


@pytest.mark.parametrize(
    "config",
    [
        transformers.GPTQConfig(4),
        transformers.AwqConfig(),
        transformers.AutoRoundConfig(),
        transformers.FineGrainedFP8Config(modules_to_not_convert=["lm_head"]),
        transformers.FbgemmFp8Config(),
        transformers.Mxfp4Config(),
        transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"),
    ],
    ids=lambda config: type(config).__name__,
)
def test_every_key_that_transformers_writes_is_known(config):
    written = json.loads(json.dumps(config.to_dict()))
    assert scheme_of({key: "set" if value is None else value for key, value in written.items()}, "model").is_known


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("fp8", FP8 | {"hadamard": False}, "hadamard is a key whose effect is unknown"),
        ("compressed-w4a16", compressed(offset=1), "config_groups['all'].weights.offset is a key"),
        ("compressed-fp8", compressed() | {"kv_cache_scheme": {"rotate": True}}, "kv_cache_scheme.rotate is a key"),
        ("gptq", GPTQ | {"dynamic": {"+:.*": {"shift": 1}}}, "dynamic['+:.*'].shift is a key"),
        ("modelopt-fp8", {"quantization": {"quant_algo": "FP8", "swizzled": True}}, "quantization.swizzled is a key"),
        ("gptq", GPTQ | {"rotation": "hadamard"}, "rotation asks for rotations"),
        ("gptq", GPTQ | {"adapter": {"name": "lora", "rank": 8}}, "adapter asks for a low-rank correction"),
        ("gptq", AUTO_ROUND | {"extra_config": {LAYER: {"rotation_config": {"size": 32}}}}, "rotation_config asks"),
        ("compressed-fp8", compressed() | {"moe_sparsity_config": {"method": "prune"}}, "pruned experts"),
        ("modelopt-fp8", quark("rotation", dtype="fp8_e4m3"), "algo_config is 'rotation'"),
        ("fp8", FP8 | {"weight_block_size": "32x32"}, "malformed quantization_config: weight_block_size"),
        # The same tensors could mean something else.
        ("gptq", GPTQ | {"format": "gptq", "checkpoint_format": "gptq_v2"}, "is 'gptq'; the GPTQ checkpoint_format"),
        ("gptq", GPTQ | {"checkpoint_format": "gptq_v3"}, "checkpoint_format is 'gptq_v3'"),
        ("gptq", AUTO_ROUND | {"packing_format": "auto_round:new"}, "packing_format is 'auto_round:new'"),
        ("gptq", AUTO_ROUND | {"backend": "auto_round:exllamav2"}, "backend is 'auto_round:exllamav2'"),
        ("awq", AWQ | {"pack_method": "order"}, "pack_method is 'order'"),
        ("awq", AWQ | {"pack_method": "reorder", "zero_point": False}, "zero_point, beside a pack_method, is False"),
        ("fp8", {"quant_method": "w8a8_fp8"}, "'w8a8_fp8', whose weight_scale_inv may multiply or divide"),
        ("fp8", FP8 | {"weight_scale_semantics": "log"}, "weight_scale_semantics is 'log'"),
        ("fp8", FP8 | {"weight_scale_method": "block"}, "weight_scale_semantics is None"),
        ("modelopt-fp8", GPTQMODEL_FP8 | INVERSE, "'inverse', but a layer has a weight_scale"),
        ("compressed-mxfp4", AUTO_ROUND | {"data_type": "mx_int"}, "data_type is 'mx_int'"),
        ("compressed-w8a8", quark(dtype="int8", qscheme="per_channel", ch_axis=0), "weight.dtype is 'int8'"),
        ("modelopt-fp8", quark(dtype="fp8_e4m3", qscheme="per_channel", ch_axis=1), "weight.ch_axis is 1"),
    ],
)
def test_what_could_change_the_numbers_is_refused_by_name(name, config, message, tmp_path):
    with pytest.raises(UnsupportedModelError, match=re.escape(message)):
        LLM(described(name, tmp_path, config))


def test_a_layer_that_nothing_reads_may_have_scales_of_unknown_meaning(tmp_path):
    head = {"mtp.fc.weight": torch.ones(64, 64).to(torch.float8_e4m3fn), "mtp.fc.weight_scale_inv": torch.ones(1, 1)}
    assert_has_the_writers_values(save_edited(DATA / "awq", tmp_path, lambda tensors: tensors.update(head)))


def test_an_unknown_method_needs_a_known_layer(tmp_path):
    with pytest.raises(UnsupportedModelError, match="'bitnet', and no layer has a layout that is known"):
        LLM(edit_config(save_tiny(tmp_path), quantization_config={"quant_method": "bitnet"}))


@pytest.mark.parametrize(
    ("name", "config", "lost"),
    [
        ("compressed-w4a16-asymmetric", None, "weight_zero_point"),
        ("compressed-w8a8", compressed(symmetric=False), "weight_zero_point"),
        ("compressed-w4a16", compressed(actorder="group"), "weight_g_idx"),
        ("gptq-act-order", None, "g_idx"),
    ],
)
def test_a_tensor_that_the_config_promises_must_be_there(name, config, lost, tmp_path):
    folder = described(name, tmp_path, config or stated_in(name), lambda tensors: tensors.pop(f"{LAYER}.{lost}", None))
    with pytest.raises(CheckpointError, match=f"lacks .*{lost}"):
        values_in(folder)


@pytest.mark.parametrize(("method", "shape"), [("tensor", ()), ("row", (64,)), ("block", (2, 2))])
def test_gptqmodels_fp8_scales_divide(method, shape, tmp_path):
    codes, inverse = torch.randn(64, 64).to(torch.float8_e4m3fn), torch.rand(shape) + 100
    layer = {f"{LAYER}.weight": codes, f"{LAYER}.weight_scale_inv": inverse}
    config = GPTQMODEL_FP8 | INVERSE | {"weight_scale_method": method}
    folder = described("fp8", tmp_path, config, lambda tensors: tensors.update(layer))
    divisors = torch.kron(inverse, torch.ones(32, 32)) if method == "block" else inverse.view(-1, 1)
    torch.testing.assert_close(values_in(folder), codes.float() / divisors, rtol=2**-22, atol=0)


@pytest.mark.parametrize(("name", "bits", "ones"), [("gptq", 4, 0x11111111), ("gptq-8-bit", 8, 0x01010101)])
def test_gptq_version_1_gives_back_what_a_zero_point_of_0_borrowed(name, bits, ones, tmp_path):
    zero_points = torch.arange(2 * 64).view(2, -1, 32 // bits) % 5 // 2 * 3  # 0, 0, 3, 3, 6 and again.
    words = (zero_points << torch.arange(0, 32, bits)).sum(2)
    found = []
    for version, stored in ("gptq", words - ones), ("gptq_v2", words):
        layer = {f"{LAYER}.qzeros": stored.int()}
        config = stated_in(name) | {"checkpoint_format": version}
        found.append(values_in(described(name, tmp_path, config, lambda tensors, added=layer: tensors.update(added))))
    assert torch.equal(*found)


@pytest.mark.parametrize(
    "config",
    [
        {"quant_method": "fp8"},  # Transformers' default.
        {"quant_method": "auto-round", "extra_config": {LAYER: {"group_size": [128, 128]}}},
        {
            "quant_method": "compressed-tensors",
            "config_groups": {str(size): {"weights": {"block_structure": [size, size]}} for size in (32, 128)},
        },
    ],
)
def test_a_last_block_that_is_not_full_has_the_stated_size(config, tmp_path):
    """Two blocks of 96 would fit as well."""
    scales = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    layer = {f"{LAYER}.weight": torch.ones(192, 192).to(torch.float8_e4m3fn), f"{LAYER}.weight_scale_inv": scales}
    folder = described("fp8", tmp_path, config, lambda tensors: tensors.update(layer))
    assert torch.equal(values_in(folder), torch.kron(scales, torch.ones(128, 128))[:192, :192])


def test_scales_for_activations_and_the_kv_cache_are_left_out(tmp_path):
    ends = "k_scale", "k_zero_point", "prob_output_scale", "k_proj.k_bias", "q_proj.input_scale_ub"
    extras = {f"model.layers.0.self_attn.{end}": torch.ones(1) for end in ends}
    extras["model.layers.1.mlp.experts.down_proj_activation_scale"] = torch.ones(3)
    folder = save_edited(DATA / "modelopt-fp8", tmp_path, lambda tensors: tensors.update(extras))
    assert open_model(folder).checkpoint.entries.keys() == open_model(DATA / "modelopt-fp8").checkpoint.entries.keys()


def test_a_text_config_may_hold_it(tmp_path):
    tiny_of("llava").save_pretrained(source := tmp_path / "floats")
    codes = torch.randn(64, 64).to(torch.float8_e4m3fn)

    def quantise(tensors):
        [key] = [key for key in tensors if "language_model" in key and key.endswith("layers.0.self_attn.q_proj.weight")]
        tensors |= {key: codes, f"{key}_scale_inv": torch.full((2, 2), 0.5)}

    folder = save_edited(source, tmp_path / "fp8", quantise)
    name = "model.language_model.layers.0.self_attn.q_proj.weight"
    overridden = open_model(folder, hf_overrides={"text_config": {"quantization_config": FP8}})
    assert torch.equal(overridden.weights.read(name).dequantize(), codes.float() / 2)
    text_config = json.loads((folder / "config.json").read_text())["text_config"]
    edit_config(folder, text_config=text_config | {"quantization_config": FP8})
    assert torch.equal(open_model(folder).weights.read(name).dequantize(), codes.float() / 2)


@pytest.mark.parametrize(
    ("name", "config", "file", "fields"),
    [
        ("modelopt-nvfp4", None, "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}),
        ("gptq", None, "quantize_config.json", {"bits": 4, "group_size": 32}),
        ("awq", None, "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM", "zero_point": True}),
        ("gptq-v2", GPTQ, "quantize_config.json", GPTQ | {"checkpoint_format": "gptq_v2"}),
        ("awq", AWQ, "quantize_config.json", {"bits": 3}),
        ("gptq", GPTQ | {"new_key": None}, "quantize_config.json", GPTQ | {"new_key": 1}),
    ],
)
def test_a_side_file_of_the_same_method_gives_what_config_json_leaves_out(name, config, file, fields, tmp_path):
    folder = edit_config(shutil.copytree(DATA / name, tmp_path / name), quantization_config=config)
    (folder / file).write_text(json.dumps(fields))
    assert_has_the_writers_values(folder)
