"""Folds into a matrix the factor that a file stores beside it, as `NAME.scale`: one, or one for each expert."""

from dataclasses import replace

from torch import Tensor

from autodeploy.kernels.quantized_rows import QuantizedRows, to_floats
from autodeploy.kernels.weight_format import WeightFormat


def scaled_format(stored: WeightFormat) -> WeightFormat:
    """The outermost scales take the factor, in float32, so that no code is rounded again."""
    if stored.block_scale:
        return replace(stored, block_scale="float32")
    return replace(stored, scale="float32", offset=stored.offset and "float32")


def scaled_rows(rows: QuantizedRows, factors: Tensor) -> QuantizedRows:
    """`factors` has one for each row."""
    outermost = ("block_scales", "block_offsets") if rows.format.block_scale else ("scales", "offsets")
    products = {
        name: to_floats(rows.fields[name], kind) * factors[:, None]
        for name, (kind, _) in rows.format.scale_fields.items()
        if name in outermost
    }
    return QuantizedRows(scaled_format(rows.format), rows.codes, {**rows.fields, **products})
