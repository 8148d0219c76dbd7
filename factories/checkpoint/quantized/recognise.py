"""Tells a layer's layout from its tensors, whatever the checkpoint's method is called."""

from collections.abc import Callable

import torch

from autodeploy.factories.checkpoint.quantized import layouts
from autodeploy.factories.checkpoint.quantized.layer import Layer, Quantized
from autodeploy.factories.checkpoint.quantized.schemes import Scheme

Layout = Callable[[Layer, Scheme], Quantized]


def _qweight(layer: Layer, scheme: Scheme) -> Layout:
    return layouts.awq if scheme.packing == "awq" else layouts.gptq


def _weight_packed(layer: Layer, scheme: Scheme) -> Layout:
    return layouts.mxfp4 if layer.entry("weight_packed").dtype == torch.uint8 else layouts.packed_integers


def _weight_scale(layer: Layer, scheme: Scheme) -> Layout | None:
    return layouts.mxfp4 if layer.has("weight") and layer.entry("weight").dtype == torch.uint8 else None


def _scale(layer: Layer, scheme: Scheme) -> Layout | None:
    """`None` for a parameter of the model's own, such as a `layer_scale`."""
    is_quantized = layer.has("") and (layer.prefix.endswith("weight") or layer.entry("").dtype.itemsize == 1)
    return layouts.scaled_bytes if is_quantized else None


MARKERS: dict[str, Callable[[Layer, Scheme], Layout | None]] = {
    layouts.NF4_STATE: lambda *_: layouts.nf4,
    "qweight": _qweight,
    "weight_global_scale": lambda *_: layouts.nvfp4,
    "weight_scale_2": lambda *_: layouts.nvfp4,
    "weight_packed": _weight_packed,
    "weight_scale": _weight_scale,
    "_scale_inv": _scale,
    "_scale": _scale,
    "_blocks": lambda layer, _: layouts.mxfp4_experts if layer.has("_scales") else None,
}
"""For the end of a key that may mark a quantised layer, what finds its layout. The first that gives one is taken."""
