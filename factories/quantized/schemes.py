"""Tells from a `quantization_config` which layouts a checkpoint may hold, and refuses every other scheme by name."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from autodeploy.core.errors import UnsupportedModelError
from autodeploy.factories.quantized import layouts
from autodeploy.factories.quantized.layer import Layer, Quantized
from autodeploy.factories.quantized.layouts import Config

Layouts = dict[str, Callable[[Layer, Config], Quantized]]
"""For the end of a key that marks a quantised layer, the layer's layout. The first that matches is taken."""

_COMPRESSED_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "nvfp4-pack-quantized"),
    *("mixed-precision", "dense", None),
)
_MODELOPT_ALGORITHMS = "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4"


def _require(option: str, value: Any, supported: Collection[Any]) -> None:
    if value not in list(supported):
        names = ", ".join(repr(name) for name in supported if name is not None)
        raise UnsupportedModelError(f"its {option} is {value!r:.80}, and only {names or 'none'} can be run")


def _gptq(config: Config) -> Layouts:
    _require("GPTQ format", config.get("checkpoint_format", config.get("format")), ["gptq", "gptq_v2", None])
    _require("GPTQ is_marlin_format", config.get("is_marlin_format") or None, [None])
    _require("GPTQ rotation", config.get("rotation"), [None])
    _require("number of GPTQ bits", config.get("bits"), [4, 8])
    return {"qweight": layouts.gptq}


def _awq(config: Config) -> Layouts:
    _require("AWQ version", str(config.get("version", config.get("format", "gemm"))).lower(), ["gemm"])
    _require("AWQ backend", config.get("backend") if config.get("backend") == "llm-awq" else None, [None])
    _require("number of AWQ bits", config.get("bits", config.get("w_bit")), [4])
    return {"qweight": layouts.awq}


def _compressed_tensors(config: Config) -> Layouts:
    _require("transform_config (rotations)", config.get("transform_config") or None, [None])
    _require("sparsity format", (config.get("sparsity_config") or {}).get("format"), ["dense", None])
    _require("quantization_status", config.get("quantization_status"), ["compressed", "frozen", None])
    block_sizes: list[list[int]] = []
    for group in (config, *config.get("config_groups", {}).values()):
        _require("compressed-tensors format", group.get("format"), _COMPRESSED_FORMATS)
        block_sizes += filter(None, [(group.get("weights") or {}).get("block_structure")])
    blocks = {"weight_block_size": block_sizes[0] if block_sizes else None}
    return {
        "weight_global_scale": layouts.nvfp4,
        "weight_packed": layouts.packed_integers,
        "_scale": lambda layer, _: layouts.scaled_bytes(layer, blocks),
    }


def _fp8(config: Config) -> Layouts:
    _require("FP8 fmt", config.get("fmt"), ["e4m3", None])
    return {"_scale_inv": layouts.scaled_bytes, "_scale": layouts.scaled_bytes}


def _modelopt(config: Config) -> Layouts:
    _require("ModelOpt quant_algo", config.get("quantization", config).get("quant_algo"), _MODELOPT_ALGORITHMS)
    return {"weight_scale_2": layouts.nvfp4, "_scale": layouts.scaled_bytes}


def _mxfp4(config: Config) -> Layouts:
    return {"_blocks": layouts.mxfp4_experts}


def _bitsandbytes(config: Config) -> Layouts:
    kind = "int8" if config.get("load_in_8bit") else config.get("bnb_4bit_quant_type", "fp4")
    _require("bitsandbytes type", kind, ["nf4"])
    return {"weight.quant_state.bitsandbytes__nf4": layouts.nf4}


_SCHEMES = {
    "gptq": _gptq,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
    "bitsandbytes": _bitsandbytes,
}


class Scheme(NamedTuple):
    layouts: Layouts
    config: Config


def scheme_of(config: Config, name: str) -> Scheme:
    """`name` is the model's."""
    try:
        method = config.get("quant_method") or ("modelopt" if "quant_algo" in config else None)
        _require("quant_method", method, _SCHEMES)
        return Scheme(_SCHEMES[str(method)](config), config)
    except (AttributeError, TypeError) as error:
        raise UnsupportedModelError(f"{name} has a malformed quantization_config: {error}") from error
    except UnsupportedModelError as error:
        raise UnsupportedModelError(f"{name} is quantised in a way that is not supported: {error}") from None
