"""Writes the quantised checkpoints of tests/data/quantized with each format's own library.

Beside each is `digests.json`, which identifies the float32 values that the library reads back from each weight.
Run `python -m tests.factories.checkpoint.quantized.write_safetensors`, with auto-round 0.16.1,
compressed-tensors 0.21.0,
nvidia-modelopt 0.49.0 and bitsandbytes 0.51.0 installed.
"""

import functools
import json
import tempfile
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file

from tests.factories.checkpoint.quantized.originals import DATA, digest, gguf_original, safetensors_original

# A writer takes a matrix. It returns the tensors that stand for it, by the ends of their keys, and their values.


def _linear(weight):
    layer = torch.nn.Linear(*reversed(weight.shape), bias=False).requires_grad_(False)
    layer.weight.copy_(weight)
    return layer


def _grid(weight, bits, group):
    groups = weight.unflatten(1, (-1, group))
    scales = ((groups.amax(2) - groups.amin(2)) / (2**bits - 1)).half().float()
    return scales, (-groups.amin(2) / scales).round().clamp(1, 2**bits - 1)


def gptq(weight, bits=4, group=32, version=1, act_order=False):
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    outputs, inputs = weight.shape
    kind = (qlinear_torch_zp if version == 1 else qlinear_torch).QuantLinear
    order = torch.randperm(inputs) if act_order else torch.arange(inputs)
    layer = kind(bits, group, inputs, outputs, bias=False)
    layer.device = "cpu"
    layer.pack(_linear(weight[:, order]), *_grid(weight[:, order], bits, layer.group_size))
    layer.g_idx = (torch.arange(inputs) // layer.group_size).int()
    if act_order:  # The packer takes whole groups, so its codes are moved to their inputs afterwards.
        shifts = torch.arange(0, 32, bits, dtype=torch.int32)[:, None]
        codes = (layer.qweight[:, None] >> shifts & 2**bits - 1).flatten(0, 1)[order.argsort()]
        layer.qweight = (codes.unflatten(0, (-1, 32 // bits)) << shifts).sum(1).int()
        layer.g_idx = layer.g_idx[order.argsort()]
    tensors = {name: getattr(layer, name) for name in ("qweight", "qzeros", "scales", "g_idx")}
    layer.scales = layer.scales.float()
    return tensors | {"bias": torch.zeros(outputs).half()}, layer(torch.eye(inputs)).T


def awq(weight):
    from auto_round.export.export_to_awq.utils import WQLinear_GEMM, dequantize_gemm

    scales, zeros = _grid(weight, 4, 32)
    layer = WQLinear_GEMM.from_linear(_linear(weight), 4, 32, scales=scales.T, zeros=zeros.T)
    values = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, 32).T
    return {name: getattr(layer, name) for name in ("qweight", "qzeros", "scales")}, values


def compressed(weight, config, format_name, **arguments):
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = torch.nn.Sequential(layer := _linear(weight))
    scheme = quantization.QuantizationScheme(targets=["Linear"], weights=quantization.QuantizationArgs(**arguments))
    quantization.apply_quantization_config(model, quantization.QuantizationConfig(config_groups={"all": scheme}))
    grid = (*layer.weight_scale.shape, 1)[:2]
    blocks = weight.view(grid[0], -1, grid[1], weight.shape[1] // grid[1])
    if (global_scale := getattr(layer, "weight_global_scale", None)) is not None:
        global_scale.copy_(generate_gparam(weight.min(), weight.max()))
    scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), scheme.weights, global_scale)
    layer.weight_scale.copy_(scales.view_as(layer.weight_scale))
    if (zero_points := getattr(layer, "weight_zero_point", None)) is not None:
        zero_points.copy_(zeros.view_as(zero_points))
    values = quantization.fake_quantize(
        weight, layer.weight_scale, zero_points, scheme.weights, global_scale=global_scale
    )
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=format_name)
    compressor.compress_model(model)
    config |= compressor.quantization_config.model_dump()
    return layer.state_dict(), values


def block_fp8(weight, config):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    quantizer = SimpleNamespace(quantization_config=SimpleNamespace(**config))
    codes, scales = Fp8Quantize(quantizer).convert({"layer.weight": weight}).values()
    values = Fp8Dequantize(quantizer)._dequantize_one(codes, scales, torch.float32)
    return {"weight": codes, "weight_scale_inv": scales}, values


def modelopt_nvfp4(weight):
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    codes, scales, scale = NVFP4QTensor.quantize(weight, 16)
    values = codes.dequantize(torch.float32, scale=scales, double_scale=scale, block_sizes={-1: 16})
    tensors = {"weight": codes._quantized_data, "weight_scale": scales, "weight_scale_2": scale}
    return tensors | {"input_scale": torch.tensor(0.01)}, values


def modelopt_fp8(weight):
    from modelopt.torch.quantization.qtensor import FP8QTensor

    codes, scale = FP8QTensor.quantize(weight)
    tensors = {"weight": codes._quantized_data, "weight_scale": scale, "input_scale": torch.tensor(0.01)}
    return tensors, codes.dequantize(torch.float32, scale=scale)


def modelopt_fp8_block(weight):
    from modelopt.torch.quantization.qtensor import FP8QTensor

    blocks = {-1: 32, -2: 32}
    codes, scales = FP8QTensor.quantize(weight, block_sizes=blocks)
    tensors = {"weight": codes._quantized_data, "weight_scale": scales[:, None, :, None]}  # As its exporter saves them.
    return tensors, codes.dequantize(torch.float32, scale=scales, block_sizes=blocks)


def modelopt_mxfp4(weight):
    from modelopt.torch.quantization.qtensor import MXFP4QTensor

    codes, scales = MXFP4QTensor.quantize(weight, 32)
    tensors = {"weight": codes._quantized_data, "weight_scale": scales.view(len(weight), -1)}
    return tensors, codes.dequantize(torch.float32, scale=scales, block_sizes={-1: 32})


def nf4(weight, nested):
    from bitsandbytes import functional

    codes, state = functional.quantize_4bit(weight, blocksize=64, compress_statistics=nested, quant_type="nf4")
    tensors = {f"weight.{name}": tensor for name, tensor in state.as_dict(packed=True).items()}
    return tensors | {"weight": codes}, functional.dequantize_4bit(codes, state)


def _schemes():
    """Each checkpoint's name, `quantization_config` and writer."""
    for name, config, options in [
        ("gptq", {"bits": 4, "group_size": 32}, {}),
        ("gptq-v2", {"bits": 4, "group_size": -1, "checkpoint_format": "gptq_v2"}, {"version": 2, "group": -1}),
        ("gptq-act-order", {"bits": 4, "group_size": 16, "desc_act": True}, {"group": 16, "act_order": True}),
        ("gptq-8-bit", {"bits": 8, "group_size": 32}, {"bits": 8}),
    ]:
        yield name, config | {"quant_method": "gptq"}, functools.partial(gptq, **options)
    yield "awq", {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True}, awq
    fp4 = {"num_bits": 4, "type": "float", "scale_dtype": torch.float8_e4m3fn, "zp_dtype": torch.float8_e4m3fn}
    mx = {"type": "float", "group_size": 32, "scale_dtype": torch.uint8, "zp_dtype": torch.uint8}
    for name, format_name, arguments in [
        ("w4a16", "pack-quantized", {"num_bits": 4, "strategy": "group", "group_size": 32}),
        ("w4a16-asymmetric", "pack-quantized", {"num_bits": 4, "group_size": 32, "symmetric": False}),
        ("w8a16", "pack-quantized", {"num_bits": 8, "strategy": "channel"}),
        ("w8a8", "int-quantized", {"num_bits": 8, "strategy": "channel"}),
        ("fp8", "float-quantized", {"num_bits": 8, "type": "float", "strategy": "tensor"}),
        ("fp8-block", "float-quantized", {"type": "float", "strategy": "block", "block_structure": [16, 32]}),
        ("nvfp4", "nvfp4-pack-quantized", fp4 | {"strategy": "tensor_group", "group_size": 16}),
        ("mxfp4", "mxfp4-pack-quantized", mx | {"num_bits": 4}),
        ("mxfp8", "mxfp8-quantized", mx | {"num_bits": 8}),
    ]:
        config = {}
        yield (
            f"compressed-{name}",
            config,
            functools.partial(compressed, config=config, format_name=format_name, **arguments),
        )
    for name, scale_format in [("fp8", "float"), ("fp8-ue8m0", "ue8m0")]:
        config = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [32, 32], "scale_fmt": scale_format}
        yield name, config, functools.partial(block_fp8, config=config)
    yield "modelopt-nvfp4", {"quant_method": "modelopt", "quant_algo": "NVFP4"}, modelopt_nvfp4
    yield "modelopt-fp8", {"quant_method": "modelopt", "quant_algo": "FP8"}, modelopt_fp8
    yield "modelopt-fp8-block", {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"}, modelopt_fp8_block
    yield "modelopt-mxfp4", {"quant_method": "modelopt", "quant_algo": "MXFP4"}, modelopt_mxfp4
    bitsandbytes = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    for name, nested in [("nf4", False), ("nf4-nested", True)]:
        yield name, bitsandbytes | {"bnb_4bit_use_double_quant": nested}, functools.partial(nf4, nested=nested)


def save(name, model, quantization_config, tensors, values):
    (folder := DATA / name).mkdir(parents=True, exist_ok=True)
    config = model.config.to_diff_dict() | {"dtype": "bfloat16", "quantization_config": quantization_config}
    (folder / "config.json").write_text(json.dumps(config, default=str) + "\n")
    (folder / "digests.json").write_text(json.dumps({key: digest(tensor) for key, tensor in values.items()}) + "\n")
    save_file({key: tensor.contiguous().clone() for key, tensor in tensors.items()}, folder / "model.safetensors")


def as_saved(model):
    """With a key for each expert's matrices, where transformers writes them so."""
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return {key: tensor.bfloat16() for key, tensor in load_file(f"{folder}/model.safetensors").items()}


def write_gpt_oss():
    """Transformers can only read these, so the codes are random."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model = gguf_original("gpt-oss")
    tensors, values = as_saved(model), {}
    for key in [key for key in tensors if key.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(key).shape
        blocks = tensors[f"{key}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = tensors[f"{key}_scales"] = torch.randint(121, 125, blocks.shape[:3], dtype=torch.uint8)
        values[key] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    save("mxfp4", model, {"quant_method": "mxfp4"}, tensors, values)


def main():
    torch.manual_seed(0)
    model = safetensors_original()
    for name, config, write in _schemes():
        tensors, values = as_saved(model), {}
        # One projection stays as it is, beside two quantised ones with which it is fused.
        for key in [key for key in tensors if key.endswith("proj.weight") and "1.self_attn.k_proj" not in key]:
            weight = tensors.pop(key).float()
            stored, values[key] = write(weight)
            assert (values[key] - weight).std() < 0.2 * weight.std(), (name, key)
            tensors |= {key.removesuffix("weight") + end: tensor for end, tensor in stored.items()}
        save(name, model, config, tensors, values)
    write_gpt_oss()


if __name__ == "__main__":
    main()
